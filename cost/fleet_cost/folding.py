"""Folding a series' labels into `other`, for a source that keeps inventing new ones."""

from collections.abc import Iterator, Mapping

from fleet_core.labels import OTHER, Labels
from fleet_cost.chip_names import look_up
from fleet_cost.usage import Series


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


def without_job_name(series: Series) -> Series:
    """Return the series of a job whose name the books do not keep. Who pays stays as it is."""

    def unnamed(labels: Labels) -> Labels:
        return tuple((key, OTHER if key == "job" else value) for key, value in labels)

    labels, own = unnamed(series.labels), unnamed(series.workload_labels)
    return _folded(series, "workload")._replace(labels=labels, workload_labels=own)


def _folded(series: Series, *fields: str) -> Series:
    pairs = zip(Series._fields, series, strict=True)
    return Series._make(value and OTHER if field in fields else value for field, value in pairs)


def _others(labels: Labels) -> Labels:
    return tuple((key, OTHER) for key, _ in labels)
