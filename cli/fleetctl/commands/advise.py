"""`fleetctl advise`."""

from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.views.advice import narrow
from fleet_collector.web.questions import AskAdvice
from fleet_core.errors import InputError
from fleetctl.advice_view import print_advice
from fleetctl.files import write_files
from fleetctl.options import (
    ConfigOption,
    Format,
    FormatOption,
    TokenFileOption,
    UntilOption,
    UrlOption,
)
from fleetctl.remote import connect
from fleetctl.terminal import print_json

app = typer.Typer()


@app.command()
def main(
    workload: Annotated[str | None, typer.Argument(help="Show this one in depth.")] = None,
    memo: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the workload's one-page decision memo, as HTML."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Default: advisor.lookback before the last sample."),
    ] = None,
    until: UntilOption = None,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Rank the workloads that would cost less elsewhere, with the evidence."""
    if memo and not workload:
        raise InputError(
            "a memo is about one workload; name it: fleetctl advise WORKLOAD --memo FILE"
        )
    advice = connect(config, url, token_file).ask(AskAdvice(since=since, until=until))
    if workload:
        advice = narrow(advice, workload)
    if memo:
        from fleet_collector.views.memo import render_memo  # the templates are slow to load

        write_files(memo.parent, {memo.name: render_memo(advice)}, force=True)
    if output is Format.JSON:
        print_json(advice)
    elif memo:
        print(f"Wrote {memo}. A browser prints it on one page.")
    else:
        print_advice(advice, in_depth=bool(workload))
