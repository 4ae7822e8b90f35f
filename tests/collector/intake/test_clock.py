"""A wrong clock, on a host or on the collector, costs no samples and repeats none."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from fleet_agent.timeline import Now, Timeline
from fleet_collector.ledger import hosts, periods, streams
from fleet_collector.views.status import read_fleet_status
from fleet_core.units import format_time
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Books, Host, gpu, serving

YEAR = 365 * DAY
CARD = "GPU-8c1f5a52-0d3e-4b7a-9c66-2f1e0a7d4b93"


@pytest.mark.parametrize(("step", "reason"), [(-HOUR, "future"), (40 * DAY, "too_old")])
def test_samples_wait_while_the_collectors_clock_is_stepped(open_books, step, reason):
    books, host = open_books(now=T0 + 120), Host()
    books.send(host.sample(60, uptime_seconds=1060))
    second = host.sample(60, uptime_seconds=1120)
    books.now += step
    books.restart()
    (ack,) = books.send(second)
    assert [(refusal.reason, refusal.retry) for refusal in ack.refused] == [(reason, True)]
    books.now -= step
    assert books.send(second)[0].ranges == ((1, 2),)
    assert books.total()["device_hours"] == approx(120 / HOUR)


def minutes(errors, *, restart_at=None, uptime=True):
    """A sample for each error in the host's clock: a minute at a dollar an hour, 1,000 tokens."""
    host, messages = Host(), []
    for number, error in enumerate(errors):
        if number == restart_at:
            host = Host(epoch="e2")
        host.time = T0 + 60 * number + error
        fields = {"uptime_seconds": 1060 + 60 * number} if uptime else {}
        messages.append(host.sample(60, [gpu(owner=0)], [serving()], **fields))
    return messages


def assert_whole(books, seconds, tokens):
    """Check that all is booked, as observed, and when it happened."""
    for total in (books.total(), books.total(since=format_time(T0))):
        assert total["cost"] == approx(seconds / HOUR)
        assert (total["output_tokens"], total["unobserved_cost"]) == (tokens, approx(0))
    assert periods.extent(books.ledger)[1] == approx(T0 + seconds, abs=20)


@pytest.mark.parametrize("uptime", [True, False])
@pytest.mark.parametrize("ends", [60, 120])
@pytest.mark.parametrize("step", [-360, -HOUR, -20 * DAY, -5 * YEAR, 3 * HOUR, 5 * YEAR])
def test_a_step_of_a_hosts_clock_moves_no_money(open_books, step, ends, uptime):
    books = open_books(prices=ONE_DOLLAR, now=T0 + 2 * HOUR)
    messages = minutes([step * (30 <= n < ends) for n in range(120)], uptime=uptime)
    books.send(*messages[:45])
    books.restart()
    assert books.send(*messages[45:])[0].ranges == ((1, 120),)
    assert_whole(books, 2 * HOUR, 120_000)
    assert books.counters()["redated_samples"] == ends - 30
    assert books.counters()["clock_jumps"] == 1 + (ends < 120)


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([0, 0, 90, -400, HOUR, -20 * DAY, YEAR]), min_size=11, max_size=11),
    st.integers(1, 12),
    st.permutations(range(1, 12)),
)
def test_steps_restarts_and_any_order_of_delivery(errors, restart_at, order):
    messages = minutes([0, *errors], restart_at=restart_at)
    with (
        tempfile.TemporaryDirectory() as folder,
        Books(Path(folder), prices=ONE_DOLLAR, now=T0 + 720) as books,
    ):
        books.send(messages[0])
        for _ in range(2):  # an epoch that follows one with a backlog may be told to wait
            books.send(*(messages[number] for number in order))
            books.now += 200
        assert_whole(books, 720, 12_000)


