"""Advice and savings, a what-if, commitments, and power plans."""

from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import asdict

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.alerting.racks import RackReport
from fleet_collector.settings import CollectorSettings
from fleet_collector.views import commitments, power_plans, savings
from fleet_collector.web.alert_questions import AskRacks
from fleet_collector.web.finance_questions import AskCommitments
from fleet_collector.web.pages.frame import DownloadablePage, PartError, address, attempt
from fleet_collector.web.pages.widgets import Chart, ChartSeries, Listing, ListingColumn, paged
from fleet_collector.web.questions import Document, Question
from fleet_collector.web.saving_questions import ChangeSaving
from fleet_core.text import UNKNOWN, count
from fleet_cost.advice import wording
from fleet_cost.advice.results import Advice, WorkloadAdvice
from fleet_cost.savings import WASTE, Saving, SavingScope, SavingState
from fleet_rules.alerts import Alert
from fleet_rules.kinds.rack_power import SAFE_LOAD

Tokens = Annotated[float, Meta(ge=1, le=10**7)]
Chips = Annotated[int, Meta(ge=1, le=2048)]

_SAVINGS_SHOWN = 10


class AskAdvicePage(DownloadablePage, kw_only=True):
    """What could be saved and what has been, or everything about one workload."""

    path = "/advice"
    template = "advice.html"
    section = "Advice"
    team_limit = "applied"

    workload: str = ""
    site: str = ""
    team: str = ""
    state: SavingState = "open"  # of the savings that are listed
    limit: Annotated[int, Meta(ge=0)] = _SAVINGS_SHOWN
    sort: str = ""
    q: str = ""
    page: int = 1

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return the verdicts, or all about one workload."""
        return values["advice" if self.workload else "verdicts"]

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the latest advice, which may be some minutes old."""
        from fleet_collector.views import advice as views
        from fleet_collector.web.latest_advice import latest_advice

        latest = latest_advice(settings, now)
        values = {
            "latest": latest,
            "currency": latest.advice.currency,
            "views": views,
            "words": wording,
            "remark": savings.remark,
            "may_change": self.caller.may(ChangeSaving),
        }
        if not self.workload:
            return values | {
                "advice": latest.advice,
                "savings": [each for each in latest.savings.savings if each.state == self.state],
                "verdicts": attempt(self._verdicts, latest.advice),
                "unavoidable": _idle_but_needed(settings, latest.advice, latest.savings.savings),
            }
        advice = views.narrow(latest.advice, self.workload, self.site, self.team)
        return values | {
            "advice": advice,
            "savings": [each for each in latest.savings.savings if _concerns(each, advice)],
            "charts": _charts,
            "what_if": _what_if_address,
        }

    def _verdicts(self, advice: Advice) -> Listing:
        from fleet_collector.views.advice import whole_money

        def cash(amount: float | None) -> str:
            return whole_money(amount, advice.currency)

        columns = [
            ListingColumn("workload", "workload", link=lambda row: row["address"]),
            ListingColumn("verdict", "verdict"),
            ListingColumn("saves", "saves", cash),
            ListingColumn("range", "range", lambda text: text or UNKNOWN),
            ListingColumn("monthly_cost", "a month", cash),
            *(ListingColumn(name, name) for name in ("today", "to", "team")),
        ]
        rows = [
            {
                "workload": each.workload,
                "address": address(
                    "advice", workload=each.workload, site=each.site, team=each.team
                ),
                "team": each.team or None,
                "today": f"{count(each.devices)} x {each.accelerator}",
                "verdict": each.verdict,
                "to": each.shown and each.shown.label,
                "monthly_cost": each.monthly_cost,
                "saves": each.shown and each.shown.monthly_saving,
                "range": each.shown and wording.saving_range(each.shown, each.monthly_cost or 1),
                "caveats": each.shown.caveats if each.shown else (),
            }
            for each in advice.workloads
        ]
        return paged(columns, rows, sort=self.sort, q=self.q, page=self.page)


def _idle_but_needed(
    settings: CollectorSettings, advice: Advice, listed: list[Saving]
) -> list[tuple[WorkloadAdvice, Alert]]:
    """Return the workloads of which an alert says that they waste money, and no saving does."""
    saved = {each.scope.owner for each in listed}
    alerts = {
        SavingScope.of(each.labels).owner: each
        for each in current_alerts(settings.state_dir)
        if each.kind in WASTE and each.money_per_month
    }
    found = {
        owner: (each, alerts[owner])
        for each in advice.workloads
        if (owner := SavingScope.of(each.labels).owner) in alerts and owner not in saved
    }
    return sorted(found.values(), key=lambda pair: -(pair[1].money_per_month or 0))


def _concerns(saving: Saving, advice: Advice) -> bool:
    scope = saving.scope
    return any((scope.workload, scope.team) == (w.workload, w.team) for w in advice.workloads)


