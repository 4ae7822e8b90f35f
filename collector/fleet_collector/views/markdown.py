"""The report as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from fleet_collector.analysis.report import Report
from fleet_collector.views import wording
from fleet_collector.views.tables import Table, spend_table, unit_table
from fleet_core.text import money, printable

# An underscore inside a word is never emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])")


def write_markdown(out: TextIO, report: Report, limit: int) -> None:
    """Write a report, with at most `limit` rows in each table; 0 is all."""
    out.write("\n\n".join(_blocks(report, limit)) + "\n")


def _text(words: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(words))


def _blocks(report: Report, limit: int) -> Iterator[str]:
    yield f"# {wording.heading(report)}"
    yield _text(wording.title(report))
    yield from (f"> {_text(note)}" for note in report.notes)
    if spend := spend_table(report, limit):
        yield "\n".join(f"- **{name}:** {_text(line)}" for name, line in wording.summary(report))
        yield from _section(spend, wording.total_label(report))
    if adjusted := wording.adjustment_rows(report):
        yield "## Adjustments to closed months"
        yield _grid(["month", "cause"], ["amount"], adjusted)
    if units := unit_table(report, limit):
        yield from _section(units, wording.total_label(report))
        yield _text(wording.unit_cost_key(report))
    if (forecast := report.forecast) and any(team.budget is not None for team in forecast.rows):
        yield "## Budgets"
        yield f"{wording.forecast_title(forecast)}."
        rows = (
            [
                team.name,
                *(money(x, report.currency) for x in (team.spent, team.forecast, team.budget)),
                wording.against_budget(team, report.currency),
            ]
            for team in forecast.rows
        )
        yield _grid([forecast.heading], ["spent", "month end", "budget", "outlook"], rows)
    if report.findings:
        yield "## Findings"
        rows = (
            [
                wording.finding_title(each)
                + (" (resolved)" if each["state"] == "resolved" else ""),
                each["summary"],
                wording.stake(each, report.currency),
            ]
            for each in report.findings
        )
        yield _grid(["finding", "summary"], ["at stake"], rows)


def _section(table: Table, last: str) -> Iterator[str]:
    total = table.total | dict.fromkeys(table.by, "") | {table.by[0]: last}
    rows = (
        [*(row[name] for name in table.by), *(column.text(row) for column in table.columns)]
        for row in [*table.rows, total]
    )
    yield f"## {table.title}"
    yield _grid(table.by, [column.title for column in table.columns], rows)
    if table.hidden:
        yield f"{table.hidden:,} smaller rows are in the total."


def _grid(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = [*(["---"] * len(left)), *(["---:"] * len(right))]
    lines = [[*left, *right], rule, *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
