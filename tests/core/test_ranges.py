"""Ranges behave as sets of whole numbers do."""

from hypothesis import given
from hypothesis import strategies as st

from fleet_core.ranges import Ranges

SETS = st.sets(st.integers(0, 30))
EDGES = st.integers(0, 31)


def joined(points):
    return Ranges.union((point, point + 1) for point in points)


@given(SETS, SETS, EDGES, EDGES)
def test_each_operation_gives_what_a_set_would(one, other, start, end):
    ranges, between = joined(one), set(range(start, end))
    assert {n for n in range(-1, 33) if ranges.holds(n)} == one
    assert ranges.size == len(one)
    assert ranges.minus(joined(other)) == joined(one - other)
    assert ranges.clip(start, end) == joined(one & between)
    assert (ranges.take(start, end), ranges) == (joined(one & between), joined(one - between))
    ranges.add(min(start, end), end)
    assert ranges == joined(one | between)


def test_a_union_bridges_only_short_holes():
    assert Ranges.union([(9, 10), (0, 2), (4, 6), (5, 5)], bridge=2) == [(0, 6), (9, 10)]
