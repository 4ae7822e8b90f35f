"""Reports, forecasts and advice, as plain data read from the ledger."""
