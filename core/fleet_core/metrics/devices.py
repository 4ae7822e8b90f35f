"""The one table of device exporters: what each calls its metrics and its labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Quantity = Literal[
    "utilization",
    "power_watts",
    "power_limit_watts",
    "energy_joules",
    "power_throttled_seconds",
    "thermal_throttled_seconds",
    "memory_used_bytes",
    "memory_free_bytes",
    "memory_reserved_bytes",
    "memory_total_bytes",
    "temperature_celsius",
    "sm_activity",
    "tensor_activity",
    "dram_activity",
    "ecc_corrected",
    "ecc_uncorrected",
    "remapped_rows",
    "remap_failed",
]

SLICE_LABEL = "GPU_I_ID"  # of a MIG slice, whose series repeat the whole card's watts
# By the family of an instance type.
NEURON_NAMES = {
    "inf1": "AWS Inferentia",
    "inf2": "AWS Inferentia2",
    "trn1": "AWS Trainium1",
    "trn2": "AWS Trainium2",
    "trn3": "AWS Trainium3",
}

_MIB = 2**20


@dataclass(frozen=True)
class Preset:
    """One exporter. A metric's factor multiplies it into its quantity's unit."""

    id_label: str
    index_label: str
    name_label: str
    metrics: Mapping[Quantity, tuple[str, float]]
    info: str = ""  # a series that carries the name, where the readings carry only the id


PRESETS: Mapping[str, Preset] = {
    "dcgm-exporter": Preset(
        id_label="UUID",
        index_label="gpu",
        name_label="modelName",
        metrics={
            "utilization": ("DCGM_FI_DEV_GPU_UTIL", 0.01),
            "power_watts": ("DCGM_FI_DEV_POWER_USAGE", 1),
            "power_limit_watts": ("DCGM_FI_DEV_ENFORCED_POWER_LIMIT", 1),
            "energy_joules": ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 1e-3),
            # Nanoseconds, although older releases' help text says microseconds.
            "power_throttled_seconds": ("DCGM_FI_DEV_POWER_VIOLATION", 1e-9),
            "thermal_throttled_seconds": ("DCGM_FI_DEV_THERMAL_VIOLATION", 1e-9),
            "memory_used_bytes": ("DCGM_FI_DEV_FB_USED", _MIB),
            "memory_free_bytes": ("DCGM_FI_DEV_FB_FREE", _MIB),
            "memory_reserved_bytes": ("DCGM_FI_DEV_FB_RESERVED", _MIB),
            "memory_total_bytes": ("DCGM_FI_DEV_FB_TOTAL", _MIB),
            "temperature_celsius": ("DCGM_FI_DEV_GPU_TEMP", 1),
            "sm_activity": ("DCGM_FI_PROF_SM_ACTIVE", 1),
            "tensor_activity": ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", 1),
            "dram_activity": ("DCGM_FI_PROF_DRAM_ACTIVE", 1),
            "ecc_corrected": ("DCGM_FI_DEV_ECC_SBE_VOL_TOTAL", 1),
            "ecc_uncorrected": ("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", 1),
            "remapped_rows": ("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", 1),
            "remap_failed": ("DCGM_FI_DEV_ROW_REMAP_FAILURE", 1),
        },
    ),
    "nvidia_gpu_exporter": Preset(
        id_label="uuid",
        index_label="index",
        name_label="name",
        info="nvidia_smi_gpu_info",
        metrics={
            "utilization": ("nvidia_smi_utilization_gpu_ratio", 1),
            "power_watts": ("nvidia_smi_power_draw_watts", 1),
            "power_limit_watts": ("nvidia_smi_enforced_power_limit_watts", 1),
            "memory_used_bytes": ("nvidia_smi_memory_used_bytes", 1),
            "memory_total_bytes": ("nvidia_smi_memory_total_bytes", 1),
            "temperature_celsius": ("nvidia_smi_temperature_gpu", 1),
        },
    ),
}
