"""`fleetctl silence`."""

from typing import Annotated

import typer
from rich.text import Text

from fleet_collector.ledger.hosts import ListedHost
from fleet_collector.web.alert_questions import AddSilence, AskAlerts, AskSilences, ExpireSilence
from fleet_collector.web.questions import AskHosts
from fleet_core.errors import suggest
from fleet_core.text import plural
from fleet_rules.muting import Silence, parse_matchers
from fleet_rules.selectors import selects
from fleet_rules.subjects import present
from fleetctl.alerts_view import matchers, moment, print_silences
from fleetctl.options import (
    ConfigOption,
    Format,
    FormatOption,
    TokenFileOption,
    UrlOption,
    current_user,
)
from fleetctl.remote import inherit
from fleetctl.terminal import console, plain, print_json

app = typer.Typer()


@app.callback(invoke_without_command=True)
def silence(
    context: typer.Context,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Mute alerts for a while. With no command, list the silences."""
    if context.invoked_subcommand is None:
        list_silences(context, config, url, token_file, output)


@app.command("list")
def list_silences(
    context: typer.Context,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """List the silences that have not ended."""
    found = inherit(context, config, url, token_file).ask(AskSilences())
    if output is Format.JSON:
        print_json(found)
    else:
        print_silences(found.silences)


@app.command()
def add(
    context: typer.Context,
    words: Annotated[
        list[str],
        typer.Argument(metavar="LABEL=VALUE...", help="Such as rack=r12 or 'host=gpu-*'."),
    ],
    duration: Annotated[str, typer.Option("--for", metavar="DURATION", help="How long.")] = "2h",
    start: Annotated[
        str, typer.Option(metavar="TIME", help="A date or an ISO 8601 time, for planned work.")
    ] = "now",
    comment: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record.")] = "",
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Mute the alerts that match. One that was already sent is still closed when it resolves."""
    collector, match = inherit(context, config, url, token_file), parse_matchers(words)
    made = collector.ask(
        AddSilence(
            match=match, duration=duration, start=start, author=current_user(), comment=comment
        )
    )
    if output is Format.JSON:
        print_json(made)
        return
    muted = sum(made.mutes(alert, made.starts_at) for alert in collector.ask(AskAlerts()).alerts)
    said = f"Silence {made.id} mutes {matchers(made)} until {moment(made.ends_at)} UTC."
    console().print(plain(f"{said} It matches {plural(muted, 'firing alert')}."))
    console().print(_hosts_covered(made, collector.ask(AskHosts()).hosts))


def _hosts_covered(silence: Silence, hosts: list[ListedHost]) -> Text:
    """Say how many hosts a silence selects, since before maintenance no alert shows a slip."""
    known = [
        host.labels | present(host=host.host, site=host.site, rack=host.rack, team=host.team)
        for host in hosts
        if host.state != "retired"
    ]
    names = {"host", "rack", "site"}.union(*known)
    place = {name: values for name, values in silence.match.items() if name in names}
    count = sum(selects(place, labels) for labels in known)
    lines = [f"It covers {count:,} of {plural(len(known), 'known host')}."]
    for name, values in place.items():
        for value in values:
            if not any(selects({name: (value,)}, labels) for labels in known):
                hint = suggest(value, {labels.get(name, "") for labels in known})
                lines.append(f"No host has {name}={value}{hint or '.'}")
    return plain(" ".join(lines), "" if count and len(lines) == 1 else "yellow")


@app.command()
def expire(
    context: typer.Context,
    ids: Annotated[
        list[str], typer.Argument(metavar="ID...", help="From `fleetctl silence list`.")
    ],
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """End silences now. What they held back is then sent, if it still fires."""
    collector = inherit(context, config, url, token_file)
    for each in ids:
        ended = collector.ask(ExpireSilence(id=each))
        console().print(plain(f"Silence {ended.id} of {matchers(ended)} has ended."))
