"""Finding the hosts that a review need not replay, because no window rule can fire for them.

The test is generous: it tries every start that a rule's window may have had, and ignores whatever
else the rule asks. The rules themselves then judge the hosts that are left.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import groupby

import numpy as np
from msgspec.structs import astuple

from fleet_collector.ledger import books, columns, periods
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY
from fleet_cost.catalogue import Catalogue
from fleet_cost.columns import Columns, Floats, Ints, groups
from fleet_cost.usage import Account
from fleet_rules.fleet import WorkloadKey
from fleet_rules.kinds.low_utilization import PINNED, LowUtilization

_FIELDS = (
    ("busy_s",),
    ("busy_s", "idle_s"),
    ("input_tokens", "output_tokens", "requests", "units"),
    ("measured_j",),
    ("measured_s",),
)
# A window starts up to a twelfth early, and a quarter of it may lack data.
_LONGEST, _SLACK = 1.5, 3 * PERIOD
_MARGIN = 1e-4  # on each threshold, for rounding


class _Work(Columns):
    """What workloads did, by period."""

    workload: Ints
    start: Ints
    busy_s: Floats
    observed_s: Floats
    work: Floats
    joules: Floats
    limit_joules: Floats


class _Fleet:
    """Hosts and workloads, numbered together, and which of them belong to each other."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._rated = {chip.name: chip.tdp_watts for chip in catalogue}
        self._numbers: dict[WorkloadKey | str, int] = {}
        self._joined: dict[int, set[int]] = defaultdict(set)
        self.needed: set[int] = set()
        self.note = cache(self._note)

    def _note(self, account: Account) -> tuple[int, float]:
        """Return the number of an account's workload, and the power limit of its devices."""
        if not account.host:
            return -1, 0.0
        host, workload = (
            self._numbers.setdefault(each, len(self._numbers))
            for each in (account.host, WorkloadKey.of(account))
        )
        self._joined[host].add(workload)
        self._joined[workload].add(host)
        if account.rack:  # whose history the review fills in
            self.needed.add(host)
        return workload, self._rated.get(account.accelerator) or 0.0

    def hosts(self) -> set[str] | None:
        """Return the hosts that are needed or joined to what is. None is all of them."""
        reached, edge = set(self.needed), self.needed
        while edge := {other for each in edge for other in self._joined[each]} - reached:
            reached |= edge
        if len(reached) == len(self._numbers):
            return None
        return {key for key, n in self._numbers.items() if isinstance(key, str) and n in reached}


def hosts_to_replay(
    ledger: Ledger, catalogue: Catalogue, rules: Sequence[LowUtilization], run: Sequence[Period]
) -> set[str] | None:
    """Return the hosts that a rack or a rule needs in some periods. None is all of them."""
    if any(period.seconds > PERIOD for period in run):
        return None
    fleet = _Fleet(catalogue)
    earlier: list[_Work] = []
    reach = _LONGEST * max((rule.window for rule in rules), default=0) + _SLACK
    silent = [period.start for period in run if period.latest <= period.start]
    for day, own in groupby(run, lambda period: periods.floor(period.start, DAY)):
        work = _Work.concatenate([*earlier, _read(ledger, fleet, list(own))])
        work = work[~np.isin(work.workload, [-1, *fleet.needed])]
        # Only their capacity moves the clock through a silence.
        fleet.needed.update(work.workload[np.isin(work.start, silent)].tolist())
        first, group = groups(work.workload, work.start)
        sums = [np.bincount(group, each).astype(float) for each in astuple(work)[2:]]
        work = _Work(work.workload[first], work.start[first], *sums)
        for rule in rules if len(work) else ():
            rows = np.flatnonzero(work.start >= day)
            fleet.needed.update(work.workload[_may_fire(rule, work, rows)].tolist())
        earlier = [work[work.start >= day + DAY - reach]]
    return fleet.hosts()


def _read(ledger: Ledger, fleet: _Fleet, run: list[Period]) -> _Work:
    rows = columns.book_rows(ledger, "books", run, _FIELDS)
    first, place = groups(ids := rows[:, 1].astype(np.int64))
    notes = [fleet.note(account) for account in ledger.accounts.many(ids[first].tolist())]
    rows = np.hstack((np.reshape(notes, (-1, 2))[place], rows[:, :1], rows[:, 2:]))
    unsettled = [
        (*fleet.note(account), p.start, *(sum(getattr(each, n) for n in ns) for ns in _FIELDS))
        for p in run
        if p.dirty
        for account, each in books.current(ledger, p).items()
    ]
    rows = np.vstack((rows, *unsettled))
    workload, limit, start, busy_s, observed_s, work, joules, measured_s = rows.T
    keys = workload.astype(np.int64), start.astype(np.int64)
    return _Work(*keys, busy_s, observed_s, work, joules * (limit > 0), limit * measured_s)


def _may_fire(rule: LowUtilization, work: _Work, rows: Ints) -> Ints:
    """Return those of some rows at which a window may end that is too idle, or that hangs."""
    key = work.workload * 2**40 + work.start

    def some_window_is_negative(amounts: Floats, ends: Ints) -> Ints:
        # A window starts after one of the rows from `earliest` to before `latest`, or with it.
        earliest = key.searchsorted(key[ends] - round(_LONGEST * rule.window + _SLACK))
        latest = key.searchsorted(key[ends] + PERIOD - int(rule.window) + 1, "right")
        before = np.append(0, amounts.cumsum())
        spans = np.column_stack((earliest, np.minimum(latest, ends) + 1)).ravel()
        negative = before[ends + 1] < np.maximum.reduceat(before, spans)[::2]
        return ends[np.flatnonzero(negative & (latest > earliest))]

    found = rows[:0]
    if set(rule.causes) - {"hang"}:
        excess = work.busy_s - (rule.below + _MARGIN) * work.observed_s
        found = some_window_is_negative(excess, rows)
    if "hang" in rule.causes:
        unused = (PINNED - _MARGIN) * work.observed_s - work.busy_s
        pinned = some_window_is_negative(unused, rows[work.work[rows] <= 0])
        drawn = work.joules - (rule.hang_power + _MARGIN) * work.limit_joules
        found = np.append(found, some_window_is_negative(drawn, pinned))
    return found
