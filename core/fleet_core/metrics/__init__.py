"""What exporters and serving engines call their metrics, for the agent and the collector."""
