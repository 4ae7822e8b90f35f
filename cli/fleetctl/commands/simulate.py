"""`fleetctl simulate`."""

import secrets
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from pydantic import Field

from fleet_core import logs
from fleet_core.errors import InputError
from fleet_core.messages import MAX_INTERVAL_SECONDS
from fleet_core.mqtt import MqttLink
from fleet_core.service import run_until_stopped
from fleet_core.settings import MqttSettings, Settings, load, read_toml
from fleet_core.text import plural
from fleet_core.units import DAY, format_time, parse_time
from fleetctl import terminal
from fleetctl.options import Format, FormatOption, IrregularOption, seconds_of
from fleetctl.simulator import SimulatedFleet, build_fleet, samples, write_tables
from fleetctl.simulator.faults import LEAST_INTERVALS
from fleetctl.simulator.layout import DEFAULT_DEVICES
from fleetctl.simulator.publisher import DEFAULT_BURST, PublishCounts, Publisher, StalledError

app = typer.Typer()


class _Connection(Settings):
    mqtt: MqttSettings = Field(default_factory=MqttSettings)


@app.command()
def simulate(
    broker: Annotated[
        str | None, typer.Option(metavar="URL", help="Default: mqtt://127.0.0.1:1883.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="Use this file's [mqtt] table."),
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same fleet.")] = 1,
    devices: Annotated[
        int | None,
        typer.Option(
            min=1, max=1_000_000, help=f"Default: {DEFAULT_DEVICES}, and more with --irregular."
        ),
    ] = None,
    workloads: Annotated[
        int | None, typer.Option(help="How many. Default: chosen from --devices.")
    ] = None,
    healthy: Annotated[
        bool, typer.Option("--healthy", help="Leave out the planted waste.")
    ] = False,
    holders: Annotated[bool, typer.Option("--holders", help="Add pods and Slurm jobs.")] = False,
    irregular: IrregularOption = False,
    faults: Annotated[bool, typer.Option("--faults", help="Add five temporary faults.")] = False,
    interval: Annotated[
        str, typer.Option(metavar="TIME", help="The time between samples.")
    ] = "10s",
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Begin with history from then, such as 7d.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop then; `now` sends only history.")
    ] = None,
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop after this much simulated time.")
    ] = None,
    tables: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write the fleet's tables, and exit."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace existing tables.")] = False,
    no_ack: Annotated[
        bool, typer.Option("--no-ack", help="Expect no collector. The broker may drop samples.")
    ] = False,
    burst: Annotated[
        int, typer.Option(min=1, help="Samples between waits; keep it under the broker's queue.")
    ] = DEFAULT_BURST,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long a run with an end waits for an answer.")
    ] = "60s",
    output: FormatOption = Format.TABLE,
) -> None:
    """Publish a simulated fleet's samples to a broker, live or as history."""
    step, patience = seconds_of("--interval", interval), seconds_of("--timeout", timeout)
    start, end = _span(step, since, until, duration)
    if faults and (end or start + DAY) - start < LEAST_INTERVALS * step:
        raise InputError(f"--faults needs a range of {LEAST_INTERVALS} intervals or more")
    fleet = build_fleet(
        seed,
        devices=devices,
        workloads=workloads,
        healthy=healthy,
        holders=holders,
        irregular_from=start if irregular else None,
        faults_during=(start, end or time.time() + DAY) if faults else None,
    )
    if tables:
        paths = write_tables(fleet, tables, force=force)
        if output is Format.JSON:
            terminal.print_json({key: str(path) for key, path in paths.items()})
        else:
            print(*paths.values(), sep="\n")
        return

    settings = _connection(config, broker)
    logs.configure(settings.log.level, settings.log.format)
    publisher = Publisher(
        MqttLink(settings.mqtt.broker(), f"fleetctl-simulate-{secrets.token_hex(4)}"),
        burst=None if no_ack else burst,
        patience=None if end is None else patience,
    )
    if output is Format.TABLE:
        _print_fleet(fleet)
    problem = ""
    try:
        run_until_stopped(publisher.run(samples(fleet, start, end, step)))
    except StalledError as error:
        problem = f"gave up after {timeout}: {error}"
    _print_tally(fleet, publisher.tally, output)
    if publisher.tally.refused and not problem:
        problem = "the collector refused some samples; its log says why"
    if problem:
        print(f"fleetctl: {problem}", file=sys.stderr)
        raise typer.Exit(1)


def _span(
    step: float, since: str | None, until: str | None, duration: str | None
) -> tuple[float, float | None]:
    if not 1 <= step <= MAX_INTERVAL_SECONDS:
        raise InputError("--interval must be from 1s to 7d")
    if until and duration:
        raise InputError("give --until or --duration, not both")
    now = time.time()
    # A live run begins one interval ago, so that its first samples are due at once.
    start = (parse_time(since, now=now, option="--since") if since else now - step) // step * step
    end = parse_time(until, now=now, option="--until") if until else None
    if duration:
        end = start + seconds_of("--duration", duration)
    if start < 0:
        raise InputError("--since must be after 1970")
    if end is not None and end < start + step:
        raise InputError("the range is shorter than --interval; give an earlier --since")
    return start, end


def _connection(config: Path | None, broker: str | None) -> _Connection:
    # The system's own file is never the default: its broker feeds the real ledger.
    mqtt = read_toml(config).get("mqtt", {}) if config else {}
    if broker and isinstance(mqtt, dict):
        mqtt["url"] = broker
    return load(_Connection, config, {"mqtt": mqtt})


def _print_fleet(fleet: SimulatedFleet) -> None:
    console = terminal.console()
    size = f"{plural(fleet.devices, 'device')} on {plural(len(fleet.hosts), 'host')}"
    console.print(f"Simulating {size}, seed {fleet.seed}.")
    rows = [
        (case.kind, case.subject, case.description, format_time(case.since) if case.since else "")
        for case in fleet.planted
    ]
    if rows:
        console.print(
            terminal.table(["Planted", "Subject", "What it does", "From"], rows, "Simulated faults")
        )


def _print_tally(fleet: SimulatedFleet, tally: PublishCounts, output: Format) -> None:
    if output is Format.JSON:
        size = {"seed": fleet.seed, "devices": fleet.devices, "hosts": len(fleet.hosts)}
        cases = {"planted": fleet.planted, "look_alikes": fleet.look_alikes}
        terminal.print_json({"simulated": True, **size, **cases, **vars(tally)})
        return
    refusals = "".join(f", {count:,} refused ({why})" for why, count in tally.refused.items())
    terminal.console().print(
        terminal.plain(
            f"Published {plural(tally.published, 'simulated sample')}: "
            f"{tally.acknowledged:,} acknowledged, {tally.resent:,} sent again{refusals}."
        )
    )
