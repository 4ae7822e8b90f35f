"""How fast `fleetctl import` books simulated telemetry, beside the first release.

python -m benchmarks.import_speed [SCALE [NAME...]]

Each figure is of a whole process: start-up, reading, booking, pricing and the review by the rules.
SCALE multiplies the number of rows, and each NAME picks one of the CASES.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import lru_cache, partial
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmarks.parts.release import first_release

START = 1_740_787_200  # 2025-03-01
HOSTS, DEVICES = 25, 8
MAX_MEMORY_GROWTH = 1.5  # for four times the rows


class Case(NamedTuple):
    """A file to import."""

    lines: Callable[[int], Iterator[str]]
    rows: int
    target: float  # times the first release's rate
    options: tuple[str, ...] = ()


class Result(NamedTuple):
    """One import."""

    cpu_seconds: float
    peak_mib: float
    device_hours: float


@lru_cache(100_000)
def _iso(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def telemetry(
    rows: int, *, interval: int = 60, shuffled: bool = False, idle_nights: bool = False
) -> Iterator[str]:
    """Yield a telemetry CSV with every optional column of the first release."""
    yield (
        "time,host,device,accelerator,utilization_pct,power_watts,memory_used_mib,host_watts,"
        "workload,model,team,input_tokens,output_tokens,requests\n"
    )
    chance = Random(1).random
    for number in range(rows):
        # A prime stride visits every row once, far from the last, without holding a list.
        step, slot = divmod(number * 1_299_709 % rows if shuffled else number, HOSTS * DEVICES)
        host, device = divmod(slot, DEVICES)
        load = chance() * (0.05 if idle_nights and step * interval % 86_400 < 6 * 3600 else 1)
        yield (
            f"{_iso(START + step * interval)},gpu-{host:02},{device},H100-SXM,{load * 100:.1f},"
            f"{90 + 600 * load:.2f},{int(chance() * 81_000)},{4000 + step % 3000},"
            f"job-{host % 10},model-{host % 3},team-{host % 4},"
            f"{int(load * 400_000)},{int(load * 90_000)},{int(load * 300)}\n"
        )


def nvidia_log(rows: int) -> Iterator[str]:
    """Yield one host's log, with units and with each GPU read a little later than the last."""
    yield "timestamp, index, name, utilization.gpu [%], power.draw [W], memory.used [MiB]\n"
    chance = Random(1).random
    for number in range(rows):
        step, device = divmod(number, DEVICES)
        seconds, ms = divmod(step * 10_020 + device * 2, 1000)
        time = _iso(START + seconds)[:-1].replace("-", "/").replace("T", " ")
        yield (
            f"{time}.{ms:03}, {device}, NVIDIA H100 80GB HBM3, {int(chance() * 101)} %, "
            f"{70 + 630 * chance():.2f} W, {int(chance() * 81_000)} MiB\n"
        )


CASES = {
    "every minute, short": Case(telemetry, 500_000, 4),
    "every minute": Case(telemetry, 2_000_000, 4),
    "every minute, shuffled": Case(partial(telemetry, shuffled=True), 2_000_000, 4),
    "every 5 minutes": Case(partial(telemetry, interval=300), 1_728_000, 4),
    "every 5 minutes, idle nights": Case(
        partial(telemetry, interval=300, idle_nights=True), 806_400, 4
    ),
    "nvidia-smi log": Case(nvidia_log, 2_000_000, 4, ("--host", "gpu-01", "--tz", "Asia/Tokyo")),
    "hourly": Case(partial(telemetry, interval=3600), 288_000, 5),
}


def import_once(python: Path, folder: Path, options: tuple[str, ...]) -> Result:
    """Import a file into a new ledger, and check that every row was booked."""
    shutil.rmtree(folder / "state", ignore_errors=True)
    (folder / "collector.toml").write_text('state_dir = "state"\n')
    command = [python, "-m", "fleetctl", "import", "rows.csv", "--format", "json"]
    command += ["--config", "collector.toml", *options]
    with (folder / "summary.json").open("w") as output, (folder / "log").open("w") as log:
        child = subprocess.Popen(command, cwd=folder, stdout=output, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit((folder / "log").read_text())
    summary = json.loads((folder / "summary.json").read_text())
    hours = summary["booked_device_hours"]
    if abs(hours / (summary["rows"] * summary["interval_seconds"] / 3600) - 1) > 0.01:
        raise SystemExit(f"not every row was booked: {summary}")
    return Result(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, hours)


def measure(case: Case, rows: int) -> tuple[Result, Result]:
    """Return this tree's import of a file and the first release's, which must book the same."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "rows.csv").open("w") as file:
            file.writelines(case.lines(rows))
        ours, first = (
            import_once(python, folder, case.options)
            for python in (Path(sys.executable), first_release())
        )
    if abs(ours.device_hours / first.device_hours - 1) > 1e-9:
        raise SystemExit(f"the two book different hours: {ours} and {first}")
    return ours, first


def main(scale: str = "1", *names: str) -> None:
    """Print each case, and whether its target is met."""
    print(
        f"{'':37}{'rows':>10} {'rows/CPU-s':>11} {'first':>8} {'ratio':>6} {'target':>6} {'MiB':>5}"
    )
    peaks = {}
    for name, case in CASES.items():
        if names and name not in names:
            continue
        rows = round(case.rows * float(scale) / (HOSTS * DEVICES)) * HOSTS * DEVICES
        ours, first = measure(case, rows)
        ratio, peaks[name] = first.cpu_seconds / ours.cpu_seconds, ours.peak_mib
        print(
            f"{'met' if ratio >= case.target else 'MISSED':7}{name:30}{rows:>10,} "
            f"{rows / ours.cpu_seconds:>11,.0f} {rows / first.cpu_seconds:>8,.0f} "
            f"{ratio:>6.1f} {case.target:>6} {ours.peak_mib:>5.0f}",
            flush=True,
        )
    if {"every minute", "every minute, short"} <= peaks.keys():
        growth = peaks["every minute"] / peaks["every minute, short"]
        verdict = "met" if growth <= MAX_MEMORY_GROWTH else "MISSED"
        print(f"{verdict:7}bounded memory: {growth:.2f} times for 4 times the rows")


if __name__ == "__main__":
    main(*sys.argv[1:])
