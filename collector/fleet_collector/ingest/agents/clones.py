"""Telling apart the machines behind one epoch, which only a copied disk or VM can share."""

import math
import re
from collections.abc import Callable

from fleet_collector.ingest.agents.roster import HostState
from fleet_collector.ledger import streams
from fleet_collector.ledger.devices import UUID_LENGTH
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.streams import FORK, Stream
from fleet_core.messages import Sample

# An epoch as agents draw them. Scripts give "e1", or a time, to hosts that share nothing.
_RANDOM_EPOCH = re.compile(r"[0-9a-f-]{16,}")


def is_traceable(sample: Sample) -> bool:
    """Tell whether another host that sends this sample's epoch must have copied it."""
    return not sample.simulated and bool(_RANDOM_EPOCH.fullmatch(sample.epoch))


def first_device(sample: Sample) -> str:
    """Return what stands for the machine that took a sample."""
    return sample.devices[0].id if sample.devices else ""


def owner(
    ledger: Ledger, sender: HostState, sample: Sample, host: Callable[[str], HostState]
) -> HostState:
    """Return the host whose sample this is. A copied spool sends it under another name too."""
    holders = [
        (stream, other)
        for other in map(host, streams.hosts_of(ledger, sample.epoch))
        if (stream := other.streams.get(sample.epoch)) and stream.boot == sample.boot
        if other is sender or stream.device in ("", first_device(sample))
    ]
    if not holders:
        return sender
    holders.sort(key=lambda pair: pair[0].first_ms)
    stream, holder = [holders[0], *(h for h in holders if h[0].first_ms <= sample.start_ms)][-1]
    # The copy may have delivered first. What was sampled after it booted cannot be its own.
    rebooted = any(
        other.boot != sample.boot and other.last_ms and stream.last_ms <= other.last_ms
        for other in holder.streams.values()
        if other.first_ms < sample.start_ms
    )
    original = _boot_began_ms(sender, sample) < _boot_began_ms(holder, sample)
    return sender if (rebooted or original) and sample.seq > stream.last_seq else holder


def _boot_began_ms(host: HostState, sample: Sample) -> float:
    booked = (s for s in host.streams.values() if s.last_ms and s.boot == sample.boot != "")
    return min((each.first_ms for each in booked), default=math.inf)


def elsewhere(
    ledger: Ledger, own: HostState, stream: Stream, sample: Sample, host: Callable[[str], HostState]
) -> list[tuple[HostState, Stream]]:
    """Return the streams of a sample's boot that are booked under other names, and mark them."""
    device = first_device(sample)
    if not (sample.boot and len(device) >= UUID_LENGTH and is_traceable(sample)):
        return []
    found = [
        (other, each)
        for other in map(host, streams.hosts_with(ledger, device))
        for each in other.streams.values()
        if other is not own and each.boot == sample.boot and each.last_uptime is not None
    ]
    stream.shared = bool(found)
    unmarked = [(other.name, each) for other, each in found if not each.shared]
    for _, each in unmarked:
        each.shared = True
    streams.save(ledger, unmarked)
    return found


def has_booked(stream: Stream, sample: Sample) -> bool:
    """Tell whether a stream took a sample. It also holds the sequences that its agent had lost."""
    begun = (stream.first_uptime or 0) < (sample.uptime_seconds or 0)
    return stream.epoch == sample.epoch and begun and stream.holds(sample.seq)


def separate(host: HostState, sample: Sample) -> bool:
    """Give a running VM's clone an epoch and a boot of its own. Return whether this is one.

    Devices may change within an epoch. A clone shows in one sequence number with two sets of them.
    """
    stream, device = host.streams.get(sample.epoch), first_device(sample)
    if not (stream and stream.device and device) or device == stream.device:
        return False
    collides = sample.seq >= stream.device_since and stream.holds(sample.seq)
    if not collides and sample.epoch + FORK + device not in host.streams:
        return False
    sample.epoch += FORK + device
    sample.boot += FORK + device
    return True


def safe_to_delete(host: HostState, stream: Stream, now: float) -> Stream:
    """Return what may be acknowledged. Clones hear each other's answers, so all must hold it."""
    if not host.forked:
        return stream
    epoch, seen = stream.agent_epoch, stream.seen
    clones = [each for each in host.streams.values() if each.agent_epoch == epoch]
    split = min((each.device_since for each in clones if each.epoch != epoch), default=1)
    for clone in clones:
        if clone is not stream and abs(now - clone.heard) < clone.patience:
            seen = seen.minus(seen.clip(split, stream.last_seq + 1).minus(clone.seen))
    return Stream(epoch, "", 0, seen=seen)
