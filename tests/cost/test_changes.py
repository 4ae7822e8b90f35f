"""Causes add up to the change, and a change of one driver lands in that driver's cause."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from fleet_cost.changes.causes import Contributor
from fleet_cost.changes.spend import SpendLine, Stretch, explain_spend
from fleet_cost.changes.tokens import Serving, explain_token_cost
from fleet_cost.changes.wording import Printed, spend_sentences, token_sentences
from fleet_cost.usage import UNUSED, Account

sizes = st.floats(0.01, 1e5)
factors = st.floats(0.1, 10)


def line(hours, rate, workload="chat", chip="H100", host="h1", plan="on-demand", **more):
    account = Account(host=host, workload=workload, accelerator=chip, plan=plan, **more)
    return SpendLine(account, hours, 0.0 if plan == "unpriced" else hours * rate)


def lines(**choices):
    choices = {"workload": ["chat", "train", ""], "chip": ["H100", "L4"], "host": "ab"} | choices
    drawn = {name: st.sampled_from(values) for name, values in choices.items()}
    return st.lists(st.builds(line, sizes, st.floats(0, 9), **drawn), min_size=1, max_size=6)


def explained(before, after, stretch=None, adjustments=()):
    lasting = {e.account.workload for e in before} & {e.account.workload for e in after}
    return explain_spend(before, after, stretch or Stretch(), lasting, adjustments)


def amounts(change):
    noise = 1e-9 * max(change.before, change.after, 1)
    return {cause.kind: cause.amount for cause in change.causes if abs(cause.amount) > noise}


def adds_up(change):
    size = max(1, abs(change.before), *(abs(cause.amount) for cause in change.causes))
    assert math.fsum(c.amount for c in change.causes) == approx(change.change, abs=1e-10 * size)
    printed = Printed(change, "USD")
    assert printed.before + sum(c.amount for c in printed.causes) == approx(printed.after, abs=1e-5)


any_lines = st.just([]) | lines(
    workload=["chat", "train", "new", ""],
    host=["a", "b", ""],
    plan=["on-demand", "list", "spot", "committed", "unpriced"],
    output=["", "tokens", UNUSED],
)
stretches = st.builds(Stretch, factors, factors | st.sampled_from([0, math.inf]), factors)


@given(any_lines, any_lines, stretches, st.floats(-1e4, 1e4), st.booleans())
def test_the_causes_of_spend_add_up(before, after, stretch, adjusted, monthly):
    before = [each._replace(monthly=monthly, unseen=not each.account.host) for each in before]
    # An adopted bill has money for which the ledger has no hours.
    before += [each._replace(hours=0) for each in after[:1]]
    after = [each._replace(unseen=each.account.host == "a") for each in after]
    change = explained(before, after, stretch, [Contributor("late", adjusted, 0, adjusted)])
    spent = [sum(each.cost for each in side) for side in (before, after)]
    assert change.change == approx(spent[1] + adjusted - spent[0], abs=1e-6)
    adds_up(change)
    assert all(each.endswith(".") for each in spend_sentences(change, "USD"))


@given(lines(), factors)
def test_one_driver_of_spend_is_the_only_cause(before, factor):
    scaled = [each.scaled(factor) for each in before]
    repriced = [e._replace(cost=e.cost * factor) if e.account.host == "a" else e for e in before]
    unused = line(factor, 2, "", host="", plan="committed", output=UNUSED)
    for kind, change in {
        "volume": explained(before, scaled),
        "price": explained(before, repriced),
        "calendar": explained(before, scaled, Stretch(factor, factor)),
        "missing_data": explained(before, scaled, Stretch(1, factor)),
        "new_workloads": explained(before, [*before, line(factor, 3, "new")]),
        "ended_workloads": explained([*before, line(factor, 3, "old")], before),
        "unused_commitment": explained(before, [*before, unused]),
        "not_monitored": explained(before, [*before, line(1, factor, "")._replace(hours=0)]),
        "unpriced": explained(
            [*before, line(factor, 0, chip="X", plan="unpriced")],
            [*before, line(factor, 3, chip="X")],
        ),
    }.items():
        assert amounts(change).keys() <= {kind}
        assert change.amount(kind) == approx(change.change, abs=1e-9 * (change.before + 1))


@given(sizes, st.floats(0.01, 0.99), st.floats(0.01, 0.99))
def test_the_same_hours_on_other_chips_plans_or_hosts_are_mix(hours, was, now):
    for other in ({"chip": "L4"}, {"plan": "spot"}, {"host": "cheap"}):
        before, after = (
            [line(hours * part, 4), line(hours * (1 - part), 1, **other)] for part in (was, now)
        )
        assert amounts(explained(before, after)).keys() <= {"mix"}


def test_price_volume_and_mix_worked_by_hand():
    before = [line(100, 4), line(100, 1, chip="L4")]
    change = explained(before, [line(200, 5, host="another"), line(100, 1, chip="L4")])
    assert amounts(change) == approx({"volume": 100 * 2.5, "mix": 900 - 300 * 2.5, "price": 200})
    assert spend_sentences(change, "USD") == [
        "More device-hours added $250: chat went from 200 to 300 device-hours.",
        "Higher prices added $200: on-demand H100 went from $4.00 to $5.00 an hour.",
        "A shift to dearer devices or plans added $150, led by on-demand H100, which went from "
        "50% to 67% of the hours.",
    ]


counts = st.floats(10, 1e4)
servings = st.builds(Serving, counts, counts, counts, counts, counts, st.none())
maybe = st.just(0.0) | counts
any_servings = st.builds(Serving, maybe, maybe, maybe, maybe, st.none() | maybe, st.none() | maybe)


@given(*[st.dictionaries(st.sampled_from("abc"), servings | any_servings, min_size=1)] * 2)
def test_the_causes_of_token_cost_add_up(before, after):
    change = explain_token_cost(before, after, 0.25)
    made = [sum(each.output_tokens for each in side.values()) for side in (before, after)]
    assert (change is not None) == all(made)
    if change:
        assert change.after == approx(1e6 * sum(each.cost for each in after.values()) / made[1])
        adds_up(change)
        assert all(each.endswith(".") for each in token_sentences(change, "USD"))


def longer_prompts(was, factor):
    """The same work, with more of it in the input."""
    less = (was.output_tokens + was.input_tokens / 4) / (
        was.output_tokens + was.input_tokens * factor / 4
    )
    return was._replace(
        output_tokens=was.output_tokens * less, input_tokens=was.input_tokens * factor * less
    )


@pytest.mark.parametrize(
    ("kind", "driver"),
    [
        ("price", lambda was, f: was._replace(cost=was.cost * f)),
        ("utilization", lambda was, f: was._replace(cost=was.cost * f, hours=was.hours * f)),
        ("throughput", lambda was, f: Serving(*was[:3], was[3] * f, was[4] * f)),
        ("request_shape", longer_prompts),
    ],
)
@given(was=servings, factor=factors)
def test_one_driver_of_token_cost_is_the_only_cause(kind, driver, was, factor):
    change = explain_token_cost({"a": was}, {"a": driver(was, factor)}, 0.25)
    assert amounts(change).keys() <= {kind}


def test_traffic_that_shifts_to_a_dearer_workload_is_mix():
    small, large = Serving(10, 10, 5, 10e6), Serving(40, 10, 5, 1e6)
    twice = Serving(80, 20, 10, 2e6)
    change = explain_token_cost({"s": small, "l": large}, {"s": small, "l": twice}, 0.25)
    assert amounts(change) == approx({"mix": 90 / 12 - 50 / 11})


def test_input_that_only_one_period_counted_is_no_change_of_shape():
    was = Serving(10, 10, 5, 1e6)
    assert not amounts(explain_token_cost({"a": was}, {"a": was._replace(input_tokens=4e6)}, 0.25))
