"""Explanations from the ledger, which agree with the report."""

import pytest
from pytest import approx

from fleet_collector.alerting import slow
from fleet_collector.views import waterfall
from fleet_collector.web.finance_questions import AskExplanation
from fleet_core.errors import InputError
from fleet_rules.kinds.unusual_spend import UnusualSpend
from tests.collector.closing.months import APRIL_3, LATE_IS_FINE, close, take
from tests.collector.planning.fleets import book, run
from tests.collector.web.test_commands import run as command
from tests.support.books import DAY, ONE_DOLLAR, T0, Books, Host, at, gpu, price_list
from tests.support.web import SCRIPT

FIRST, SECOND, BOTH = range(24), range(24, 48), range(48)
TUESDAY = {"since": "2026-03-03", "until": "2026-03-04"}


def explain(books, **options):
    return AskExplanation(**options).answer(books.settings, books.now)


def amounts(change):
    return {cause.kind: cause.amount for cause in change.causes if cause.amount}


@pytest.fixture(scope="module")
def two_days(tmp_path_factory):
    """Chat doubles as H100s go from $4 to $5, one workload replaces another, and L4s go unused."""
    with Books(
        tmp_path_factory.mktemp("explain"),
        now=T0 + 3 * DAY,
        prices=price_list("H100-SXM,4,device-hour", "H100-SXM,5,device-hour,2026-03-03"),
        capacity="accelerator,count,price,from,term\nL4,2,1,2026-03-02,1y\n",
    ) as books:
        yield book(
            books,
            run("chat", 1, FIRST, team="search", work=(4e6, 1e6, 10)),
            run("chat", 2, SECOND, host="larger", team="search", busy=45, work=(2e6, 5e5, 5)),
            run("old", 2, FIRST, team="ads", chip="L4"),
            run(SCRIPT, 1, SECOND, team="lab", host="new"),
            run("odd", 1, BOTH, team="lab", chip="Mystery-9"),
        )


def test_each_cause_is_named_and_the_figures_are_the_reports(two_days):
    found, total = explain(two_days, **TUESDAY), two_days.total(**TUESDAY)
    assert amounts(found) == approx(
        {"volume": 96, "price": 48, "new_workloads": 120}
        | {"ended_workloads": -48, "unused_commitment": 48}
    )
    assert (found.before, found.after) == approx((total["previous_cost"], total["cost"]))
    assert found.token_cost.after == approx(total["serving_cost_per_million_output_tokens"])
    assert amounts(found.token_cost) == approx({"price": 18, "utilization": 54})
    assert "leaves out 24 device-hours that have no price (Mystery-9)" in found.notes[0]


@pytest.mark.parametrize("by", [("team",), ("host",), ("accelerator", "plan")])
def test_any_grouping_gives_the_same_causes_and_rows_that_add_up(two_days, by):
    found = explain(two_days, **TUESDAY, by=by)
    assert amounts(found) == approx(amounts(explain(two_days, **TUESDAY)))
    assert sum(row.change for row in found.rows) == approx(found.change)
    for row in found.rows:
        alone = explain(two_days, **TUESDAY, where=tuple(map("=".join, row.group.items())))
        assert amounts(row) == approx(amounts(alone))
        assert sum(amounts(row).values()) == approx(row.change)


@pytest.mark.parametrize(
    ("since", "until", "change", "note"),
    [
        ("2026-03-02", "2026-03-03", 144, "No device reported in the earlier period"),
        ("2026-03-04", "2026-03-05", -360, "No device reported in this period"),
    ],
)
def test_a_period_without_data_is_no_change_in_volume(two_days, since, until, change, note):
    found = explain(two_days, since=since, until=until)
    assert amounts(found) == approx({"missing_data": change})
    assert any(note in each for each in found.notes)


