"""How well `fleetctl compare` predicts a source that it has never seen.

Each publisher is held out in turn, and parameters, corrections and range widths are refitted.
Error is abs(predicted / measured - 1) of the per-chip throughput ratio, in both directions.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.advisor_fit import all_sources, fit, pairs_in, without
from fleet_cost.throughput.estimate import estimate_ratio
from fleet_cost.throughput.published import Measurement, setup_of
from fleet_cost.throughput.shipped import read_shipped

UNSEEN = Path(__file__).with_name("advisor_unseen.csv")


class Score(NamedTuple):
    """One prediction."""

    one: Measurement
    error: float
    bandwidth_error: float
    covered: bool
    factor: float  # the range is the estimate, times or divided by this
    across_vendors: bool


def is_like_for_like(one, other):
    """Tell whether a pair shares a stated precision and counts tokens of a known length."""
    stated = not (one.precision_assumed or other.precision_assumed)
    return stated and one.precision == other.precision and bool(one.output_tokens)


def score_pairs(pairs, calibration):
    """Yield a score for each direction of each like-for-like pair, asked as a user would."""
    for pair in pairs:
        for one, other in (pair, pair[::-1]) if is_like_for_like(*pair) else ():
            here, there = setup_of(one), setup_of(other)
            said = estimate_ratio(here, there._replace(job=here.job), calibration).ratio
            truth = other.per_chip / one.per_chip
            yield Score(
                one,
                abs(said.middle / truth - 1),
                abs(there.chip.bandwidth_gb_s / here.chip.bandwidth_gb_s / truth - 1),
                said.low <= truth <= said.high,
                said.high / said.middle,
                here.chip.vendor != there.chip.vendor,
            )


def held_out_scores():
    """Return a score for each ordered pair, predicted without anything from its publisher."""
    return [
        score
        for source in sorted(all_sources())
        if (pairs := pairs_in(source))
        for score in score_pairs(pairs, fit(without(all_sources(), source)))
    ]


def unseen_scores(path=UNSEEN):
    """Return the shipped calibration's scores on results that no fit uses."""
    rows = read_shipped(path, Measurement)
    pairs = (pair for source in {row.source for row in rows} for pair in pairs_in(source, rows))
    return list(score_pairs(pairs, None))


def summarize(scores):
    """Return the median and p90 error, the same for bandwidth, the coverage and the width."""
    return (
        *np.percentile([score.error for score in scores], [50, 90]),
        *np.percentile([score.bandwidth_error for score in scores], [50, 90]),
        np.mean([score.covered for score in scores]),
        np.median([score.factor for score in scores]),
    )


def main():
    scores = held_out_scores()
    groups = {
        "All": scores,
        "Same vendor": [score for score in scores if not score.across_vendors],
        "Across vendors": [score for score in scores if score.across_vendors],
    }
    for score in scores:
        groups.setdefault(score.one.source, []).append(score)
    groups["Unseen models"] = unseen_scores()
    print("| Held out | Pairs | Error: median / p90 | Bandwidth ratio | In range | Median range |")
    print("|---|---|---|---|---|---|")
    for name, group in groups.items():
        line = "| {} | {} | {:.0%} / {:.0%} | {:.0%} / {:.0%} | {:.0%} | x{:.2f} |"
        print(line.format(name, len(group), *summarize(group)))
    median, p90, bandwidth_median, bandwidth_p90, coverage, _ = summarize(scores)
    required = {
        "beats the bandwidth ratio": median < bandwidth_median and p90 < bandwidth_p90,
        "the 80% range holds 75 to 90%": 0.75 <= coverage <= 0.9,
    }
    aims = {
        "median error at most 22%": median <= 0.22,
        "p90 error at most 70%": p90 <= 0.7,
        "median error across vendors below 34%": summarize(groups["Across vendors"])[0] < 0.34,
    }
    for target, met in (required | aims).items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return 0 if all(required.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
