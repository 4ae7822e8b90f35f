"""How well `fleetctl compare` predicts a publisher that it has never seen.

Each publisher is held out in turn, and parameters, corrections and range widths are refitted.
Error is abs(predicted / measured - 1) of the per-chip throughput ratio, in both directions.
Given a CSV with the columns of measurements.csv, it scores the shipped fit on that instead.
"""

import functools
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.advisor_fit import all_sources, fit, pairs_in, publisher, speed_errors, without
from fleet_cost.throughput.estimate import estimate_ratio
from fleet_cost.throughput.published import Measurement, setup_of
from fleet_cost.throughput.shipped import read_shipped


class Score(NamedTuple):
    """One prediction."""

    one: Measurement
    other: Measurement
    error: float
    bandwidth_error: float
    covered: bool
    span: float  # the range's high end over its low end
    across_vendors: bool


def is_like_for_like(one, other):
    """Tell whether a pair shares a precision and counts tokens."""
    return one.precision == other.precision and one.unit == "tokens"


def score_pairs(pairs, calibration):
    """Yield a score for each direction of each like-for-like pair, asked as a user would."""
    for pair in pairs:
        for one, other in (pair, pair[::-1]) if is_like_for_like(*pair) else ():
            here, there = setup_of(one), setup_of(other)
            said = estimate_ratio(here, there._replace(job=here.job), calibration).ratio
            truth = other.per_chip / one.per_chip
            yield Score(
                one,
                other,
                abs(said.middle / truth - 1),
                abs(there.chip.bandwidth_gb_s / here.chip.bandwidth_gb_s / truth - 1),
                said.low <= truth <= said.high,
                said.high / said.low,
                here.chip.vendor != there.chip.vendor,
            )


@functools.cache
def held_out_scores():
    """Return a score for each ordered pair, predicted without anything from its publisher."""
    return [
        score
        for source in sorted(all_sources())
        if (pairs := pairs_in(source))
        for score in score_pairs(pairs, fit(without(all_sources(), source)))
    ]


def summarize(scores):
    """Return the median and p90 error, the same for bandwidth, the coverage and the span."""
    return (
        *np.percentile([score.error for score in scores], [50, 90]),
        *np.percentile([score.bandwidth_error for score in scores], [50, 90]),
        np.mean([score.covered for score in scores]),
        np.median([score.span for score in scores]),
    )


def print_table(scores, name_of):
    """Print and return the summaries: of all, and within and across vendors, whole and by name."""
    groups = {"All": scores}
    for kind, across in (("Same vendor", False), ("Across vendors", True)):
        alike = groups[kind] = [score for score in scores if score.across_vendors == across]
        groups[f"{kind}, at a latency limit"] = [score for score in alike if score.one.tpot_ms]
        for score in alike:
            groups.setdefault(f"{kind}: {name_of(score.one.source)}", []).append(score)
    summaries = {name: summarize(group) for name, group in groups.items() if group}
    print("| Held out | Pairs | Error: median / p90 | Bandwidth ratio | In range | Range spans |")
    print("|---|---|---|---|---|---|")
    for name, summary in summaries.items():
        line = "| {} | {} | {:.0%} / {:.0%} | {:.0%} / {:.0%} | {:.0%} | {:.1f}x |"
        print(line.format(name, len(groups[name]), *summary))
    return summaries


def main(table=None):
    if table:
        rows = read_shipped(Path(table).absolute(), Measurement)
        sources = sorted({row.source for row in rows})
        pairs = (pair for source in sources for pair in pairs_in(source, rows))
        print_table(list(score_pairs(pairs, None)), str)
        return 0
    summaries = print_table(held_out_scores(), publisher)
    own = np.percentile(abs(np.expm1(-speed_errors(all_sources()))), [50, 90])
    print("| One chip's own speed | | {:.0%} / {:.0%} | | | |".format(*own))
    median, p90, bandwidth_median, bandwidth_p90, coverage, _ = summaries["All"]
    across_median, *_, across_coverage, across_span = summaries["Across vendors"]
    required = {
        "beats the bandwidth ratio": median < bandwidth_median and p90 < bandwidth_p90,
        "the 80% range holds 75 to 90%": 0.75 <= coverage <= 0.9,
        "median error at most 22%": median <= 0.22,
    }
    aims = {
        "p90 error at most 70%": p90 <= 0.7,
        "across vendors, median error at most 20%": across_median <= 0.2,
        "across vendors, the range holds 80%": across_coverage >= 0.8,
        "across vendors, the range spans under 2.5 times": across_span < 2.5,
    }
    for target, met in (required | aims).items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return 0 if all(required.values()) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
