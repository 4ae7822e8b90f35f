"""The subjects of slow rules, from the ledger.

Rules about days of traffic leave out the open quarter hour, which would be priced just for them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC
from typing import Any, NamedTuple

from fleet_collector.alerting.holders import idle_holders
from fleet_collector.alerting.points import InfluxPoint
from fleet_collector.analysis.explanation import explain_change
from fleet_collector.analysis.forecast import forecast
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.sources import SPEND_FIELDS, LedgerSource
from fleet_collector.ledger import closed, hosts, invoices, periods, queries
from fleet_collector.ledger.demand import Demand
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_core.units import DAY, WEEK
from fleet_cost.tables import Tables
from fleet_cost.tariffs import Tariffs
from fleet_cost.usage import Account, Amounts
from fleet_rules.cycles import whole_cycles
from fleet_rules.kinds.budget_overrun import Outlook
from fleet_rules.kinds.cost_regression import CostRegression, Spend
from fleet_rules.kinds.unused_capacity import Unused
from fleet_rules.kinds.unusual_spend import MIN_EARLIER, DailySpend, DaySpend, UnusualSpend
from fleet_rules.rule import Computed
from fleet_rules.subjects import present, shared

_SERVING = ("site", "team", "workload", "model", "namespace")
_TOKEN_FIELDS = (*SPEND_FIELDS, "output_tokens", "output_s")


class SlowQuery(NamedTuple):
    """What a slow rule is asked about."""

    rule: Any
    ledger: Ledger
    tables: Tables
    settings: CollectorSettings
    since: float
    until: float


class SlowResult(NamedTuple):
    """A slow rule's subjects, and what InfluxDB should get of the same figures."""

    subjects: Sequence[Computed[Any]]
    points: Sequence[InfluxPoint] = ()


def _spends(question: SlowQuery) -> SlowResult:
    rule: CostRegression = question.rule
    found: dict[queries.Key, list[Spend | None]] = {}
    own: dict[queries.Key, list[dict[str, str]]] = defaultdict(list)
    for age in range(rule.baseline + 1):
        end = periods.floor(question.until) - age * rule.window
        books = queries.by_account(
            question.ledger, end - rule.window, end, fields=_TOKEN_FIELDS, pooled=True
        )
        for account in () if age else books:
            own[queries.key_of(account, _SERVING)].append(dict(account.labels))
        for key, amounts in queries.group(books.items(), _SERVING).items():
            if key[2] and amounts.output_s and not amounts.unpriced_s:
                # Tokens made while nobody watched are unknown, so that time's cost is left out.
                cost = amounts.busy_cost + amounts.idle_cost
                spends = found.setdefault(key, [None] * (rule.baseline + 1))
                spends[age] = Spend(cost, amounts.busy_cost, amounts.output_tokens)
    return SlowResult(
        [
            Computed(
                repr(key if key[-1] else key[:-1]),
                shared(own[key]) | present(**dict(zip(_SERVING, key, strict=True))),
                spends,
            )
            for key, spends in found.items()
        ]
    )


def _daily_spends(question: SlowQuery) -> SlowResult:
    rule: UnusualSpend = question.rule
    _, ledger, tables, settings, _, until = question
    today, held = periods.floor(until, DAY), periods.extent(ledger)
    # Only whole days count, and a week more than the window shows the trend.
    first = max(periods.ceiling(held[0], DAY) if held else today, today - rule.window - WEEK)
    starts = range(today - DAY, int(first) - 1, -DAY)
    if len(starts) <= 7 * MIN_EARLIER:
        return SlowResult([])
    source = LedgerSource(ledger, tables, rule.per)
    spend = [queries.group(source.entries(t, t + DAY, spend_only=True), rule.per) for t in starts]
    reported = [DAY - sum(b - a for a, b in periods.silences(ledger, t, t + DAY)) for t in starts]
    subjects = []
    for key in sorted({key for day in spend for key in day}):
        costs = (day[key].cost if key in day else 0.0 for day in spend)
        days, change, markup = list(map(DaySpend, starts, costs, reported)), None, 0.0
        values = dict(zip(rule.per, key, strict=True))
        if (usual := rule.baseline(days)) and rule.stands_out(days, days[0].cost):
            request = Request(starts[0], today, by=(), where={n: (v,) for n, v in values.items()})
            against = usual.start, usual.start + DAY
            try:
                change = explain_change(ledger, tables, request, settings.report, against)
            except InputError:  # the two days are priced in different currencies
                continue
            markup = _markup(ledger, usual.start, starts[0])
        subjects.append(Computed(repr(key), present(**values), DailySpend(days, change, markup)))
    return SlowResult(subjects)


def _markup(ledger: Ledger, earlier: int, later: int) -> float:
    """Return how far the tables lie above the bills that price only the earlier day."""
    bills = [each.adoption for each in invoices.within(ledger, earlier, earlier + DAY)]
    costs = [
        (sum(bill.before.values()), sum(bill.after.get(host, 0) for host in bill.before))
        for bill in bills
        if bill.edges[-1] < later + DAY
    ]
    return max([0.0, *(tables / billed - 1 for tables, billed in costs if billed)])


