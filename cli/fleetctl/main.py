"""The entry point. Only the command that runs is imported, which keeps the agent small."""

import importlib
import io
import os
import sys
from typing import Annotated, Any

import typer

from fleet_core import __version__
from fleet_core.errors import InputError

# Each name's module in fleetctl.commands has an `app`, a Typer with one command or several.
COMMANDS = {
    "demo": "Run a simulated fleet through the real pipeline and print its report.",
    "up": "Run an agent and a collector for this host, with no broker or database server.",
    "agent": "Sample this host's accelerators and serving engines.",
    "collector": "Book samples, write InfluxDB and run the rules.",
    "report": "Show what the fleet cost and what it wasted.",
    "jobs": "List jobs and pods with their cost, or sum up one for a Slurm epilog.",
    "import": "Book history from Prometheus, a telemetry CSV, an nvidia-smi log or sacct.",
    "explain": "Say why spend and the cost per token changed since the period before.",
    "commit": "Say how many devices to commit to, and how commitments are used.",
    "imports": "List imports, or take one back.",
    "prices": "Show which price each device gets, and why.",
    "reprice": "Apply corrected prices and tables to the past.",
    "close": "Freeze a month, so that later changes become adjustments.",
    "statements": "Charge a month to each team or cost centre, to the cent.",
    "reconcile": "Compare a month with its bill, and adopt the bill's prices.",
    "advise": "Rank the workloads that would cost less elsewhere, with the evidence.",
    "savings": "Follow each finding from open to done, and measure what it saved.",
    "compare": "Estimate one model's throughput on one accelerator against another.",
    "alerts": "List alerts, or send a test page.",
    "silence": "Mute alerts for a while.",
    "rules": "Check, test and backtest alert rules.",
    "racks": "Show each rack's power budget, peak and headroom.",
    "hosts": "List or retire hosts.",
    "status": "Show who reports, who is silent and what is queued.",
    "top": "Watch spend, waste, racks and alerts live.",
    "tokens": "Make and revoke the tokens of the app and the API, and see who changed what.",
    "doctor": "Check the set-up, and give the fix for each failure.",
    "simulate": "Publish a simulated fleet's samples to a broker.",
    "init": "Write out systemd units and example configuration.",
    "dashboards": "Write out the Grafana dashboards and their provisioning.",
    "backup": "Copy the collector's state, consistently, while it runs.",
    "restore": "Put a backup back.",
}

_NOT_INSTALLED = (
    "this needs {}, which an agent's installation leaves out; run it on the collector's host, "
    "or install everything with `{} -m pip install -c constraints.txt .` in a checkout"
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fleetctl {__version__}")
        raise typer.Exit


def _overview() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True)

    @app.callback()
    def fleetctl(
        version: Annotated[
            bool, typer.Option("--version", callback=_show_version, help="Print the version.")
        ] = False,
    ) -> None:
        """What a fleet of accelerators costs, where it wastes money and power, and what to move."""

    for name, summary in COMMANDS.items():
        app.command(name, help=summary)(lambda: None)
    return app


def _run(app: typer.Typer, arguments: list[str], name: str) -> Any:
    app.rich_markup_mode = None
    app.pretty_exceptions_enable = False
    app._add_completion = False
    return app(arguments, prog_name=name)


def main() -> None:
    """Run the command line. Bad input exits 2 with one message."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # names are UTF-8 even in an ASCII locale
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = sys.argv[1:]
    try:
        if arguments and arguments[0] in COMMANDS:
            name = arguments[0]
            module = "import_" if name == "import" else name
            app = importlib.import_module(f"fleetctl.commands.{module}").app
            _run(app, arguments[1:], f"fleetctl {name}")
        else:
            _run(_overview(), arguments, "fleetctl")
    except InputError as error:
        print(f"fleetctl: {error}", file=sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("fleet"):
            raise
        print(f"fleetctl: {_NOT_INSTALLED.format(error.name, sys.executable)}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
