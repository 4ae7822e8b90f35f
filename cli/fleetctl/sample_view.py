"""Printing one sample of a host."""

from typing import Any

from msgspec import structs

from fleet_core import text
from fleet_core.messages import Device, Sample, Workload
from fleet_core.topics import Origin
from fleetctl.options import Format
from fleetctl.terminal import console, plain, print_json, table


def print_sample(origin: Origin, sample: Sample, output: Format) -> None:
    """Print a sample as tables, or as JSON in which an unknown reading is null."""
    if output is Format.JSON:
        print_json(_document(origin, sample))
        return
    out = console()
    out.print(plain(f"{origin.host}, over {sample.elapsed:.1f}s", "bold"), "")
    if sample.devices:
        headers = (">#", "Device", "Status", ">Busy", ">Power", ">Memory GiB", "Workload")
        out.print(
            table(headers, (_device_row(device, sample) for device in sample.devices), "Devices"),
            "",
        )
    else:
        out.print("No accelerators found.")
    if sample.workloads:
        columns = (
            "Workload",
            "Engine",
            "Owner",
            ">Input",
            ">Cached",
            ">Output",
            ">Requests",
            ">Queue",
        )
        out.print(table(columns, map(_workload_row, sample.workloads), "Workloads"), "")
    else:
        out.print("No serving engines or jobs found.")
    for meter in sample.meters:
        out.print(plain(f"Power of {meter.scope} ({meter.id}): {text.watts(meter.watts)}"))
    for event in sample.events:
        out.print(plain(f"Event on {event.device}: {event.kind} {event.code or ''}"))
    for source, problem in sample.problems.items():
        out.print(plain(f"{source}: {problem}", "yellow"))


def _document(origin: Origin, sample: Sample) -> dict[str, Any]:
    devices = [
        structs.asdict(device)
        | {
            "owners": [
                structs.asdict(owner) | {"workload": sample.workloads[owner.workload].name}
                for owner in device.owners
            ]
        }
        for device in sample.devices
    ]
    return {
        "host": origin.host,
        "site": origin.site,
        **{key: getattr(sample, key) for key in ("rack", "team", "labels", "start_ms", "end_ms")},
        "seconds": sample.elapsed,
        "drained": sample.drained,
        "devices": devices,
        **{
            key: list(map(structs.asdict, getattr(sample, key)))
            for key in ("workloads", "meters", "events")
        },
        "problems": sample.problems,
    }


def _device_row(device: Device, sample: Sample) -> tuple[str, ...]:
    sizes = (device.memory_used_bytes, device.memory_total_bytes)
    owners = (
        sample.workloads[owner.workload].name
        + ("" if owner.share == 1 else f" ({text.percent(owner.share)})")
        for owner in device.owners
    )
    return (
        str(device.index),
        device.name,
        device.status,
        text.percent(device.utilization),
        text.watts(device.power_watts),
        " / ".join(text.UNKNOWN if size is None else f"{size / 2**30:.1f}" for size in sizes),
        ", ".join(owners) or text.UNKNOWN,
    )


def _workload_row(workload: Workload) -> tuple[str, ...]:
    model = f" ({workload.model})" if workload.model not in ("", workload.name) else ""
    made = f"{text.count(workload.units)} {workload.unit}" if workload.unit else None
    return (
        workload.name + model,
        f"{workload.engine} {workload.role}".strip() or text.UNKNOWN,
        workload.owner or text.UNKNOWN,
        text.count(workload.input_tokens),
        text.count(workload.cached_tokens),
        made or text.count(workload.output_tokens),
        text.count(workload.requests),
        text.count(workload.queue_depth),
    )
