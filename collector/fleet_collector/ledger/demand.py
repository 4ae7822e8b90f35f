"""Use period by period, for findings: of one workload, or of capacity that nothing drew on."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from fleet_collector.ledger import periods
from fleet_collector.ledger.adjustments import Books
from fleet_collector.ledger.archive.reading import Among
from fleet_collector.ledger.peaks import Peaks
from fleet_collector.ledger.queries import Key, by_account, unsettled
from fleet_collector.ledger.schema import LISTED
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.totals import Totals
from fleet_core.units import DAY
from fleet_cost.facts import Peak
from fleet_cost.usage import UNUSED, Account, Amounts
from fleet_rules.cycles import PeriodUse
from fleet_rules.fleet import WorkloadKey

_PLAIN = PeriodUse._fields[2:-2]
_WORK = ("input_tokens", "output_tokens", "requests", "units")
_WORK_S = ("input_s", "output_s", "units_s")
_SUMS = [*((name,) for name in _PLAIN), _WORK, _WORK_S]
_AMONG = f"FROM {{}} WHERE period {LISTED} AND account {LISTED}"


def by_workload(
    ledger: Ledger, since: float, until: float
) -> dict[WorkloadKey, dict[Account, Amounts]]:
    """Return each workload's accounts, with their time and idle cost over a range's UTC days."""
    found: dict[WorkloadKey, dict[Account, Amounts]] = defaultdict(dict)
    days = periods.floor(since, DAY), periods.ceiling(until, DAY)
    for account, amounts in by_account(ledger, *days, fields=_PLAIN[:-2]).items():
        if amounts.busy_s + amounts.idle_s > 0:
            found[WorkloadKey.of(account)][account] = amounts
    return found


class Demand:
    """Reads a range of one state of the ledger."""

    def __init__(self, ledger: Ledger, since: float, until: float) -> None:
        self._ledger, self._range = ledger, (since, until)
        self.periods = periods.within(ledger, since, until)
        self._settled = json.dumps([period.start for period in self.periods if not period.dirty])
        self._peaks = Peaks(ledger, self.periods)
        self._expected: set[int] = set()

    def expect(self, keys: Iterable[WorkloadKey]) -> None:
        """Name the workloads that will be asked about, so that each archive file is read once."""
        query = "SELECT id FROM accounts WHERE host = ? AND workload = ?"
        for key in keys if self._ledger.archive.moved("books", *self._range) else ():
            self._expected |= {
                n for (n,) in self._ledger.db.execute(query, (key.host, key.workload))
            }
            self._peaks.expect(key.workload, key.host)

    def of_workload(self, key: WorkloadKey) -> list[PeriodUse]:
        """Return a workload's use, oldest first."""
        return self._uses(
            "books" if key.host else "books_pooled",
            lambda account: account.workload == key.workload and WorkloadKey.of(account) == key,
            "host = ? AND workload = ?",
            (key.host, key.workload),
        )

    def unused(self, owner: Callable[[Account], Key], key: Key) -> list[PeriodUse]:
        """Return the periods in which one owner's capacity went unused, whatever its hosts."""
        return self._uses(
            "books_pooled",
            lambda account: account.output == UNUSED and owner(account) == key,
            "host = '' AND workload = ''",
            (),
        )

    def seconds_held(self, wanted: Callable[[Account], bool]) -> float:
        """Return for how long any of some workloads' accounts had devices."""
        return sum(use.seconds for use in self._uses("books_pooled", wanted, "host = ''", ()))

    def of_rack(
        self, site: str, rack: str, fields: Sequence[str]
    ) -> dict[Account, dict[int, Sequence[float]]]:
        """Return some amounts of each account of a rack's hosts, by the start of the period."""
        ledger = self._ledger
        query = (
            "SELECT json_group_array(id) FROM accounts WHERE site = ? AND rack = ? AND host != ''"
        )
        (numbers,) = ledger.db.execute(query, (site, rack)).fetchone()
        query = f"SELECT account, period, {', '.join(fields)} {_AMONG}"
        rows = ledger.archive.select("books", *self._range, query, (self._settled, numbers))
        found: dict[Account, dict[int, Sequence[float]]] = defaultdict(dict)
        for number, start, *values in rows:
            found[ledger.accounts[number]][start] = values
        for start, fresh in self._unsettled(lambda a: bool(a.host) and a[:2] == (site, rack)):
            for account, amounts in fresh.items():
                found[account][start] = [getattr(amounts, field) for field in fields]
        return found

    def host_devices(self, hosts: Iterable[str]) -> dict[str, int]:
        """Return how many devices each of some hosts had when it last reported new labels."""
        query = f"SELECT host, host_devices FROM series WHERE host {LISTED} ORDER BY id"
        return defaultdict(int, self._ledger.db.execute(query, (json.dumps(list(hosts)),)))

    def peaks(self, key: WorkloadKey) -> dict[int, Peak]:
        """Return a workload's peak by the start of the period."""
        return self._peaks.of(key.workload, key.host, lambda each: WorkloadKey.of(each) == key)

    def _uses(
        self, table: str, wanted: Callable[[Account], bool], among: str, values: tuple[str, ...]
    ) -> list[PeriodUse]:
        ledger = self._ledger
        known = ledger.db.execute(f"SELECT id FROM accounts WHERE {among}", values).fetchall()
        numbers = [number for (number,) in known if wanted(ledger.accounts[number])]
        sums = ", ".join(f"total({' + '.join(names)})" for names in _SUMS)
        query = f"SELECT period, {sums} {_AMONG} GROUP BY 1"
        expected = Among("account", self._expected) if self._expected >= set(numbers) else None
        asked = self._settled, json.dumps(numbers)
        stored = ledger.archive.select(table, *self._range, query, asked, among=expected)
        found: dict[int, Sequence[float]] = {row[0]: row[1:] for row in stored}
        for start, fresh in self._unsettled(wanted):
            rows = fresh.values()
            found[start] = [sum(getattr(row, n) for row in rows for n in names) for names in _SUMS]
        uses = (
            PeriodUse(p.start, p.seconds, *found[p.start]) for p in self.periods if p.start in found
        )
        # A correction leaves specks behind in the pooled books.
        return [use for use in uses if use.billed_s > 1e-3]

    def _unsettled(self, wanted: Callable[[Account], bool]) -> Iterator[tuple[int, Books]]:
        """Yield what some accounts' books will be, in each dirty period that has any of them."""
        for start, (accounts, columns) in self._fresh.items():
            if rows := [at for at, account in enumerate(accounts) if wanted(account)]:
                yield start, Totals([accounts[at] for at in rows], columns[:, rows]).books()

    @cached_property
    def _fresh(self) -> dict[int, Totals]:
        return {p.start: unsettled(self._ledger, p).fresh for p in self.periods if p.dirty}
