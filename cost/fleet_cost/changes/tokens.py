"""A change in the cost of a million output tokens, divided among what it is the product of.

    cost     cost          device-hours   busy hours   work
    ------ = ------------ x ----------- x ---------- x ------
    output   device-hours   busy hours    work         output
             price          utilization   throughput   request shape

Work is output tokens plus weighted input tokens. Each workload is divided by itself, so a shift
of traffic between dearer and cheaper workloads is mix, and is not taken for throughput.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

from fleet_cost.changes.causes import Change, Contributor, change_of

_FACTORS = ("price", "utilization", "throughput", "request_shape")
TOKEN_KINDS = (*_FACTORS, "mix")


class Serving(NamedTuple):
    """What one workload's priced devices cost and made in a period. None is unknown."""

    cost: float = 0.0
    hours: float = 0.0
    busy_hours: float = 0.0
    output_tokens: float = 0.0
    input_tokens: float | None = None
    cached_tokens: float | None = None


def explain_token_cost(
    before: Mapping[str, Serving], after: Mapping[str, Serving], input_weight: float
) -> Change | None:
    """Return the change per million output tokens, or None unless both periods made some."""
    made = [math.fsum(each.output_tokens for each in side.values()) for side in (before, after)]
    if not all(made):
        return None
    parts = []
    for name in {*before, *after}:
        old, new = before.get(name, Serving()), after.get(name, Serving())
        rest = 1e6 * (new.cost / made[1] - old.cost / made[0])
        if all((old.output_tokens, new.output_tokens, old.hours, new.hours)):
            share = (old.output_tokens / made[0] + new.output_tokens / made[1]) / 2
            for kind, amount, was, now in _by_factor(old, new, input_weight):
                parts.append((kind, Contributor(name, 1e6 * share * amount, was, now)))
                rest -= 1e6 * share * amount
        # Devices that were held and served nothing are idle ones.
        unserved = any(each.cost and not each.output_tokens for each in (old, new))
        shares = old.output_tokens / made[0], new.output_tokens / made[1]
        if unserved:
            parts.append(("utilization", Contributor(name, rest)))
        else:
            parts.append(("mix", Contributor(name, rest, *shares)))
    was, now = (
        1e6 * math.fsum(each.cost for each in side.values()) / tokens
        for side, tokens in zip((before, after), made, strict=True)
    )
    return change_of(was, now, TOKEN_KINDS, parts)


def _by_factor(
    old: Serving, new: Serving, weight: float
) -> Iterator[tuple[str, float, float | None, float | None]]:
    """Yield each factor's part in the change per token, and its own figure before and after."""
    # What only one period knows would read as a change, so neither uses it.
    watched = bool(old.busy_hours and new.busy_hours)
    fed = None not in (old.input_tokens, new.input_tokens)
    cached = None not in (old.cached_tokens, new.cached_tokens)
    factors, figures = [], []
    for cost, hours, busy_hours, output, inputs, hits in (old, new):
        busy = busy_hours if watched else hours
        read = max(0.0, (inputs or 0) - (hits or 0) * cached) * fed
        work = output + weight * read
        factors.append((cost / hours, hours / busy, busy / work, work / output))
        figures.append((cost / hours, busy / hours, work / busy / 3600, read / output))
    for at, kind in enumerate(_FACTORS):
        yield kind, _part(*factors, at=at), figures[0][at], figures[1][at]


def _part(old: tuple[float, ...], new: tuple[float, ...], *, at: int) -> float:
    """Return one factor's part in the change of a product: its mean over every order of change."""
    others = [n for n in range(len(old)) if n != at]
    mean = math.fsum(
        math.prod(new[n] if n in changed else old[n] for n in others) / math.comb(len(others), size)
        for size in range(len(old))
        for changed in combinations(others, size)
    )
    return (new[at] - old[at]) * mean / len(old)
