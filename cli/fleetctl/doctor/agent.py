"""Checks of an agent's sources, engines and way to the collector."""

import os
from collections import Counter

from fleet_agent.host import sample_once
from fleet_agent.schedulers.settings import KubernetesSettings
from fleet_agent.settings import AgentSettings
from fleet_core.errors import InputError
from fleet_core.messages import Sample
from fleet_core.metrics.devices import PRESETS, Quantity
from fleet_core.problems import LIMITS, NO_MIG_UTILIZATION
from fleet_core.text import watts
from fleet_core.topics import silence_fix
from fleetctl.doctor.broker import check_link
from fleetctl.doctor.checks import (
    READABLE,
    Check,
    check_certificates,
    check_state_dir,
    from_message,
)

_WATCH_SECONDS = 1.0
_NOT_BY_DEFAULT: dict[Quantity, str] = {
    "power_limit_watts": "the power limit",
    "power_throttled_seconds": "power throttling",
    "thermal_throttled_seconds": "thermal throttling",
    "ecc_uncorrected": "uncorrected memory errors",
}
# These leave the totals right, and some of the detail unknown.
_WARNINGS = (LIMITS, "attribution")
_ENGINE_FIX = "start the engine, or correct its url under [[engines]]"


async def check_agent(settings: AgentSettings, timeout: float) -> list[Check]:
    """Watch the host for a moment, then send a probe under its name."""
    try:
        sample = await sample_once(settings, _WATCH_SECONDS)
        host = _judge(sample)
        if any(each.preset == "dcgm-exporter" for each in settings.devices.exporters):
            host += _dcgm_counters(sample)
    except InputError as error:
        host = [from_message("sources", "failed", str(error), READABLE)]
    host += _unasked_kubelet(settings.kubernetes)
    silence = Check(
        "round trip",
        "failed",
        f"no acknowledgement in {timeout:g}s",
        silence_fix(settings.origin),
    )
    link = await check_link(settings.mqtt, settings.origin, timeout, silence)
    certificates = check_certificates(settings.mqtt.certificates())
    return [check_state_dir(settings.state_dir), *host, *certificates, *link]


def _judge(sample: Sample) -> list[Check]:
    checks = [*_devices(sample), *_engines(sample)]
    checks += [
        Check(f"{meter.scope} power", "ok", f"{watts(meter.watts)} from {meter.id}")
        for meter in sample.meters
        if meter.watts is not None
    ]
    holders = Counter(each.scheduler for each in {w.holder for w in sample.workloads} if each)
    checks += [Check(name, "ok", f"holders of devices: {n}") for name, n in holders.items()]
    for source, text in sample.problems.items():
        if source.startswith("engine "):
            cause, _, advice = text.partition("; ")
            # What the daemon says of an engine that is down is a promise, not a fix.
            fix = _ENGINE_FIX if advice.startswith("counts resume") else advice or _ENGINE_FIX
            checks.append(Check(source, "failed", cause, fix))
        elif source.startswith(_WARNINGS) or text == NO_MIG_UTILIZATION:
            checks.append(from_message(source, "warning", text, "none; the rest is still counted"))
        else:
            checks.append(from_message(source, "failed", text, "see docs/devices.md"))
    return checks


def _unasked_kubelet(settings: KubernetesSettings) -> list[Check]:
    socket = settings.pod_resources_socket
    # Only root can look inside the kubelet's own folder.
    if (
        settings.enabled is False
        or settings.has_kubelet
        or not os.access(socket.parents[1], os.F_OK)
    ):
        return []
    detail = f"{socket} cannot be opened, so a pod pays only for devices on which it has a process"
    fix = "run the agent as root, as docs/schedulers.md shows, or set kubernetes.enabled = false"
    return [Check("kubelet", "warning", detail, fix)]


def _devices(sample: Sample) -> list[Check]:
    if not sample.devices:
        fix = "if this host has one, load its driver or add [[devices.exporters]]"
        return [Check("devices", "warning", "no accelerator found", fix)]
    names = Counter(device.name for device in sample.devices if device.status == "ok")
    return [Check("devices", "ok", f"{count} x {name}") for name, count in names.items()]


def _dcgm_counters(sample: Sample) -> list[Check]:
    read = [device for device in sample.devices if device.status == "ok"]
    missing = [
        f"{meaning} ({PRESETS['dcgm-exporter'].metrics[quantity][0]})"
        for quantity, meaning in _NOT_BY_DEFAULT.items()
        if read and all(getattr(device, quantity) is None for device in read)
    ]
    fix = "start it with `-f dcgm-counters.csv`, a file that `fleetctl init` writes"
    detail = f"it does not give {', '.join(missing)}"
    return [Check("dcgm-exporter", "warning", detail, fix)] if missing else []


def _engines(sample: Sample) -> list[Check]:
    counted = [w for w in sample.workloads if (w.output_tokens, w.requests, w.units) != (None,) * 3]
    if not counted and not any(key.startswith(("engine ", "limits ")) for key in sample.problems):
        detail = "none found, so tokens are not counted; [[engines]] adds one"
        return [Check("engines", "skipped", detail)]
    return [Check("engine", "ok", f"{w.engine} serves {w.model or w.name}") for w in counted]
