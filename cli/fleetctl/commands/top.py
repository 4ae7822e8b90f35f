"""`fleetctl top`."""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live as Screen

from fleet_collector.web.questions import AskTop
from fleet_core.errors import InputError
from fleet_core.units import HOUR
from fleetctl.options import (
    ConfigOption,
    Format,
    FormatOption,
    TokenFileOption,
    UrlOption,
    seconds_of,
)
from fleetctl.remote import Local, Remote, connect
from fleetctl.terminal import console, print_json
from fleetctl.top_view import Order, draw

app = typer.Typer()

_ORDERS = {b"c": Order.COST, b"i": Order.IDLE}
_POLL_SECONDS = 0.25
_ONE_SHOT_LINES = 50


@app.command()
def top(
    once: Annotated[
        bool, typer.Option("--once", help="Print once and exit, as when output is not a terminal.")
    ] = False,
    every: Annotated[str, typer.Option(metavar="DURATION", help="How often to refresh.")] = "5s",
    sort: Annotated[Order, typer.Option(help="What ranks the workloads.")] = Order.COST,
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: FormatOption = Format.TABLE,
) -> None:
    """Watch spend, waste, racks and alerts live. q quits; c and i sort by cost and idle money."""
    if not 1 <= (seconds := seconds_of("--every", every)) <= HOUR:
        raise InputError("--every must be from 1s to 1h")
    collector, out = connect(config, url, token_file), console()
    if output is Format.JSON:
        print_json(collector.ask(AskTop()))
    elif once or not sys.stdout.isatty() or out.is_dumb_terminal:
        out.print(draw(collector.ask(AskTop()), sort, out.width, _ONE_SHOT_LINES))
    else:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(collector, sort, seconds)


def _watch(collector: Local | Remote, order: Order, seconds: float) -> None:
    live, error = collector.ask(AskTop()), ""
    due, drawn = time.monotonic() + seconds, None
    out = Console()
    with _keys() as next_key, Screen(console=out, screen=True, auto_refresh=False) as screen:
        while True:
            if drawn != (state := (live.now, error, order, out.size)):
                drawn = state
                screen.update(draw(live, order, *out.size, error, keys=True), refresh=True)
            if (key := next_key()) == b"q":
                return
            order = _ORDERS.get(key, order)
            if time.monotonic() >= due:
                try:
                    live, error = collector.ask(AskTop()), ""
                except InputError as failure:
                    error = str(failure)
                due = time.monotonic() + seconds


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[], bytes]]:
    """Yield a function that waits a moment for a key."""
    inputs = [sys.stdin.fileno()] if sys.stdin.isatty() else []

    def next_key() -> bytes:
        ready, _, _ = select.select(inputs, [], [], _POLL_SECONDS)
        # A terminal that has gone away reads as empty.
        return (os.read(ready[0], 1).lower() or b"q") if ready else b""

    with contextlib.ExitStack() as undo:
        for terminal in inputs:
            undo.callback(
                termios.tcsetattr, terminal, termios.TCSADRAIN, termios.tcgetattr(terminal)
            )
            tty.setcbreak(terminal)
        yield next_key
