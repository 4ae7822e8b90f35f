"""A sample as facts. A device is counted once, then shared out among its workloads."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from fleet_collector.ingest.readings import wall_watts
from fleet_core.messages import Device, Owner, Sample, Workload
from fleet_core.topics import Origin
from fleet_cost.facts import COUNTS, Fact
from fleet_cost.usage import Labels, Series

_NOBODY = -1
_NO_JOB = Workload("")
# A smaller share of a device is what rounding leaves behind.
_LEAST_SHARE = 1e-9
# Prefill and decode both count each prompt and each request, so each answers for one half.
_COUNTED_BY_ROLE = {
    "prefill": ("input_tokens", "cached_tokens", "units"),
    "decode": ("output_tokens", "requests", "units"),
}


class SamplePart(NamedTuple):
    """One workload's part of one kind of accelerator in a sample."""

    series: Series
    facts: list[Fact]
    workload: Workload | None
    devices: list[Device]


def slice_sample(
    origin: Origin, sample: Sample, ids: list[int], spelling: Callable[[str], str]
) -> list[SamplePart]:
    """Return a sample's facts. `ids` are its devices' in the ledger, and last the host's own."""
    held = _share_out(sample, ids)
    parts = [
        SamplePart(series_of(origin, sample, name or "unknown"), facts, None, devices)
        for name, (facts, devices) in held.get(_NOBODY, {}).items()
    ]
    for index, workload in enumerate(sample.workloads):
        model = workload.model and spelling(workload.model)
        if by_kind := held.get(index):
            _count(workload, [facts for facts, _ in by_kind.values()])
            for name, (facts, devices) in by_kind.items():
                series = series_of(origin, sample, name or "unknown", workload, model)
                parts.append(SamplePart(series, facts, workload, devices))
        elif _count(workload, [facts := [Fact(sample.start_ms, sample.end_ms, ids[-1], 0.0)]]):
            series = series_of(origin, sample, "", workload, model)
            parts.append(SamplePart(series, facts, workload, []))
    return parts


def series_of(
    origin: Origin, sample: Sample, accelerator: str = "", job: Workload = _NO_JOB, model: str = ""
) -> Series:
    """Return the labels of a sample's host, or of a workload's time on one kind of accelerator."""
    return Series(
        origin.host,
        origin.site,
        sample.rack,
        sample.team,
        accelerator,
        len(sample.devices) or 1,
        model if job.name == job.model else job.name,  # a workload's default name is its model's
        job.team,
        model,
        job.purpose or ("inference" if job.engine or model else ""),
        job.role,
        job.precision,
        job.unit,
        False,
        sample.simulated,
        _pairs(sample.labels) if sample.labels else (),
        _pairs(job.labels) if job.labels else (),
    )


def _pairs(labels: dict[str, str]) -> Labels:
    return tuple(sorted(pair for pair in labels.items() if pair[1]))


def _host_watts(sample: Sample) -> float | None:
    """Return each device's even part of the host's wall power."""
    total = wall_watts(sample)
    return total / len(sample.devices) if total and sample.devices else None


def _share_out(
    sample: Sample, ids: list[int]
) -> dict[int, dict[str, tuple[list[Fact], list[Device]]]]:
    """Return the facts and devices of each workload, by the accelerator's name."""
    start, end, seconds, wall = sample.start_ms, sample.end_ms, sample.elapsed, _host_watts(sample)
    alike: list[tuple[Device, list[Fact], list[Device]]] = []
    first = None
    for number, device in zip(ids, sample.devices, strict=False):
        used, total, joules = (
            device.memory_used_bytes,
            device.memory_total_bytes,
            device.energy_joules,
        )
        memory = used / total if total and used is not None else None
        watts = device.power_watts if joules is None else joules / seconds
        fact = Fact(start, end, number, seconds, device.utilization, watts, memory, wall)
        if device.observed_seconds is not None and device.observed_seconds < seconds:
            fact.observed = device.observed_seconds / seconds
            fact.metered = fact.observed if joules is None else 1.0
        if device.power_throttled_seconds:
            fact.throttled = min(device.power_throttled_seconds / seconds, 1.0)
        if first is None or device.owners != first.owners or device.name != first.name:
            first, facts, devices = device, [fact], [device]
            alike.append((first, facts, devices))
        else:
            facts.append(fact)
            devices.append(device)

    held: dict[int, dict[str, tuple[list[Fact], list[Device]]]] = defaultdict(dict)
    for first, facts, devices in alike:
        owners = first.owners
        if not owners:
            shares = [(_NOBODY, facts)]
        elif len(owners) == 1 and owners[0].share == 1 and owners[0].utilization is None:
            shares = [(owners[0].workload, facts)]
        else:
            divided = zip(*(_divide(fact, owners) for fact in facts), strict=True)
            shares = [(same[0][0], [fact for _, fact in same]) for same in divided]
        for index, some in shares:
            before = held[index].get(first.name)
            held[index][first.name] = (
                (before[0] + some, before[1] + devices) if before else (some, devices)
            )
    return held


def _divide(whole: Fact, owners: tuple[Owner, ...]) -> list[tuple[int, Fact]]:
    owners = tuple(owner for owner in owners if owner.share >= _LEAST_SHARE)
    held = sum(owner.share for owner in owners)
    # Shares that were rounded for the wire still make a whole device.
    scale = 1 / held if held > 0.9999 else 1.0
    parts = []
    for owner in owners:
        fact = replace(whole, seconds=whole.seconds * owner.share * scale)
        if owner.utilization is not None:
            fact.utilization = owner.utilization
            if whole.utilization is None or not whole.observed:  # no figure of the card's own
                fact.observed = 1.0
        parts.append((owner.workload, fact))
    if held <= 0.9999:
        rest = replace(whole, seconds=whole.seconds * (1 - held))
        if whole.utilization and any(owner.utilization is not None for owner in owners):
            # The card's figure includes the work that its slices have just been given.
            given = sum((fact.utilization or 0) * fact.seconds for _, fact in parts)
            rest.utilization = min(
                1, max(0, whole.utilization - given / whole.seconds) / (1 - held)
            )
        parts.append((_NOBODY, rest))
    return parts


def _count(workload: Workload, kinds: list[list[Fact]]) -> bool:
    """Give a workload's counts to its kinds of accelerator by their time. Tell if it has any."""
    names = _COUNTED_BY_ROLE.get(workload.role, COUNTS)
    if len(kinds) == 1:
        first, counted = kinds[0][0], False
        for name in names:
            if (count := getattr(workload, name)) is not None:
                setattr(first, name, count)
                counted = True
        return counted
    counts = [(name, count) for name in names if (count := getattr(workload, name)) is not None]
    times = [sum(fact.seconds for fact in facts) for facts in kinds]
    for at, facts in enumerate(kinds):
        begin, end = sum(times[:at]) / sum(times), sum(times[: at + 1]) / sum(times)
        for name, count in counts:
            setattr(facts[0], name, round(count * end) - round(count * begin))
    return bool(counts)
