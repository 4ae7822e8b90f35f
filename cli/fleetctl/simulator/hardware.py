"""The simulated chips, and what each achieves on each model.

The figures are round numbers near published ones. They are not evidence about any chip.
"""

from dataclasses import dataclass

DEVICES_PER_HOST = 8

_GIB = 2**30
# Fans and power supplies lose more as the accelerators draw more.
_WALL_WATTS_PER_DEVICE_WATT = 1.1


@dataclass(frozen=True)
class Power:
    """A GPU's draw, and that of the rest of its host."""

    idle_watts: float
    busy_watts: float
    limit_watts: float
    host_watts: float

    def at(self, load: float) -> float:
        """Return one device's draw."""
        return self.idle_watts + (self.busy_watts - self.idle_watts) * load

    def wall(self, device_watts: float) -> float:
        """Return a host's draw, given the sum of its devices'."""
        return self.host_watts + device_watts * _WALL_WATTS_PER_DEVICE_WATT


@dataclass(frozen=True)
class Chip:
    """An accelerator. A TPU has no `power`, since it reports none."""

    name: str
    driver_name: str
    memory_bytes: int
    price_per_hour: float
    power: Power | None = None
    reports_sm_activity: bool = False


H100 = Chip("H100-SXM", "NVIDIA H100 80GB HBM3", 80 * _GIB, 6.88, Power(70, 640, 700, 1900), True)
A100 = Chip("A100-SXM-80GB", "NVIDIA A100-SXM4-80GB", 80 * _GIB, 3.43, Power(60, 370, 400, 1200))
L4 = Chip("L4", "NVIDIA L4", 22 * _GIB, 0.80, Power(16, 68, 72, 350))
V5E = Chip("TPU-v5e", "TPU v5e", 16 * _GIB, 1.20)
V6E = Chip("TPU-v6e", "TPU v6e", 32 * _GIB, 2.70)


@dataclass(frozen=True)
class SimulatedJob:
    """A model on a chip. `rate` is output tokens, or images, per chip-second at full load."""

    chip: Chip
    model: str = ""
    rate: float = 0.0
    input_tokens: int = 0  # of a request
    output_tokens: int = 0
    ttft_seconds: float = 0.0  # medians, with no other load
    itl_seconds: float = 0.0

    @property
    def training(self) -> bool:
        """Whether it serves nothing."""
        return not self.rate


def _small_model(chip: Chip, rate: float, itl_seconds: float) -> SimulatedJob:
    return SimulatedJob(chip, "meta-llama/Llama-3.1-8B-Instruct", rate, 900, 600, 0.06, itl_seconds)


_LARGE = "meta-llama/Llama-3.3-70B-Instruct"
LARGE_ON_H100 = SimulatedJob(H100, _LARGE, 470, 1000, 1000, 0.12, 0.017)
LARGE_ON_V6E = SimulatedJob(V6E, _LARGE, 440, 1000, 1000, 0.13, 0.018)

# Rates follow prices here, so that no chip is the cheaper one for this model.
SMALL_ON_H100 = _small_model(H100, 3100, 0.008)
SMALL_ON_A100 = _small_model(A100, 1560, 0.009)
SMALL_ON_V6E = _small_model(V6E, 1200, 0.009)
SMALL_ON_V5E = _small_model(V5E, 535, 0.009)

CODE_ON_H100 = SimulatedJob(H100, "Qwen/Qwen3-32B", 520, 2000, 400, 0.11, 0.014)
EXPERTS_ON_A100 = SimulatedJob(
    A100, "mistralai/Mixtral-8x7B-Instruct-v0.1", 600, 1500, 300, 0.1, 0.016
)
IMAGES_ON_L4 = SimulatedJob(L4, "stabilityai/stable-diffusion-xl-base-1.0", 0.25)
TRAINING_ON_H100 = SimulatedJob(H100)
TRAINING_ON_A100 = SimulatedJob(A100)
