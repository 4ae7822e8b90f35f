"""The sources of usage. Each yields facts, and `booking` puts them in the ledger."""
