"""`fleetctl racks`."""

from typing import Annotated

import typer

from fleet_collector.web.alert_questions import AskRacks
from fleet_core.errors import InputError
from fleet_core.units import parse_fraction
from fleetctl.alerts_view import print_racks
from fleetctl.options import (
    ConfigOption,
    Format,
    FormatOption,
    SinceOption,
    TokenFileOption,
    UntilOption,
    UrlOption,
)
from fleetctl.power_plan_view import print_plans
from fleetctl.remote import connect
from fleetctl.terminal import print_json

app = typer.Typer()


@app.command()
def show(
    since: SinceOption = "7d",
    until: UntilOption = None,
    host_watts: Annotated[
        float | None,
        typer.Option(
            min=1, help="What another host would draw. Default: the most of any in the rack."
        ),
    ] = None,
    plan: Annotated[
        bool, typer.Option("--plan", help="Give caps and moves for each rack above the target.")
    ] = False,
    rack: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Give the plans for this rack.")
    ] = None,
    target: Annotated[
        str, typer.Option(metavar="PERCENT", help="The part of its budget that a plan aims for.")
    ] = "80%",
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Show each rack's power budget, peak and throttled time, and whether another host fits."""
    question = AskRacks(
        since=since,
        until=until,
        host_watts=host_watts,
        plan=plan,
        rack=tuple(rack or ()),
        target=_fraction(target),
    )
    found = connect(config, url, token_file).ask(question)
    if output is Format.JSON:
        print_json(found)
    elif plan or rack:
        print_plans(found, rack or ())
    else:
        print_racks(found)


def _fraction(text: str) -> float:
    try:
        if 0 < (fraction := parse_fraction(text)) <= 1:
            return fraction
    except ValueError:
        pass
    raise InputError(f"--target: write a part of the budget up to 100%, such as 80%, not {text!r}")
