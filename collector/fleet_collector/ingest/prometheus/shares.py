"""One device's readings, cut into pieces of time and divided among those who hold it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fleet_collector.ingest.prometheus.client import Times, Values
from fleet_collector.ingest.prometheus.devices import NOBODY, ScrapedDevice
from fleet_collector.ingest.prometheus.scrapes import ScrapeTimes, timeline
from fleet_collector.ingest.prometheus.window import QueryWindow

# The part of a device that a holder has at some times, where its exporter names none.
Tenant = Callable[[Times], Values]

_LEAST_SHARE = 1e-9
# Drivers give larger numbers for "unknown". No watts at all is a missing sensor.
_POSSIBLE = {"utilization": (0, 1), "power_watts": (1e-9, 10_000), "memory_used_bytes": (0, 2**42)}


@dataclass
class Holding:
    """What one holder had of one device. Each array has an entry for each piece of time."""

    holder: Hashable
    starts: Times
    ends: Times
    share: Values
    # Utilization, watts, memory; the parts observed, metered and throttled; peak memory.
    readings: Values
    gaps: list[tuple[int, int, float]]  # each with the share


def divide(
    window: QueryWindow, device: ScrapedDevice, tenants: Mapping[Hashable, Tenant], grid: Times
) -> Iterator[Holding]:
    """Yield a device's holdings, cut at the grid, at gaps and where it changes hands."""
    scrapes = timeline(device.series, device.interval_ms)
    times, ends = scrapes.times, scrapes.ends
    held = _holders(device, scrapes, tenants)
    shares = {holder: sum(parts.values(), np.zeros(len(times))) for holder, parts in held.items()}
    gaps = np.flatnonzero(ends[:-1] < times[1:])
    cuts = [grid, ends[gaps], times[gaps + 1], times[:1], ends[-1:]]
    cuts += [times[1:][s[1:] != s[:-1]] for parts in held.values() for s in parts.values()]
    edges = np.unique(np.concatenate(cuts))
    edges = edges[(edges >= max(grid[0], times[0])) & (edges <= min(grid[-1], ends[-1]))]
    at = times.searchsorted(edges[:-1], "right") - 1
    seen, length = edges[:-1] < ends[at], np.diff(edges)

    reader = _Readings(window, device, scrapes)
    memory = reader.memory()
    utilizations = reader.utilizations()
    rows = np.array([reader.power(), memory, reader.throttled(), *utilizations.values()])
    known = ~np.isnan(rows)
    sums = scrapes.integrate(np.concatenate((np.where(known, rows, 0), known)), edges) / length
    means, covered = sums[: len(rows)], sums[len(rows) :]
    last = times.searchsorted(edges[1:]) - 1
    peak = np.fmax(np.fmax.reduceat(memory, np.append(at, last[-1:]))[:-1], memory[last])
    watts, fraction = _ratio(means[:2], covered[:2])
    if not known[3:].any():
        window.noticed.note("slices" if any(device.shares) else "utilization", device.label)

    billed = _billed(window, device, scrapes, gaps)
    lasting = {
        holder: [min(s[i], s[i + 1]) for i in billed]
        for holder, s in shares.items()
        if holder != NOBODY
    }
    lasting[NOBODY] = [1 - sum(each[n] for each in lasting.values()) for n in range(len(billed))]
    for holder, parts in held.items():
        busy, observed = np.zeros((2, len(at)))
        for row, part in enumerate(utilizations, 3):
            if part in parts:
                busy += parts[part][at] * means[row]
                observed += parts[part][at] * covered[row]
        share = shares[holder][at]
        keep = seen & (share > _LEAST_SHARE)
        readings = np.array([
            np.clip(_ratio(busy, observed), 0, 1), watts, fraction,
            np.where(observed > 0, np.minimum(_ratio(observed, share), 1), 1),
            np.where(covered[0] > 0, covered[0], 1), np.minimum(means[2], 1), peak,
        ])  # fmt: skip
        missed = [
            (max(int(ends[i]), window.since_ms), min(int(times[i + 1]), window.end_ms), float(part))
            for i, part in zip(billed, lasting[holder], strict=True)
            if part > _LEAST_SHARE
        ]
        if missed or keep.any():
            yield Holding(
                holder, edges[:-1][keep], edges[1:][keep], share[keep], readings[:, keep], missed
            )


