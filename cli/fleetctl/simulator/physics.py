"""What one host's devices and engine read under a given load."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist

from fleet_core.messages import Device, Histogram, Owner, Workload
from fleetctl.simulator.fleet import Kind, SimulatedHost

# vLLM's bucket bounds, up to the last one that a simulated request reaches.
_TTFT_BOUNDS = (0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0)
_ITL_BOUNDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_LATENCY_SPREAD = 0.35  # the standard deviation of its logarithm
_CACHED_FRACTION = 0.3
_OWNED = (Owner(0),)


def read_devices(
    host: SimulatedHost, load: float, seconds: float, fault: Kind | None, noise: Sequence[float]
) -> list[Device]:
    """Return a host's devices. `noise` has a standard normal value for each."""
    deployment = host.deployment
    chip, cap = deployment.job.chip, deployment.power_cap_watts
    power = chip.power
    # A device counts as busy while any kernel runs, so utilization is ahead of the load.
    busy = min(1.08 * load, 0.98)
    memory = int(chip.memory_bytes * (0.78 if deployment.job.training else 0.9))
    if fault == "hang":
        load = 0.06
    devices = []
    for index, (device_id, wobble) in enumerate(zip(host.device_ids, noise, strict=False)):
        device = Device(
            device_id,
            index,
            chip.driver_name,
            utilization=1.0 if fault == "hang" else min(int(busy * (1000 + 15 * wobble)) / 1000, 1),
            memory_used_bytes=memory,
            memory_total_bytes=chip.memory_bytes,
            processes=1,
            owners=_OWNED,
        )
        devices.append(device)
        if power is None:
            continue
        limit = cap or power.limit_watts
        wanted = power.at(load) * (1 + 0.01 * wobble)
        watts = int(10 * min(wanted, limit)) / 10
        device.power_watts = watts
        device.energy_joules = int(watts * seconds * 10) / 10
        device.power_limit_watts = limit
        device.power_throttled_seconds = (
            round(seconds * min(5 * (1 - limit / wanted), 1), 2) if wanted > limit else 0.0
        )
        device.thermal_throttled_seconds = 0.0
        device.temperature_celsius = int(30 + 45 * watts / power.limit_watts + wobble)
        device.ecc_uncorrected = 0
        if chip.reports_sm_activity:
            device.sm_activity = int(750 * load) / 1000
    if fault == "lost_gpu":
        last = devices[-1]
        devices[-1] = Device(last.id, last.index, last.name, "lost", owners=_OWNED)
    return devices


def read_workload(
    host: SimulatedHost, load: float, seconds: float, fault: Kind | None, remainder: float
) -> Workload:
    """Return a host's engine. `remainder`, from 0 to 1, rounds small counts without bias."""
    deployment = host.deployment
    job = deployment.job
    if job.training:
        return Workload(deployment.name, purpose="training")
    workload = Workload(deployment.name, job.model, purpose="inference", precision="bf16")
    working = 0 if fault == "hang" else len(host.device_ids) - (fault == "lost_gpu")
    done = job.rate * load * working * seconds
    if not job.output_tokens:
        workload.unit = "images"
        workload.units = workload.requests = int(done + remainder)
        return workload
    workload.engine = "vllm"
    workload.requests = requests = int(done / job.output_tokens + remainder)
    workload.output_tokens = tokens = int(done)
    workload.input_tokens = requests * job.input_tokens
    workload.cached_tokens = int(workload.input_tokens * _CACHED_FRACTION)
    waiting = 1 / (1 - 0.85 * load)
    ttft, itl = job.ttft_seconds * waiting, job.itl_seconds / (1 - 0.6 * load)
    if fault == "latency":
        ttft, itl = 6 + ttft, 0.15 + itl
    workload.ttft_seconds = _histogram(_TTFT_BOUNDS, ttft, requests)
    workload.itl_seconds = _histogram(_ITL_BOUNDS, itl, max(tokens - requests, 0))
    workload.queue_depth = 200 if fault in ("hang", "latency") else int(2 * load * (waiting - 1))
    workload.kv_cache_fraction = int(800 * load) / 1000
    return workload


def _histogram(bounds: tuple[float, ...], median: float, count: int) -> Histogram:
    counts, seen = [], 0
    for fraction in _cumulative(bounds, round(math.log(median) * 50)):
        below = int(fraction * count + 0.5)
        counts.append(below - seen)
        seen = below
    return Histogram(bounds, (*counts, count - seen))


@lru_cache(maxsize=1024)
def _cumulative(bounds: tuple[float, ...], fiftieths: int) -> tuple[float, ...]:
    """Return the part of a log-normal distribution below each bound."""
    curve = NormalDist(fiftieths / 50, _LATENCY_SPREAD)
    return tuple(curve.cdf(math.log(bound)) for bound in bounds)
