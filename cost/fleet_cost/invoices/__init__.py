"""Comparing a bill with the ledger, and pricing a month as the bill does."""
