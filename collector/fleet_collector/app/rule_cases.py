"""The file of `fleetctl rules test`: invented series, and the alerts expected of them."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fleet_core.errors import suggest
from fleet_core.messages import (
    VERSION,
    Device,
    Event,
    Histogram,
    Holder,
    Meter,
    Owner,
    Sample,
    Workload,
)
from fleet_core.settings import Duration, Section
from fleet_core.units import DAY, parse_duration
from fleet_rules.alerts import Severity

Value = float | str | None

MAX_STEPS = 100_000
MAX_SAMPLES = 2_000_000  # of all the hosts of a test

_MEMORY_BYTES = 80 * 2**30
_LATENCY_BOUNDS = tuple(round(0.005 * 1.2**step, 4) for step in range(56))
_TERM = re.compile(r"(?P<value>_|[a-z]+?|-?[\d.]+%?)(?P<step>[+-][\d.]+%?)?(?:x(?P<times>\d\S*))?")
_FRACTIONS = ("utilization", "sm_activity", "tensor_activity", "dram_activity")
_GAUGES = (*_FRACTIONS, "power_watts", "power_limit_watts", "temperature_celsius")
_DEVICE_COUNTS = ("ecc_corrected", "ecc_uncorrected", "remapped_rows", "processes")
_RATES = ("input_tokens", "cached_tokens", "output_tokens", "requests", "units")
_METERS: dict[str, Literal["host", "rack"]] = {"host_watts": "host", "pdu_watts": "rack"}
_WORDS = {
    "agent": ("up", "down", "lost", "stopped"),
    "status": ("ok", "lost", "stalled", "paused", "error"),
    "unreadable": ("none", "exporter", "engine", "redfish"),
    "broker": ("up", "down"),
    "influxdb": ("up", "down"),
}
_HOST_SERIES = (
    *_GAUGES,
    *_DEVICE_COUNTS,
    *(f"{name}_per_second" for name in _RATES),
    *("memory_fraction", "power_throttled", "thermal_throttled", "kv_cache_fraction"),
    *("queue_depth", "ttft_seconds", "itl_seconds", "host_watts", "pdu_watts"),
    *("remap_pending", "xid", "status", "agent", "unreadable", "certificate_days"),
)


def _number(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def expand(name: str, text: str, interval: float) -> list[Value]:
    """Return a series' value in each interval, from terms such as `5%x1h _x3 10+2x5`."""
    values: list[Value] = []
    for term in text.split():
        try:
            values += _term(name, term, interval)
        except ValueError:
            example = " ".join(f"{word}x5m" for word in _WORDS.get(name, ("80", "_", "5%")))
            raise ValueError(f"{name}: cannot read {term!r}; write it like {example}") from None
        if len(values) > MAX_STEPS:
            raise ValueError(f"{name}: more than {MAX_STEPS:,} samples; use a longer interval")
    return values or [None]


def _term(name: str, term: str, interval: float) -> list[Value]:
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(term)
    value, times = match["value"], match["times"] or "1"
    count = int(times) if times.isdigit() else math.ceil(parse_duration(times) / interval - 1e-9)
    count = min(count, MAX_STEPS + 1)
    if value in _WORDS.get(name, ("_",)):
        return [None if value == "_" else value] * count
    if name in _WORDS or not math.isfinite(first := _number(value)):
        raise ValueError(term)
    return [first + _number(match["step"] or "0") * step for step in range(count)]


def _only(known: tuple[str, ...]) -> AfterValidator:
    def check(series: dict[str, str]) -> dict[str, str]:
        for name in series:
            if name not in known:
                hint = suggest(name, known) or f"; use {', '.join(known)}"
                raise ValueError(f"there is no series {name!r}{hint}")
        return series

    return AfterValidator(check)


class CaseHolder(Section):
    """The pod or the Slurm job that holds a host's devices for its workload."""

    scheduler: Literal["kubernetes", "slurm"]
    id: str = Field(min_length=1)
    kind: str = ""
    labels: dict[str, str] = Field({})


