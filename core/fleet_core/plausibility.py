"""Readings that no hardware could give. They become unknown, and the rest of the sample stands."""

from operator import attrgetter

from fleet_core.messages import Sample

MAX_DEVICE_WATTS = 50e3
MAX_METER_WATTS = {"host": 1e6, "rack": 1e7}
MAX_COUNT_PER_SECOND = 1e8  # of one workload's tokens, requests or units
MAX_UPTIME_SECONDS = 50 * 365 * 86400
# Counters are not read at the instant of a sample's end, and some move in steps.
SLACK_SECONDS = 60

_COUNTS = (
    *("input_tokens", "cached_tokens", "output_tokens"),
    *("requests", "failed_requests", "units", "queue_depth"),
)
_counts = attrgetter(*_COUNTS)


def forget_implausible(sample: Sample) -> list[str]:
    """Make each reading that is past its limit unknown. Return them, as 'name value'."""
    found: list[str] = []
    seconds = sample.elapsed + SLACK_SECONDS
    joules, count = MAX_DEVICE_WATTS * seconds, MAX_COUNT_PER_SECOND * seconds
    # The conditions only repeat the checks, to spare a sound sample the calls.
    for device in sample.devices:
        if (device.observed_seconds or 0.0) > seconds:
            found += _forget(device, seconds, "observed_seconds")
            device.utilization = None  # a mean over nobody knows what time
        if (
            (device.energy_joules or 0.0) > joules
            or (device.power_watts or 0.0) > MAX_DEVICE_WATTS
            or (device.power_limit_watts or 0.0) > MAX_DEVICE_WATTS
            or (device.power_throttled_seconds or 0.0) > seconds
            or (device.thermal_throttled_seconds or 0.0) > seconds
        ):
            found += _forget(device, joules, "energy_joules")
            found += _forget(device, MAX_DEVICE_WATTS, "power_watts", "power_limit_watts")
            found += _forget(
                device, seconds, "power_throttled_seconds", "thermal_throttled_seconds"
            )
    for job in sample.workloads:
        if sum(filter(None, _counts(job))) > count:
            found += _forget(job, count, *_COUNTS)
        for histogram in (job.ttft_seconds, job.itl_seconds, job.tpot_seconds):
            if histogram and sum(histogram.counts) > count:
                found.append("ttft_seconds, itl_seconds or tpot_seconds counts")
                job.ttft_seconds = job.itl_seconds = job.tpot_seconds = None
                break
    for meter in sample.meters:
        if (meter.watts or 0.0) > MAX_METER_WATTS[meter.scope]:
            found += _forget(meter, 0, "watts")
    if (sample.uptime_seconds or 0.0) > MAX_UPTIME_SECONDS:
        found += _forget(sample, 0, "uptime_seconds")
    return found


def _forget(record: object, limit: float, *names: str) -> list[str]:
    over = {name: value for name in names if (value := getattr(record, name) or 0) > limit}
    for name in over:
        setattr(record, name, None)
    return [f"{name} {value:.3g}" for name, value in over.items()]