class Agent:
    """An agent's own timeline and spool, in real time, under a wall clock that is `error` off."""

    def __init__(self, books, error=0):
        self.books, self.error, self.spool, self.tokens = books, error, {}, 0
        self.time = T0  # the true time; the collector's clock may be set apart from it
        self.boot("b1")

    def boot(self, name):
        self.wait(10)
        self.host, self.booted = Host(epoch=name * 8, boot=name), self.time
        self.wait(30)
        self.timeline = Timeline.begin(name, self.now(), None)

    def now(self):
        return Now(round((self.time + self.error) * 1000), round((self.time - self.booted) * 1000))

    def wait(self, seconds):
        self.time += seconds
        self.books.now += seconds

    def run(self, seconds, *, connected=True):
        for _ in range(seconds // 20):
            self.wait(20)
            start, end, elapsed = self.timeline.advance(self.now())
            times = {"start_ms": start, "end_ms": end, "seconds": elapsed / 1000}
            times["uptime_seconds"] = self.timeline.uptime_ms / 1000
            times["backlog"] = len(self.spool)
            message = self.host.sample(20, [gpu(owner=0, id=CARD)], [serving()], **times)
            self.tokens += 1000
            self.spool = {(self.host.fields["epoch"], self.host.seq): message} | self.spool
            if connected:
                self.deliver()

    def deliver(self):
        newest, *backlog = self.spool.values()
        for ack in self.books.send(newest, *reversed(backlog)):
            assert all(refusal.retry for refusal in ack.refused)
            for epoch, seq in list(self.spool):
                if epoch == ack.epoch and any(low <= seq <= high for low, high in ack.ranges):
                    del self.spool[epoch, seq]

    def check(self, *, ends_within=20):
        total = self.books.total(until="2040-01-01")
        assert (self.spool, total["output_tokens"]) == ({}, self.tokens)
        assert total["cost"] == approx(self.tokens / 1000 * 20 / HOUR)
        (leader,) = sorted(streams.load(self.books.ledger, "h1"), key=lambda s: s.heard)[-1:]
        assert abs(leader.last_ms / 1000 - self.books.now) <= ends_within


@pytest.fixture
def books(open_books):
    return open_books(prices=ONE_DOLLAR, now=T0)


@pytest.mark.parametrize("connected", [True, False])
@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("error", [-5 * YEAR, HOUR])
def test_an_agent_that_starts_with_a_wrong_clock_loses_nothing(books, error, corrected, connected):
    agent = Agent(books, error)
    agent.run(20, connected=connected)
    agent.error *= not corrected
    agent.run(400, connected=connected)
    agent.run(100)
    agent.check()
    assert books.total(since=format_time(T0))["output_tokens"] == agent.tokens


@pytest.mark.parametrize("step", [HOUR, -HOUR, 100])
def test_a_real_timeline_that_slews_and_jumps_during_an_outage(books, step):
    agent = Agent(books)
    agent.run(60)
    agent.error = step
    agent.run(600, connected=False)
    agent.run(60)
    agent.check()


@pytest.mark.parametrize("pause", [HOUR, 40 * DAY])
def test_a_paused_vm_returns_to_the_present_and_its_pause_is_not_billed(books, pause):
    agent = Agent(books)
    agent.run(60)
    agent.wait(pause)
    agent.booted += pause  # its uptime stood still
    agent.run(500)
    agent.check()


def test_a_reboot_into_a_clock_that_is_behind_repeats_no_time(books):
    agent = Agent(books)
    agent.run(600)
    agent.error = -400
    agent.boot("b2")
    agent.run(600)
    agent.check()


@pytest.mark.parametrize("error", [-400, 0])
@pytest.mark.parametrize("delivery", ["known host", "new host", "broker's queue"])
def test_a_reboot_into_a_slow_clock_during_an_outage_loses_nothing(books, delivery, error):
    agent = Agent(books)
    agent.run(60, connected=delivery == "known host")
    agent.run(600, connected=False)
    agent.error = error
    agent.boot("b2")
    agent.run(100, connected=False)
    if delivery == "broker's queue":
        books.send(*reversed(agent.spool.values()))
    agent.run(100)
    agent.check()


@pytest.mark.parametrize("uptime", [True, False])
def test_a_backlog_from_a_fast_clock_that_was_corrected_is_booked_at_once(open_books, uptime):
    books = open_books(prices=ONE_DOLLAR, now=T0 + HOUR)
    books.send(*minutes([0] * 65 + [-HOUR] * 55, uptime=uptime))
    assert_whole(books, 2 * HOUR, 120_000)


def test_without_uptime_weeks_between_consecutive_samples_are_no_gap(open_books):
    books = open_books(prices=ONE_DOLLAR, now=T0 + HOUR)
    books.send(*minutes([-20 * DAY] * 2 + [0] * 4, uptime=False))
    assert books.total()["cost"] == approx(6 / 60)


def test_without_uptime_an_impossible_date_is_placed_before_its_successors(open_books):
    books = open_books(prices=ONE_DOLLAR, now=T0 + HOUR)
    books.send(*reversed(minutes([-5 * YEAR] * 2 + [0] * 4, uptime=False)))
    assert_whole(books, 360, 6000)


@pytest.mark.parametrize(("step", "ends_within"), [(-900, 880), (900, 20), (-YEAR, 20)])
def test_an_agent_and_a_collector_that_share_a_clock(books, step, ends_within):
    agent = Agent(books)
    agent.run(60)
    agent.error, books.now = step, books.now + step
    agent.run(700)
    agent.check(ends_within=ends_within)


@pytest.mark.parametrize("step", [-YEAR, -HOUR, YEAR])
def test_a_collectors_clock_that_is_wrong_for_long_moves_no_sample(books, step):
    agent = Agent(books)
    agent.run(60)
    books.now += step
    agent.run(400)
    books.now -= step
    agent.run(20)
    agent.check(ends_within=0)
    assert periods.extent(books.ledger) == (T0, agent.time)


def test_a_new_host_waits_while_the_others_show_that_the_collectors_clock_is_wrong(books):
    witness, agent = minutes([0] * 5), Agent(books)
    books.send(("fleet/ams/witness/samples", witness[0][1]))
    books.now += 40 * DAY
    for _, payload in witness[1:]:
        books.send(("fleet/ams/witness/samples", payload))
        agent.run(60)
    assert len(agent.spool) == 12
    books.now -= 40 * DAY
    agent.run(20)
    assert books.rows("host", until="2026-03-03")["h1"]["output_tokens"] == 13_000


def test_a_new_host_with_a_backlog_is_not_dated_by_a_collector_that_stepped_ahead(books):
    agent, witness = Agent(books), Host("witness")
    agent.run(60, connected=False)
    agent.boot("b2")
    witness.time = books.now - 1
    books.send(witness.sample(1))
    books.now += HOUR
    books.send(witness.sample(1))
    agent.run(100)
    books.now -= HOUR
    agent.run(60)
    assert not agent.spool
    assert periods.extent(books.ledger) == (T0, agent.time)


def test_a_backlog_that_nothing_can_date_is_refused_for_good_after_an_hour(books):
    message = minutes([-YEAR])[0]
    assert books.send(message)[0].refused[0].retry
    books.now += HOUR
    assert not books.send(message)[0].refused[0].retry


def test_the_operator_is_told(open_books):
    books = open_books(now=T0 + 120)
    books.send(*minutes([0, -HOUR]))
    (host,) = hosts.listing(books.ledger)
    assert (host.state, list(host.notices)) == ("reporting", ["redated_samples"])
    assert "its clock was 1h behind" in host.notices["redated_samples"].text
    (problem,) = read_fleet_status(books.settings, books.ledger).problems
    assert problem.startswith("1 host with a wrong clock")
