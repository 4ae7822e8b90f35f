"""What a job keeps in memory, and the ways to lay it out over chips."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from fleet_core.errors import InputError
from fleet_cost.catalogue import Accelerator
from fleet_cost.throughput.models import ModelShape
from fleet_cost.throughput.precision import Precision, dense_tflops

USABLE_MEMORY = 0.9
# A replica is big enough for real traffic when its weights leave this much room for caches.
_COMFORTABLE = 0.7
_SIZES = tuple(2**power for power in range(13))


class Job(NamedTuple):
    """A model and its mean request. `cached` is the share of a prompt that needs no prefill."""

    model: ModelShape
    precision: Precision
    input_tokens: float
    output_tokens: float
    cached: float = 0.0

    @property
    def routed_bytes(self) -> float:
        """The size of the routed experts' weights."""
        return self.model.routed_params_b * 1e9 * self.precision.weight_bytes

    @property
    def shared_bytes(self) -> float:
        """The size of the other weights, which a four-bit mixture keeps in 16 bits."""
        model, size = self.model, self.precision.weight_bytes
        wide = size < 1 and model.routed_params_b > 0.8 * model.params_b
        return (model.params_b - model.routed_params_b) * 1e9 * (2 if wide else size)

    @property
    def token_bytes(self) -> float:
        """The cache that one token takes. A model without any is not a language model."""
        values = self.model.kv_values_per_token + self.model.window_values_per_token
        return values * self.precision.kv_bytes

    def cache_bytes(self, tokens: float) -> float:
        """Return the cache of one request of some length."""
        model = self.model
        values = model.kv_values_per_token * tokens
        values += model.window_values_per_token * min(tokens, model.window)
        return values * self.precision.kv_bytes + 2 * model.state_values


class Specs(NamedTuple):
    """The figures that an estimate needs."""

    memory_gb: float
    bandwidth_gb_s: float
    tflops: float


def has_specs(chip: Accelerator) -> bool:
    """Tell whether the catalogue knows enough of a chip for an estimate."""
    return bool(chip.memory_gb and chip.bandwidth_gb_s and dense_tflops(chip))


def specs_of(chip: Accelerator) -> Specs:
    """Return a chip's figures, or raise InputError if the catalogue lacks one."""
    tflops = dense_tflops(chip)
    if not (chip.memory_gb and chip.bandwidth_gb_s and tflops):
        raise InputError(
            f"{chip.name} needs memory_gb, bandwidth_gb_s and bf16_tflops in the catalogue"
        )
    return Specs(chip.memory_gb, chip.bandwidth_gb_s, tflops)


class Arrangement(NamedTuple):
    """One copy of a model over some chips.

    `tensor` divides every layer between the chips. `expert` divides only a mixture's experts, and
    gives each chip its own requests and its own copy of the rest.
    """

    chips: int
    parallelism: Literal["tensor", "expert"] = "tensor"

    def weight_copies(self) -> int:
        """Return how often the weights outside the experts are held."""
        return self.chips if self.parallelism == "expert" else 1

    def cache_copies(self, model: ModelShape) -> float:
        """Return how often a request's cache is held.

        Within a host, a head is not divided between chips. Between hosts, the layers are.
        """
        return 1 if self.parallelism == "expert" else max(min(self.chips, 8) / model.kv_heads, 1)

    def room(self, job: Job, chip: Accelerator) -> float:
        """Return how many whole requests' caches fit beside the weights."""
        # Nominal gigabytes are binary ones on every chip in the catalogue.
        free = self.chips * specs_of(chip).memory_gb * 2**30 * USABLE_MEMORY
        free -= job.routed_bytes + job.shared_bytes * self.weight_copies()
        request = job.cache_bytes(job.input_tokens + job.output_tokens)
        return free / max(request * self.cache_copies(job.model), 1)


def arrangements(job: Job, chip: Accelerator, chips: int) -> list[Arrangement]:
    """Return the ways in which the weights and one request fit on some chips."""
    ways = [Arrangement(chips)]
    if chips > 1 and job.model.is_mixture:
        ways.append(Arrangement(chips, "expert"))
    return [way for way in ways if way.room(job, chip) >= way.weight_copies()]


def room_for(job: Job, chip: Accelerator, chips: int) -> float:
    """Return how many whole requests' caches fit on some chips, in the roomiest arrangement."""
    return max((way.room(job, chip) for way in arrangements(job, chip, chips)), default=0.0)


def replica_sizes(job: Job, chip: Accelerator) -> Iterator[int]:
    """Yield the powers of two on which the weights and one request fit."""
    return (chips for chips in _SIZES if arrangements(job, chip, chips))


def usual_replica(job: Job, chip: Accelerator) -> int:
    """Return the fewest chips that leave room for a real batch."""
    room = specs_of(chip).memory_gb * 2**30 * _COMFORTABLE
    for chips in replica_sizes(job, chip):
        if job.routed_bytes + job.shared_bytes <= chips * room:
            return chips
    raise InputError(f"{job.model.name} with such requests does not fit {_SIZES[-1]} {chip.name}")
