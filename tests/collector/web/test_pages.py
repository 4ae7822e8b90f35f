"""What pages say, where no browser is needed to tell."""

import csv
import html
import json
import os
import re
import time
from urllib.parse import parse_qsl, urlsplit

import pytest
from pytest import approx

from fleet_collector.web import parameters
from fleet_collector.web.server import QUESTIONS
from fleet_core.errors import InputError
from tests.collector.web.test_latest_advice import as_if_it_took
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Books, Host, gpu, price_list, serving
from tests.support.web import SCRIPT, small_fleet


def shown(books, address):
    to = urlsplit(f"/{address}")
    (kind,) = (each for each in QUESTIONS if (each.method, each.path) == ("GET", to.path))
    question = parameters.from_query(kind, parse_qsl(to.query))
    return question.answer(books.settings, books.now).body.decode()


def charts(page):
    return [json.loads(html.unescape(each)) for each in re.findall('data-chart="([^"]+)"', page)]


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Three archived days. Host a's utilization follows the hour, and b stops after the first."""
    with Books(tmp_path_factory.mktemp("days"), now=T0 + 8 * DAY, prices=ONE_DOLLAR) as books:
        a, b = Host("a", start=T0), Host("b", start=T0)
        for hour in range(72):
            books.send(a.sample(HOUR, [gpu(0, hour / 100, owner=0)], [serving(team="search")]))
        books.send(b.sample(DAY, [gpu(owner=0)], [serving(team="ads")]))
        books.settle()
        # A later day ends their sums by the hour, so that only the files have those.
        books.send(Host("c", start=T0 + 7 * DAY).sample(HOUR, [gpu()]))
        assert books.archive()
        yield books


def test_a_hosts_chart_has_each_step_of_its_archived_days(days):
    spend, use, *_ = charts(shown(days, "host?host=a&since=8d&until=5d&tz=Asia/Tokyo"))
    assert spend["x"] == list(range(T0, T0 + 3 * DAY, HOUR))
    assert spend["totals"] == ["$1.00"] * 72
    assert use["series"][0]["values"] == approx([hour / 100 for hour in range(72)])


def test_the_total_of_a_step_that_has_no_price_is_unknown(tmp_path):
    with Books(tmp_path, prices=price_list("H100-SXM,1,device-hour")) as books:
        host = Host(start=books.now - 1800)
        books.send(host.sample(900, [gpu()]), host.sample(900, [gpu(name="Mystery 9000")]))
        (spend,) = charts(shown(books, ""))
    assert spend["totals"] == ["$0.25", "unknown"]


def test_the_row_of_a_day_that_the_range_cuts_leads_to_the_same_spend(days):
    view = "explore?since=180h&until=126h&by=day&tz=Asia/Tokyo"
    links = re.findall(r'<th scope="row" class="name"><a href="([^"]+)', shown(days, view))

    def costs(address):
        rows = csv.DictReader(shown(days, f"{address}&format=csv").splitlines())
        return [float(row["cost"]) for row in rows]

    assert [sum(costs(html.unescape(link))) for link in links] == approx(costs(view))
    assert sum(costs(view)) == approx(54 + 12)


def test_a_table_is_sorted_only_by_what_has_an_order(fleet):
    with pytest.raises(InputError, match="sort: use one of host, state"):
        shown(fleet, "health?sort=labels&format=csv")


def test_a_table_is_parsed_again_only_once_it_has_changed(tmp_path):
    with Books(tmp_path, prices=ONE_DOLLAR) as books:
        settings, prices = books.settings, books.settings.prices
        os.utime(prices, (time.time() + 60,) * 2)
        assert settings.tables() is not settings.tables()  # it may change again in the same tick
        os.utime(prices, (T0, T0))
        first = settings.tables()
        assert settings.model_copy().tables() is first
        prices.with_name("new").write_text(ONE_DOLLAR.replace(",1,", ",2,"))
        os.utime(prices.with_name("new").replace(prices), (T0, T0))  # the same size and time
        assert [each.terms.prices[0].amount for each in (first, settings.tables())] == [1, 2]
        assert settings.model_copy(update={"currency": "EUR"}).tables().terms.currency == "EUR"
        prices.unlink()
        with pytest.raises(InputError, match=r"prices\.csv"):
            settings.tables()


def test_old_advice_has_its_time_wherever_it_is_shown(tmp_path):
    with small_fleet(tmp_path) as books:
        views = ("", "workload?workload=chat", f"workload?workload={SCRIPT}")
        assert not any("Worked out at" in shown(books, view) for view in views)
        as_if_it_took(books, 5)
        books.now += 300
        assert all("Worked out at" in shown(books, view) for view in views)
