"""The sampled metrics that a threshold rule can watch. Each gives a list of readings."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from fleet_core.problems import faults
from fleet_rules.subjects import Host, Part

Metric = Callable[[Any], list[float | None]]


def _gauge(name: str) -> Metric:
    read = attrgetter(name)
    return lambda part: list(map(read, part.devices))


def _or_facts(metric: Metric, name: str) -> Metric:
    """Read a gauge from a part's facts where its source gives no samples."""
    return lambda part: metric(part) or [getattr(fact, name) for fact in part.facts.values()]


def _share_of_time(name: str) -> Metric:
    gauge = _gauge(name)

    def read(part: Part) -> list[float | None]:
        seconds = gauge(part)
        return [each and each / part.elapsed for each in seconds] if any(seconds) else seconds

    return read


def _quotient(name: str, of: str) -> Metric:
    read = attrgetter(name, of)
    return lambda part: [
        None if amount is None or not whole else amount / whole
        for amount, whole in map(read, part.devices)
    ]


def _engine(name: str, *, per_second: bool = False) -> Metric:
    def read(part: Part) -> list[float | None]:
        value = getattr(part.counters, name, None)
        if per_second and part.facts:
            counts = [n for fact in part.facts.values() if (n := getattr(fact, name)) is not None]
            value = sum(counts) if counts else None
        return [value / part.elapsed if value and per_second else value]

    return read


def _host_watts(host: Host) -> list[float | None]:
    return [host.watts if host.metered else None]


def _backlog(host: Host) -> list[float | None]:
    return [host.sample.backlog if host.sample else None]


def _problems(host: Host) -> list[float | None]:
    """Count what the agent cannot read, less its permanent notes on what an engine lacks."""
    sample = host.sample
    return [len(faults(sample.problems)) if sample else None]


HOST_METRICS: dict[str, Metric] = {
    "host_watts": _host_watts,
    "backlog": _backlog,
    "problems": _problems,
}
FRACTIONS: dict[str, Metric] = {
    **{
        name: _gauge(name)
        for name in ("utilization", "sm_activity", "tensor_activity", "dram_activity")
    },
    "memory_fraction": _quotient("memory_used_bytes", "memory_total_bytes"),
    "power_fraction": _quotient("power_watts", "power_limit_watts"),
    "power_throttled": _share_of_time("power_throttled_seconds"),
    "thermal_throttled": _share_of_time("thermal_throttled_seconds"),
    "kv_cache_fraction": _engine("kv_cache_fraction"),
}
DEVICE_GAUGES = (
    "temperature_celsius",
    "power_watts",
    "power_limit_watts",
    "memory_used_bytes",
    "ecc_corrected",
    "ecc_uncorrected",
    "remapped_rows",
    "remap_pending",
    "processes",
)
COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "requests", "units")
METRICS: dict[str, Metric] = {
    **FRACTIONS,
    **{name: _gauge(name) for name in DEVICE_GAUGES},
    "queue_depth": _engine("queue_depth"),
    **{f"{name}_per_second": _engine(name, per_second=True) for name in COUNTS},
    **HOST_METRICS,
}
IN_FACTS = ("utilization", "power_watts", "memory_fraction")
METRICS |= {name: _or_facts(METRICS[name], name) for name in IN_FACTS}
