"""The report in a terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fleet_collector.analysis.report import Report
from fleet_collector.views import tables, wording
from fleet_collector.views.columns import ReportColumn
from fleet_core.text import money
from fleetctl.terminal import console, plain, table

MAX_FINDINGS = 20


def print_report(report: Report, *, limit: int = 40) -> None:
    """Print a report, with at most `limit` rows in each table; 0 prints all."""
    out = console()
    heading = wording.heading(report)
    out.print(plain(f"{heading}, {wording.title(report)}", "bold"))
    if spend := tables.spend_table(report, limit):
        out.print()
        out.print(
            _grid([plain(label, "bold"), plain(text)] for label, text in wording.summary(report))
        )
        _print_rows(out, spend, "Spend", wording.total_label(report))
        _print_adjustments(out, report)
        if (units := tables.unit_table(report, limit)) and units.columns:
            _print_rows(out, units, "Unit costs", wording.total_label(report))
            out.print(plain(wording.unit_cost_key(report), "dim"))
        _print_forecast(out, report)
    else:
        _print_adjustments(out, report)
    _print_findings(out, report)
    for note in report.notes:
        out.print()
        out.print(plain(note, "yellow"))


def _grid(rows: Iterable[Sequence[Text]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    return grid


def _print_rows(out: Console, part: tables.Table, title: str, last: str) -> None:
    _, by, columns, shown, total, hidden = part
    cells = [[column.text(row) for column in columns] for row in [*shown, total]]
    names = sum(min(30, max(len(name), *(len(row[name]) for row in shown))) + 2 for name in by)
    keep = _fitting(columns, cells, out.width - names)
    labels: list[list[str | Text]] = [[row[name] for name in by] for row in shown]
    labels.append([last, *[""] * (len(by) - 1)])
    result = table(
        [*by, *(f">{columns[at].header}" for at in keep)],
        ([*label, *(row[at] for at in keep)] for label, row in zip(labels, cells, strict=True)),
        f"{title} by {' and '.join(by)}" if by else title,
    )
    result.rows[-1].style = "bold"
    out.print()
    out.print(result)
    if hidden:
        out.print(plain(f"{hidden:,} smaller rows are in the total; --limit 0 shows them.", "dim"))


def _fitting(columns: Sequence[ReportColumn], cells: list[list[str]], width: int) -> list[int]:
    """Return the columns to show: the least important go until the names have room."""
    sizes = [
        2 + max(*map(len, column.header.split("\n")), *(len(row[at]) for row in cells))
        for at, column in enumerate(columns)
    ]
    keep = sorted(range(len(columns)), key=lambda at: columns[at].rank)
    while len(keep) > 2 and sum(sizes[at] for at in keep) > width + 2:
        keep.pop()
    return sorted(keep)


def _print_adjustments(out: Console, report: Report) -> None:
    if rows := wording.adjustment_rows(report):
        out.print()
        out.print(table(["closed month", "adjustment", ">amount"], rows, "Adjustments"))


def _print_forecast(out: Console, report: Report) -> None:
    forecast = report.forecast
    if not forecast or all(team.budget is None for team in forecast.rows):
        return
    out.print()
    out.print(plain(wording.forecast_title(forecast), "bold"))
    rows: list[list[str | Text]] = [
        [
            team.name,
            *(money(x, report.currency) for x in (team.spent, team.forecast, team.budget)),
            plain(
                wording.against_budget(team, report.currency), "red" * ((team.over_budget or 0) > 0)
            ),
        ]
        for team in forecast.rows
    ]
    out.print(table([forecast.heading, ">spent", ">month end", ">budget", ">outlook"], rows))


def _print_findings(out: Console, report: Report) -> None:
    if not report.rows and not report.findings:
        return
    out.print()
    out.print(plain("Findings, by money" if report.findings else "No findings.", "bold"))
    rows = []
    for finding in report.findings[:MAX_FINDINGS]:
        what = plain(wording.finding_title(finding), "bold")
        what.append(" (resolved)" if finding["state"] == "resolved" else "", "not bold")
        rows.append(
            [
                plain(wording.stake(finding, report.currency)),
                Text("\n").join([what, plain(finding["summary"])]),
            ]
        )
    if rows:
        out.print(_grid(rows))
    if (hidden := len(report.findings) - MAX_FINDINGS) > 0:
        out.print(plain(f"{hidden:,} more are in --format json.", "dim"))
