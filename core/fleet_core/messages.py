"""The wire format: samples from agents, acknowledgements from the collector, and presence.

Messages are JSON. Unknown fields are ignored and unknown readings are left out, so adding an
optional field needs no new version. Amounts cover the interval; gauges are read at its end.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from fleet_core.labels import fold_labels

VERSION = 1
_REFUSED = "refused_"

MAX_MESSAGE_BYTES = 256 * 1024
MAX_DEVICES = 128
MAX_WORKLOADS = 128
MAX_EVENTS = 64
MAX_LABEL_LENGTH = 200
MAX_TEXT_LENGTH = 500
MAX_HISTOGRAM_BOUNDS = 64
MAX_INTERVAL_SECONDS = 7 * 86400
LAST_MS = 10**14  # a later time, such as the year 9999 for one without an end, is cut to this

Label = Annotated[str, Meta(max_length=MAX_LABEL_LENGTH)]
Text = Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Count = Annotated[int, Meta(ge=0, le=10**13)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Millis = Annotated[int, Meta(ge=0, le=LAST_MS)]


class Owner(Struct, array_like=True, frozen=True, gc=False):
    """A share of a device, held by `Sample.workloads[workload]`.

    Shares add up to at most one; the rest is unassigned.
    """

    workload: Annotated[int, Meta(ge=0, lt=MAX_WORKLOADS)]
    share: Fraction = 1.0
    # How busy this share was, where that is measured apart from the card (a MIG slice).
    utilization: Fraction | None = None


class Device(Struct, omit_defaults=True, gc=False):
    """One physical accelerator: a card or a chip, never a slice or a core."""

    id: Label
    index: Annotated[int, Meta(ge=0, le=65535)]
    name: Label  # as the driver gives it
    status: Label = "ok"  # ok, lost, stalled, paused, unmeasured or error
    utilization: Fraction | None = None  # mean over the observed part of the interval
    observed_seconds: Amount | None = None  # the part that `utilization` covers, if not all
    energy_joules: Amount | None = None
    energy_method: Label | None = None  # "integrated" from power; absent for a hardware counter
    power_watts: Amount | None = None
    power_limit_watts: Amount | None = None
    power_throttled_seconds: Amount | None = None
    thermal_throttled_seconds: Amount | None = None
    memory_used_bytes: Count | None = None
    memory_total_bytes: Count | None = None
    temperature_celsius: Annotated[float, Meta(ge=-100, le=300)] | None = None
    sm_activity: Fraction | None = None
    tensor_activity: Fraction | None = None
    dram_activity: Fraction | None = None
    ecc_corrected: Count | None = None  # errors in this interval
    ecc_uncorrected: Count | None = None
    remapped_rows: Count | None = None  # over the card's life
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    processes: Count | None = None  # that hold the device
    owners: Annotated[tuple[Owner, ...], Meta(max_length=MAX_WORKLOADS)] = ()


class Histogram(Struct, gc=False):
    """Observations in this interval. `counts` is not cumulative, and ends with the overflow bin."""

    bounds: Annotated[tuple[Amount, ...], Meta(min_length=1, max_length=MAX_HISTOGRAM_BOUNDS)]
    counts: Annotated[tuple[Count, ...], Meta(max_length=MAX_HISTOGRAM_BOUNDS + 1)]


class Holder(Struct, omit_defaults=True, frozen=True, gc=False):
    """The pod or Slurm job to which a scheduler gave devices."""

    scheduler: Label  # kubernetes or slurm
    id: Label  # the pod's UID or the Slurm job id, the same on each host of a job
    name: Label = ""  # the pod's or the job's own
    kind: Label = ""  # of a pod's controller, such as Deployment
    started_ms: Millis | None = None
    slice: Label = ""  # the MIG profile, where it holds one
    exempt_until_ms: Millis | None = None  # from alerts on held and idle devices
    controller: Label = ""  # its name, or for a CronJob that of the pod's Job
    alias: Label = ""  # such as 1200_7, for a task of a Slurm array


class Workload(Struct, omit_defaults=True, gc=False):
    """One model of one deployment on this host, or a job that holds devices.

    Parts of a deployment that spans hosts carry the same `name`.
    """

    name: Label
    model: Label = ""
    team: Label = ""  # the host's team when empty
    purpose: Literal["", "inference", "training"] = ""
    role: Literal["", "prefill", "decode", "frontend"] = ""
    engine: Label = ""
    precision: Label = ""
    owner: Label = ""  # the systemd unit, pod or Slurm job
    input_tokens: Count | None = None  # cached ones included, where the engine reports them
    cached_tokens: Count | None = None
    output_tokens: Count | None = None
    requests: Count | None = None
    failed_requests: Count | None = None  # aborted ones too; neither is among `requests`
    units: Count | None = None  # of a model that makes no tokens
    unit: Label = ""  # what `units` counts, such as "images"
    ttft_seconds: Histogram | None = None
    itl_seconds: Histogram | None = None
    tpot_seconds: Histogram | None = None  # each request's mean time per output token
    queue_depth: Amount | None = None
    kv_cache_fraction: Fraction | None = None
    labels: dict[str, str] = {}  # its own, which beat the host's; bounded as the host's are
    holder: Holder | None = None  # a workload's pods on one host are then listed one by one


class Meter(Struct, omit_defaults=True, gc=False):
    """Wall power. A rack includes its hosts and a host its devices, so scopes are never added.

    Meters of one scope with different ids (the A and B feeds of a rack) do add up.
    """

    scope: Literal["host", "rack"]
    id: Label
    watts: Amount | None = None
    rack: Label = ""  # for a rack meter; the host's own rack when empty


class Event(Struct, omit_defaults=True, gc=False):
    """Something that happened to a device, such as an Xid."""

    time_ms: Millis
    kind: Label
    device: Label = ""
    code: Count | None = None


class Sample(Struct, omit_defaults=True, kw_only=True, gc=False):
    """What one host did in [start_ms, end_ms). Its site and host are in the topic."""

    v: int
    epoch: Annotated[str, Meta(min_length=1, max_length=64)]  # random, new at each agent start
    seq: Count  # from 1 in each epoch
    oldest: Count  # the lowest sequence of this epoch that the agent still holds
    boot: Annotated[str, Meta(max_length=64)]
    start_ms: Millis
    end_ms: Millis
    # Time that really passed, where a clock correction makes it differ from end_ms - start_ms.
    seconds: Annotated[float, Meta(gt=0, le=MAX_INTERVAL_SECONDS)] | None = None
    uptime_seconds: Amount | None = None  # at end_ms; tells a gap from a clock step
    rack: Label = ""
    team: Label = ""
    # The host's, of the user's own. Decoding folds what is past the limits, and refuses nothing.
    labels: dict[str, str] = {}
    resource_id: Label = ""  # the host's on its cloud's bill
    simulated: bool = False
    drained: bool = False  # cordoned in Kubernetes or drained in Slurm, as for maintenance
    devices: Annotated[tuple[Device, ...], Meta(max_length=MAX_DEVICES)] = ()
    workloads: Annotated[tuple[Workload, ...], Meta(max_length=MAX_WORKLOADS)] = ()
    meters: Annotated[tuple[Meter, ...], Meta(max_length=16)] = ()
    events: Annotated[tuple[Event, ...], Meta(max_length=MAX_EVENTS)] = ()
    # What the agent cannot read, by source, with the fix.
    problems: Annotated[dict[Label, Text], Meta(max_length=32)] = {}
    # The agent's lifetime counts of what it dropped, by cause.
    dropped: Annotated[dict[Label, Count], Meta(max_length=32)] = {}
    backlog: Count = 0  # earlier samples that await acknowledgement
    version: Annotated[str, Meta(max_length=64)] = ""  # of fleetctl, on the host
    certificate_ends_ms: Millis | None = None  # the first end among those that it connects with

    @property
    def certificate_ends(self) -> float | None:
        """`certificate_ends_ms` in seconds."""
        return self.certificate_ends_ms and self.certificate_ends_ms / 1000

    @property
    def elapsed(self) -> float:
        """Seconds that the amounts cover."""
        return self.seconds or (self.end_ms - self.start_ms) / 1000


class Refusal(Struct, omit_defaults=True, frozen=True):
    """A sample that was not booked. The agent drops it unless `retry` is set."""

    seq: int
    reason: str
    detail: str = ""
    retry: bool = False


def refusal_counter(reason: str) -> str:
    """Return the name under which agents and collectors count the refusals for a reason."""
    return _REFUSED + reason


def refusals(counters: Mapping[str, float]) -> dict[str, float]:
    """Return the counts of refusals among some counters, by reason."""
    return {k.removeprefix(_REFUSED): n for k, n in counters.items() if k.startswith(_REFUSED)}


class Ack(Struct, omit_defaults=True, kw_only=True):
    """The collector's answer to one epoch of one host, sent only after the commit."""

    v: int
    epoch: str
    # Inclusive ranges of every sequence that is safe to delete, so a lost Ack costs nothing.
    ranges: tuple[tuple[int, int], ...] = ()
    refused: tuple[Refusal, ...] = ()
    window: int  # how many replayed samples the agent may have unanswered
    now_ms: int  # the collector's clock


