"""One report from the ledgers of several collectors."""
