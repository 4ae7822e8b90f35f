"""The tables, judged by what the cost function makes of them."""

import re
from datetime import datetime

import pytest

from fleet_core.errors import InputError
from fleet_cost.pricing import price_period, price_silence
from fleet_cost.tables import ApiPrice
from fleet_cost.tables.explain import quote, rate
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import Site
from fleet_cost.usage import Series, Usage, total
from tests.support.processes import REPO

H100 = Series("gpu-01", "ams1", accelerator="NVIDIA H100 80GB HBM3", host_devices=8)


def at(date):
    return int(datetime.fromisoformat(f"{date}T00:00Z").timestamp())


def hourly(tables, series=H100, date="2026-03-01"):
    return Tariffs(tables.terms).of(series, at(date)).hourly


def cost(books):
    return sum(total(books.values())[:3])


def test_without_tables_there_are_list_prices_in_dollars_only(load):
    assert hourly(load()) == pytest.approx(8.9706)
    assert hourly(load(sites="site,provider\nams1,Crusoe\n")) == 3.9
    assert hourly(load("eur")) is None
    assert hourly(load(), H100._replace(accelerator="Mystery")) is None


def test_the_most_specific_row_wins_and_then_the_latest(load):
    tables = load(
        prices="accelerator,price,per,from,until,site,host\n"
        "*,1,device-hour,\n"
        "h100 sxm,2,GPU-hour,2026-01-01\n"
        "H100-SXM,3,device-hour,2026-04-01,2026-05-01\n"
        "H100-SXM,4,device-hour,,,fra1\n"
        ",40,host-hour,,,,gpu-09\n"
        "L4,730,device-month\n"
    )
    dates = ("2025-12-31", "2026-01-01", "2026-04-30", "2026-05-01")
    assert [hourly(tables, date=date) for date in dates] == [1, 2, 3, 2]
    assert hourly(tables, H100._replace(site="fra1")) == 4
    assert hourly(tables, H100._replace(site="fra1", host="gpu-09")) == 5
    assert hourly(tables, H100._replace(accelerator="NVIDIA L4")) == 1


def test_overheads_add_to_the_price(load):
    tables = load(
        prices="accelerator,price,per,overhead\n"
        "H100-SXM,2,device-hour,\n,10%,percent,support\n,4,host-hour,network\n"
    )
    assert hourly(tables) == pytest.approx(2 * 1.1 + 4 / 8)


def test_a_name_outside_the_catalogue_is_priced_in_any_case_and_pointed_out(load):
    tables = load(
        prices="accelerator,price,per,from\nRTX 4090,0.5,device-hour,\n"
        "rtx 4090,0.4,device-hour,2026-01-01\nH100-SMX,2,device-hour,\n"
    )
    assert hourly(tables, H100._replace(accelerator="Rtx 4090")) == 0.4
    assert "line 4: 'H100-SMX' is not in the catalogue" in tables.warnings[-1]
    assert "did you mean H100-SXM" in tables.warnings[-1]


def test_a_repeated_row_is_no_conflict(load):
    rows = "H100-SXM,2,device-hour\nNVIDIA H100 80GB HBM3,$2.00,device-hour\n"
    assert len(load(prices="accelerator,price,per\n" + rows).terms.prices) == 1


def test_a_commitment_is_billed_for_its_term_with_nothing_reporting(load):
    tables = load(capacity="accelerator,count,from,term,price\nH100-SXM,16,2026-01-31,1 month,2\n")
    books = price_silence(Tariffs(tables.terms), at("2026-01-01"), at("2027-01-01"))
    assert cost(books) == pytest.approx(16 * 2 * 28 * 24)


