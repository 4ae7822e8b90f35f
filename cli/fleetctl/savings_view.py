"""Savings in the terminal."""

from fleet_collector.app.savings import Savings
from fleet_collector.views.savings import day, remark
from fleet_core.text import money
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
    title = "SIMULATED fleet: " * found.simulated + "Savings, a month"
    out.print(table(["id", "state", "subject", "kind", ">predicted", ">measured"], rows, title))
    for each in found.savings:
        if said := remark(each, currency):
            out.print(plain(f"{each.subject}: {said}"))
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
        "dismissed": f" It returns on {day(saving.returns_at)}, and is muted until then.",
        "done": " `fleetctl savings` measures it once a whole day has followed.",
    }.get(saving.state, "")
    console().print(plain(f"Saving {saving.id} ({saving.subject}) is {saving.state}.{then}"))
