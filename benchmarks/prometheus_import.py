"""A week of 1,000 simulated GPUs at 30 s, imported from a real Prometheus.

python -m benchmarks.prometheus_import [HOSTS [DAYS]]

The server's data is built once, and kept under ~/.cache/fleetctl-bench.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fleet_core.units import DAY, HOUR, format_time
from tests.support.remote_write import write
from tests.support.servers import Prometheus

START = 1_772_323_200
INTERVAL = 30
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fleetctl-bench"
TARGET_SECONDS, TARGET_MIB = 60, 500
ENGINES = {"chat": range(4), "embed": range(4, 6)}  # each host's other two GPUs train, or are free
TOKENS_A_SCRAPE = 9_000


def hour_of(host: int, hour: int, chance: np.random.Generator) -> Iterator[tuple]:
    """Yield a host's series for an hour, labelled as the GPU operator's ServiceMonitor does."""
    scrapes = np.arange(hour * HOUR // INTERVAL, (hour + 1) * HOUR // INTERVAL)
    times = START + scrapes * INTERVAL + host * 0.173 % INTERVAL
    pods = {gpu: f"{name}-{host % 20}x-{host}" for name, gpus in ENGINES.items() for gpu in gpus}
    if (run := (hour + host) // 6) % 3:
        pods |= dict.fromkeys((6, 7), f"train-{host % 10}x-{host}-{run}")
    namespace = f"team-{host % 5}"
    for gpu in range(8):
        labels = {
            "job": "dcgm-exporter",
            "instance": f"10.0.{host}.2:9400",
            "namespace": "gpu-operator",
            "pod": f"nvidia-dcgm-exporter-{host}",
            "Hostname": f"gpu-{host:03}",
            "gpu": gpu,
            "UUID": f"GPU-{host:08x}-0000-4000-8000-{gpu:012x}",
            "modelName": "NVIDIA H100 80GB HBM3",
            "exported_namespace": namespace * (gpu in pods),
            "exported_pod": pods.get(gpu, ""),
        }
        load = chance.integers(0, 30 if gpu > 3 else 101, len(times)) * (gpu in pods)
        used = (60_000 + chance.integers(0, 4, len(times)) * 512) * (gpu in pods)
        watts = (70 + 6 * load + chance.random(len(times))).round(3)
        values = {"GPU_UTIL": load, "POWER_USAGE": watts, "FB_USED": used}
        for name, each in (values | {"FB_FREE": 81_080 - used, "FB_RESERVED": 479}).items():
            yield f"DCGM_FI_DEV_{name}", labels, times, each
    for number, (name, gpus) in enumerate(ENGINES.items()):
        labels = {"job": "vllm", "instance": f"10.0.{host}.{3 + number}:8000", "engine": 0}
        labels |= {"namespace": namespace, "pod": pods[gpus[0]], "model_name": f"{name}-model"}
        for metric, more, step in (
            ("generation_tokens_total", {}, TOKENS_A_SCRAPE),
            ("prompt_tokens_total", {}, 31_000),
            ("prefix_cache_hits_total", {}, 12_000),
            ("request_success_total", {"finished_reason": "stop"}, 28),
            ("request_success_total", {"finished_reason": "length"}, 2),
        ):
            yield f"vllm:{metric}", labels | more, times + 7, scrapes * step


def cpu_seconds(server: Prometheus) -> float:
    """Return the CPU time that a server has used."""
    fields = Path(f"/proc/{server.child.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def wait_until_idle(server: Prometheus, seconds: float) -> None:
    """Wait until a server has done no compaction for some time."""
    before = -1.0
    while (used := cpu_seconds(server)) - before > 0.05 * seconds:
        before = used
        time.sleep(seconds)


def build(folder: Path, hosts: int, days: int) -> None:
    """Write the fleet's history into a server, and let it compact that into blocks."""
    shutil.rmtree(folder, ignore_errors=True)
    chance = np.random.default_rng(1)
    with Prometheus(folder, history=False) as server:
        for hour in range(days * 24):
            write(server.url, (s for host in range(hosts) for s in hour_of(host, hour, chance)))
        wait_until_idle(server, 65)  # it looks for blocks to merge once a minute
    (folder / "built").touch()


def main(hosts: int = 125, days: int = 7) -> None:
    """Import the history into a new ledger, check the totals, and print what it took."""
    folder = CACHE / f"prometheus-{hosts}-{days}"
    if not (folder / "built").exists():
        build(folder, hosts, days)
    with Prometheus(folder, history=False) as server, tempfile.TemporaryDirectory() as state:
        wait_until_idle(server, 2)
        fleetctl = [sys.executable, "-m", "fleetctl"]
        options = ["--since", format_time(START), "--until", format_time(START + days * DAY + HOUR)]
        options += ["--format", "json"]
        env = os.environ | {"FLEET_STATE_DIR": state}
        began, before = time.monotonic(), cpu_seconds(server)
        with tempfile.TemporaryFile() as output:
            command = [*fleetctl, "import", "--prometheus", server.url, *options]
            _, status, usage = os.wait4(subprocess.Popen(command, env=env, stdout=output).pid, 0)
            wall, theirs = time.monotonic() - began, cpu_seconds(server) - before
            if status:
                raise SystemExit("the import failed")
            output.seek(0)
            summary = json.load(output)
        size = sum(path.stat().st_size for path in Path(state).iterdir())
    total, scrapes = summary["report"]["total"], days * DAY // INTERVAL
    tokens = hosts * len(ENGINES) * (scrapes - 1) * TOKENS_A_SCRAPE
    if (round(total["device_hours"]), total["output_tokens"]) != (hosts * 8 * days * 24, tokens):
        raise SystemExit(f"the totals are wrong: {total}")
    ours, mib = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"{hosts * 8:,} GPUs for {days} days: {summary['samples']:,} samples in ", end="")
    print(f"{summary['queries']:,} queries, into a ledger of {size / 2**20:.0f} MiB")
    for met, line in (
        (wall < TARGET_SECONDS, f"{wall:.1f} s; the target is {TARGET_SECONDS}"),
        (mib < TARGET_MIB, f"{mib:.0f} MiB at most; the target is {TARGET_MIB}"),
        (ours < theirs, f"{ours:.1f} s of CPU, against the server's {theirs:.1f} s"),
    ):
        print(f"{'met' if met else 'MISSED':7}{line}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