def test_a_purchase_is_spread_over_its_life_and_hosting_goes_on(load):
    tables = load(
        capacity="accelerator,count,from,purchase_price,life_years,hosting_per_month,site\n"
        'H100-SXM,8,2026-01-01,"$30,000.00",3,73,ams1\n',
        sites="site,pue,price_per_kwh\n*,1.5,\nams1,,0.20\n",
    )
    tariffs, start, end = Tariffs(tables.terms), at("2026-01-01"), at("2030-01-01")
    hosting = 8 * 0.1 * (end - start) / 3600
    assert cost(price_silence(tariffs, start, end)) == pytest.approx(8 * 30_000 + hosting)
    usage = Usage(busy_s=8 * 3600, measured_j=4 * 3.6e6, measured_s=8 * 3600)
    paid_off = price_period(tariffs, end, end + 3600, [(H100, usage)])
    assert cost(paid_off) == pytest.approx(8 * 0.1 + 4 * 1.5 * 0.20)


def test_a_host_changes_team_without_rewriting_the_past(load):
    tables = load(hosts="host,site,rack,team,from\ngpu-01,,r1,ads,\ngpu-01,,r1,search,2026-03-01\n")
    tariffs = Tariffs(tables.terms)
    before, after = (tariffs.of(H100, at("2026-03-01") + step).account for step in (-1, 0))
    assert (before.team, after.team, after.site) == ("ads", "search", "ams1")


def test_racks_sites_budgets_and_hosted_prices(load):
    tables = load(
        "EUR",
        racks="rack,budget_watts,site\nr1,30 kW,\nr1,20000,fra1\n",
        sites="site;provider;pue;tariff;grid intensity\nams1;Google;1,2;0,25 €;300\n",
        budgets="Team,Monthly budget\nsearch,€50000\n",
        api_prices="model,input_per_million,output_per_million\nLlama-70B,0.6,0.9\n*,1,2\n",
    )
    assert [tables.rack_budget(*key) for key in (("ams1", "r1"), ("fra1", "r1"), ("", "r2"))] == [
        30_000,
        20_000,
        None,
    ]
    assert tables.terms.sites == {
        "ams1": Site(provider="gcp", pue=1.2, price_per_kwh=0.25, carbon_g_per_kwh=300)
    }
    assert tables.budgets == {"search": 50_000}
    assert tables.api_price("meta/llama-70b") == ApiPrice(0.6, 0.9)
    assert tables.api_price("other") == ApiPrice(1, 2)


PRICES = "accelerator,price,per,from,until,host,plan\n"
CAPACITY = "accelerator,count,from,until,term,price,purchase_price,life\n"


@pytest.mark.parametrize(
    ("table", "text", "message"),
    [
        (
            "prices",
            PRICES + "L4,1,device-hour\nNVIDIA L4,2,device-hour",
            "3: conflicts with line 2",
        ),
        (
            "prices",
            PRICES + "L4,1,device-hour,2026-01-01,2026-06-01\nL4,2,device-hour,2026-03-01",
            "3: conflicts with line 2 .* end one",
        ),
        ("prices", PRICES + "L4,1,", "2: per has no value"),
        ("prices", PRICES + "L4,1,hour", "2: per 'hour' is not one of device-hour"),
        ("prices", PRICES + "L4,,device-hour", "2: price has no value"),
        ("prices", PRICES + ",1,device-hour", "2: accelerator is empty"),
        ("prices", PRICES + "L4,5,percent", "2: only an overhead"),
        ("prices", PRICES + "L4,5%,device-hour", "2: price '5%' is a percentage"),
        ("prices", PRICES + "L4,5/h,device-month", "2: price '5/h' is hourly"),
        ("prices", PRICES + "L4,1,device-hour,2026-02-01,2026-01-01", "2: until .* not after"),
        ("prices", PRICES + "L4,1,device-hour,,,gpu-*", "2: host .* is a pattern"),
        ("prices", PRICES + "L4,1,device-hour,,,,list", "2: plan 'list' is not one of"),
        ("capacity", CAPACITY + "L4,8,,,1y,1", "2: from has no value"),
        ("capacity", CAPACITY + "L4,8,2026-01-01,,,1", "2: a commitment needs an end"),
        ("capacity", CAPACITY + "L4,8,2026-01-01,,3,1", "2: term '3' has no unit"),
        ("capacity", CAPACITY + "L4,8,2026-01-01,2026-12-31,1y,1", "2: term and until"),
        ("capacity", CAPACITY + "L4,8,2026-01-01,,1y,1,9000,3y", "2: give either"),
        ("capacity", CAPACITY + "L4,8,2026-01-01,,,,9000", "2: life has no value"),
        ("capacity", CAPACITY + "L4,0,2026-01-01,,1y,1", "2: count '0' must be at least 1"),
        ("capacity", CAPACITY + "*,8,2026-01-01,,1y,1", "2: accelerator .* of one kind"),
        ("hosts", "host,team\na,ads\na,search", "3: conflicts with line 2"),
        ("racks", "rack,budget_watts\nr1,9000\nr1,8000", "3: conflicts with line 2"),
        ("racks", "rack,budget_watts\nr1,0", "2: budget_watts '0' is out of range"),
        ("sites", "site,pue\nams1,0.3", "2: pue '0.3' is out of range"),
        ("budgets", "team,monthly_budget\nads,£5", "2: monthly_budget '£5' is in £"),
        ("budgets", "team,monthly_budget\nads,5\nAds,6", "3: conflicts with line 2"),
        ("budgets", "team,monthly_budget\n*,5", "2: team .* a budget is one team's"),
    ],
)
def test_a_fault_is_refused_with_its_line(load, table, text, message):
    with pytest.raises(InputError, match=f"{table}.csv: line {message}"):
        load(**{table: text})


