"""`fleetctl explain`."""

from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from fleet_collector.analysis.explanation import Explanation
from fleet_collector.views import waterfall
from fleet_collector.web.finance_questions import AskExplanation
from fleet_core.errors import InputError
from fleetctl.files import printing_to
from fleetctl.options import (
    ConfigOption,
    OutputOption,
    TokenFileOption,
    UntilOption,
    UrlOption,
    WhereOption,
    ZoneOption,
)
from fleetctl.remote import connect
from fleetctl.terminal import console, plain, print_json, table

app = typer.Typer()

_WIDEST_BARS = 48
_MARKS = {"level": ("█", "blue"), "up": ("▓", "red"), "down": ("░", "green")}


class ExplanationFormat(StrEnum):
    """How an explanation is written."""

    TABLE = "table"
    JSON = "json"
    HTML = "html"


_BY_SUFFIX = {"": "table", ".txt": "table", ".json": "json", ".html": "html", ".htm": "html"}


def _time(text: str) -> Any:
    return typer.Option(metavar="TIME", help=text)


@app.command()
def main(
    config: ConfigOption = None,
    month: Annotated[
        str | None, typer.Option(metavar="YYYY-MM", help="Compare a month with the one before.")
    ] = None,
    since: Annotated[str | None, _time("Start: 30d, a date or a time. Default: 30d.")] = None,
    until: UntilOption = None,
    previous_since: Annotated[str | None, _time("Start of another period to compare with.")] = None,
    previous_until: Annotated[str | None, _time("Its end, not included.")] = None,
    tz: ZoneOption = "UTC",
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Explain each value of a dimension. Default: team."),
    ] = None,
    where: WhereOption = None,
    limit: Annotated[int, typer.Option(min=0, help="Rows in the table; 0 is all.")] = 10,
    kind: Annotated[
        ExplanationFormat | None,
        typer.Option("--format", help="Default: as the name of --output suggests, else table."),
    ] = None,
    output: OutputOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Say why spend and the cost per token changed since the period before."""
    suffix = output.suffix.lower() if output else ""
    if (chosen := kind or _BY_SUFFIX.get(suffix)) is None:
        raise InputError(f"--output: there is no {suffix} format; write .html, .json or .txt")
    explanation = connect(config, url, token_file).ask(
        AskExplanation(
            month=month,
            since=since,
            until=until,
            previous_since=previous_since,
            previous_until=previous_until,
            tz=tz,
            by=tuple(by or ()),
            where=tuple(where or ()),
        )
    )
    with printing_to(output):
        if chosen == ExplanationFormat.JSON:
            print_json(explanation)
        elif chosen == ExplanationFormat.HTML:
            print(waterfall.page(explanation, limit))
        else:
            _print(explanation, limit)


def _print(explanation: Explanation, limit: int) -> None:
    out = console()
    heading = "SIMULATED fleet: " * explanation.simulated + waterfall.title(explanation)
    out.print(plain(heading, "bold"))
    spend, *others = waterfall.waterfalls(explanation)
    _print_waterfall(out, spend)
    headers, rows, hidden = waterfall.group_table(explanation, limit)
    if rows:
        out.print()
        out.print(table(headers, rows))
    if hidden:
        out.print(plain(f"{hidden:,} more changed less; --limit 0 shows them.", "dim"))
    for fall in others:
        _print_waterfall(out, fall)
    for note in explanation.notes:
        out.print()
        out.print(plain(note, "yellow"))


def _print_waterfall(out: Console, fall: waterfall.Waterfall) -> None:
    out.print()
    out.print(plain(fall.headline, "bold"))
    for sentence in fall.sentences:
        out.print(plain(sentence))
    taken = max(len(s.label) for s in fall.steps) + max(len(s.figure) for s in fall.steps) + 4
    width = max(4, min(_WIDEST_BARS, out.width - taken))
    grid = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "left"):
        grid.add_column(justify=justify, no_wrap=True)
    for label, figure, tone, left, right in fall.steps:
        (mark, colour), start = _MARKS[tone], min(round(left * width), width - 1)
        bar = " " * start + mark * max(right > left, round(right * width) - start)
        if fall.cut and tone == "level":
            bar = f"{bar[:2]}//{bar[4:]}"
        style = "bold" * (tone == "level")
        grid.add_row(plain(label, style), plain(figure, style), plain(bar, colour))
    out.print()
    out.print(grid)
