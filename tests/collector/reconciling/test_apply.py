"""`--apply`, its dry run and its undo."""

import pytest
from pytest import approx

from fleet_collector.app.month_end import close_month
from fleet_collector.ledger import periods, reconciliations, repricing
from fleet_core.errors import InputError
from tests.collector.jobs.support import by_id, card, slurm
from tests.collector.reconciling.bills import March, causes, focus, sheet
from tests.support.books import DAY, HOUR, T0, Host, at, gpu, price_list, serving
from tests.support.processes import fleetctl, fleetctl_json

BILL = "host,hours,amount\na,24,240\nb,30,300\nc,12,60\ni-0spare,10,100\nCredit,,-70\n"
TABLES = {"a": 192, "b": 192, "c": 192}


def test_chargeback_adds_up_to_the_bill_until_it_is_undone(march):
    stored = len(periods.within(march.books.ledger, 0, march.books.now))
    march.reconcile(BILL, apply=True, dry_run=True)
    assert (march.applied.ledger_total, march.costs()) == (630, TABLES)
    assert reconciliations.latest(march.books.ledger, "2026-03") is None

    for _ in range(2):
        march.reconcile(BILL, apply=True)
    assert march.costs("team") == {"search": 216, "ads": 270, "lab": 54 + 90}
    # The six hours of b that nobody saw are not charged to its job.
    assert march.costs("workload")["job-b"] == 108
    total = march.books.total(since="2026-03-01", until="2026-04-01")
    assert (total["unobserved_cost"], total["device_hours"]) == approx((54 + 90, 144))
    assert any("bill.csv" in note for note in march.books.report(since="2026-03-01").notes)
    again = march.reconcile(BILL)
    assert (again.ledger_total, causes(again)) == (630, {})
    standing = reconciliations.latest(march.books.ledger, "2026-03")
    assert standing.invoice_total == standing.ledger_total

    assert march.undo() == "bill.csv"
    assert march.costs() == TABLES
    assert len(periods.within(march.books.ledger, 0, march.books.now)) == stored
    with pytest.raises(InputError, match="no bill was applied"):
        march.undo()


def test_unpriced_spot_hours_take_each_days_price(open_books):
    march = March(open_books(now=T0 + 3 * DAY))
    host = Host("a")
    for job in ("first", "second", "third"):
        march.books.send(host.sample(DAY, [gpu(name="Mystery", owner=0)], [serving(job)]))
    spot = {"PricingCategory": "Dynamic"}
    result = march.reconcile(
        sheet([focus("a", 24, **spot), focus("a", 72, day=3, **spot)]), apply=True
    )
    assert (causes(result), result.until) == ({"rate": 96}, "2026-03-04T00:00:00+00:00")
    billed = {"since": "2026-03-01", "until": "2026-03-04"}
    assert march.costs("workload", **billed) == {"first": 24, "second": 72}
    assert march.costs("plan", **billed) == {"spot": 96}
    assert march.books.total()["unpriced_device_hours"] == approx(24)  # the day after the bill


def test_a_job_costs_the_bills_rate_as_it_does_in_the_report(open_books):
    books = open_books(now=T0 + 3 * DAY, prices=price_list("H100-SXM,4,device-hour"))
    march, host = March(books), Host("a")
    books.send(*(host.sample(DAY, [card(0, 0.25)], [slurm(n)]) for n in (7, 8, 7)))
    march.reconcile(sheet([focus("a", 24), focus("a", 72, day=3)]), apply=True)
    assert books.total()["cost"] == approx(24 + 72 + 96)
    for change in (list, books.archive):
        change()
        jobs = by_id(books)
        assert (jobs["7"].cost, jobs["8"].cost, jobs["8"].idle_cost) == approx((24 + 96, 72, 54))
    march.undo()
    assert by_id(books)["8"].cost == approx(96)


