"""Joining the parts of a deployment, so that its tokens and its cost meet and count once."""

from collections import defaultdict
from collections.abc import Iterable

from fleet_cost.usage import NO_USAGE, WORK, Series, Usage, add, portion

Row = tuple[Series, Usage]
Deployment = tuple[str, str, str, str]

# What a deployment is taken to make, by the seconds for which it was counted.
_OUTPUTS = {"inputs": "input_s", "requests": "requests_s", "units": "units_s", "tokens": "output_s"}


def deployment_of(series: Series) -> Deployment:
    """Return what the parts of one deployment have in common. An unnamed one is its host's."""
    return series.site, series.workload, series.model, "" if series.workload else series.host


def outputs_of(rows: Iterable[Row]) -> dict[Deployment, str]:
    """Return what each deployment counted, so that unit costs leave out what counted nothing."""
    seen: dict[Deployment, set[str]] = defaultdict(set)
    for series, usage in rows:
        seen[deployment_of(series)].update(
            [name for name, at in _OUTPUTS.items() if getattr(usage, at)]
        )
    return {deployment: "+".join(sorted(names)) for deployment, names in seen.items()}


def counted(role: str, usage: Usage) -> Usage:
    """Return the part of an engine's counts that its role answers for.

    Prefill and decode both count each prompt and each request.
    """
    if role == "prefill":
        return usage._replace(output_tokens=0, output_s=0.0, requests=0, requests_s=0.0)
    if role == "decode":
        return usage._replace(input_tokens=0, input_s=0.0, cached_tokens=0, cached_s=0.0)
    return usage


def join(rows: Iterable[Row]) -> list[Row]:
    """Return one period's rows with each deployment's parts reconciled.

    A frontend's counts stand only where no worker has any. Counts from hosts without devices
    move to the hosts that did the work, and hosts without an endpoint take their head's model.
    """
    joined: list[Row] = []
    deployments: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        series = row[0]
        (deployments[series.site, series.workload] if series.workload else joined).append(row)
    for parts in deployments.values():
        if all(s.accelerator and s.model and s.role != "frontend" for s, _ in parts):
            joined += parts
            continue
        by_model: dict[str, list[Row]] = defaultdict(list)
        for row in _share_model(parts):
            by_model[row[0].model].append(row)
        for same in by_model.values():
            joined += _move_counts(_count_one_layer(same))
    return joined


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
