"""Savings in the terminal."""

from fleet_collector.app.savings import Savings
from fleet_core.text import money, percent, plural
from fleet_core.units import format_time
from fleet_cost.savings import Saving
from fleetctl.terminal import console, plain, table


def print_savings(found: Savings) -> None:
    """Print a table, how each measurement came about, and the totals."""
    out, currency = console(), found.currency
    if not found.savings:
        out.print(
            "No finding has money at stake. `fleetctl advise` says what is too early to tell."
        )
        return
    rows = [
        (
            *(each.id, each.state, each.subject, each.kind.replace("_", " ")),
            money(each.predicted_monthly_saving, currency),
            money(each.measured.monthly_saving if each.measured else None, currency),
        )
        for each in found.savings
    ]
    out.print(
        table(
            ["id", "state", "subject", "kind", ">predicted", ">measured"], rows, "Savings, a month"
        )
    )
    for each in found.savings:
        if remark := _remark(each, currency):
            out.print(plain(f"{each.subject}: {remark}"))
    totals = [f"{money(sum_, currency)} {state}" for state, sum_ in found.predicted.items() if sum_]
    out.print(f"Predicted, a month: {', '.join(totals)}.")
    if found.measured_monthly_saving is not None:
        out.print(
            f"Measured: {money(found.measured_monthly_saving, currency)} a month, where "
            f"{money(found.predicted_for_measured, currency)} was predicted."
        )


def print_change(saving: Saving) -> None:
    """Print a saving's new state."""
    then = {
        "accepted": f" When the change is made, run: fleetctl savings done {saving.id}",
        "dismissed": f" It returns on {_day(saving.returns_at)}, and is muted until then.",
        "done": " `fleetctl savings` measures it once a whole day has followed.",
    }.get(saving.state, "")
    console().print(plain(f"Saving {saving.id} ({saving.subject}) is {saving.state}.{then}"))


def _day(time: float | None) -> str:
    return format_time(time or 0)[:10]


def _remark(saving: Saving, currency: str) -> str:
    if saving.returns_at:
        last = saving.history[-1]
        by = f" by {last.author}" if last.author else ""
        return f"dismissed{by} until {_day(saving.returns_at)}: {last.reason}"
    if saving.unmeasured:
        return f"done on {_day(saving.done_at)}, but {saving.unmeasured}."
    if not (result := saving.measured):
        return ""
    before, after, kept, low, high = (
        money(amount, currency)
        for amount in (
            *(result.monthly_cost_before, result.monthly_cost_after, result.still_paid_for),
            *(result.monthly_saving_low, result.monthly_saving_high),
        )
    )
    said = (
        f"done on {_day(saving.done_at)}. Over {plural(result.hours_after / 24, 'day')} since, it "
        f"cost {after} a month against {before} before"
    )
    if result.traffic_ratio is None:
        said += "; its traffic is not known, so that is not adjusted."
    else:
        said += f", with {percent(result.traffic_ratio)} of the traffic."
        said += f" The saving is between {low} and {high}." if low != high else ""
    if result.still_paid_for >= 0.005:
        said += f" Devices that it freed still cost {kept} a month, which is not saved yet."
    return said
