"""The soak's short form: most kinds of fault once, and each daemon and server killed."""

import pytest

from tests.soak import faults
from tests.soak.faults import Fault
from tests.soak.run import soak

SHORT = [
    (faults.second_agent, "twinned"),
    (faults.import_file, "books"),
    (faults.clone, "late"),
    (faults.clock_back, "collector"),
    (faults.long_step, "collector"),
    (faults.kill, "prometheus"),
    (faults.set_clock, "cramped"),
    (faults.cut, "late"),
    (faults.fill_disk, "cramped"),
    (faults.kill, "influxdb"),
    (faults.clock_forward, "late"),
    (faults.kill, "late"),
    (faults.close_or_reopen, "books"),
    (faults.archive, "books"),
    (faults.kill, "collector"),
    (faults.corrupt_spool, "damaged"),
    (faults.freeze, "cramped"),
    (faults.import_file, "books"),
    (faults.limit_files, "influxdb"),
    (faults.fill_disk, "collector"),
    (faults.kill, "broker"),
    (faults.clock_back, "late"),
    (faults.cut, "influxdb"),
    (faults.freeze, "collector"),
]
# These choose steps of an hour and of 200 days, and a spool that is overwritten whole.
SEEDS = {
    faults.clock_forward: 5,
    faults.clock_back: 5,
    faults.corrupt_spool: 1,
    faults.long_step: 0,
}


@pytest.mark.timeout(420)
def test_the_books_equal_the_truth_after_many_kinds_of_fault(tmp_path):
    plan = [Fault(*pair, 2.0, 0.5, SEEDS.get(pair[0], at)) for at, pair in enumerate(SHORT)]
    # Other tests share the cores. Two hosts' tokens and joules must be exact all the same.
    outcome = soak(tmp_path, plan, skew=2.0)
    assert outcome.passed, str(outcome)
    assert all(line.truth > 0 for line in outcome.lines)
    assert outcome.refused_writes > 0
    assert outcome.dropped["damaged"]["spool_files_corrupt"] == 1
    assert outcome.counters["redated_samples"] > 0
