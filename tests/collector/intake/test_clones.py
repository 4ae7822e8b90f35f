"""A copied disk books its backlog once, and a copied VM is billed beside its original."""

import itertools
import random

import pytest
from pytest import approx

from fleet_collector.ledger import hosts
from tests.support.books import ONE_DOLLAR, T0, Host, gpu, serving

EPOCH = "9f2c41d07be3a655"


def minute(host, device="GPU-a"):
    devices, uptime = [gpu(id=device, owner=0)], host.time - T0 + 1060
    return host.sample(60, devices, [serving()], uptime_seconds=uptime)


def sent_by(name, messages):
    return [(f"fleet/ams/{name}/samples", payload) for _, payload in messages]


def minutes_by_host(books):
    assert books.total()["unobserved_cost"] == approx(0)
    assert books.total()["output_tokens"] == round(books.total()["cost"] * 60_000)
    return {host: round(row["cost"] * 60, 6) for host, row in books.rows("host").items()}


@pytest.mark.parametrize("order", list(itertools.permutations(["copy", "backlog", "live"])))
@pytest.mark.parametrize("known", [True, False])
def test_a_cloned_disks_backlog_is_booked_once(open_books, order, known):
    books, original = open_books(prices=ONE_DOLLAR), Host(epoch=EPOCH)
    early, backlog, live = ([minute(original) for _ in range(5)] for _ in range(3))
    clone = Host("h2", start=T0 + 600, epoch="0123456789abcdef", boot="b2")
    if known:
        books.send(*early)
    else:
        backlog = early + backlog
    own = [minute(clone, "GPU-b") for _ in range(3)]
    deliveries = {"copy": own + sent_by("h2", backlog), "backlog": backlog, "live": live}
    for name in order:
        books.now += 1
        (ack,) = [ack for ack in books.send(*deliveries[name]) if ack.epoch == EPOCH]
        assert any(low <= (15 if name == "live" else 10) <= high for low, high in ack.ranges)
        books.restart()
    booked = minutes_by_host(books)
    assert sum(booked.values()) == 18
    if known or order[0] != "copy":
        assert booked == {"h1": 15, "h2": 3}
        assert "backlog of h1" in hosts.listing(books.ledger)[1].notices["copied_samples"].text
    else:
        assert booked["h1"] >= 4  # what it sampled after the copy had booted


def test_both_copies_in_one_commit_count_once(open_books):
    books, original = open_books(prices=ONE_DOLLAR), Host(epoch=EPOCH)
    backlog = [minute(original) for _ in range(3)]
    acks = books.send(*backlog, *sent_by("h2", backlog))
    assert [ack.ranges for ack in acks] == [((1, 3),)] * 2
    assert minutes_by_host(books) == {"h1": 3}


def test_a_renamed_host_loses_nothing(open_books):
    books, before = open_books(prices=ONE_DOLLAR), Host(epoch=EPOCH)
    messages = [minute(before) for _ in range(5)]
    books.send(*messages[:2])
    after = Host("h2", start=before.time, epoch="0123456789abcdef")
    books.send(minute(after), *sent_by("h2", messages[2:]))
    assert minutes_by_host(books) == {"h1": 5, "h2": 1}


@pytest.mark.parametrize(
    ("epoch", "device"), [("e1", "GPU-a"), (str(T0), "GPU-a"), (EPOCH, "GPU-b")]
)
def test_hosts_that_a_script_gave_one_epoch_are_no_clones(open_books, epoch, device):
    books = open_books(prices=ONE_DOLLAR)
    books.send(minute(Host(epoch=epoch)), minute(Host("h2", epoch=epoch), device))
    assert minutes_by_host(books) == {"h1": 1, "h2": 1}


@pytest.mark.parametrize(
    "order", ["ab" * 5, "ba" * 5, "abba" * 2 + "ab", "aaaaabbbbb", "bbbbbaaaaa"]
)
def test_a_cloned_running_vm_is_billed_and_raises_a_conflict(open_books, order):
    books, machines = open_books(prices=ONE_DOLLAR), {name: Host(epoch=EPOCH) for name in "ab"}
    for _ in range(3):
        books.send(*(minute(machine) for machine in machines.values()))
    refusals = []
    for name in order:
        (ack,) = books.send(minute(machines[name], f"GPU-{name}"))
        refusals += [(refusal.reason, refusal.retry) for refusal in ack.refused]
        if refusals:  # from then on, neither is told to delete what only the other has sent
            assert ack.ranges[-1][1] == min(machine.seq for machine in machines.values())
    assert minutes_by_host(books) == {"h1": 13}
    assert refusals == [("conflict", True)]
    assert "a clone of h1" in hosts.listing(books.ledger)[0].refusal

    books.restart()
    books.now += 600  # one of them is gone
    assert books.send(minute(machines["a"]))[0].ranges[-1][1] == 9


def test_devices_that_change_within_an_epoch_are_no_conflict(open_books):
    books, host = open_books(prices=ONE_DOLLAR), Host(epoch=EPOCH)
    messages = [minute(host, device) for device in ("GPU-a", "GPU-a", "GPU-b", "GPU-b")]
    (ack,) = books.send(*messages, *messages)
    assert (ack.ranges, ack.refused, minutes_by_host(books)) == (((1, 4),), (), {"h1": 4})


CARD = "GPU-8c1f5a52-0d3e-4b7a-9c66-2f1e0a7d4b93"


def slewed(stretches, restarts):
    """One boot's minutes, each dated as longer by some milliseconds, in several epochs."""
    host, messages, end_ms = Host(epoch=EPOCH), [], T0 * 1000
    for number, stretch in enumerate(stretches):
        if number in restarts:
            host = Host(epoch=f"{number:016x}")
        start_ms, end_ms = end_ms, end_ms + 60_000 + stretch
        times = {"start_ms": start_ms, "end_ms": end_ms, "seconds": 60}
        devices, uptime = [gpu(id=CARD, owner=0)], 1060 + 60 * number
        messages.append(host.sample(60, devices, [serving()], uptime_seconds=uptime, **times))
    return messages


@pytest.mark.parametrize("stretch", [3000, -3000])
def test_an_earlier_epochs_backlog_meets_the_next_while_the_clock_is_slewed(open_books, stretch):
    books = open_books(prices=ONE_DOLLAR, now=T0 + 600)
    messages = slewed([0, stretch, stretch, stretch, 0], restarts=[4])
    books.send(messages[0], messages[4], *messages[1:4])
    assert minutes_by_host(books) == {"h1": 5}


@pytest.mark.parametrize("seed", range(8))
def test_a_slewed_backlog_that_both_copies_deliver_in_any_order_is_whole(open_books, seed):
    books, chance = open_books(prices=ONE_DOLLAR, now=T0 + 900), random.Random(seed)
    first, *rest = slewed(chance.choices([3000, 3000, -3000], k=12), restarts=[3, 8])
    books.send(first)
    booted = Host("h2", start=T0 + 700, epoch="0123456789abcdef", boot="b2")
    copy = [minute(booted, "GPU-b"), *sent_by("h2", rest[:9])]
    # Each sends its newest sample first, and then its backlog in order.
    copy.insert(chance.choice([0, 0, 9]), copy.pop())
    queues = [copy, [rest[-1], *rest[:-1]]]
    while queues := [queue for queue in queues if queue]:
        queue = queues[0] if chance.random() < 0.7 else queues[-1]
        assert not any(ack.refused for ack in books.send(queue.pop(0)))
        if chance.random() < 0.1:
            books.restart()
    assert sum(minutes_by_host(books).values()) == approx(13)
