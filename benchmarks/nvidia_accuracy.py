"""fleetctl against nvidia-smi on a real GPU, idle and under load. The load needs PyTorch.

Each load runs under `fleetctl up`, with a new ledger, beside nvidia-smi polling ten times a
second. The ledger's report is compared with the means of nvidia-smi's readings of GPU 0.
Reports do not give power-capped time, so that comes from `fleetctl agent sample`.
"""

import importlib.util
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

SECONDS = 40
FLEETCTL = [sys.executable, "-m", "fleetctl"]
QUERY = "utilization.gpu,power.draw.instant,memory.used,memory.total"
QUERY += ",clocks_event_reasons.sw_power_cap"
# What each load repeats, for how many seconds at a time, and how long it then rests.
LOADS = {
    "idle": None,
    "holding memory": ("pass", 0, 1),
    "matrix products": ("a @ a", 1, 0),
    "copies": ("b.copy_(a)", 1, 0),
    "bursts of 50 ms": ("a @ a", 0.05, 0.12),
    "bursts of 3 s": ("a @ a", 3, 3.7),
}
PROGRAM = """
import time, torch
a = torch.randn(16384, 16384, device="cuda", dtype=torch.bfloat16)
b = a @ a
print("ready", flush=True)
while True:
    until = time.monotonic() + {1}
    while time.monotonic() < until:
        {0}
        torch.cuda.synchronize()
    time.sleep({2})
"""


def measure(folder: Path) -> str:
    config = folder / "fleet.toml"
    config.write_text('state_dir = "state"\nlisten = "off"\n')
    up = subprocess.Popen([*FLEETCTL, "up", "-c", config], stderr=subprocess.PIPE, text=True)
    for line in up.stderr:
        if "agent started" in line:
            break
    command = ["nvidia-smi", "-i0", f"--query-gpu={QUERY}", "--format=csv,noheader,nounits"]
    smi = subprocess.Popen([*command, "-lms", "100"], stdout=subprocess.PIPE, text=True)
    watch = [*FLEETCTL, "agent", "sample", f"--interval={SECONDS}s", "--format=json"]
    device = json.loads(subprocess.check_output(watch))["devices"][0]
    for each in (smi, up):
        each.send_signal(signal.SIGINT)
    rows = [line.split(", ") for line in smi.communicate()[0].splitlines()]
    up.communicate()
    report = [*FLEETCTL, "report", "-c", config, "--since", "1d", "--by", "host", "--format=json"]
    (row,) = json.loads(subprocess.check_output(report))["rows"]
    busy, watts = (fmean(float(each[column]) for each in rows) for column in (0, 1))
    memory = max(float(each[2]) / float(each[3]) for each in rows)
    capped = fmean(each[4] == "Active" for each in rows)
    hours = row["device_hours"]
    return (
        f"utilization {row['utilization']:6.1%} / {busy / 100:6.1%}   "
        f"watts {row['energy_kwh'] * 1000 / hours:5.1f} / {watts:5.1f}   "
        f"peak memory {row['peak_memory_fraction']:5.2%} / {memory:5.2%}   "
        f"power-capped {device['power_throttled_seconds'] / SECONDS:4.0%} / {capped:4.0%}   "
        f"{hours * 3600:.1f} s billed"
    )


def main() -> None:
    if not shutil.which("nvidia-smi") or not importlib.util.find_spec("torch"):
        print("Not run: this needs an NVIDIA GPU and PyTorch.")
        return
    print("Each pair is fleetctl / nvidia-smi.")
    for name, load in LOADS.items():
        program = PROGRAM.format(*load) if load else "print('ready')"
        with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as running:
            running.stdout.readline()
            try:
                with tempfile.TemporaryDirectory() as folder:
                    print(f"{name:16}", measure(Path(folder)), flush=True)
            finally:
                running.terminate()


if __name__ == "__main__":
    main()
