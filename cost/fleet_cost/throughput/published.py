"""Published measurements, restated with credit, and how alike two set-ups are."""

import math
from functools import cache
from itertools import takewhile
from typing import Literal, NamedTuple

from msgspec import Struct

from fleet_cost.catalogue import Accelerator, load_catalogue
from fleet_cost.throughput.models import require_model, shipped_models
from fleet_cost.throughput.physics import (
    Arrangement,
    Job,
    arrangements,
    replica_sizes,
    usual_replica,
)
from fleet_cost.throughput.precision import parse_precision
from fleet_cost.throughput.shipped import read_shipped
from fleet_cost.throughput.timing import Demand, Parameters, demand_of, joined_chips, timing

DEFAULT_TOKENS = 1000
# MLPerf's scenarios, whose submitters divide a system into replicas as they see fit.
_WHOLE_SYSTEM = ("offline", "server", "interactive")
# Such a limit over the mean that was reached: the median of their server logs for Llama 2 70B.
_TAIL = 1.4


class Setup(NamedTuple):
    """A job on a chip, and the limits within which it gets the most throughput that it can.

    `tpot` and `ttft` are means over requests, in seconds. With no limit at all, it is full load on
    the best replica that one fast interconnect can hold.
    """

    job: Job
    chip: Accelerator
    chips: int | None = None  # in one replica
    concurrency: float | None = None  # the most requests at once in one replica
    tpot: float | None = None  # for each output token after the first
    ttft: float | None = None  # to the first token
    sizes: tuple[int, ...] = ()  # the replica sizes to choose from, where `chips` is not given
    split: bool = False  # prefill runs on replicas of its own


class Credit(Struct, frozen=True):
    """Who published some measurements."""

    id: str
    publisher: str
    origin: str
    credit: str
    licence: str


class Measurement(Struct, frozen=True, kw_only=True):
    """One published result. `per_second` counts output over all `chips`."""

    id: int
    source: str
    model: str
    accelerator: str
    chips: int
    precision: str
    precision_assumed: bool = False
    scenario: str
    input_tokens: int | None = None
    output_tokens: int | None = None
    concurrency: int | None = None
    tpot_ms: float | None = None  # the limit on the 99th percentile, where the scenario has one
    per_second: float
    unit: Literal["tokens", "samples"]

    @property
    def per_chip(self) -> float:
        """The throughput of one chip."""
        return self.per_second / self.chips

    @property
    def trial(self) -> tuple[object, ...]:
        """What is equal for results that can be compared with each other."""
        # Where prompts come from a data set, the output length is a measured mean.
        shape = (self.input_tokens, self.output_tokens) if self.input_tokens else None
        return (self.source, self.model, self.scenario, shape, self.concurrency)


@cache
def measurements() -> tuple[Measurement, ...]:
    """Return the measurements that come with fleetctl."""
    return read_shipped("measurements.csv", Measurement)


@cache
def credits_by_source() -> dict[str, Credit]:
    """Return who published each source."""
    return {row.id: row for row in read_shipped("sources.csv", Credit)}


@cache
def setup_of(row: Measurement) -> Setup:
    """Return what a result measured. An unstated prompt is as long as the output."""
    output = row.output_tokens or DEFAULT_TOKENS
    shape = require_model(shipped_models(), row.model)
    job = Job(shape, parse_precision(row.precision), row.input_tokens or output, output)
    chip, tpot = load_catalogue().get(row.accelerator), row.tpot_ms and row.tpot_ms / 1000 / _TAIL
    if row.scenario in _WHOLE_SYSTEM:
        most = min(row.chips, joined_chips(chip))
        sizes = tuple(2**power for power in range(most.bit_length()))
        return Setup(job, chip, tpot=tpot, sizes=sizes)
    return Setup(job, chip, row.chips, row.concurrency, tpot)


def ways_of(setup: Setup) -> list[Arrangement]:
    """Return the arrangements to choose from. If none of its sizes fits, the next that does."""
    job, chip = setup.job, setup.chip
    sizes = (setup.chips,) if setup.chips else setup.sizes
    if not sizes:
        usual = usual_replica(job, chip)
        most = max(usual, min(joined_chips(chip), max(8, 4 * usual))) if job.token_bytes else usual
        sizes = tuple(takewhile(lambda size: size <= most, replica_sizes(job, chip)))
    if ways := [way for size in sizes for way in arrangements(job, chip, size)]:
        return ways
    larger = (size for size in replica_sizes(job, chip) if size > max(sizes))
    return arrangements(job, chip, next(larger, 0) or usual_replica(job, chip))


@cache
def replica_of(row: Measurement) -> tuple[Demand, float]:
    """Return the replica and the batch behind a result: the best that it could have had."""
    setup, options = setup_of(row), []
    for way in ways_of(setup):
        demand = demand_of(setup.job, setup.chip, way)
        # By Little's law, a throughput at a time per token is a number of requests at once.
        within = setup.tpot and max(row.per_chip * setup.tpot * way.chips, 1)
        options.append((demand, min(row.concurrency or within or math.inf, demand.max_batch)))
    if len(options) == 1:
        return options[0]
    return max(options, key=lambda option: timing(option[0], option[1], Parameters()).per_chip)
