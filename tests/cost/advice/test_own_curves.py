"""What a workload's own history of load and latency says: its target, a schedule and a slice."""

import math
import random

import pytest
from pytest import approx

from fleet_cost.advice.bakeoffs import BakeoffRun
from fleet_cost.advice.capacity import Curve, LoadPoint
from fleet_cost.advice.slices import mig_profiles
from fleet_cost.catalogue import load_catalogue
from tests.cost.advice.fleets import Served, advise, daily, option, why_not

H100, H200 = "H100-SXM", "H200"
WEEK = 7 * 96
SMALL = "Llama-3.1-8B"


def queueing(load):
    return 0.02 / (1 - 0.8 * load)


def office(n):
    """Full from 08:00 to 18:00 on weekdays, else a quarter. The history starts on a Friday."""
    return 0.8 if 32 <= n % 96 < 72 and n // 96 not in (1, 2) else 0.2


def test_the_range_holds_80_percent_of_quarter_hours_at_loads_never_seen():
    noise = random.Random(1)

    def seen(load):
        return LoadPoint(load, None, None, queueing(load) * math.exp(noise.gauss(0, 0.1)))

    held = 0
    for _ in range(50):
        groups = [[seen(load / 10) for _ in range(9)] for load in (1, 3, 5, 7, 9)]
        medians = [sorted(group, key=lambda point: point.tpot)[4] for group in groups]
        fit = Curve(medians, 45, groups).fit("tpot")
        for load in (0.2, 0.4, 0.6, 0.8) * 5:
            held += fit.at(load).low <= seen(load).tpot <= fit.at(load).high
    assert 0.78 < held / 1000 < 0.9
    assert fit.at(2.0) is None


def test_the_target_is_todays_speed_unless_one_is_stated(tmp_path):
    def told(**wishes):
        served = [Served("chat", H100, 64, 1000, daily(0.3), tpot=queueing)]
        return advise(tmp_path, served, {H100: 2}, workloads=[wishes])["chat"]

    today = told()
    assert today.tpot_today_seconds == approx(queueing(0.3), rel=0.01)
    assert (today.tpot_target_seconds, today.ttft_target_seconds) == approx(
        (0.0289, 0.33), rel=0.01
    )
    assert today.verdict == "stay"
    assert "100ms for each further one, 26 x H100-SXM would do" in today.held_back[0]
    stated = told(tpot="100ms")
    assert (stated.advised.devices, stated.stated_targets) == (26, ("tpot",))
    assert stated.advised.latency is None  # over twice the highest load seen
    near = told(tpot="50ms").advised
    assert near.latency.tpot_seconds == approx(queueing(0.3 * 64 / near.devices), rel=0.01)


def test_a_cheaper_chip_that_is_slower_than_today_is_refused(tmp_path):
    served = [
        Served("chat", H100, 64, 1000, tpot=lambda load: 0.03),
        Served("canary", H200, 8, 2000, tpot=lambda load: 0.06),
    ]
    advice = advise(tmp_path, served, {H100: 4, H200: 4})["chat"]
    assert "33ms for each further one" in why_not(advice, H200)


@pytest.fixture
def weekly(tmp_path):
    def told(*more, periods=WEEK, **policy):
        served = [Served("chat", H100, 64, 1000, office, tpot=queueing), *more]
        return advise(tmp_path, served, {H100: 2, H200: 2}, periods=periods, **policy)["chat"]

    return told


def test_a_schedule_gives_up_the_quiet_hours_at_the_same_speed(weekly):
    advice = weekly()
    advised = advice.advised
    assert (advice.verdict, advised.kind) == ("right-size", "schedule")
    # 64 x 0.2 x 1.35 devices' worth, at the load of 0.84 that is 10% slower than today's peak.
    weekday = (22,) * 7 + (64,) * 11 + (22,) * 6
    assert advised.schedule == weekday * 5 + (22,) * 48
    assert advised.monthly_cost == approx(sum(advised.schedule) / 168 * 2 * 730)
    assert advised.monthly_saving_low < advised.monthly_saving < advised.monthly_saving_high
    assert advised.latency.tpot_seconds == approx(advice.tpot_today_seconds)


def test_a_schedule_needs_a_week_and_consent(weekly):
    assert "a week" in why_not(weekly(periods=200), "a schedule")
    assert weekly(workloads=[{"autoscaling": False}]).verdict == "stay"


def test_a_surge_that_came_once_is_no_pattern(tmp_path):
    served = [Served("chat", H100, 64, 1000, lambda n: 0.8 if n == 300 else 0.2)]
    assert advise(tmp_path, served, {H100: 2}, periods=WEEK)["chat"].verdict == "stay"


