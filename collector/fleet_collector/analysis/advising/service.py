"""The fleet's advice, for commands, the report, the rules and InfluxDB."""

from collections.abc import Iterator

from fleet_collector import callers
from fleet_collector.analysis.advising.history import read_profiles
from fleet_collector.analysis.advising.inputs import load_models, load_runs
from fleet_collector.analysis.savings import followed
from fleet_collector.ledger import periods
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings.advisor import AdvisorSettings
from fleet_core.errors import suggest
from fleet_core.units import format_time
from fleet_cost.advice.bakeoffs import BakeoffRun
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.results import Advice, WorkloadAdvice
from fleet_cost.advice.verdicts import add_up, advise_fleet
from fleet_cost.tables import Tables
from fleet_rules.rule import Computed

_OWN_EVIDENCE = (
    "This advice rests on your teams' workloads alone. With other teams' as evidence, or with "
    "commitments shared among them, the whole fleet's advice can differ."
)


def fleet_advice(
    ledger: Ledger,
    tables: Tables,
    settings: AdvisorSettings,
    since: float | None = None,
    until: float | None = None,
) -> Advice:
    """Return advice from a range, by default the `lookback` that ends with the last sample.

    Raises InputError for a fault in a bake-off or a model's file.
    """
    caller = callers.current()
    warnings: list[str] = []
    models, runs = load_models(settings), load_runs(settings, tables.catalogue, warnings)
    with ledger.reading():
        held = periods.extent(ledger)
        last = held[1] if held else ledger.clock()
        end = last if until is None else min(until, last)
        start = end - settings.lookback if since is None else since
        start = min(max(start, held[0] if held else 0), end)
        profiles = [p for p in read_profiles(ledger, start, end) if caller.sees(p.account.team)]
        # Prices are those of the moment asked about, even if the traffic is older.
        now = ledger.clock() if until is None else min(until, ledger.clock())
        results = (each.measured for each in followed(ledger))
        moves = [result.move for result in results if result and result.move]
        fleet = AdvisedFleet(profiles, tables, settings, models, runs, now, moves)
        workloads, commitments = advise_fleet(fleet)
    if caller.limited:
        warnings = [_OWN_EVIDENCE]
    elif profiles:
        warnings += _unused(settings, runs, fleet)
    return Advice(
        since=format_time(start),
        until=format_time(end),
        currency=tables.terms.currency,
        horizon_months=settings.horizon_months,
        total=add_up(workloads),
        workloads=tuple(workloads),
        commitments=tuple(commitments),
        warnings=tuple(warnings),
    )


def _unused(
    settings: AdvisorSettings, runs: list[BakeoffRun], fleet: AdvisedFleet
) -> Iterator[str]:
    """Name what the user gave that matches nothing, since a typo would silently drop it."""
    names = sorted({each.profile.name for each in fleet.situations})
    for entry in settings.workloads:
        if not any(entry.matches(name) for name in names):
            hint = suggest(entry.name, names)
            yield f"advisor.workloads: {entry.name!r} matches no workload{hint}"
    sellers = {*fleet.tables.catalogue.providers()}
    sellers |= {site.provider.casefold() for site in fleet.tables.terms.sites.values()}
    sellers |= {price.name.casefold() for price in fleet.tables.api_prices.values()}
    for provider in sorted({name for entry in settings.workloads for name in entry.providers}):
        if provider.casefold() not in sellers:
            yield f"advisor.workloads: no prices from {provider!r}{suggest(provider, sellers)}"
    served = {name for each in fleet.situations for name in fleet.names(each)}
    for model, file in {run.model: run.file for run in runs}.items():
        if fleet.models.identity(model) not in served:
            yield f"{file}: no workload serves {model!r}, so its bake-off is not used"


def subjects(
    ledger: Ledger, tables: Tables, settings: AdvisorSettings, since: float, until: float
) -> list[Computed[WorkloadAdvice]]:
    """Return what `cheaper_accelerator` rules judge: the advice, from no more than `lookback`."""
    advice = fleet_advice(ledger, tables, settings, max(since, until - settings.lookback), until)
    found: dict[str, Computed[WorkloadAdvice]] = {}
    for each in sorted(advice.workloads, key=_tenant):
        key = "/".join((each.site, each.workload, each.model, each.accelerator))
        # Only a namesake has its tenant in its key, so that stored alerts keep theirs.
        key = "/".join((key, *_tenant(each))) if key in found else key
        found[key] = Computed(key, each.own_labels | each.labels, each)
    return list(found.values())


def _tenant(advice: WorkloadAdvice) -> tuple[str, str]:
    return advice.team, advice.own_labels.get("namespace", "")
