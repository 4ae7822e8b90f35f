"""The entry point. Only the command that runs is imported, which keeps the agent small."""

import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fleet_core import __version__
from fleet_core.errors import InputError

# Each name's module in fleetctl.commands has an `app`, a Typer with one command or several.
# A summary has at most 64 characters, so that it fits one line of the help.
GROUPS = {
    "Try it": {
        "demo": "Report on a simulated fleet; --serve shows it in the web app.",
        "up": "Watch this host alone, with no broker or database server.",
        "simulate": "Publish a simulated fleet's samples to a broker.",
    },
    "Collect usage": {
        "init": "Write out systemd units and example configuration.",
        "agent": "Run the agent of a host, or print one sample.",
        "collector": "Run the collector, which stores samples and sends alerts.",
        "doctor": "Check the set-up, and give the fix for each failure.",
        "import": "Load history from Prometheus, a CSV, a GPU log or sacct.",
        "imports": "List imports, or undo one.",
    },
    "See what it cost": {
        "report": "Show spend, idle cost and cost per token, with findings.",
        "jobs": "Show what each pod or Slurm job cost.",
        "explain": "Say why spend changed since the period before.",
        "prices": "Show which price each device gets, and why.",
        "reprice": "Apply corrected prices and labels to the past.",
    },
    "Spend less": {
        "advise": "Rank the workloads that would cost less on other hardware.",
        "compare": "Estimate a model's throughput on one chip against another.",
        "commit": "Size a reservation, and show how existing ones are used.",
        "savings": "Track each finding, and measure what acting on it saved.",
    },
    "Close a month": {
        "reconcile": "Compare a month with its bill, and adopt the bill's prices.",
        "close": "Freeze a month, so that later changes become adjustments.",
        "statements": "Charge a month to each team or cost centre, to the cent.",
    },
    "Be on call": {
        "status": "Show whether the collector and its hosts are healthy.",
        "top": "Watch spend, waste, racks and alerts live.",
        "alerts": "List alerts, or send a test page.",
        "silence": "Mute alerts for a while.",
        "hosts": "List hosts and their problems, or retire one.",
        "racks": "Show each rack's power budget, peak and headroom.",
        "rules": "Check, test and backtest alert rules.",
    },
    "Look after the collector": {
        "tokens": "Create and revoke access tokens, and see who changed what.",
        "dashboards": "Write out the Grafana dashboards and their provisioning.",
        "archive": "List, check or write the Parquet files that hold old days.",
        "backup": "Copy the collector's state while it runs.",
        "restore": "Put a backup back.",
    },
}
COMMANDS = [name for group in GROUPS.values() for name in group]

_NOT_INSTALLED = (
    "this needs {}, which an agent's installation leaves out; run it on the collector's host, "
    "or install everything with `{} -m pip install -c constraints.txt .` in a checkout"
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fleetctl {__version__}")
        raise typer.Exit


class _GroupedHelp(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for title, group in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), line) for name, line in group.items()])


def _overview() -> typer.Typer:
    app = typer.Typer(
        cls=_GroupedHelp,
        no_args_is_help=True,
        epilog="Start with `fleetctl demo`. Each command has its own --help.",
    )

    @app.callback()
    def fleetctl(
        version: Annotated[
            bool, typer.Option("--version", callback=_show_version, help="Print the version.")
        ] = False,
    ) -> None:
        """What a fleet of accelerators costs, where it wastes money and power, and what to move."""

    for name in COMMANDS:
        app.command(name)(lambda: None)
    return app


def command(name: str) -> typer.Typer:
    """Import one of COMMANDS."""
    module = "import_" if name == "import" else name
    app: typer.Typer = importlib.import_module(f"fleetctl.commands.{module}").app
    return app


@contextlib.contextmanager
def _without_sweeps() -> Iterator[None]:
    """Keep the garbage collector off what the block makes. Imports make much that never dies."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run(app: typer.Typer, arguments: list[str], name: str) -> Any:
    app.rich_markup_mode = None
    app.pretty_exceptions_enable = False
    app._add_completion = False
    return app(arguments, prog_name=name)


def main() -> None:
    """Run the command line. Bad input exits 2 with one message."""
    # No matrix here is large, and numpy's threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # names are UTF-8 even in an ASCII locale
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = sys.argv[1:]
    try:
        if arguments and arguments[0] in COMMANDS:
            name = arguments[0]
            # The agent would rather have the memory.
            with contextlib.nullcontext() if name == "agent" else _without_sweeps():
                app = command(name)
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
