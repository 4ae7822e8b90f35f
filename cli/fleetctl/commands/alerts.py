"""`fleetctl alerts`."""

import asyncio
import sys
import time
from enum import StrEnum
from typing import Annotated

import typer

from fleet_collector.analysis import self_monitoring
from fleet_collector.ledger.store import Ledger
from fleet_collector.views.status import is_running
from fleet_collector.web.alert_questions import AskAlertHistory, AskAlerts
from fleetctl.alerts_view import print_alerts, print_history
from fleetctl.options import (
    ConfigOption,
    Format,
    FormatOption,
    SinceOption,
    TokenFileOption,
    UntilOption,
    UrlOption,
)
from fleetctl.remote import Local, inherit, local_settings
from fleetctl.terminal import console, print_json, table

app = typer.Typer()

AllOption = Annotated[bool, typer.Option("--all", help="Include pending alerts and the heartbeat.")]


class Level(StrEnum):
    """A test page's severity."""

    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"


@app.callback(invoke_without_command=True)
def alerts(
    context: typer.Context,
    everything: AllOption = False,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """List alerts, or send a test page. With no command, list what is firing."""
    if context.invoked_subcommand is None:
        firing(context, everything, config, url, token_file, output)


@app.command("list")
def firing(
    context: typer.Context,
    everything: AllOption = False,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """List what is firing, the most severe first."""
    collector = inherit(context, config, url, token_file)
    found = collector.ask(AskAlerts(everything=everything))
    if isinstance(collector, Local):
        with Ledger.read(collector.settings.state_dir) as ledger:
            if not is_running(self_monitoring.heartbeat(ledger), time.time()):
                print("fleetctl: no collector is running, so this is not current", file=sys.stderr)
    if output is Format.JSON:
        print_json(found)
    else:
        print_alerts(found.alerts)


@app.command()
def history(
    context: typer.Context,
    since: SinceOption = "7d",
    until: UntilOption = None,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """List what was firing at some time in a range, newest first."""
    found = inherit(context, config, url, token_file).ask(AskAlertHistory(since=since, until=until))
    if output is Format.JSON:
        print_json(found)
    else:
        print_history(found.alerts)


@app.command("test")
def send_test(
    context: typer.Context,
    severity: Annotated[Level, typer.Option(help="Route it as this severity.")] = Level.CRITICAL,
    team: Annotated[str | None, typer.Option(help="Route it as this team's.")] = None,
    receiver: Annotated[
        str | None, typer.Option(metavar="NAME", help="Send it here, whatever the routes say.")
    ] = None,
    config: ConfigOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Send a test page, and close it again. Exits 1 unless it arrived wherever it was routed."""
    from fleet_collector.notify.trial import send_test_page

    settings = local_settings(context, config)
    sending = send_test_page(settings.notify, settings.links, severity.value, team, receiver)
    trials = asyncio.run(sending)
    if output is Format.JSON:
        print_json({"receivers": trials})
    else:
        rows = ([each.name, each.type, each.outcome, each.detail] for each in trials)
        console().print(table(["receiver", "type", "outcome", "detail"], rows, "Test page"))
    outcomes = {each.outcome for each in trials}
    if "failed" in outcomes or "sent" not in outcomes:
        raise typer.Exit(1)
