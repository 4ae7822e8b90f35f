"""What a scheduler has given out, in its own names for devices."""

import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Protocol

from msgspec import Struct

from fleet_agent.attribution.owners import Owner
from fleet_agent.devices.records import DevicePart
from fleet_core.backoff import Backoff
from fleet_core.messages import LAST_MS

EXEMPTION = "fleetctl/exempt-until"


class Grant(Struct, frozen=True, omit_defaults=True):
    """A device or a part of one, or a `fraction` of that."""

    name: str
    fraction: float = 1.0  # those of one part are scaled down to add up to one
    profile: str = ""  # of a MIG slice, where `name` is only its card's
    accelerator: bool = True  # if not, it may be anything, such as a network card


class Allocation(Struct, frozen=True, omit_defaults=True):
    """What one pod or job holds."""

    owner: Owner
    grants: tuple[Grant, ...]
    note: str = ""  # what its user should correct


class View(Struct, omit_defaults=True):
    """A scheduler's last word on this node. It is saved with each sample."""

    allocations: tuple[Allocation, ...] = ()
    complete: bool = False  # a device that is in none of them is known to be free
    drained: bool = False


class SchedulerError(Exception):
    """A scheduler cannot be read. The text says what to do."""


class Poller(threading.Thread):
    """Calls `ask` again and again, and less often while it fails."""

    def __init__(self, name: str, ask: Callable[[], None], period: float, longest: float) -> None:
        super().__init__(name=name, daemon=True)
        self._ask = ask
        self._period = period
        self._backoff = Backoff(max(1.0, period), longest)
        self.stopping = threading.Event()
        self.problem: str | None = None  # None until the first outcome

    def run(self) -> None:
        """Poll until `stopping` is set."""
        wait = 0.0
        while not self.stopping.wait(wait):
            try:
                self._ask()
            except Exception as error:  # a surprise must not leave the holders frozen in silence
                self.problem = str(error) if isinstance(error, SchedulerError) else repr(error)
                wait = self._backoff.next()
            else:
                self.problem, wait = "", self._period
                self._backoff.reset()

    def stop(self) -> None:
        """End the thread once its call returns."""
        self.stopping.set()


class Scheduler(Protocol):
    """Asks in threads of its own, so that `view` never waits."""

    pollers: list[Poller]

    def view(self, parts: Mapping[str, Sequence[DevicePart]]) -> View:
        """Return what is known now. `parts` are those of each device, by its id."""

    def describe(self, owner: Owner) -> Owner | None:
        """Return a process's owner as the scheduler knows it."""


def read_exemption(text: str | None, label: str) -> tuple[int | None, str]:
    """Return when an exemption ends, or a note on why it cannot be read."""
    if text is None:
        return None, ""
    try:
        until = datetime.fromisoformat(text.strip())
    except ValueError:
        return None, f"{label} is not exempt, since its {EXEMPTION} is not a date like 2027-01-31"
    until = until if until.tzinfo else until.replace(tzinfo=UTC)
    return min(max(0, round(until.timestamp() * 1000)), LAST_MS), ""
