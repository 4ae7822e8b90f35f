"""What tens of thousands of short jobs cost, against the same rows under ten names.

Each figure is a whole process's CPU time. The two cases take turns.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from fleet_core.messages import VERSION, Device, Holder, Owner, Sample, Workload, encode
from fleet_core.topics import SAMPLES, Origin, topic

START = 1_772_323_200
ROWS, NAMES, HOSTS, DEVICES = 200_000, 40_000, 25, 8
MOST_TIMES = 2.0
COMMANDS = {
    "import": ("import", "rows.csv"),
    "report": ("report", "--since", "2026-03-01", "--by", "team"),
    "advise": ("advise",),
    "jobs": ("jobs", "--since", "2026-03-01", "--limit", "30"),
}


def telemetry(names: int) -> Iterator[str]:
    """Yield a row a minute for each device. With many names, each job has five of them."""
    yield "time,host,device,accelerator,utilization_pct,power_watts,memory_used_mib,workload,team\n"
    chance, slots = random.Random(1), HOSTS * DEVICES
    for number in range(ROWS):
        step, slot = divmod(number, slots)
        host, device = divmod(slot, DEVICES)
        job = step // (ROWS // NAMES) * slots + slot if names == NAMES else host % names
        load = chance.random()
        yield (
            f"{START + step * 60},gpu-{host:02},{device},H100-SXM,{load * 100:.1f},"
            f"{90 + 600 * load:.2f},{chance.randrange(81_000)},job{job},team-{host % 3}\n"
        )


def run(folder: Path, command: tuple[str, ...]) -> tuple[float, float]:
    """Return a command's CPU seconds and peak MiB. Its output is left in a file of its name."""
    line = [sys.executable, "-m", "fleetctl", *command, "--format", "json", "-c", "collector.toml"]
    with (folder / command[0]).open("w") as output, (folder / "log").open("w") as log:
        _, status, usage = os.wait4(
            subprocess.Popen(line, cwd=folder, stdout=output, stderr=log).pid, 0
        )
    if status:
        raise SystemExit((folder / "log").read_text())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def live(*, holders: bool, hours: int = 4, hosts: int = 100) -> tuple[float, int, int, float]:
    """Return the CPU seconds, jobs, names and MiB of agents' samples, a minute apart.

    Each device has a workload: one of ten, or else a job of half an hour with a name of its own.
    """
    # A child's peak memory is at least its parent's, so these wait until the commands have run.
    from fleet_collector.app.pipeline import Pipeline
    from fleet_collector.ledger import queries
    from fleet_collector.settings import CollectorSettings

    devices = tuple(
        Device(f"gpu{n}", n, "H100-SXM", utilization=0.5, owners=(Owner(n),))
        for n in range(DEVICES)
    )
    now, ids = START, set()
    with tempfile.TemporaryDirectory() as name:
        settings = CollectorSettings.model_construct(state_dir=Path(name))
        with Pipeline(settings, lambda: now) as pipeline:
            pipeline.ledger.skip_syncing()
            spent = 0.0
            for step in range(hours * 60):
                now, inbox = now + 60, []
                for host in range(hosts):
                    first = (step // 30 * hosts + host) * DEVICES
                    ids.update(own := range(first, first + DEVICES))
                    workloads = tuple(
                        Workload(f"job{n}", holder=Holder("slurm", str(n)))
                        if holders
                        else Workload(f"job{(host + n % DEVICES) % 10}")
                        for n in own
                    )
                    sample = Sample(
                        v=VERSION, epoch="e", seq=step + 1, oldest=1, boot="b", devices=devices,
                        start_ms=(now - 60) * 1000, end_ms=now * 1000, workloads=workloads,
                    )  # fmt: skip
                    inbox.append((topic(Origin("ams", f"gpu-{host}"), SAMPLES), encode(sample)))
                began = time.process_time()
                for message in inbox:
                    pipeline.receive(*message)
                pipeline.commit()
                pipeline.settle()
                spent += time.process_time() - began
            names = len(queries.totals(pipeline.ledger, START, now, ["workload"]))
            return spent, len(ids), names, pipeline.ledger.size() / 2**20


def main(rounds: int = 3) -> None:
    """Print each command's cost in both cases, and fail if money is lost."""
    taken: dict[tuple[str, int], list[tuple[float, float]]] = {}
    with tempfile.TemporaryDirectory() as name:
        folders = {names: Path(name, str(names)) for names in (10, NAMES)}
        for names, folder in folders.items():
            folder.mkdir()
            with (folder / "rows.csv").open("w") as file:
                file.writelines(telemetry(names))
        for turn in range(rounds):
            for names, folder in folders.items():
                (folder / "collector.toml").write_text(f'state_dir = "state{turn}"\n')
                for title, command in COMMANDS.items():
                    taken.setdefault((title, names), []).append(run(folder, command))
        few, many = (json.loads((each / "report").read_text()) for each in folders.values())
        jobs = json.loads((folders[NAMES] / "jobs").read_text())
    costs = [each["total"]["cost"] for each in (few, many, jobs)]
    if jobs["count"] != NAMES or max(costs) - min(costs) > 0.005:
        raise SystemExit(f"jobs or money were lost: {jobs['count']} jobs, and {costs}")
    print(f"{ROWS:,} rows under 10 and under {NAMES:,} names; target: {MOST_TIMES:g} times")
    for title in COMMANDS:
        (base, base_mib), (seconds, mib) = (
            map(median, zip(*taken[title, names], strict=True)) for names in folders
        )
        if title == "jobs":  # ten names are no jobs, so there is nothing to compare with
            print(f"{'':7}{title:7} {seconds:.1f} s and {mib:.0f} MiB to list them")
            continue
        verdict = "met" if max(seconds / base, mib / base_mib) <= MOST_TIMES else "MISSED"
        print(
            f"{verdict:7}{title:7} {base:.1f} and {seconds:.1f} s ({seconds / base:.2f} times), "
            f"{base_mib:.0f} and {mib:.0f} MiB ({mib / base_mib:.2f} times)"
        )
    (base, _, _, base_mib), (seconds, count, names, mib) = live(holders=False), live(holders=True)
    print(
        f"{'':7}agents  {base:.1f} and {seconds:.1f} s ({seconds / base:.2f} times) for {count:,} "
        f"jobs, which add {names:,} names; a ledger of {base_mib:.1f} and {mib:.1f} MiB"
    )


if __name__ == "__main__":
    main()
