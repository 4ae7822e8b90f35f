"""Every sample counts once, and a bad message never stops the next."""

import json

import pytest
from pytest import approx

from fleet_collector.ingest.agents.acks import Acknowledger
from fleet_collector.ingest.agents.intake import Intake
from fleet_collector.ledger import hosts
from fleet_collector.ledger.streams import Stream
from fleet_core.messages import Owner, Presence, Probe, decode_ack, encode
from fleet_core.topics import Origin
from tests.support.books import DAY, H100, HOUR, ONE_DOLLAR, T0, Host, gpu, serving


def edited(message, **fields):
    return message[0], json.dumps(json.loads(message[1]) | fields).encode()


def work(host, seconds=HOUR, tokens=1000, **fields):
    return host.sample(seconds, [gpu(owner=0)], [serving(output_tokens=tokens)], **fields)


def test_redelivery_and_replay_change_nothing_even_after_a_restart(open_books):
    books, host = open_books(prices=ONE_DOLLAR), Host()
    messages = [work(host) for _ in range(3)]
    books.send(*messages, messages[1])
    books.restart()
    (ack,) = books.send(*messages)
    assert ack.ranges == ((1, 3),)
    assert (books.total()["cost"], books.total()["output_tokens"]) == (approx(3), 3000)
    assert books.counters()["duplicates"] == 4


def test_acknowledgements_are_ranges_and_holes_close_behind_the_oldest_held(open_books):
    books, host = open_books(), Host()
    messages = [host.sample(60) for _ in range(6)]
    assert books.send(messages[0], messages[4])[0].ranges == ((1, 1), (5, 5))
    assert books.send(messages[2])[0].ranges == ((1, 1), (3, 3), (5, 5))
    assert books.send(edited(messages[5], oldest=5))[0].ranges == ((1, 6),)


def test_nothing_is_acknowledged_when_the_commit_fails_and_a_resend_is_booked(open_books):
    books, host = open_books(prices=ONE_DOLLAR), Host()
    first, second = work(host), work(host)
    books.pipeline.receive(*first)
    books.pipeline.commit()
    pages = books.ledger.db.execute("PRAGMA page_count").fetchone()[0]
    books.ledger.db.execute(f"PRAGMA max_page_count = {pages}")
    crowd = [work(Host(f"other{n}")) for n in range(200)]
    assert books.send(second, *crowd) == []
    assert "full" in books.pipeline.ledger_error
    assert books.total()["cost"] == approx(1)

    books.ledger.db.execute("PRAGMA max_page_count = 1000000")
    assert books.send(second, *crowd)[0].ranges == ((1, 2),)
    assert books.total()["cost"] == approx(202)


BAD = {
    "empty": (b"", "malformed"),
    "not json": (b"\xff\x00{", "malformed"),
    "a list": (b"[1]", "malformed"),
    "deep": (b'{"x":' + b"[" * 100_000, "malformed"),
    "huge": (b" " * 300_000, "oversized"),
    "NaN": (b'{"v":1,"seconds":NaN}', "malformed"),
}


@pytest.mark.parametrize(("payload", "reason"), BAD.values(), ids=BAD)
def test_more_bad_messages_than_any_window_are_counted_and_block_nothing(
    open_books, capsys, payload, reason
):
    """https://github.com/influxdata/telegraf/issues/13476"""
    books, host = open_books(), Host()
    good = host.sample()
    (ack,) = books.send(*[(good[0], payload)] * 60, good)
    assert ack.ranges == ((1, 1),)
    assert books.counters()[f"refused_{reason}"] == 60
    assert capsys.readouterr().err.count("message refused") == 1


FAR = (T0 + 3 * DAY) * 1000
OLD = (T0 - 40 * DAY) * 1000
DEVICE = {"id": "a", "index": 0, "name": "x"}


@pytest.mark.parametrize(
    ("fields", "reason", "retry"),
    [
        ({"v": 2}, "version", True),
        ({"v": 2, "devices": "reshaped"}, "version", True),
        ({"start_ms": FAR, "end_ms": FAR + 1000}, "future", False),
        ({"start_ms": OLD, "end_ms": OLD + 1000}, "too_old", False),
        ({"end_ms": 0}, "malformed", False),
        ({"rack": "r" * 201}, "malformed", False),
        ({"devices": [DEVICE | {"id": str(n)} for n in range(129)]}, "malformed", False),
        ({"devices": [DEVICE, DEVICE]}, "malformed", False),
        ({"devices": [DEVICE | {"utilization": 1.29}]}, "malformed", False),
        ({"devices": [DEVICE | {"owners": [[3]]}]}, "malformed", False),
        ({"problems": {"x": "y" * 300_000}}, "oversized", False),
    ],
)
def test_a_refusal_reaches_the_agent_and_the_operator(open_books, fields, reason, retry):
    books = open_books()
    (ack,) = books.send(edited(Host().sample(), **fields))
    assert ack.ranges == ()
    assert [(r.seq, r.reason, r.retry) for r in ack.refused] == [(1, reason, retry)]
    assert hosts.listing(books.ledger)[0].refusal.startswith(reason)
    assert books.report().rows == []


def test_a_host_lists_all_devices_of_a_chip_that_has_two_names(open_books):
    books = open_books()
    books.send(Host().sample(HOUR, [gpu(0), gpu(1), gpu(2, name="H100-SXM")]))
    assert hosts.listing(books.ledger)[0].accelerators == {"H100-SXM": 3}


def test_unknown_fields_are_ignored_and_identity_comes_from_the_topic(open_books):
    books = open_books()
    books.send(edited(Host("real").sample(), host="claimed", site="elsewhere", novelty=[1]))
    (row,) = books.report(by=["host", "site"]).rows
    assert (row["host"], row["site"]) == ("real", "ams")


