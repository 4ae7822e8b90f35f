"""The whole collector beside the first release's, on simulated fleets in real time.

Each host publishes every 10 s through Mosquitto, and all consumers take the same messages at the
same time. CPU is each one's own, over all its threads, after a warm-up in which every host is new.
A small fleet leaves room for two more: a naive baseline, and a collector with a real InfluxDB.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import paho.mqtt.client as paho

from benchmarks.parts.release import first_release
from fleet_collector.ledger import outbox
from fleet_collector.ledger.store import Ledger
from fleet_core import database
from fleetctl.simulator import build_fleet, payloads, write_tables
from tests.support.processes import FLEETCTL, Process, free_port, wait_for
from tests.support.servers import Influx, Mosquitto, open_url

INTERVAL = 10
WARM_UP_ROUNDS = 3
SMALL_FLEET = 10_000
# The shipped window, and a queue that never drops, since this publisher sends nothing twice.
BROKER = "allow_anonymous true\nmax_inflight_messages 1000\nmax_queued_messages 0"


@dataclass
class Run:
    messages: int
    seconds: float
    cpu_seconds: float
    peak_mib: float
    waiting: list[int]  # points in the outbox after each round
    lag_seconds: float  # from the last message sent until it was handled

    @property
    def microseconds(self):
        return self.cpu_seconds / self.messages * 1e6


def cpu_seconds(process):
    """Read the scheduler's own count, which is finer than clock ticks."""
    tasks = Path(f"/proc/{process.child.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in tasks) / 1e9


def peak_mib(process):
    status = Path(f"/proc/{process.child.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


@dataclass
class Consumer:
    process: Process
    has_all: Callable[[int], bool]  # given how many rounds were sent
    waiting: Callable[[], int] = lambda: 0


def drive(fleet, broker, consumers, rounds):
    """Publish rounds at an even pace, and return each consumer's Run."""
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.max_inflight_messages_set(0)
    client.connect("127.0.0.1", broker.port)
    client.loop_start()
    start, total, hosts = time.time(), WARM_UP_ROUNDS + rounds, len(fleet.hosts)
    stream = payloads(fleet, start - INTERVAL, None, INTERVAL)
    queues = []
    for number in range(total * hosts):
        if number % hosts == 0:
            queues.append([each.waiting() for each in consumers])
        if number == WARM_UP_ROUNDS * hosts:
            wait_for(lambda: all(c.has_all(WARM_UP_ROUNDS) for c in consumers), "the warm-up", 900)
            start = time.time() - WARM_UP_ROUNDS * INTERVAL
            began, before = time.time(), [cpu_seconds(each.process) for each in consumers]
        message = next(stream)
        if (early := start + number * INTERVAL / hosts - time.time()) > 0:
            time.sleep(early)
        client.publish(*message, qos=1)
    ended, runs = start + total * INTERVAL, []
    for at, each in enumerate(consumers):
        wait_for(lambda each=each: each.has_all(total), "the last message", 900)
        cpu, now = cpu_seconds(each.process) - before[at], time.time()
        waiting = [queue[at] for queue in queues[WARM_UP_ROUNDS:]]
        runs.append(
            Run(
                rounds * hosts,
                now - began,
                cpu,
                peak_mib(each.process),
                waiting,
                max(0, now - ended),
            )
        )
    client.disconnect()
    client.loop_stop()
    return runs


def connected(stack, command, log):
    process = stack.enter_context(Process(command, log))
    wait_for(lambda: "broker connected" in process.output(), "a consumer")
    return process


def start_sink(stack, folder):
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.parts.sink", port]
    stack.enter_context(Process(command, folder / f"sink{port}.log", port=port))
    return f"http://127.0.0.1:{port}"


def collector(stack, folder, fleet, broker, influx_url, command=FLEETCTL):
    folder.mkdir(exist_ok=True)
    tables = "".join(f'{key} = "{path}"\n' for key, path in write_tables(fleet, folder).items())
    config = folder / "collector.toml"
    config.write_text(
        f'state_dir = "state"\nlisten = "127.0.0.1:{free_port()}"\n{tables}'
        f'[mqtt]\nurl = "{broker.url}"\n[influxdb]\nurl = "{influx_url}"\n'
    )
    process = connected(stack, [*command, "collector", "run", "-c", config], folder / "log")
    # Not Ledger.read, which would read a copy of an earlier release's file.
    db = stack.enter_context(closing(database.connect(folder / "state/ledger.db", read_only=True)))
    ledger = Ledger(db, time.time, folder / "state")
    return Consumer(
        process,
        lambda rounds: ledger.counters().get("samples") == rounds * len(fleet.hosts),
        lambda: outbox.depth(ledger).points,
    )


def baseline(stack, folder, devices, broker):
    url = start_sink(stack, folder)
    command = [sys.executable, "-m", "benchmarks.parts.baseline", broker.port, url]

    def has_all(rounds):
        with open_url(url) as reply:
            return int(reply.read()) > rounds * devices - 5000  # less its last, unsent batch

    return Consumer(connected(stack, command, folder / "baseline.log"), has_all)


def measure(devices, rounds, other):
    """Return each consumer's Run by its name. `other` is the Python of another release."""
    fleet = build_fleet(devices=devices, workloads=min(200, devices // 16))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = stack.enter_context(Mosquitto(folder / "broker", BROKER))
        commands = {"this release": FLEETCTL, "the other release": [other, "-P", "-m", "fleetctl"]}
        consumers = {
            name: collector(stack, folder / name, fleet, broker, start_sink(stack, folder), command)
            for name, command in commands.items()
        }
        if devices <= SMALL_FLEET:
            url = stack.enter_context(Influx(folder / "influx")).url
            consumers["naive baseline"] = baseline(stack, folder, devices, broker)
            consumers["this, into InfluxDB"] = collector(stack, folder / "real", fleet, broker, url)
        return dict(zip(consumers, drive(fleet, broker, consumers.values(), rounds), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[100_000, SMALL_FLEET])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--against", metavar="PYTHON", help="default: the first release's")
    arguments = parser.parse_args()
    for devices in arguments.devices:
        runs = measure(devices, arguments.rounds, arguments.against or first_release())
        print(f"{devices:>7,} devices       us/message  of a core    MiB   lag s  outbox   ratio")
        for name, run in runs.items():
            print(
                f"{name:<22}{run.microseconds:10.0f}{run.cpu_seconds / run.seconds:11.1%}"
                f"{run.peak_mib:7.0f}{run.lag_seconds:8.1f}{max(run.waiting):8}"
                f"{runs['this release'].microseconds / run.microseconds:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
