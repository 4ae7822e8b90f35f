"""`fleetctl demo`."""

import os
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from fleet_collector.analysis.request import Request
from fleet_collector.app.invoices import Reconciling, reconcile_month
from fleet_collector.app.month_end import close_month
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.daemon import Daemon
from fleet_collector.ledger.store import Ledger
from fleet_collector.views.opened import report_from_ledger
from fleet_collector.web.questions import AskStatements
from fleet_core import logs
from fleet_core.errors import InputError
from fleet_core.labels import BUILT_IN, CALENDAR, PROVIDER, WELL_KNOWN, check_dimensions
from fleet_core.service import lock_state, run_until_stopped
from fleetctl.commands.close import print_close
from fleetctl.commands.statements import print_statements
from fleetctl.options import Format, FormatOption, IrregularOption
from fleetctl.progress import show_progress
from fleetctl.reconcile_view import print_reconciliation
from fleetctl.report_view import print_report
from fleetctl.simulator.demo import DATABASE, Demo, DemoMonth, fill_demo, fill_last_month
from fleetctl.simulator.running import run_live
from fleetctl.terminal import console, plain, print_json

app = typer.Typer()

_LOGIN = "(ORG|USERNAME|PASSWORD|TOKEN|CA_FILE|CERT_FILE|KEY_FILE)(_FILE)?"


@app.command()
def demo(
    seed: Annotated[int, typer.Option(help="The same seed gives the same fleet.")] = 1,
    irregular: IrregularOption = False,
    by: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Group the report. Default: workload.")
    ] = None,
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Keep the state and configuration, to explore."),
    ] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Keep the fleet running, and serve the web app.")
    ] = False,
    listen: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The web app's address; port 0 picks a free one.")
    ] = "127.0.0.1:9470",
    broker: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="With --serve, go through this broker. Not a real fleet's."
        ),
    ] = None,
    influxdb: Annotated[
        str | None, typer.Option(metavar="URL", help="Fill this InfluxDB, for Grafana.")
    ] = None,
    database: Annotated[
        str, typer.Option(metavar="NAME", help="For --influxdb. It must be empty.")
    ] = DATABASE,
    output: FormatOption = Format.TABLE,
) -> None:
    """Run a simulated fleet through the real pipeline: report a week, and close a month."""
    if broker and not serve:
        raise InputError("--broker carries the live samples, so it needs --serve")
    now = time.time()
    grouping = Request.parse(now=now, by=by or ["workload"]).by
    check_dimensions(grouping, (*BUILT_IN, *CALENDAR, *WELL_KNOWN, PROVIDER), "--by")
    _keep_only_logins(influxdb=bool(influxdb))
    # The week's alerts are in the report; logging each as it fires would bury it.
    logs.configure("error")
    with tempfile.TemporaryDirectory(prefix="fleetctl-demo-") as scratch:
        with show_progress() as progress:
            filled = fill_demo(
                keep or Path(scratch),
                now,
                seed=seed,
                irregular=irregular,
                listen=listen,
                broker=broker,
                influxdb=influxdb,
                database=database,
                progress=progress,
            )
        _report(filled, grouping, output)
        last = None
        if output is Format.TABLE:
            last = fill_last_month(filled.config.parent / "month-end", now, seed)
            _walk_month_end(last)
        _suggest(filled, last, kept=bool(keep or serve))
        if serve:
            _serve(filled, use_broker=bool(broker))


def _keep_only_logins(*, influxdb: bool) -> None:
    """Forget settings that would lead simulated data into a real ledger, or page someone."""
    servers = "MQTT|INFLUXDB" if influxdb else "MQTT"
    for name in list(os.environ):
        if re.match(rf"FLEET_(?!(TOKEN(_FILE)?|({servers})__{_LOGIN})$)", name.upper()):
            del os.environ[name]


def _report(filled: Demo, by: tuple[str, ...], output: Format) -> None:
    settings = filled.settings
    with Ledger.read(settings.state_dir) as ledger:
        request = Request(filled.since, filled.until, by=by)
        report = report_from_ledger(settings, settings.tables(), ledger, request)
    (print_json if output is Format.JSON else print_report)(report)
    sys.stdout.flush()


def _walk_month_end(last: DemoMonth) -> None:
    out, settings, month = console(), last.settings, last.name

    def step(command: str) -> None:
        out.print()
        out.print(plain(f"$ fleetctl {command}", "cyan"))

    out.print()
    out.print(plain(f"Month end, for the same fleet's last two days of {month}", "bold"))
    step(f"reconcile {last.bill.name} --month {month} --apply")
    print_reconciliation(*reconcile_month(settings, [last.bill], month, Reconciling(apply=True)))
    step(f"close {month}")
    print_close(close_month(settings, month, by="demo"), dry_run=False)
    step(f"statements {month}")
    print_statements(AskStatements(month=month).answer(settings, time.time()))
    sys.stdout.flush()


def _suggest(filled: Demo, last: DemoMonth | None, *, kept: bool) -> None:
    if kept:
        commands = ["report --by team", "jobs", "advise", "racks", "alerts"]
        commands += ["dashboards"] if filled.settings.influxdb else []
        config = shlex.quote(str(filled.config))
        hint = "Try:" + "".join(f"\n  fleetctl {each} --config {config}" for each in commands)
        if last:
            hint += f"\n  fleetctl statements {last.name} --format html"
            hint += f" --config {shlex.quote(str(last.config))}"
    else:
        hint = "`fleetctl demo --serve` shows it live, and `--keep FOLDER` keeps it to explore."
    print(f"\nEvery figure above is simulated. {hint}", file=sys.stderr)


def _serve(filled: Demo, *, use_broker: bool) -> None:
    def announce(daemon: Daemon) -> None:
        where = f" at {daemon.url}" if daemon.url else ""
        print(f"\nThe simulated fleet is running{where}\nCtrl-C stops it.", file=sys.stderr)

    settings = filled.settings
    broker = settings.mqtt.broker() if use_broker else None
    logs.configure("warning")
    with lock_state(settings.state_dir, "collector"), Pipeline(settings) as pipeline:
        run_until_stopped(run_live(pipeline, filled.fleet, filled.until, broker, announce))
