"""The collector's own condition."""

from collections.abc import Mapping
from typing import NamedTuple


class Health(NamedTuple):
    """What the collector knows about its links and its stores. Times are Unix seconds."""

    broker_down_since: float | None = None
    influx_failing_since: float | None = None
    influx_error: str = ""
    outbox_size: int = 0
    refused: int = 0  # messages, since the collector started
    ledger_error: str = ""
    prometheus_failing_since: float | None = None
    prometheus_error: str = ""
    certificates: Mapping[str, float] = {}  # when each that it uses ends, by name
    reload_error: str = ""  # why the last reload left the old tables or rules in force
    version: str = ""
    archive_error: str = ""  # why old days cannot be written or read, which stops no intake
