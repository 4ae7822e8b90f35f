"""Dividing a sample among its workloads. A device is counted once, then shared out."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from fleet_core.messages import Device, Owner, Sample, Workload
from fleet_core.topics import Origin
from fleet_cost.deployments import counted
from fleet_cost.usage import NO_USAGE, WORK, Series, Usage, add, portion

Part = tuple[Series, Usage, Workload | None, list[Device]]

_NO_WORK = NO_USAGE[WORK]
_NOBODY = -1


def slice_sample(
    origin: Origin,
    sample: Sample,
    devices: Sequence[Device],
    spelling: Callable[[str], str],
    *,
    work: bool = True,
) -> list[Part]:
    """Return the usage of some of a sample's devices, and with `work` its engines' counts."""
    seconds = sample.elapsed
    alike: dict[tuple[str, tuple[Owner, ...]], list[Device]] = defaultdict(list)
    for device in devices:
        alike[device.name, device.owners].append(device)
    host_watts = _host_watts(sample)

    shares: dict[int, dict[str, tuple[Usage, list[Device]]]] = defaultdict(dict)
    for (name, owners), same in alike.items():
        whole = _measure(same, seconds, host_watts)
        for index, usage in _divide(whole, owners):
            held, members = shares[index].get(name, (None, []))
            shares[index][name] = (add(held, usage) if held else usage, members + same)

    place = (origin.host, origin.site, sample.rack, sample.team)
    size = len(sample.devices) or 1
    parts: list[Part] = [
        (Series(*place, name or "unknown", size), Usage._make(usage), None, members)
        for name, (usage, members) in shares.get(_NOBODY, {}).items()
    ]
    for index, workload in enumerate(sample.workloads):
        labels = _labels(workload, spelling)
        counts = _counts(workload, seconds) if work else Usage()
        if index not in shares:
            if any(counts):
                parts.append((Series(*place, "", size, *labels), counts, workload, []))
            continue
        for name, usage, members in _with_counts(shares[index], counts):
            parts.append(
                (Series(*place, name or "unknown", size, *labels), usage, workload, members)
            )
    return parts


def _labels(
    workload: Workload, spelling: Callable[[str], str]
) -> tuple[str, str, str, str, str, str, str]:
    model = workload.model and spelling(workload.model)
    return (
        model if workload.name == workload.model else workload.name,  # its default name
        workload.team,
        model,
        workload.purpose or ("inference" if workload.engine or workload.model else ""),
        workload.role,
        workload.precision,
        workload.unit,
    )


def _host_watts(sample: Sample) -> float | None:
    """Return each device's even part of the host's wall power."""
    total = None
    for meter in sample.meters:
        if meter.scope == "host":
            if not meter.watts:
                return None
            total = meter.watts + (total or 0)
    return total / len(sample.devices) if total and sample.devices else None


def _measure(devices: list[Device], seconds: float, host_watts: float | None) -> Usage:
    busy = idle = joules = measured = unmetered_busy = unmetered_idle = 0.0
    unobserved = throttled = memory = memory_s = peak = 0.0
    for device in devices:
        observed = device.observed_seconds
        if observed is None or observed > seconds:
            observed = seconds
        if (utilization := device.utilization) is None:
            used = unused = 0.0
            unobserved += seconds
        else:
            used = utilization * observed
            unused = observed - used
            busy += used
            idle += unused
            unobserved += seconds - observed
        if device.energy_joules is not None:
            joules += device.energy_joules
            measured += seconds
        elif device.power_watts is not None:
            joules += device.power_watts * observed
            measured += observed
        else:
            unmetered_busy += used
            unmetered_idle += unused
        if device.power_throttled_seconds:
            throttled += min(device.power_throttled_seconds, seconds)
        if device.memory_total_bytes and device.memory_used_bytes is not None:
            fraction = device.memory_used_bytes / device.memory_total_bytes
            if fraction > peak:
                peak = fraction = min(fraction, 1.0)
            memory += fraction * observed
            memory_s += observed
    host_s = seconds * len(devices) if host_watts else 0.0
    return Usage._make(
        (
            *(busy, idle, unobserved, joules, measured, unmetered_busy, unmetered_idle),
            *(host_s * (host_watts or 0.0), host_s, throttled, memory, memory_s),
            *_NO_WORK,
            peak,
        )
    )


def _divide(whole: Usage, owners: tuple[Owner, ...]) -> list[tuple[int, Usage]]:
    if not owners:
        return [(_NOBODY, whole)]
    if len(owners) == 1 and owners[0].share == 1 and owners[0].utilization is None:
        return [(owners[0].workload, whole)]
    held = sum(owner.share for owner in owners)
    # Shares that were rounded for the wire still make a whole device.
    scale = 1 / held if held > 0.9999 else 1.0
    parts: list[tuple[int, Usage]] = []
    for owner in owners:
        usage = portion(whole, 0, owner.share * scale)
        if owner.utilization is not None:
            usage = _with_busy(usage, owner.utilization)
        if owner.share:
            parts.append((owner.workload, usage))
    if held <= 0.9999:
        rest = portion(whole, held, 1)
        if rest.busy_s and any(owner.utilization is not None for owner in owners):
            # The card's figure includes the work that its slices have just been given.
            left = whole[0] - sum(usage[0] for _, usage in parts)
            rest = _with_busy(rest, min(1, max(0, left) / (rest.busy_s + rest.idle_s)))
        parts.append((_NOBODY, rest))
    return parts


def _with_busy(usage: Usage, utilization: float) -> Usage:
    observed, unobserved = usage.busy_s + usage.idle_s, usage.unobserved_s
    if not observed:  # the card gives no figure of its own, as under MIG
        observed, unobserved = unobserved, 0.0
    busy = observed * utilization
    return usage._replace(busy_s=busy, idle_s=observed - busy, unobserved_s=unobserved)


def _counts(workload: Workload, seconds: float) -> Usage:
    counts: list[float] = [0.0] * WORK.start
    for count in (
        workload.input_tokens,
        workload.cached_tokens,
        workload.output_tokens,
        workload.requests,
        workload.units,
    ):
        counts += (0, 0.0) if count is None else (count, seconds)
    return counted(workload.role, Usage._make((*counts, 0.0)))


def _with_counts(
    by_name: dict[str, tuple[Usage, list[Device]]], counts: Usage
) -> list[tuple[str, Usage, list[Device]]]:
    """Give a workload's counts to its kinds of accelerator, in proportion to their time."""
    if len(by_name) == 1:
        ((name, (usage, members)),) = by_name.items()
        return [(name, Usage._make((*usage[: WORK.start], *counts[WORK], usage[-1])), members)]
    whole = sum(sum(usage[:3]) for usage, _ in by_name.values())
    parts = []
    done = 0.0
    for name, (usage, members) in by_name.items():
        begin, done = done / whole, done + sum(usage[:3])
        parts.append((name, Usage._make(add(usage, portion(counts, begin, done / whole))), members))
    return parts
