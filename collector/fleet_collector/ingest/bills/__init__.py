"""Reading bills: a cloud's export, or a plain invoice."""
