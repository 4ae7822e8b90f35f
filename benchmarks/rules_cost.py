"""What the shipped rules add to each message, from 1,000 to 100,000 simulated devices.

Messages go through the real pipeline on a simulated clock, with a commit every quarter second as
in the daemon. The rules' share is the CPU time inside Alerting, history and its SQLite included.
"""

import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fleet_collector.app.pipeline import Pipeline
from fleet_collector.settings import CollectorSettings
from fleetctl.simulator import build_fleet, payloads, write_tables
from fleetctl.simulator.running import Clock

START = 1_780_272_000
INTERVAL = 10
COMMITS = 40  # in an interval
# Devices, and the intervals measured: whole minutes, so that history is written as often as live.
SIZES = ((1_000, 60), (10_000, 12), (100_000, 6))
MAX_GROWTH = 1.5


class Stopwatch:
    """Adds up the CPU time of the functions that it wraps."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function, timed."""

        def timed(*arguments: Any) -> Any:
            began = time.process_time()
            result = function(*arguments)
            self.seconds += time.process_time() - began
            return result

        return timed


def measure(devices: int, intervals: int, folder: Path) -> tuple[float, float]:
    """Return the CPU microseconds of one message in the rules, and in the whole commit."""
    fleet, clock = build_fleet(devices=devices), Clock(START)
    hosts = devices // 8
    settings = CollectorSettings(state_dir=folder / "state", **write_tables(fleet, folder))
    rules, whole = Stopwatch(), Stopwatch()
    with Pipeline(settings, clock) as pipeline:
        for name in ("observe", "evaluate"):
            setattr(pipeline.alerting, name, rules.around(getattr(pipeline.alerting, name)))
        commit = whole.around(pipeline.commit)
        messages = payloads(fleet, START, START + (intervals + 1) * INTERVAL, INTERVAL)
        for count, message in enumerate(messages, 1):
            pipeline.receive(*message)
            if count * COMMITS // hosts != (count - 1) * COMMITS // hosts:
                clock.now = START + INTERVAL * (1 + count / hosts)
                commit()
            if count == hosts:  # the first interval only introduces the hosts
                gc.freeze()
                rules.seconds = whole.seconds = 0.0
    scale = 1e6 / (count - hosts)
    return rules.seconds * scale, whole.seconds * scale


def main() -> None:
    """Print the figures, and whether the cost of a message grows with the fleet."""
    costs = []
    for devices, intervals in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            rules, whole = measure(devices, intervals, Path(folder))
        costs.append(rules)
        print(
            f"{devices:>7,} devices: rules take {rules:.0f} us of a message, "
            f"{rules / whole:.0%} of its commit"
        )
    growth = costs[-1] / min(costs)
    verdict = "met" if growth <= MAX_GROWTH else "MISSED"
    print(f"Largest fleet over the cheapest size: {growth:.2f} (at most {MAX_GROWTH}): {verdict}")


if __name__ == "__main__":
    main()
