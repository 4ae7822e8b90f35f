"""A report's figures over time, and a source that reads no more than one request needs."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

from fleet_collector.analysis.figures import Figures, figures, latency_figures, ratio
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.slices import steps, sums_between
from fleet_collector.analysis.sources import SPEND_FIELDS, Entry, LedgerSource, ReportSource
from fleet_collector.ledger import closed, queries
from fleet_collector.ledger.account_groups import AccountGroups
from fleet_collector.ledger.queries import Key, KeyOf, Latency, Where, key_of, selector
from fleet_collector.ledger.store import Ledger
from fleet_cost.tables import Tables
from fleet_cost.usage import AMOUNT_FIELDS, Account


class FilteredSource(LedgerSource):
    """The accounts that pass a request's filters, in one state of the ledger.

    With `only`, it reads no other fields, and tells accounts apart by the request's dimensions
    alone. A request that spreads unassigned cost needs every account, and gets them.
    """

    def __init__(
        self,
        ledger: Ledger,
        tables: Tables,
        request: Request,
        *,
        only: Collection[str] = (),
        among: Callable[[Account], bool] = lambda _: True,
        latency: bool = True,
    ) -> None:
        names = (*request.by, *request.where)
        super().__init__(ledger, tables, (*names, *request.pools))
        passes, self._fields, self._latency = selector(request.where), only, latency

        def fold(account: Account) -> Account | None:
            if not request.spread and not (passes(account) and among(account)):
                return None
            if only and not request.spread:
                return Account().having(zip(names, key_of(account, names), strict=True))
            return account.pooled() if self._pooled else account

        self._groups = AccountGroups(ledger, fold)
        self._read = cache(self._read_anew)
        self._timed = cache(lambda: queries.with_same_workloads(ledger, request.where))

    def entries(self, since: float, until: float, *, spend_only: bool = False) -> list[Entry]:
        """Return each group's sums."""
        return self._read(since, until, spend_only)

    def _read_anew(self, since: float, until: float, spend_only: bool) -> list[Entry]:
        fields = SPEND_FIELDS if spend_only else self._fields or AMOUNT_FIELDS
        found = closed.by_account(
            self._ledger, since, until,
            fields=fields, silence=self._tariffs, pooled=self._pooled, groups=self._groups,
        )  # fmt: skip
        return self._summed(found)

    def latencies(
        self, since: int, until: int, by: Sequence[str], where: Where, key: KeyOf
    ) -> dict[Key, Latency]:
        """Return merged histograms, unless it was told that none are needed."""
        if not self._latency:
            return {}
        return queries.latencies(self._ledger, since, until, by, where, key, self._timed())


class Trend(NamedTuple):
    """Figures in each step of a range."""

    step: str  # such as 'hour' or 'day'
    edges: list[int]
    rows: list[dict[Key, Figures]]  # by the request's dimensions; a step may have none

    def values(self, name: str, key: Key = ()) -> list[float | None]:
        """Return one group's figure in each step."""
        return [row[key][name] if key in row else None for row in self.rows]


def trend(
    source: ReportSource, request: Request, weight: float, like: Trend | None = None
) -> Trend:
    """Return a report's figures, and some rates, in steps that suit the range or are `like`'s."""
    step, edges = like[:2] if like else steps(source, request)
    reached = (source.extent() or (0, 0))[1]
    rows = []
    for since, until, found in sums_between(source, request, edges, request.by):
        timed = source.latencies(since, until, request.by, request.where, key_of) if found else {}
        seconds = (reached if since < reached < until else until) - since
        row = {}
        for key, sums in found.items():
            own = figures(sums, weight) | latency_figures(timed.get(key))
            row[key] = own | {
                "devices": sums.billed_s / seconds,
                "device_watts": ratio(
                    sums.measured_j + sums.modelled_j, sums.measured_s + sums.modelled_s
                ),
                "throttled_fraction": ratio(sums.throttled_s, sums.busy_s + sums.idle_s),
                "input_tokens_per_second": ratio(own["input_tokens"], seconds),
                "output_tokens_per_second": ratio(own["output_tokens"], seconds),
            }
        rows.append(row)
    return Trend(step, edges, rows)
