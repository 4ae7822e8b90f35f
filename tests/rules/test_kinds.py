"""Verdicts and sentences at the edge of a rule's limit."""

import pytest

from fleet_core.messages import Device
from fleet_rules.fleet import Fleet
from fleet_rules.kinds.latency_target import LatencyTarget
from fleet_rules.kinds.threshold import Threshold
from fleet_rules.subjects import Identity
from fleet_rules.windows import Totals

WINDOW = 900


@pytest.fixture
def part():
    fleet = Fleet(lambda *_: None)
    fleet.set_windows([WINDOW])
    host = fleet.place("a", "", "", "")
    return fleet.add_part(host, Identity("", "", "chat", "H100-SXM", "", ""), 0)


@pytest.mark.parametrize(
    ("limit", "readings", "said"),
    [
        ({"above": 85}, (90, 82, 82), "device 0 is 90, over 85."),
        ({"above": 85}, (90, 86, 82), "device 0 is 90, over 85. 2 of 3 devices are."),
        ({"above": 85}, (70, 82, 70), "device 1 is 82, over 80, where it resolves."),
        ({"below": 10}, (12, 20, 20), "device 0 is 12, under 15, where it resolves."),
    ],
)
def test_a_threshold_calls_no_reading_past_its_limit_that_is_not(part, limit, readings, said):
    rule = Threshold(name="x", metric="temperature_celsius", hysteresis=5, **limit)
    part.devices = [Device(str(n), n, "", temperature_celsius=t) for n, t in enumerate(readings)]
    assert rule.describe(part, "USD").summary == f"chat on a: temperature_celsius on {said}"


@pytest.mark.parametrize("percent", [50, 80, 90, 95, 99])
def test_a_latency_target_that_is_exactly_met_does_not_fire(part, percent):
    rule = LatencyTarget(name="x", above="2s", quantile=f"{percent}%", window=WINDOW)
    workload = part.workload
    workload.last, workload.totals = WINDOW, Totals(seconds=WINDOW)
    for in_time, fires in ((percent, False), (percent - 1, True)):
        workload.latencies = {("ttft", (2.0, 4.0)): (in_time, 100 - in_time, 0)}
        assert rule.judge(workload, None) is fires
