"""Whole devices for a load."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_cost.advice.capacity import LoadPoint, Target, crossing
from fleet_cost.advice.sizing import Block, Shape, devices_for, like_for_like


@given(
    need=st.floats(0, 1000),
    ratio=st.floats(0.05, 5),
    headroom=st.floats(0, 1),
    spares=st.integers(0, 3),
    replica=st.sampled_from([1, 2, 4, 8]),
)
def test_a_size_is_whole_hosts_with_its_headroom_and_its_spares(
    need, ratio, headroom, spares, replica
):
    devices = devices_for(Block(1, need, headroom, spares, 0), ratio, Shape(replica, 8))
    assert devices % 8 == 0
    assert devices * ratio >= need * (1 + headroom) - 1e-3
    assert (devices - spares * replica) * ratio >= need - 1e-3
    assert devices >= (1 + spares) * replica


def test_a_move_is_not_charged_for_margins_that_the_workload_lacks_today():
    share, need, today = np.array([[1.0], [7.0], [8.0]])
    (block,) = like_for_like(share, need, today, headroom=0.35, spares=1, replica=4)
    assert (block.headroom, block.spares) == (pytest.approx(1 / 7), 0)
    assert devices_for(block, 0.5, Shape(4, 4)) == 16


def test_slowness_at_a_light_load_is_not_taken_for_the_limit():
    points = [LoadPoint(load, None, None, tpot) for load, tpot in [(1, 0.3), (2, 0.05), (5, 0.2)]]
    assert crossing(points, Target(1, 0.1)) == pytest.approx(4)
