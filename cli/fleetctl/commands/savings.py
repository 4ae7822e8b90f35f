"""`fleetctl savings`."""

from typing import Annotated

import typer

from fleet_collector.web.saving_questions import AskSavings, ChangeSaving
from fleetctl.options import (
    ConfigOption,
    Format,
    FormatOption,
    TokenFileOption,
    UrlOption,
    current_user,
)
from fleetctl.remote import Local, Remote, inherit
from fleetctl.savings_view import print_change, print_savings
from fleetctl.terminal import print_json

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="The saving's id, or its subject.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record.")]


@app.callback(invoke_without_command=True)
def savings(
    context: typer.Context,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Follow each finding from open to done, and measure what it saved. With no command, list."""
    if context.invoked_subcommand is None:
        found = inherit(context, config, url, token_file).ask(AskSavings())
        (print_json if output is Format.JSON else print_savings)(found)


@app.command()
def accept(
    context: typer.Context,
    name: Name,
    reason: Reason = "",
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Record that a saving will be made, and keep today's prediction of it."""
    change = ChangeSaving(name=name, state="accepted", reason=reason)
    _send(inherit(context, config, url, token_file), change, output)


@app.command()
def dismiss(
    context: typer.Context,
    name: Name,
    reason: Reason,
    until: Annotated[str, typer.Option(metavar="DATE", help="When it returns: a date, or 90d.")],
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Set a saving aside until a date, and mute its findings for as long."""
    change = ChangeSaving(name=name, state="dismissed", reason=reason, until=until)
    _send(inherit(context, config, url, token_file), change, output)


@app.command()
def done(
    context: typer.Context,
    name: Name,
    on: Annotated[str, typer.Option(metavar="DATE", help="When the change was made.")] = "now",
    workload: Annotated[
        str, typer.Option(metavar="NAME", help="Another workload that took over its traffic.")
    ] = "",
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Record that the change was made. The ledger measures it from the next day on."""
    change = ChangeSaving(name=name, state="done", on=on, workload=workload)
    _send(inherit(context, config, url, token_file), change, output)


@app.command()
def reopen(
    context: typer.Context,
    name: Name,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Take back an acceptance, a dismissal or a change."""
    _send(inherit(context, config, url, token_file), ChangeSaving(name=name, state="open"), output)


def _send(collector: Local | Remote, change: ChangeSaving, output: Format) -> None:
    change.author = current_user()
    (print_json if output is Format.JSON else print_change)(collector.ask(change))
