"""Bringing the rules' picture of the fleet up to date from samples and other facts."""

import operator
from collections.abc import Sequence

from fleet_collector.ingest.readings import HostUsage, Reading, Slice
from fleet_core.messages import Device, Histogram, Meter, Presence, Sample
from fleet_core.units import HOUR
from fleet_cost.catalogue import Catalogue
from fleet_cost.rates import Rates
from fleet_cost.usage import Account
from fleet_rules.engine import Engine
from fleet_rules.subjects import Feed, Host, Identity, Part, Rack, present
from fleet_rules.windows import Latencies

# A sample that comes later than this, plus its own interval, is about the past.
_LATE = 60.0
# This many late samples in a row, at the pace of their interval, come from a wrong clock.
_STEADY = 3
# A sample that was on its way when its agent left does not mean that the agent is back.
_IN_FLIGHT = 2.0
_MAX_LAYOUTS = 8  # of latency histograms, for one workload
# Counters move too coarsely for a shorter sample's rates to mean anything.
_SHORTEST = 0.2
_CHARGED = operator.attrgetter("tariff", "usage")


class Watch:
    """Feeds an engine. Rules about one sample are run at once, so that no sample is kept."""

    def __init__(self, engine: Engine, catalogue: Catalogue) -> None:
        self._engine = engine
        self._fleet = engine.fleet
        self._rates = Rates()
        self.backlog = 0  # samples that the rules did not see, because they were about the past
        self.use(catalogue)

    def use(self, catalogue: Catalogue) -> None:
        """Take the rated power of devices that report no limit from a catalogue."""
        self._rated = {chip.name: chip.tdp_watts for chip in catalogue}

    def presence(self, name: str, presence: Presence, now: float) -> None:
        """Take word that an agent came or went. The will of an earlier run says nothing."""
        if (host := self._fleet.hosts.get(name)) is None:
            return
        if presence.state == "online":
            if host.departure == "stopped":
                host.heard = now  # its first sample takes an interval, and nothing was wrong
            host.departure = "timeout"
            if not host.quiet:
                host.overdue = now + host.patience
        elif presence.epoch == host.epoch and host.departure == "timeout":
            host.departure, host.departed, host.overdue = presence.state, now, 0.0
        self._fleet.unsaved.add(name)

    def take(self, reading: Reading, now: float) -> None:
        """Take one sample."""
        _, place, sample, slices = reading
        engine = self._engine
        host = self._fleet.hosts.get(place.host) or self._place(place)
        elapsed = sample.elapsed
        end = self._hear(host, sample, elapsed, now)
        if end is None:
            self.backlog += 1
            host.sample = sample
            engine.recall(host, sample.end_ms / 1000)
            host.sample = None
            return
        self._fleet.drain(host, sample.drained)
        if elapsed < _SHORTEST:
            return
        self._place(place)
        if (ends := sample.certificate_ends) != host.certificate_ends:
            host.certificate_ends = ends
            self._fleet.unsaved.add(host.key)
        device_watts = self._use(host, slices, elapsed, end, now, len(sample.devices))
        if rack := self._draw(host, self._wall(host, sample.meters, now), device_watts):
            _note_throttling(host, rack, sample.devices, elapsed)
        host.sample = sample
        engine.judge("host", host, now)
        host.sample = None

    def show(self, usage: HostUsage, now: float) -> None:
        """Take what a host did, from a source that has no samples."""
        start, end, slices = usage
        elapsed, place = end - start, slices[0].tariff.account._replace(labels=())
        if len({piece.tariff.account.team for piece in slices}) > 1:
            place = place._replace(team="")
        host = self._place(place)
        host.interval, host.elapsed = max(elapsed, host.elapsed), elapsed
        host.heard, host.overdue = now, now + host.patience
        if elapsed >= _SHORTEST:
            device_watts = self._use(host, slices, elapsed, end, now)
            wall = None
            if metered_s := sum(piece.usage.host_s for piece in slices):
                devices = sum(piece.usage.billed_s for piece in slices) / elapsed
                wall = sum(piece.usage.host_j for piece in slices) / metered_s * devices
            self._draw(host, wall, device_watts)
            self._engine.judge("host", host, now)

    def _place(self, place: Account) -> Host:
        host = self._fleet.place(place.host, place.site, place.rack, place.team)
        if host.own_labels != place.labels:
            host.own_labels = place.labels
            self._fleet.unsaved.add(host.key)
        return host

    def _use(
        self,
        host: Host,
        slices: list[Slice],
        elapsed: float,
        end: float,
        now: float,
        count: int = 0,
    ) -> float | None:
        """Add a host's slices to their workloads. Return what its devices draw."""
        fleet, engine = self._fleet, self._engine
        if host.quiet:
            host.quiet = False
            fleet.unsaved.add(host.key)

        self._rates.note(host.key, map(_CHARGED, slices), elapsed, end)
        hourly = None
        joules = powered_s = devices = 0.0
        for piece in slices:
            part, size, drawn, drawn_s = self._book(host, piece, elapsed, end)
            joules += drawn
            powered_s += drawn_s
            devices += size
            if part.hourly is not None:
                hourly = (hourly or 0.0) + part.hourly * size
            if engine.rules["part"]:
                part.devices, part.counters, part.elapsed = piece.devices, piece.workload, elapsed
                part.facts = piece.facts
                engine.judge("part", part, now)
                part.devices, part.counters = (), None
        if len(host.parts) > 1 or not slices:  # not a count of slices, as two may be one part
            fleet.drop_absent(host, end)
        host.hourly = hourly
        self._count(host, count or round(devices))
        # A device with no reading is taken to draw what the others do.
        return joules / powered_s * devices if powered_s > 0 else None

    def _hear(self, host: Host, sample: Sample, elapsed: float, now: float) -> float | None:
        """Note a sign of life. Return a live sample's end by our clock, or None for backlog."""
        end = sample.end_ms / 1000
        same_run = sample.epoch == host.epoch
        lag, limit = now - end, _LATE + elapsed
        newest = sample.seq > host.seq if same_run else end > host.end or abs(lag) <= _LATE
        if host.departure != "timeout" and (not same_run or now - host.departed > _IN_FLIGHT):
            host.departure = "timeout"
        if newest:
            paced = abs(lag - host.lag) < elapsed / 2
            host.steady = host.steady + 1 if paced else 0
            # The last sample before a stop is cut short, so one short sample changes nothing.
            host.interval, host.elapsed = max(elapsed, host.elapsed), elapsed
            if not same_run:
                self._fleet.unsaved.add(host.key)
                host.feeds.clear()
            host.epoch, host.seq, host.end, host.lag = sample.epoch, sample.seq, end, lag
        host.heard = now
        host.overdue = now + host.patience if host.departure == "timeout" else 0.0
        if not newest:
            return None
        if -_LATE <= lag <= limit:
            return end
        if abs(lag - host.skew) > limit and (lag < 0 or host.steady >= _STEADY):
            host.skew = lag
        return end + host.skew if abs(lag - host.skew) <= limit and host.skew else None

    def _count(self, host: Host, devices: int) -> None:
        if devices != host.device_count:
            host.device_count, host.most_devices = devices, max(devices, host.most_devices)
            self._fleet.unsaved.add(host.key)

    def _book(
        self, host: Host, piece: Slice, elapsed: float, end: float
    ) -> tuple[Part, float, float, float]:
        """Add a slice to its workload. Return its part, devices, energy and that energy's time."""
        series, tariff, usage, counters, devices, _ = piece
        account = tariff.account
        site, _, _, team, name, model, accelerator = account[:7]
        namespace = account.value("namespace") if account.labels else ""
        identity = (site, team, name, accelerator, model, series.role, namespace)
        part = host.parts.get(identity) or self._fleet.add_part(
            host, Identity(*identity), end - elapsed
        )
        if part.account != account:
            part.account = account
            part.further = present(
                purpose=account.purpose, plan=account.plan, **dict(account.labels)
            )
            self._fleet.unsaved.add(host.key)
        busy, idle, unobserved, joules, powered_s, unmetered_busy, unmetered_idle = usage[:7]
        observed = busy + idle
        device_s = observed + unobserved
        size, load = device_s / elapsed, busy / elapsed
        again = part.seen == end  # two engines of one workload, which differ in some other label
        part.size, part.hourly = size + part.size * again, self._rates.hourly(tariff, usage)
        rate = (part.hourly or 0.0) / HOUR
        limit = (devices and devices[0].power_limit_watts) or self._rated.get(accelerator)
        kv_cache = queue = None
        if counters:
            kv_cache, queue = counters.kv_cache_fraction, counters.queue_depth
            timed, latencies = self._engine.timed, part.workload.latencies
            if "ttft" in timed and counters.ttft_seconds and series.role != "decode":
                _merge(latencies, "ttft", counters.ttft_seconds)
            if "itl" in timed and counters.itl_seconds and series.role != "prefill":
                _merge(latencies, "itl", counters.itl_seconds)
        activity = _sm_activity(devices) if devices and devices[0].sm_activity is not None else None
        totals = (  # as in fleet_rules.windows.Totals, which is too slow to build for each sample
            elapsed,
            device_s,
            busy,
            idle,
            busy * rate,
            idle * rate,
            0.0 if part.hourly is None else observed,
            usage.memory_fraction_s,
            usage.memory_s,
            usage.input_tokens + usage.output_tokens + usage.requests + usage.units,
            usage.output_s or usage.input_s or usage.units_s,
            joules if limit else 0.0,
            limit * powered_s if limit else 0.0,
            0.0 if kv_cache is None else kv_cache * elapsed,
            0.0 if kv_cache is None else elapsed,
            queue * elapsed if queue else 0.0,
            0.0 if activity is None else activity * observed,
            0.0 if activity is None else observed,
        )
        self._fleet.book(part, totals, load + part.load * again, end)
        if (power := tariff.power_model) and (unmetered_busy or unmetered_idle):
            joules += unmetered_busy * power.busy_watts + unmetered_idle * power.idle_watts
            powered_s += unmetered_busy + unmetered_idle
        return part, size, joules, powered_s

    def _wall(self, host: Host, meters: Sequence[Meter], now: float) -> float | None:
        """Pass on a host's PDU readings, and return its own draw if all of its meters gave one."""
        wall, whole = 0.0, True
        for meter in meters:
            if meter.scope == "host":
                wall += meter.watts or 0.0
                whole = whole and bool(meter.watts)
            elif name := meter.rack or host.rack:
                feed = None if meter.watts is None else Feed(meter.watts, now + 2 * host.patience)
                self._fleet.meter(host, name, meter.id, feed, now)
        return wall if whole else None

    def _draw(self, host: Host, wall: float | None, device_watts: float | None) -> Rack | None:
        """Work out a host's draw, and return its rack."""
        fleet = self._fleet
        host.device_watts = device_watts or 0.0
        if wall:
            if device_watts is not None:
                host.overhead_watts = max(0.0, wall - device_watts)
            return fleet.draw(host, wall, metered=True)
        if device_watts is None:
            return fleet.draw(host, None, metered=False)
        # A BMC that has stopped answering leaves a better guess than the general ratio.
        if host.overhead_watts is not None:
            return fleet.draw(host, device_watts + host.overhead_watts, metered=False)
        return fleet.draw(host, device_watts / self._engine.device_share, metered=False)


def _merge(latencies: Latencies, metric: str, histogram: Histogram) -> None:
    key = (metric, histogram.bounds)
    if (before := latencies.get(key)) is not None:
        latencies[key] = tuple(map(operator.add, before, histogram.counts))
    elif len(latencies) < _MAX_LAYOUTS:
        latencies[key] = histogram.counts


def _sm_activity(devices: Sequence[Device]) -> float:
    known = [device.sm_activity for device in devices if device.sm_activity is not None]
    return sum(known) / len(known)


def _note_throttling(host: Host, rack: Rack, devices: tuple[Device, ...], elapsed: float) -> None:
    power = heat = known_s = 0.0
    for device in devices:
        if device.power_throttled_seconds is not None:
            known_s += elapsed
            power += device.power_throttled_seconds
            heat += device.thermal_throttled_seconds or 0.0
    host.limit_watts = devices[0].power_limit_watts if devices else None
    if not known_s:
        host.throttled = host.thermal = None
        return
    host.throttled, host.thermal = power / known_s, heat / known_s
    tally = rack.tally
    tally.device_s += known_s
    tally.throttled_s += power
    tally.thermal_s += heat