def test_two_clouds_bills_stand_together_and_a_corrected_one_replaces(march):
    march.reconcile("host,hours,amount\na,24,100\n", apply=True)
    assert march.applied.kept_total == 384
    second = march.reconcile("host,hours,amount\nb,24,200\n", apply=True, complete=True)
    assert causes(second) == {"rate": 8, "not_invoiced": -192}
    assert reconciliations.latest(march.books.ledger, "2026-03").invoice_total == 300
    assert causes(march.reconcile("host,hours,amount\na,24,110\n", apply=True)) == {"rate": 10}
    assert march.costs() == {"a": 110, "b": 200, "c": 0}
    march.undo()
    assert march.costs() == {"a": 100, "b": 200, "c": 0}
    record = close_month(march.books.settings, "2026-03", clock=lambda: march.books.now)
    assert "unreconciled" not in record.doubts


def test_a_reprice_keeps_the_bills_prices_and_late_data_shows_as_a_difference(march):
    books = march.books
    march.reconcile("host,hours,amount\na,24,240\n", apply=True)
    books.write_tables(prices=price_list("H100-SXM,1,device-hour"), hosts="host,team\na,new\n")
    repricing.apply(books.ledger, books.settings.tables().terms, at("2026-03-01T00:00"), books.now)
    assert march.costs("team") == {"new": 240, "unassigned": 96}
    books.send(Host("a", start=T0 + DAY, epoch="e2").sample(HOUR, [gpu(0), gpu(1)]))
    assert march.reconcile("host,hours,amount\na,24,240\n", apply=True).difference == -10 - 96
    assert march.costs()["a"] == 240


def test_the_ledgers_unused_commitment_meets_the_bills(open_books):
    capacity = "accelerator,count,from,until,price,team\nH100-SXM,3,2026-03-02,2026-03-03,2,infra\n"
    march = March(open_books(now=T0 + 2 * DAY, capacity=capacity))
    march.books.send(Host("a").sample(DAY))
    rows = [focus("a", 50), focus("ri-1", 100, CommitmentDiscountStatus="Unused")]
    assert causes(march.reconcile(sheet(rows), apply=True)) == {"rate": 2, "unused_commitment": 4}
    assert march.costs("team") == {"infra": 100, "unassigned": 50}


def test_a_closed_month_stays_and_the_open_one_gets_the_change(march):
    books = march.books
    close_month(books.settings, "2026-03", clock=lambda: books.now)
    books.now += HOUR
    march.reconcile(BILL, apply=True)
    assert march.costs() == TABLES
    assert "prices of the bill" not in str(books.report(since="2026-03", until="2026-04").notes)
    (adjustment,) = books.report(since="2026-04-01").adjustments
    assert (adjustment.kind, adjustment.amount) == ("reconcile", approx(630 - 576))
    assert causes(march.reconcile(BILL)) == {}


def test_the_command(march):
    march.books.send(Host("lab-1", site="basement").sample(DAY))
    options = ("--month", "2026-03", "--config", march.books.config)
    path = march.write(BILL)
    result = fleetctl_json("reconcile", path, *options, "--prices", path.with_name("new.csv"))
    assert (result["invoice_total"], result["ledger_total"]) == (630, 576 + 96)
    assert sum(cause["amount"] for cause in result["causes"]) == 630 - 576 - 96
    text = fleetctl("reconcile", path, *options, "--site", "AMS", "--apply", "--dry-run").stdout
    assert "invoiced, not monitored +$100.00 spare +$100.00" in " ".join(text.split())
    assert "Dry run: nothing was changed. The ledger would have $630.00." in text
    march.books.write_tables(prices=path.with_name("new.csv").read_text())
    rates = {row.host: row.amount for row in march.books.settings.tables().terms.prices}
    assert rates == {"a": 5, "b": 5, "c": 2.5}


def test_a_bill_reaches_archived_days_and_so_does_its_undo(march):
    def ragged():
        return march.costs(since="2026-03-02T06:00", until="2026-03-02T23:15")

    before = ragged()
    march.books.archive()
    march.reconcile(sheet([focus("a", 384)]), apply=True)
    assert not march.books.ledger.db.execute("SELECT 1 FROM books").fetchall()
    assert ragged() == before | {"a": 2 * before["a"]}
    march.undo()
    assert (ragged(), march.costs()) == (before, TABLES)