def _ratio(amount: Values, of: Values) -> Values:
    return amount / np.where(of > 0, of, np.nan)


def _billed(
    window: QueryWindow, device: ScrapedDevice, scrapes: ScrapeTimes, gaps: Times
) -> list[int]:
    """Return the scrapes that a gap follows which is billed here: in the window where it ends."""
    billed = []
    for at in gaps.tolist():
        start, end = scrapes.ends[at], scrapes.times[at + 1]
        if (
            window.start_ms < end
            and start < window.end_ms
            and (window.last or end <= window.end_ms)
        ):
            if end - start <= window.longest_gap_ms:
                billed.append(at)
            else:
                window.noticed.note("absent", device.label)
    return billed


def _holders(
    device: ScrapedDevice, scrapes: ScrapeTimes, tenants: Mapping[Hashable, Tenant]
) -> dict[Hashable, dict[str, Values]]:
    """Return each holder's share of the device at each scrape, by the part that it is in."""
    count = len(scrapes.times)
    present: dict[str, dict[Hashable, Values]] = defaultdict(dict)
    for (part, pod), series in device.holders.items():
        alone = len(device.holders) == 1
        present[part][pod] = np.ones(count) if alone else 1.0 * ~np.isnan(scrapes.values(series))
    whole = present.pop("", {})
    sizes = {
        part: device.shares[part] * np.max(list(some.values()), 0) for part, some in present.items()
    }
    sliced = sum(sizes.values(), np.zeros(count))
    sizes = {part: size / np.maximum(sliced, 1) for part, size in sizes.items()}
    sizes[""], present[""] = np.maximum(1 - sliced, 0), whole
    held: dict[Hashable, dict[str, Values]] = defaultdict(dict)
    for part, size in sizes.items():
        named: dict[Hashable, Values] = {
            holder: there for holder, there in present[part].items() if holder != NOBODY
        }
        # Pods that share a device by time each repeat all of its reading.
        for claims in (
            named,
            {holder: tenant(scrapes.times) for holder, tenant in tenants.items()},
        ):
            if claims:
                claimed = sum(claims.values(), np.zeros(count))
                for holder, claim in claims.items():
                    held[holder][part] = held[holder].get(part, 0) + size * claim / np.maximum(
                        claimed, 1
                    )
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
        return {part: np.minimum(values, 1) for part, values in parts.items()}

    def power(self) -> Values:
        """Slices repeat their card's watts, or all but one give none."""
        if not (parts := self._by_part("power_watts")):
            self._noticed.note("power", self._device.label)
        return functools.reduce(np.fmax, parts.values(), self._unknown)

    def memory(self) -> Values:
        sizes, used = self._device.memory_bytes, self._by_part("memory_used_bytes")
        if "" in used:
            return np.minimum(used[""] / (sizes.get("") or np.nan), 1)
        if not (parts := [part for part in used if sizes.get(part)]):
            return self._unknown
        room = sum((sizes[p] * ~np.isnan(used[p]) for p in parts), np.zeros(len(self._unknown)))
        return np.minimum(_ratio(np.nansum([used[part] for part in parts], 0), room), 1)

    def throttled(self) -> Values:
        if not (parts := self._by_part("power_throttled_seconds")):
            return self._unknown
        seconds = functools.reduce(np.fmax, parts.values())
        return np.append(np.maximum(np.diff(seconds), 0) * 1000 / np.diff(self._scrapes.times), 0)

    def _by_part(self, quantity: str) -> dict[str, Values]:
        found: dict[str, Values] = {}
        least, most = _POSSIBLE.get(quantity, (0, 1e9))
        for (named, part, _), copies in self._device.readings.items():
            if named == quantity:
                scaled = [series._replace(values=series.values * m.scale) for m, series in copies]
                if quantity == "utilization" and any(each.values.max() > most for each in scaled):
                    self._noticed.note("impossible", self._device.label)
                values = self._scrapes.values(scaled, least, most)
                if part in found:
                    values = np.where(
                        np.isnan(values), found[part], np.nan_to_num(found[part]) + values
                    )
                found[part] = values
        return found
