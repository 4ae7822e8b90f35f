"""What a caller who is limited to teams sees of hosts, racks and alerts, which teams may share."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from fleet_collector import callers
from fleet_collector.callers import Caller
from fleet_collector.ledger import hosts, labels
from fleet_collector.ledger.hosts import ListedHost
from fleet_collector.ledger.store import Ledger
from fleet_rules.alerts import Alert
from fleet_rules.muting import is_about_hardware

# How a finding of a cheaper chip ends if its evidence is no workload, which may be another team's.
_OUTSIDE_EVIDENCE = ("in your bake-off.", "in published results.")


class Tenancy(NamedTuple):
    """Where the caller's teams have ever had devices, and where other teams have."""

    hosts: set[str]
    others_hosts: set[str]
    own_racks: set[tuple[str, str]]  # that no other team has used, each with its site

    @property
    def own_hosts(self) -> set[str]:
        """Their hosts that no other team has used."""
        return self.hosts - self.others_hosts


def tenancy(ledger: Ledger, caller: Caller) -> Tenancy:
    """Return a caller's hosts and racks."""
    sees, places = caller.sees, labels.tenants(ledger)
    ours, theirs = ([p for p in places if sees(p.team) == mine] for mine in (True, False))
    return Tenancy(
        {place.host for place in ours},
        {place.host for place in theirs},
        {(p.site, p.rack) for p in ours} - {(p.site, p.rack) for p in theirs},
    )


def visible_hosts(ledger: Ledger, listed: list[ListedHost] | None = None) -> list[ListedHost]:
    """Return the hosts that the caller's teams use. A shared one lacks what could name others."""
    listed = hosts.listing(ledger) if listed is None else listed
    if not (caller := callers.current()).limited:
        return listed
    held = tenancy(ledger, caller)
    return [
        host
        if host.host not in held.others_hosts and (not host.team or caller.sees(host.team))
        else replace(
            host,
            team=host.team if caller.sees(host.team) else "",
            **{name: {} for name in ("labels", "problems", "notices", "losses", "dropped")},
            refusal="",
        )
        for host in listed
        if host.host in held.hosts
    ]


def visible_alerts(ledger: Ledger, alerts: Iterable[Alert]) -> Iterator[Alert]:
    """Yield the alerts that go to the caller's teams, less what they say of others."""
    if not (caller := callers.current()).limited:
        yield from alerts
        return
    held = tenancy(ledger, caller)
    for alert in alerts:
        if caller.sees(alert.labels.get("team")):
            known = not alert.muted_by or alert.muted_by.startswith(("silence ", "its "))
            yield replace(_own_part(alert, held), muted_by=alert.muted_by if known else "an alert")


def _own_part(alert: Alert, held: Tenancy) -> Alert:
    if alert.kind == "cheaper_accelerator" and not alert.summary.endswith(_OUTSIDE_EVIDENCE):
        target = alert.details["target"]
        summary = (
            f"{alert.subject} could cost less on {target}. The figures may rest on another team's "
            "workload, so they are not shown to your login."
        )
        return replace(alert, summary=summary, money_per_month=None, details={"target": target})
    site, rack, host = (alert.labels.get(name, "") for name in ("site", "rack", "host"))
    if not is_about_hardware(alert) or (host and host not in held.others_hosts):
        return alert
    if not host and (site, rack) in held.own_racks:  # the remedy may be another team's rack
        details = {name: each for name, each in alert.details.items() if name != "rack_with_room"}
        return replace(alert, summary=alert.summary.partition(" Remedy:")[0], details=details)
    return replace(
        alert,
        summary=f"{alert.rule} fired for {alert.subject}. Other teams use it too, so its figures "
        "are not shown to your login.",
        labels={n: v for n, v in alert.labels.items() if n in ("site", "rack", "host", "team")},
        money_per_month=None,
        watts=None,
        details={},
    )
