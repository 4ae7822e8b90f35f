"""What a source reads, before it becomes amounts. None is unknown.

Worker processes import this module, so it needs only the standard library.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol


def now() -> float:
    """Return seconds since boot, which every process and every restart agrees on."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Occupant(NamedTuple):
    """A process that holds a device, or a slice of one."""

    pid: int
    memory_bytes: int | None = None
    slice: str = ""  # empty for the whole device; holders of one slice divide its share
    share: float = 1.0
    utilization: float | None = None  # of the slice


class DevicePart(NamedTuple):
    """What a scheduler can give out: a whole device, or a slice, die or core of one."""

    names: tuple[str, ...]  # that schedulers know it by
    slice: str = ""  # empty for the whole device; otherwise as its occupants have it
    share: float = 1.0
    utilization: float | None = None  # of the slice
    profile: str = ""  # of a MIG slice
    pods: tuple[tuple[str, str], ...] = ()  # namespace and name, where an exporter gives them


class Glance(NamedTuple):
    """The gauges that change too fast to be read once an interval."""

    time: float
    utilization: float | None
    power_watts: float | None


class Counters(NamedTuple):
    """Totals since some time in the past. Their names are those of a Device's amounts."""

    energy_joules: float | None = None
    power_throttled_seconds: float | None = None
    thermal_throttled_seconds: float | None = None
    ecc_corrected: float | None = None
    ecc_uncorrected: float | None = None


class Snapshot(NamedTuple):
    """One physical device at one moment. Fields that a Device also has mean the same."""

    id: str
    number: int
    name: str
    time: float
    status: str = "ok"
    utilization: float | None = None
    averaged: bool = False  # `utilization` is already the mean since the previous snapshot
    power_watts: float | None = None
    power_limit_watts: float | None = None
    memory_used_bytes: float | None = None
    memory_total_bytes: float | None = None
    temperature_celsius: float | None = None
    sm_activity: float | None = None
    tensor_activity: float | None = None
    dram_activity: float | None = None
    remapped_rows: float | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    counters: Counters = Counters()
    holders: tuple[Occupant, ...] | None = None
    parts: tuple[DevicePart, ...] = ()  # empty where they could not be read
    glances: tuple[Glance, ...] = ()  # since the previous snapshot
    problem: str = ""  # what could not be read, and the fix


class Xid(NamedTuple):
    """A fault that an NVIDIA driver announced."""

    time_ms: int
    device: str
    code: int


class Report(NamedTuple):
    """One source's answer. A slot is a part that can hang alone, such as one GPU."""

    snapshots: dict[int, Sequence[Snapshot]]
    failures: dict[int, "SourceError"]  # of slots that gave no snapshots
    failure: "SourceError | None" = None  # of the whole source
    xids: Sequence[Xid] = ()
    xids_dropped: int = 0


class SourceError(Exception):
    """Devices cannot be read. `status` is theirs meanwhile, and the text says what to do."""

    def __init__(self, text: str, status: str = "error") -> None:
        super().__init__(text, status)
        self.text = text
        self.status = status


class Slot:
    """Reads one part of a source, always from the same thread. It may block for ever."""

    def read(self) -> Sequence[Snapshot]:
        """Return the slot's devices, or raise SourceError."""
        raise NotImplementedError

    def glance(self) -> Glance | None:
        """Return the fast gauges, where the slot has one device and they are cheap."""
        return None

    def xids(self) -> Sequence[Xid]:
        """Return the faults announced since the last call."""
        return ()


class Driver(Protocol):
    """A vendor's interface, opened in a worker process."""

    def slots(self) -> Sequence[Slot]:
        """Return the slots. The list may grow, and keeps its order."""

    def close(self) -> None:
        """Release the devices."""
