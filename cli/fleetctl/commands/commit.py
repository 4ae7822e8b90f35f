"""`fleetctl commit`."""

from typing import Annotated, Any

import typer

from fleet_collector.analysis.commitments import CommitmentPlan
from fleet_collector.views import commitments
from fleet_collector.web.finance_questions import AskCommitments
from fleetctl.options import (
    ConfigOption,
    Format,
    FormatOption,
    TokenFileOption,
    UntilOption,
    UrlOption,
)
from fleetctl.remote import connect
from fleetctl.terminal import console, labelled, plain, print_json, table

app = typer.Typer()


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


@app.command()
def main(
    price: Annotated[
        list[str] | None, _option("CHIP=PRICE", "A quote per device-hour. Repeatable.")
    ] = None,
    discount: Annotated[
        str | None, _option("PERCENT", "A quote as a discount. Default: the advisor's.")
    ] = None,
    term: Annotated[str, _option("LENGTH", "Such as 6mo, 1y or 3y.")] = "1y",
    start: Annotated[str | None, _option("TIME", "When the term begins. Default: now.")] = None,
    devices: Annotated[
        int | None, typer.Option(min=1, max=10**7, help="Judge this size, not the best one.")
    ] = None,
    fall: Annotated[
        str | None, _option("PERCENT", "The fall in demand to price. Default: 25%.")
    ] = None,
    accelerator: Annotated[str, _option("NAME", "Keep only this chip or family.")] = "",
    site: Annotated[str, _option("NAME", "Keep only this site.")] = "",
    since: Annotated[
        str | None, _option("TIME", "Start of the history. Default: 13 weeks before its end.")
    ] = None,
    until: UntilOption = None,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Say how many devices to commit to at a quoted price, and how commitments are used."""
    question = AskCommitments(
        price=tuple(price or ()),
        discount=discount,
        term=term,
        start=start,
        devices=devices,
        fall=fall,
        accelerator=accelerator,
        site=site,
        since=since,
        until=until,
    )
    plan = connect(config, url, token_file).ask(question)
    if output is Format.JSON:
        print_json(plan)
    else:
        _print(plan)


def _print(plan: CommitmentPlan) -> None:
    out = console()
    out.print(plain(commitments.title(plan), "bold"))
    for pool in plan.pools:
        out.print()
        out.print(plain(commitments.verdict(pool, plan), "bold"))
        out.print(labelled(commitments.evidence(pool, plan.currency)))
    if plan.commitments:
        out.print()
        out.print(table(*commitments.existing(plan), "Existing commitments"))
    for note in commitments.notes(plan):
        out.print()
        out.print(plain(note, "yellow"))
