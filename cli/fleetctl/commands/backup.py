"""`fleetctl backup`."""

from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.app import backups
from fleet_collector.settings import load_collector_settings
from fleet_core.errors import InputError
from fleetctl.options import ConfigOption

app = typer.Typer()


@app.command()
def backup(
    folder: Annotated[Path, typer.Argument(help="A new folder to write.")],
    keep: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Write a dated folder inside FOLDER, and keep the newest N."
        ),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check the backup in FOLDER, and write nothing.")
    ] = False,
    config: ConfigOption = None,
) -> None:
    """Copy the ledger, the alert state and the tokens, whether or not the collector runs."""
    if verify:
        if keep:
            raise InputError("--verify checks one backup; leave out --keep")
        by_checksum = backups.verify(folder)
        how = "match their checksums" if by_checksum else "are sound, though it has no checksums"
        print(f"The files of {folder} {how}.")
        return
    target, earlier = (backups.dated(folder), backups.newest(folder)) if keep else (folder, None)
    size = backups.back_up(load_collector_settings(config).state_dir, target, earlier)
    print(f"Wrote {size / 2**20:,.1f} MiB to {target}. Keep your configuration and tables too.")
    if keep:
        backups.prune(folder, keep)
