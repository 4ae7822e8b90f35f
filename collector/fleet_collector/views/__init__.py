"""One result as sentences, a table, CSV, FOCUS, HTML or JSON."""
