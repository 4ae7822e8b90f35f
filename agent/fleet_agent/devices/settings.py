"""The `[devices]` table of the agent's configuration."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fleet_core.metrics.devices import Quantity
from fleet_core.settings import ConfigPath, Duration, HttpUrl, Section

SourceName = Literal["nvidia", "tpu", "neuron", "amd"]


def _host_and_port(address: str) -> str:
    if not re.fullmatch(r"[^/\s]+:\d{1,5}", address):
        raise ValueError("write an address like localhost:8431")
    return address


class TpuSettings(Section):
    """Google TPUs."""

    addresses: tuple[Annotated[str, AfterValidator(_host_and_port)], ...] = Field(
        ("localhost:8431",),
        description="Where workloads serve their runtime metrics, in the order of their chips.",
    )


class NeuronSettings(Section):
    """AWS Inferentia and Trainium."""

    command: str = Field(
        "neuron-monitor", description="Looked for on PATH, then in /opt/aws/neuron/bin."
    )


class AmdSettings(Section):
    """AMD Instinct."""

    method: Literal["auto", "sysfs", "amd-smi", "rocm-smi"] = Field(
        "auto", description="`auto` takes the first of the others that this host has."
    )


class MetricMapping(Section):
    """One metric of an exporter."""

    name: str = Field(min_length=1, description="The metric's name.")
    scale: float = Field(
        1.0, gt=0, description="Multiplies it into the quantity's unit: 0.01 for a percentage."
    )


class ExporterSettings(Section):
    """A Prometheus endpoint that describes this host's accelerators."""

    url: HttpUrl = Field(
        "http://127.0.0.1:9400/metrics", description="The metrics page.", repr=False
    )
    preset: Literal["dcgm-exporter", "nvidia_gpu_exporter"] | None = Field(
        None, description="A ready mapping. The keys below add to it or override it."
    )
    id_label: str | None = Field(None, description="The label that tells devices apart.")
    index_label: str | None = Field(None, description="The label that holds a device's number.")
    name_label: str | None = Field(None, description="The label that holds the model's name.")
    name: str | None = Field(None, description="The model's name, where no label gives it.")
    metrics: dict[Quantity, MetricMapping] = Field(
        {}, description="The metric for each quantity. Energy, throttled time and ECC are counters."
    )

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.preset and not (self.id_label and self.metrics):
            raise ValueError('set preset = "dcgm-exporter", or both id_label and metrics')
        if not (self.preset or self.name or self.name_label):
            raise ValueError("set name or name_label, so that the devices can be priced")
        return self


class DeviceSettings(Section):
    """Accelerators. They are found automatically, so this table is seldom needed."""

    sources: tuple[SourceName, ...] | None = Field(
        None, description="The only drivers to read. Default: those whose hardware is present."
    )
    deadline: Annotated[Duration, Field(gt=0)] | None = Field(
        None,
        description="A device that takes longer to answer is stalled. "
        "Default: half the interval, between 1s and 5s.",
    )
    subsample: Duration = Field(
        2.0, ge=0.05, description="How often utilization and power are read within an interval."
    )
    restart_after: Duration = Field(
        30.0, gt=0, description="A worker process that is silent for this long is replaced."
    )
    kill_after: Duration = Field(
        30.0, gt=0, description="How long a replaced worker has to stop before it is killed."
    )
    max_stuck_workers: int = Field(
        2, ge=1, description="A source gets no new worker while this many refuse to end."
    )
    sys_root: ConfigPath = Field(Path("/sys"), description="Where the host's sysfs is mounted.")
    proc_root: ConfigPath = Field(Path("/proc"), description="Where the host's procfs is mounted.")
    tpu: TpuSettings = Field(default_factory=TpuSettings)
    neuron: NeuronSettings = Field(default_factory=NeuronSettings)
    amd: AmdSettings = Field(default_factory=AmdSettings)
    exporters: tuple[ExporterSettings, ...] = Field(
        (), max_length=8, description="Endpoints for other chips."
    )
