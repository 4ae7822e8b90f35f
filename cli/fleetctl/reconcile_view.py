"""A reconciliation in a terminal, and its rates as a price list."""

import io

from fleet_collector.analysis.reconcile import Reconciliation
from fleet_collector.app.invoices import Applied
from fleet_collector.views.reconciliation import largest_hosts, signed, steps_in_cents
from fleet_collector.views.spreadsheet import Cell, write_rows
from fleet_core.text import exact_money, plural, some
from fleetctl.terminal import console, plain, table


def print_reconciliation(result: Reconciliation, applied: Applied | None) -> None:
    """Print the steps from the ledger's total to the bill's, in cents that add up."""
    out = console()

    def cash(amount: float) -> str:
        return exact_money(amount, result.currency, 2)

    title = f"{'SIMULATED: ' * result.simulated}{result.month} against {result.source}"
    lines = plural(result.accelerator_lines, "accelerator line")
    out.print(plain(f"{title} ({result.format}, {lines})", "bold"), end="\n\n")
    ledger, bill = round(result.ledger_total * 100), round(result.invoice_total * 100)
    rows = [["ledger", cash(ledger / 100), ""]]
    for label, cents, cause in steps_in_cents(result.causes, bill - ledger):
        amount = signed(cents / 100, result.currency)
        rows.append([f"  {label}", amount, largest_hosts(cause, result.currency)])
    steps = table(["", ">amount", "largest"], [*rows, ["bill", cash(bill / 100), ""]])
    steps.rows[0].style = steps.rows[-1].style = "bold"
    out.print(steps)
    notes = list(result.notes)
    if round(result.billed_total - result.invoice_total, 2):
        notes.insert(
            0,
            f"Commitments are spread over their use. As billed this month, the same lines come to "
            f"{cash(result.billed_total)}.",
        )
    if round(result.other_total, 2):
        notes.insert(0, f"The bill's other lines come to {cash(result.other_total)}.")
    out.print(end="\n" * bool(notes))
    for note in notes:
        out.print(plain(note, "yellow"))
    if applied:
        out.print()
        out.print(plain(_outcome(result, applied)))


def price_list(result: Reconciliation) -> str:
    """Return a prices.csv with each host's mean rate on the bill, from the month's start."""
    rows: list[list[Cell]] = [
        ["*", round(each.invoice_rate, 6), "device-hour", result.since, host, each.invoice_plan]
        for each in result.machines
        for host in each.hosts
        if each.invoice_rate is not None and each.invoice_rate >= 0
    ]
    write_rows(out := io.StringIO(), ("accelerator", "price", "per", "from", "host", "plan"), rows)
    return out.getvalue()


def _outcome(result: Reconciliation, applied: Applied) -> str:
    total, kept, change = (
        exact_money(amount, result.currency, 2)
        for amount in (
            applied.ledger_total,
            applied.kept_total,
            applied.ledger_total - result.ledger_total,
        )
    )
    would = applied.dry_run
    text = "Dry run: nothing was changed. " if would else "Applied. "
    if applied.closed:
        gets = "would get" if would else "has"
        text += f"{result.month} is closed, so the open month {gets} an adjustment of {change}."
    else:
        text += f"The ledger {'would have' if would else 'now has'} {total}."
    if applied.replaces:
        text += f" This {'would replace' if would else 'replaces'} {some(applied.replaces)}."
    if round(applied.kept_total, 2):
        text += (
            f" Hosts that are not on the bill keep their {kept}; "
            "if they cost nothing, add --complete."
        )
    return text if would else f"{text} To go back: fleetctl reconcile --undo --month {result.month}"