def test_prepaid_devices_are_owed_in_a_schedules_quiet_hours(weekly):
    capacity = f"accelerator,count,from,term,price\n{H100},48,2026-01-01,1y,1\n"
    advised = weekly(tables={"capacity": capacity}).advised
    assert advised.monthly_saving == approx(16 * 2 * 730 * 113 / 168)


def test_a_move_a_schedule_and_a_commitment_are_priced_together(weekly):
    canary = Served("canary", H200, 8, 2000, daily(0.95), tpot=queueing, site="lab")
    advice = weekly(canary, commitment_discount="35%")
    advised = advice.advised
    assert [action.kind for action in advised.actions] == ["move", "schedule", "commit"]
    assert (max(advised.schedule), min(advised.schedule), advised.committed_devices) == (32, 11, 11)
    assert advised.monthly_cost == approx((11 * 0.65 + 21 * 55 / 168) * 2 * 730)
    assert sum(action.monthly_saving for action in advised.actions) == approx(
        advised.monthly_saving
    )
    apart = [option(advice, H200), option(advice, H100, "schedule"), option(advice, H100, "commit")]
    assert advised.monthly_saving < sum(each.monthly_saving for each in apart)


@pytest.mark.parametrize(
    ("chip", "names"),
    [
        ("H100-SXM", "1g.10gb 2g.20gb 3g.40gb"),
        ("H200", "1g.18gb 2g.35gb 3g.71gb"),
        ("B200", "1g.23gb 2g.45gb 3g.90gb"),
        ("A30", "1g.6gb 2g.12gb"),
        ("L4", ""),
    ],
)
def test_mig_profiles_have_nvidias_names(chip, names):
    assert [each.name for each in mig_profiles(load_catalogue().get(chip))] == names.split()


def quiet(folder, runs=(), wishes=(), **fields):
    served = [Served("small", H100, 2, 1000, daily(0.05), **{"model": SMALL} | fields)]
    return advise(folder, served, {H100: 4}, runs=runs, workloads=wishes)["small"]


def test_a_small_workload_gets_the_smallest_slice_that_holds_it(tmp_path):
    slices = option(quiet(tmp_path), f"{H100} 2g.20gb", "slice")  # 16 GB of weights
    assert (slices.label, slices.standing) == (f"2 x 2g.20gb of {H100}", "promising")
    assert slices.monthly_cost == approx(2 / 3 * 4 * 730)
    assert "other work takes the rest" in slices.caveats[0]


def test_a_slice_must_hold_the_model_and_keep_its_speed(tmp_path):
    wishes = [{"chips_per_replica": 1}]
    unknown = quiet(tmp_path, wishes=wishes, model="house", memory=0.9)
    assert "fits the memory" in why_not(unknown, "a MIG slice")
    assert (
        quiet(tmp_path, wishes=wishes, model="house", memory=0.1).trial.label[:11] == "2 x 1g.10gb"
    )
    assert "may miss the latency target" in why_not(quiet(tmp_path, tpot=queueing), "a MIG slice")


def test_a_bake_off_on_a_slice_proves_it(tmp_path):
    levels = [(100, 0.01), (200, 0.015), (210, 0.03)]
    runs = [BakeoffRun(SMALL, f"{H100} 2g.20gb", 1, n, 1000, 250, 0.2, s, "") for n, s in levels]
    advice = quiet(tmp_path, runs, tpot=queueing)
    assert (advice.verdict, advice.advised.kind) == ("right-size", "slice")


@pytest.mark.parametrize(
    ("tpot", "caveat"),
    [(None, "latency was not measured"), (lambda _: 0.02, "times the load seen")],
)
def test_a_size_whose_speed_nothing_has_shown_says_so(tmp_path, tpot, caveat):
    chat = Served("chat", "H100-SXM", 32, 600, daily(0.2), tpot=tpot)
    advice = advise(tmp_path, [chat], {"H100-SXM": 4})["chat"]
    assert (advice.advised.devices, caveat in advice.summary) == (10, True)


def test_a_peak_that_misses_the_stated_target_is_not_hidden_by_a_schedule(tmp_path):
    chat = Served("chat", "H100-SXM", 64, 600, daily(0.6, 0.2), tpot=lambda load: 0.02 / (1 - load))
    wishes = [{"name": "chat", "tpot": "40ms"}]
    advice = advise(tmp_path, [chat], {"H100-SXM": 4}, periods=672, workloads=wishes)["chat"]
    assert advice.advised.latency.tpot_seconds == pytest.approx(0.05, rel=0.03)
    assert "misses the latency target at today's peak" in advice.summary
