"""`fleetctl advise` on a week of a simulated fleet, beside the first release.

Each release books the same messages into a ledger of its own, and this one archives the older days
as its collector would. Times are of the whole process.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.parts.release import first_release
from fleet_core.units import DAY, format_time

KEPT_DAYS = 3  # as `ledger.keep_detail` has it; older ones are in the archive
BUILDER = Path(__file__).parent / "parts/week_ledger.py"


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def advise(python, folder, workloads):
    """Return the seconds that one run took, on the clock and of CPU."""
    command = [python, "-P", "-m", "fleetctl", "advise", "-c", folder / "collector.toml"]
    began, cpu = time.perf_counter(), children_cpu()
    printed = subprocess.check_output([*command, "--format", "json"])
    taken = time.perf_counter() - began, children_cpu() - cpu
    advice = json.loads(printed)["workloads"]
    assert [each["hours_observed"] for each in advice] == [168] * workloads
    return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    workloads, until = min(200, arguments.devices // 16), int(time.time() // DAY * DAY)
    pythons = {"this release": sys.executable, "first release": first_release()}
    with tempfile.TemporaryDirectory() as scratch:
        releases = [(python, Path(scratch, name)) for name, python in pythons.items()]
        sizes = [str(each) for each in (arguments.devices, workloads, until)]
        builds = [subprocess.Popen([python, BUILDER, to, *sizes]) for python, to in releases]
        if any([each.wait() for each in builds]):  # noqa: C419
            raise SystemExit("a ledger could not be built")
        python, folder = releases[0]
        archive = [python, "-m", "fleetctl", "archive", "run", "-c", folder / "collector.toml"]
        subprocess.run([*archive, "--before", format_time(until - KEPT_DAYS * DAY)], check=True)
        # They take turns, so that a slow minute of the machine slows both.
        runs = [[advise(*each, workloads) for each in releases] for _ in range(arguments.runs)]
    print(f"advice on {arguments.devices:,} devices in {workloads} workloads, the median run")
    medians = [
        [statistics.median(seconds) for seconds in zip(*own, strict=True)]
        for own in zip(*runs, strict=True)
    ]
    for name, (wall, cpu) in zip(pythons, medians, strict=True):
        print(f"{name:<14}{wall:6.2f} s, {cpu:6.2f} s of CPU")
    wall, cpu = (ours / first for ours, first in zip(*medians, strict=True))
    print(f"{'ratio':<14}{wall:6.2f}    {cpu:6.2f}")


if __name__ == "__main__":
    main()
