"""What a workload's idling comes to over whole days and weeks, and how many devices could go."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fleet_core import text
from fleet_core.units import DAY, HOUR, HOURS_PER_MONTH, format_duration, format_time
from fleet_cost.facts import Peak
from fleet_cost.usage import Amounts
from fleet_rules.alerts import Alert, Finding
from fleet_rules.cycles import (
    PeriodUse,
    at_worst,
    covers_a_week,
    whole_cycles,
    without_partial_ends,
)
from fleet_rules.kinds.low_utilization import LowUtilization, explain
from fleet_rules.windows import Totals, WindowTotals

# A workload that the rest of the fleet's data outlasts by more than this has left.
_GONE = HOUR / 2


class Record(NamedTuple):
    """A workload's past, which may go on after the range that is asked about."""

    uses: Sequence[PeriodUse]
    peaks: Mapping[int, Peak]  # by the start of the period
    since: float  # when the fleet's data starts, or the part of it that was read
    until: float  # when the range ends, or the fleet's data if that is sooner
    asked: float  # when the range starts

    def peak(self, uses: Sequence[PeriodUse]) -> Peak:
        """Return the highest peak of some periods, with the longest sample in any."""
        peaks = [self.peaks.get(use.start) or at_worst(use) for use in uses if use.observed_s]
        devices, seconds = map(max, zip(*peaks, strict=True))
        return Peak(max(devices, *(use.busy_s / use.seconds for use in uses)), seconds)


def sum_up(
    alert: Alert, record: Record, rules: Sequence[LowUtilization]
) -> tuple[Finding, float | None] | None:
    """Return a finding from the record, and when the idling ended if it has.

    Return None if the record has too little to go by.
    """
    rule = _widest(rules, alert.labels)
    whole = without_partial_ends(record.uses)
    if not (uses := [use for use in whole if use.start < record.until]):
        return None
    gone = uses[-1].end < record.until - _GONE
    # Waste that has left is spread over all the time, so that an idle hour is not a month's.
    first, end = (record.since, record.until) if gone else (uses[0].start, uses[-1].end)
    start = whole_cycles(first, end)
    quiet = [use for use in uses if use.known and use.busy_s < rule.below * use.observed_s]
    if not quiet or quiet[-1].start < start:
        start = first
    uses, quiet = ([use for use in each if use.start >= start] for each in (uses, quiet))
    if not any(use.known for use in uses):
        return None

    # Of a workload that is busy on the whole, only the quiet hours are waste.
    counted = uses if _is_low(uses, rule.below) or not quiet else quiet
    totals = _totals(counted)
    span = WindowTotals(totals, record.peak(counted).devices)
    utilization, devices = _utilization(counted), totals.device_s / totals.seconds
    cause = rule.cause(span, utilization)
    wasted = _idle_cost(counted, record.asked) * bool(quiet) if totals.priced_s > 1e-3 else None
    per_month = wasted and wasted / (end - start) * HOUR * HOURS_PER_MONTH

    when = f"over {format_duration(end - start)}"
    if counted is quiet or gone:
        when = f"for {format_duration(totals.seconds)} of {format_duration(end - start)}"
    why = explain(cause, span, devices)
    peak = record.peak(record.uses)
    spare, sizing = None, ""
    if alert.details["cause"] == "kv_cache_full":  # the ledger does not hold the cache's use
        cause, why = "kv_cache_full", "the KV cache is full while compute idles"
    elif not gone:
        held = min(devices, *(use.observed_s / use.seconds for use in (uses[-1], whole[-1])))
        spare, sizing = _size(record.uses, peak, held, rule.headroom)
    ended = _ended(uses, quiet, rule.below, gone=gone)
    sentences = [
        f"{alert.subject} kept {text.count(devices)} {alert.labels.get('accelerator', 'devices')} "
        f"{text.percent(utilization)} busy {when}: {why}.",
        "The devices are unpriced."
        if per_month is None
        else f"That wastes {text.money(per_month, alert.currency)} a month"
        + (", if it goes on; under a day has been seen." if end - start < DAY - HOUR else "."),
        "" if ended is None else f"It ended at {format_time(ended)}.",
        sizing,
    ]
    details = alert.details | {
        "cause": cause,
        "utilization": utilization,
        "devices": devices,
        "peak_busy_devices": peak.devices,
        "peak_sample_seconds": peak.sample_seconds if peak.sample_seconds < math.inf else None,
        "spare_devices": spare,
        "wasted_in_window": wasted,
        "window_seconds": end - start,
    }
    summary = " ".join(filter(None, sentences))
    finding = Finding(
        subject=alert.subject, summary=summary, money_per_month=per_month, details=details
    )
    return finding, ended


