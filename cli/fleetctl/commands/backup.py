"""`fleetctl backup`."""

from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.app.backups import back_up
from fleet_collector.settings import load_collector_settings
from fleetctl.options import ConfigOption

app = typer.Typer()


@app.command()
def backup(
    folder: Annotated[Path, typer.Argument(help="A new folder to write.")],
    config: ConfigOption = None,
) -> None:
    """Copy the ledger and the alert state, consistently, whether or not the collector runs."""
    size = back_up(load_collector_settings(config).state_dir, folder)
    print(f"Wrote {size / 2**20:,.1f} MiB to {folder}. Keep your configuration and tables too.")
