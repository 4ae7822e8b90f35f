"""The readings of several collectors, as one source for the report's own functions."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from fleet_collector.analysis.figures import Sums
from fleet_collector.analysis.sources import SPEND_FIELDS, Adjusted, Entry
from fleet_collector.ledger import periods
from fleet_collector.ledger.adjustments import Cause
from fleet_collector.ledger.closings import Closing
from fleet_collector.ledger.latency_queries import Latency
from fleet_collector.ledger.queries import Key, KeyOf, Where
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.sites.members import Member, Read
from fleet_collector.sites.messages import Kind, MonthClosed, Names, Reading, SumsTable
from fleet_core.errors import InputError
from fleet_core.labels import BUILT_IN, COLLECTOR, usable_key
from fleet_core.text import some
from fleet_core.units import DAY
from fleet_cost.usage import Account

_PLACES = ("rack", "host")
_MOST_NOTES = 20


class Answers:
    """What the counted collectors have answered so far.

    A reading that is not there yet is empty, and is listed in `wanted`. Whatever was made from it
    must be made again once it has been fetched.
    """

    def __init__(self, members: Sequence[Member], currency: str, now: float) -> None:
        self.members, self.currency, self.now = members, currency, now
        self.wanted: dict[Read, None] = {}
        outlines = [member.holds for member in members]
        # The others would refuse a question with a name that only one collector can spell.
        labels = {name for each in outlines for name in each.dimensions if usable_key(name) == name}
        self.dimensions = [*BUILT_IN, *sorted({*labels, COLLECTOR})]
        self.merged_days = {day for each in outlines for day in each.merged_days}
        self.tariffed = {site for each in outlines for site in each.tariffed}
        extents = [each.extent for each in outlines if each.extent]
        self.extent = (min(e[0] for e in extents), max(e[1] for e in extents)) if extents else None
        self._models: dict[str, str] = {}
        self._accounts: dict[tuple[str, Names, Key, bool], Account] = {}

    def read(self, kind: Kind, by: Names, since: int, until: int) -> list[tuple[Member, Reading]]:
        """Return each collector's reading."""
        if (read := Read(kind, by, max(0, since), max(0, until))).since >= read.until:
            return []
        if all(read in member.readings for member in self.members):
            return [(member, member.readings[read]) for member in self.members]
        self.wanted[read] = None
        return []

    def account(self, member: Member, by: Names, key: Key, *, simulated: bool = False) -> Account:
        """Return the account of a row. Models are spelt as they were first seen, as in a ledger."""
        if (account := self._accounts.get(known := (member.name, by, key, simulated))) is None:
            pairs = (*zip(by, key, strict=True), (COLLECTOR, member.name))
            account = Account(simulated=simulated).having(pairs)
            model = self._models.setdefault(account.model.casefold(), account.model)
            account = self._accounts[known] = account._replace(model=model)
        return account

    def entries(self, member: Member, by: Names, table: SumsTable) -> Iterator[Entry]:
        """Yield the rows of a table. A field that this version does not know is passed over."""
        places = {name: at for at, name in enumerate(table.fields)}
        pick = operator.itemgetter(*(places.get(name, -1) for name in Sums._fields))
        for row in table.rows:
            account = self.account(member, by, row.key, simulated=row.simulated)
            yield account, Sums._make(pick([*row.amounts, 0.0]))

    def closers(self) -> dict[tuple[str, int, int], tuple[list[MonthClosed], list[str], list[str]]]:
        """Return each month's closes, who made them, and who has data in it and has not."""
        found: dict[tuple[str, int, int], tuple[list[MonthClosed], list[str], list[str]]] = {}
        for member in self.members:
            for each in member.holds.closed:
                closes, by, _ = found.setdefault((each.month, each.since, each.until), ([], [], []))
                closes.append(each)
                by.append(member.name)
        for (_, _, until), (_, by, pending) in found.items():
            for member in self.members:
                first = member.holds.extent[0] if member.holds.extent else until
                if member.name not in by and (first < until or member.holds.capacity):
                    pending.append(member.name)
        return dict(sorted(found.items()))


