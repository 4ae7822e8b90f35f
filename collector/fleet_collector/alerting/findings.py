"""A range's findings. Rules say what to look at, and the figures of waste come from the ledger."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any

from msgspec.structs import asdict, replace

from fleet_collector.alerting import queries, slow
from fleet_collector.analysis.team_limits import visible_alerts
from fleet_collector.ledger import periods
from fleet_collector.ledger.demand import Demand, by_workload
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_core.units import DAY, WEEK
from fleet_cost.tables import Tables
from fleet_cost.usage import Account, Amounts, total
from fleet_rules import idle
from fleet_rules.alerts import Alert, by_stake
from fleet_rules.cycles import PeriodUse
from fleet_rules.fleet import WorkloadKey
from fleet_rules.kinds.held_idle import HeldIdle
from fleet_rules.kinds.low_utilization import LowUtilization
from fleet_rules.kinds.unused_capacity import UnusedCapacity
from fleet_rules.machine import Episode, alert_of
from fleet_rules.rule import Rule
from fleet_rules.ruleset import load_rules
from fleet_rules.subjects import present, shared

# However short the range, a workload is judged on this much of its past.
_LOOKBACK = 4 * WEEK
# With more data than this in the range, it is judged on that much alone, not on all of the range.
_LONGEST_READ = 9 * WEEK
# A report reads this many periods of workloads in all, and at least this many workloads.
_PERIODS_READ, _WORKLOADS_READ = 30_000, 10


def findings(
    settings: CollectorSettings,
    tables: Tables,
    ledger: Ledger,
    since: float,
    until: float,
    episodes: list[Episode] | None = None,
    keeps: Callable[[Mapping[str, str]], bool] = lambda _: True,
) -> list[Alert]:
    """Return the findings of `episodes` or else the stored ones, whose labels `keeps` takes."""
    try:
        ruleset = load_rules(settings.rules, settings.rules_encoding)
    except InputError:  # the collector and `fleetctl rules check` tell of it; a report goes on
        ruleset = load_rules(None)
    held = periods.extent(ledger)
    end = min(until, periods.ceiling(held[1])) if held else since
    idling = _Idling(ledger, ruleset.rules, since, end, held or (end, end))
    if episodes is None:
        episodes = queries.fired_in(settings.state_dir, "since", since, until)
    episodes = [e for each in episodes for e in idling.as_booked(each) if keeps(e.alert.labels)]
    stored = queries.findings(settings.state_dir, since, until, idling.restater(episodes), episodes)
    found = _each_waste_once([alert for alert in stored if alert.kind != UnusedCapacity.kind])
    unused: dict[str, Alert] = {}
    currency = tables.terms.currency
    for rule in ruleset.rules if end > since else ():
        if isinstance(rule, UnusedCapacity):
            asked = slow.SlowQuery(
                rule, ledger, tables, settings, min(idling.judged_from, end - rule.window), end
            )
            for each in slow.answer(asked).subjects:
                if rule.covers(each.labels) and rule.judge(each, None):
                    alert = alert_of(rule, each, rule.describe(each, currency), currency, end)
                    unused.setdefault(each.key, replace(alert, state="firing", fired_at=end))
    found += (alert for alert in unused.values() if keeps(alert.labels))
    return sorted(visible_alerts(ledger, found), key=by_stake)


def _each_waste_once(alerts: list[Alert]) -> list[Alert]:
    """Add who holds a workload's idle devices to its finding, which has the money."""

    def place(alert: Alert) -> tuple[str | None, ...]:
        return tuple(map(alert.labels.get, ("site", "team", "workload", "namespace")))

    held = [a for a in alerts if a.kind == HeldIdle.kind and a.state == "firing"]
    remedies: dict[tuple[str | None, ...], list[str]] = {}
    for alert in held:
        remedies.setdefault(place(alert), []).append(str(alert.details["remedy"]))
    told = {place(alert) for alert in alerts if _is_idle(alert)}
    return [alert for alert in held if place(alert) not in told] + [
        replace(alert, summary=f"{alert.summary} {'; '.join(remedies[place(alert)])}")
        if _is_idle(alert) and place(alert) in remedies
        else alert
        for alert in alerts
        if alert.kind != HeldIdle.kind
    ]


def _is_idle(alert: Alert) -> bool:
    return alert.kind == LowUtilization.kind and alert.details["cause"] != "hang"


