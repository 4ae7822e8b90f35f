"""Telling which daemon a configuration file is for, and running that daemon's checks."""

from pathlib import Path

from fleet_agent.settings import AgentSettings
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_core.settings import find_config, load, read_toml
from fleetctl.doctor.agent import check_agent
from fleetctl.doctor.checks import Check, from_message

CONFIG = "config"


def installed_configs() -> list[Path | None]:
    """Return the daemons' files in /etc/fleetctl, or else an agent's defaults."""
    found = [find_config(None, daemon) for daemon in ("agent", "collector")]
    return [path for path in found if path] or [None]


def daemon_of(path: Path | None) -> str:
    """Return "agent" or "collector", by a file's keys and then by its name."""
    try:
        keys = set(read_toml(path)) if path else set()
    except InputError:
        keys = set()
    agent = len(keys & AgentSettings.model_fields.keys())
    collector = len(keys & CollectorSettings.model_fields.keys())
    if agent == collector:
        return "collector" if path and "collector" in path.name.lower() else "agent"
    return "collector" if collector > agent else "agent"


async def examine(path: Path | None, timeout: float) -> list[Check]:
    """Return the checks of one configuration file."""
    daemon = daemon_of(path)
    checks = [Check(CONFIG, "ok", str(path or "no file, so the defaults"))]
    try:
        if daemon == "agent":
            checks += await check_agent(load(AgentSettings, path), timeout)
        else:
            from fleetctl.doctor.collector import check_collector  # an agent may lack its libraries

            checks += await check_collector(load(CollectorSettings, path), timeout)
    except InputError as error:
        checks = [from_message(CONFIG, "failed", str(error), "correct the file, or --config")]
    for check in checks:
        check.part = daemon
    return checks
