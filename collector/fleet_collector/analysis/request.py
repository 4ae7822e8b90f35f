"""What a report is asked for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from itertools import pairwise

from fleet_collector import callers
from fleet_core.errors import InputError
from fleet_core.labels import BUILT_IN, CALENDAR, POOLED, spell_key
from fleet_core.text import UNASSIGNED
from fleet_core.units import parse_range, parse_zone

_MAX_DAYS = 3700


@dataclass(frozen=True)
class Request:
    """A half-open range, a grouping and a filter."""

    since: float
    until: float | None = None  # everything so far
    zone: tzinfo = UTC
    by: tuple[str, ...] = ("team",)
    where: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    spread: bool = False  # charge unassigned cost to the teams
    pools: tuple[str, ...] = ()  # but only to those with the same values of these dimensions

    def __post_init__(self) -> None:
        """Hold the filter to the caller's teams, however the request was made."""
        if (caller := callers.current()).limited:
            object.__setattr__(self, "where", caller.narrow(self.where))

    @classmethod
    def parse(
        cls,
        *,
        now: float,
        since: str = "30d",
        until: str | None = None,
        tz: str = "UTC",
        by: Iterable[str] = (),
        where: Mapping[str, Iterable[str] | None] | None = None,
        spread: bool = False,
        pools: Iterable[str] = (),
    ) -> "Request":
        """Return the request that some options or query parameters spell."""
        zone = parse_zone(tz)
        start, last = parse_range(since, until, now=now, zone=zone)
        end = None if until in (None, "now") else last
        names, pooling = _keys(by), _keys(pools)
        if unfit := [name for name in pooling if name not in POOLED]:
            raise InputError(f"--pool: {unfit[0]!r} is none of {', '.join(POOLED)}")
        if pooling and not spread:
            raise InputError("--pool says how to spread, so it needs --spread-unassigned")
        kept = {spell_key(name): tuple(values) for name, values in (where or {}).items() if values}
        for name, values in kept.items():
            if name in CALENDAR:
                raise InputError(f"--where: choose a {name} with --since and --until")
            kept[name] = values + (("",) if UNASSIGNED in map(str.casefold, values) else ())
        return cls(start, end, zone, names or cls.by, kept, spread, pooling)

    @property
    def filters(self) -> dict[str, list[str]]:
        """`where` as a result states it, without the empty value that stands for unassigned."""
        return {name: [v for v in values if v] for name, values in self.where.items()}

    @property
    def own_labels(self) -> list[str]:
        """The dimensions that it names which are not built in."""
        return [name for name in (*self.where, *self.by) if name not in (*BUILT_IN, *CALENDAR)]


def _keys(options: Iterable[str]) -> tuple[str, ...]:
    names = (spell_key(name) for each in options for name in each.split(",") if name.strip())
    return tuple(dict.fromkeys(names))


def midnight(day: date, zone: tzinfo) -> float:
    """Return when a local day begins."""
    return datetime.combine(day, time(), zone).timestamp()


def month_start(moment: float, zone: tzinfo, months_on: int = 0) -> float:
    """Return when the local month that holds a moment begins, or a month before or after it."""
    local = datetime.fromtimestamp(moment, zone)
    year, month = divmod(local.year * 12 + local.month - 1 + months_on, 12)
    return midnight(date(year, month + 1, 1), zone)


def calendar(since: float, until: float, zone: tzinfo, unit: str) -> list[tuple[str, float, float]]:
    """Cut a range into local days or months, each with its ISO date."""
    first, last = (datetime.fromtimestamp(edge, zone).date() for edge in (since, until))
    if (last - first).days > _MAX_DAYS:
        raise InputError(f"--by {unit}: the range is over ten years; shorten it")
    days = [first + timedelta(n) for n in range(1, (last - first).days + 1)]
    cuts = [midnight(day, zone) for day in days if unit == "day" or day.day == 1]
    return [
        (datetime.fromtimestamp(start, zone).date().isoformat(), start, end)
        for start, end in pairwise([since, *cuts, until])
        if start < end
    ]


def previous_range(since: float, until: float, zone: tzinfo) -> tuple[float, float]:
    """Return the range before another: as many calendar months or local days, else as long."""
    start, end = (datetime.fromtimestamp(edge, zone) for edge in (since, until))
    if start.time() != time() or end.time() != time():
        return 2 * since - until, since
    if start.day == end.day == 1:
        months = (end.year - start.year) * 12 + end.month - start.month
        return month_start(since, zone, -months), since
    return midnight(start.date() - (end.date() - start.date()), zone), since