@pytest.mark.parametrize("topic", ["fleet/ams/%681/samples", "fleet/ams//samples", "fleet/x"])
def test_a_topic_that_no_agent_would_write_is_refused(open_books, topic):
    books = open_books()
    assert books.send((topic, Host().sample()[1])) == []
    assert books.counters() == {"refused_topic": 1}


def test_a_second_agent_under_one_name_adds_nothing(open_books):
    """https://github.com/opencost/opencost/issues/1465"""
    books = open_books(prices=ONE_DOLLAR, now=T0)
    first, second = Host(), Host(start=T0 + 3, epoch="e2")
    held_back = []
    for tokens in (100, 7000, 20, 900):
        books.now += 13
        books.send(work(first, 10, tokens))
        held_back.append(work(second, 10, 5555))
        books.send(*held_back)
    assert books.total()["output_tokens"] == 8020
    assert books.total()["device_hours"] == approx(40 / HOUR)
    assert "another agent reports as h1" in hosts.listing(books.ledger)[0].refusal

    books.now += 100  # the first has gone, so the second takes over where it ended
    books.send(held_back[-1], work(second, 10))
    assert books.total()["device_hours"] == approx(53 / HOUR)


@pytest.mark.parametrize("step", [HOUR, 200 * DAY])
def test_an_agent_takes_over_from_its_twin_after_the_collectors_clock_was_ahead(open_books, step):
    books = open_books(prices=ONE_DOLLAR, now=T0 + 20)
    first, twin = Host(), Host(start=T0 + 10, epoch="e2")
    books.send(work(first, 10), work(twin, 10))
    books.now += step
    books.restart()
    books.send(work(twin, 10))
    books.now += 100 - step
    (ack,) = books.send(work(first, 110))
    assert not ack.refused
    assert books.total()["device_hours"] == approx(120 / HOUR)


def test_two_machines_with_one_name_and_their_own_devices_are_both_billed(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(Host(site="ams").sample(), Host(site="fra", epoch="e2").sample())
    assert {site: row["cost"] for site, row in books.rows("site").items()} == {"ams": 1, "fra": 1}


def test_a_probe_is_answered_and_books_nothing(open_books):
    books = open_books()
    (ack,) = books.send(("fleet/ams/h1/samples", encode(Probe(v=1, epoch="p", probe=True))))
    assert (ack.epoch, ack.now_ms, books.counters()) == ("p", books.now * 1000, {})


def test_the_will_of_an_earlier_run_does_not_mark_a_host_lost(open_books):
    books = open_books()
    books.send(Host().sample(), Host(start=T0 + HOUR, epoch="e2").sample())

    def presence_after_will(epoch):
        books.send(("fleet/ams/h1/presence", encode(Presence(v=1, epoch=epoch, state="lost"))))
        return hosts.listing(books.ledger)[0].presence

    assert [presence_after_will("e1"), presence_after_will("e2")] == ["", "lost"]


def test_a_big_fleet_is_acknowledged_in_batches_and_nobody_waits_long():
    acks, last, sent = Acknowledger(), {}, 0
    fleet = [(Origin("s", f"h{n}"), Stream("e", "b", 0)) for n in range(2000)]
    for second in range(1, 121):
        for origin, stream in fleet[second % 10 :: 10]:
            acks.booked(origin, stream, second, replayed=False)
        for topic, _ in acks.due(second):
            sent += 1
            last[topic] = second
    assert len(last) == 2000
    assert min(last.values()) >= 120 - 35
    assert sent < 2000 * 12 / 2.5


def test_a_whole_fleets_replay_fits_the_brokers_default_queue():
    acks = Acknowledger()
    for n in range(2000):
        acks.booked(Origin("s", f"h{n}"), Stream("e", "b", 0), 1, replayed=True)
    windows = [decode_ack(payload).window for _, payload in acks.due(1)]
    assert 0 < sum(windows) < 1000
    acks.booked(Origin("s", "h1999"), Stream("e", "b", 0), 9, replayed=False)
    assert decode_ack(acks.due(9)[0][1]).window > 0


def test_a_speck_of_a_share_is_no_share(open_books):
    books = open_books(prices=ONE_DOLLAR)
    devices = [gpu(n, name=name, owners=(Owner(0, 5e-324),)) for n, name in enumerate((H100, "L4"))]
    (ack,) = books.send(Host().sample(0.25, devices, [serving()]))
    assert (ack.ranges, books.total()["output_tokens"]) == (((1, 1),), 1000)
    assert books.rows("workload")["unassigned"]["device_hours"] == approx(0.5 / HOUR)


def test_a_message_that_trips_a_fault_is_set_aside_and_the_rest_are_booked(open_books):
    books = open_books(prices=ONE_DOLLAR)

    def fail_on_one(readings):
        assert all(each.origin.host != "bad" for each in readings)

    books.pipeline.intake = Intake(books.ledger, books.settings.ledger, fail_on_one)
    names = ("a", "b", "bad", "c", "d")
    acks = books.send(*(Host(name, epoch=name).sample() for name in names))
    assert {ack.epoch: ack.ranges for ack in acks} == dict.fromkeys(names, ((1, 1),)) | {"bad": ()}
    ((refusal,),) = [ack.refused for ack in acks if ack.refused]
    assert (refusal.reason, refusal.retry) == ("unbookable", False)
    assert (books.total()["cost"], books.counters()["refused_unbookable"]) == (approx(4), 1)
    assert books.ledger.db.execute("SELECT count(*) FROM set_aside").fetchone() == (1,)
