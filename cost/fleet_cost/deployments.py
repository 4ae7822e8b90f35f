"""Joining the parts of a deployment, so that its tokens and its cost meet and count once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fleet_cost.columns import Flags, Ints, groups, integers
from fleet_cost.usage import NO_USAGE, WORK, Account, Series, Usage, add, divided
from fleet_cost.usage_columns import PeriodRows

Row = tuple[Series, Usage]
# A team and a namespace, casefolded. Workloads of one name are one deployment for each.
Tenant = tuple[str, str]

# What a deployment is taken to make, by the seconds for which it was counted.
_OUTPUTS = {"inputs": "input_s", "requests": "requests_s", "units": "units_s", "tokens": "output_s"}
_COUNTED_S = [Usage._fields.index(name) for name in _OUTPUTS.values()]
# `Account.output` for each set of those, as a number with a bit for each.
OUTPUTS = [
    "+".join(sorted(name for bit, name in enumerate(_OUTPUTS) if bits >> bit & 1))
    for bits in range(2 ** len(_OUTPUTS))
]


def tenant_of(account: Account) -> Tenant:
    """Return what tells apart the deployments of one name at one site."""
    return account.team.casefold(), account.value("namespace").casefold()


def reconciled(
    usage: PeriodRows[Series], account_of: Callable[[Series], Account]
) -> tuple[PeriodRows[Series], Ints]:
    """Return usage with each deployment's parts joined, in order of period and series.

    With it comes each row's place in OUTPUTS: what its deployment counted, so that unit costs
    leave out what counted nothing.
    """
    numbers: dict[object, int] = {}
    names = [(_name(series), series.model, tenant_of(account_of(series))) for series in usage.keys]
    deployment = integers([numbers.setdefault(name, len(numbers)) for name in names])[usage.key]
    if (unlike := _in_unlike_parts(usage)[usage.key]).any():
        by_period: dict[int, list[Row]] = defaultdict(list)
        for period, series, row in usage.only(unlike).rows(Usage):
            by_period[period].append((series, row))
        joined = [
            (number, (period, *row))
            for period, rows in by_period.items()
            for number, parts in enumerate(_deployments(rows, account_of), len(numbers))
            for row in parts
        ]
        usage = usage.only(~unlike).plus(PeriodRows.of(Usage, (row for _, row in joined)))
        deployment = np.append(deployment[~unlike], integers([number for number, _ in joined]))
    first, group = groups(usage.period, deployment)
    bits = (usage.values[:, _COUNTED_S] != 0) @ (1 << np.arange(len(_OUTPUTS)))
    outputs = np.zeros(len(first), np.int64)
    np.bitwise_or.at(outputs, group, bits)
    usage = usage.ranked()
    order = np.lexsort((usage.key, usage.period))
    return usage.only(order), outputs[group[order]]


def _name(series: Series) -> tuple[str, str, str]:
    """An unnamed deployment is its host's."""
    return series.site.casefold(), series.workload, "" if series.workload else series.host


def _in_unlike_parts(usage: PeriodRows[Series]) -> Flags:
    """Mark the series whose namesakes are not all workers alike, and so have counts to move."""
    unbilled = set(usage.key[usage.values[:, :3].sum(1) <= 0].tolist())
    fronted = {(each.site.casefold(), each.model) for each in usage.keys if each.role == "frontend"}
    names, unlike = list(map(_name, usage.keys)), set()
    with_model: dict[tuple[str, str, str], bool] = {}
    for number, (series, name) in enumerate(zip(usage.keys, names, strict=True)):
        if series.workload and (
            number in unbilled
            or not _works(series)
            or (name[0], series.model) in fronted
            or with_model.setdefault(name, bool(series.model)) != bool(series.model)
        ):
            unlike.add(name)
    return np.array([name in unlike for name in names], bool)


def _deployments(rows: list[Row], account_of: Callable[[Series], Account]) -> Iterator[list[Row]]:
    """Yield one period's deployments, of those that have a name, each with its parts joined.

    A frontend's counts stand only where no worker has any. Counts from hosts without devices
    move to the hosts that did the work, and hosts without an endpoint take their head's model.
    """
    namesakes: dict[tuple[str, str], dict[Tenant, list[Row]]] = defaultdict(dict)
    fronts = {series for series, _ in rows if series.role == "frontend"}
    fronted = _fronted(fronts, rows) if fronts else {}
    for row in rows:
        series = row[0]
        name = fronted.get(series, series.workload) if fronted else series.workload
        key = (series.site.casefold(), name)
        namesakes[key].setdefault(tenant_of(account_of(series)), []).append(row)
    for tenants in namesakes.values():
        for parts in _with_endpoints(tenants):
            by_model: dict[str, list[Row]] = defaultdict(list)
            whole = all(_works(series) and series.model for series, _ in parts)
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
            for other, part in zip(seconds, divided(usage, seconds.values()), strict=True):
                joined[other].append((series, part))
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
    if not sum(seconds):
        return parts
    for series, counts in parts:
        if not series.accelerator:
            pairs = zip(workers, divided(counts, seconds), strict=True)
            workers = [(worker, add(usage, part)) for (worker, usage), part in pairs]
    return workers
