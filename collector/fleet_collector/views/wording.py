"""A report's summary in sentences, shared by every format that people read."""

from datetime import datetime
from typing import Any

from fleet_collector.analysis.figures import Figures, ratio
from fleet_collector.analysis.forecast import Forecast, LabelForecast, TeamForecast
from fleet_collector.analysis.report import Report
from fleet_core.labels import COLLECTOR
from fleet_core.text import UNKNOWN, count, money, percent, some, watts

PARTIAL = "PARTIAL"  # begins the note that a total lacks some collector's figures


def title(report: Report) -> str:
    """Return the range and its zone."""
    since, until = (
        f"{datetime.fromisoformat(t):%Y-%m-%d %H:%M}" for t in (report.since, report.until)
    )
    filters = "".join(f", {name} = {' or '.join(kept)}" for name, kept in report.filters.items())
    return f"{since} to {until} ({report.tz}){filters}"


def heading(report: Report) -> str:
    """Return what a report is of, and how much of it is simulated."""
    if not report.simulated:
        return "Fleet cost"
    if (share := report.simulated_fraction) is None or share == 1:
        return "SIMULATED fleet" if share else "Fleet cost, partly or wholly SIMULATED"
    return f"Fleet cost, {percent(min(share, 0.99))} of it SIMULATED"


def change(fraction: float | None) -> str:
    """Return '+12%', or a dash."""
    return UNKNOWN if fraction is None else f"{fraction:+.0%}".replace("-0%", "+0%")


def signed(amount: float | None, currency: str) -> str:
    """Return '+$12.00'."""
    cents = amount and round(amount, 2)
    return "+" * ((cents or 0) > 0) + money(cents, currency)


def summary(report: Report) -> list[tuple[str, str]]:
    """Return labelled lines. What is unknown is left out."""
    total, currency = report.total, report.currency
    spend = _spend(total, currency)
    lines = {
        "Spend": [f"{PARTIAL}, {', '.join(spend)}"] if report.partial else spend,
        "Sites": _collectors(report),
        "Closed": [f"{m.month} ({m.tz}), on {m.closed_at[:10]}" for m in report.closed],
        "Adjusted": _adjusted(report),
        "Idle": _idle(total, currency),
        "Unused": _unused(total, currency),
        "Purpose": _purpose(total, currency),
        "Use": _use(total),
        "Energy": _energy(total),
        "Tokens": _tokens(total, currency),
        "Coverage": [coverage(report)],
    }
    return [(label, "; ".join(parts)) for label, parts in lines.items() if parts]


def collector_notes(report: Report) -> list[str]:
    """Name each collector that a total lacks, with the cause, and then any other doubt."""
    lacking = [each for each in report.collectors if each.lacking]
    others = [each for each in report.collectors if each.cause and not each.lacking]
    notes = [
        f"{PARTIAL}: the total lacks {'part of ' * each.counted}{each.name}: {each.cause}"
        for each in lacking
    ]
    notes += [f"{each.name}: {each.cause}" for each in others]
    return [note.removesuffix(".") + "." for note in notes]


def total_label(report: Report) -> str:
    """Return the name of a table's last row."""
    return "partial total" if report.partial else "total"


def coverage(report: Report) -> str:
    """Return the coverage line."""
    hours, known = report.total["device_hours"], report.coverage
    unobserved, unpriced = known.unobserved_device_hours, known.unpriced_device_hours
    parts = [
        f"{count(unobserved)} device-hours unobserved ({percent(unobserved / hours)})"
        if unobserved
        else "every billed hour observed",
        f"{count(unpriced)} device-hours UNPRICED, and not in the spend "
        f"({', '.join(known.unpriced_accelerators)})"
        if unpriced
        else "no device unpriced",
        f"LIST PRICES for {percent(known.list_priced_device_hours / hours)} of hours "
        f"({', '.join(known.list_priced_accelerators)})"
        if known.list_priced_device_hours
        else "no list prices",
    ]
    return "; ".join(parts)


def unit_cost_key(report: Report) -> str:
    """Return what the unit costs mean."""
    return (
        'Unit costs divide the spend of the devices that served, idle time included; "no idle" '
        f"counts busy time only. Blended counts an input token as {report.input_weight:g} of an "
        "output token."
    )


def forecast_title(forecast: Forecast) -> str:
    """Return what a forecast covers and rests on."""
    partial = "" if forecast.complete else "; the data covers only part of it, so it reads low"
    pace = f"at the pace of the last {forecast.pace_days:.1f} days"
    return f"Forecast for {forecast.month}, {pace}{partial}"


def against_budget(team: TeamForecast | LabelForecast, currency: str) -> str:
    """Return '$1,200 over', '$300 under', or why neither can be said."""
    if team.over_budget is None:
        return "has unpriced hours" if team.unpriced else UNKNOWN
    return f"{money(abs(team.over_budget), currency)} {'over' if team.over_budget > 0 else 'under'}"


def finding_title(finding: dict[str, Any]) -> str:
    """Return a finding's kind and subject, and what tells that from a namesake."""
    return ", ".join((f"{finding['kind']}: {finding['subject']}", *whereabouts(finding)))


