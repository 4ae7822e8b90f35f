"""Raw samples as points: the `device`, `workload` and `host` measurements."""

import zlib
from collections.abc import Mapping
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import msgspec

from fleet_collector.influx import lines
from fleet_collector.ingest.readings import HostUsage, Reading, wall_watts
from fleet_cost.usage import WORK, Account

DEVICE_FIELDS = (
    "utilization",
    "energy_joules",
    "power_watts",
    "power_limit_watts",
    "power_throttled_seconds",
    "thermal_throttled_seconds",
    "memory_used_bytes",
    "memory_total_bytes",
    "temperature_celsius",
    "sm_activity",
    "tensor_activity",
    "dram_activity",
    "ecc_corrected",
    "ecc_uncorrected",
    "remapped_rows",
)
WORKLOAD_FIELDS = (
    "input_tokens",
    "cached_tokens",
    "output_tokens",
    "requests",
    "units",
    "queue_depth",
    "kv_cache_fraction",
    "failed_requests",
)
HOST_FIELDS = ("watts", "devices", "backlog", "lag_seconds", "dropped", "problems")


def _record(fields: tuple[str, ...]) -> type:
    declared = [(name, float | None, None) for name in ("seconds", *fields)]
    return msgspec.defstruct("Fields", declared, omit_defaults=True, gc=False)


_Device = _record(("ok", *DEVICE_FIELDS))
_Workload = _record(WORKLOAD_FIELDS)
_Host = _record(HOST_FIELDS)
_workload_fields = attrgetter(*WORKLOAD_FIELDS)
_encode_lines = msgspec.json.Encoder().encode_lines
_AT_ONCE = 24  # samples, whose text stays in the processor's cache through its several copies
_COLON_TO_EQUALS = bytes.maketrans(b":", b"=")


class _Heads(NamedTuple):
    """The start of each kind of point, for one account. `device` lacks the device's index."""

    device: bytes
    workload: bytes
    host: bytes


@lru_cache(maxsize=131072)
def _heads(account: Account, role: str = "") -> _Heads:
    def head(measurement: str, *keys: str, **more: str) -> bytes:
        labels = {key: getattr(account, key) for key in keys} | more
        return (measurement + lines.tags(sorted(labels.items()))).encode()

    place = ("site", "rack", "host", "team", "workload")
    return _Heads(
        head("device", *place, "accelerator") + b",device=",
        head("workload", *place, "accelerator", "model", role=role or "whole"),
        head("host", *place),
    )


def is_kept(host: str, start_ms: int, end_ms: int, interval: float) -> bool:
    """Tell whether a sample is the one that stands for its host in this interval."""
    if not (step := int(interval * 1000)):
        return True
    # Hosts take turns, so that InfluxDB sees a level load.
    shift = zlib.crc32(host.encode())
    return (start_ms + shift) // step != (end_ms + shift) // step


def encode(readings: list[Reading], now: float) -> tuple[bytes, int]:
    """Return the points of some samples, and how many there are."""
    starts = range(0, len(readings), _AT_ONCE)
    parts = [_encode(readings[at : at + _AT_ONCE], now) for at in starts]
    return b"".join([body for body, _ in parts]), sum(points for _, points in parts)


def _encode(readings: list[Reading], now: float) -> tuple[bytes, int]:
    heads: list[bytes] = []
    records: list[object] = []
    ends: list[bytes] = []
    for _, place, sample, slices in readings:
        seconds = sample.elapsed
        written: set[int] = set()
        for _, tariff, _, workload, devices, _ in slices:
            head = _heads(tariff.account, workload.role if workload else "")
            if len(slices) > 1:  # what is shared is written once, under its first owner
                devices = [device for device in devices if id(device) not in written]
                workload = None if id(workload) in written else workload
                written.update(map(id, (*devices, workload)))
            for d in devices:
                heads.append(b"%b%d " % (head.device, d.index))
                # In the order of DEVICE_FIELDS. Naming each is twice as fast as an attrgetter.
                record = _Device(
                    seconds, 1 if d.status == "ok" else 0, d.utilization,
                    d.energy_joules, d.power_watts, d.power_limit_watts,
                    d.power_throttled_seconds, d.thermal_throttled_seconds,
                    d.memory_used_bytes, d.memory_total_bytes, d.temperature_celsius,
                    d.sm_activity, d.tensor_activity, d.dram_activity,
                    d.ecc_corrected, d.ecc_uncorrected, d.remapped_rows,
                )  # fmt: skip
                records.append(record)
            if workload:
                heads.append(head.workload + b" ")
                records.append(_Workload(seconds, *_workload_fields(workload)))
        heads.append(_heads(place).host + b" ")
        records.append(
            _Host(
                seconds,
                wall_watts(sample),
                len(sample.devices),
                sample.backlog,
                now - sample.end_ms / 1000,
                sum(sample.dropped.values()),
                len(sample.problems),
            )
        )
        ends += [b" %d000000\n" % sample.end_ms] * (len(heads) - len(ends))
    return _points(heads, records, ends)


def encode_usage(
    usages: list[HostUsage], memory_bytes: Mapping[str, float], interval: float, now: float
) -> tuple[bytes, int]:
    """Like `encode`, for one host that has no samples. `memory_bytes` are its devices' sizes."""
    heads: list[bytes] = []
    records: list[object] = []
    ends: list[bytes] = []
    for start, end, slices in usages:
        place, seconds = slices[0].tariff.account, end - start
        if not is_kept(place.host, round(start * 1000), round(end * 1000), interval):
            continue
        written: set[str] = set()
        for series, tariff, usage, _, _, facts in slices:
            head = _heads(tariff.account, series.role)
            for name in sorted(facts.keys() - written) if series.accelerator else ():
                fact, size = facts[name], memory_bytes.get(name) or None
                written.add(name)
                used = size and fact.memory_fraction and size * fact.memory_fraction
                heads.append(head.device + lines.escaped(name).encode() + b" ")
                records.append(
                    _Device(
                        seconds, 1, fact.utilization, power_watts=fact.power_watts,
                        energy_joules=fact.power_watts and fact.power_watts * seconds,
                        power_throttled_seconds=fact.throttled * seconds or None,
                        memory_used_bytes=used,
                        memory_total_bytes=size,
                    )
                )  # fmt: skip
            counts = [
                count if known else None
                for count, known in zip(usage[WORK][::2], usage[WORK][1::2], strict=True)
            ]
            if series.purpose:
                heads.append(head.workload + b" ")
                records.append(_Workload(seconds, *counts))
        heads.append(_heads(place._replace(workload="")).host + b" ")
        records.append(_Host(seconds, devices=len(written), lag_seconds=now - end))
        ends += [b" %d000000\n" % round(end * 1000)] * (len(heads) - len(ends))
    return _points(heads, records, ends)


def _points(heads: list[bytes], records: list[object], ends: list[bytes]) -> tuple[bytes, int]:
    # A flat JSON object of numbers is a field set but for its punctuation, and msgspec writes
    # numbers far faster than Python does.
    pieces = [b""] * (3 * len(heads))
    pieces[0::3], pieces[2::3] = heads, ends
    pieces[1::3] = _encode_lines(records).translate(_COLON_TO_EQUALS, b'{}"').split(b"\n")[:-1]
    return b"".join(pieces), len(heads)
