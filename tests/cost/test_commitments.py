"""Sizing a commitment, against figures worked out by hand and against trying every size."""

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from fleet_core.units import DAY, HOUR
from fleet_cost.commitments import DemandStep, size_commitment


def steps(levels, seconds=DAY, **fields):
    return [DemandStep(n * seconds, seconds, level, **fields) for n, level in enumerate(levels)]


@given(
    st.lists(st.floats(0, 20), min_size=1, max_size=48),
    st.floats(0.05, 1.2),
    st.integers(0, 8),
)
def test_no_other_size_saves_more(levels, price, prepaid):
    def bill(size):
        return sum(size * price + max(0, level - prepaid - size) for level in levels) / len(levels)

    found = size_commitment(steps(levels, HOUR, prepaid=prepaid), 1, price)
    assert found.monthly_cost_after == approx(730 * bill(found.devices), abs=1e-5)
    assert bill(found.devices) <= min(map(bill, range(22))) + 1e-6
    assert found.monthly_saving_low - 1e-6 <= found.monthly_saving <= found.monthly_saving_high


def test_a_fall_in_demand_comes_out_of_the_new_commitment_first():
    found = size_commitment(steps([32] * 7, prepaid=16), 4, 2.6)
    assert (found.devices, found.use, found.break_even_use) == (16, 1, approx(0.65))
    assert found.monthly_saving_if_demand_falls == approx((8 * 4 - 16 * 2.6) * 730)
    assert found.break_even_fall == approx(16 * 0.35 / 32)
    assert found.term_cost == approx(16 * 2.6 * 8760)


def test_idle_devices_that_are_freed_leave_the_commitment_unused():
    found = size_commitment(steps([10] * 7, needed=4), 4, 2.6)
    assert (found.devices, found.devices_if_idle_freed) == (10, 4)
    assert found.monthly_saving_if_idle_freed == approx((4 * 4 - 10 * 2.6) * 730)


def test_the_range_narrows_with_history_and_widens_with_the_term_and_with_unsteady_weeks():
    def low(levels, **options):
        return size_commitment(steps(levels), 4, 2.6, devices=24, **options).monthly_saving_low

    day, week, quarter = low([24]), low([24] * 7), low([24] * 91)
    assert day < 0 < week < quarter < 24 * 1.4 * 730
    assert low([24] * 91, term_months=36) < quarter
    same_mean = low([23] * 91)
    assert low(([22] * 7 + [24] * 7) * 6 + [23] * 7) < same_mean


def test_a_year_is_well_founded_on_a_quarter_of_history_and_not_on_a_week():
    assert not size_commitment(steps([24] * 7), 4, 2.6).well_founded
    assert size_commitment(steps([24] * 91), 4, 2.6).well_founded


def test_demand_that_has_gone_is_not_committed_to():
    assert size_commitment(steps([32] * 28 + [8] * 7), 4, 2.6).devices == 8
