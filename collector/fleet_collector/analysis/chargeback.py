"""Spreading the cost that nobody owns over the teams or a label's values, by their own spend."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product

from fleet_collector.analysis.figures import Sums
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.sources import Adjusted, Entry, ReportSource
from fleet_collector.ledger.closings import cut
from fleet_collector.ledger.queries import Key, group, key_of
from fleet_core.labels import BUILT_IN, CALENDAR, PROVIDER
from fleet_cost.usage import Account, subtract

# Only money moves. Hours, energy and tokens stay where they were measured.
_MOVED = (
    *("busy_cost", "idle_cost", "unobserved_cost", "prepaid_cost", "list_cost"),
    *("unassigned_idle_cost", "unused_capacity_cost", "training_cost", "inference_cost"),
    *("allocated_idle_cost", "unallocated_cost"),
)


class Charged:
    """The parts of one range, with unassigned money spread if the request asks for that.

    A closed month is spread by its own spend, and so are its adjustments. Otherwise they would
    move with the months beside it.
    """

    def __init__(
        self,
        source: ReportSource,
        request: Request,
        whole: tuple[float, float],
        dimensions: Sequence[str],
        also: Sequence[str] = (),
    ) -> None:
        self._source, self._request, self._whole = source, request, whole
        self._dimensions, self._also = dimensions, also
        self._weights = cache(lambda since, until: source.entries(since, until, spend_only=True))

    def entries(self, since: float, until: float, *, spend_only: bool = False) -> list[Entry]:
        """Return each account's sums in a part of the range."""
        if not self._request.spread:
            return self._source.entries(since, until, spend_only=spend_only)
        result = []
        for first, last, _ in cut(self._source.closings(), *map(int, self._whole)):
            if (low := max(since, first)) < (high := min(until, last)):
                entries = self._source.entries(low, high, spend_only=spend_only)
                weights = entries if (low, high) == (first, last) else self._weights(first, last)
                result += self._spread(entries, weights)
        return result

    def adjustments(self, since: float, until: float) -> list[Adjusted]:
        """Return the changes to closed months that were posted in a part of the range."""
        found = self._source.adjustments(since, until)
        if not self._request.spread:
            return found
        spans = ((a.closing.since, a.closing.until) if a.closing else self._whole for a in found)
        return [
            each._replace(entries=self._spread(each.entries, self._weights(*span)))
            for each, span in zip(found, spans, strict=True)
        ]

    def _spread(self, entries: list[Entry], weights: list[Entry]) -> list[Entry]:
        pools = self._request.pools
        by_pool: dict[Key, list[Entry]] = defaultdict(list)
        for entry in entries:
            by_pool[key_of(entry[0], pools)].append(entry)
        users: dict[Key, list[Entry]] = defaultdict(list)
        for entry in weights:
            # Capacity that names no site, say, is in a pool with every site.
            for key in {*product(*((value, "") for value in key_of(entry[0], pools)))}:
                users[key].append(entry)
        return [
            entry
            for key, own in by_pool.items()
            for entry in spread(own, users[key], self._dimensions, self._also)
        ]


def spread(
    entries: list[Entry], weights: list[Entry], dimensions: Sequence[str], also: Iterable[str] = ()
) -> list[Entry]:
    """Return entries with unassigned money moved. Only `dimensions` and `also` are kept on it.

    It moves to the values of each of `dimensions` that is the team or a label, in turn, and
    without any to the teams. Where `weights` has no spend to go by, it stays unassigned.
    """
    fixed = {*BUILT_IN, *CALENDAR, PROVIDER} - {"team"}
    payers = [name for name in dict.fromkeys(dimensions) if name not in fixed] or ["team"]
    names = [*payers, *({*dimensions, *also} - {*payers, *CALENDAR})]
    # The spend on each value of a dimension, given those of the dimensions before it.
    spend: dict[Key, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for account, sums in weights:
        key = key_of(account, payers)
        for at, value in enumerate(key):
            if value and sums.cost:
                spend[key[:at]][value] += sums.cost

    result = [entry for entry in entries if all(key_of(entry[0], payers))]
    unassigned = (entry for entry in entries if not all(key_of(entry[0], payers)))
    for key, sums in group(unassigned, names).items():
        account, stated = Account().having(zip(names, key, strict=True)), key[: len(payers)]
        if stated in (parts := _shares(stated, spend)):
            result.append((account, sums))
            continue
        money = Sums(shared_cost=sums.cost, **{name: getattr(sums, name) for name in _MOVED})
        result.append((account, subtract(sums, money)))
        result += [
            (account.having(zip(payers, to, strict=True)), Sums._make(x * part for x in money))
            for to, part in parts.items()
        ]
    return result


def _shares(stated: Key, spend: dict[Key, dict[str, float]]) -> dict[Key, float]:
    """Return the ways to fill in a key's empty values, each with its part."""
    parts: dict[Key, float] = {(): 1.0}
    for value in stated:
        longer: dict[Key, float] = {}
        for key, part in parts.items():
            options = (not value and spend.get(key)) or {value: 1.0}
            whole = sum(options.values())
            longer |= {(*key, name): part * amount / whole for name, amount in options.items()}
        parts = longer
    return parts
