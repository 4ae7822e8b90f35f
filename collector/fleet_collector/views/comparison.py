"""A comparison of two chips in sentences and rows."""

from collections.abc import Iterable, Iterator

import numpy as np

from fleet_core.text import UNKNOWN, count, latency, money, percent, plural
from fleet_cost.advice.bakeoffs import PROMPTS_PER_SLOT
from fleet_cost.throughput.comparison import Comparison, Side
from fleet_cost.throughput.curves import CurvePoint
from fleet_cost.throughput.estimate import Bounded

Figures = list[float | None]


def question(result: Comparison) -> str:
    """Return the model, its traffic and its limits."""
    other = result.target.precision
    precision = result.precision + (f" against {other}" if other != result.precision else "")
    if result.source.meets_target and not result.source.curve:  # an image model
        return f"{result.model} in {precision}, at full load"
    parts = [
        f"{count(result.input_tokens)} tokens in"
        + (f" ({percent(result.cached_share)} cached)" if result.cached_share else ""),
        f"{count(result.output_tokens)} out",
    ]
    limits = [
        result.concurrency and f"{result.concurrency:,.0f} at once",
        result.tpot_seconds and f"{latency(result.tpot_seconds)} a token",
        result.ttft_seconds and f"{latency(result.ttft_seconds)} to the first token",
    ]
    parts += [limit for limit in limits if limit] or ["full load"]
    parts += ["split prefill and decode"] * result.split
    return f"{result.model} in {precision}: {', '.join(parts)}"


def _prices(result: Comparison) -> str:
    if result.mixed_prices:
        return "with your price against a list price"
    return "at your prices" if result.source.price_basis == "yours" else "at median list prices"


def verdict(result: Comparison) -> str:
    """Return which chip is cheaper, if that can be told."""
    old, new, prices = result.source.accelerator, result.target.accelerator, _prices(result)
    return {
        "target_cheaper": f"By the estimate, {new} is cheaper per token {prices}.",
        "source_cheaper": f"By the estimate, {old} is cheaper per token {prices}.",
        "undecided": f"The evidence cannot say which is cheaper per token {prices}.",
        "unpriced": "A price is missing; give --from-price and --to-price to compare costs.",
        "target_too_slow": f"By the estimate, {new} cannot meet the target at any load.",
        "source_too_slow": f"By the estimate, {old} cannot meet the target at any load.",
        "both_too_slow": "By the estimate, neither chip can meet the target at any load.",
    }[result.verdict]


_ROWS = (
    "Replica",
    "Requests at once",
    "Time per output token",
    "Time to first token",
    "Output tokens/s per chip",
    "Price per chip-hour",
    "Cost per million output tokens",
)


def estimates(result: Comparison) -> list[tuple[str, str, str]]:
    """Return each figure's name, and its value on today's chip and on the other."""
    rows = zip(_ROWS, _column(result.source), _column(result.target), strict=True)
    return [row for row in rows if row[1:] != (UNKNOWN, UNKNOWN)]


def _column(side: Side) -> list[str]:
    point = side.operating_point or side.fastest
    chips, split = plural(point.chips_per_replica, "chip"), point.chips_per_replica > 1
    speed = [
        count(round(point.concurrency)),
        latency(point.tpot_seconds),
        latency(point.ttft_seconds),
        count(point.tokens_per_second_per_chip) if side.meets_target else "misses the target",
    ]
    return [
        f"{chips}, {point.parallelism} parallel" if split else chips,
        *(speed if side.curve or not side.meets_target else [UNKNOWN] * len(speed)),
        f"{money(side.price)} ({side.price_basis})" if side.price else UNKNOWN,
        money(side.cost_per_million_output_tokens),
    ]


def ratios(result: Comparison) -> Iterator[tuple[str, str, str]]:
    """Yield each ratio and break-even price, with its 80% range."""
    for name, low, middle, high in (
        (
            "Throughput per chip",
            result.throughput_ratio_low,
            result.throughput_ratio,
            result.throughput_ratio_high,
        ),
        (
            f"Cost per token, {_prices(result)}",
            result.cost_ratio_low,
            result.cost_ratio,
            result.cost_ratio_high,
        ),
    ):
        if middle:
            yield name, f"{middle:.3g}x", f"{low:.3g}x to {high:.3g}x"
    flips: list[tuple[Side, Bounded | None]] = [
        (result.target, result.break_even_target_price),
        (result.source, result.break_even_source_price),
    ]
    for side, price in flips:
        if price:
            name = f"{side.accelerator} is the cheaper below a price of"
            yield name, money(price.middle), f"{money(price.low)} to {money(price.high)}"


def offers(result: Comparison) -> Iterator[tuple[str, ...]]:
    """Yield each list price's chip, provider, plan, figure and date."""
    for name, listed in {s.accelerator: s.offers for s in (result.source, result.target)}.items():
        for offer in listed:
            plan, price = f"{offer.plan} {offer.term}".strip(), money(offer.usd_per_chip_hour)
            yield name, offer.provider, plan, price, offer.as_of or "undated"


def experiment(result: Comparison) -> str:
    """Return how to settle what the evidence cannot."""
    old, new = result.source, result.target
    limited = result.tpot_seconds or result.ttft_seconds
    text = (
        "To settle it, serve the model on each chip and run these. On each, take the most output "
        f"tokens/s per chip{' among the runs whose means meet the target' if limited else ''}."
    )
    if old.price and new.price and old.meets_target and new.meets_target:
        bar = f"{new.price / old.price:.3g} times {old.accelerator}'s"
        text += f" {new.accelerator} is cheaper if its figure is over {bar}."
    return text


def commands(result: Comparison) -> Iterator[str]:
    """Yield the lines of a script that runs the experiment."""
    prefix = round(result.input_tokens * result.cached_share)
    lengths = f"--random-input-len {max(result.input_tokens - prefix, 1):.0f}"
    lengths += f" --random-prefix-len {prefix}" * bool(prefix)
    for plan in result.experiment:
        yield f"# Beside a server on {plan.chips} x {plan.accelerator}, with MODEL set to its name:"
        yield f"for n in {' '.join(map(str, plan.concurrencies))}; do"
        yield '  vllm bench serve --model "$MODEL" --dataset-name random --ignore-eos --seed $n \\'
        yield f"    {lengths} --random-output-len {result.output_tokens:.0f} \\"
        yield f"    --max-concurrency $n --num-prompts $((n * {PROMPTS_PER_SLOT}))"
        yield "done"


def curves(result: Comparison) -> tuple[list[float], list[Figures], list[Figures]]:
    """Return speeds for each user, and each chip's throughput at them and at its chosen point.

    A curve runs straight between its own points, and is unknown beyond its ends.
    """
    sides = (result.source, result.target)
    chosen = [_by_speed([side.operating_point] if side.curve else []) for side in sides]
    drawn = [_by_speed(side.curve) | point for side, point in zip(sides, chosen, strict=True)]
    speeds = sorted({speed for own in drawn for speed in own})
    lines = [[_between(own, speed) for speed in speeds] for own in drawn]
    return speeds, lines, [list(map(own.get, speeds)) for own in chosen]


def _by_speed(points: Iterable[CurvePoint | None]) -> dict[float, float]:
    return {1 / each.tpot_seconds: each.tokens_per_second_per_chip for each in points if each}


def _between(curve: dict[float, float], speed: float) -> float | None:
    known = sorted(curve)
    inside = known and known[0] <= speed <= known[-1]
    return float(np.interp(speed, known, [curve[each] for each in known])) if inside else None