@pytest.mark.parametrize(
    ("table", "text", "warning"),
    [
        (
            "prices",
            PRICES + "L4,1,device-hour,,2026-03-31\nL4,2,device-hour,2026-04-01",
            "a day lies between",
        ),
        ("prices", PRICES + "L4,1,device-hour,2026-04-01T10:05Z", "effect at 2026-04-01T10:15"),
        ("capacity", CAPACITY + "L4,8,2026-01-01,,1y,1\n" * 2, "both are billed"),
        ("capacity", CAPACITY + "L4,8,2026-01-01,,,,9000,3y", "electricity is left out"),
        ("racks", "rack,budget_watts\nr1,30", "write 30 kW"),
        ("sites", "site,provider\nams1,asw", "list prices are the median"),
    ],
)
def test_a_likely_slip_is_pointed_out(load, table, text, warning):
    (said,) = load(**{table: text}).warnings
    assert warning in said


def test_a_price_is_explained_from_its_rows(load):
    tables = load(
        prices="accelerator,price,per,site,overhead\nH100-SXM,3,device-hour\n"
        "H100-SXM,20,host-hour,ams1\n,5,percent,,support\n",
        capacity="accelerator,count,from,term,price\nH100-SXM,4,2026-01-01,1y,1.375\n",
    )
    explained = quote(Tariffs(tables.terms), tables.catalogue, H100, 8, at("2026-03-01"))
    assert (explained.plan, explained.source) == ("committed", "capacity.csv line 2")
    assert explained.per_device_hour == pytest.approx(1.375 * 1.05)
    assert explained.why.split("; ") == [
        "capacity.csv line 2 covers 4 committed devices at $1.375",
        "beyond that, prices.csv line 3, for H100-SXM at ams1: $20.00 a host-hour over 8 devices",
        "it outranks prices.csv line 2",
        "plus support, 5% (prices.csv line 4)",
    ]


def test_a_rate_keeps_the_digits_that_it_has():
    assert [rate(each, "EUR") for each in (2.5, 0.8048, 1 / 3)] == ["€2.50", "€0.8048", "€0.3333"]


def test_the_manuals_examples_load_without_a_warning(load):
    manual = (REPO / "docs/prices.md").read_text()
    prices, capacity, catalogue = re.findall(r"```csv\n(.*?)```", manual, re.DOTALL)
    sites = "site,price_per_kwh\n*,0.2\n"
    tables = load(prices=prices, capacity=capacity, catalogue=catalogue, sites=sites)
    assert not tables.warnings
    assert hourly(tables) == pytest.approx(2.5 * 1.08 + 150 / 730 / 8)
