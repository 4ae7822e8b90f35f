"""What was learned from the published measurements. `python -m benchmarks.advisor_fit` writes it.

The model's errors are treated as a Gaussian process: a chip's error is partly its vendor's, partly
its own and partly that of set-ups like the one measured. Where little was measured, the correction
therefore shrinks to nothing. It scales time: a chip that is faster gains throughput and latency.
"""

import math
from collections import Counter
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from fleet_cost.catalogue import Accelerator
from fleet_cost.throughput.physics import Job, specs_of
from fleet_cost.throughput.published import Measurement, Setup, measurements, replica_of, setup_of
from fleet_cost.throughput.shipped import DATA
from fleet_cost.throughput.timing import Numbers, Parameters, timing

FILE = DATA / "calibration.json"

# Standard deviations, in natural logarithms, of the errors that carry over between sources.
_VENDOR, _CHIP = 0.19, 0.07
_NEAR, _VENDOR_NEAR, _CHIP_NEAR = 0.22, 0.19, 0.05  # between like set-ups
# Beyond this many requests at once, a replica behaves as it does at full load.
_SATURATING = 512
# Half-widths that too few held-out pairs can teach: judgements.
_UNMEASURED_CHIP = 0.2
_UNPAIRED_VENDOR = 0.25  # twice this, if one of the chips has no results either
_FINE_MIXTURE = 0.2  # of more experts than Mixtral's eight
_PAIRED_VENDORS = {"NVIDIA", "AMD"}
_KNOTS = np.geomspace(1, _SATURATING, 10)  # the batches at which corrections are worked out


def position(job: Job, batch: float) -> tuple[float, ...]:
    """Return coordinates in which a distance of one makes a set-up noticeably different."""
    if not job.token_bytes:
        return (100.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    return (
        math.log(job.model.params_b, 5),
        math.log(job.model.params_b / job.model.active_params_b, 5),
        math.log(job.precision.weight_bytes, 4),
        math.log10(job.input_tokens),
        math.log10(job.output_tokens),
        math.log10(min(batch, _SATURATING)),
    )


@lru_cache(maxsize=1024)
def _positions(job: Job) -> Numbers:
    return np.array([position(job, knot) for knot in _KNOTS.tolist()])


class Places(NamedTuple):
    """Set-ups, as the corrections tell them apart. Each field has a row for each."""

    vendors: Numbers
    chips: Numbers
    positions: Numbers

    @classmethod
    def of(cls, rows: list[Measurement]) -> "Places":
        """Return where some results were measured."""
        return cls(
            np.array([setup_of(row).chip.vendor for row in rows]),
            np.array([row.accelerator for row in rows]),
            np.array([position(setup_of(row).job, replica_of(row)[1]) for row in rows]),
        )

    def nearness(self, other: "Places") -> Numbers:
        """Return, for each of these and each of the others, 1 at one position, falling to 0."""
        here, there = self.positions, other.positions
        squares = (here**2).sum(1)[:, None] + (there**2).sum(1) - 2 * here @ there.T
        return np.exp(-squares / 2)

    def sharing(self, other: "Places") -> tuple[Numbers, Numbers]:
        """Return the error that each two set-ups share at any distance, and the more if near."""
        vendor = (self.vendors[:, None] == other.vendors) & (other.vendors != "NVIDIA")
        chip = self.chips[:, None] == other.chips
        near = _NEAR**2 + _VENDOR_NEAR**2 * vendor + _CHIP_NEAR**2 * chip
        return _VENDOR**2 * vendor + _CHIP**2 * chip, near

    def covariance(self, other: "Places") -> Numbers:
        """Return how much of the model's error each two set-ups share, in any source."""
        anywhere, near = self.sharing(other)
        return anywhere + near * self.nearness(other)


class Spread(NamedTuple):
    """The causes of error in a comparison: how large each is, or what one unit of it costs."""

    always: float
    spec_distance: float
    # From the spec sheets' ratio: what the estimate owes to memory, links and corrections.
    departure: float
    across_vendors: float


def causes(source: Setup, target: Setup, log_ratio: float) -> Spread:
    """Return how much of each cause of error an estimate has."""
    here, there = ([math.log(each) for each in specs_of(s.chip)] for s in (source, target))
    by_specs = (sum(there[1:]) - sum(here[1:])) / 2  # bandwidth and arithmetic
    departure = abs(log_ratio - by_specs)
    return Spread(1, math.dist(here, there), departure, source.chip.vendor != target.chip.vendor)


class Calibration(msgspec.Struct, frozen=True, dict=True, eq=False):
    """Fitted parameters, each measurement's weight in corrections, and the ranges' widths."""

    parameters: dict[str, float]
    weights: dict[int, float]
    spread: dict[str, float]
    speed_width: float = 0.0  # half of the 80% range of one chip's own speed, in natural logarithms

    @cached_property
    def physics(self) -> Parameters:
        """The parameters of the prefill and decode model."""
        return Parameters(**self.parameters)

    @cached_property
    def rows(self) -> list[Measurement]:
        """The measurements that it was fitted on."""
        return [row for row in measurements() if row.id in self.weights]

    @cached_property
    def _fitted(self) -> tuple[Places, Numbers]:
        return Places.of(self.rows), np.array([self.weights[row.id] for row in self.rows])

    def speed_factor(self, job: Job, chip: Accelerator, batch: Numbers) -> Numbers:
        """Return how much faster than the model a chip is at some batches, by the measurements."""
        places, weights = self._fitted
        here = Places(np.array([chip.vendor]), np.array([chip.name]), _positions(job))
        (anywhere,), (near,) = here.sharing(places)
        corrections = anywhere @ weights + here.nearness(places) @ (near * weights)
        return np.exp(np.interp(np.log(batch), np.log(_KNOTS), corrections))

    def missed(self, row: Measurement) -> float:
        """Return the logarithm of a result over the estimate for its replica and batch."""
        setup, (demand, batch) = setup_of(row), replica_of(row)
        factor = self.speed_factor(setup.job, setup.chip, batch)
        return math.log(row.per_chip / factor / timing(demand, batch, self.physics).per_chip)

    @cached_property
    def _counts(self) -> Counter[tuple[str, bool]]:
        return Counter((row.accelerator, bool(setup_of(row).job.token_bytes)) for row in self.rows)

    def results_like(self, setup: Setup) -> int:
        """Return how many results a chip has for this kind of model: language or image."""
        return self._counts[setup.chip.name, bool(setup.job.token_bytes)]

    def unmeasured_width(self, here: Setup, there: Setup) -> float:
        """Return the part of a half-width that is owed to nobody having compared the like."""
        source, target = here.chip, there.chip
        widths = [_UNMEASURED_CHIP for setup in (here, there) if not self.results_like(setup)]
        if source.vendor != target.vendor and {source.vendor, target.vendor} - _PAIRED_VENDORS:
            widths.append(_UNPAIRED_VENDOR * (2 if widths else 1))
        if here.job.model.experts > 8:
            widths.append(_FINE_MIXTURE)
        return math.hypot(*widths)

    def half_width(self, source: Setup, target: Setup, log_ratio: float) -> float:
        """Return half of the 80% range of a ratio, in natural logarithms."""
        costs, sizes = Spread(**self.spread), causes(source, target, log_ratio)
        parts = [cost * size for cost, size in zip(costs, sizes, strict=True)]
        return math.hypot(*parts, self.unmeasured_width(source, target))


@cache
def shipped_calibration() -> Calibration:
    """Return the fit on every shipped measurement."""
    return msgspec.json.decode(FILE.read_bytes(), type=Calibration)
