"""Advice for the fleet in the ledger."""
