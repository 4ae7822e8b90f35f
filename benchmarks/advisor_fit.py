"""Fit the throughput estimator on the shipped measurements, and write its calibration.json.

Run `python -m benchmarks.advisor_fit [FILE]` after changing the measurements or the model.
"""

import itertools
import math
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from fleet_cost.throughput.calibration import FILE, Calibration, Places, Spread, causes
from fleet_cost.throughput.estimate import leverage, log_ratio
from fleet_cost.throughput.published import credits_by_source, measurements, replica_of, setup_of
from fleet_cost.throughput.timing import Parameters, stacked, timing

COVERAGE = 0.8
# How far each parameter may stray from its prior: a standard deviation in natural logarithms.
PRIOR_SPREAD = Parameters(
    0.2, 0.1, 0.5, 0.5, 0.15, 0.1, 0.4, 0.4, 0.5, 0.7, 0.7, 0.5, 0.5, 0.4, 0.3, 0.15
)
# Standard deviations of errors that belong to one source's software and method, and so say nothing
# about anybody else's: its own, with one vendor, with one chip, with that chip on like
# set-ups, in one trial, and in one result.
SOURCE, SOURCE_VENDOR, SOURCE_CHIP, SOURCE_NEAR, TRIAL, NOISE = 0.25, 0.24, 0.06, 0.13, 0.07, 0.07
# Where the prompt length or the unit is unknown, only ratios among a model's results mean anything.
UNKNOWN_LEVEL = 10.0
TAILS = 4  # degrees of freedom: a few stacks are far off, such as a new chip's first software
ROUNDS = 4


def _equal(keys):
    codes = np.unique([str(key) for key in keys], return_inverse=True)[1]
    return codes[:, None] == codes


@cache
def _covariances():
    """Return the errors that all results are taken to have alike, and those of one stack."""
    rows = list(measurements())
    places, source = Places.of(rows), _equal(row.source for row in rows)
    unknown = np.array([UNKNOWN_LEVEL * (not row.input_tokens) for row in rows])
    level = SOURCE**2 + np.outer(unknown, unknown) * _equal(row.model for row in rows)
    alike = places.covariance(places) + source * level + TRIAL**2 * _equal(r.trial for r in rows)
    own = _equal(places.chips) * (SOURCE_CHIP**2 + SOURCE_NEAR**2 * places.nearness(places))
    own += SOURCE_VENDOR**2 * _equal(places.vendors) + NOISE**2 * np.eye(len(rows))
    return alike, own * source


@cache
def fit_rates(sources):
    """Return the most probable parameters and corrections given some sources, with no ranges."""
    kept = [index for index, row in enumerate(measurements()) if row.source in sources]
    rows = [measurements()[index] for index in kept]
    demands, batches = zip(*map(replica_of, rows), strict=True)
    demand, batch = stacked(demands), np.array(batches)[:, None]
    measured = np.log([row.per_chip for row in rows])
    alike, own = (each[np.ix_(kept, kept)] for each in _covariances())
    stack = _equal((row.source, setup_of(row).chip.vendor) for row in rows)

    def parameters(scores):
        return Parameters(*map(float, np.array(Parameters()) * np.exp(scores * PRIOR_SPREAD)))

    def predict(scores):
        return np.log(timing(demand, batch, parameters(scores)).per_chip[:, 0])

    # Gauss-Newton, on parameters scaled so that each prior is a standard normal.
    scores, identity = np.zeros(len(PRIOR_SPREAD)), np.eye(len(PRIOR_SPREAD))
    scale = np.ones(len(rows))
    for _ in range(ROUNDS):
        scaled = own * scale
        precision = np.linalg.inv(alike + scaled)
        now = predict(scores)
        slopes = np.array([(predict(scores + 0.01 * unit) - now) / 0.01 for unit in identity])
        pull = slopes @ precision @ (measured - now) - scores
        scores = scores + np.linalg.solve(slopes @ precision @ slopes.T + identity, pull)
        weights = precision @ (measured - predict(scores))
        # A source's stack for one vendor counts for less if it strays further than expected.
        seen, expected = weights * (scaled @ weights), (precision * scaled).sum(axis=1)
        scale = np.maximum((TAILS + scale * (stack @ seen)) / (TAILS + stack @ expected), 1)
    return Calibration(
        parameters={key: round(value, 4) for key, value in parameters(scores)._asdict().items()},
        weights={row.id: round(float(w), 3) for row, w in zip(rows, weights, strict=True)},
        spread={},
    )


def publisher(source):
    """Return who stands behind a source. One publisher's sources repeat each other's set-ups."""
    return credits_by_source()[source].publisher


@cache
def without(sources, source):
    """Return some sources less all that share a publisher with one."""
    return frozenset(each for each in sources if publisher(each) != publisher(source))


def pairs_in(source, rows=None):
    """Return each two of a source's results that differ in the chip and share a trial."""
    trials = defaultdict(list)
    for row in rows or measurements():
        if row.source == source:
            trials[row.trial].append(row)
    pairs = (pair for rows in trials.values() for pair in itertools.combinations(rows, 2))
    return [(a, b) for a, b in pairs if a.accelerator != b.accelerator]


def fit_spread(sources):
    """Return the widths that best cover each publisher's pairs when it is left out of the fit."""
    errors, sizes, fixed, shares = [], [], [], []
    for source in sorted(sources):
        blind = fit_rates(without(sources, source))
        pairs = pairs_in(source)
        for one, other in pairs:
            shares.append(1 / len(pairs))  # a long table is still one source's software
            here, there = setup_of(one), setup_of(other)
            guess = log_ratio(here, there, blind)
            error = abs(guess - math.log(other.per_chip / one.per_chip))
            errors.append(error / leverage(here, there, blind))
            sizes.append(causes(here, there, guess))
            fixed.append(blind.unmeasured_width(here, there))
    steps = [0.0, 0.04, 0.08, 0.12, 0.16, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6]
    # Equal chips still differ from one run to the next, so the first cause is never free. Nor is
    # the last: so few sources cross vendors that two of them can agree by chance.
    grid = np.array(list(itertools.product(steps[3:], steps, steps, [0.55, 0.65, 0.8])))
    widths = np.sqrt(grid**2 @ np.array(sizes, dtype=float).T ** 2 + np.array(fixed) ** 2)
    missed_by = np.array(errors) - widths
    loss = np.maximum(COVERAGE * missed_by, (COVERAGE - 1) * missed_by) @ shares
    return Spread(*map(float, grid[loss.argmin()]))


def speed_errors(sources):
    """Return what each result of a known request is over its estimate, its publisher left out."""
    rows = (row for row in measurements() if row.source in sources and row.input_tokens)
    return np.array([fit_rates(without(sources, row.source)).missed(row) for row in rows])


def all_sources():
    """Return the name of every shipped source."""
    return frozenset(row.source for row in measurements())


@cache
def fit(sources):
    """Return a calibration that has seen only some sources."""
    return msgspec.structs.replace(fit_rates(sources), spread=fit_spread(sources)._asdict())


def main():
    speed_width = round(np.quantile(abs(speed_errors(all_sources())), COVERAGE).item(), 2)
    calibration = msgspec.structs.replace(fit(all_sources()), speed_width=speed_width)
    path = Path(sys.argv[1]) if sys.argv[1:] else FILE
    path.write_bytes(msgspec.json.format(msgspec.json.encode(calibration), indent=1) + b"\n")
    for name, value in (calibration.parameters | calibration.spread).items():
        print(f"{name:24} {value:g}")


if __name__ == "__main__":
    main()
