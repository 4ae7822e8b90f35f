"""Advice at today's prices and terms. An H100 costs $4 an hour, or $2.60 if committed."""

import pytest
from pytest import approx

from fleet_core.units import format_time
from tests.cost.advice.fleets import PERIOD, START, Served, advise, daily

PRICES = {"H100-SXM": 4, "H200": 4.4}
QUIET = Served("chat", "H100-SXM", 32, 600, daily(0.2))


def at(period):
    return format_time(START + period * PERIOD)


def committed(count, first, last=40_000, chip="H100-SXM"):
    header = "accelerator,count,price,from,until\n"
    return {"capacity": f"{header}{chip},{count},2.6,{at(first)},{at(last)}\n"}


def right_size(advice):
    return next(each for each in advice.options if each.kind == "right-size")


@pytest.mark.parametrize(
    ("tables", "rate", "saved_devices"),
    [
        (committed(32, 72), 2.6, 0),
        (committed(32, 500), 4, 0),
        (committed(24, 500), 4, 8),
        (committed(32, -9000, 72), 4, 22),
    ],
    ids=["just begun", "signed", "partly signed", "just ended"],
)
def test_only_devices_under_no_term_to_come_are_cash(tmp_path, tables, rate, saved_devices):
    chat = advise(tmp_path, [QUIET], PRICES, tables=tables)["chat"]
    assert chat.monthly_cost == approx(32 * rate * 730)
    assert right_size(chat).monthly_saving == approx(saved_devices * 4 * 730, abs=0.01)


def test_a_workload_that_has_shrunk_to_its_commitment_has_no_cash_left(tmp_path):
    shrunk = Served("chat", "H100-SXM", lambda n: 32 if n < 72 else 16, 600, daily(0.1))
    chat = advise(tmp_path, [shrunk], PRICES, tables=committed(16, -9000))["chat"]
    assert (chat.monthly_cost, chat.advised) == (approx(16 * 2.6 * 730), None)


def test_a_move_is_weighed_against_a_price_that_has_just_been_cut(tmp_path):
    prices = f"accelerator,price,per,from\nH100-SXM,2,device-hour,{at(72)}\n"
    prices += "H100-SXM,4,device-hour,\nH200,4.4,device-hour,\n"
    fleet = [Served("chat", "H100-SXM", 32, 600), Served("canary", "H200", 2, 1080)]
    chat = advise(tmp_path, fleet, {}, tables={"prices": prices})["chat"]
    assert (chat.price, chat.verdict) == (approx(2), "stay")


def test_a_move_fills_an_unused_term_before_committing_to_more(tmp_path):
    fleet = [Served("chat", "H100-SXM", 32, 600), Served("canary", "H200", 2, 1080)]
    tables = committed(16, -9000, chip="H200")
    found = advise(tmp_path, fleet, PRICES, tables=tables, commitment_discount=0.35)
    assert found["chat"].advised.devices == 18
    assert sum(each.advised.committed_devices for each in found.values() if each.advised) == approx(
        4
    )


def test_a_workload_that_scales_itself_owes_its_commitment_in_quiet_hours(tmp_path):
    scaling = Served("chat", "H100-SXM", lambda n: 64 if n // 48 % 2 else 16, 600, lambda _: 0.3)
    chat = advise(tmp_path, [scaling], PRICES, periods=192, tables=committed(16, -9000))["chat"]
    # By day 19.2 busy devices and their headroom take 26. By night all 16 are owed.
    assert right_size(chat).monthly_saving == approx((64 - 26) / 2 * 4 * 730)


def test_a_small_saving_is_not_called_nothing(tmp_path):
    chat = advise(tmp_path, [Served("chat", "H100-SXM", 64, 600, daily(0.7))], PRICES)["chat"]
    option = right_size(chat)
    assert (option.devices, option.reason) == (62, "it saves under 10%")


def test_a_term_for_one_chip_does_not_hold_its_namesake(tmp_path):
    """`H200` is the SXM module, so its term pays for no H200 NVL."""
    quiet = Served("chat", "H200-NVL", 32, 600, daily(0.2))
    tables = committed(32, 500, chip="H200")
    chat = advise(tmp_path, [quiet], {"H200-NVL": 4}, tables=tables)["chat"]
    # 6.4 busy devices and their headroom take 9.
    assert right_size(chat).monthly_saving == approx((32 - 9) * 4 * 730)


def test_the_end_of_a_term_for_a_family_is_named(tmp_path):
    chat = advise(tmp_path, [QUIET], PRICES, tables=committed(32, -9000, chip="H100"))["chat"]
    assert any(f"their term ends ({at(40_000)[:10]})" in text for text in chat.would_change)
