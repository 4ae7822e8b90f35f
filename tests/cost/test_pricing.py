"""Who draws on a commitment, what makes a deployment, and the rate that alerts quote."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_cost.dated import DatedIndex
from fleet_cost.pricing import price_period
from fleet_cost.rates import Rates
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import Dated, Terms
from fleet_cost.usage import Series, Usage, merge

START = 1772323200  # 2026-03-01
HOUR = Usage(busy_s=3600)
PRICES = "accelerator,price,per,site,host,plan\nH100-SXM,4,device-hour\n"
POOL = "accelerator,count,from,term,price,site,host,plan\nH100-SXM,{},2026-01-01,1y,2,{}\n"


def gpu(host, **labels):
    return Series(host, "ams1", accelerator="H100-SXM", **labels)


def priced(tables, rows, by):
    books = price_period(Tariffs(tables.terms), START, START + 3600, rows)
    return merge((account.value(by), amounts) for account, amounts in books.items())


@pytest.mark.parametrize(
    ("price", "pool", "costs"),
    [
        (",b,spot", "", {"a": 2, "b": 1}),
        (",b,owned", "", {"a": 2, "b": 1}),
        (",b,committed", "", {"a": 3, "b": 1.5}),
        (",b,on-demand", "", {"a": 3, "b": 1.5}),
        (",b,spot", ",,owned", {"a": 2, "b": 1}),
        ("ams1,,spot", "", {"a": 1, "b": 1, "": 2}),
        ("ams1,,spot", ",a", {"a": 2, "b": 1}),
    ],
)
def test_only_devices_of_a_fitting_plan_draw_on_a_pool(load, price, pool, costs):
    tables = load(prices=f"{PRICES},1,device-hour,{price}", capacity=POOL.format(1, pool))
    found = priced(tables, [(gpu("a"), HOUR), (gpu("b"), HOUR)], "host")
    assert {host: amounts.cost for host, amounts in found.items()} == pytest.approx(costs)


TOKENS = Usage(output_tokens=1000, output_s=3600)
SERVING = TOKENS._replace(busy_s=3600)
CHAT = {"workload": "chat", "model": "llama", "purpose": "inference"}


def tenants(way):
    if way == "namespace":
        return [{"workload_labels": (("namespace", name),)} for name in "xy"]
    return [{way: name} for name in "xy"]


@pytest.mark.parametrize("way", ["team", "workload_team", "namespace"])
def test_namesakes_of_two_tenants_stay_apart(load, way):
    x, y = tenants(way)
    rows = [
        (gpu("a", workload="chat", purpose="training", **x), HOUR),
        (gpu("b", **CHAT, **y), SERVING),
    ]
    books = price_period(Tariffs(load().terms), START, START + 3600, rows)
    assert {(a.host, a.purpose, a.model, a.output) for a in books} == {
        ("a", "training", "", ""),
        ("b", "inference", "llama", "tokens"),
    }


@pytest.mark.parametrize("worker", [HOUR, SERVING])
@pytest.mark.parametrize("team", ["", "platform", "y"])
def test_a_frontend_on_any_teams_host_joins_its_workers(load, team, worker):
    rows = [
        (Series("front", "ams1", team=team, role="frontend", **CHAT), TOKENS),
        (gpu("a", team="x", workload="chat", purpose="training"), HOUR),
        (gpu("b", team="y", **CHAT), worker),
    ]
    found = priced(load(), rows, "team")
    assert {team: amounts.output_tokens for team, amounts in found.items()} == {"x": 0, "y": 1000}


def test_a_frontend_before_two_teams_is_shared_unless_it_is_another_teams_own(load):
    workers = [(gpu("a", team="x", **CHAT), HOUR), (gpu("b", team="y", **CHAT), Usage(3 * 3600))]

    def tokens(**own):
        front = (Series("front", "ams1", role="frontend", **CHAT, **own), TOKENS)
        return {t: a.output_tokens for t, a in priced(load(), [front, *workers], "team").items()}

    assert tokens() == {"x": 250, "y": 750}
    assert tokens(workload_team="x") == {"x": 1000, "y": 0}
    assert tokens(workload_team="z") == {"x": 0, "y": 0, "z": 1000}


def test_pricing_a_period_leaves_the_tariffs_as_they_were(load):
    tariffs = Tariffs(load(prices=PRICES, capacity=POOL.format(1, "")).terms)
    price_period(tariffs, START, START + 3600, [(gpu("a"), Usage(8 * 3600))])
    assert tariffs.of(gpu("a"), START).hourly == 2


@pytest.mark.parametrize("plan", ["committed", "owned"])
def test_the_running_rate_is_the_reports_with_overflow_and_electricity(load, plan):
    tables = load(
        prices=PRICES,
        capacity=POOL.format(2, f",,{plan}"),
        sites="site,price_per_kwh\n*,0.5\n",
    )
    usage = Usage(busy_s=7200, measured_j=3.6e6, measured_s=7200)
    tariffs, rates = Tariffs(tables.terms), Rates()
    a, b = (tariffs.of(gpu(host), START) for host in "ab")
    for host, tariff in (("a", a), ("b", b)):
        rates.note(host, [(tariff, usage)], 3600, START)
    reported = priced(tables, [(gpu("a"), usage), (gpu("b"), usage)], "host")["a"].cost / 2
    electricity = 0.25 * (plan == "owned")
    assert rates.hourly(a, usage) == pytest.approx(reported) == pytest.approx(3 + electricity / 2)
    rates.note("a", [(a, usage)], 3600, START + 3 * 3600)  # b has gone
    assert rates.hourly(a, usage) == pytest.approx(2 + electricity)


@given(st.lists(st.tuples(st.integers(0, 12), st.none() | st.integers(1, 8)), max_size=12))
def test_the_index_finds_exactly_the_rows_in_effect(spans):
    rows = [Dated(since=since, until=length and since + length) for since, length in spans]
    index = DatedIndex(rows, lambda _: "")
    for time in range(22):
        holding = [pair for pair in enumerate(rows) if pair[1].holds(time)]
        assert list(index.holding("", time)) == sorted(holding, key=lambda pair: -pair[1].since)


def test_terms_of_the_first_release_decode():
    stored = b'{"placements":[{"host":"a","team":"x"}],"prices":[{"amount":1}]}'
    terms = msgspec.json.decode(stored, type=Terms)
    assert Tariffs(terms).of(gpu("a"), START).account.team == "x"
    assert msgspec.json.decode(msgspec.json.encode(terms)) == msgspec.json.decode(stored)
