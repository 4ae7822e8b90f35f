"""Alerts, silences and racks in a terminal."""

import time
from collections.abc import Iterator, Sequence

from rich.text import Text

from fleet_collector.alerting.racks import RackReport, Racks
from fleet_core.text import UNKNOWN, money, percent, plural, watts
from fleet_core.units import MINUTE, format_duration
from fleet_rules.alerts import Alert
from fleet_rules.muting import Silence
from fleetctl.terminal import console, plain, table

_STYLES = {"critical": "bold red", "warning": "yellow", "info": ""}
_STALE = 20 * MINUTE


def moment(seconds: float) -> str:
    """Return a UTC time, to the minute."""
    return time.strftime("%Y-%m-%d %H:%M", time.gmtime(seconds))


def age_and_stake(alert: Alert, now: float) -> tuple[str, str]:
    """Return how long an alert has fired, and its money, or else its watts."""
    age = format_duration(max(0, now - (alert.fired_at or alert.started_at)))
    if alert.money_per_month:
        return age, f"{money(alert.money_per_month, alert.currency)}/mo"
    return age, watts(alert.watts)


def _story(alert: Alert) -> Text:
    title = plain(f"{alert.rule}: {alert.subject}", "bold")
    notes = [f"team {alert.labels['team']}"] if "team" in alert.labels else []
    notes += ["pending"] if alert.state == "pending" else []
    notes += [f"muted by {alert.muted_by}"] if alert.muted_by else []
    notes += ["found in imported data"] if alert.details.get("reviewed") else []
    title.append(plain(f" ({'; '.join(notes)})" if notes else "", "not bold"))
    return Text("\n").join([title, plain(alert.summary)])


def print_alerts(alerts: Sequence[Alert]) -> None:
    """Print open alerts, with their age."""
    now = time.time()
    rows: Iterator[list[str | Text]] = (
        [plain(alert.severity, _STYLES[alert.severity]), *age_and_stake(alert, now), _story(alert)]
        for alert in alerts
    )
    headers = ["severity", ">for", ">at stake", "alert"]
    console().print(table(headers, rows, "Alerts now") if alerts else "Nothing is firing.")


def print_history(alerts: Sequence[Alert]) -> None:
    """Print alerts with when they fired, and for how long."""
    rows: list[list[str | Text]] = []
    for alert in alerts:
        fired = alert.fired_at or alert.started_at
        lasted = "open" if alert.resolved_at is None else format_duration(alert.resolved_at - fired)
        severity = plain(alert.severity, _STYLES[alert.severity])
        rows.append([moment(fired), lasted, severity, _story(alert)])
    headers = [">fired (UTC)", ">lasted", "severity", "alert"]
    console().print(
        table(headers, rows, "Past alerts") if alerts else "Nothing fired in this range."
    )


def matchers(silence: Silence) -> str:
    """Return what a silence selects, as it is typed."""
    return " ".join(f"{name}={each}" for name, values in silence.match.items() for each in values)


def print_silences(silences: Sequence[Silence]) -> None:
    """Print silences as a table."""
    rows = (
        [s.id, matchers(s), moment(s.starts_at), moment(s.ends_at), s.author, s.comment]
        for s in silences
    )
    headers = [">id", "matches", ">from (UTC)?", ">until", "by", "comment"]
    console().print(table(headers, rows, "Silences") if silences else "There are no silences.")


def _rack_row(rack: RackReport, until: float) -> list[str | Text]:
    fraction = rack.peak_fraction or 0
    style = _STYLES["critical" if fraction >= 0.89 else "warning" if fraction >= 0.8 else "info"]
    fresh = rack.measured_at is not None and until - rack.measured_at < _STALE
    fits = {None: UNKNOWN, False: "no", True: f"yes, {rack.hosts_that_fit}"}[rack.fits_another_host]
    return [
        rack.site or UNKNOWN,
        rack.rack,
        watts(rack.budget_watts),
        watts(rack.watts if fresh else None),
        watts(rack.peak_watts),
        plain(percent(rack.peak_fraction), style),
        percent(rack.throttled_fraction),
        percent(rack.thermal_fraction),
        (rack.source or "no data") + ("*" if rack.source and not rack.complete else ""),
        fits,
    ]


def print_racks(found: Racks) -> None:
    """Print racks as a table, and what its columns mean."""
    out = console()
    if not found.racks:
        out.print("No rack has reported. Give hosts a `rack` label, and racks a row in racks.csv.")
        out.print("If your token is limited to teams, it shows no rack that another team uses.")
        return
    headers = ["site", "rack", ">budget", ">latest?", ">peak", ">of budget", ">throttled", ">hot?"]
    title = f"Racks from {moment(found.since)} to {moment(found.until)} UTC"
    out.print(plain("SIMULATED fleet: " * found.simulated + title, "bold"))
    rows = (_rack_row(rack, found.until) for rack in found.racks)
    out.print(table([*headers, "source?", "host fits"], rows))
    out.print(
        "Throttled and hot are the device time held back by power and by heat. "
        "A host fits if the peak would stay under 80% of the budget."
    )
    if any(rack.source and not rack.complete for rack in found.racks):
        out.print("* Some hosts are silent or give no wattage, so the draw may be higher.")
    if unbudgeted := sum(rack.budget_watts is None for rack in found.racks):
        out.print(f"No budget in racks.csv, and so no alert, for {plural(unbudgeted, 'rack')}.")
