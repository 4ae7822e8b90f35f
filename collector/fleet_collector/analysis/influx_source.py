"""A whole fleet's sums, from the InfluxDB that its collectors share."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fleet_collector.analysis.figures import ApiRates, Sums, sums_of
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.sources import SPEND_FIELDS, Adjusted, Entry
from fleet_collector.influx.entries import MEASUREMENTS, TAGS, select_sums
from fleet_collector.influx.lines import tag_value
from fleet_collector.influx.server import InfluxError, InfluxServer
from fleet_collector.ledger import periods
from fleet_collector.ledger.adjustments import Cause
from fleet_collector.ledger.closings import Closing
from fleet_collector.ledger.latency_queries import Latency
from fleet_collector.ledger.queries import Key, KeyOf, Where
from fleet_collector.ledger.schema import ADJUSTED, PERIOD
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_core.text import UNASSIGNED
from fleet_core.units import DAY
from fleet_cost.tables import Tables
from fleet_cost.unit_costs import Breakdown
from fleet_cost.usage import AMOUNT_FIELDS, Account, Amounts, merge, tidy

_FIELDS = (*Breakdown._fields, *AMOUNT_FIELDS[:-1])


def as_stored(request: Request) -> Request:
    """Return a request whose filters are spelt as InfluxDB holds those labels."""
    where = {
        name: tuple(value and tag_value(value) for value in values)
        for name, values in request.where.items()
    }
    return dataclasses.replace(request, where=where)


class InfluxSource:
    """The `cost` measurement. `cost_hourly` would miss the last hour of a stopped collector."""

    def __init__(self, settings: CollectorSettings, tables: Tables) -> None:
        if settings.influxdb is None:
            raise InputError("--source influxdb needs an [influxdb] table in the configuration")
        self._server = InfluxServer(settings.influxdb)
        self._tables = tables
        self._tags = (*TAGS, *settings.influxdb.labels)
        self.now = time.time()

    def dimensions(self) -> Sequence[str]:
        """Return the tags."""
        return self._tags

    def snap(self, time: float | None) -> int:
        """Return the edge of a quarter hour."""
        if time is None or time >= self.now:
            return periods.ceiling(time or self.now)
        return periods.floor(time)

    def extent(self) -> tuple[float, float] | None:
        """Return when the first entry's quarter hour began, and when the last one's ends."""
        earliest = next(self._rows("SELECT first(cost) FROM cost WHERE {}".format), None)
        latest = next(
            self._rows("SELECT last(cost) FROM cost WHERE {}".format, backwards=True), None
        )
        if not (earliest and latest):
            return None
        first, last = earliest["time"] // 10**9, latest["time"] // 10**9
        return first, min(last + PERIOD, max(last, self.now))

    def entries(self, since: float, until: float, *, spend_only: bool = False) -> list[Entry]:
        """Return the sums for each set of tags."""
        rows = self._sums("cost", SPEND_FIELDS if spend_only else _FIELDS, since, until)
        entries = merge(map(self._entry, rows)).items()
        # Labels that a correction has emptied leave entries that add up to nothing.
        return [entry for entry in entries if any(entry[1][-len(AMOUNT_FIELDS) :])]

    def closings(self) -> list[Closing]:
        """Return nothing: each collector closes its own months."""
        return []

    def adjustments(self, since: float, until: float) -> list[Adjusted]:
        """Return all that was posted in a range as one, since entries do not name their cause."""
        fields = (*SPEND_FIELDS, "list_cost", "busy_s", "idle_s", "unobserved_s")
        entries = [
            (self._account(row), Sums()._replace(**{name: row.get(name) or 0.0 for name in fields}))
            for row in self._sums(MEASUREMENTS[ADJUSTED], fields, since, until)
        ]
        return [Adjusted(None, Cause("unknown", "Changes to closed months"), entries)]

    def latencies(
        self, since: int, until: int, by: Sequence[str], where: Where, key: KeyOf
    ) -> dict[Key, Latency]:
        """Return nothing: quantiles cannot be merged."""
        return {}

    def currency(self, since: int, until: int) -> str:
        """Return the configured currency."""
        return self._tables.terms.currency

    def may_be_simulated(self, since: int) -> bool:
        """Tell whether a collector with simulated samples wrote entries that do not mark them."""
        counts = self._rows(
            "SELECT count(cost), count(simulated_s) FROM cost WHERE {}".format, since
        )
        totals = self._rows("SELECT max(simulated_samples) FROM collector WHERE {}".format)
        return any(row["count"] != row["count_1"] for row in counts) and any(
            row["max"] for row in totals
        )

    def notes(self, since: int, until: int) -> list[str]:
        """Say what InfluxDB lacks."""
        return [
            "Read from InfluxDB, which holds what each collector has sent so far, and no latency, "
            "peak memory or findings."
        ]

    def _sums(
        self, measurement: str, fields: Sequence[str], since: float, until: float
    ) -> list[dict[str, Any]]:
        groups = [f'"{tag}"' for tag in self._tags]
        rows = self._rows(
            lambda during: select_sums(measurement, fields, during, *groups),
            self.snap(since),
            self.snap(until),
        )
        return list(rows)

    def _account(self, row: dict[str, Any]) -> Account:
        tags = ((tag, row.get(tag) or "") for tag in self._tags)
        return Account().having(pair for pair in tags if pair[1] != UNASSIGNED)

    def _entry(self, row: dict[str, Any]) -> Entry:
        account = self._account(row)
        parts = Breakdown._make(row.get(name) or 0.0 for name in Breakdown._fields)
        amounts = tidy(Amounts._make(row.get(name) or 0.0 for name in AMOUNT_FIELDS))
        # The first release's entries lack these two, which follow from the tags.
        idle = amounts.idle_cost
        parts = parts._replace(
            allocated_idle_cost=idle * account.held, unallocated_cost=idle * (not account.held)
        )
        return account, sums_of(parts, amounts, ApiRates.of(account.model, self._tables))

    def _rows(
        self,
        statement: Callable[[str], str],
        since: int = 0,
        until: int | None = None,
        *,
        backwards: bool = False,
    ) -> Iterator[dict[str, Any]]:
        end = periods.ceiling(self.now + DAY) if until is None else until
        try:
            yield from self._server.query_range(statement, since, end, backwards=backwards)
        except InfluxError as error:
            raise InputError(f"cannot read InfluxDB: {error}") from None
