"""Small months to close."""

import pytest

from fleet_collector.analysis.statements import build_statements
from fleet_collector.app.month_end import close_month, reopen_month
from fleet_collector.ledger import periods, repricing
from fleet_core.units import format_time
from tests.support.books import at

MARCH, APRIL, MAY = ({"since": f"2026-0{n}", "until": f"2026-0{n + 1}"} for n in (3, 4, 5))
APRIL_3 = at("2026-04-03T10:05")
LATE_IS_FINE = '[ledger]\nmax_age = "400d"\n'


def hours(*rows):
    """Return a telemetry file. A row is a time, host, team, workload and utilization."""
    lines = (
        f"{format_time(at(time))},{host},0,H100-SXM,{team},{workload},{busy}\n"
        for time, host, team, workload, busy in rows
    )
    return "time,host,device,accelerator,team,workload,utilization_pct\n" + "".join(lines)


def take(books, *rows, **options):
    return books.take(hours(*rows), interval=3600, **options)


def close(books, month="2026-03", **options):
    return close_month(books.settings, month, clock=lambda: books.now, **options)


def reopen(books, month="2026-03", **options):
    return reopen_month(books.settings, month, clock=lambda: books.now, **options)


def reprice(books, **tables):
    books.write_tables(**tables)
    ledger = books.ledger
    repricing.apply(ledger, books.settings.tables().terms, 0, periods.present(ledger))


def statements(books, month="2026-03", **options):
    return build_statements(books.ledger, books.settings.tables(), month, **options)


def same(rows):
    """Match some rows of a report, whatever order their sums were added in."""
    return [pytest.approx(row, abs=1e-9) for row in rows]