class Presence(Struct, omit_defaults=True, kw_only=True):
    """An agent connected, stopped, or (as its last will) lost its connection."""

    v: int
    epoch: Label
    state: Literal["online", "stopped", "lost"]


class Probe(Struct, kw_only=True):
    """Sent on the samples topic to test the round trip. It gets an Ack and books nothing."""

    v: int
    epoch: Label
    probe: Literal[True]


class RefusedError(Exception):
    """A payload that cannot be booked. `reason` names its counter."""

    def __init__(self, reason: str, detail: str, *, retry: bool = False) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail[:MAX_TEXT_LENGTH]
        self.retry = retry


class Envelope(Struct):
    """The fields that every version keeps, which are enough to answer a message."""

    v: int = 0
    epoch: Label = ""
    seq: Count = 0
    probe: bool = False


encode = msgspec.json.Encoder().encode
decode_ack = msgspec.json.Decoder(Ack).decode
decode_presence = msgspec.json.Decoder(Presence).decode
_decode_sample = msgspec.json.Decoder(Sample).decode
_decode_envelope = msgspec.json.Decoder(Envelope).decode

# What a decoder raises for bad bytes: a syntax or type error, bad UTF-8, or too deep a nesting.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_envelope(payload: bytes) -> Envelope:
    """Return as much of a payload's identity as can be read."""
    try:
        return _decode_envelope(payload)
    except DECODE_ERRORS:
        return Envelope()


