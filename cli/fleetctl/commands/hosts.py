"""`fleetctl hosts`."""

from typing import Annotated

import typer

from fleet_collector.ledger import hosts as roster
from fleet_collector.ledger.store import Ledger
from fleet_collector.web.questions import AskHosts
from fleet_core.errors import InputError, suggest
from fleetctl.hosts_view import print_hosts
from fleetctl.options import ConfigOption, Format, FormatOption, TokenFileOption, UrlOption
from fleetctl.remote import inherit, local_settings
from fleetctl.terminal import console, plain, print_json

app = typer.Typer()


@app.command("list")
def list_hosts(
    context: typer.Context,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """List the hosts, what each cannot read, and those of hosts.csv that never reported."""
    found = inherit(context, config, url, token_file).ask(AskHosts())
    if output is Format.JSON:
        print_json(found)
    else:
        print_hosts(found.hosts, found.never_reported, found.now)


@app.callback(invoke_without_command=True)
def hosts(
    context: typer.Context,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """List or retire hosts."""
    if context.invoked_subcommand is None:
        list_hosts(context, config, url, token_file, output)


@app.command()
def retire(
    context: typer.Context,
    names: Annotated[
        list[str], typer.Argument(metavar="HOST...", help="As `fleetctl hosts` names them.")
    ],
    config: ConfigOption = None,
) -> None:
    """Retire hosts that are gone for good. The collector closes their alerts."""
    settings = local_settings(context, config)
    with Ledger.open(settings.state_dir) as ledger, ledger.writing():
        known = {host.host: host for host in roster.listing(ledger)}
        for name in names:
            if name not in known:
                raise InputError(f"no host {name!r} has reported{suggest(name, known)}")
            roster.retire(ledger, name)
    for name in names:
        back = " It is still reporting, so it will come back." * (known[name].state == "reporting")
        paid = " Its row in capacity.csv is billed until it ends." * known[name].prepaid
        console().print(plain(f"Retired {name}.{back}{paid}"))