class _Idling:
    """What the ledger says of the workloads that rules found idle between `since` and `end`."""

    def __init__(
        self,
        ledger: Ledger,
        rules: Iterable[Rule[Any]],
        since: float,
        end: float,
        held: tuple[float, float],
    ) -> None:
        self._ledger, self._since, self._end = ledger, since, end
        self._first, self._last = held
        self._rules = [rule for rule in rules if isinstance(rule, LowUtilization)]
        self._long = end - max(since, self._first) > _LONGEST_READ
        self.judged_from = end - _LOOKBACK if self._long else since
        self._start = min(self.judged_from, end - _LOOKBACK)
        self._labels = cache(self._labels_of)

    @cached_property
    def _demand(self) -> list[Demand]:
        """The latest demand must fit in what is left too, even if it came after the range."""
        latest, present = periods.floor(self._last - _LOOKBACK), periods.present(self._ledger)
        if latest <= self._end:
            return [Demand(self._ledger, self._start, present)]
        spans = (self._start, self._end), (latest, present)
        return [Demand(self._ledger, *span) for span in spans]

    def _uses(self, key: WorkloadKey) -> list[PeriodUse]:
        return [use for demand in self._demand for use in demand.of_workload(key)]

    @cached_property
    def _booked(self) -> dict[WorkloadKey, dict[Account, Amounts]]:
        return by_workload(self._ledger, self._since, self._end)

    def as_booked(self, episode: Episode) -> Iterator[Episode]:
        """Yield an episode under its workload's labels in the ledger, which a reprice changes."""
        alert = episode.alert
        booked = self._labels(episode.key) if _is_idle(alert) else {}
        own = next((rule.labels for rule in self._rules if rule.name == alert.rule), {})
        for key, changes in booked.items():
            labels = present(**alert.labels | changes | own)
            yield replace(episode, key=key, alert=replace(alert, labels=labels))
        if not booked:
            yield episode

    def _labels_of(self, stored: str) -> dict[str, dict[str, str]]:
        """Return the keys that a workload has now, with their labels. An empty one is gone."""
        old = WorkloadKey.parse(stored)
        keys = [old] if old in self._booked else [k for k in self._booked if k[2:] == old[2:]]
        if len(keys) > 1:  # it was divided, or it has a namesake at another site or in another team
            keys = [k for k in keys if idle.was_quiet(self._uses(k), self._rules)]
        found = {}
        for key in keys:
            each = [
                dict(a.labels, site=a.site, team=a.team, rack=a.rack) for a in self._booked[key]
            ]
            found[key.text] = {name: "" for labels in each for name in labels} | shared(each)
        return found

    def restater(self, episodes: list[Episode]) -> Callable[[Episode], Alert | None]:
        """Return what gives each episode its figures: in full, or for the cheapest in outline."""
        keys = {WorkloadKey.parse(e.key) for e in episodes if _is_idle(e.alert)}
        outlined: dict[WorkloadKey, Amounts] = {}
        start = max(self._first, periods.floor(min(self.judged_from, self._end - WEEK), DAY))
        each = sum(len(demand.periods) for demand in self._demand) if keys else 0
        most = max(_WORKLOADS_READ, _PERIODS_READ // (each or 1))
        if len(keys) > most:
            books = by_workload(self._ledger, start, self._end)
            sums = {key: total(books[key].values()) for key in keys & books.keys()}
            ranked = sorted(sums, key=lambda key: (-round(sums[key].idle_cost, 6), key))
            outlined = {key: sums[key] for key in ranked[most:]}
        for demand in self._demand if keys else ():
            demand.expect(keys - outlined.keys())

        def restate(episode: Episode) -> Alert | None:
            if not _is_idle(alert := episode.alert):
                return None
            if self._long and (alert.resolved_at or self._end) < self._start:
                return None  # the alert's own figures stand
            if (key := WorkloadKey.parse(episode.key)) in outlined:
                last = min(periods.ceiling(self._end, DAY), self._last)
                finding = idle.outline(alert, outlined[key], last - start, self._rules)
                return replace(alert, **asdict(finding))
            peaks = {at: p for demand in self._demand for at, p in demand.peaks(key).items()}
            span = max(self._first, self._start), self._end, self.judged_from
            record = idle.Record(self._uses(key), peaks, *span)
            if not (summed := idle.sum_up(alert, record, self._rules)):
                return None
            finding, ended = summed
            state = "firing" if ended is None else "resolved"
            return replace(alert, **asdict(finding), state=state, resolved_at=ended)

        return restate
