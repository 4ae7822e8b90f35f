"""Closing, adjusting and reopening, with figures worked out by hand."""

import csv
import io
import json
import re

import pytest
from pytest import approx
from typer.testing import CliRunner

from fleet_collector.alerting import slow
from fleet_collector.app.imports import Importer
from fleet_collector.app.month_end import close_history
from fleet_collector.ledger import batches, books, closed, closings, periods, reconciliations
from fleet_collector.ledger.adjustments import Cause
from fleet_collector.ledger.queries import Reading
from fleet_collector.web.pages.overview import AskOverview
from fleet_collector.web.questions import AskExport
from fleet_core.errors import InputError
from fleet_rules.kinds.budget_overrun import BudgetOverrun
from fleetctl.commands import close as close_command
from fleetctl.commands import report
from tests.collector.closing.months import (
    APRIL,
    APRIL_3,
    LATE_IS_FINE,
    MARCH,
    MAY,
    close,
    reopen,
    reprice,
    take,
)
from tests.support.books import DAY, Host, at, gpu, price_list
from tests.support.processes import fleetctl

FOUR, FIVE = (price_list(f"H100-SXM,{price},device-hour") for price in (4, 5))


def agent_hour(march, time, host="h9", team="y", **options):
    agent = Host(host, start=at(time), epoch=time, boot=time, team=team)
    march.send(agent.sample(**options))


@pytest.fixture
def march(open_books):
    """Team x ran one GPU for an hour, at $4."""
    opened = open_books(now=APRIL_3, toml=LATE_IS_FINE, prices=FOUR)
    agent_hour(opened, "2026-03-10T00:00", "h1", "x")
    return opened


def adjustments(opened, **options):
    return [(a.month, a.kind, round(a.amount, 9)) for a in opened.report(**options).adjustments]


def test_each_change_is_an_adjustment_that_is_named_for_its_cause(march):
    assert close(march).cost == 4
    agent_hour(march, "2026-03-11T00:00")  # and not settled before the import
    take(march, ("2026-03-12T00:00", "h2", "x", "", 50))
    better = take(march, ("2026-03-12T00:00", "h2", "y", "", 50), replace=True)
    assert "2026-03 is closed, so any change to it is an adjustment in 2026-04" in better.warnings
    Importer(march.settings).undo(better.batch)
    reprice(march, prices=FIVE)
    reprice(march, hosts="host,team\nh1,z\n")

    assert {team: row["cost"] for team, row in march.rows("team", **MARCH).items()} == {"x": 4}
    assert "2026-03 was corrected after its close" in " ".join(march.report(**MARCH).notes)
    april = march.report(**APRIL)
    assert {a.kind: {row["team"]: row["amount"] for row in a.rows} for a in april.adjustments} == {
        "late_data": {"y": approx(4)},
        "import": {"x": approx(4)},
        "replace": {"x": approx(-4), "y": approx(4)},
        "undo": {"x": approx(4), "y": approx(-4)},
        "reprice": {"x": approx(2), "y": approx(1)},
        "relabel": {"x": approx(-5), "z": approx(5)},
    }
    assert (april.total["cost"], april.total["adjustment_cost"]) == (0, approx(11))
    assert "Import 1 (rows.csv)" in [a.cause for a in april.adjustments]
    assert adjustments(march, **APRIL, where={"team": ["z"]}) == [("2026-03", "relabel", 5)]


def test_late_data_is_not_blamed_on_a_command_that_has_yet_to_settle(march):
    close(march)
    with books.changing(march.ledger, Cause("reprice", "Stopped halfway")):
        march.write_tables(prices=FIVE)
        terms = books.register(march.ledger, march.settings.tables().terms)
        march.ledger.db.execute("UPDATE periods SET terms = ?, dirty = 1", (terms,))
    assert adjustments(march, **APRIL) == [("2026-03", "reprice", 1)]
    agent_hour(march, "2026-03-10T00:00")
    assert adjustments(march, **APRIL) == [("2026-03", "reprice", 1), ("2026-03", "late_data", 5)]