def _outlooks(question: SlowQuery) -> SlowResult:
    ledger, now = question.ledger, question.until
    tables = question.tables
    if not (tables.budgets or tables.label_budgets) or not (held := periods.extent(ledger)):
        return SlowResult([])

    def spend(since: float, until: float, by: queries.Key) -> dict[queries.Key, Amounts]:
        wanted = queries.Reading(SPEND_FIELDS, queries.can_pool(by))
        return queries.group(closed.read(ledger, since, until, wanted).books().items(), by)

    def adjusted(since: float, until: float, by: queries.Key) -> dict[queries.Key, Amounts]:
        posted = closed.posted(ledger, since, until)
        return queries.group((row for each in posted for row in each.books.items()), by)

    month = forecast(spend, tables, UTC, held, now, adjusted)
    trusted = month.pace_days * DAY >= question.rule.window
    return SlowResult(
        [
            Computed(
                f"{each.name} {month.month}",
                each.where,
                Outlook(each.budget, each.spent, each.forecast if trusted else None, each.name),
            )
            for each in month.rows
            if each.budget is not None
        ]
    )


def _unused(question: SlowQuery) -> SlowResult:
    ledger, tariffs = question.ledger, Tariffs(question.tables.terms)
    if not tariffs.terms.capacity or not (held := periods.extent(ledger)):
        return SlowResult([])
    demand = Demand(ledger, question.since, question.until)
    # Capacity is billed for all of the periods in which the data begins and ends.
    first = held[0] + (held[1] - held[0] < DAY)
    reported = [p for p in demand.periods if p.latest > p.start >= first and p.end <= held[1]]
    if not reported:
        return SlowResult([])
    last = reported[-1]

    def owner(account: Account) -> tuple[str, ...]:
        return account.plan, account.site, account.team, account.accelerator

    pools = defaultdict(list)
    for pool in tariffs.terms.capacity:
        account = tariffs.of_unused(pool, last.start).account
        pools[owner(account._replace(plan=pool.plan))].append(pool)
    subjects = []
    for key, same in pools.items():
        # Only the time since its size last changed says what it costs from here on.
        edges = [edge for p in same for edge in (p.since, p.until) if edge and edge <= last.start]
        start = whole_cycles(max([reported[0].start, *edges]), last.end)
        seconds = {period.start: period.seconds for period in reported if period.start >= start}
        uses = [use for use in demand.unused(owner, key) if use.start in seconds]
        if (count := sum(pool.count for pool in same if pool.holds(last.start))) and len(uses) > 1:
            plan, site, team, accelerator = key
            fewest = min(use.billed_s / use.seconds for use in uses) * (len(uses) == len(seconds))
            whole, cost = sum(seconds.values()), sum(use.unobserved_cost for use in uses)
            unused = Unused(plan, count, whole, sum(u.billed_s for u in uses) / whole, fewest, cost)
            own = shared(dict(tariffs.of_unused(p, last.start).account.labels) for p in same)
            labels = own | present(site=site, team=team, accelerator=accelerator)
            subjects.append(Computed(repr(key), labels, unused))
    return SlowResult(subjects)


def _advice(question: SlowQuery) -> SlowResult:
    # Reports do not need these.
    from fleet_collector.analysis.advising import service as advising
    from fleet_collector.analysis.advising.points import saving_points

    _, ledger, tables, settings, since, until = question
    subjects = advising.subjects(ledger, tables, settings.advisor, since, periods.floor(until))
    found = saving_points([each.value for each in subjects]) if subjects else ()
    return SlowResult(
        subjects, [InfluxPoint(name, tags, dict(fields), until) for name, tags, fields in found]
    )


def _unreported(question: SlowQuery) -> SlowResult:
    rows = hosts.never_reported(question.ledger, question.settings.sites_served, question.until)
    return SlowResult(
        [
            Computed(
                r.host,
                present(site=r.site, rack=r.rack, host=r.host, team=r.team, **dict(r.labels)),
                None,
            )
            for r in rows
            if r.since <= question.since
        ]
    )


def _idle_holders(question: SlowQuery) -> SlowResult:
    return SlowResult(idle_holders(question.rule, question.ledger, question.until))


_SOURCES: dict[str, Callable[[SlowQuery], SlowResult]] = {
    "cheaper_accelerator": _advice,
    "cost_regression": _spends,
    "unusual_spend": _daily_spends,
    "budget_overrun": _outlooks,
    "unused_capacity": _unused,
    "held_idle": _idle_holders,
    "never_reported": _unreported,
}


def answer(question: SlowQuery) -> SlowResult:
    """Return all of a slow rule's subjects, from one state of the ledger."""
    with question.ledger.reading():
        return _SOURCES[question.rule.kind](question)
