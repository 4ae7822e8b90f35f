"""Units, topics and figures as text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_core import text, topics, units
from fleet_core.backoff import Backoff
from fleet_core.errors import InputError
from fleet_core.topics import Origin


@pytest.mark.parametrize(
    ("parse", "given_text", "value"),
    [
        (units.parse_duration, "1h30m", 5400),
        (units.parse_duration, "250ms", 0.25),
        (units.parse_duration, " 2 D", 172800),
        (units.parse_duration, 10, 10),
        (units.parse_fraction, "89 %", 0.89),
        (units.parse_fraction, 0.3, 0.3),
        (units.parse_size, "1.5GiB", 3 * 2**29),
        (units.parse_size, "2 MB", 2_000_000),
    ],
)
def test_values_as_people_write_them(parse, given_text, value):
    assert parse(given_text) == value


@pytest.mark.parametrize(
    ("parse", "given_text"),
    [
        *((units.parse_duration, bad) for bad in ("1M", "-5s", "", "5 fortnights", True)),
        *((units.parse_fraction, bad) for bad in (89, "nan", "-1%")),
        (units.parse_size, "big"),
    ],
)
def test_an_ambiguous_value_is_refused(parse, given_text):
    with pytest.raises(InputError):
        parse(given_text)


def test_a_date_is_midnight_in_the_zone_and_an_offset_wins():
    kolkata = units.parse_zone("Asia/Kolkata")
    assert units.parse_time("1970-01-02", now=0, zone=kolkata) == 86400 - 19800
    assert units.parse_time("1970-01-02T00:00Z", now=0, zone=kolkata) == 86400
    assert units.parse_time("2h", now=10000) == 2800


@given(st.text(max_size=8), st.text(min_size=1, max_size=8))
def test_any_name_survives_a_topic_and_adds_no_level_or_wildcard(site, host):
    name = topics.topic(Origin(site, host), topics.SAMPLES)
    assert topics.parse(name) == ((site, host), topics.SAMPLES)
    assert not {"+", "#", "\0"} & set(name)
    assert topics.matches(topics.all_hosts(topics.SAMPLES, site), name)


def test_figures_keep_the_digits_that_matter_and_unknown_is_not_zero():
    amounts = [1234.5, 12.345, 0.00123, -5, None]
    assert [text.money(a) for a in amounts] == ["$1,234", "$12.35", "$0.0012", "-$5.00", "-"]
    assert [text.count(n) for n in (950, 12345, 999_999, 0.25)] == ["950", "12.3k", "1M", "0.25"]
    assert text.printable("a\x1b[2J\nb") == r"a\x1b[2J\nb"


def test_retries_slow_down_to_a_ceiling_and_differ():
    backoff = Backoff(1, 8)
    delays = [backoff.next() for _ in range(8)]
    ceilings = [1, 2, 4, 8, 8, 8, 8, 8]
    assert all(top / 2 <= delay <= top for delay, top in zip(delays, ceilings, strict=True))
    assert len(set(delays)) == 8


def test_a_host_whose_name_is_encoded_is_told_why_an_acl_may_not_match():
    assert "encoded name" not in topics.silence_fix(topics.Origin("ams1", "gpu-01"))
    assert "fleet/_/a%2Bb/acks. An ACL's %u" in topics.silence_fix(topics.Origin("", "a+b"))