def test_capacity_that_nothing_stored_is_closed_too_and_follows_only_a_reprice_or_a_collector(
    march,
):
    pools = "accelerator,count,from,until,price\nH100-SXM,1,2026-03-20,2026-03-21,{}\n".format
    march.write_tables(capacity=pools(2))
    assert close(march).cost == approx(4 + 48)
    march.write_tables(capacity=pools(3))
    assert (march.total(**MARCH)["cost"], adjustments(march)) == (approx(52), [])
    reprice(march, capacity=pools(3) + "H100-SXM,1,2026-03-22,2026-03-23,1\n")
    march.write_tables(capacity=pools(3) + "H100-SXM,1,2026-03-22,2026-03-24,1\n")
    march.restart()
    march.settle()
    assert adjustments(march) == [("2026-03", "reprice", 48), ("2026-03", "capacity", 24)]
    assert march.total(**MARCH)["cost"] == approx(52)


def test_an_undone_import_leaves_its_time_to_the_commitment(open_books):
    capacity = "accelerator,count,from,until,price\nH100-SXM,1,2026-03-12,2026-03-12T01:00Z,2\n"
    opened = open_books(now=APRIL_3, prices=FOUR, capacity=capacity)
    take(opened, ("2026-03-12T00:00", "h2", "x", "", 50))
    close(opened)
    Importer(opened.settings).undo(batches.listing(opened.ledger)[0].id)
    (undo,) = opened.report(**APRIL).adjustments
    assert {row["team"]: row["amount"] for row in undo.rows} == approx({"x": -2, "unassigned": 2})


def test_months_close_in_one_zone_and_changes_pass_over_those_that_are_closed(march):
    agent_hour(march, "2026-03-31T18:00")  # India's April begins at half past
    assert close(march, tz="Asia/Kolkata").cost == approx(6)
    with pytest.raises(InputError, match=r"2026-04 is not over; close it after 2026-05-01T00:00"):
        close(march, "2026-04")
    reprice(march, prices=FIVE)
    march.now += 30 * DAY
    with pytest.raises(InputError, match="closed in Asia/Kolkata"):
        close(march, "2026-04", tz="UTC")
    assert close(march, "2026-04").cost == approx(2.5)
    reprice(march, prices=FOUR)

    india = {"tz": "Asia/Kolkata"}
    assert adjustments(march, **APRIL, **india) == [("2026-03", "reprice", 1.5)]
    assert sorted(adjustments(march, **MAY, **india)) == [
        ("2026-03", "reprice", -1.5),
        ("2026-04", "reprice", -0.5),
    ]
    assert march.total(**MARCH)["cost"] == approx(6 + 2.5)  # UTC's March has parts of both
    days = march.rows("day", **india)
    assert (days["2026-04-03"]["cost"], days["2026-04-03"]["adjustment_cost"]) == (0, approx(1.5))
    with pytest.raises(InputError, match="reopen 2026-04 first"):
        reopen(march)


def test_reopening_takes_the_adjustments_back_and_is_recorded(march):
    close(march, by="ana")
    with pytest.raises(InputError, match="was closed on 2026-04-03"):
        close(march)
    reprice(march, prices=FIVE)
    march.now += DAY
    reopen(march, by="bo", reason="Credit note")
    assert (march.total(**MARCH)["cost"], adjustments(march)) == (approx(5), [])
    with pytest.raises(InputError, match="is not closed"):
        reopen(march)
    close(march)
    first, second = close_history(march.settings)
    assert (first.cost, first.closed_by, second.cost, second.reopened_at) == (4, "ana", 5, None)
    assert (first.reopened_at[:10], first.reopened_by, first.reopening_reason) == (
        "2026-04-04",
        "bo",
        "Credit note",
    )


def test_a_reopening_that_was_stopped_leaves_nothing_of_the_first_close(march):
    close(march)
    reprice(march, prices=FIVE)
    with march.ledger.writing():
        closed.reopen(march.ledger, closings.in_force(march.ledger)[0], "", "")
    close(march)
    start, _ = periods.extent(march.ledger)
    part_of_a_day = closed.read(march.ledger, start, start + 3600, Reading()).books()
    assert sum(amounts.cost for amounts in part_of_a_day.values()) == approx(5)


def test_a_closed_month_keeps_its_currency(march):
    close(march)
    march._toml = f'currency = "EUR"\n{LATE_IS_FINE}'
    with pytest.raises(InputError, match="2026-03 was closed in USD"):
        reprice(march)
    assert march.report(**MARCH).currency == "USD"


