"""Folding a series' labels into `other`, for a source that keeps inventing new ones."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from fleet_core.labels import OTHER, Labels
from fleet_core.units import DAY
from fleet_cost.chip_names import look_up
from fleet_cost.usage import Series

NameT = TypeVar("NameT")


def foldings(series: Series, accelerators: Mapping[str, str]) -> Iterator[Series]:
    """Yield a series, and then ever coarser ones. What says who pays, and how much, goes last.

    `accelerators` is `Terms.names`. The last series is one of a fixed few.
    """
    yield series
    series = _folded(series, "workload", "model", "precision", "unit")
    series = series._replace(workload_labels=_others(series.workload_labels))
    yield series
    series = _folded(series, "rack", "team", "workload_team")
    yield series._replace(labels=_others(series.labels))
    known = series.accelerator and (look_up(accelerators, series.accelerator) or OTHER)
    yield series._replace(accelerator=known, labels=(), workload_labels=())


def excess_names(device_seconds: Mapping[NameT, float], limit: float) -> set[NameT]:
    """Return the names in a file that held under a device-day each, if there are too many."""
    short = {name for name, seconds in device_seconds.items() if seconds < DAY}
    return short if len(short) > limit else set()


def without_job_name(series: Series) -> Series:
    """Return the series of a job whose name the books do not keep. Who pays stays as it is."""

    labels, own = (
        each and tuple([(key, OTHER if key == "job" else value) for key, value in each])
        for each in (series.labels, series.workload_labels)
    )
    return series._replace(workload=OTHER, labels=labels, workload_labels=own)


def _folded(series: Series, *fields: str) -> Series:
    pairs = zip(Series._fields, series, strict=True)
    return Series._make(value and OTHER if field in fields else value for field, value in pairs)


def _others(labels: Labels) -> Labels:
    return tuple((key, OTHER) for key, _ in labels)
