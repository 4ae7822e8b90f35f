"""A range's findings. Rules say what to look at, and the figures of waste come from the ledger."""

from collections.abc import Callable, Mapping
from functools import cache

from msgspec.structs import asdict, replace

from fleet_collector.alerting import queries, slow
from fleet_collector.ledger import periods
from fleet_collector.ledger.demand import Demand
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_core.units import WEEK
from fleet_cost.tables import Tables
from fleet_rules.alerts import Alert, by_stake
from fleet_rules.fleet import WorkloadKey
from fleet_rules.idle import Record, sum_up
from fleet_rules.kinds.low_utilization import LowUtilization
from fleet_rules.kinds.unused_capacity import UnusedCapacity
from fleet_rules.machine import Episode, alert_of
from fleet_rules.ruleset import load_rules

# However short the range, a workload is judged on this much of its past.
_LOOKBACK = 4 * WEEK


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
    start = min(since, end - _LOOKBACK)
    # Demand that came after the range must fit in what is left, too.
    demand = cache(lambda: Demand(ledger, start, periods.present(ledger)))
    rules = [rule for rule in ruleset.rules if isinstance(rule, LowUtilization)]

    def restate(episode: Episode) -> Alert | None:
        alert = episode.alert
        if not (held and keeps(alert.labels)):
            return None
        if alert.kind != LowUtilization.kind or alert.details["cause"] == "hang":
            return None
        key = WorkloadKey.parse(episode.key)
        record = Record(demand().of_workload(key), demand().peaks(key), max(held[0], start), end)
        if not (summed := sum_up(alert, record, rules)):
            return None
        finding, ended = summed
        state = "firing" if ended is None else "resolved"
        return replace(alert, **asdict(finding), state=state, resolved_at=ended)

    stored = queries.findings(settings.state_dir, since, until, restate, episodes)
    found = [alert for alert in stored if alert.kind != UnusedCapacity.kind]
    unused: dict[str, Alert] = {}
    currency = tables.terms.currency
    for rule in ruleset.rules if end > since else ():
        if isinstance(rule, UnusedCapacity):
            asked = slow.SlowQuery(
                rule, ledger, tables, settings, min(since, end - rule.window), end
            )
            for each in slow.answer(asked).subjects:
                if rule.covers(each.labels) and rule.judge(each, None):
                    alert = alert_of(rule, each, rule.describe(each, currency), currency, end)
                    unused.setdefault(each.key, replace(alert, state="firing", fired_at=end))
    return sorted((a for a in (*found, *unused.values()) if keeps(a.labels)), key=by_stake)
