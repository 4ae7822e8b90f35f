"""Running the rules on live samples, and keeping their alerts. See docs/alerts.md."""
