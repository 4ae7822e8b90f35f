"""`fleetctl tokens`."""

import sys
from typing import Annotated

import msgspec
import typer

from fleet_collector.callers import Role
from fleet_collector.ledger import logins
from fleet_collector.ledger.logins import NamedToken, RecordedChange
from fleet_collector.web.access_questions import AskChanges, AskTokens, CreateToken, RevokeToken
from fleet_collector.web.questions import API
from fleet_core.text import printable
from fleetctl.alerts_view import moment
from fleetctl.options import ConfigOption, Format, FormatOption, TokenFileOption, UrlOption
from fleetctl.remote import Local, inherit
from fleetctl.terminal import console, print_json, table

app = typer.Typer()


@app.callback(invoke_without_command=True)
def tokens(
    context: typer.Context,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Say who may use the app and the API. With no command, list the tokens."""
    if context.invoked_subcommand is None:
        list_tokens(context, False, config, url, token_file, output)


@app.command("list")
def list_tokens(
    context: typer.Context,
    everything: Annotated[bool, typer.Option("--all", help="Include those that ended.")] = False,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """List the tokens, without their secrets."""
    found = inherit(context, config, url, token_file).ask(AskTokens(everything=everything))
    if output is Format.JSON:
        print_json(found)
        return
    rows = [
        [t.name, t.role, _teams(t), moment(t.created_at), t.created_by, _end(t, found.now)]
        for t in found.tokens
    ]
    headers = ["name", "role", "teams", ">made (UTC)?", "by?", "ends"]
    console().print(table(headers, rows, "Tokens") if rows else "There are no tokens.")


@app.command()
def create(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="Whose it is. Changes are recorded under it.")],
    role: Annotated[
        Role, typer.Option(help="An operator also changes silences and savings, an admin tokens.")
    ] = "viewer",
    team: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Limit it to a team. Repeatable.")
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A duration such as 90d, or a date.")
    ] = None,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Make a token, which works at once. It is printed this once, and only its hash is kept."""
    collector = inherit(context, config, url, token_file)
    first = isinstance(collector, Local) and not logins.has_tokens(collector.settings.state_dir)
    made = collector.ask(
        CreateToken(name=name, grants=role, teams=tuple(team or ()), expires=expires)
    )
    if output is Format.JSON:
        print_json(made)
    else:
        print(made.token)
    said = f"{made.name} has the {made.role} role for {_teams(made)}. It is not shown again."
    locked = "\nFrom now on the collector asks everyone for a login, on loopback too." * first
    print(printable(said) + locked, file=sys.stderr)


@app.command()
def revoke(
    context: typer.Context,
    names: Annotated[
        list[str], typer.Argument(metavar="NAME...", help="From `fleetctl tokens list`.")
    ],
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """End tokens now, and sign out the browsers that used them."""
    collector = inherit(context, config, url, token_file)
    for name in names:
        print(f"The token {collector.ask(RevokeToken(id=name)).name} is revoked.")


@app.command()
def changes(
    context: typer.Context,
    limit: Annotated[
        int, typer.Option(min=1, max=logins.MAX_CHANGES, metavar="N", help="How many to list.")
    ] = 100,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """List who changed silences, savings and tokens, the newest first."""
    found = inherit(context, config, url, token_file).ask(AskChanges(limit=limit))
    if output is Format.JSON:
        print_json(found)
        return
    headers = [">time (UTC)", "by", "via", "change"]
    rows = list(map(_change, found.changes))
    console().print(table(headers, rows, "Changes") if rows else "Nothing has been changed.")


def _teams(token: NamedToken) -> str:
    return ", ".join(token.teams or ["all teams"])


def _end(token: NamedToken, now: float) -> str:
    if token.revoked_at is not None:
        return f"revoked {moment(token.revoked_at)}"
    if token.expires_at is None:
        return "never"
    return ("" if token.works(now) else "expired ") + moment(token.expires_at)


def _change(change: RecordedChange) -> list[str]:
    """An author that a request claimed is shown only if the login names nobody."""
    what = change.route.replace(API, "").removesuffix("/{id}")
    given = (
        f"{name}={value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for name, value in change.parameters.items()
        if value != change.subject and not (change.by and name == "author")
    )
    return [moment(change.time), change.by, change.via, " ".join((what, change.subject, *given))]