class SitesSource:
    """Every counted collector's sums. Accounts are told apart by `dimensions` and no others."""

    def __init__(
        self,
        answers: Answers,
        dimensions: Iterable[str],
        *,
        among: Callable[[Account], bool] = lambda _: True,
        latency: bool = True,
        only: Collection[str] = (),
    ) -> None:
        self._answers, self._among = answers, among
        self._latency, self._spend_only = latency, bool(only) and {*only} <= {*SPEND_FIELDS}
        self._by = _asked(sorted({*dimensions} & {*answers.dimensions}))
        self.now = answers.now

    def dimensions(self) -> Sequence[str]:
        """Return those that any collector knows, and `collector`."""
        return self._answers.dimensions

    def snap(self, time: float | None) -> int:
        """Return an edge that every collector's periods have, so that all sum the same range."""
        last = extent[1] if (extent := self.extent()) else 0
        if time is None:
            return periods.ceiling(max(self.now, min(last, self.now + DAY)))
        step = DAY if periods.floor(time, DAY) in self._answers.merged_days else PERIOD
        start = periods.floor(time, step)
        latest = last if start < last < start + step else math.inf
        return start + step if start < time >= min(latest, self.now) else start

    def extent(self) -> tuple[float, float] | None:
        """Return the times of the first and last samples of any collector."""
        return self._answers.extent

    def entries(self, since: float, until: float, *, spend_only: bool = False) -> list[Entry]:
        """Return each collector's groups of accounts."""
        kind: Kind = "spend" if spend_only or self._spend_only else "sums"
        found = self._answers.read(kind, self._by, self.snap(since), self.snap(until))
        return [
            entry
            for member, reading in found
            for entry in self._answers.entries(member, self._by, reading.sums or SumsTable())
            if self._among(entry[0])
        ]

    def closings(self) -> list[Closing]:
        """Return the months that every collector with data in them has closed alike."""
        return [
            self._closing(max(closes, key=lambda each: each.closed_at))
            for closes, _, pending in self._answers.closers().values()
            if not pending
        ]

    def _closing(self, closed: MonthClosed) -> Closing:
        month = closed.month, closed.tz, closed.since, closed.until
        return Closing(0, *month, self._answers.currency, 0, b"", b"", 0, closed.closed_at, "", "")

    def adjustments(self, since: float, until: float) -> list[Adjusted]:
        """Return the changes to each collector's closed months, those of one cause together."""
        answers = self._answers
        if not any(member.holds.closed for member in answers.members):
            return []
        # A move between two accounts is an adjustment even where the report shows them as one.
        by = _asked(name for name in answers.dimensions if name in self._by or name not in _PLACES)
        found: dict[tuple[str, int, Cause], Adjusted] = {}
        for member, reading in answers.read("adjustments", by, int(since), int(until)):
            for each in reading.corrections:
                cause = Cause(each.kind, each.cause)
                first = Adjusted(self._closing(each.closed), cause, [])
                same = found.setdefault((each.closed.month, each.closed.since, cause), first)
                same.entries.extend(answers.entries(member, by, each.sums))
        return list(found.values())

    def latencies(
        self, since: int, until: int, by: Sequence[str], where: Where, key: KeyOf
    ) -> dict[Key, Latency]:
        """Return merged histograms. The collectors have applied the report's filters."""
        names = _asked(by)
        found: dict[Key, list[dict[tuple[float, ...], Sequence[float]]]] = defaultdict(
            lambda: [{}, {}]
        )
        answers = self._answers.read("latency", names, since, until) if self._latency else []
        for member, reading in answers:
            for row in reading.latency:
                pair = found[key(self._answers.account(member, names, row.key), by)]
                for merged, histograms in zip(pair, (row.ttft, row.itl), strict=True):
                    for each in histograms:
                        before = merged.get(each.bounds, [0] * len(each.counts))
                        merged[each.bounds] = list(map(operator.add, before, each.counts))
        return {values: Latency(*pair) for values, pair in found.items()}

    def currency(self, since: int, until: int) -> str:
        """Return the report's currency, refusing a range that any collector has in another."""
        for member, reading in self._answers.read("currency", (), since, until):
            if member.holds.currency and reading.currency != self._answers.currency:
                raise InputError(
                    f"{member.name} has priced some of this range in another currency than "
                    f"{self._answers.currency}; run fleetctl reprice there"
                )
        return self._answers.currency

    def may_be_simulated(self, since: int) -> bool:
        """Tell whether any collector says so of the report's range."""
        return any(member.holds.may_be_simulated for member in self._answers.members)

    def notes(self, since: int, until: int) -> list[str]:
        """Say which months only some have closed, and what each says of the range."""
        unsettled = [
            f"{month} is closed at {some(by)}, but at {some(pending)} it is open or closed in "
            "another time zone, so its total can still move."
            for (month, first, last), (_, by, pending) in self._answers.closers().items()
            if pending and first < until and last > since
        ]
        return unsettled + signed_notes(self._answers.read("notes", (), since, until))


def _asked(dimensions: Iterable[str]) -> Names:
    return tuple(name for name in dimensions if name != COLLECTOR)


def signed_notes(found: Iterable[tuple[Member, Reading]]) -> list[str]:
    """Return some collectors' notes, each once, with who says it."""
    said: dict[str, list[str]] = defaultdict(list)
    for member, reading in found:
        for note in reading.notes:
            said[note[:1000]].append(member.name)
    notes = [f"At {some(names)}: {note}" for note, names in said.items()]
    rest = [f"The collectors' own reports have {len(notes) - _MOST_NOTES:,} more notes."]
    return notes[:_MOST_NOTES] + rest * (len(notes) > _MOST_NOTES)
