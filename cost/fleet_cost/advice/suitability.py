"""What speaks for and against taking a workload off GPUs."""

from statistics import median
from typing import NamedTuple

from fleet_cost.advice.situation import Situation
from fleet_cost.usage import INPUT_WEIGHT

# Requests in one replica's batch at the peak.
_LOW_BATCH, _LARGE_BATCH = 8, 64
_STEADY = 0.6  # the usual load against the peak
_HIGH_VOLUME = 64  # devices


class Suitability(NamedTuple):
    """Reasons in words."""

    in_favour: tuple[str, ...]
    against: tuple[str, ...]

    @property
    def weight(self) -> float:
        """The reasons against that remain, when each in favour cancels half of one."""
        return max(len(self.against) - len(self.in_favour) / 2, 0)


def _batch(here: Situation) -> float | None:
    """Return the requests in a replica at the peak, by Little's law."""
    if not (here.curve and (seconds := here.delivered(here.target.measure))):
        return None
    load = here.curve.points[-1].load
    return load / (1 + INPUT_WEIGHT * here.profile.mix) * seconds * here.layout.replica


def suitability(here: Situation) -> Suitability:
    """Return what the policy declares and the traffic shows."""
    wishes, batch = here.wishes, _batch(here)
    needs = here.hourly_peaks
    against = {
        "custom kernels": wishes.custom_kernels,
        "dynamic shapes": wishes.dynamic_shapes,
        "sparsity": wishes.sparsity,
        "frequent model changes": wishes.frequent_model_changes,
        "research": wishes.research,
        "training": here.profile.account.purpose == "training",
        "mixture-of-experts routing": here.shape is not None and here.shape.is_mixture,
        "low-batch, latency-bound serving": batch is not None and batch < _LOW_BATCH,
    }
    in_favour = {
        "steady load": here.may_shrink and median(needs) >= _STEADY * max(needs),
        "high volume": here.may_shrink and here.peak.need >= _HIGH_VOLUME,
        "large batches": batch is not None and batch >= _LARGE_BATCH,
    }
    return Suitability(
        *(tuple(reason for reason in side if side[reason]) for side in (in_favour, against))
    )
