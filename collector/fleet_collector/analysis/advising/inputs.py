"""The files that `[advisor]` names: models and bake-offs."""

from msgspec.structs import replace

from fleet_collector.settings.advisor import AdvisorSettings, ModelSettings
from fleet_cost.advice.bakeoffs import BakeoffRun, Stated, read_runs
from fleet_cost.catalogue import Catalogue
from fleet_cost.throughput.hugging_face import read_config
from fleet_cost.throughput.models import Models, ModelShape, shipped_models


def load_models(settings: AdvisorSettings) -> Models:
    """Return the shipped models and the user's."""
    return Models([*shipped_models(), *map(_shape, settings.models)])


def _shape(entry: ModelSettings) -> ModelShape:
    figures = entry.model_dump(exclude={"config"}, exclude_none=True)
    if entry.config:
        return replace(read_config(entry.config), **figures)
    figures.setdefault("active_params_b", entry.params_b)
    return ModelShape(**figures)


def load_runs(
    settings: AdvisorSettings, catalogue: Catalogue, warnings: list[str]
) -> list[BakeoffRun]:
    """Return the runs of every bake-off."""
    return [
        run
        for entry in settings.bakeoffs
        for run in read_runs(
            entry.path,
            Stated(entry.model, entry.accelerator, entry.chips, entry.cached),
            catalogue,
            warnings,
        )
    ]
