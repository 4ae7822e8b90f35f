"""What a telemetry CSV books."""

import time
from zoneinfo import ZoneInfo

import pytest
from pytest import approx

from fleet_core.errors import InputError
from tests.collector.importing.books import COLUMNS, START, Books, minutes, row

UUID = "GPU-00000000-1111-2222-3333-44444444444{}".format


def test_an_hour_of_rows_is_booked_in_full(books):
    cells = {"power_watts": 500, "memory_used_mib": 20480, "host_watts": 3000, "team": "search"}
    counts = {"input_tokens": 700, "output_tokens": 100, "requests": 3}
    cells |= {"utilization_pct": 25, "workload": "chat", "model": "llama"}
    books.take(minutes(0, 60, (0, 1), **cells, **counts))
    ((labels, total),) = books.by("team", "workload", "accelerator", "purpose").items()
    assert labels == ("search", "chat", "H100-SXM", "inference")
    expected = {"busy_cost": 1, "idle_cost": 3, "unobserved_cost": 0, "measured_j": 3.6e6}
    expected |= {"host_j": 3 * 3.6e6, "peak_memory_fraction": 0.25}
    expected |= {name: count * 120 for name, count in counts.items()}
    assert {name: total[name] for name in expected} == approx(expected)


def test_an_empty_cell_is_unknown_and_not_zero(books):
    books.take([row(0, utilization_pct=None, power_watts=100), row(60, utilization_pct=0)])
    total = books.total()
    assert (total["unobserved_s"], total["idle_s"], total["measured_s"]) == (60, 60, 60)
    assert total["output_s"] == total["memory_s"] == total["host_s"] == 0


def test_an_unknown_accelerator_is_unpriced_and_named(books):
    books.take(minutes(0, 60, accelerator="H100"))
    assert (books.total()["cost"], books.total()["unpriced_s"]) == (0, 3600)
    assert "'H100' is not in the catalogue" in books.warnings[0]


def test_a_tpu_without_watts_is_modelled(books):
    books.take(minutes(0, 60, accelerator="tpu_v6e"))
    assert books.total()["modelled_j"] == approx(210 * 3600)


def test_a_long_row_is_spread_over_its_time(books):
    books.take([row(0, output_tokens=1001)], interval=7200)
    first, second = books.total(until=START + 3600), books.total(since=START + 3600)
    assert first["cost"] == second["cost"] == approx(2)
    assert first["output_tokens"] + second["output_tokens"] == 1001


def test_a_device_that_workloads_share_is_counted_once(books):
    """As in https://github.com/NVIDIA/dcgm-exporter/issues/582, each shows the whole card."""
    shared = {"power_watts": 400, "host_watts": 1000, "output_tokens": 10}
    books.take(minutes(0, 60, workload="x", **shared) + minutes(0, 60, workload="y", **shared))
    for total in books.by("workload").values():
        assert (total["cost"], total["measured_j"]) == approx((1, 200 * 3600))
        assert (total["host_j"], total["output_tokens"]) == approx((500 * 3600, 600))


@pytest.mark.parametrize("others", [None, 2000])
def test_host_watts_count_once_on_one_row_or_on_all(books, others):
    books.take(minutes(0, 60, host_watts=2000) + minutes(0, 30, (1, 2), host_watts=others))
    assert books.total()["host_j"] == approx(2000 * 3600)


def test_a_missing_device_is_unobserved_while_its_host_reports(books):
    cells = {"accelerator": "L4", "team": "ads"}
    outcome = books.take(minutes(0, 60, **cells) + minutes(10, 30, [1], **cells))
    total = books.by("team")["ads",]
    assert (total["cost"], total["unobserved_s"], outcome.gaps_billed_s) == approx((6, 2400, 2400))
    books.take(minutes(0, 60, (0, 1), **cells))
    assert (books.total()["cost"], books.total()["unobserved_s"]) == approx((6, 0))


def test_a_silent_host_is_billed_only_on_request(books):
    rows = minutes(0, 20, (0, 1)) + minutes(30, 40, (0, 1)) + minutes(160, 170, (0, 1))
    outcome = books.take(rows)
    assert (outcome.silences, outcome.silent_host_s, outcome.longest_silence_s) == (2, 7800, 7200)
    assert books.total()["hours"] == approx(80 / 60)
    outcome = books.take(rows, bill_gaps=600)
    assert (outcome.silences, outcome.booked_s, books.total()["unobserved_s"]) == (1, 0, 1200)


