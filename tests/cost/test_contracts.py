"""Terms that contracts have: an owner's own commitment, calendar months, discounts and credits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from fleet_core.errors import InputError
from fleet_cost.pricing import price_period, price_silence
from fleet_cost.sharing import apportion
from fleet_cost.tables.explain import quote
from fleet_cost.tariffs import Tariffs
from fleet_cost.usage import Usage, total
from tests.cost.test_pricing import HOUR, PRICES, START, gpu, priced
from tests.support.books import at

POOLS = "accelerator,count,from,term,price,site,team,exclusive,label_project\n"
OVERHEADS = "accelerator,price,per,overhead\nH100-SXM,4,device-hour,\n"
MONTHS = [at(f"2026-0{month}-01T00:00") for month in (1, 2, 3)]


@pytest.mark.parametrize(
    ("pools", "costs"),
    [
        (["1,2,,x,"], {"X": 3, "y": 3}),
        (["1,2,,x,no"], {"X": 3, "y": 3}),
        (["1,2,,x,yes"], {"X": 2, "y": 4}),
        (["2,2,,y,TRUE"], {"X": 4, "y": 4}),
        (["1,3,ams1,,", "1,2,,x,yes"], {"X": 2, "y": 3}),
        (["1,2,,,yes,atlas"], {"X": 4, "y": 2}),
    ],
)
def test_an_exclusive_commitment_is_its_owners_alone_and_first(load, pools, costs):
    rows = (row.split(",", 1) for row in pools)
    capacity = POOLS + "".join(f"H100-SXM,{count},2026-01-01,1y,{rest}\n" for count, rest in rows)
    used = [gpu("a", team="X"), gpu("b", team="y", labels=(("project", "atlas"),))]
    found = priced(load(prices=PRICES, capacity=capacity), [(s, HOUR) for s in used], "team")
    assert {team.casefold(): each.cost for team, each in found.items()} == approx(
        {team.casefold(): cost for team, cost in costs.items()}
    )


@pytest.mark.parametrize(
    ("per", "costs"),
    [("device-month", [101_917.81, 92_054.79]), ("GPU calendar month", [100_000, 100_000])],
)
def test_a_calendar_month_costs_the_same_whatever_its_length(load, per, costs):
    capacity = f"accelerator,count,from,term,price,per\nH100-SXM,100,2026-01-01,1y,1000,{per}\n"
    committed = Tariffs(load(capacity=capacity).terms)
    rented = Tariffs(load(prices=f"accelerator,price,per\nH100-SXM,1000,{per}\n").terms)
    for start, end, cost in zip(MONTHS, MONTHS[1:], costs, strict=False):
        used = [(gpu("a"), Usage(busy_s=100 * (end - start)))]
        for books in (price_silence(committed, start, end), price_period(rented, start, end, used)):
            assert total(books.values()).cost == approx(cost, abs=0.01)
    half = price_silence(committed, at("2026-01-31T00:00"), MONTHS[2])
    assert total(half.values()).cost == approx(costs[0] / 31 + costs[1], abs=0.01)


@pytest.mark.parametrize(
    ("rows", "cost", "why"),
    [
        (",-12,percent,discount", 3.52, "less discount, 12%"),
        (",-12%,percent,discount\n,2,percent,support", 3.6, "plus support, 2%"),
        (",-$0.25,device-hour,credit", 3.75, "less credit, $0.25 a device-hour"),
        (",744-,host-calendar-month,credit", 3, "$744.00 a host-calendar-month"),
        (",($5),device-hour,credit", 0, "less credit"),
    ],
)
def test_discounts_and_credits_lower_a_price_as_far_as_zero(load, rows, cost, why):
    tables = load(prices=f"{OVERHEADS}{rows}\n")
    assert priced(tables, [(gpu("a"), HOUR)], "host")["a"].cost == approx(cost)
    assert why in quote(Tariffs(tables.terms), tables.catalogue, gpu("a"), 1, START).why


def test_a_discount_lowers_what_is_prepaid_too(load):
    capacity = POOLS + "H100-SXM,1,2026-01-01,1y,2\n"
    tables = load(prices=f"{OVERHEADS},-50,percent,discount\n", capacity=capacity)
    books = priced(tables, [(gpu("a"), HOUR)], "host")["a"]
    assert (books.cost, books.prepaid_cost) == (1, 1)


RULES = "site,rule,team,weight\n"
SPLITS = "workload,team,percent\n"


@pytest.mark.parametrize(
    ("table", "text", "message"),
    [
        ("prices", f"{OVERHEADS}L4,-1,device-hour,\n", "line 3.*name in the overhead column"),
        ("prices", f"{OVERHEADS},-120,percent,discount\n", "over 100 percent"),
        ("capacity", POOLS + "H100-SXM,1,2026-01-01,1y,2,,,yes\n", "needs an owner"),
        ("capacity", POOLS + "H100-SXM,1,2026-01-01,1y,2,,x,maybe\n", "not one of yes, no"),
        ("sharing", RULES + "a,evenly,,\n", "not one of spend"),
        ("sharing", RULES + "a,spend,,\nA,central,,\n", "line 3.*conflicts with line 2"),
        ("sharing", RULES + "a,spend,x,1\n", "only the rule weights"),
        ("sharing", RULES + "a,weights,,1\n", "team.*has no value"),
        ("sharing", RULES + "a,weights,x,0\n", "weights are 0"),
        ("sharing", RULES + "a,weights,x,1\na,weights,X,2\n", "same payer as line 2"),
        ("splits", SPLITS + "chat,x,60\nChat,y,30\n", "add up to 90; make them 100"),
        ("splits", SPLITS + "chat,x,110\nchat,y,-10\n", "is negative"),
    ],
)
def test_a_row_that_cannot_be_meant_is_refused(load, table, text, message):
    with pytest.raises(InputError, match=message):
        load(**{table: text})


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=30))
def test_rounded_parts_add_up_and_none_is_a_whole_unit_off(amounts):
    parts = apportion(amounts, whole := round(sum(amounts)))
    assert sum(parts) == whole
    assert all(abs(part - amount) < 1 + 1e-5 for part, amount in zip(parts, amounts, strict=True))
