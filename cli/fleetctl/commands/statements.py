"""`fleetctl statements`."""

import re
import sys
from enum import StrEnum
from itertools import chain, count
from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.analysis.statements import Statements
from fleet_collector.views import statements as views
from fleet_collector.web.questions import AskStatements
from fleet_core.errors import InputError
from fleet_core.text import exact_money, plural
from fleetctl.files import write_files
from fleetctl.options import ConfigOption, MonthZoneOption, TokenFileOption, UrlOption
from fleetctl.remote import connect
from fleetctl.terminal import console, plain, print_json, table

app = typer.Typer()


class StatementFormat(StrEnum):
    """How statements are printed."""

    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    HTML = "html"


@app.command()
def statements(
    month: Annotated[str, typer.Argument(help="Such as 2026-03.")],
    by: Annotated[
        str, typer.Option(metavar="NAME", help="Who pays: the team, or a label's value.")
    ] = "team",
    only: Annotated[str | None, typer.Option(metavar="NAME", help="Just this payer's.")] = None,
    folder: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write HTML and CSV here, for each payer and for all."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that differ.")] = False,
    tz: MonthZoneOption = None,
    kind: Annotated[
        StatementFormat, typer.Option("--format", help="How to print the result.")
    ] = StatementFormat.TABLE,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Charge a month to each team or cost centre, in cents that add up to its total."""
    if folder and kind is not StatementFormat.TABLE:
        raise InputError("--folder writes HTML and CSV; leave out --format")
    result = connect(config, url, token_file).ask(
        AskStatements(month=month, by=by, only=only, tz=tz)
    )
    if kind is StatementFormat.JSON:
        print_json(result)
    elif kind is StatementFormat.CSV:
        sys.stdout.write(views.as_csv(result))
    elif kind is StatementFormat.HTML:
        sys.stdout.write(views.as_html(result, summary=only is None))
    else:
        written = (
            write_files(folder, _files(result, all_too=not only), force=force) if folder else []
        )
        print_statements(result, lines=only is not None)
        if written:
            console().print(plain(f"Wrote {plural(len(written), 'file')} to {folder}."))


def _files(result: Statements, *, all_too: bool) -> dict[str, str]:
    """Return each file's text, under a name that is safe and that no other payer's has."""
    parts: dict[str, Statements] = {"all": result} if all_too else {}
    for each in result.statements:
        stem = re.sub(r"\W+", "-", each.payer.casefold()).strip("-")[:60] or "payer"
        names = chain([stem], (f"{stem}-{number}" for number in count(2)))
        parts[next(name for name in names if name not in parts)] = result.only(each.payer)
    return {
        f"{result.month}-{name}.{suffix}": text
        for name, part in parts.items()
        for suffix, text in (
            ("html", views.as_html(part, summary=part is result)),
            ("csv", views.as_csv(part)),
        )
    }


def print_statements(result: Statements, *, lines: bool = False) -> None:
    """Print what each payer owes, and then the pools, or else every line."""
    out = console()

    def cash(amount: float) -> str:
        return exact_money(amount, result.currency, result.decimals)

    title = f"{'SIMULATED statements' if result.simulated else 'Statements'} for {result.month}"
    out.print(plain(f"{title} ({result.tz}). {views.state(result)}.", "bold"), end="\n\n")
    rows = [[each.payer, *views.amounts(result, each)] for each in result.statements]
    rows.append(["total", *views.amounts(result, result.total)])
    payers = table([result.by, ">direct", ">idle share", ">adjustments", ">total"], rows)
    payers.rows[-1].style = "bold"
    out.print(payers)
    if lines:
        rows = [
            [
                views.describe(line),
                views.basis(result, line)
                if line.fraction and line.pool
                else line.accelerator or line.adjusts,
                cash(line.amount),
            ]
            for each in result.statements
            for line in each.lines
        ]
        out.print()
        out.print(table(["line", "of", ">amount"], rows))
    elif result.pools:
        rows = [[pool.name, views.RULES[pool.rule], cash(pool.amount)] for pool in result.pools]
        out.print()
        out.print(table(["idle capacity", "rule", ">cost"], rows, "How idle capacity was shared"))
    if result.warnings:
        out.print()
    for warning in result.warnings:
        out.print(plain(warning, "yellow"))
