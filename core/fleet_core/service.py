"""Living under a service manager: readiness, the watchdog, signals and the state lock."""

import asyncio
import contextlib
import fcntl
import gc
import os
import signal
import socket
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any

from fleet_core.errors import InputError


def notify(state: str) -> None:
    """Send a line of the sd_notify protocol, if a service manager listens.

    A container has none, so there the watchdog is fed by touching a file that a probe looks at.
    """
    if state == "WATCHDOG=1" and (file := os.environ.get("FLEETCTL_WATCHDOG_FILE")):
        with contextlib.suppress(OSError):
            Path(file).touch()
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel,
        contextlib.suppress(OSError),
    ):
        channel.setblocking(False)
        channel.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)


def collect_garbage_rarely() -> None:
    """Booking and advice make many tuples and few cycles, so frequent sweeps find nothing."""
    gc.set_threshold(50_000, 20, 100)


def reuse_large_blocks() -> None:
    """Have malloc keep freed arrays for the next ones, which saves a page fault for each 4 KiB.

    glibc gives large blocks back to the kernel at once, but only those above the largest so far.
    """
    bytes(30 * 2**20)


@contextlib.contextmanager
def lock_state(folder: Path, name: str) -> Iterator[None]:
    """Create a state folder and keep a second process of the same `name` out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / f"{name}.lock").open("a")
    except OSError as error:
        raise InputError(f"state_dir: cannot write to {folder}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"state_dir: another {name} is using {folder}; stop it or choose another folder"
            ) from None
        yield


def run_until_stopped(main: Coroutine[Any, Any, None]) -> None:
    """Run a daemon, and cancel it on SIGTERM or SIGINT so that its clean-up runs."""

    async def supervise() -> None:
        task = asyncio.create_task(main)

        def stop() -> None:
            notify("STOPPING=1")
            task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(supervise())
