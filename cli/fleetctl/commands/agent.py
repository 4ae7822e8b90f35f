"""`fleetctl agent`."""

import asyncio
import sys
from typing import Annotated

import typer

from fleet_agent import control
from fleet_agent.daemon import run_agent
from fleet_agent.host import sample_once
from fleet_agent.settings import load_settings
from fleet_core import logs
from fleet_core.service import run_until_stopped
from fleetctl.options import ConfigOption, Format, FormatOption, seconds_of

app = typer.Typer(no_args_is_help=True, help="Sample this host's accelerators and serving engines.")


@app.command()
def run(config: ConfigOption = None) -> None:
    """Sample at each interval and publish to the broker, until stopped."""
    settings = load_settings(config)
    logs.configure(settings.log.level, settings.log.format)
    run_until_stopped(run_agent(settings))


@app.command()
def sample(
    config: ConfigOption = None,
    output: FormatOption = Format.TABLE,
    interval: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="How long to watch. Default: the configured interval."
        ),
    ] = None,
) -> None:
    """Watch one interval and print it. Nothing is stored or sent."""
    from fleetctl.sample_view import print_sample

    settings = load_settings(config)
    seconds = None if interval is None else seconds_of("--interval", interval)
    logs.configure("debug" if settings.log.level == "debug" else "error", settings.log.format)
    print_sample(settings.origin, asyncio.run(sample_once(settings, seconds)), output)


@app.command()
def pause(config: ConfigOption = None) -> None:
    """Make the running agent release the drivers, as a GPU reset needs. Tokens still count."""
    _send(config, "pause")
    print("Paused: the drivers are released. Run `fleetctl agent resume` afterwards.")


@app.command()
def resume(config: ConfigOption = None) -> None:
    """Make a paused agent read its devices again."""
    _send(config, "resume")
    print("Resumed.")


def _send(config: ConfigOption, command: str) -> None:
    try:
        control.send(load_settings(config).state_dir, command)
    except control.ControlError as error:
        sys.exit(f"fleetctl: {error}")
