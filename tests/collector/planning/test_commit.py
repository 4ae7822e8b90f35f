"""Commitments from the ledger's demand. An H100 costs $4 an hour, or 35% less for a year."""

import pytest
from pytest import approx

from fleet_collector.analysis.commitments import CommitmentOffer, plan_commitments
from fleet_core.errors import InputError
from tests.collector.planning.fleets import book, run
from tests.collector.web.test_commands import run as command
from tests.support.books import DAY, HOUR, T0, Host, at, gpu, price_list

WEEK = range(168)
DAYS, NIGHTS = ([hour for hour in WEEK if hour // 12 % 2 == half] for half in (0, 1))
CAPACITY = "accelerator,count,price,from,until,site,host\n"


@pytest.fixture
def fleet(open_books):
    def opened(*rows, prices=("H100-SXM,4,device-hour",), now=T0 + 7 * DAY, **tables):
        toml = '[advisor]\ncommitment_discount = "35%"\n'
        return book(open_books(prices=price_list(*prices), now=now, toml=toml, **tables), *rows)

    return opened


def plan(books, **offer):
    settings = books.settings
    return plan_commitments(
        books.ledger, settings.tables(), settings.advisor, CommitmentOffer(**offer)
    )


def sizes(found):
    return {(pool.accelerator, pool.site): pool.sizing.devices for pool in found.pools}


def test_workloads_that_take_turns_are_pooled_and_a_week_proves_no_year(fleet):
    shared = run("day", 8, DAYS, host="shared") + run("night", 8, NIGHTS, host="shared")
    (pool,) = plan(fleet(run("train", 8, WEEK), run("serve", 8, WEEK), shared)).pools
    assert (pool.sizing.devices, 12 * pool.sizing.monthly_saving) == (24, approx(294_336))
    assert pool.sizing.monthly_cost_before == approx(70_080)
    assert pool.sizing.monthly_saving_low < pool.sizing.monthly_saving / 2
    assert not pool.sizing.well_founded


def test_hours_in_which_nothing_ran_count_as_no_demand(fleet):
    found = plan(fleet(run("day", 8, [*DAYS[:-12], *NIGHTS[-12:]])))
    (pool,) = found.pools
    assert (pool.mean_devices, pool.sizing.devices, found.silent_hours) == (approx(4), 0, 84)


def test_only_the_demand_above_existing_terms_is_committed_to(fleet):
    books = fleet(run("a", 32, WEEK), capacity=CAPACITY + "H100,16,2.6,2026-01-01,2026-03-16,,\n")
    found = plan(books)
    assert (found.pools[0].sizing.devices, found.monthly_saving) == (16, approx(16_352))
    (row,) = found.commitments
    assert (row.use, row.coverage, row.unused_cost, row.days_left) == approx((1, 0.5, 0, 7))
    assert row.until.startswith("2026-03-16")
    assert sizes(plan(books, start=at("2026-03-16T00:00"))) == {("H100-SXM", "ams"): 32}


def test_unused_money_is_what_the_report_shows_and_is_no_demand(fleet):
    capacity = CAPACITY + "H100-SXM,8,2.5,2026-03-04,2027-01-01,,\n"
    books = fleet(run("base", 2, WEEK), run("day", 4, DAYS), capacity=capacity)
    found = plan(books)
    (row,) = found.commitments
    assert (row.use, row.coverage, row.monthly_unused_cost) == approx((0.5, 1, 4 * 2.5 * 730))
    assert row.unused_cost == approx(books.total(since="2026-03-02")["unused_capacity_cost"])
    assert (found.pools[0].mean_devices, found.pools[0].sizing.devices) == (approx(4), 0)


def test_sites_and_chips_are_apart_and_spot_and_hosts_own_terms_are_left_out(fleet):
    books = fleet(
        *(run("a", 4, WEEK), run("b", 2, WEEK, site="fra"), run("c", 3, WEEK, chip="L4")),
        *(run("spot", 5, WEEK), run("held", 2, WEEK)),
        prices=["H100-SXM,4,device-hour", "L4,3,host-hour", "H100-SXM,1,device-hour,,,,spot,spot"],
        capacity=CAPACITY + "H100-SXM,8,2,2026-01-01,2027-01-01,,held\n",
    )
    found = plan(books, prices={"H100": 3})
    assert sizes(found) == {("H100-SXM", "ams"): 4, ("H100-SXM", "fra"): 2, ("L4", "ams"): 3}
    assert found.monthly_saving == approx((6 * 1 + 3 * 0.35) * 730)


def test_a_commitment_that_is_signed_but_has_not_begun_is_not_bought_twice(fleet):
    rows = "H100-SXM,2,2,2026-01-01,2026-04-01,,\nH100-SXM,5,2,2026-04-01,2027-04-01,,\n"
    found = plan(fleet(run("a", 8, WEEK), capacity=CAPACITY + rows))
    assert sizes(found) == {("H100-SXM", "ams"): 3}
    assert [row.use for row in found.commitments] == [approx(1), None]


def test_samples_that_are_not_settled_yet_give_the_same_plan(open_books):
    books = open_books(prices=price_list("H100-SXM,4,device-hour"), now=T0 + DAY)
    host = Host()
    books.send(*(host.sample(6 * HOUR, [gpu(n, 0.2) for n in range(4)]) for _ in range(4)))
    before = plan(books, discount=0.35)
    books.settle()
    for found in (before, plan(books, discount=0.35)):
        sizing = found.pools[0].sizing
        assert (sizing.devices, sizing.devices_if_idle_freed) == (4, 1)
        assert sizing.monthly_saving_if_idle_freed == approx((4 * 0.27 * 4 - 4 * 2.6) * 730)


def test_what_is_missing_is_named_in_place_of_a_number(fleet):
    books = fleet(run("a", 2, range(12)), run("b", 2, range(12), chip="Mystery-9"))
    assert {pool.missing for pool in plan(books).pools} == {"history"}
    book(books, run("a", 2, range(12, 24)))
    found = plan(books, term_months=36)
    assert [(pool.missing, pool.sizing) for pool in found.pools] == [
        ("quote", None),
        ("price", None),
    ]


def test_the_command_gives_the_risks_and_refuses_an_unclear_quote(fleet):
    capacity = CAPACITY + "H100,1,2.6,2026-01-01,2026-03-10,,\n"
    books = fleet(run("a", 3, range(24)), run("b", 1, range(24), chip="L4"), capacity=capacity)
    words = ("commit", "-c", books.config, "--until", "2026-03-03")
    text = " ".join(command(*words, "--price", "h100=3").stdout.split())
    assert "H100-SXM at ams: commit to 2 more, which saves $1,460 a month" in text
    assert "by 25%, and it loses $730.00 a month" in text
    assert "ends in 7 days. To size its renewal, add --start 2026-03-10" in text
    assert "This is not proven by 1d of history" in text
    text = command(*words, "--accelerator", "H100", "--devices", 4).stdout
    assert "a commitment to 4 more loses $1,752 a month" in text
    for options, error in {
        "--price 3": "name its chip",
        "--price H200=3": "no 'H200.*' ran",
        "--price H100=nan": "not a price",
        "--discount 35": "write 35%",
        "--term 12m": "like 1y or 6mo",
        "--devices 4": "one chip at one site",
        "--site fra": "match no demand",
    }.items():
        with pytest.raises(InputError, match=error):
            command(*words, *options.split())


def test_an_exclusive_term_takes_its_own_part_of_a_fall_in_demand(fleet):
    capacity = "accelerator,count,price,from,term,team,exclusive\nH100,3,2,2026-01-01,1y,x,yes\n"
    (pool,) = plan(fleet(run("a", 2, WEEK, team="x"), run("b", 4, WEEK), capacity=capacity)).pools
    assert (pool.mean_devices, pool.prepaid_devices, pool.sizing.devices) == approx((6, 2, 4))
    assert pool.sizing.monthly_saving_if_demand_falls == approx((3 * 4 - 4 * 2.6) * 730)


def test_a_chips_name_does_not_stand_for_a_longer_one(fleet):
    books = fleet(
        run("a", 8, WEEK, chip="H200"),
        run("b", 8, WEEK, chip="H200-NVL"),
        prices=("H200,4,device-hour", "H200-NVL,3,device-hour"),
        capacity=f"{CAPACITY}H200,1,2,2026-01-01,2027-01-01,,\nH200-NVL,1,2,2026-01-01,2027-01-01,,\n",
    )
    quoted = [p.accelerator for p in plan(books, prices={"H200": 2}).pools if p.quote == "--price"]
    assert quoted == ["H200"]
    for chip in ("H200", "H200-NVL"):
        found = plan(books, accelerator=chip.lower())
        assert [each.accelerator for each in (*found.pools, *found.commitments)] == [chip, chip]
