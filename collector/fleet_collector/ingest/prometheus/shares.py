"""One device's readings, cut into pieces of time and divided among those who hold it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fleet_collector.ingest.prometheus.client import RawSeries, Times, Values
from fleet_collector.ingest.prometheus.devices import NOBODY, ScrapedDevice
from fleet_collector.ingest.prometheus.pods import Pod
from fleet_collector.ingest.prometheus.scrapes import Pieces, ScrapeTimes, ratio, timeline
from fleet_collector.ingest.prometheus.window import QueryWindow
from fleet_core.labels import Labels
from fleet_core.metrics.labels import MEANINGS

# The part of a device that a holder has at some times, where its exporter names none.
Tenant = Callable[[Times], Values]
_Held = dict[Hashable, dict[str, Values]]
_Payer = tuple[Hashable, Labels]  # a holder, and the labels that the device had meanwhile

_LEAST_SHARE = 1e-9
# Drivers give larger numbers for "unknown". No watts at all is a missing sensor.
_POSSIBLE = {"utilization": (0, 1), "power_watts": (1e-9, 10_000), "memory_used_bytes": (0, 2**42)}


@dataclass
class Holding:
    """What one holder had of one device. Each array has an entry for each piece of time."""

    holder: Hashable
    labels: Labels  # those of the device's series that a fact keeps
    starts: Times
    ends: Times
    share: Values
    # Utilization, watts, memory; the parts observed, metered and throttled; peak memory.
    readings: Values
    gaps: list[tuple[int, int, float]]  # each with the share

    @property
    def pod(self) -> Pod:
        """The holder if that is a pod, or else the pod of its engine."""
        return self.holder if isinstance(self.holder, Pod) else getattr(self.holder, "pod", NOBODY)


def divide(
    window: QueryWindow, device: ScrapedDevice, tenants: Mapping[Hashable, Tenant], grid: Times
) -> Iterator[Holding]:
    """Yield a device's holdings, cut at the grid, at gaps and where it changes hands."""
    scrapes = timeline(device.series, device.interval_ms)
    times, (held, nobody) = scrapes.times, _payers(window, device, scrapes, tenants)
    changes = [times[1:][s[1:] != s[:-1]] for parts in held.values() for s in parts.values()]
    inside = [t for each in changes for t in each.tolist() if grid[0] < t < grid[-1]]
    pieces = scrapes.pieces(np.union1d(grid, inside) if inside else grid)

    reader = _Readings(window, device, scrapes)
    memory = reader.memory()
    (watts, metered), (fraction, _) = pieces.means(reader.power()), pieces.means(memory)
    metered[metered == 0] = 1
    throttled, peak = reader.throttled(pieces), pieces.highest(memory)
    utilizations = {part: pieces.means(values) for part, values in reader.utilizations().items()}
    if len(peak) and not any(covered.any() for _, covered in utilizations.values()):
        window.noticed.note("slices" if any(device.shares) else "utilization", device.label)

    gaps = _gaps(window, device, scrapes, held, nobody)
    for holder in dict.fromkeys((*held, *gaps)):
        share, busy, observed = np.zeros((3, len(peak)))
        for part, shares in held.get(holder, {}).items():
            share += (size := shares[pieces.first])
            if part in utilizations:
                mean, covered = utilizations[part]
                busy += size * covered * np.fmax(mean, 0)
                observed += size * covered
        utilization = np.minimum(ratio(busy, observed), 1)
        seen = np.fmin(ratio(np.where(observed, observed, share), share), 1)
        readings = np.array([utilization, watts, fraction, seen, metered, throttled, peak])
        keep = share > _LEAST_SHARE
        if holder in gaps or keep.any():
            spans = pieces.starts[keep], pieces.ends[keep]
            yield Holding(*holder, *spans, share[keep], readings[:, keep], gaps.get(holder, []))


def _gaps(
    window: QueryWindow,
    device: ScrapedDevice,
    scrapes: ScrapeTimes,
    held: Mapping[_Payer, dict[str, Values]],
    nobody: _Payer,
) -> dict[_Payer, list[tuple[int, int, float]]]:
    """Return the gaps that touch this window. Whoever held the device on both sides pays."""
    found = defaultdict(list)
    for at in scrapes.gaps.tolist():
        start, end = int(scrapes.ends[at]), int(scrapes.times[at + 1])
        if end <= window.start_ms or start >= window.end_ms:
            continue
        if end - start > window.longest_gap_ms:
            window.noticed.note("absent", device.label)
            continue
        # An earlier window may have inferred a shorter interval. What it did observe beats a gap.
        if scrapes.times[at] < window.start_ms:
            start = int(scrapes.times[at])
        shares = {
            holder: float(min(sum(each[side] for each in parts.values()) for side in (at, at + 1)))
            for holder, parts in held.items()
            if holder != nobody
        }
        for holder, share in (shares | {nobody: 1 - sum(shares.values())}).items():
            if share > _LEAST_SHARE:
                found[holder].append((max(start, window.since_ms), min(end, window.end_ms), share))
    return found


