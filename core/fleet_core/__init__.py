"""What agents and collectors share: messages, transport, settings, units and logging."""

__version__ = "0.2.0"
