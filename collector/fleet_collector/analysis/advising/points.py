"""Advice as InfluxDB measurements, for the savings dashboard."""

from collections.abc import Iterator, Sequence

import msgspec

from fleet_cost.advice.results import WorkloadAdvice
from fleet_cost.advice.verdicts import add_up

Fields = dict[str, float | str | None]

_SAVINGS = (
    "monthly_saving",
    "monthly_saving_low",
    "monthly_saving_high",
    "right_sizing_saving",
    "chip_saving",
)


def saving_points(
    workloads: Sequence[WorkloadAdvice],
) -> Iterator[tuple[str, dict[str, str], Fields]]:
    """Yield a snapshot's measurements, tags and fields. Write them all with one time."""
    for workload in workloads:
        yield "saving", workload.labels, _fields(workload)
    total = msgspec.structs.asdict(add_up(workloads))
    yield "saving_total", {}, {name: float(value) for name, value in total.items()}


def _caveats(workload: WorkloadAdvice) -> str:
    """Never empty, or a dashboard that reads the last value could show one that has gone."""
    option = workload.shown
    return "; ".join(filter(None, (*option.caveats, workload.caveat) if option else ())) or "none"


def _fields(workload: WorkloadAdvice) -> Fields:
    option = workload.shown
    numbers = {name: getattr(option, name) if option else 0 for name in _SAVINGS} | {
        "monthly_cost": workload.monthly_cost,
        "migration_cost": option.migration.total if option else 0,
        "payback_months": option.payback_months if option else None,
    }
    return {
        "verdict": workload.verdict,
        "target": option.label if option else "",
        "evidence": option.evidence_kind if option else "",
        "caveats": _caveats(workload),
        **{name: float(value) for name, value in numbers.items() if value is not None},
    }
