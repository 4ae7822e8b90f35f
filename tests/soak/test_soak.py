"""The soak's short form: each kind of fault once, and each daemon and server killed."""

import pytest

from tests.soak import faults
from tests.soak.faults import Fault
from tests.soak.run import soak

SHORT = [
    (faults.second_agent, "twinned"),
    (faults.set_clock, "cramped"),
    (faults.cut, "steady"),
    (faults.fill_disk, "cramped"),
    (faults.kill, "influxdb"),
    (faults.clock_forward, "steady"),
    (faults.kill, "steady"),
    (faults.kill, "collector"),
    (faults.corrupt_spool, "damaged"),
    (faults.freeze, "cramped"),
    (faults.limit_files, "influxdb"),
    (faults.fill_disk, "collector"),
    (faults.kill, "broker"),
    (faults.clock_back, "steady"),
    (faults.cut, "influxdb"),
    (faults.freeze, "collector"),
    (faults.clock_back, "collector"),
]
# These choose a step of an hour, and a spool that is overwritten whole.
SEEDS = {faults.clock_forward: 5, faults.clock_back: 5, faults.corrupt_spool: 1}


@pytest.mark.timeout(420)
def test_the_books_equal_the_truth_after_every_kind_of_fault(tmp_path):
    assert {action for action, _ in SHORT} == faults.FAULTS.keys()
    plan = [Fault(action, target, 2.5, 1.2, SEEDS.get(action, 0)) for action, target in SHORT]
    # Other tests share the cores. Two hosts' tokens and joules must be exact all the same.
    outcome = soak(tmp_path, plan, skew=2.0)
    assert outcome.passed, str(outcome)
    assert all(line.truth > 0 for line in outcome.lines)
    assert outcome.refused_writes > 0
    assert outcome.dropped["damaged"]["spool_files_corrupt"] == 1
    assert outcome.counters["redated_samples"] > 0
