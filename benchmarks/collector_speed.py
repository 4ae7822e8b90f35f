"""The whole collector against an afternoon's baseline, on simulated fleets in real time.

Each host publishes every 10 s through Mosquitto, and both consumers take the same messages at the
same time. CPU is each one's own, over all its threads, after a warm-up in which every host is new.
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

from fleet_collector.ledger import outbox
from fleet_collector.ledger.store import Ledger
from fleet_core import database
from fleetctl.simulator import build_fleet, payloads, write_tables
from tests.support.processes import FLEETCTL, Process, free_port, wait_for
from tests.support.servers import Influx, Mosquitto, open_url

INTERVAL = 10
WARM_UP_ROUNDS = 3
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
    ledger = Ledger(db, time.time)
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


def measure(devices, rounds, *, real_influx=False):
    """Return the collector's Run and, into a sink, the baseline's on the very same messages."""
    fleet = build_fleet(devices=devices, workloads=min(200, devices // 16))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = stack.enter_context(Mosquitto(folder / "broker", BROKER))
        if real_influx:
            url = stack.enter_context(Influx(folder / "influx")).url
            return drive(fleet, broker, [collector(stack, folder, fleet, broker, url)], rounds)
        ours = collector(stack, folder, fleet, broker, start_sink(stack, folder))
        return drive(fleet, broker, [ours, baseline(stack, folder, devices, broker)], rounds)


def against(python, devices, rounds):
    """Compare with the collector that another interpreter has installed, on the same messages."""
    fleet = build_fleet(devices=devices, workloads=min(200, devices // 16))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = stack.enter_context(Mosquitto(folder / "broker", BROKER))
        consumers = [
            collector(stack, folder / name, fleet, broker, start_sink(stack, folder), command)
            for name, command in (("ours", FLEETCTL), ("other", [python, "-P", "-m", "fleetctl"]))
        ]
        ours, other = drive(fleet, broker, consumers, rounds)
    show(f"collector, {devices:,} devices", ours)
    show("  the other", other)
    print(f"  ratio {ours.microseconds / other.microseconds:.2f}")


def show(name, run):
    print(
        f"{name:<38}{run.microseconds:>7.0f} us/message {run.cpu_seconds / run.seconds:>6.1%} of "
        f"a core {run.peak_mib:>5.0f} MiB, done {run.lag_seconds:.1f} s after the last",
        flush=True,
    )
    return run


def verdict(met, target):
    print(f"{'met' if met else 'MISSED':<7}{target}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--against", metavar="PYTHON", help="of another release, to compare with")
    arguments = parser.parse_args()
    rounds = arguments.rounds
    if arguments.against:
        for size in (100_000, 10_000, 1_000):
            against(arguments.against, size, rounds)
        return
    runs, ratios = {}, {}
    for size in (100_000, 10_000, 1_000):
        runs[size], naive = measure(size, rounds)
        show(f"collector, {size:,} devices", runs[size])
        show("  baseline", naive)
        ratios[size] = runs[size].microseconds / naive.microseconds
        print(f"  ratio {ratios[size]:.2f}")
    (real,) = measure(10_000, 2 * rounds, real_influx=True)
    show("collector, 10,000 into InfluxDB 1.6", real)
    print(f"  points in the outbox after each round: {real.waiting}\n")

    large = runs[100_000]
    verdict(ratios[100_000] < 1, "less CPU per message than the baseline, at 100,000 devices")
    verdict(ratios[100_000] <= 0.5, "half the baseline's (the aim)")
    sustained = large.cpu_seconds < large.seconds and large.lag_seconds < INTERVAL
    verdict(sustained and large.peak_mib <= 1024, "100,000 devices on one core in 1 GiB")
    least = min(run.microseconds for run in runs.values())
    verdict(large.microseconds <= 1.1 * least, "cost per message does not rise with size")
    verdict(max(real.waiting[-3:]) < 10_000, "no backlog into real InfluxDB")


if __name__ == "__main__":
    main()
