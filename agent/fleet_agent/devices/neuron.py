"""AWS Inferentia and Trainium, from neuron-monitor's stream. Runs in a worker process.

They report no watts. The percentage in sysfs is of an unstated maximum, so it is left alone.
"""

import json
import subprocess
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from fleet_agent.devices.documents import dig, items, number, text
from fleet_agent.devices.records import (
    Counters,
    DevicePart,
    Glance,
    Occupant,
    Slot,
    Snapshot,
    SourceError,
    now,
)
from fleet_core.metrics.devices import NEURON_NAMES

_MAX_LINE_BYTES = 16 * 2**20  # 32 processes make 445 kB
_MAX_DEVICES = 128
_MAX_CORES = 64  # of one device
_MAX_REPORTS = 720
# It reports every 5 seconds.
_FIRST_REPORT_SECONDS = 15
_STALE_SECONDS = 12


class _CoreUse(NamedTuple):
    pid: int
    utilization: float
    memory_bytes: float


def _name(report: Any) -> str:
    family = text(report, "instance_info", "instance_type")[:4]
    kind = text(report, "neuron_hardware_info", "neuron_device_type")
    # Inferentia2 and Trainium1 share a design, so the instance is the surer guide.
    return NEURON_NAMES.get(family) or f"AWS {kind.capitalize() or 'Neuron'}"


def _core_uses(runtime: Any) -> dict[int, _CoreUse] | None:
    """Return the cores that one process uses. Its report lists the others too, with zeros."""
    counters = dig(runtime, "report", "neuroncore_counters")
    cores = dig(counters, "neuroncores_in_use")
    if text(runtime, "error") or text(counters, "error") or not isinstance(cores, dict):
        return None
    memory = _memory_by_core(runtime) or {}
    uses = {}
    for core in cores.keys() | memory.keys():
        busy = number(cores, core, "neuroncore_utilization", scale=0.01) if core in cores else 0
        if busy is None or busy < 0:
            return None
        size = sum(number(memory, core, part) or 0 for part in memory.get(core) or ())
        if busy or size:
            uses[int(core)] = _CoreUse(int(number(runtime, "pid") or 0), busy, size)
    return uses


def _memory_by_core(runtime: Any) -> Any:
    used = dig(runtime, "report", "memory_used", "neuron_runtime_used_bytes")
    return dig(used, "usage_breakdown", "neuroncore_memory_usage")


def _devices(report: Any) -> list[Snapshot]:
    hardware = dig(report, "neuron_hardware_info")
    count = int(number(hardware, "neuron_device_count") or 0)
    # Where cores are paired, this counts the pairs, as the runtimes' reports do.
    width = int(number(hardware, "neuroncore_per_device_count") or 0)
    if count < 1 or not 1 <= width <= _MAX_CORES:
        cause = text(hardware, "error") or "is the Neuron driver loaded?"
        raise SourceError(f"neuron-monitor lists no device: {cause}")
    runtimes = items(report, "neuron_runtime_data")
    processes = [_core_uses(runtime) for runtime in runtimes]
    uses: dict[int, list[_CoreUse]] = defaultdict(list)
    for process in processes:
        for core, use in (process or {}).items():
            uses[core].append(use)
    complete = None not in processes and isinstance(dig(report, "neuron_runtime_data"), list)
    has_memory = complete and all(_memory_by_core(runtime) is not None for runtime in runtimes)
    devices = []
    for index in range(min(count, _MAX_DEVICES)):
        device = Snapshot(
            id=f"neuron-{index}",
            number=index,
            name=_name(report),
            time=now(),
            memory_total_bytes=number(hardware, "neuron_device_memory_size"),
        )
        cores = {core: uses[core] for core in range(index * width, (index + 1) * width)}
        device = _with_use(device, cores, complete)
        devices.append(device if has_memory else device._replace(memory_used_bytes=None))
    return devices


