"""What advice reads of the ledger is the same before settling, after it, and from the archive."""

import random

import pytest
from pytest import approx

from fleet_collector.analysis.advising.history import read_profiles
from fleet_core.messages import Histogram
from fleet_cost.latency import quantile
from tests.support.books import HOUR, T0, Host, gpu, price_list, serving

PRICES = price_list("H100-SXM,4,device-hour")


def each_state(books):
    """Yield the profiles by name as the ledger goes through its states."""
    for change in (books.settle, books.archive, lambda: None):
        yield {each.name: each for each in read_profiles(books.ledger, T0, books.now)}
        change()


def test_a_burst_is_its_own_workloads_whichever_way_it_came_in(open_books):
    books = open_books(prices=PRICES)
    for name, workload, busy in (("a", "chat", 0.9), ("b", "chat", 0.3), ("c", "code", 0.15)):
        host = Host(name)
        levels = (busy, 0.15, 0.15, 0.5, 0.5, 0.5)
        books.send(*(host.sample(300, [gpu(0, n, owner=0)], [serving(workload)]) for n in levels))
    rows = (f"{T0 + 300 * n},d,0,H100-SXM,{busy},filed\n" for n, busy in enumerate((10, 70, 10)))
    header = "time,host,device,accelerator,utilization_pct,workload\n"
    books.take(header + "".join(rows), interval=300)
    for profiles in each_state(books):
        assert {name: list(each.steps.burst) for name, each in profiles.items()} == {
            "chat": approx([(0.9 + 0.3) / (0.4 + 0.2), 1]),
            "code": [1, 1],
            "filed": approx([70 / 30]),
        }


@pytest.mark.parametrize("other_bounds", [(0.1, 0.5, 2.0), (0.3, 1.0, 4.0)])
def test_a_steps_latency_is_the_p95_of_all_its_hosts(open_books, other_bounds):
    books, chance = open_books(prices=PRICES), random.Random(1)
    hosts = [(Host("a"), (0.1, 0.5, 2.0)), (Host("b"), other_bounds)]
    expected = []
    for _ in range(24):
        merged, samples = {}, []
        for host, bounds in hosts:
            counts = tuple(chance.choice((0, 0, 1, 400)) for _ in range(4))
            merged[bounds] = [*map(sum, zip(counts, merged.get(bounds, [0] * 4), strict=True))]
            work = [serving(ttft_seconds=Histogram(bounds, counts))]
            samples.append(host.sample(HOUR / 4, [gpu(owner=0)], work))
        books.send(*samples)
        expected.append(quantile(merged, 0.95))
    for profiles in each_state(books):
        chat = profiles["chat"]
        assert [chat.latency_at(step.start)[0] for step in chat.steps] == approx(expected)
