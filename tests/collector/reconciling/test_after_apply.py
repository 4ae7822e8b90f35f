"""Several bills in one ledger, and what statements, explain and commit make of an applied one."""

import pytest
from pytest import approx

from fleet_collector.alerting import slow
from fleet_collector.analysis.commitments import plan_commitments
from fleet_collector.analysis.explanation import explain_change
from fleet_collector.analysis.request import Request
from fleet_collector.views.commitments import evidence
from fleet_core.errors import InputError
from fleet_rules.kinds.unusual_spend import UnusualSpend
from fleetctl.reconcile_view import price_list as bills_prices
from tests.collector.closing.months import LATE_IS_FINE, close, statements
from tests.collector.reconciling.bills import March, causes, focus, sheet
from tests.support.books import DAY, HOUR, T0, Host, at, gpu, price_list

APRIL_3 = at("2026-04-03T00:00")
FOUR_DOLLARS = price_list("H100-SXM,4,device-hour", "L4,1,device-hour")
CAPACITY = "accelerator,count,from,until,team,price,plan\n"
PACIFIC = "America/Los_Angeles"


@pytest.fixture
def opened(open_books):
    def fleet(*hosts, **tables):
        """Each host has one H100 for a day, which is $96 on demand."""
        books = open_books(now=APRIL_3, toml=LATE_IS_FINE, prices=FOUR_DOLLARS, **tables)
        books.send(*(host.sample(DAY) for host in hosts))
        return March(books)

    return fleet


@pytest.fixture
def clouds(opened):
    hosts = Host("a.east.net", site="east", team="x"), Host("a.west.net", site="west", team="y")
    return opened(*hosts, sites="site,provider\neast,aws\nwest,crusoe\n")


def owed(march, month="2026-03"):
    return {each.payer: each.total for each in statements(march.books, month).statements}


def test_what_no_host_carries_is_shared_within_its_provider(clouds):
    bill = "host,hours,amount\na.east.net,24,100\nforgotten,5,70\nUnused commitment,,30\n"
    clouds.reconcile(bill, apply=True)
    assert owed(clouds) == {"x": 200, "y": 96}


@pytest.mark.parametrize("name", ["H100 SXM", "a"])
def test_a_line_for_a_chip_or_a_short_name_stays_within_the_bills_sites(clouds, name):
    clouds.reconcile("host,hours,amount\na.east.net,24,100\n", apply=True)
    bill = f"host,hours,amount\n{name},24,50\n"
    assert causes(clouds.reconcile(bill, sites=("West",), apply=True)) == {"rate": -46}
    assert owed(clouds) == {"x": 100, "y": 50}


def test_a_line_for_a_chip_that_two_providers_run_is_refused(clouds):
    with pytest.raises(InputError, match=r"aws, crusoe.*--site"):
        clouds.reconcile("item,gpu hours,amount\nH100,24,50\n")


def test_lines_that_name_nothing_do_not_make_two_bills_one(clouds):
    for host in ("a.east.net", "a.west.net"):
        clouds.reconcile(f"host,item,amount\n{host},,100\n,Set-up fee,10\n", apply=True)
    assert owed(clouds) == {"x": 110, "y": 110}


def test_a_host_that_a_complete_bill_made_free_is_not_taken_for_unmonitored(clouds):
    first, second = (f"host,hours,amount\na.{site}.net,24,100\n" for site in ("east", "west"))
    clouds.reconcile(first, apply=True, complete=True)
    with pytest.raises(InputError, match=r"made a\.west\.net free"):
        clouds.reconcile(second)
    clouds.reconcile(first, apply=True)
    clouds.reconcile(second, apply=True, complete=True)
    assert owed(clouds) == {"x": 100, "y": 100}


def test_a_bill_replaces_itself_once_its_machine_has_a_host(opened):
    march, bill = opened(Host("a")), sheet([focus("i-0abc", 100, ResourceName="worker")])
    march.reconcile(bill, apply=True)
    march.books.write_tables(hosts="host,resource_id\na,i-0abc\n")
    march.reconcile(bill, apply=True)
    assert march.costs() == {"a": 100}


def test_a_contracts_invoice_covers_its_unused_hours_and_their_owner_pays(opened):
    capacity = CAPACITY + "H100,3,2026-03-02,2026-03-03,infra,2,\n"
    march = opened(Host("a", team="x"), capacity=capacity)
    result = march.reconcile("item,hours,amount\nReserved H100,72,180\n", apply=True)
    assert (causes(result), owed(march)) == ({"rate": 36}, {"x": 60, "infra": 120})


