"""Checking a host's rows against each other, and finding how often they were taken."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

from fleet_collector.ingest.files.records import FileDevice, FileRecord, Labels
from fleet_collector.ledger.schema import PERIOD
from fleet_core.errors import InputError
from fleet_core.messages import MAX_INTERVAL_SECONDS
from fleet_core.units import DAY, HOUR, format_duration, format_time
from fleet_cost.sheets import Sheet

_INSTANT = attrgetter("start_ms", "device")
_GAUGES = attrgetter("utilization", "power_watts", "memory_fraction", "host_watts")
_COUNTS = attrgetter("input_tokens", "cached_tokens", "output_tokens", "requests")
# Of a row's Labels, those that a device's rows must agree on, and those that divide it.
_PLACE, _TENANT = slice(1, 4), slice(4, None)


class ClashError(Exception):
    """Two rows give different readings for one device at one time. They are its arguments."""


def distinct(records: list[FileRecord], labels: Sequence[Labels]) -> list[FileRecord]:
    """Return ordered rows without repeats, and with a device divided among its workloads."""
    if len(set(map(_INSTANT, records))) == len(records):
        return records
    kept: list[FileRecord] = []
    for _, same in groupby(records, _INSTANT):
        first, *others = same
        tenants = {labels[first.labels][_TENANT]: first}
        for record in others:
            twin = tenants.setdefault(labels[record.labels][_TENANT], record)
            agrees = labels[twin.labels][_PLACE] == labels[record.labels][_PLACE]
            # Two sites may each have a host of this name, which is not one shared device.
            agrees &= labels[first.labels].site == labels[record.labels].site
            if not agrees or _COUNTS(twin) != _COUNTS(record) or _GAUGES(first) != _GAUGES(record):
                raise ClashError(first if twin is record else twin, record)
        for _, record in sorted(tenants.items()):
            record.share = 1 / len(tenants)
            kept.append(record)
    return kept


@dataclass
class Pace:
    """How far apart a host's rows are, from each to the next of its device."""

    usual_ms: int  # the median
    regular: bool
    shortest_ms: int
    longest_ms: int


@dataclass
class HostSurvey:
    """What one host's rows add up to."""

    rows: int = 0
    duplicates: int = 0
    first: dict[int, FileRecord] = field(default_factory=dict)  # by device
    last_ms: dict[int, int] = field(default_factory=dict)
    pace: Pace | None = None
    peak_utilization: float = 0.0
    serving: set[int] = field(default_factory=set)  # labels of rows with output or requests
    rows_by_labels: Counter[int] = field(default_factory=Counter)
    uncounted: int = 0  # rows that lack their output in a quarter hour in which others have it


def survey_host(
    buckets: Iterable[list[FileRecord]], labels: Sequence[Labels], jitter: float
) -> HostSurvey:
    """Read a host's rows through. Raises ClashError."""
    found = HostSurvey()
    steps: Counter[int] = Counter()
    first, last_ms = found.first, found.last_ms
    for bucket in buckets:
        records = distinct(bucket, labels)
        found.rows += len(records)
        found.duplicates += len(bucket) - len(records)
        taken = []
        for record in records:
            if (before := last_ms.get(record.device)) is None:
                first[record.device] = record
            else:
                taken.append(record.start_ms - before)
            last_ms[record.device] = record.start_ms
        steps.update(taken)
        found.serving |= {r.labels for r in records if r.output_tokens or r.requests}
        found.rows_by_labels.update([record.labels for record in records])
        found.uncounted += _uncounted(records)
        found.peak_utilization = max(
            found.peak_utilization, max([record.utilization or 0.0 for record in records])
        )
    del steps[0]
    found.pace = _pace(steps, jitter) if steps else None
    return found


def _uncounted(records: list[FileRecord]) -> int:
    counted = [r for r in records if r.output_tokens is not None]
    if len(counted) in (0, len(records)):
        return 0
    period_ms = PERIOD * 1000
    counters = {(r.device, r.labels, r.start_ms // period_ms) for r in counted}
    devices = {device for device, _, _ in counters}
    instants = {(r.labels, r.start_ms) for r in counted}
    return sum(
        (r.device, r.labels, r.start_ms // period_ms) in counters
        for r in records
        if r.device in devices and (r.labels, r.start_ms) not in instants
    )


def _pace(steps: Counter[int], jitter: float) -> Pace:
    total, seen, usual = steps.total(), 0, 0
    for usual in sorted(steps):
        if (seen := seen + steps[usual]) * 2 >= total:
            break
    shorter = sum(count for step, count in steps.items() if step * (1 + jitter) < usual)
    longer = sum(count for step, count in steps.items() if step > usual * (1 + jitter))
    # Longer steps are gaps, but shorter ones say that the interval may be shorter too.
    regular = shorter <= 0.05 * total and shorter + longer <= 0.5 * total
    return Pace(usual, regular, min(steps), max(steps))


def clash_error(
    sheet: Sheet, host: str, device: FileDevice, one: FileRecord, other: FileRecord
) -> InputError:
    """Return the error for two rows that cannot both be right."""
    first, second = sorted((one.line, other.line))
    return sheet.error(
        second,
        f"differs from line {first} about device {device} of {host} at "
        f"{format_time(one.start_ms / 1000)}; keep one, and check that times have their seconds "
        "and that no two hosts share a name",
    )


def spell(ms: int) -> str:
    """Return a step between rows as --interval takes it."""
    return f"{ms / 1000:g}s" if ms % 1000 else format_duration(ms / 1000)


def infer_interval(name: str, hosts: dict[str, HostSurvey], jitter: float) -> int:
    """Return the milliseconds that a row covers, if the file leaves no doubt."""
    paces = {host: found.pace for host, found in hosts.items() if found.pace}
    fix = "pass --interval with the time that one row covers"
    if not paces:
        raise InputError(f"{name}: no device has two rows to show the interval; {fix}")
    for host, pace in paces.items():
        if not pace.regular:
            spread = f"{spell(pace.shortest_ms)} to {spell(pace.longest_ms)}"
            raise InputError(f"{name}: the rows of {host} are from {spread} apart; {fix}")
    ranked = sorted((pace.usual_ms, host) for host, pace in paces.items())
    (least, quickest), (most, slowest) = ranked[0], ranked[-1]
    if most > least * (1 + jitter):
        raise InputError(
            f"{name}: rows are {spell(least)} apart on {quickest} but {spell(most)} on {slowest}; "
            f"import them separately, or {fix}"
        )
    usual = ranked[len(ranked) // 2][0]
    whole = round(usual, -3)
    interval = whole if abs(whole - usual) <= 0.05 * usual else usual
    # A long step is believed only if it is a round one, or comes more than once.
    repeated = any(found.rows > 2 * len(found.first) for found in hosts.values())
    customary = interval <= HOUR * 1000 or DAY * 1000 % interval == 0
    if interval > MAX_INTERVAL_SECONDS * 1000 or not (customary or repeated):
        raise InputError(f"{name}: rows are {spell(interval)} apart, which may be a gap; {fix}")
    return interval
