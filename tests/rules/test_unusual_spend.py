"""What does and does not count as an unusual day."""

import pytest
from pydantic import ValidationError

from fleet_core.units import DAY
from fleet_cost.changes.causes import Change, ChangeCause
from fleet_rules.kinds.unusual_spend import DailySpend, DaySpend, UnusualSpend
from fleet_rules.rule import Computed

RULE = UnusualSpend(name="UnusualSpend")
WEEK = [1000] * 5 + [200] * 2
HALF_LOST, LOST = (500, DAY / 2), (0, 0)


def verdict(costs, unpriced=0.0):
    """Judge the last of some days. Each is a cost, or a cost and the seconds reported."""
    pairs = [each if isinstance(each, tuple) else (each, DAY) for each in costs]
    days = [DaySpend(n * DAY, *pair) for n, pair in enumerate(pairs)][::-1]
    change = Change(before=0, after=0, change=0, causes=[ChangeCause("unpriced", unpriced)])
    return RULE.judge(Computed("", {}, DailySpend(days, change)), None)


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        ([*WEEK * 3, 1300], True),
        ([*WEEK * 3, 1000], False),  # a Monday after a quiet weekend
        ([*WEEK * 3, *WEEK[:5], 1000], True),  # a Saturday as dear as a weekday
        ([*WEEK * 3, 300], False),
        ([*WEEK, 5000], None),  # one earlier Monday is too little
        ([*WEEK * 2, *[LOST] * 7, 1000], False),
        ([*WEEK * 2, *[LOST] * 7, 1300], True),
        ([*WEEK * 2, 400, *WEEK[1:], 1000], False),  # most hosts were silent a week ago
        ([HALF_LOST, *WEEK[1:], *WEEK, 1300], None),
        ([*WEEK * 3, HALF_LOST], None),
        ([1000 * 1.05**n for n in range(30)], False),  # 41% more each week
        ([*[10] * 21, 100], False),
        ([*[1000] * 21, *[2000] * 3], True),
        ([*[1000] * 21, *[2000] * 5], False),
    ],
)
def test_a_day_is_judged_against_its_own_weekday(costs, expected):
    assert verdict(costs) is expected


def test_hours_that_have_gained_a_price_are_no_rise():
    assert verdict([*WEEK * 3, 2000], unpriced=1000) is False


def test_a_match_that_could_select_nothing_is_refused():
    with pytest.raises(ValidationError, match="list it under per"):
        UnusualSpend(name="x", match={"team": "ads"})