def decode_sample(payload: bytes) -> Sample:
    """Return a valid sample, or raise RefusedError."""
    if len(payload) > MAX_MESSAGE_BYTES:
        raise RefusedError("oversized", f"{len(payload)} bytes; the limit is {MAX_MESSAGE_BYTES}")
    try:
        sample = _decode_sample(payload)
    except DECODE_ERRORS as error:
        _check_version(read_envelope(payload).v or VERSION)
        raise RefusedError("malformed", str(error)) from None
    _check_version(sample.v)
    if fault := _inconsistency(sample):
        raise RefusedError("malformed", fault)
    labelled: tuple[Sample | Workload, ...] = (sample, *sample.workloads)
    for each in labelled:
        if each.labels:
            each.labels = dict(fold_labels(each.labels))
    return sample


def _check_version(version: int) -> None:
    if version != VERSION:
        detail = f"message version {version}; this collector reads {VERSION}, so upgrade it"
        raise RefusedError("version", detail, retry=True)


def _inconsistency(sample: Sample) -> str | None:
    if not 0 < sample.end_ms - sample.start_ms <= MAX_INTERVAL_SECONDS * 1000:
        return "end_ms must be after start_ms, by at most 7 days"
    if sample.seconds and not 500 <= (sample.end_ms - sample.start_ms) / sample.seconds <= 2000:
        return "seconds must be within a factor of two of the time from start_ms to end_ms"
    if not sample.oldest <= sample.seq > 0:
        return "seq must be at least 1, and not below oldest"
    if len({device.id for device in sample.devices}) != len(sample.devices):
        return "two devices have the same id"
    workloads = len(sample.workloads)
    checked: tuple[Owner, ...] = ()
    for device in sample.devices:
        if device.owners == checked:
            continue
        held, checked = 0.0, device.owners
        for owner in device.owners:
            held += owner.share
            if owner.workload >= workloads:
                return f"device {device.id} names a workload that the sample lacks"
        if held > 1.000001:
            return f"the shares of device {device.id} add up to more than one"
    for workload in sample.workloads:
        for histogram in (workload.ttft_seconds, workload.itl_seconds, workload.tpot_seconds):
            if histogram:
                bounds = _if_rising(histogram.bounds)
                if bounds is None or len(histogram.counts) != len(bounds) + 1:
                    return "a histogram needs rising bounds, and one count more than bounds"
                histogram.bounds = bounds
    return None


@lru_cache(maxsize=256)
def _if_rising(bounds: tuple[float, ...]) -> tuple[float, ...] | None:
    """A fleet has few layouts, so all its samples can share one checked copy of each."""
    return bounds if list(bounds) == sorted(bounds) else None
