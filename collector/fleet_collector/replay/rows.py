"""A telemetry file's rows, as the samples that agents would have sent."""

from collections.abc import Iterator

from fleet_collector.ingest.files.records import Record
from fleet_collector.ingest.files.telemetry import Telemetry
from fleet_core.messages import VERSION, Device, Meter, Owner, Sample, Workload
from fleet_core.topics import Origin

_COUNTS = ("input_tokens", "cached_tokens", "output_tokens", "requests")
_MEMORY = 10**9  # a file gives the fraction in use, so any total will do
# A host's rows belong to one sample if they start within this part of an interval.
_TOGETHER = 0.9


def samples_of(telemetry: Telemetry) -> Iterator[tuple[Origin, Sample]]:
    """Yield one sample for each host and interval, oldest first."""
    reach = _TOGETHER * telemetry.interval_ms
    gathering: dict[str, list[Record]] = {}
    seq = 0
    for host, record in telemetry.rows():
        while gathering:
            oldest = next(iter(gathering))
            if record.start_ms - gathering[oldest][0].start_ms < reach:
                break
            seq += 1
            yield _sample(telemetry, oldest, gathering.pop(oldest), seq)
        gathering.setdefault(host, []).append(record)
    for host, records in gathering.items():
        yield _sample(telemetry, host, records, seq + 1)


def _sample(
    telemetry: Telemetry, host: str, records: list[Record], seq: int
) -> tuple[Origin, Sample]:
    devices: dict[int, Device] = {}
    workloads: dict[int, Workload] = {}
    # As in an import, a team that has all of a host is the host's, which hosts.csv can override.
    teams = {telemetry.labels[record.labels].team for record in records}
    team = teams.pop() if len(teams) == 1 else ""
    for record in records:
        labels = telemetry.labels[record.labels]
        if record.device not in devices:
            devices[record.device] = _device(telemetry, record, labels.accelerator)
        elif record.share == 1:
            continue  # the same device again, in a file whose rows come faster than its interval
        name = labels.workload or labels.model
        if not name:
            continue
        workload = workloads.setdefault(
            record.labels, Workload(name, labels.model, "" if team else labels.team)
        )
        owner = Owner(list(workloads).index(record.labels), record.share)
        devices[record.device].owners += (owner,)
        for field in _COUNTS:
            if (count := getattr(record, field)) is not None:
                setattr(workload, field, (getattr(workload, field) or 0) + round(count))
    first = records[0]
    wall = next((record.host_watts for record in records if record.host_watts), None)
    place = telemetry.labels[first.labels]
    return Origin(place.site, host), Sample(
        v=VERSION,
        epoch="file",
        seq=seq,
        oldest=1,
        boot="",
        start_ms=first.start_ms,
        end_ms=first.end_ms,
        rack=place.rack,
        team=team,
        devices=tuple(devices.values()),
        workloads=tuple(workloads.values()),
        meters=(Meter("host", "file", wall),) if wall else (),
    )


def _device(telemetry: Telemetry, record: Record, accelerator: str) -> Device:
    known, fraction = telemetry.devices[record.device], record.memory_fraction
    return Device(
        str(known),
        known.number or 0,
        accelerator,
        utilization=record.utilization,
        power_watts=record.power_watts,
        memory_used_bytes=None if fraction is None else round(fraction * _MEMORY),
        memory_total_bytes=_MEMORY,
    )
