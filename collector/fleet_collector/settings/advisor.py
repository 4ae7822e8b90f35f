"""The `[advisor]` table of collector.toml."""

from typing import Self

from pydantic import Field, model_validator

from fleet_core.settings import ConfigPath, Duration, Percentage, Section
from fleet_core.units import DAY, HOUR
from fleet_cost.advice.policy import Policy


class ModelSettings(Section):
    """A model that the catalogue lacks: its `config.json`, or its figures."""

    name: str = Field(description="The name that it is served under.")
    config: ConfigPath | None = Field(None, description="Its Hugging Face `config.json`.")
    params_b: float | None = Field(None, gt=0, description="Billions of parameters.")
    active_params_b: float | None = Field(
        None, gt=0, description="Billions used for one token. Default: all."
    )
    layers: int | None = Field(None, gt=0, description="Transformer layers.")
    kv_values_per_token: int | None = Field(
        None, gt=0, description="2 x layers x key-value heads x head size."
    )

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.config and not (self.params_b and self.layers and self.kv_values_per_token):
            raise ValueError("give config, or all of params_b, layers and kv_values_per_token")
        if self.params_b and (self.active_params_b or 0) > self.params_b:
            raise ValueError("active_params_b cannot be above params_b")
        return self


class BakeoffSettings(Section):
    """Your own benchmark results."""

    path: ConfigPath = Field(
        description="A benchmark tool's result file, a CSV, or a folder of them."
    )
    accelerator: str | None = Field(None, description="The chip, where the files do not say.")
    chips: int | None = Field(None, ge=1, description="Chips used, where the files do not say.")
    model: str | None = Field(None, description="The model, in place of the files' name for it.")
    cached: Percentage | None = Field(
        None,
        le=1,
        description="The part of each prompt that was cached, where the files do not say.",
    )


class AdvisorSettings(Policy):
    """The advisor."""

    lookback: Duration = Field(
        7 * DAY, ge=HOUR, le=92 * DAY, description="How much traffic is replayed."
    )
    models: tuple[ModelSettings, ...] = Field((), description="Models of your own.")
    bakeoffs: tuple[BakeoffSettings, ...] = Field((), description="Benchmarks of your own.")
