"""Why cost changed from one period to another, in causes that add up to the change."""
