"""Checking a host's rows against each other, and finding how often they were taken."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from fleet_collector.ingest.files.records import FIGURES, FileDevice, FileRows, Labels, RowPlace
from fleet_collector.ledger.schema import PERIOD
from fleet_core.errors import InputError
from fleet_core.messages import MAX_INTERVAL_SECONDS
from fleet_core.units import DAY, HOUR, format_duration, format_time
from fleet_cost.columns import Flags, Ints, by_key, groups, integers, run_starts
from fleet_cost.sheets import Sheet

_GAUGES, _COUNTS = FIGURES[:4], FIGURES[4:]
# Of a row's Labels, those that a device's rows must agree on, and those that divide it.
_SITE, _PLACE, _TENANT = slice(1, 2), slice(1, 4), slice(4, None)


class ClashError(Exception):
    """Two rows give different readings for one device at one time. They are its arguments."""


def distinct(rows: FileRows, labels: Sequence[Labels]) -> FileRows:
    """Return ordered rows without repeats, and with a device divided among its workloads."""
    if (is_first := run_starts(rows.start_ms, rows.device)).all():
        return rows
    tenant, place, site = _ranks(rows, labels, _TENANT, _PLACE, _SITE)
    instant = is_first.cumsum() - 1
    kept, alike = groups(instant, tenant)
    first, twin = np.flatnonzero(is_first)[instant], kept[alike]
    # Two sites may each have a host of this name, which is not one shared device.
    agrees = (place == place[twin]) & (site == site[first])
    agrees &= _same(rows, _COUNTS, twin) & _same(rows, _GAUGES, first)
    if not agrees.all():
        row = int(agrees.argmin())
        raise ClashError(rows.place(first[row] if twin[row] == row else twin[row]), rows.place(row))
    return replace(rows[kept], tenants=np.bincount(instant[kept])[instant[kept]])


def _ranks(rows: FileRows, labels: Sequence[Labels], *parts: slice) -> Iterator[Ints]:
    """Yield for some parts of Labels each row's rank among the rows' values of that part."""
    first, number = groups(rows.labels)
    for part in parts:
        values = [labels[each][part] for each in rows.labels[first].tolist()]
        ranks = {value: rank for rank, value in enumerate(sorted(set(values)))}
        yield integers([ranks[value] for value in values])[number]


def _same(rows: FileRows, names: Sequence[str], others: Ints) -> Flags:
    same = np.ones(len(rows), bool)
    for column in (getattr(rows, name) for name in names):
        same &= (column == column[others]) | np.isnan(column) & np.isnan(column[others])
    return same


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
    first: dict[int, RowPlace] = field(default_factory=dict)  # by device
    last_ms: dict[int, int] = field(default_factory=dict)
    pace: Pace | None = None
    peak_utilization: float = 0.0
    serving: set[int] = field(default_factory=set)  # labels of rows with output or requests
    rows_by_labels: Counter[int] = field(default_factory=Counter)
    uncounted: int = 0  # rows that lack their output in a quarter hour in which others have it


def survey_host(parts: Iterable[FileRows], labels: Sequence[Labels], jitter: float) -> HostSurvey:
    """Read a host's rows through. Raises ClashError."""
    found = HostSurvey()
    steps: Counter[int] = Counter()
    for part in parts:
        rows = distinct(part, labels)
        found.rows += len(rows)
        found.duplicates += len(part) - len(rows)
        order = by_key(rows.device)
        starts, is_first = rows.start_ms[order], run_starts(rows.device[order])
        steps.update(_counted(np.diff(starts)[~is_first[1:]]))
        firsts, lasts = order[is_first].tolist(), starts[np.roll(is_first, -1)].tolist()
        for row, last_ms in sorted(zip(firsts, lasts, strict=True)):
            first = rows.place(row)
            if found.first.setdefault(first.device, first) is not first:
                steps[first.start_ms - found.last_ms[first.device]] += 1
            found.last_ms[first.device] = last_ms
        found.serving.update(_counted(rows.labels[(rows.output_tokens > 0) | (rows.requests > 0)]))
        found.rows_by_labels.update(_counted(rows.labels))
        found.uncounted += _uncounted(rows)
        found.peak_utilization = np.fmax.reduce(rows.utilization, initial=found.peak_utilization)
    del steps[0]
    found.pace = _pace(steps, jitter) if steps else None
    return found


def _counted(values: Ints) -> dict[int, int]:
    each, counts = np.unique(values, return_counts=True)
    return dict(zip(each.tolist(), counts.tolist(), strict=True))


def _uncounted(rows: FileRows) -> int:
    counted = ~np.isnan(rows.output_tokens)
    if counted.all() or not counted.any():
        return 0

    def has_count(*keys: Ints) -> Flags:
        _, group = groups(*keys)
        return np.bincount(group, counted)[group] > 0

    in_period = has_count(rows.start_ms // (PERIOD * 1000), rows.labels, rows.device)
    return int(np.count_nonzero(in_period & ~has_count(rows.start_ms, rows.labels)))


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
    sheet: Sheet, host: str, device: FileDevice, one: RowPlace, other: RowPlace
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
