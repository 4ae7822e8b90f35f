"""Joining the parts of a deployment, so that its tokens and its cost meet and count once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from fleet_cost.usage import NO_USAGE, WORK, Account, Series, Usage, add, portion

Row = tuple[Series, Usage]
# A team and a namespace, casefolded. Workloads of one name are one deployment for each.
Tenant = tuple[str, str]

# What a deployment is taken to make, by the seconds for which it was counted.
_OUTPUTS = {"inputs": "input_s", "requests": "requests_s", "units": "units_s", "tokens": "output_s"}


def tenant_of(account: Account) -> Tenant:
    """Return what tells apart the deployments of one name at one site."""
    return account.team.casefold(), account.value("namespace").casefold()


def output_of(parts: list[Row]) -> str:
    """Return what a deployment counted, so that unit costs leave out what counted nothing."""
    return "+".join(
        sorted(n for n, at in _OUTPUTS.items() if any(getattr(u, at) for _, u in parts))
    )


def deployments(
    rows: Iterable[Row], account_of: Callable[[Series], Account]
) -> Iterator[list[Row]]:
    """Yield one period's deployments, each with its parts reconciled.

    A frontend's counts stand only where no worker has any. Counts from hosts without devices
    move to the hosts that did the work, and hosts without an endpoint take their head's model.
    An unnamed deployment is its host's.
    """
    namesakes: dict[tuple[str, str, str], dict[Tenant, list[Row]]] = defaultdict(dict)
    rows = list(rows)
    fronts = {series for series, _ in rows if series.role == "frontend"}
    fronted = _fronted(fronts, rows) if fronts else {}
    for row in rows:
        series = row[0]
        name = fronted.get(series, series.workload) if fronted else series.workload
        key = (series.site.casefold(), name, "" if name else series.host)
        namesakes[key].setdefault(tenant_of(account_of(series)), []).append(row)
    for (_, name, _), tenants in namesakes.items():
        for parts in _with_endpoints(tenants) if name else tenants.values():
            by_model: dict[str, list[Row]] = defaultdict(list)
            whole = not name or all(_works(series) and series.model for series, _ in parts)
            for row in parts if whole else _share_model(parts):
                by_model[row[0].model].append(row)
            for same in by_model.values():
                yield same if whole else _move_counts(_count_one_layer(same))


def _fronted(frontends: set[Series], rows: list[Row]) -> dict[Series, str]:
    """Return the workload behind each frontend that is named for its model, as no worker is.

    Pods have their controller's name, so a router and its workers share only their model.
    """
    serving: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        if _works(row[0]) and row[0].workload:
            serving[row[0].site.casefold(), row[0].model].append(row)
    found: dict[Series, str] = {}
    for front in frontends:
        workers = serving[front.site.casefold(), front.model]
        if front.workload == front.model not in ("", *(series.workload for series, _ in workers)):
            namespace = dict(front.workload_labels).get("namespace")
            ranked = [
                (usage.output_s, series.workload)
                for series, usage in workers
                if (theirs := dict(series.workload_labels).get("namespace"))
                and namespace in (None, theirs)
            ]
            found |= {front: max(ranked)[1]} if ranked else {}
    return found


def _works(series: Series) -> bool:
    return bool(series.accelerator) and series.role != "frontend"


def _with_endpoints(tenants: dict[Tenant, list[Row]]) -> Iterable[list[Row]]:
    """Give the endpoints of a tenant that has no workers to the workers that they stand before.

    A frontend often runs on another team's host. Where several teams' workers fit it equally,
    they share its counts by their device time.
    """
    if len(tenants) == 1:
        return tenants.values()
    working = {
        tenant: workers
        for tenant, parts in sorted(tenants.items())
        if (workers := [row for row in parts if _works(row[0]) and row[1].billed_s > 0])
    }
    joined = {tenant: list(parts) if tenant in working else [] for tenant, parts in tenants.items()}
    for tenant in sorted(tenants.keys() - working.keys()):
        for series, usage in tenants[tenant]:
            fits = {other: _fit(series, tenant, other, rows) for other, rows in working.items()}
            best = max(fits.values(), default=0)
            seconds = {
                other: sum(each.billed_s for _, each in working[other])
                for other, fit in fits.items()
                if fit == best > 0
            } or {tenant: 1.0}
            whole, done = sum(seconds.values()), 0.0
            for other, part in seconds.items():
                begin, done = done / whole, done + part
                joined[other].append((series, portion(usage, begin, done / whole)))
    return filter(None, joined.values())


def _fit(endpoint: Series, tenant: Tenant, other: Tenant, workers: list[Row]) -> int:
    """Rank another tenant's workers as those behind an endpoint. Zero rules them out."""
    stated = (endpoint.workload_team, dict(endpoint.workload_labels).get("namespace"))
    pairs = list(zip(tenant, other, strict=True))
    if any(
        own and theirs and ours != theirs for own, (ours, theirs) in zip(stated, pairs, strict=True)
    ):
        return 0
    models = {series.model for series, _ in workers if series.purpose != "training"}
    if not models or (endpoint.model and not models & {endpoint.model, ""}):
        return 0
    return 1 + (endpoint.model in models) + 2 * sum(ours == theirs != "" for ours, theirs in pairs)


def _share_model(parts: list[Row]) -> list[Row]:
    heads = {series.model: series for series, _ in sorted(parts) if series.model}
    if len(heads) != 1:
        return parts
    (head,) = heads.values()
    inherited = {key: getattr(head, key) for key in ("model", "purpose", "precision", "unit")}
    return [(s if s.model else s._replace(**inherited), usage) for s, usage in parts]


def _count_one_layer(parts: list[Row]) -> list[Row]:
    if not any(usage.output_s for series, usage in parts if series.role != "frontend"):
        return parts
    return [(s, _without_work(usage) if s.role == "frontend" else usage) for s, usage in parts]


def _without_work(usage: Usage) -> Usage:
    return Usage._make((*usage[: WORK.start], *NO_USAGE[WORK], usage.peak_memory_fraction))


def _move_counts(parts: list[Row]) -> list[Row]:
    workers = sorted(row for row in parts if row[0].accelerator)
    seconds = [usage.billed_s for _, usage in workers]
    if not (whole := sum(seconds)):
        return parts
    for series, counts in parts:
        if series.accelerator:
            continue
        done = 0.0
        for index, (worker, usage) in enumerate(workers):
            begin, done = done / whole, done + seconds[index]
            workers[index] = (worker, add(usage, portion(counts, begin, done / whole)))
    return workers