def test_cards_added_during_downtime_are_not_billed_before_it(books):
    for _ in range(2):
        books.take(minutes(2, 62, accelerator="L4") + minutes(70, 130, (0, 1), accelerator="L4"))
        assert (books.total()["hours"], books.total()["cost"]) == approx((3, 12))


def test_a_replaced_card_is_not_billed_beside_its_successor(books):
    rows = minutes(0, 60, [UUID(0)], accelerator="L4") + minutes(0, 30, [UUID(1)], accelerator="L4")
    books.take(rows + minutes(30, 60, [UUID(2)], accelerator="L4"))
    assert (books.total()["hours"], books.total()["cost"]) == approx((2, 6))


def test_files_that_split_a_host_pay_its_price_once(books):
    for device in (0, 1, 2, 1):
        books.take(minutes(5, 65, [device], accelerator="L4"))
        assert books.total()["cost"] == approx(6)
    books.take(minutes(5, 65, accelerator="L4"), devices=4)
    assert (books.total()["hours"], books.total()["cost"]) == approx((3, 4.5))


def test_one_device_under_two_kinds_of_name_is_refused(books):
    books.take(minutes(0, 60))
    assert books.take(minutes(0, 60, ["GPU 0"])).booked_s == 0
    with pytest.raises(InputError, match="name devices the same way"):
        books.take(minutes(30, 90, [UUID(0)]))
    assert books.total()["hours"] == approx(1)


def test_time_booked_under_other_prices_is_pointed_out(books, tmp_path):
    books.take(minutes(0, 60))
    later = Books(tmp_path, "accelerator,price,per\nH100-SXM,9,device-hour\n")
    later.take(minutes(0, 60, host="b"))
    later.ledger.close()
    assert "fleetctl reprice --since 2026-03-01" in later.warnings[0]


def test_jitter_leaves_no_gaps_and_overlap_no_extra_tokens(books):
    rows = [
        row(60 * n + n * 7 % 3 + d / 50, d, output_tokens=900) for n in range(40) for d in (0, 1)
    ]
    for part in (rows[:20], rows[10:42], rows[42:], rows):
        outcome = books.take(part, interval=60)
    assert (outcome.silences, books.total()["output_tokens"]) == (0, 900 * 80)
    assert (books.total()["hours"], books.total()["unobserved_s"]) == approx((80 / 60, 0))


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ((0, 300), 300),
        ((0, 10, 20, 500, 510), 10),
        ((0, 0.5, 1), 0.5),
        ((0, 86400), 86400),
        ((0, 604800, 1209600), 604800),
    ],
)
def test_the_interval_is_inferred(books, times, seconds):
    books.take([row(each) for each in times])
    assert books.total()["hours"] * 3600 == approx(seconds * len(times))


@pytest.mark.parametrize(
    "time",
    [
        "2026-03-01T05:30:00+05:30",
        "1772323200",
        "1772323200000",
        "2026-03-01 01:00",
        "1 Mar 2026 1:00 AM",
    ],
)
def test_times_in_any_form_are_the_same_instant(books, time):
    books.take([row(0, time=time)], interval=60, zone=ZoneInfo("Europe/Paris"))
    assert books.telemetry.since == START


def test_a_spreadsheets_file_books_the_same(books):
    books.take(
        "\ufeffGPU usage;;;;;;\r\n\r\nTime;Host;Device;Accelerator;Utilization pct;Power (kW);"
        "Output tokens\r\n01.03.2026 00:00;a;0,0;H100-SXM;12,5%;0,5;12.000\r\n;;;;;;\r\n"
        "01.03.2026 01:00;a;0;H100-SXM;37,5;1,250;1.200.000\r\n"
    )
    total = books.total()
    assert (total["busy_s"], total["measured_j"]) == approx((1800, 1750 * 3600))
    assert total["output_tokens"] == 1_212_000
    assert "read as UTC" in books.warnings[0]


