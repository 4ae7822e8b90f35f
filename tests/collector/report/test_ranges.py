"""Ranges, time zones, filters, chargeback and the forecast."""

import pytest
from pytest import approx

from fleet_collector.analysis.request import Request
from fleet_collector.analysis.sources import LedgerSource
from fleet_collector.analysis.trends import trend
from fleet_collector.views.columns import spend_columns
from fleet_core.errors import InputError
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Host, at, gpu, price_list


def days_of(books, start, count, name="h1", devices=1, **labels):
    host = Host(name, start=start, epoch=str(start), **labels)
    books.send(*(host.sample(DAY, [gpu(n) for n in range(devices)]) for _ in range(count)))
    books.settle()


@pytest.mark.parametrize(
    ("zone", "first", "last", "hours"),
    [
        ("Europe/Amsterdam", "2026-03-28", "2026-03-31", [24, 23, 24]),
        ("America/New_York", "2026-10-31", "2026-11-03", [24, 25, 24]),
        ("Australia/Lord_Howe", "2026-04-04", "2026-04-07", [24, 24.5, 24]),
        ("Asia/Kathmandu", "2026-03-28", "2026-03-31", [24, 24, 24]),
    ],
)
def test_local_days_have_their_true_length(open_books, zone, first, last, hours):
    """https://github.com/kubecost/kubecost/issues/816"""
    start = at(f"{first}T00:00") - DAY
    books = open_books(prices=ONE_DOLLAR, now=start + 6 * DAY)
    days_of(books, start, 5)
    report = books.report(since=first, until=last, tz=zone, by=["day"])
    assert [row["cost"] for row in report.rows] == approx(hours)
    assert (report.rows[0]["day"], report.tz) == (first, zone)
    assert report.since.startswith(f"{first}T00:00:00")
    assert report.total["cost"] == approx(sum(hours))


