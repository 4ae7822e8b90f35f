"""The pods and Slurm jobs of a simulated fleet."""

import zlib

from fleet_core.messages import Holder, Owner, Sample, Workload
from fleet_core.units import HOUR
from fleetctl.simulator.fleet import PlantedCase, SimulatedHost

SHARED = "legacy-ranker"  # the deployment whose host has other pods too
NOTEBOOK = PlantedCase("low_utilization", "notebook", "holds two GPUs, and runs nothing")

_TRAINING_JOB_MS = 12 * HOUR * 1000
_EVALUATION_MS = HOUR * 1000  # half of each such time
_USERS = ("ann", "bo", "chidi")


def add_holders(host: SimulatedHost, sample: Sample, *, shared: bool) -> None:
    """Make training a series of Slurm jobs, and if `shared` divide one host among pods."""
    deployment, (workload,) = host.deployment, sample.workloads
    if deployment.job.training:
        turn = sample.start_ms // _TRAINING_JOB_MS
        number = zlib.crc32(deployment.name.encode()) % 900 * 10_000 + turn % 10_000
        workload.holder = Holder("slurm", str(number), deployment.name)
        workload.labels = {"job": deployment.name, "user": _USERS[turn % len(_USERS)]}
    elif shared and deployment.name == SHARED:
        workload.holder = _pod(f"{SHARED}-6f9c7b5d4-x2k8p", "Deployment")
        workload.labels = {"namespace": deployment.team}
        lab = {"namespace": "lab", "user": "dana"}
        holder = _pod("notebook-0", "StatefulSet")
        sample.workloads += (Workload("notebook", team="research", labels=lab, holder=holder),)
        turn, into = divmod(sample.start_ms, _EVALUATION_MS)
        if runs := into < _EVALUATION_MS / 2:
            holder = _pod(f"evaluate-{turn * 60}-q7m4z", "CronJob", f"evaluate-{turn * 60}")
            sample.workloads += (
                Workload("evaluate", team="search", labels=workload.labels, holder=holder),
            )
        for index in (4, 5):
            _give(host, sample, index, 1, 0.0, 0.2)
        _give(host, sample, 6, 2 if runs else None, 0.3 * runs, 0.15 * runs)
        _give(host, sample, 7, 2 if runs else None, 0.0, 0.0)


def _pod(name: str, kind: str, controller: str = "") -> Holder:
    return Holder(
        "kubernetes", f"{zlib.crc32(name.encode()):08x}", name, kind, controller=controller
    )


def _give(
    host: SimulatedHost, sample: Sample, index: int, owner: int | None, busy: float, memory: float
) -> None:
    device, chip = sample.devices[index], host.deployment.job.chip
    device.owners = () if owner is None else (Owner(owner),)
    device.utilization, device.processes = busy, int(memory > 0)
    device.memory_used_bytes = int(memory * chip.memory_bytes)
    if chip.power:
        device.power_watts = round(chip.power.at(busy), 1)
        device.energy_joules = round(device.power_watts * sample.elapsed, 1)
    if device.sm_activity is not None:
        device.sm_activity = 0.7 * busy