def _payers(
    window: QueryWindow,
    device: ScrapedDevice,
    scrapes: ScrapeTimes,
    tenants: Mapping[Hashable, Tenant],
) -> tuple[dict[_Payer, dict[str, Values]], _Payer]:
    """Return holders' shares apart wherever their labels differ, and who has what nobody holds."""
    chosen = window.labels.chosen
    of_work = {"job_user", "hpc_job", "job_id", chosen.get("workload", "")}
    kept = {*MEANINGS["rack"], *MEANINGS["team"], *chosen.values(), *of_work}
    groups: dict[Hashable, dict[Labels, list[RawSeries]]] = defaultdict(lambda: defaultdict(list))
    for (_, pod), some in device.holders.items():
        for each in some:
            labels = tuple((key, each.labels[key]) for key in sorted(kept & each.labels.keys()))
            groups[pod][labels].append(each)
    common = set.intersection(*(set(labels) for own in groups.values() for labels in own))
    lasting = tuple(sorted(pair for pair in common if pair[0] not in of_work))
    found: dict[_Payer, dict[str, Values]] = defaultdict(dict)
    for holder, parts in _holders(device, scrapes, tenants).items():
        own = groups.get(holder) or groups.get(NOBODY) or {lasting: []}
        if len(own) == 1:
            found[holder, next(iter(own))] = parts
            continue
        present = ~np.isnan([scrapes.values(series) for series in own.values()])
        for pattern in np.unique(present, axis=1).T:
            pairs = [pair for labels in compress(own, pattern) for pair in labels]
            shares = found[holder, tuple(sorted(dict([*lasting, *reversed(pairs)]).items()))]
            for part, share in parts.items():
                shares[part] = shares.get(part, 0) + share * (pattern == present.T).all(1)
    return found, (NOBODY, lasting)


def _holders(
    device: ScrapedDevice, scrapes: ScrapeTimes, tenants: Mapping[Hashable, Tenant]
) -> _Held:
    """Return each holder's share of the device at each scrape, by the part that it is in."""
    count = len(scrapes.times)
    (part, pod), *others = device.holders
    if not (others or part or (tenants and pod == NOBODY)):
        return {pod: {"": np.ones(count)}}
    present: dict[str, dict[Hashable, Values]] = defaultdict(dict)
    for (part, pod), series in device.holders.items():
        present[part][pod] = np.where(np.isnan(scrapes.values(series)), 0.0, 1.0)
    whole = present.pop("", {})
    sizes = {
        part: device.shares[part] * np.max(list(some.values()), 0) for part, some in present.items()
    }
    sliced = sum(sizes.values(), np.zeros(count))
    sizes = {part: size / np.maximum(sliced, 1) for part, size in sizes.items()}
    sizes[""], present[""] = np.maximum(1 - sliced, 0), whole
    unnamed = {holder: tenant(scrapes.times) for holder, tenant in tenants.items()}
    held: _Held = defaultdict(dict)
    for part, size in sizes.items():
        named: dict[Hashable, Values] = {
            holder: there for holder, there in present[part].items() if holder != NOBODY
        }
        # Pods that share a device by time each repeat all of its reading.
        for claims in filter(None, (named, unnamed)):
            claimed = sum(claims.values(), np.zeros(count))
            for holder, claim in claims.items():
                share = size * claim / np.maximum(claimed, 1)
                held[holder][part] = held[holder].get(part, 0) + share
            size = size * np.maximum(1 - claimed, 0)
        held[NOBODY][part] = size
    return held


class _Readings:
    """A device's quantities at each of its scrapes. NaN is unknown."""

    def __init__(self, window: QueryWindow, device: ScrapedDevice, scrapes: ScrapeTimes) -> None:
        self._noticed, self._device, self._scrapes = window.noticed, device, scrapes
        self._unknown = np.full(len(scrapes.times), np.nan)

    def utilizations(self) -> dict[str, Values]:
        parts = self._by_part("utilization")
        if slices := [values for part, values in parts.items() if part]:
            # What lies in no slice can do no work.
            parts[""] = np.fmin(parts.get("", np.nan), 0 * np.fmax.reduce(slices))
        return parts

    def power(self) -> Values:
        """Slices repeat their card's watts, or all but one give none."""
        if not (parts := self._by_part("power_watts")):
            self._noticed.note("power", self._device.label)
        return functools.reduce(np.fmax, parts.values() or [self._unknown])

    def memory(self) -> Values:
        sizes, used = self._device.memory_bytes, self._by_part("memory_used_bytes")
        if "" in used:
            return np.minimum(used[""] / (sizes.get("") or np.nan), 1)
        if not (parts := [part for part in used if sizes.get(part)]):
            return self._unknown
        room = sum((sizes[p] * ~np.isnan(used[p]) for p in parts), np.zeros(len(self._unknown)))
        return np.minimum(ratio(np.nansum([used[part] for part in parts], 0), room), 1)

    def throttled(self, pieces: Pieces) -> Values:
        """An exporter refreshes on a clock of its own, so only a piece's mean is a fraction."""
        if not (parts := self._by_part("power_throttled_seconds")):
            return np.zeros(len(pieces.starts))
        seconds = functools.reduce(np.fmax, parts.values())
        rates = np.append(np.fmax(np.diff(seconds), 0) * 1000 / np.diff(self._scrapes.times), 0)
        return np.minimum(pieces.means(rates)[0], 1)

    def _by_part(self, quantity: str) -> dict[str, Values]:
        found: dict[str, Values] = {}
        least, most = _POSSIBLE.get(quantity, (0, 1e9))
        for (named, part, _), copies in self._device.readings.items():
            if named == quantity:
                if quantity == "utilization" and any(each.values.max() > most for each in copies):
                    self._noticed.note("impossible", self._device.label)
                values = self._scrapes.values(copies, least, most)
                if part in found:
                    values = np.where(
                        np.isnan(values), found[part], np.nan_to_num(found[part]) + values
                    )
                found[part] = values
        return found
