"""Assembling a report."""

from collections.abc import Iterable, Sequence

from fleet_collector.analysis.chargeback import Charged
from fleet_collector.analysis.figures import Figures, Sums, figures, latency_figures, ratio
from fleet_collector.analysis.forecast import Forecast, forecast
from fleet_collector.analysis.narrowing import Folding
from fleet_collector.analysis.report import AdjustmentRow, ClosedMonth, Coverage, Report
from fleet_collector.analysis.request import Request, calendar, previous_range
from fleet_collector.analysis.sources import (
    Adjusted,
    Entry,
    ReportSource,
    booked_until,
    budgeted,
    simulated_share,
)
from fleet_collector.ledger.queries import Key, group, selector
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.settings import ReportSettings
from fleet_core.errors import InputError
from fleet_core.labels import CALENDAR, check_dimensions
from fleet_core.text import UNASSIGNED, count
from fleet_core.units import HOUR, format_duration, format_time
from fleet_cost.tables import Tables
from fleet_cost.usage import Account, changes_anything

_NOTHING = Sums()


def dimensions_read(request: Request, tables: Tables) -> list[str]:
    """Return all that a report reads of an account. Its source need tell no others apart."""
    noted = ("team", "site", "accelerator", "plan", "simulated")
    return [*request.by, *request.where, *request.pools, *budgeted(tables), *noted]


def build_report(
    source: ReportSource,
    tables: Tables,
    request: Request,
    settings: ReportSettings,
    *,
    forecasts: bool = True,
    ungrouped: ReportSource | None = None,
) -> Report:
    """Return a report without findings.

    The forecast is faster from `ungrouped`, a source that need not know the request's `by`.
    """
    known = source.dimensions()
    check_dimensions(request.by, (*known, *CALENDAR), "--by")
    check_dimensions(request.where, known, "--where")
    return _Builder(source, request, settings).report(
        tables, (ungrouped or source) if forecasts else None
    )


def _named(by: Sequence[str], key: Key) -> Figures:
    return {name: label or UNASSIGNED for name, label in zip(by, key, strict=True)}


