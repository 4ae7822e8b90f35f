"""Booking history from telemetry CSVs and nvidia-smi logs. See docs/import.md."""
