"""From payloads to ledger entries and acknowledgements."""
