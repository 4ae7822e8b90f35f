"""Impossible readings become unknown, and excess labels `other`. Neither costs any money."""

import pytest
from pytest import approx

from fleet_collector.ledger import hosts, streams
from fleet_collector.views.status import read_fleet_status
from fleet_core.messages import Histogram, Meter
from tests.support.books import HOUR, ONE_DOLLAR, T0, Host, gpu, serving

FLOOD = Histogram((1.0,), (10**13, 0))


@pytest.mark.parametrize(
    ("device", "workload", "meter", "unknown"),
    [
        ({"energy_joules": 1e15, "utilization": None}, {}, 5e3, "energy_kwh"),
        ({"power_watts": 1e9, "utilization": None}, {}, 5e3, "energy_kwh"),
        ({"observed_seconds": 1e15}, {}, 5e3, "utilization"),
        ({}, {"output_tokens": 10**13}, 5e3, "output_tokens"),
        ({}, {"input_tokens": 10**13}, 5e3, "input_tokens"),
        ({}, {}, 1e15, "host_energy_kwh"),
        ({"power_throttled_seconds": 1e15}, {}, 5e3, ""),
        ({}, {"ttft_seconds": FLOOD}, 5e3, ""),
    ],
)
def test_an_impossible_reading_is_unknown_counted_and_shown(
    open_books, device, workload, meter, unknown
):
    books = open_books(prices=ONE_DOLLAR, now=T0 + 10)
    meters = (Meter("host", "bmc", meter),)
    books.send(Host().sample(10, [gpu(owner=0, **device)], [serving(**workload)], meters=meters))
    total = books.total()
    assert total["cost"] == approx(10 / HOUR)
    assert not unknown or total[unknown] is None
    assert books.counters()["implausible_samples"] == 1
    name = next(iter(device | workload), "watts")
    assert name in hosts.listing(books.ledger)[0].notices["implausible_samples"].text
    assert "impossible readings" in read_fleet_status(books.settings, books.ledger).problems[0]
    books.now += 120
    assert hosts.listing(books.ledger)[0].state == "silent"


def test_the_largest_real_readings_stand(open_books):
    books = open_books()
    wafer, frontend = gpu(owner=0, energy_joules=23e4), serving(output_tokens=10**8)
    books.send(Host().sample(10, [wafer], [frontend]))
    assert (books.total()["energy_kwh"], books.total()["output_tokens"]) == (23e4 / 3.6e6, 10**8)


def test_a_host_whose_last_sample_spanned_days_still_falls_silent(open_books):
    books = open_books(now=T0 + 100 * HOUR)
    books.send(Host().sample(100 * HOUR))
    books.now += 4 * HOUR
    assert hosts.listing(books.ledger)[0].state == "silent"
    assert streams.count_hosts(books.ledger) == (1, 0)


def test_new_labels_count_in_their_samples_hour_and_the_excess_is_folded(open_books):
    books, host = open_books(prices=ONE_DOLLAR, toml="[ledger]\nnew_series_per_hour = 3"), Host()
    jobs = [serving(f"job-{n}", team="search", labels={"run": str(n)}) for n in range(8)]
    (ack,) = books.send(*(host.sample(900, [gpu(owner=0)], [job]) for job in jobs))
    assert (ack.ranges, ack.refused) == (((1, 8),), ())
    costs = {name: row["cost"] for name, row in books.rows("workload").items()}
    assert costs == {f"job-{n}": 0.25 for n in (0, 1, 2, 4, 5, 6)} | {"other": 0.5}
    assert books.rows("team")["search"]["output_tokens"] == 8000
    assert books.counters()["folded_series"] == 2
    assert "booked as other" in hosts.listing(books.ledger)[0].notices["folded_series"].text


@pytest.mark.parametrize("invents", ["team", "rack", "label", "key", "device"])
def test_a_host_that_invents_anything_is_bounded_and_billed(open_books, invents):
    books, host = open_books(prices=ONE_DOLLAR, toml="[ledger]\nnew_series_per_hour = 2"), Host()
    for n in range(60):
        fields = {"label": {"labels": {"run": str(n)}}, "key": {"labels": {f"k{n}": "v"}}}
        fields |= {"team": {"team": f"t{n}"}, "rack": {"rack": f"r{n}"}, "device": {}}
        second = gpu(1, name=f"chip {n}" if invents == "device" else "chip")
        books.pipeline.receive(*host.sample(30, [gpu(), second], **fields[invents]))
        host.time += 30  # and so are its gaps
    books.send()
    assert books.ledger.db.execute("SELECT count(*) FROM series").fetchone()[0] <= 30
    assert books.total()["cost"] == approx(119 * 30 / HOUR)
    assert books.total()["device_hours"] == approx(2 * 119 * 30 / HOUR)