class _Builder:
    def __init__(self, source: ReportSource, request: Request, settings: ReportSettings) -> None:
        self._source = source
        self._request = request
        self._passes = selector(request.where)
        self._weight = settings.input_weight
        self._since, self._until = source.snap(request.since), source.snap(request.until)
        self._labels = [name for name in request.by if name not in CALENDAR]
        self._extent = source.extent()
        self._entries = source.entries(self._since, self._until)
        self._charged = self._charging(self._since, self._until)
        self._folding = Folding(
            self._entries, request.own_labels, request.where, settings.max_label_values
        )

    def report(self, tables: Tables, for_forecast: ReportSource | None) -> Report:
        source, request, since, until = self._source, self._request, self._since, self._until
        currency = source.currency(since, until)
        entries = self._charged.entries(since, until) if request.spread else self._entries
        adjusted = self._charged.adjustments(since, until)
        before = self._previous_range()
        earlier = self._earlier(before, currency)
        (total,) = self._rows(entries, earlier, adjusted, (), since, until, always=True)
        if unit := next((name for name in CALENDAR if name in request.by), None):
            rows = self._calendar_rows(unit)
        else:
            rows = self._rows(entries, earlier, adjusted, self._labels, since, until)
        first, last = [format_time(t, request.zone) for t in self._extent or ()] or (None, None)
        simulated = simulated_share(source, since, (e for e in self._entries if self._passes(e[0])))
        return Report(
            since=format_time(since, request.zone),
            until=format_time(until, request.zone),
            tz=str(request.zone),
            currency=currency,
            simulated=simulated != 0,
            simulated_fraction=simulated,
            by=list(request.by),
            filters=request.filters,
            input_weight=self._weight,
            previous_since=format_time(max(0, before[0]), request.zone),
            previous_until=format_time(max(0, before[1]), request.zone),
            data_since=first,
            data_until=last,
            total=total,
            rows=rows,
            coverage=self._coverage(total),
            forecast=self._forecast(for_forecast, tables, currency) if for_forecast else None,
            notes=[
                *self._empty_note(rows),
                *self._folding.notes,
                *self._electricity_note(tables),
                *source.notes(since, until),
                *self._start_note(rows),
            ],
            closed=[
                ClosedMonth(each.month, each.tz, format_time(each.closed_at, request.zone))
                for each in source.closings()
                if each.since < until and each.until > since
            ],
            adjustments=[row for each in adjusted for row in self._adjustment(each)],
        )

    def _charging(self, since: float, until: float) -> Charged:
        dimensions = (*self._request.where, *self._labels)
        return Charged(self._source, self._request, (since, until), dimensions)

    def _changes(self, entries: Iterable[Entry], by: Sequence[str]) -> dict[Key, Sums]:
        """Return the groups whose money or hours some adjustments change."""
        found = group(entries, by, self._request.where, self._folding.key)
        return {key: sums for key, sums in sorted(found.items()) if changes_anything(sums)}

    def _adjustment(self, adjusted: Adjusted) -> Iterable[AdjustmentRow]:
        """Yield its row, unless it cancels out or the filters leave nothing of it."""
        if own := [e for e in adjusted.entries if self._passes(e[0]) and changes_anything(e[1])]:
            whole = self._changes(own, ()).get((), Sums())
            yield AdjustmentRow(
                adjusted.closing.month if adjusted.closing else None,
                *adjusted.cause,
                amount=whole.cost,
                device_hours=whole.billed_s / HOUR,
                rows=[
                    _named(self._labels, key) | {"amount": sums.cost}
                    for key, sums in self._changes(own, self._labels).items()
                ],
            )

    def _same_currency(self, since: float, until: float, currency: str) -> bool:
        try:
            return self._source.currency(int(since), int(until)) == currency
        except InputError:
            return False

    def _previous_range(self) -> tuple[float, float]:
        """Return the period before, cut to the part of this one that has passed."""
        start, end = previous_range(self._since, self._until, self._request.zone)
        reached = booked_until(self._extent, self._source.now)
        if self._since < reached < self._until:
            end = min(end, start + reached - self._since)
        return start, end

    def _earlier(self, span: tuple[float, float], currency: str) -> list[Entry] | None:
        """Return the previous period's spend, if the data goes back to its start."""
        slack = min(HOUR, (span[1] - span[0]) / 100)
        if not self._extent or self._extent[0] > span[0] + slack:
            return None
        if not self._same_currency(*span, currency):
            return None
        whole, rest = divmod(span[1], PERIOD)
        edge = whole * PERIOD
        charged = self._charging(span[0], edge + PERIOD * bool(rest))
        entries = charged.entries(span[0], edge, spend_only=True)
        if rest:
            entries = entries + [
                (account, Sums._make(value * rest / PERIOD for value in sums))
                for account, sums in charged.entries(edge, edge + PERIOD, spend_only=True)
            ]
        return entries

    def _rows(
        self,
        entries: list[Entry],
        earlier: list[Entry] | None,
        adjusted: list[Adjusted],
        by: Sequence[str],
        since: int,
        until: int,
        *,
        always: bool = False,
    ) -> list[Figures]:
        where, shown = self._request.where, self._folding.key
        sums: dict[Key, Sums] = ({(): Sums()} if always else {}) | group(entries, by, where, shown)
        previous = group(earlier or (), by, where, shown)
        if entries:  # spend that has stopped is part of the change
            sums = {key: Sums() for key, before in previous.items() if before.cost} | sums
        posted = self._changes((entry for each in adjusted for entry in each.entries), by)
        sums = dict.fromkeys(posted, Sums()) | sums
        latencies = self._source.latencies(since, until, by, where, shown) if sums else {}
        rows = []
        for key, amounts in sorted(sums.items()):
            row = _named(by, key)
            row |= figures(amounts, self._weight)
            row |= latency_figures(latencies.get(key))
            known = earlier is not None and row["cost"] is not None
            before = previous.get(key, _NOTHING)
            was = before.cost if known else None
            if not was and before.unpriced_s:
                was = None
            # Hours that gained or lost a price would read as a change in spend.
            alike = bool(before.unpriced_s) == bool(amounts.unpriced_s)
            more = row["cost"] - was if was is not None and alike else None
            row |= {"previous_cost": was, "cost_change": ratio(more, was), "cost_difference": more}
            row["adjustment_cost"] = posted.get(key, _NOTHING).cost
            rows.append(row)
        # The order of equal rows must not hang on how their sums were rounded.
        return sorted(rows, key=lambda r: (-round(r["cost"] or 0, 8), UNASSIGNED in map(r.get, by)))

    def _calendar_rows(self, unit: str) -> list[Figures]:
        source, request = self._source, self._request
        rows = []
        last = max(self._since, min(self._until, source.snap(None)))
        for date, *edges in calendar(self._since, last, request.zone, unit):
            since, until = map(source.snap, edges)
            entries = self._charged.entries(since, until)
            adjusted = self._charged.adjustments(since, until)
            dates = {"day": date, "month": date[:7]}
            for row in self._rows(entries, None, adjusted, self._labels, since, until):
                rows.append({name: dates.get(name) or row[name] for name in request.by} | row)
        return rows

    def _coverage(self, total: Figures) -> Coverage:
        def accelerators(field: str) -> list[str]:
            accounts = (account for account, sums in self._entries if getattr(sums, field))
            return sorted({account.accelerator for account in filter(self._passes, accounts)})

        return Coverage(
            unobserved_device_hours=total["unobserved_device_hours"],
            unpriced_device_hours=total["unpriced_device_hours"],
            list_priced_device_hours=total["list_priced_device_hours"],
            unpriced_accelerators=accelerators("unpriced_s"),
            list_priced_accelerators=accelerators("list_priced_s"),
        )

    def _forecast(self, source: ReportSource, tables: Tables, currency: str) -> Forecast | None:
        where = self._request.where
        scopes = [{"team"}, *({*dict(scope)} for scope in tables.label_budgets)]
        # A budget is for all of its spend, so no other filter can apply to it.
        if not any(where.keys() <= names for names in scopes):
            return None
        if not self._extent or currency != tables.terms.currency:
            return None

        def snapped(since: float, until: float) -> tuple[int, int]:
            return source.snap(since), source.snap(None if until >= source.now else until)

        def spend(since: float, until: float, by: Key) -> dict[Key, Sums]:
            span = snapped(since, until)
            return group(
                Charged(source, self._request, span, by).entries(*span, spend_only=True), by
            )

        def adjusted(since: float, until: float, by: Key) -> dict[Key, Sums]:
            span = snapped(since, until)
            posted = Charged(source, self._request, span, by).adjustments(*span)
            return group((entry for each in posted for entry in each.entries), by)

        def asked(scope: dict[str, str]) -> bool:
            account = Account().having(scope.items())
            return where.keys() <= scope.keys() <= known and self._passes(account)

        known = {*source.dimensions()}
        as_of = min(self._until, source.now)
        result = forecast(spend, tables, self._request.zone, self._extent, as_of, adjusted)
        result.teams = [row for row in result.teams if asked(row.where)]
        result.labels = [row for row in result.labels if asked(row.where)]
        return result if any(row.spent for row in result.rows) else None

    def _electricity_note(self, tables: Tables) -> Iterable[str]:
        """Say how much owned time has no electricity in its cost."""
        owned = [(a, sums) for a, sums in self._entries if a.plan == "owned" and self._passes(a)]
        hours = missing = 0.0
        for (name,), sums in group(owned, ["site"]).items():
            row, site = figures(sums, self._weight), tables.terms.site(name)
            metered = max(row["energy_coverage"] or 0, row["host_energy_coverage"] or 0)
            known = metered if site.price_per_kwh is not None else 0
            hours += row["device_hours"]
            missing += row["device_hours"] * (1 - known)
        if missing > 0.005 * hours:
            yield (
                f"The spend leaves out electricity for {count(missing)} owned device-hours, which "
                "have no power reading, or no price_per_kwh in sites.csv."
            )

    def _start_note(self, rows: list[Figures]) -> Iterable[str]:
        """Say so if the range begins before the data does."""
        if rows and not self._extent:
            yield "No device has reported yet, so this is only what capacity.csv bills."
        elif rows and self._extent and (first := self._extent[0]) > self._since:
            yield (
                f"The data starts at {format_time(first, self._request.zone)}, "
                f"{format_duration(first - self._since)} after the range does."
            )

    def _empty_note(self, rows: list[Figures]) -> Iterable[str]:
        if rows:
            return
        if self._since == self._until:
            yield "The range is shorter than the ledger's periods, so it holds none. Widen it."
        elif self._entries:
            yield "Nothing in this range matches the filters."
        elif self._extent:
            first, last = (format_time(edge, self._request.zone) for edge in self._extent)
            yield f"Nothing was booked in this range. There is data from {first} to {last}."
        else:
            yield (
                "Nothing has been booked yet. Start with fleetctl import or fleetctl up. "
                "For a simulated fleet, run fleetctl demo --keep demo and add --config "
                "demo/collector.toml."
            )
