"""Telling apart the machines behind one epoch, which only a copied disk or VM can share."""

import re
from collections.abc import Callable

from fleet_collector.ingest.agents.roster import HostState
from fleet_collector.ledger import streams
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
    return sender if rebooted and sample.seq > stream.last_seq else holder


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
