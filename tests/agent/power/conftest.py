from tests.agent.devices.conftest import start

__all__ = ["start"]
