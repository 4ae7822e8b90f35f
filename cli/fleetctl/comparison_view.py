"""`fleetctl compare` in the terminal."""

from collections.abc import Iterator

import plotext

from fleet_core.text import UNKNOWN, count, latency, money, percent, plural
from fleet_cost.advice.bakeoffs import PROMPTS_PER_SLOT
from fleet_cost.throughput.comparison import Comparison, Side
from fleet_cost.throughput.estimate import Bounded
from fleetctl.terminal import console, plain, table

_MARKERS, _TARGET_MARKER = "o*", "|"


def print_comparison(result: Comparison) -> None:
    """Print the verdict first, then the figures behind it, and last what would settle it."""
    out, old, new = console(), result.source, result.target
    out.print(plain(_question(result), "bold"))
    for line in (_verdict(result), *result.notes, ""):
        out.print(plain(line))
    rows = zip(_ROWS, _column(old), _column(new), strict=True)
    headers = ["Estimate", f">{old.accelerator}", f">{new.accelerator}"]
    out.print(table(headers, (row for row in rows if row[1:] != (UNKNOWN, UNKNOWN))), "")
    if ratios := list(_ratios(result)):
        headers = [f"{new.accelerator} against {old.accelerator}", ">Estimate", ">80% range"]
        out.print(table(headers, ratios), "")
    if old.curve or new.curve:
        out.print(plain("Output tokens/s per chip, against tokens/s for each user", "bold"))
        for line in _chart(result, min(out.width, 80)):
            out.print(plain(line), no_wrap=True)
        out.print()
    if offers := list(_offers(result)):
        out.print(table(["List prices", "Provider", "Plan", ">Per chip-hour", "As of"], offers), "")
    out.print(plain(f"Evidence: {result.evidence}."))
    if result.experiment:
        out.print()
        out.print(plain(_experiment(result)))
        for line in _commands(result):
            out.print(plain(line), soft_wrap=True)


def _question(result: Comparison) -> str:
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


def _verdict(result: Comparison) -> str:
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


def _ratios(result: Comparison) -> Iterator[tuple[str, str, str]]:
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


def _chart(result: Comparison, width: int) -> list[str]:
    plotext.clear_figure()
    plotext.limit_size(False, False)
    plotext.plot_size(width, 14)
    plotext.frame(False)
    sides, legend = (result.source, result.target), []
    most = max(point.tokens_per_second_per_chip for side in sides for point in side.curve)
    speeds = [1 / side.curve[0].tpot_seconds for side in sides if side.curve]
    if result.tpot_seconds:
        speeds.append(1 / result.tpot_seconds)
        plotext.plot(speeds[-1:] * 2, [0, most], marker=_TARGET_MARKER)
        legend.append(f"{_TARGET_MARKER} the target")
    for side, marker in zip(sides, _MARKERS, strict=True):
        if side.curve:
            rates = [point.tokens_per_second_per_chip for point in side.curve]
            plotext.plot([1 / point.tpot_seconds for point in side.curve], rates, marker=marker)
            legend.append(f"{marker} {side.accelerator}")
    for limit, ticks, end in (
        (plotext.xlim, plotext.xticks, max(speeds)),
        (plotext.ylim, plotext.yticks, most),
    ):
        limit(0, end)
        values = [end * step / 4 for step in range(5)]
        ticks(values, [f"{count(value)} " for value in values])
    lines = plotext.uncolorize(plotext.build()).splitlines()
    return [*(line.rstrip() for line in lines), "   ".join(legend)]


def _offers(result: Comparison) -> Iterator[tuple[str, ...]]:
    for name, offers in {s.accelerator: s.offers for s in (result.source, result.target)}.items():
        for offer in offers:
            plan, price = f"{offer.plan} {offer.term}".strip(), money(offer.usd_per_chip_hour)
            yield name, offer.provider, plan, price, offer.as_of or "undated"


def _experiment(result: Comparison) -> str:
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


def _commands(result: Comparison) -> Iterator[str]:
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
