"""The tables of alerts.db: alerts, silences, per-minute history and the delivery queues."""
