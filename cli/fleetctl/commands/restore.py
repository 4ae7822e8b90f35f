"""`fleetctl restore`."""

from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.app import backups
from fleet_collector.settings import load_collector_settings
from fleetctl.options import ConfigOption

app = typer.Typer()


@app.command()
def restore(
    folder: Annotated[Path, typer.Argument(help="A folder that `fleetctl backup` wrote.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Move the present state aside first.")
    ] = False,
    without_alerts: Annotated[
        bool,
        typer.Option("--without-alerts", help="Start with no alerts, silences or rule history."),
    ] = False,
    config: ConfigOption = None,
) -> None:
    """Verify a backup and put it back. Stop the collector first."""
    state_dir = load_collector_settings(config).state_dir
    kept = backups.holds_tokens(state_dir)
    aside = backups.restore(folder, state_dir, replace=replace, with_alerts=not without_alerts)
    print(f"Restored {folder} into {state_dir}.")
    if kept:
        print("The tokens that were there stay, in place of the backup's.")
    if aside:
        print(f"The state that it replaced is in {aside}.")
