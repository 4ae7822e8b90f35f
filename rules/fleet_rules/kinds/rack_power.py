"""Racks near their power budget, with who draws the most and what would help."""

from collections.abc import Iterable
from typing import ClassVar

from pydantic import Field

from fleet_core import text
from fleet_core.settings import Percentage
from fleet_cost.power_plans import LOWEST_CAP
from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import Rule
from fleet_rules.subjects import Host, Rack

# The part of its budget up to which a rack has room for more.
SAFE_LOAD = 0.8

_NOTICEABLE = 0.05  # the part of device time from which throttling is worth a word
_TOP = 3
_NO_REMEDY = "No power cap or other rack is known to fit; shed load."
_SOURCES = {
    "pdu": "measured at the PDU",
    "bmc": "measured by the hosts' BMCs",
    "modelled": "modelled from devices plus host overhead",
}


def _mean(shares: Iterable[tuple[float | None, int]]) -> float | None:
    known = [(share, count) for share, count in shares if share is not None]
    devices = sum(count for _, count in known)
    return sum(share * count for share, count in known) / devices if devices else None


def throttling(rack: Rack) -> tuple[float | None, float | None]:
    """Return the parts of device time that power and heat hold back, on the hosts that report."""
    hosts = [host for host in rack.hosts if not host.quiet]
    return (
        _mean((host.throttled, host.device_count) for host in hosts),
        _mean((host.thermal, host.device_count) for host in hosts),
    )


class RackPower(Rule[Rack]):
    """Fires for a rack that draws more than a part of its budget in racks.csv."""

    kind = "rack_power"
    scope: ClassVar[str] = "rack"
    dashboard = "fleet-racks"
    selectable = ("site", "rack")

    above: Percentage = Field(0.8, gt=0, description="The part of the budget that is too much.")
    hysteresis: Percentage = Field(0.05, description="It resolves this far under `above`.")
    throttled: Percentage | None = Field(
        None, description="Fire only while power throttling takes this much device time, too."
    )
    group_by: tuple[str, ...] = Field(("site",), description="Labels that make one message.")

    def judge(self, subject: Rack, firing: Alert | None) -> bool | None:
        """A rack with a silent host or PDU can be found too high, but never safe."""
        if subject.budget is None:
            return False
        if subject.watts is None:
            return None
        if subject.watts < subject.budget * (self._release if firing else self.above) - 1e-6:
            return None if subject.blind else False
        if self.throttled is None:
            return True
        throttled = throttling(subject)[0]
        if throttled is not None and throttled >= self.throttled:
            return True
        return None if throttled is None or subject.blind else False

    @property
    def _release(self) -> float:
        return max(self.above - self.hysteresis, self.above / 2)

    def describe(self, subject: Rack, currency: str) -> Finding:
        """Give the draw and its source, the throttling, the top consumers and a remedy."""
        watts, budget = subject.watts or 0.0, subject.budget or 1.0
        throttled, thermal = throttling(subject)
        hosts = sorted(
            (h for h in subject.hosts if h.watts), key=lambda h: (-(h.watts or 0), h.key)
        )
        top = ", ".join(
            f"{h.key} {text.watts(round(h.watts or 0))}{_running(h)}" for h in hosts[:_TOP]
        )
        excess = watts - budget * self._release
        cap, room = _cap(hosts, excess), self._room(subject, hosts, excess)
        remedies = []
        if cap:
            remedies.append(f"cap each device at {text.watts(cap)}")
        if room:
            remedies.append(f"move {room[0].key} to rack {room[1].name}, which has room")
        remedy = f"Remedy: {', or '.join(remedies)}." if remedies else _NO_REMEDY
        state, condition = _state(throttled, thermal, over=watts > budget)
        sentences = [
            f"Rack {subject.name} draws {'' if subject.complete else 'about '}{text.watts(watts)}, "
            f"{text.percent(watts / budget)} of its {text.watts(budget)} budget "
            f"({_SOURCES[subject.source]}), {text.watts(abs(budget - watts))} "
            f"{'over' if watts > budget else 'of headroom'}.",
            condition,
            _gaps(subject),
            f"Top consumers: {top}. {remedy}" if top else "",
        ]
        return Finding(
            subject=subject.name,
            summary=" ".join(filter(None, sentences)),
            watts=watts,
            details={
                "state": state,
                "source": subject.source,
                "budget_watts": budget,
                "headroom_watts": budget - watts,
                "throttled_fraction": throttled,
                "thermal_fraction": thermal,
                "silent_hosts": len(subject.silent),
                "top_consumers": top,
                "power_cap_watts": cap,
                "rack_with_room": room[1].name if room else None,
            },
        )

    def _room(self, rack: Rack, hosts: list[Host], excess: float) -> tuple[Host, Rack] | None:
        """Find the smallest host whose leaving is enough, and a rack that takes it at its peak."""
        host = next((h for h in reversed(hosts) if (h.watts or 0) >= excess), None)
        rooms = [
            (other.budget * min(SAFE_LOAD, self.above) - max(other.peaks), other.name)
            for other in rack.neighbours.values()
            if other is not rack and other.budget and other.watts is not None and other.complete
        ]
        if host and rooms and max(rooms)[0] >= host.peak_watts:
            return host, rack.neighbours[max(rooms)[1]]
        return None


def _running(host: Host) -> str:
    names = sorted({part.identity.workload for part in host.parts.values()} - {""})
    return f" ({', '.join(names[:2])})" if names else ""


def _state(throttled: float | None, thermal: float | None, *, over: bool) -> tuple[str, str]:
    power, heat = (throttled or 0) >= _NOTICEABLE, (thermal or 0) >= _NOTICEABLE
    if power:
        also = f", and on heat for {text.percent(thermal)}" if heat else ""
        share = text.percent(throttled)
        return "throttling", f"It is already throttling on power for {share} of device time{also}."
    if heat:
        share = text.percent(thermal)
        return "thermal", f"Heat, not power, throttles {share} of device time; check the cooling."
    state = "over_budget" if over else "near_budget"
    if throttled is None:
        return state, "Whether it throttles is not known."
    return state, f"It is {state.replace('_', ' ')}, but not throttling."


def _gaps(rack: Rack) -> str:
    if rack.source == "pdu":
        return ""
    notes = ["The PDU has stopped reporting."] if rack.feeds else []
    if assumed := sum((h.watts or 0) - h.device_watts for h in rack.modelled if h.device_watts):
        notes.append(f"Of the draw, {text.watts(round(assumed))} is assumed host overhead.")
    if rack.silent:
        notes.append(f"Counted at their last draw: {text.plural(len(rack.silent), 'silent host')}.")
    if rack.unknown:
        notes.append(f"Not counted: {text.plural(len(rack.unknown), 'host')} with no wattage.")
    return " ".join(notes)


def _cap(hosts: list[Host], excess: float) -> float | None:
    """Return one limit for all devices that have a limit, which would shed `excess` watts."""
    capped = [host for host in hosts if host.limit_watts and host.device_count and not host.quiet]
    if not capped:
        return None
    each = (sum(h.device_watts for h in capped) - excess) / sum(h.device_count for h in capped)
    cap = each // 5 * 5
    limit = max(host.limit_watts or 0 for host in capped)
    return cap if LOWEST_CAP * limit <= cap < limit else None