def _with_use(device: Snapshot, cores: dict[int, list[_CoreUse]], complete: bool) -> Snapshot:
    parts = {
        core: DevicePart((f"neuroncore-{core}",), f"core-{core}", 1 / len(cores)) for core in cores
    }
    # A process that gave no report may be on any core that no other process holds.
    if not complete and not all(cores.values()):
        problem = "neuron-monitor cannot read a process; see its output for the error"
        return device._replace(status="unmeasured", problem=problem, parts=tuple(parts.values()))
    busy = {core: min(1.0, sum(use.utilization for use in uses)) for core, uses in cores.items()}
    return device._replace(
        utilization=sum(busy.values()) / len(cores),
        memory_used_bytes=sum(use.memory_bytes for uses in cores.values() for use in uses),
        parts=tuple(part._replace(utilization=busy[core]) for core, part in parts.items()),
        holders=tuple(
            Occupant(
                use.pid, int(use.memory_bytes), parts[core].slice, parts[core].share, busy[core]
            )
            for core, uses in cores.items()
            for use in uses
        ),
    )


class Reports:
    """Reads the stream's lines in order. Each counts the ECC events of its own period."""

    def __init__(self) -> None:
        self._ecc: dict[tuple[int, str], float] = {}

    def read(self, line: bytes) -> list[Snapshot]:
        """Return the devices in one line, or raise SourceError."""
        try:
            report = json.loads(line)
            devices = _devices(report)
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            raise SourceError("neuron-monitor's report has an unknown form") from None
        entries = items(report, "system_data", "neuron_hw_counters", "neuron_devices")
        by_index = {number(entry, "neuron_device_index"): entry for entry in entries}
        return [self._with_ecc(device, by_index.get(device.number)) for device in devices]

    def _with_ecc(self, device: Snapshot, entry: Any) -> Snapshot:
        def count(kind: str) -> float | None:
            key = device.number, kind
            for memory in ("mem", "sram"):
                if (events := number(entry, f"{memory}_ecc_{kind}")) is not None and events >= 0:
                    self._ecc[key] = self._ecc.get(key, 0) + events
            return self._ecc.get(key)

        counters = Counters(ecc_corrected=count("corrected"), ecc_uncorrected=count("uncorrected"))
        return device._replace(counters=counters)


class _Monitor(Slot):
    def __init__(self, command: str, restart_after: float) -> None:
        try:
            self._child = subprocess.Popen(
                [command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
            )
        except OSError as error:
            raise SourceError(
                f"cannot run {command}: {error.strerror}; install aws-neuronx-tools"
            ) from None
        self._latest: list[Snapshot] | SourceError = SourceError(
            "neuron-monitor has not reported yet", "stalled"
        )
        self._history: deque[list[Glance]] = deque(maxlen=_MAX_REPORTS)
        self._restart_after = restart_after
        self._heard_at = now()
        self._reported = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()
        self._reported.wait(_FIRST_REPORT_SECONDS)

    def slots(self) -> Sequence[Slot]:
        if (status := self._child.poll()) is not None:
            raise SourceError(f"neuron-monitor ended with status {status}; run it to see why")
        if now() - self._heard_at > self._restart_after:
            raise SourceError("neuron-monitor is silent, so it is started again", "stalled")
        return [self]

    def close(self) -> None:
        self._child.terminate()

    def read(self) -> Sequence[Snapshot]:
        latest = self._latest
        if isinstance(latest, SourceError):
            raise SourceError(latest.text, latest.status)
        if now() - latest[0].time > _STALE_SECONDS:
            raise SourceError("neuron-monitor has stopped reporting", "stalled")
        history = [self._history.popleft() for _ in range(len(self._history))]
        return [
            device._replace(time=now(), glances=tuple(each[n] for each in history if n < len(each)))
            for n, device in enumerate(latest)
        ]

    def _follow(self) -> None:
        assert self._child.stdout
        reports = Reports()
        while line := self._child.stdout.readline(_MAX_LINE_BYTES):
            if not line.startswith(b"{"):
                continue
            try:
                devices = reports.read(line)
            except SourceError as error:
                self._latest = error
            else:
                self._history.append([Glance(d.time, d.utilization, None) for d in devices])
                self._latest = devices
            self._heard_at = now()
            self._reported.set()
        self._reported.set()


open_driver = _Monitor
