"""Running rules over the past, from the facts that the ledger holds."""