def test_a_bill_that_agrees_moves_no_money_between_owners_or_chips(opened):
    rows = ("p,2,", "q,3,", "r,1,owned")
    capacity = CAPACITY + "".join(f"A100,1,2026-03-02,2026-03-03,{row}\n" for row in rows)
    march = opened(capacity=capacity)
    march.books.send(Host("a").sample(DAY, [gpu(0), gpu(1, name="NVIDIA L4")]))
    before = march.costs("team"), march.costs("accelerator")
    result = march.reconcile("host,hours,amount\na,24,120\nUnused commitment,,120\n", apply=True)
    assert causes(result) == {"not_invoiced": -24}
    assert (march.costs("team"), march.costs("accelerator")) == before


def test_a_bill_for_other_chips_leaves_a_commitment_alone(opened):
    march = opened(Host("a", team="x"), capacity=CAPACITY + "A100,1,2026-03-02,2026-03-03,p,2,\n")
    march.reconcile("host,hours,amount\na,24,100\n", apply=True)
    assert owed(march) == {"x": 100, "p": 48}


def test_a_flat_month_of_730_hours_is_a_machines_even_in_february(opened):
    march = opened()
    march.books.send(Host("a", start=at("2026-02-02T00:00")).sample(DAY, [gpu(0), gpu(1)]))
    result = march.reconcile("host,hours,amount\na,730,5840\n", month="2026-02")
    assert causes(result) == {"hours": 5840 - 192}


def test_a_bills_zone_is_the_months_and_no_other_may_overlap_it(opened):
    march = opened(Host("a", start=at("2026-03-31T12:00")))
    march.reconcile("host,hours,amount\na,19,190\n", tz=PACIFIC, apply=True)
    for month in ("2026-03", "2026-04"):
        with pytest.raises(InputError, match=f"applied to 2026-03 in {PACIFIC}"):
            march.reconcile("host,hours,amount\na,5,50\n", month=month, tz="UTC", apply=True)
    record = close(march.books)
    assert (record.tz, record.cost) == (PACIFIC, approx(190))


def test_data_that_comes_after_a_bill_is_a_doubt_until_it_is_applied_again(opened):
    march, bill = opened(Host("a")), "host,hours,amount\na,26,130\n"
    books = march.books
    march.reconcile(bill, apply=True)
    assert "stale_bill" not in close(books).doubts
    books.send(Host("a", start=T0 + DAY, epoch="e2").sample(2 * HOUR))
    books.send(Host("a", start=APRIL_3 - HOUR, epoch="e3", boot="b2").sample())
    assert any("$10.00 more than was billed" in w for w in statements(books, "2026-04").warnings)
    march.reconcile(bill, apply=True)
    april = statements(books, "2026-04")
    assert april.total.adjustments == 0
    assert not any("was billed" in warning for warning in april.warnings)


def test_explain_names_what_was_billed_and_not_monitored(opened):
    march = opened(Host("a"), Host("a", start=at("2026-02-02T00:00"), epoch="e0", boot="b0"))
    march.reconcile("host,hours,amount\na,24,120\nforgotten,5,70\n", apply=True)
    books = march.books
    request = Request.parse(now=books.now, since="2026-03", until="2026-04")
    found = explain_change(books.ledger, books.settings.tables(), request, books.settings.report)
    named = {cause.kind: cause.amount for cause in found.causes if cause.amount}
    assert (found.change, named) == (approx(94), approx({"price": 24, "not_monitored": 70}))


def test_commit_does_not_silently_buy_a_savings_plan_twice(opened):
    march = opened(Host("a"), Host("b"))
    books = march.books

    def pool():
        return plan_commitments(books.ledger, books.settings.tables(), books.settings.advisor).pools

    assert pool()[0].unlisted_committed_devices == 0
    rows = [focus("a", 60, PricingCategory="Committed"), focus("b", 96)]
    result = march.reconcile(sheet(rows), apply=True)
    assert pool()[0].unlisted_committed_devices == approx(1)
    assert "WARNING" in dict(evidence(pool()[0], "USD"))
    books.write_tables(prices=bills_prices(result))
    assert (pool()[0].unlisted_committed_devices, pool()[0].mean_devices) == (0, approx(1))


@pytest.mark.parametrize(("devices", "fires"), [(4, False), (8, True)])
def test_going_back_from_a_bills_prices_to_the_tables_is_no_unusual_day(opened, devices, fires):
    march = opened()
    books, rule = march.books, UnusualSpend(name="Unusual")
    books.now = at("2026-04-02T01:00")
    for day, count in (("03-18", 4), ("03-25", 4), ("04-01", devices)):
        host = Host("a", start=at(f"2026-{day}T00:00"), epoch=day, boot=day)
        books.send(host.sample(DAY, map(gpu, range(count))))
    march.reconcile("host,gpu_hours,amount\na,192,384\n", apply=True)
    asked = slow.SlowQuery(rule, books.ledger, books.pipeline.tables, books.settings, 0, books.now)
    assert [rule.judge(each, None) for each in slow.answer(asked).subjects] == [fires]