def test_ranges_are_half_open_and_offsets_are_honoured(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(Host().sample(HOUR))
    assert books.total(until="2026-03-02")["cost"] == 0
    assert books.total(since="2026-03-02T01:00:00Z")["cost"] == 0
    assert books.total(since="2026-03-01T19:30:00-05:00")["cost"] == approx(0.5)


def test_a_range_inside_the_open_quarter_hour_holds_its_samples(open_books):
    books = open_books(now=T0 + 300)
    books.send(Host(start=T0 + 100).sample(60))
    total = books.total(since="2026-03-02T00:01:30Z", until="2026-03-02T00:03:00Z")
    assert total["device_hours"] == approx(1 / 60)


@pytest.mark.parametrize("now", [T0 + 7 * HOUR + 60, T0 + 20 * DAY])
def test_a_trend_counts_prepaid_devices_once_in_the_step_where_the_data_ends(open_books, now):
    capacity = "accelerator,count,price,from,term\nH100-SXM,4,1,2026-01-01,1y\n"
    books = open_books(capacity=capacity, now=now)
    books.send(Host().sample(6 * HOUR + 60, [gpu(0), gpu(1)]))
    source = LedgerSource(books.ledger, books.settings.tables())
    devices = trend(source, Request(T0, by=()), 0).values("devices")
    assert devices == approx([4] * len(devices))


def test_a_host_changes_team_without_rewriting_the_past(open_books):
    books = open_books(
        prices=ONE_DOLLAR, hosts="host,site,rack,team,from\nh1,fra,,old,\nh1,fra,,new,2026-03-03\n"
    )
    days_of(books, T0, 2, team="label", rack="r1")
    rows = books.report(by=["day,team", "site", "rack"]).rows
    assert [tuple(row.values())[:5] for row in rows] == [
        ("2026-03-02", "old", "fra", "r1", 24),
        ("2026-03-03", "new", "fra", "r1", 24),
    ]


@pytest.fixture
def three_teams(open_books):
    books = open_books(
        prices=ONE_DOLLAR,
        budgets="team,monthly_budget\nAds,700\nidle,5\n",
        now=at("2026-03-11T00:00"),
    )
    for team, devices in [("ads", 1), ("search", 3), ("", 2)]:
        days_of(books, at("2026-02-19T00:00"), 20, f"host-{team}", devices, team=team)
    return books


def test_filters_ignore_case_and_can_name_the_unassigned_row(three_teams):
    rows = three_teams.rows("team", since="1d", where={"team": ["ADS", "unassigned"]})
    assert {team: row["cost"] for team, row in rows.items()} == approx(
        {"unassigned": 48, "ads": 24}
    )


def test_a_team_named_unassigned_is_the_unassigned_row(three_teams):
    days_of(three_teams, at("2026-03-10T00:00"), 1, "spare", team="Unassigned")
    rows = three_teams.report(since="1d").rows
    assert {row["team"]: row["cost"] for row in rows} == approx(
        {"search": 72, "unassigned": 72, "ads": 24}
    )


def test_a_team_in_two_spellings_has_one_budget(three_teams):
    days_of(three_teams, at("2026-03-10T00:00"), 1, "more", team="ADS")
    (ads,) = [row for row in three_teams.report().forecast.teams if row.budget == 700]
    assert ads.spent == approx(264)


def test_a_range_inside_a_closed_quarter_hour_says_why_it_is_empty(three_teams):
    report = three_teams.report(since="2026-03-05T10:02", until="2026-03-05T10:09")
    assert "shorter than the ledger's periods" in report.notes[0]


def test_spreading_keeps_the_total_and_does_not_depend_on_the_filter(three_teams):
    rows = three_teams.rows("team", since="1d", spread=True)
    assert {team: row["cost"] for team, row in rows.items()} == approx(
        {"search": 108, "ads": 36, "unassigned": 0}
    )
    assert (rows["ads"]["shared_cost"], rows["ads"]["device_hours"]) == approx((12, 24))
    assert three_teams.total(since="1d", spread=True, where={"team": ["ads"]})["cost"] == approx(36)


def test_spreading_leaves_exactly_nothing_unassigned(open_books):
    books = open_books(prices=ONE_DOLLAR)
    spare = {"a": 0.1, "b": 0.2, "c": 0.7}
    books.send(*(Host(n, site=n).sample(HOUR, [gpu(0, busy)]) for n, busy in spare.items()))
    books.send(Host(site="a", team="ads").sample())
    rest = books.rows("team", spread=True, where={"site": list(spare)})["unassigned"]
    assert (rest["busy_cost"], rest["idle_cost"], rest["shared_cost"]) == (0, 0, approx(-3))


def test_with_no_team_to_spread_over_the_cost_stays_unassigned(open_books):
    """https://github.com/opencost/opencost/pull/883"""
    books = open_books(prices=ONE_DOLLAR)
    books.send(Host().sample(HOUR, [gpu(0, 0.0)]))
    assert books.rows("team", spread=True)["unassigned"]["cost"] == 1


def test_the_forecast_runs_the_recent_pace_to_the_months_end(three_teams):
    forecast = three_teams.report(since="1d").forecast
    teams = {row.team: row for row in forecast.teams}
    assert (forecast.month, forecast.complete) == ("2026-03", True)
    assert (teams["ads"].spent, teams["ads"].forecast, teams["ads"].over_budget) == approx(
        (240, 744, 44)
    )
    assert (teams["idle"].forecast, teams["search"].budget) == (0, None)


def test_change_is_given_only_against_a_period_that_the_ledger_covers(three_teams):
    days_of(three_teams, at("2026-03-06T00:00"), 5, "extra", team="ads")
    ads = three_teams.rows("team", since="5d")["ads"]
    assert (ads["previous_cost"], ads["cost_change"]) == approx((120, 1))
    assert three_teams.total(since="15d")["cost_change"] is None
    march = three_teams.report(since="2026-03-01", until="2026-04-01")
    assert march.previous_since == "2026-02-01T00:00:00+00:00"


def test_a_team_that_stopped_spending_is_part_of_the_change(open_books):
    books = open_books(prices=price_list("H100-SXM,4,device-hour"))
    books.send(Host("a", team="x").sample(2 * HOUR), Host("b", team="y").sample(HOUR))
    report = books.report(since="2026-03-02T01:00", until="2026-03-02T02:00")
    changes = [(r["team"], r["cost"], r["cost_change"], r["cost_difference"]) for r in report.rows]
    assert changes == [("x", 4, 0, 0), ("y", 0, -1, -4)]
    assert (report.total["cost_change"], report.total["cost_difference"]) == (-0.5, -4)
    assert "-$4.00" in [column.text(report.rows[1]) for column in spend_columns(report)]


@pytest.mark.parametrize(
    "options", [{"since": "1h"}, {"since": "2026-03-04", "until": "2026-03-05"}]
)
@pytest.mark.parametrize(("minutes", "lag"), [(0, 0), (3, 0), (14, 50), (14, 70)])
def test_flat_spend_has_not_changed_while_the_range_is_open(open_books, options, minutes, lag):
    length = 2 * DAY + 5 * HOUR + 60 * minutes
    books = open_books(prices=ONE_DOLLAR, now=T0 + length + lag)
    books.send(Host().sample(length))
    assert books.total(**options)["cost_change"] == approx(0, abs=1e-9)


def test_a_fleet_that_stopped_in_an_open_range_spends_less(open_books):
    books = open_books(prices=ONE_DOLLAR, now=T0 + DAY + 4 * HOUR)
    books.send(Host().sample(DAY + HOUR))
    assert books.total(since="2026-03-03", until="2026-03-04")["cost_change"] == approx(-0.75)


def test_a_range_that_begins_before_the_data_says_so(three_teams):
    report = three_teams.report(since="30d")
    assert (report.data_since[:16], report.data_until[:16]) == (
        "2026-02-19T00:00",
        "2026-03-11T00:00",
    )
    unused = "Check the names: the budgets table has idle, which matches no known team"
    assert report.notes == [
        "The data starts at 2026-02-19T00:00:00+00:00, 10d after the range does.",
        unused,
    ]
    assert three_teams.report(since="20d").notes == [unused]


def test_an_empty_range_says_where_the_data_is(three_teams):
    (note,) = three_teams.report(since="2025-01-01", until="2025-02-01").notes
    assert "data from 2026-02-19" in note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"since": "yesterday"}, "--since: 'yesterday' is not a time"),
        ({"since": "2026-03-02", "until": "2026-03-01"}, "must be before --until"),
        ({"tz": "Europe/Amsterdm"}, "did you mean Europe/Amsterdam"),
        ({"by": ["teams"]}, "did you mean team"),
    ],
)
def test_a_bad_request_names_its_fix(open_books, options, message):
    with pytest.raises(InputError, match=message):
        open_books().report(**options)


@pytest.mark.parametrize("since", [T0, T0 - 2 * DAY])
@pytest.mark.parametrize("late", [30, 600, 890])
@pytest.mark.parametrize("running", [2, 6])
def test_a_trend_counts_prepaid_devices_once_while_samples_are_on_their_way(
    open_books, since, late, running
):
    capacity = "accelerator,count,price,from,term\nH100-SXM,4,1,2026-01-01,1y\n"
    books = open_books(capacity=capacity, prices=ONE_DOLLAR, now=T0 + 6 * HOUR + 65)
    books.send(Host(team="ads").sample(6 * HOUR + 60, [gpu(n) for n in range(running)]))
    books.settle()
    books.now += late - 5
    source = LedgerSource(books.ledger, books.settings.tables())
    whole = trend(source, Request(since, by=()), 0)
    at_end = whole.edges.index(T0 + 6 * HOUR)
    first, *later = whole.values("devices")[at_end:]
    assert (first, later) == (approx(max(4, running)), approx([4] * len(later)))
    teams = trend(source, Request(since, by=("team",)), 0, whole).rows[at_end]
    assert teams["ads",]["devices"] == approx(running)
    assert sum(each["devices"] for each in teams.values()) == approx(first)
