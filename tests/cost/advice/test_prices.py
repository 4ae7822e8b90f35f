"""Prices and terms, as they bear on a verdict. An H100 costs $4 an hour."""

import pytest
from pytest import approx

from fleet_cost.advice.verdicts import add_up
from tests.cost.advice.fleets import Served, advise, option

H100, H200 = "H100-SXM", "H200"
CAPACITY = "accelerator,count,from,until,price\nH100-SXM,{},{},2027-03-01,2.6\n"
STEADY = {"load": lambda n: 0.8, "model": "house"}
CANARY = Served("canary", H200, 8, 1800, site="lab", **STEADY)


@pytest.mark.parametrize("policy", [{}, {"commitment_discount": "35%"}])
@pytest.mark.parametrize("price", [4.4, 9])
def test_the_verdict_flips_at_the_price_that_is_named(tmp_path, price, policy):
    def told(price):
        served = [Served("chat", H100, 32, 1000, **STEADY), CANARY]
        return advise(tmp_path, served, {H100: 4, H200: price}, **policy)["chat"]

    advice = told(price)
    flip = advice.contender.verdict_flips_at_price
    assert told(0.995 * flip).verdict == "migrate"
    assert told(1.005 * flip).verdict == ("commit" if policy else "bake-off")
    assert told(1.005 * flip).move is None
    assert f"${flip:.2f} a device-hour" in advice.would_change[0]
    assert all(offer.as_of for offer in advice.contender.list_prices)


@pytest.mark.parametrize(
    ("price", "reason"),
    [(7.2, "it may save something, but more likely saves nothing"), (9, "it saves nothing")],
)
def test_saving_nothing_is_said_only_of_the_whole_range(tmp_path, price, reason):
    served = [Served("chat", H100, 32, 1000, **STEADY), CANARY]
    assert advise(tmp_path, served, {H100: 4, H200: price})["chat"].contender.reason == reason


def test_what_is_freed_comes_off_the_on_demand_price(tmp_path):
    served = [Served("chat", H100, 32, 1000, lambda n: 0.5)]
    tables = {"capacity": CAPACITY.format(16, "2026-01-01")}
    advised = advise(tmp_path, served, {H100: 4}, tables=tables)["chat"].advised
    assert (advised.devices, advised.monthly_saving) == (22, approx(10 * 4 * 730))


@pytest.mark.parametrize(("other_load", "freed"), [(0.8, 20), (0.1, 32)])
def test_a_shared_commitment_is_reused_but_never_given_up(tmp_path, other_load, freed):
    """Half of 64 devices are committed, so 32 at most can leave the bill."""
    served = [
        Served("a", H100, 32, 1000, lambda n: 0.26, model="Llama-3.1-70B-FP8"),
        Served("b", H100, 32, 1000, lambda n: other_load, model="house"),
    ]
    tables = {"capacity": CAPACITY.format(32, "2026-01-01")}
    fleet = advise(tmp_path, served, {H100: 4}, tables=tables)
    assert add_up(list(fleet.values())).monthly_saving == approx(freed * 4 * 730)


def test_a_term_that_is_signed_for_is_not_advised_again(tmp_path):
    served = [Served("chat", H100, 32, 1000, **STEADY)]
    tables = {"capacity": CAPACITY.format(24, "2026-07-01")}
    advice = advise(tmp_path, served, {H100: 4}, tables=tables, commitment_discount="35%")["chat"]
    assert advice.advised.devices == 8


def test_idle_devices_go_before_any_are_committed_to(tmp_path):
    served = [Served("chat", H100, 32, 1000, lambda n: 0.5)]
    advice = advise(tmp_path, served, {H100: 4}, commitment_discount="35%")["chat"]
    assert advice.advised.label == "22 x H100-SXM, then commit to 22"
    assert advice.advised.monthly_cost == approx(22 * 2.6 * 730)
    assert option(advice, H100, "commit").standing == "rejected"
