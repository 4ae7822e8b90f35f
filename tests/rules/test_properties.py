"""Invariants of the state machine, the pager and the windows, under any order of events."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet_rules.alerts import Finding
from fleet_rules.machine import Machine
from fleet_rules.muting import Silence
from fleet_rules.paging import Pager
from fleet_rules.rule import Computed, Rule
from fleet_rules.ruleset import RuleOptions, RuleSet
from fleet_rules.selectors import selects
from fleet_rules.windows import STEPS, Totals, Window

verdicts = st.sampled_from([True, True, False, None])


class Told(Rule[Computed]):
    """A rule whose subjects carry their own verdict."""

    kind = "told"

    @property
    def scope(self):
        return "test"

    def judge(self, subject, firing):
        return subject.value

    def describe(self, subject, currency):
        return Finding(subject=subject.key, summary="")


def machine_of(*rules):
    def fail(_, error):
        raise error

    machine = Machine("USD", fail)
    machine.adopt(rules, (), 0)
    return machine


@settings(max_examples=200)
@given(st.lists(verdicts, max_size=40), st.integers(0, 4), st.integers(0, 4))
def test_it_fires_and_resolves_only_after_an_unbroken_run_of_verdicts(history, wait, keep):
    rule = Told.model_validate({"name": "R", "for": wait, "keep_firing_for": keep})
    machine, firing = machine_of(rule), False
    for now, verdict in enumerate(history):
        machine.step(rule, Computed("a", {}, verdict), now)
        needed = [False] * (keep + 1) if firing else [True] * (wait + 1)
        firing ^= history[: now + 1][-len(needed) :] == needed
        assert any(each.alert.state == "firing" for each in machine.open()) is firing


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 1), st.sampled_from("ab"), verdicts), max_size=60),
    st.tuples(st.integers(0, 60), st.integers(1, 30)),
    st.integers(0, 5),
    st.integers(0, 10),
)
def test_each_page_is_sent_once_unmuted_and_is_always_closed(events, quiet, wait, interval):
    rules = (Told(name="Low"), Told(name="High", severity="critical", keep_firing_for=2))
    silence = Silence(id="s", match={"host": ("a",)}, starts_at=quiet[0], ends_at=sum(quiet))
    machine = machine_of(*rules)
    options = RuleOptions(group_wait=wait, group_interval=interval)
    pager = Pager(RuleSet(rules, options), machine, [silence])
    opened = set()

    def tick(now):
        pager.follow(list(machine.changed), now)
        machine.changed.clear()
        batches = pager.due(now)
        for alert in (episode.alert for batch in batches for episode in batch.episodes):
            assert (alert.id in opened) is (alert.state == "resolved")
            if alert.state == "firing":
                assert not silence.mutes(alert, now)
                assert alert.rule == "High" or alert.subject not in machine.episodes["High"]
            opened.symmetric_difference_update({alert.id})
        pager.sent(batches, now)

    for now, (rule, key, verdict) in enumerate(events):
        machine.step(rules[rule], Computed(key, {"host": key}, verdict), now)
        tick(now)
    for now in range(100, 120):
        tick(now)
    unmuted = [e for e in machine.open() if not e.alert.muted_by]
    assert {e.alert.id for e in unmuted} <= opened <= {e.alert.id for e in machine.open()}
    assert all(e.key in machine.episodes["High"] for e in machine.open() if e not in unmuted)


@given(st.lists(st.integers(0, 100), min_size=1, max_size=200), st.integers(1, 100))
def test_a_window_holds_its_length_and_at_most_one_step_more(loads, length):
    window, totals = Window(length), Totals()
    window.mark(0, totals, {})
    for time, load in enumerate(loads, 1):
        totals = totals._replace(seconds=time, busy_s=totals.busy_s + load)
        window.reach(load)
        window.advance(time, totals, {})
        span = window.span(time, totals)
        assert (span is None) is (time < length)
        if span:
            seconds = round(span.totals.seconds)
            assert length <= seconds <= length + length / STEPS + 1
            held = loads[time - seconds : time]
            assert (span.totals.busy_s, span.peak) == (sum(held), max(held))


@pytest.mark.parametrize(
    ("pattern", "value", "matches"),
    [
        ("gpu-*", "gpu-01", True),
        ("gpu-*", "a-gpu-01", False),
        ("a.c", "abc", False),
        ("[ab]?", "[ab]?", True),
        ("*", "", True),
        ("", "a", False),
        ("*-eu-*-1", "chat-eu-eu-x-1", True),
        ("ab*ba", "aba", False),
        ("*a" * 50 + "*b", "a" * 200, False),
    ],
)
def test_only_a_star_is_special_in_a_pattern(pattern, value, matches):
    assert selects({"host": (pattern,)}, {"host": value}) is matches
