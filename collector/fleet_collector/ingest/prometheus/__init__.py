"""Facts from the raw samples of a Prometheus-compatible server."""
