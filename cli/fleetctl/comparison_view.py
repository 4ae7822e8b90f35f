"""`fleetctl compare` in the terminal."""

import plotext

from fleet_collector.views import comparison as words
from fleet_core.text import count
from fleet_cost.throughput.comparison import Comparison
from fleetctl.terminal import console, plain, table

_MARKERS, _TARGET_MARKER = "o*", "|"


def print_comparison(result: Comparison) -> None:
    """Print the verdict first, then the figures behind it, and last what would settle it."""
    out, old, new = console(), result.source, result.target
    out.print(plain(words.question(result), "bold"))
    for line in (words.verdict(result), *result.notes, ""):
        out.print(plain(line))
    headers = ["Estimate", f">{old.accelerator}", f">{new.accelerator}"]
    out.print(table(headers, words.estimates(result)), "")
    if ratios := list(words.ratios(result)):
        headers = [f"{new.accelerator} against {old.accelerator}", ">Estimate", ">80% range"]
        out.print(table(headers, ratios), "")
    if old.curve or new.curve:
        out.print(plain("Output tokens/s per chip, against tokens/s for each user", "bold"))
        for line in _chart(result, min(out.width, 80)):
            out.print(plain(line), no_wrap=True)
        out.print()
    if offers := list(words.offers(result)):
        out.print(table(["List prices", "Provider", "Plan", ">Per chip-hour", "As of"], offers), "")
    out.print(plain(f"Evidence: {result.evidence}."))
    if result.experiment:
        out.print()
        out.print(plain(words.experiment(result)))
        for line in words.commands(result):
            out.print(plain(line), soft_wrap=True)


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
