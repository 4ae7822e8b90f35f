"""Gaps, backfill, repricing and retirement."""

import sqlite3

import pytest
from pytest import approx

from fleet_collector.ledger import books as books_module
from fleet_collector.ledger import hosts, periods
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Host, gpu, price_list
from tests.support.processes import fleetctl, fleetctl_json

SINCE = ("--since", "2026-03-01")


def hours(books):
    total = books.total()
    return [total[f"{kind}_device_hours"] for kind in ("busy", "idle", "unobserved")]


def test_a_gap_is_billed_while_the_host_stayed_up_and_backfill_replaces_it(open_books):
    """https://github.com/kubecost/kubecost/issues/1965"""
    books, host = open_books(), Host()
    messages = [host.sample() for _ in range(4)]
    books.send(messages[0], messages[3])
    assert hours(books) == approx([1, 1, 2])
    books.settle()
    books.send(messages[2])
    assert hours(books) == approx([1.5, 1.5, 1])
    books.send(messages[1])
    assert hours(books) == [2, 2, 0]


def test_a_host_is_not_billed_while_it_is_gone(open_books):
    books = open_books(now=T0 + 5 * HOUR)
    books.send(Host().sample(), Host(start=T0 + 3 * HOUR, epoch="e2", boot="b2").sample())
    books.now += DAY
    assert hours(books) == [1, 1, 0]
    assert "1 host stopped reporting (h1)" in books.report(since="2026-03-02").notes[0]


def test_a_clock_that_jumps_ahead_bills_no_gap(open_books):
    books, host = open_books(), Host()
    books.send(host.sample(uptime_seconds=4000))
    host.time += DAY
    books.send(host.sample(uptime_seconds=4000 + HOUR))
    assert hours(books) == [1, 1, 0]


def test_time_that_really_passed_is_billed_while_a_clock_is_slewed(open_books):
    books = open_books()
    books.send(Host().sample(3300, seconds=3600.0))
    assert books.total()["device_hours"] == approx(1)


def test_an_agent_that_restarts_spans_its_downtime_as_unobserved(open_books):
    books = open_books()
    books.send(Host().sample(HOUR, [gpu(0, 1.0, observed_seconds=900, energy_joules=3.6e6)]))
    assert (hours(books), books.total()["energy_kwh"]) == (approx([0.25, 0, 0.75]), approx(1))


def test_a_corrected_price_reaches_the_past_only_through_reprice(open_books):
    books, host = open_books(prices=ONE_DOLLAR), Host(team="ads")
    messages = [host.sample(DAY) for _ in range(2)]
    books.send(*messages)
    books.write_tables(prices=price_list("H100-SXM,3,device-hour"))
    books.restart()
    books.send(Host("late", team="ads").sample())  # priced as its period was
    assert books.total()["cost"] == approx(49)
    assert "fleetctl reprice --since 2026-03-02" in books.report(since="2026-03-02").notes[-1]

    command = ("reprice", "--config", books.config, "--since", "2026-03-03")
    expected = {
        "cost_before": 24,
        "cost_after": 72,
        "change": 48,
        "unpriced_device_hours_change": 0,
    }
    assert fleetctl_json(*command, "--dry-run")["total"] == approx(expected)
    assert books.total()["cost"] == approx(49)
    assert "$48.00" in fleetctl(*command).stdout
    assert books.total()["cost"] == approx(25 + 72)
    assert not any("reprice" in note for note in books.report(since="2026-03-03").notes)


def test_a_price_for_the_future_does_not_ask_for_a_reprice(open_books):
    books = open_books(prices=ONE_DOLLAR, now=T0 + HOUR)
    books.send(Host().sample())
    books.write_tables(
        prices=price_list("H100-SXM,2,device-hour,2026-04-01", "H100-SXM,1,device-hour")
    )
    assert books.report(since="2026-03-02").notes == []


def test_a_range_in_two_currencies_is_refused(open_books):
    books, host = open_books(prices=ONE_DOLLAR), Host()
    books.send(host.sample())
    euros = open_books(prices=ONE_DOLLAR, toml='currency = "EUR"')
    euros.send(host.sample())
    assert euros.report(since="2026-03-02T01:00").currency == "EUR"
    with pytest.raises(InputError, match="priced in EUR and USD; run fleetctl reprice"):
        euros.report()


def test_a_silent_host_retires_unless_it_is_prepaid_and_returns_if_it_reports(open_books):
    capacity = "accelerator,count,from,until,host,price\nH100-SXM,1,2026-03-02,2027-01-01,paid,1\n"
    books, rented = open_books(capacity=capacity, now=T0 + 60), Host("rented")
    books.send(rented.sample(60), Host("paid").sample(60))

    def states():
        return {host.host: host.state for host in hosts.listing(books.ledger)}

    books.now += DAY + 1
    books.pipeline.maintain()
    assert states() == {"paid": "silent", "rented": "retired"}
    rented.time = books.now
    books.now += 60
    books.send(rented.sample(60))
    assert states()["rented"] == "reporting"

    config = ("--config", books.config)
    assert "did you mean paid" in fleetctl("hosts", "retire", "piad", *config, status=2).stderr
    fleetctl("hosts", "retire", "paid", *config)
    assert fleetctl_json("hosts", *config)["hosts"][0]["state"] == "retired"


def test_old_days_keep_their_quarter_hours(open_books):
    books = open_books(prices=ONE_DOLLAR, toml='[ledger]\ncompact_above = 0\nkeep_detail = "1d"')
    books.send(Host().sample(DAY))
    books.settle()
    books.pipeline.maintain()
    assert books.total(since="2026-03-02T06:00")["cost"] == approx(18)


def test_a_newer_format_is_refused_and_left_alone(open_books):
    books = open_books()
    books.ledger.db.execute("UPDATE formats SET version = 99")
    for opener in (Ledger.open, Ledger.read):
        with pytest.raises(InputError, match="ledger format 99 is newer"):
            opener(books.settings.state_dir)


def test_a_damaged_ledger_is_named(tmp_path):
    (tmp_path / "ledger.db").write_bytes(b"rubbish" * 999)
    with pytest.raises(InputError, match=r"ledger\.db: file is not a database.*restore"):
        Ledger.read(tmp_path)


def test_reading_creates_and_changes_nothing(open_books, tmp_path):
    with Ledger.read(tmp_path / "absent") as ledger:
        assert periods.extent(ledger) is None
    assert not (tmp_path / "absent").exists()
    with Ledger.read(open_books().settings.state_dir) as ledger, pytest.raises(sqlite3.Error):
        ledger.put("key", 1)


def test_old_periods_are_settled_even_if_the_newest_changes_before_each_step(
    open_books, monkeypatch
):
    monkeypatch.setattr(books_module, "_TRANSACTION_SECONDS", 0)  # as in a fleet of 100,000
    monkeypatch.setattr(books_module, "_BYTES_IN_A_RUN", 0)
    books, host = open_books(), Host()
    books.send(host.sample(HOUR))
    for _ in range(5):
        books.send(host.sample(1))
        books.pipeline.settle()
    assert [p.start for p in periods.within(books.ledger, 0, T0 + DAY, dirty=True)] == [T0 + HOUR]