class CaseHost(Section):
    """A host whose devices all read the same. `status`, `xid` and ECC are its first device's."""

    host: str = Field(min_length=1)
    site: str = ""
    rack: str = ""
    team: str = ""
    accelerator: str = "H100-SXM"
    devices: int = Field(8, ge=0, le=128)
    workload: str = ""
    model: str = ""
    holder: CaseHolder | None = None
    series: Annotated[dict[str, str], _only(_HOST_SERIES)] = Field({})

    def sample(self, values: dict[str, Value], seq: int, start: float, seconds: float) -> Sample:
        """Return the sample that an agent would send for these values."""
        numbers = {name: value for name, value in values.items() if isinstance(value, float)}
        end_ms = round((start + seconds) * 1000)
        meters = [
            Meter(scope, name, numbers.get(name))
            for name, scope in _METERS.items()
            if name in values
        ]
        code = round(numbers.get("xid", 0))
        dead, days = str(values.get("unreadable") or "none"), numbers.get("certificate_days")
        statuses = [str(values.get("status") or "ok"), *["ok"] * self.devices]
        if dead == "exporter":
            statuses = ["error"] * self.devices
        return Sample(
            v=VERSION,
            epoch="test",
            seq=seq,
            oldest=1,
            boot="test",
            start_ms=round(start * 1000),
            end_ms=end_ms,
            rack=self.rack,
            team=self.team,
            devices=tuple(
                self._device(i, statuses[i], numbers, seconds) for i in range(self.devices)
            ),
            workloads=(self._workload(numbers, seconds),) if self.workload else (),
            meters=tuple(meters),
            events=(Event(end_ms, "xid", f"{self.host}-0", code),) if code else (),
            problems={} if dead == "none" else {dead: "it does not answer"},
            certificate_ends_ms=None if days is None else end_ms + round(days * DAY * 1000),
        )

    def _device(self, index: int, status: str, numbers: dict[str, float], seconds: float) -> Device:
        owners = (Owner(0),) if self.workload else ()
        device = Device(f"{self.host}-{index}", index, self.accelerator, owners=owners)
        if status != "ok":
            device.status = status
            return device
        for name, value in numbers.items():
            if name in _GAUGES:
                setattr(device, name, value)
            elif name in _DEVICE_COUNTS:
                setattr(device, name, round(value) if index == 0 else 0)
            elif name.endswith("_throttled"):
                setattr(device, f"{name}_seconds", value * seconds)
            elif name == "remap_pending":
                device.remap_pending = bool(value) and index == 0
            elif name == "memory_fraction":
                device.memory_total_bytes = _MEMORY_BYTES
                device.memory_used_bytes = round(value * _MEMORY_BYTES)
        return device

    def _workload(self, numbers: dict[str, float], seconds: float) -> Workload:
        workload = Workload(self.workload, self.model)
        if holder := self.holder:
            name = holder.id if holder.scheduler == "kubernetes" else self.workload
            workload.holder = Holder(holder.scheduler, holder.id, name, holder.kind)
            workload.labels = holder.labels
        workload.queue_depth = numbers.get("queue_depth")
        workload.kv_cache_fraction = numbers.get("kv_cache_fraction")
        for name in _RATES:
            if (rate := numbers.get(f"{name}_per_second")) is not None:
                setattr(workload, name, round(rate * seconds))
        for name in ("ttft_seconds", "itl_seconds"):
            if name in numbers:
                slot = sum(bound < numbers[name] for bound in _LATENCY_BOUNDS)
                count = math.ceil(seconds) if workload.requests is None else workload.requests
                counts = tuple(count * (at == slot) for at in range(len(_LATENCY_BOUNDS) + 1))
                setattr(workload, name, Histogram(_LATENCY_BOUNDS, counts))
        return workload


class Expected(Section):
    """An alert that must be firing. Only the keys that are given are compared."""

    rule: str
    subject: str | None = None
    severity: Severity | None = None
    labels: dict[str, str] = Field({})
    summary: str = Field("", description="Text that the summary must contain.")
    muted: bool | None = None


class Moment(Section):
    """All the alerts that fire at a time, or with `rule` all of one rule's."""

    at: Duration = Field(le=62 * DAY)
    rule: str = ""
    alerts: tuple[Expected, ...] = ()


class RuleCase(Section):
    """One test. A series that ends before the last `expect` keeps its last value."""

    name: str
    interval: Duration = Field(60, ge=1, le=3600)
    racks: dict[str, str] = Field({}, description="Budgets in watts.")
    prices: dict[str, str] = Field({}, description="Per device-hour. Default: list prices.")
    budgets: dict[str, str] = Field({}, description="A month, by team.")
    capacity: str = Field("", description="The text of a capacity.csv.")
    listed: dict[str, str] = Field({}, description="The rows of hosts.csv: a team by host.")
    hosts: tuple[CaseHost, ...] = ()
    collector: Annotated[dict[str, str], _only(("broker", "influxdb"))] = Field({})
    expect: tuple[Moment, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        steps = max(moment.at for moment in self.expect) / self.interval
        if steps * len(self.hosts) > MAX_SAMPLES and steps <= MAX_STEPS:
            raise ValueError(f"its hosts need over {MAX_SAMPLES:,} samples; use a longer interval")
        for series in (self.collector, *(host.series for host in self.hosts)):
            for name, text in series.items():
                expand(name, text, self.interval)
        if len({host.host for host in self.hosts}) < len(self.hosts):
            raise ValueError("two hosts have the same name")
        if steps > MAX_STEPS:
            raise ValueError(f"it needs more than {MAX_STEPS:,} samples; use a longer interval")
        return self


class Suite(Section):
    """A file of tests."""

    rules: Path | None = Field(None, description="The rules to test, from this file's folder.")
    tests: tuple[RuleCase, ...] = Field(min_length=1)