GOOD = minutes(0, 30)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (row(0, 1, output_tokens=10**16), "line 32: output_tokens '1000.* is too large"),
        (row(0, 1, power_watts=-5), "line 32: power_watts '-5' is negative"),
        (row(0, 1, power_watts="inf"), "line 32: power_watts 'inf' is not a number"),
        (row(0, 1, power_watts="1_0"), "line 32: power_watts '1_0' is not a number"),
        (row(0, 1, output_tokens=1.5), "line 32: output_tokens '1.5' is not a whole"),
        (row(0, time="03/04/2026 10:00"), "line 32: time .* is ambiguous"),
        (row(0, time="1.77232E+09"), "line 32: time .* is not a date"),
        (row(0, time="2206-03-01"), "line 32: time .* is in the future"),
        (row(0, time=None), "line 32: time has no value"),
        (row(0, host=None), "line 32: host has no value"),
        (row(0, device=None), "line 32: device has no value"),
        (row(0, 1)[:30], "line 32: 4 cells under 14"),
        (row(60, utilization_pct=51), "line 32: differs from line 3 about device 0 of a"),
        (row(60, team="ads"), "line 32: differs from line 3"),
        (row(60, accelerator="L4"), "line 32: device 0 of a has another accelerator"),
        (row(0, host="b") + "\n" + row(10, host="b"), "10s apart on b but 1m on a"),
        ("\n".join(row(t, host="b") for t in (0, 60, 180, 300)), "of b are from 1m to 2m apart"),
    ],
)
def test_a_refused_file_books_nothing(books, last, message):
    with pytest.raises(InputError, match=f"rows.csv: .*{message}"):
        books.take([*GOOD, last])
    assert books.by() == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (COLUMNS, "no rows"),
        ([row(0), row(0, 1)], "pass --interval"),
        ([row(0), row(200 * 86400)], "200d apart, which may be a gap; pass --interval"),
        ([row(day * 86400) for day in (0, 30, 60, 90)], "30d apart"),
        ([row(0), row(3 * 86400)], "3d apart"),
        ([row(0), row(19_020)], "5h17m apart"),
        (minutes(0, 2, utilization_pct=129) + minutes(2, 3), "line 2: .*'129' is above 100"),
        ("time,host,device,accelerator,label_a-b,label_a_b\n", "line 1: .*a_b"),
        ("time,host,device\n", "no accelerator column"),
        ("time,host,device,accelerator,memory_used\n", "did you mean memory_used_mib"),
        ([row(0, time="2025-10-26 02:30")], "happened twice in Europe/Paris"),
        ([row(0, time="2026-03-29 02:30")], "never happened in Europe/Paris"),
    ],
)
def test_a_file_that_leaves_doubt_is_refused(books, content, message):
    with pytest.raises(InputError, match=message):
        books.take(content, zone=ZoneInfo("Europe/Paris"))


@pytest.mark.parametrize(
    ("rows", "interval", "warning"),
    [
        (minutes(0, 5, utilization_pct=0.85), None, "not a fraction"),
        (GOOD, 10, "the time between them is a gap"),
        (GOOD, 300, "each ends where the next begins"),
    ],
)
def test_a_likely_slip_is_pointed_out(books, rows, interval, warning):
    books.take(rows, interval=interval)
    assert warning in books.warnings[0]


def test_holes_in_the_counts_are_pointed_out_but_counts_on_one_device_are_not(books):
    books.take([*minutes(0, 15, output_tokens=10), *minutes(0, 30, devices=(1,))])
    assert books.telemetry.warnings == []
    books.take([*minutes(30, 40, output_tokens=10), *minutes(40, 60)])
    (said,) = books.telemetry.warnings
    assert "output_tokens is empty in 5 rows" in said


@pytest.mark.parametrize("wild", [3100, "9223372036854775794", "3100 %"])
def test_an_impossible_reading_is_unknown(books, wild):
    cells = enumerate((50, wild, 50))
    books.take([row(3600 * hour, utilization_pct=each, power_watts=400) for hour, each in cells])
    figures = [books.total()[name] for name in ("busy_s", "idle_s", "unobserved_s", "measured_j")]
    assert figures == approx([3600, 3600, 3600, 1.2 * 3.6e6])
    assert "line 3: utilization_pct" in books.warnings[0]
    assert "1 impossible reading left out" in books.warnings[0]


def test_a_row_that_has_begun_is_booked_but_not_far_ahead(books):
    now = int(time.time()) - START
    books.take([row(now - 60)], interval=3600)
    assert (books.total()["hours"], books.telemetry.warnings) == (approx(1), [])
    books.take([row(now - 86400, host="b", output_tokens=7000)], interval=7 * 86400)
    total = books.by("host")["b",]
    assert (total["hours"], total["output_tokens"]) == approx((24, 1000), rel=0.01)
    assert "left for a later import" in books.warnings[0]
    with pytest.raises(InputError, match=r"line 2: time .* is in the future.*--tz"):
        books.take([row(now + 3600, host="c")], interval=60)


def test_columns_of_the_users_own_stay_unused(books):
    header = "time,host,device,accelerator,workload_name,name,uuid,gpu,memory_used_pct"
    books.take(f"{header}\n{START},a,0,L4,x,job,1,2,3\n", interval=3600)
    assert list(books.by("accelerator", "workload")) == [("L4", "")]
    assert "not used: workload_name, name, uuid, gpu, memory_used_pct" in books.warnings[0]