def test_doubts_are_warnings(march):
    devices = [gpu(0, None), gpu(1, name="Mystery"), gpu(2, name="NVIDIA L4")]
    agent_hour(march, "2026-03-31T23:00", devices=devices)
    march.write_tables(
        prices=FIVE, sharing="site,rule\nmas,central\n", splits="workload,team,percent\nw,x,100\n"
    )
    tried = close(march, dry_run=True)
    assert " ".join(tried.doubts) == (
        "unpriced list_prices unobserved partial stale_tables "
        "unmatched_sharing unmatched_sharing unreconciled"
    )
    assert "1 device-hours ($4.00) went unobserved." in tried.warnings
    assert close_history(march.settings) == []

    def with_bill(total):
        bill = reconciliations.Reconciled("bill.csv", 0, total, 0, total - tried.cost, False)
        reconciliations.save(march.ledger, "2026-03", bill)
        return close(march, dry_run=True)

    assert "unreconciled" not in with_bill(tried.cost).doubts
    assert with_bill(tried.cost + 7).warnings[-1] == (
        "The bill (bill.csv) is $7.00 more than the ledger, with $7.00 unexplained."
    )
    assert close(march, "2026-01").doubts == ["empty"]


def test_an_adjustment_is_spent_from_the_budget_but_sets_no_pace(march):
    march.write_tables(budgets="team,monthly_budget\nx,5\n")
    agent_hour(march, "2026-04-03T09:00")
    close(march)
    reprice(march, prices=price_list("H100-SXM,10,device-hour"))
    x = next(team for team in march.report().forecast.teams if team.team == "x")
    assert (x.spent, x.forecast, x.over_budget) == approx((6, 6, 1))
    rule = BudgetOverrun.model_validate({"name": "Budget"})
    query = slow.SlowQuery(
        rule, march.ledger, march.settings.tables(), march.settings, 0, march.now
    )
    assert [each.value.spent for each in slow.answer(query).subjects] == [approx(6)]


def test_every_export_and_the_page_have_a_credit_in_a_month_with_nothing_else(march):
    close(march)

    def export(kind, span):
        return AskExport(**span, format=kind).answer(march.settings, march.now).body.decode()

    before = [export(kind, MARCH) for kind in ("csv", "focus")]
    reprice(march, prices=price_list("H100-SXM,1,device-hour"), sites="site,provider\nams,aws\n")
    assert [export(kind, MARCH) for kind in ("csv", "focus")] == before

    (row,) = csv.DictReader(io.StringIO(export("csv", APRIL)))
    assert (row["team"], float(row["cost"]), float(row["adjustment_cost"])) == ("x", 0, approx(-3))
    rows = list(csv.DictReader(io.StringIO(export("focus", APRIL))))
    assert sum(float(row["BilledCost"]) for row in rows) == approx(-3)
    assert {
        (r["ChargeClass"], r["ChargePeriodStart"][:7], r["BillingPeriodStart"][:7]) for r in rows
    } == {("Correction", "2026-03", "2026-04")}
    page = AskOverview(**APRIL).answer(march.settings, march.now).body.decode()
    for text in (export("markdown", APRIL), export("html", APRIL), page):
        assert "Prices corrected on 2026-04-03" in text
        assert "-$3.00 for closed months" in text
    assert "2026-03 closed" in export("html", MARCH)


def test_the_commands_work_beside_a_running_collector(march):
    config = ("--config", march.config)

    def run(command, *words):
        done = CliRunner().invoke(
            command.app, [*words, *map(str, config)], env={"SUDO_USER": "ana"}
        )
        assert done.exit_code == 0, done.exception
        return done.stdout

    closed = fleetctl("close", "2026-03", *config)
    assert closed.stdout == "Closed 2026-03 (UTC) at $4.00.\n"
    assert "warning: No bill was compared" in closed.stderr
    agent_hour(march, "2026-03-11T00:00")
    march.settle()
    april = json.loads(run(report, "--since", "2026-04", "--format", "json"))
    assert [(a["kind"], a["amount"]) for a in april["adjustments"]] == [("late_data", approx(4))]
    assert "Data that came after the close" in run(report, "--since", "2026-04")
    run(close_command, "2026-03", "--reopen", "--reason", "[b]Late")
    assert re.search(r"reopened .* ana +\[b\]Late", run(close_command))
    assert march.total(**MARCH)["cost"] == approx(8)


@pytest.mark.parametrize(
    "name", ["March", "2026-3", "2026-13", "2026-03-01", "9999-12", "2\uff1026-03"]
)
def test_what_is_no_month_is_refused(march, name):
    with pytest.raises(InputError, match="write it like 2026-03"):
        close(march, name)