def _charts(advice: WorkloadAdvice) -> list[Chart]:
    """Return the workload's own latency curves, and the schedule that is advised."""
    loads, found = [point.load for point in advice.curve], []
    for name, title in (("tpot", "each further token"), ("ttft", "the first token")):
        middle, low, high = (
            [getattr(point, f"{name}_seconds{end}") for point in advice.curve]
            for end in ("", "_low", "_high")
        )
        if any(middle):
            target = getattr(advice, f"{name}_target_seconds")
            series = [
                ChartSeries("p95", middle, "busy"),
                ChartSeries("80% range, low", low, "c5", "dashed"),
                ChartSeries("80% range, high", high, "c5", "dashed"),
                ChartSeries("target", [target] * len(loads), "bad", "dashed"),
            ]
            axis = "Load on one device, in tokens/s"
            found.append(Chart(f"Time for {title}", loads, series, "seconds", x_title=axis))
    if advice.advised and (sizes := advice.advised.schedule):
        series = [
            ChartSeries("advised", sizes, "busy"),
            ChartSeries("today", [advice.devices] * len(sizes), "quiet", "dashed"),
        ]
        axis = "Hours from Monday 00:00 UTC"
        found.append(Chart("Devices", list(range(len(sizes))), series, "count", x_title=axis))
    return found


def _what_if_address(advice: WorkloadAdvice) -> str | None:
    """Return the form's URL, if it knows the model."""
    from fleet_cost.throughput.models import shipped_models

    if not shipped_models().find(advice.model):
        return None
    to = advice.contender and advice.contender.accelerator
    return address("what-if", model=advice.model, source=advice.accelerator, target=to)


class AskMemo(Question[Document], kw_only=True):
    """A workload's one-page decision memo, from the latest advice."""

    path = "/memo"
    returns = Document
    slow = True
    team_limit = "applied"

    workload: str
    site: str = ""
    team: str = ""

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return what `fleetctl advise WORKLOAD --memo` writes."""
        from fleet_collector.views.advice import narrow
        from fleet_collector.views.memo import render_memo
        from fleet_collector.web.latest_advice import latest_advice

        advice = narrow(latest_advice(settings, now).advice, self.workload, self.site, self.team)
        return Document("text/html", render_memo(advice).encode(), [])


class AskWhatIfPage(DownloadablePage, kw_only=True):
    """`fleetctl compare` as a form. `source` and `target` are its --from and --to."""

    path = "/what-if"
    template = "what_if.html"
    section = "Advice"
    team_limit = "needless"

    model: str = "Llama-3.1-8B"
    source: str = "H100-SXM"
    target: str = "TPU-v6e"
    precision: str | None = None
    to_precision: str | None = None
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    tpot: str | None = None
    ttft: str | None = None
    cached: str | None = None
    from_price: float | None = None
    to_price: float | None = None
    concurrency: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    chips: Chips | None = None
    to_chips: Chips | None = None
    split: bool = False

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return the comparison."""
        return values["result"]

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the comparison, and what the form suggests."""
        from fleet_collector.views import comparison
        from fleet_cost.catalogue import load_catalogue
        from fleet_cost.throughput.comparison import Comparison
        from fleet_cost.throughput.models import shipped_models
        from fleet_cost.throughput.what_if import what_if

        given = {n: v for n, v in asdict(self).items() if v is not None and n != "format"}
        result = attempt(what_if, **given)
        curves = None
        if isinstance(result, Comparison):
            speeds, lines, chosen = comparison.curves(result)
            names = result.source.accelerator, result.target.accelerator
            series = [ChartSeries(*line) for line in zip(names, lines, ("c1", "c4"), strict=True)]
            series += [
                ChartSeries(f"{name}, as compared", point, tone, "points")
                for (name, _, tone, _), point in zip(series, chosen, strict=True)
            ]
            title = "Output tokens/s per chip"
            curves = Chart(title, speeds, series, "count", x_title="Tokens/s for each user")
        return {
            "result": result,
            "curves": curves,
            "words": comparison,
            "models": [each.name for each in shipped_models()],
            "chips": sorted(each.name for each in load_catalogue()),
        }


class AskCommitmentsPage(DownloadablePage, kw_only=True):
    """`fleetctl commit` as a form."""

    path = "/commitments"
    template = "commitments.html"
    section = "Advice"
    lengthy = True

    price: str = ""  # CHIP=PRICE, with spaces between several
    discount: str | None = None
    term: str = "1y"
    start: str | None = None
    fall: str | None = None
    devices: Annotated[int, Meta(ge=1, le=10**7)] | None = None
    accelerator: str = ""
    site: str = ""

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return the plan."""
        return values["plan"]

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the plan."""
        options: dict[str, Any] = asdict(self) | {"price": tuple(self.price.split())}
        del options["format"]
        plan = attempt(AskCommitments(**options).answer, settings, now)
        return {"plan": plan, "words": commitments}


class AskPowerPlanPage(DownloadablePage, kw_only=True):
    """`fleetctl racks --rack`, or without a rack, `--plan`."""

    path = "/power-plan"
    template = "power_plan.html"
    section = "Advice"

    rack: str = ""
    site: str = ""
    target: Annotated[int, Meta(ge=1, le=100)] = round(100 * SAFE_LOAD)  # percent of the budget
    since: str = "7d"
    until: str | None = None

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return the racks."""
        racks = values["racks"]
        return racks if isinstance(racks, PartError) else {"racks": racks}

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the racks that have plans, or the one that was asked for."""

        def planned() -> list[RackReport]:
            names, span = (self.rack,) * bool(self.rack), self.span()
            asked = AskRacks(plan=not names, rack=names, target=self.target / 100, **span)
            return [
                each
                for each in asked.answer(settings, now).racks
                if each.plans is not None or each.rack.casefold() == self.rack.casefold()
                if self.site in ("", each.site)
            ]

        return {"racks": attempt(planned), "words": power_plans}