def test_the_terminal_fits_80_columns_and_the_page_keeps_names_as_text(two_days, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    words = ("explain", "-c", two_days.config, "--since", "2026-03-03", "--until", "2026-03-04")
    text = command(*words).stdout
    assert "Spend rose by $264.00 (183%), from $144.00 to $408.00." in text
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    command(*words, "-o", page := two_days.folder / "why.html")
    assert "&lt;script&gt;" in page.read_text()
    assert "<script>" not in page.read_text()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"by": ("day",)}, "choose the periods"),
        ({"by": ("teem",)}, "team"),
        ({"month": "March"}, "write it like 2026-03"),
        ({"month": "2026-03", "since": "1d"}, "not both"),
        ({"month": "2027-03"}, "has passed"),
        ({"previous_since": "2d"}, "give both"),
        ({"previous_since": "1d", "previous_until": "2d"}, "--previous-since .* before"),
    ],
)
def test_bad_options_are_refused(two_days, options, error):
    with pytest.raises(InputError, match=error):
        explain(two_days, **options)


def test_a_month_is_compared_with_the_calendar_month_before(open_books):
    prices = price_list("H100-SXM,1,device-hour", "H100-SXM,1000,device-calendar-month,,,flat")
    start = at("2026-02-01T00:00")
    books = open_books(prices=prices, now=at("2026-04-01T12:00"), toml=LATE_IS_FINE)
    hosts = [Host(site, site=site, start=start) for site in ("hourly", "flat")]
    books.send(*(host.sample(DAY) for host in hosts for _ in range(59)))
    books.settle()
    found = explain(books, month="2026-03", by=("site",))
    assert waterfall.title(found) == "March 2026 against February 2026 (UTC)"
    assert (found.before, amounts(found)) == (approx(1000 + 672), approx({"calendar": 72}))


def test_a_period_in_progress_or_with_part_of_its_data_is_compared_like_for_like(open_books):
    books = book(open_books(prices=ONE_DOLLAR, now=T0 + 2.5 * DAY), run("a", 1, range(12, 60)))
    assert amounts(explain(books, **TUESDAY)) == approx({"missing_data": 12})
    today = explain(books, since="2026-03-04", until="2026-03-05")
    assert (today.before, today.after, amounts(today)) == (approx(12), approx(12), {})


def test_late_data_for_a_closed_month_is_an_adjustment_in_the_open_one(open_books):
    books = open_books(prices=ONE_DOLLAR, now=APRIL_3)
    take(books, *((f"2026-0{n}-02T10:00", "h1", "x", "a", 50) for n in (3, 4)))
    close(books)
    take(books, ("2026-03-02T10:00", "h2", "y", "b", 50))
    books.now = at("2026-05-02T00:00")
    found = explain(books, month="2026-04")
    assert (found.before, found.after) == approx((1, 2))
    assert amounts(found) == approx({"adjustments": 1})
    assert (found.rows[0].group, found.rows[0].change) == ({"team": "y"}, approx(1))


def test_a_hosts_own_commitment_costs_the_same_through_a_day_without_data(open_books):
    capacity = "accelerator,count,price,from,term,host\nH100-SXM,1,2,2026-01-01,1y,a\n"
    books = open_books(capacity=capacity, now=T0 + 5 * DAY)
    book(books, run("", 1, range(72), host="a"))
    found = explain(books, since="2026-03-04", until="2026-03-06")
    assert (found.after, amounts(found)) == (approx(96), {})


def test_the_rule_judges_each_team_by_itself_and_carries_the_explanation(open_books):
    books = open_books(prices=ONE_DOLLAR, now=T0 + 15.5 * DAY, toml=LATE_IS_FINE)
    for team, last in (("steady", 1), ("grown", 8)):
        host = Host(team, team=team)
        books.send(*(host.sample(DAY, map(gpu, range(n))) for n in [1] * 14 + [last]))
    books.settle()
    rule = UnusualSpend(name="ByTeam", per=("team",))
    asked = slow.SlowQuery(
        rule, books.ledger, books.settings.tables(), books.settings, 0, books.now
    )
    (subject,) = [each for each in slow.answer(asked).subjects if rule.judge(each, None)]
    assert rule.describe(subject, "USD").summary == (
        "team grown spent $192.00 on Monday 2026-03-16, $168.00 more than on the dearest recent "
        "Monday, 2026-03-09. More device-hours added $168.00."
    )
