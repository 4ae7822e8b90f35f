"""Quantiles of merged latency histograms."""

import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate

# Counts by bucket bounds, as in fleet_core.messages.Histogram. Engines differ in their bounds.
Histograms = Mapping[tuple[float, ...], Sequence[float]]
# The edges of buckets, and how many observations lie below each.
_Curve = tuple[tuple[float, ...], tuple[float, ...]]


def quantile(histograms: Histograms, fraction: float) -> float | None:
    """Return a quantile over all observations, taking each bucket to be evenly filled.

    One that falls in an overflow bucket is given as that bucket's lower bound, so it reads low.
    """
    return quantiles(histograms, [fraction])[0]


def quantiles(histograms: Histograms, fractions: Sequence[float]) -> list[float | None]:
    """Return several quantiles, each as `quantile` does."""
    curves = [((0.0, *bounds), (0, *accumulate(counts))) for bounds, counts in histograms.items()]
    observed = sum([below[-1] for _, below in curves])
    return [_at_rank(curves, fraction * observed) for fraction in fractions]


def _at_rank(curves: Sequence[_Curve], wanted: float) -> float | None:
    if not wanted:
        return None

    if len(curves) == 1:  # as is usual, and several times as fast
        ((edges, below),) = curves
        if (at := bisect.bisect_left(below, wanted)) == len(edges):
            return edges[-1]
        inside = (wanted - below[at - 1]) / (below[at] - below[at - 1])
        return edges[at - 1] + (edges[at] - edges[at - 1]) * inside

    def rank(seconds: float) -> float:
        seen = 0.0
        for edges, below in curves:
            at = bisect.bisect_right(edges, seconds) - 1
            seen += below[at]
            if at + 1 < len(edges):
                inside = (seconds - edges[at]) / (edges[at + 1] - edges[at])
                seen += (below[at + 1] - below[at]) * inside
        return seen

    points = sorted({edge for edges, _ in curves for edge in edges})
    at = bisect.bisect_left(points, wanted, key=rank)
    if at == len(points):
        return max(edges[-1] for edges, below in curves if below[-1] > below[-2])
    if at == 0:
        return 0.0
    low, high = points[at - 1], points[at]
    return low + (high - low) * (wanted - rank(low)) / (rank(high) - rank(low))