def whereabouts(finding: dict[str, Any]) -> list[str]:
    """Return the site, team and namespace that a finding's subject does not name already."""
    labels = finding["labels"]
    # A rack's team is only its main one.
    names = ("site",) if finding["subject"] == labels.get("rack") else ("site", "team", "namespace")
    pairs = [(name, labels.get(name)) for name in names]
    pairs += [(COLLECTOR, finding.get(COLLECTOR))] * (finding.get(COLLECTOR) != labels.get("site"))
    named = finding["subject"].replace("=", " ").split()
    return [f"{name} {value}" for name, value in pairs if value and value not in named]


def stake(finding: dict[str, Any], currency: str) -> str:
    """Return what a finding puts at stake: money, else power, else its severity."""
    if finding["money_per_month"]:
        return f"{money(finding['money_per_month'], currency)}/mo"
    return watts(finding["watts"]) if finding["watts"] else str(finding["severity"])


def _spend(total: Figures, currency: str) -> list[str]:
    if (cost := total["cost"]) is None:
        return ["unknown: no device has a price"]
    split = " + ".join(
        f"{money(total[f'{kind}_cost'], currency)} {kind}"
        for kind in ("busy", "idle", "unobserved")
    )
    parts = [f"{money(cost, currency)} = {split}"]
    if total["cost_change"] is not None:
        parts.append(f"{change(total['cost_change'])} on the previous period")
    return parts


def _collectors(report: Report) -> list[str]:
    whole = [each.name for each in report.collectors if each.state == "ok"]
    lacking = [
        f"{each.name} ({each.state.replace('_', ' ')})"
        for each in report.collectors
        if each.lacking
    ]
    return [some(whole, 10)] * bool(whole) + [f"MISSING {some(lacking, 10)}"] * bool(lacking)


def _adjusted(report: Report) -> list[str]:
    if not report.adjustments:
        return []
    cost, change = report.total["cost"] or 0, report.total["adjustment_cost"]
    charged = money(cost + change, report.currency)
    return [f"{signed(change, report.currency)} for closed months, which makes {charged} to charge"]


def adjustment_rows(report: Report) -> list[list[str]]:
    """Return each adjustment's month, cause and amount."""
    rows = []
    for each in report.adjustments:
        amounts = [row["amount"] for row in each.rows]
        moved = min(sum(x for x in amounts if x > 0), -sum(x for x in amounts if x < 0))
        between = f"; moves {money(moved, report.currency)} between rows" if moved >= 0.005 else ""
        amount = signed(each.amount, report.currency)
        rows.append([each.month or UNKNOWN, each.cause + between, amount])
    return rows


def _idle(total: Figures, currency: str) -> list[str]:
    if not total["idle_cost"]:
        return []
    return [
        f"{percent(ratio(total['idle_cost'], total['cost']))} of spend: "
        f"{money(total['allocated_idle_cost'], currency)} held but idle, "
        f"{money(total['unallocated_cost'], currency)} held by nobody"
    ]


def _unused(total: Figures, currency: str) -> list[str]:
    if not (cost := total["unused_capacity_cost"]):
        return []
    return [
        f"{percent(ratio(cost, total['cost']))} of spend: {money(cost, currency)} of the "
        "unobserved is committed or owned capacity that went unused while devices reported"
    ]


def _purpose(total: Figures, currency: str) -> list[str]:
    if not total["inference_cost"] and not total["training_cost"]:
        return []
    kinds = [kind for kind in ("inference", "training", "other") if total[f"{kind}_cost"]]
    return [", ".join(f"{money(total[f'{kind}_cost'], currency)} {kind}" for kind in kinds)]


def _use(total: Figures) -> list[str]:
    parts = [f"{count(total['device_hours'])} device-hours"]
    if total["utilization"] is not None:
        parts[0] += f" at {percent(total['utilization'])} utilization"
    if total["memory_fraction"] is not None:
        peak = percent(total["peak_memory_fraction"])
        parts.append(f"HBM {percent(total['memory_fraction'])} used, {peak} at peak")
    return parts


def _energy(total: Figures) -> list[str]:
    def partly(key: str) -> str:
        return f" for {percent(total[key])} of hours" if total[key] < 0.995 else ""

    parts = []
    if total["energy_kwh"] is not None:
        modelled = total["modelled_energy_fraction"]
        how = f"{percent(modelled)} modelled" if modelled else "measured"
        parts.append(
            f"{count(total['energy_kwh'])} kWh in accelerators{partly('energy_coverage')}, {how}"
        )
    if total["host_energy_kwh"] is not None:
        parts.append(
            f"{count(total['host_energy_kwh'])} kWh at the wall{partly('host_energy_coverage')}"
        )
    if total["carbon_kg"] is not None:
        parts.append(f"{count(total['carbon_kg'])} kg CO2e{partly('carbon_coverage')}")
    return parts or ["unknown"]


def _tokens(total: Figures, currency: str) -> list[str]:
    if total["output_tokens"] is None:
        return []
    parts = [f"{count(total['output_tokens'])} out"]
    if total["input_tokens"] is not None:
        parts[0] += f", {count(total['input_tokens'])} in"
    if (serving := total["serving_cost_per_million_output_tokens"]) is not None:
        each = money(serving, currency)
        whole = money(total["cost_per_million_output_tokens"], currency)
        parts.append(
            f"{each} per million out" + (f" ({whole} with all spend)" if whole != each else "")
        )
    return parts