def outline(
    alert: Alert, sums: Amounts, seconds: float, rules: Sequence[LowUtilization]
) -> Finding:
    """Return a finding from a workload's totals alone, which show no peak and no quiet hours."""
    utilization = sums.busy_s / (sums.busy_s + sums.idle_s)
    low = utilization < _widest(rules, alert.labels).below and sums.unpriced_s < sums.billed_s
    per_month = sums.idle_cost / seconds * HOUR * HOURS_PER_MONTH if low else None
    summary = (
        f"{alert.subject} was {text.percent(utilization)} busy over {format_duration(seconds)}"
        + (f". That wastes {text.money(per_month, alert.currency)} a month" if low else "")
        + ". For its quiet hours and its peak, narrow the report to it."
    )
    details = alert.details | dict.fromkeys(("peak_busy_devices", "spare_devices"))
    details |= {
        "utilization": utilization,
        "devices": sums.billed_s / seconds,
        "wasted_in_window": sums.idle_cost if low else None,
        "window_seconds": seconds,
    }
    return Finding(
        subject=alert.subject, summary=summary, money_per_month=per_month, details=details
    )


def was_quiet(uses: Sequence[PeriodUse], rules: Sequence[LowUtilization]) -> bool:
    """Tell whether some rule would call any of the periods idle."""
    below = max((rule.below for rule in rules), default=0)
    return any(use.known and use.busy_s < below * use.observed_s for use in uses)


def _idle_cost(uses: Sequence[PeriodUse], asked: float) -> float:
    """Return what idle time cost. That from before the range is valued at the range's prices."""
    inside = [use for use in uses if use.end > asked and not use.unpriced_s]
    if (seconds := sum(use.idle_s for use in inside)) <= 0:
        return sum(use.idle_cost for use in uses)
    rate = sum(use.idle_cost for use in inside) / seconds
    return sum(use.idle_cost if use.end > asked else rate * use.idle_s for use in uses)


def _widest(rules: Sequence[LowUtilization], labels: Mapping[str, str]) -> LowUtilization:
    """Return the rule that is last to call a subject busy."""
    covering = (rule for rule in rules if rule.causes != ("hang",) and rule.covers(labels))
    default = LowUtilization.model_validate({"name": LowUtilization.kind})
    return max(covering, key=lambda rule: rule.below, default=default)


def _utilization(uses: Sequence[PeriodUse]) -> float:
    return sum(use.busy_s for use in uses) / sum(use.observed_s for use in uses)


def _is_low(uses: Sequence[PeriodUse], below: float) -> bool:
    return any(use.known for use in uses) and _utilization(uses) < below


def _totals(uses: Sequence[PeriodUse]) -> Totals:
    sums = PeriodUse._make(map(sum, zip(*uses, strict=True)))
    return Totals(
        seconds=sums.seconds,
        device_s=sums.billed_s,
        busy_s=sums.busy_s,
        idle_s=sums.idle_s,
        idle_cost=sums.idle_cost,
        priced_s=sums.billed_s - sums.unpriced_s,
        memory=sums.memory_fraction_s,
        memory_s=sums.memory_s,
        work=sums.work,
        work_s=sums.work_s,
    )


def _ended(
    uses: Sequence[PeriodUse], quiet: Sequence[PeriodUse], below: float, *, gone: bool
) -> float | None:
    """Return when idling ended. It has not if the last day was low, or if it comes back daily."""
    known = [use for use in uses if use.known]
    if gone or not quiet:
        return (quiet or known)[-1].end
    yesterday = known[-1].end - DAY
    daily = quiet[-1].end > yesterday and quiet[-1].end - quiet[0].start > DAY
    low = _is_low([use for use in known if use.start >= yesterday], below)
    return None if daily or low or quiet[-1] is known[-1] else quiet[-1].end


def _size(
    uses: Sequence[PeriodUse], peak: Peak, held: float, headroom: float
) -> tuple[int | None, str]:
    """Return how many devices could go, and why. A day can show that none can, but no more."""
    needed = max(math.ceil(peak.devices * (1 + headroom) - 1e-6), any(use.work for use in uses))
    spare = max(0, math.floor(held + 0.05) - needed)
    basis = (
        f"{format_duration(peak.sample_seconds)} samples"
        if peak.sample_seconds < math.inf
        else "data, with older sums taken at their worst,"
    )
    seen = format_duration(sum(use.seconds for use in uses if use.known))
    evidence = f"the peak in {seen} of {basis} was {text.count(peak.devices)} busy devices"
    margin = f"{text.percent(headroom)} of headroom"
    if not spare:
        return 0, f"None can go for good: {evidence}, which with {margin} needs them all."
    if not covers_a_week(uses):
        return None, f"It takes a whole week to tell how many are needed; {evidence}."
    if not needed:
        return spare, f"{text.plural(spare, 'device')} could go: {evidence}."
    # Utilization says nothing of the memory that a replica needs, or of redundancy.
    return spare, (
        f"At most {text.plural(spare, 'device')} could go: {evidence}, which the rest cover with "
        f"{margin}. Bursts inside a sample, whole replicas and a spare may need more "
        "(see fleetctl advise)."
    )
