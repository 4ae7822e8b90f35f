"""Power plans, from a pipeline's own history and on random racks."""

import shlex

import numpy as np
import pytest
from pytest import approx

from fleet_collector.web.alert_questions import AskRacks
from fleet_core.errors import InputError
from fleet_cost.catalogue import Accelerator
from fleet_cost.power_plans import HostDraw, RackDraw, on_each_host, plans
from fleetctl.power_plan_view import print_plans

RACKS = "rack,budget_watts\nr1,15000\nr2,30000\n"
CHIP = Accelerator(name="X", vendor="NVIDIA", tdp_watts=700)


@pytest.fixture
def fleet(collector):
    """Rack r1 draws 14 kW where 12 kW is its target. Rack r2 draws 7 kW of 24 kW."""
    c = collector("rules: []", racks=RACKS, interval=60)

    def trains(sample):
        sample.workloads[0].purpose = "training"

    loaded = {"power_watts": 600, "host_watts": 7000, "utilization": 1}
    c.add("a", rack="r1", workload="chat", **loaded)
    c.add("b; reboot", rack="r1", workload="pretrain", edit=trains, **loaded)
    c.add("c", rack="r2", workload="chat", **loaded)
    c.run("30m")
    c.alerting.settle()
    return lambda **options: AskRacks(**options).answer(c.settings, c.now + 1)


def test_a_rack_above_its_target_gets_caps_and_a_move(fleet, capsys):
    found = fleet(plan=True)
    full, roomy = found.racks
    by_kind = {plan.kind: plan for plan in full.plans}
    assert roomy.plans is None
    # 2,000 W must go: 250 W from each of 8 devices, or 125 W from each of 16.
    (training,), (everything,) = by_kind["cap_training"].caps, by_kind["cap"].caps
    assert (training.watts, training.hosts, everything.watts) == (350, ["b; reboot"], 475)
    assert by_kind["cap"].peak_watts == approx(12000)
    assert by_kind["cap"].throughput_loss_high == approx(125 / 530)
    assert by_kind["cap"].throughput_loss_low == approx(1 - (405 / 530) ** (1 / 3))
    assert by_kind["cap_training"].throughput_loss_high == approx(250 / 530 / 2)
    move = by_kind["move"]
    assert ([m.to_rack for m in move.moves], move.caps, move.peak_watts) == (["r2"], [], 7000)
    assert "add_hosts" not in by_kind
    print_plans(found, ())
    assert on_each_host(["b; reboot"], training.command) in capsys.readouterr().out
    assert "b; reboot" in shlex.split(on_each_host(["b; reboot", "a"], training.command))


def test_a_rack_with_room_takes_more_hosts_under_a_cap(fleet):
    _, roomy = fleet(rack=("R2",)).racks
    found = [(plan.added_hosts, [cap.watts for cap in plan.caps]) for plan in roomy.plans]
    # Four hosts draw 28 kW, so 32 devices shed 125 W each. Five would need 325 W.
    assert found == [(2, []), (3, [475]), (4, [325])]
    with pytest.raises(InputError, match="no rack is named 'r9'"):
        fleet(rack=("r9",))


def test_two_racks_are_not_both_given_the_same_room(collector):
    c = collector(
        "rules: []", racks="rack,budget_watts\nr1,15000\nr2,15000\nr3,20000\n", interval=60
    )
    for host, rack in zip("abcde", ("r1", "r1", "r2", "r2", "r3"), strict=True):
        c.add(host, rack=rack, workload="chat", power_watts=600, host_watts=7000, utilization=1)
    c.run("20m")
    c.alerting.settle()
    racks = AskRacks(plan=True).answer(c.settings, c.now + 1).racks
    moves = [move for rack in racks for plan in rack.plans or () for move in plan.moves]
    assert [move.to_rack for move in moves] == ["r3"]
    with pytest.raises(InputError, match="leave out --host-watts"):
        AskRacks(plan=True, host_watts=100).answer(c.settings, c.now + 1)


def test_a_host_arrives_with_its_bursts():
    one = np.ones(4)
    host = HostDraw("a", None, 8, False, 200 * one, one / 2, 3000 * one)
    rack = RackDraw("r", 24_000, 7000 * one, [host], host_peak_watts=7000)
    assert [(plan.added_hosts, plan.peak_watts) for plan in plans(rack, [])] == [(2, 21_000)]
    full = RackDraw("r", 6000, 7000 * one, [host], host_peak_watts=7000)
    assert plans(full, [RackDraw("other", 10_000, 5000 * one)]) == []


@pytest.mark.parametrize("seed", range(30))
def test_every_plan_keeps_every_rack_within_its_target_at_all_times(seed):
    rng = np.random.default_rng(seed)

    def rack(name, count):
        hosts = []
        for n in range(count):
            busy = rng.random(24)
            watts = 70 + 630 * busy
            hosts.append(HostDraw(f"{name}{n}", CHIP, 8, n == 0, watts, busy, 8 * watts + 2000))
        peaks = sum(host.wall_watts for host in hosts)
        return RackDraw(name, peaks.max() * rng.uniform(0.8, 1.6 if count < 4 else 1), peaks, hosts)

    full, others = rack("a", 5), [rack("b", 3), rack("c", 2)]
    found = plans(full, others)
    assert found
    for plan in (plan for plan in found if not plan.added_hosts):
        caps = {host: cap.watts for cap in plan.caps for host in cap.hosts}
        moved = {move.host: move.to_rack for move in plan.moves}
        staying = [host for host in full.hosts if host.name not in moved]
        draw = sum(8 * h.device_watts.clip(0, caps.get(h.name, 700)) + 2000 for h in staying)
        assert draw.max() == approx(plan.peak_watts)
        assert plan.peak_watts <= full.target_watts
        assert 0 <= plan.throughput_loss_low <= plan.throughput_loss_high < 1
        for other in (other for other in others if other.name in moved.values()):
            taken = sum(h.wall_watts for h in full.hosts if moved.get(h.name) == other.name)
            assert (other.peaks + taken).max() <= other.target_watts


def test_a_rack_that_has_room_for_one_host_is_given_no_second():
    steady = np.ones(4)
    hosts = [HostDraw(name, CHIP, 8, False, 600 * steady, steady, 7000 * steady) for name in "abcd"]
    full, other = RackDraw("r1", 18000, 28000 * steady, hosts), RackDraw("r2", 9000, 1000 * steady)
    (plan,) = (each for each in plans(full, [other]) if each.kind == "move")
    assert (len(plan.moves), [cap.watts for cap in plan.caps]) == (1, [475])
