"""The sample of each host that is kept for the pages."""

import pytest

from fleet_collector.ledger import device_readings
from fleet_core.messages import Meter
from tests.support.books import T0, Host


@pytest.mark.parametrize(
    ("feeds", "watts"), [((400, 500), 900), ((0,), None), ((400, 0), None), ((), None)]
)
def test_a_host_meter_that_reads_zero_is_unknown(open_books, feeds, watts):
    books = open_books(now=T0 + 60)
    meters = tuple(Meter("host", str(n), each) for n, each in enumerate(feeds))
    books.send(Host().sample(60, meters=meters))
    assert device_readings.latest(books.ledger)["h1"].wall_watts == watts


@pytest.mark.parametrize(("hosts", "found"), [(None, ["a", "b"]), (["A"], ["a"]), ([], [])])
def test_a_filter_keeps_only_the_hosts_that_it_names(open_books, hosts, found):
    books = open_books(now=T0 + 60)
    books.send(*(Host(name, epoch=name).sample(60) for name in "ab"))
    assert sorted(device_readings.latest(books.ledger, hosts)) == found
