"""Statements as sentences, CSV and HTML."""

import io
from datetime import date
from decimal import Decimal

from fleet_collector.analysis.statements import Charge, StatementLine, Statements
from fleet_collector.views.spreadsheet import write_rows
from fleet_core.text import exact_money

RULES = {
    "spend": "by spend",
    "gpu-hours": "by GPU-hours",
    "weights": "by fixed weights",
    "central": "kept central",
}
_COLUMNS = (
    *("section", "description", "workload", "accelerator", "pool", "rule", "fraction"),
    *("adjusts", "device_hours", "amount", "currency", "closed_at", "simulated"),
)


def state(month: Statements) -> str:
    """Return whether the figures are final."""
    if not month.closed_at:
        return "DRAFT: the month is open, so these figures can change"
    return f"Closed on {month.closed_at[:10]}" + f" by {month.closed_by}" * bool(month.closed_by)


def amounts(month: Statements, charge: Charge) -> list[str]:
    """Return the direct cost, the share of idle capacity, the adjustments and the total."""
    parts = (charge.direct, charge.idle_share, charge.adjustments, charge.total)
    return [exact_money(amount, month.currency, month.decimals) for amount in parts]


def describe(line: StatementLine) -> str:
    """Return what a line charges for."""
    if line.section == "adjustment":
        return line.cause + f": share of idle capacity, pool {line.pool}" * bool(line.pool)
    if line.section == "idle_share":
        return f"Idle capacity, pool {line.pool}"
    if line.unused_capacity:
        return "Own prepaid capacity that went unused"
    split = f" ({line.fraction * 100:.4g}% of a shared workload)" if line.fraction else ""
    return (line.workload or "No workload named") + split


def basis(month: Statements, line: StatementLine) -> str:
    """Return the rule that shared a pool, with the payer's part in it."""
    rule = RULES[line.rule or "central"]
    if line.basis is None:
        return rule if line.rule == "central" else f"{rule}, but nobody used this pool"
    if line.basis_total is None:  # the caller is limited to teams
        return rule
    own, whole = (
        exact_money(number, month.currency, month.decimals)
        if line.rule == "spend"
        else f"{number:,.2f}".rstrip("0").rstrip(".")
        for number in (line.basis, line.basis_total)
    )
    return f"{rule}: {own} of {whole}"


def as_csv(month: Statements) -> str:
    """Return one row for each line. There is no total row, so that `amount` adds up."""
    rows = (
        [
            *(month.month, each.payer, line.section, describe(line), line.workload),
            *(line.accelerator, line.pool, line.rule),
            *(line.fraction and round(line.fraction, 6), line.adjusts),
            line.device_hours and round(line.device_hours, 4),
            Decimal(f"{line.amount:.{month.decimals}f}"),
            *(month.currency, month.closed_at, month.simulated),
        ]
        for each in month.statements
        for line in each.lines
    )
    write_rows(out := io.StringIO(), ("month", "payer", *_COLUMNS), rows)
    return out.getvalue()


def as_html(month: Statements, *, summary: bool = True) -> str:
    """Return one page: a summary if it is wanted, and then each statement."""
    from fleet_collector.views.html import render

    return render(
        "statements.html",
        None,
        month=month,
        month_name=f"{date.fromisoformat(f'{month.month}-01'):%B %Y}",
        summary=summary,
        cash=lambda amount: exact_money(amount, month.currency, month.decimals),
        state=state(month),
        describe=describe,
        basis=basis,
        rules=RULES,
    )
