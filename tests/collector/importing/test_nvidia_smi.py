"""Logs in the format of `nvidia-smi --query-gpu ... --format=csv`. They are simulated."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from fleet_core.errors import InputError
from tests.collector.importing.books import START

FIELDS = "timestamp,index,name,utilization.gpu,power.draw,memory.used,memory.total,pstate"
HEADER = (
    "timestamp, index, name, utilization.gpu [%], power.draw [W], memory.used [MiB], "
    "memory.total [MiB], pstate\n"
)
READINGS = "NVIDIA H100 80GB HBM3, 75 %, 400.00 W, 40000 MiB, 80000 MiB, P0"


def log(rounds=6, step=10.0, start=START, zone="UTC", readings=READINGS):
    times = [(start + n * step + gpu * 0.003, gpu) for n in range(rounds) for gpu in (0, 1)]
    stamp = "{:%Y/%m/%d %H:%M:%S.%f}".format
    return "".join(
        f"{stamp(datetime.fromtimestamp(time, ZoneInfo(zone)))[:-3]}, {gpu}, {readings}\n"
        for time, gpu in times
    )


def without(text, *parts):
    for part in parts:
        text = text.replace(part, "")
    return text


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (HEADER + log(), {}),
        (HEADER + without(log(), " %", " W", " MiB"), {}),
        (HEADER + log(3) + HEADER + log(3, start=START + 30), {}),
        (HEADER + log() + "2026/03/01 00:01:00.000, 0, NVIDIA H1", {}),
        (log(), {"fields": FIELDS}),
        (without(HEADER + log(), " index,", " 0,", " 1,"), {"devices": 2}),
        (without(HEADER + log(), " name,", " NVIDIA H100 80GB HBM3,"), {"accelerator": "H100-SXM"}),
        (HEADER.replace("draw", "draw.instant").replace("index", "uuid") + log(), {}),
    ],
    ids=["units", "nounits", "restarted", "cut short", "noheader", "no id", "no name", "uuid"],
)
def test_each_form_of_log_books_the_same(books, content, options):
    outcome = books.take(content, host="gpu-01", **options)
    total = books.by("host", "accelerator")["gpu-01", "H100-SXM"]
    figures = ("busy_s", "idle_s", "unobserved_s", "measured_j", "peak_memory_fraction")
    assert [total[name] for name in figures] == pytest.approx([90, 30, 0, 48_000, 0.5])
    assert outcome.silences == 0


@pytest.mark.parametrize("mark", ["[N/A]", "N/A", "[Not Supported]", "[GPU requires reset]"])
def test_a_reading_that_is_not_available_is_unknown(books, mark):
    readings = READINGS.replace("75 %", mark).replace("400.00 W", mark)
    books.take(HEADER + log(readings=readings), host="a")
    total = books.total()
    assert (total["unobserved_s"], total["idle_s"], total["measured_s"]) == (120, 0, 0)


def test_the_loops_drift_is_not_a_gap(books):
    outcome = books.take(HEADER + log(100, step=1.3), host="a", interval=1)
    assert (outcome.silences, outcome.booked_s) == (0, pytest.approx(2 * (99 * 1.3 + 1)))


def test_the_hour_that_local_time_repeats_is_booked_twice_over(books):
    night = datetime.fromisoformat("2025-10-25T23:00Z").timestamp()
    content = HEADER + log(48, step=300, start=night, zone="Europe/Paris")
    outcome = books.take(content, host="a", zone=ZoneInfo("Europe/Paris"))
    assert (outcome.silences, books.telemetry.since) == (0, night)
    assert books.total()["hours"] == pytest.approx(8)


@pytest.mark.parametrize(
    ("content", "host", "message"),
    [
        (HEADER + log(), "", "pass --host"),
        (log(), "a", "without a header; .* --fields"),
        (without(HEADER, "timestamp, "), "a", "has no timestamp; log with: nvidia-smi"),
        (without(HEADER + log(step=0.006), " index,", " 0,", " 1,"), "a", "pass --devices"),
        (without(HEADER, " name,"), "a", "pass --accelerator"),
        (HEADER + log(1) + "2026/03/01 00:00:05.000, 0\n" + log(), "a", "line 4: 2 cells under 8"),
    ],
)
def test_what_a_log_lacks_is_asked_for(books, content, host, message):
    with pytest.raises(InputError, match=message):
        books.take(content, host=host)


def unindexed(text):
    return without(HEADER + text, " index,", " 0,", " 1,")


@pytest.mark.parametrize("devices", [None, 1, 2, 4])
def test_the_times_show_how_many_devices_take_turns(books, devices):
    books.take(unindexed(log(4, step=60)), host="a", devices=devices)
    assert books.total()["busy_s"] == pytest.approx(0.75 * 480)
    assert books.total()["hours"] == pytest.approx(480 / 3600, rel=1e-4)
    assert any("show 2 devices" in each for each in books.warnings) == (devices != 2)


def test_a_lost_line_does_not_put_the_turns_out_of_step(books):
    lines = log(12, step=60).splitlines(keepends=True)
    books.take(unindexed("".join(lines[:19] + lines[20:])), host="a")
    total = books.total()
    assert (total["hours"], total["unobserved_s"]) == pytest.approx((24 / 60, 60), rel=1e-3)


@pytest.mark.parametrize("devices", [None, 4])
def test_one_device_that_stalls_is_neither_three_nor_switched_off(books, devices):
    rows = "".join(f"{START + second}, 50\n" for second in (0, 1, 2, 6, 7, 8, 12, 13, 14))
    given = {"host": "a", "accelerator": "H100-SXM", "devices": devices}
    outcome = books.take("timestamp, utilization.gpu\n" + rows, **given)
    assert (books.total()["busy_s"], books.total()["unobserved_s"]) == pytest.approx((4.5, 6))
    assert outcome.silences == 0


@pytest.mark.parametrize("interval", [None, 3600])
@pytest.mark.parametrize(
    ("message", "lost"),
    [
        ("Unable to determine the device handle for GPU1: 0000:41:00.0: Unknown Error", 1),
        ("Failed to initialize NVML: Unknown Error", 1),
        ("Failed to initialize NVML: Unknown Error", 2),
        ("1772326800, No devices were found", 2),
    ],
)
def test_a_round_that_failed_is_unobserved(books, message, lost, interval):
    lines = log(5, step=3600).splitlines(keepends=True)
    content = "".join([HEADER, *lines[:2], message + "\n", *lines[2 : 4 - lost], *lines[4:]])
    books.take(content, host="a", interval=interval)
    total = books.total()
    figures = (total["hours"], total["unobserved_s"] / 3600, total["measured_j"] / 3.6e6)
    assert figures == pytest.approx((10, lost, 0.4 * (10 - lost)), rel=1e-5)
    assert any("line 4" in each and message[-20:] in each for each in books.warnings)


def test_one_failure_does_not_bill_a_long_silence(books):
    content = HEADER + log() + "No devices were found\n" + log(start=START + 86400)
    assert books.take(content, host="a").silences == 1
    assert books.total()["unobserved_s"] == pytest.approx(20, abs=0.1)


DMON = """\
#Date       Time        gpu    pwr  gtemp  mtemp     sm    mem
#YYYYMMDD   HH:MM:SS    Idx      W      C      C      %      %
"""


def test_dmon_is_read(books):
    rows = " 20260314   00:00:00      0    400     55      -     80     30 \n"
    rows += DMON + " 20260314   00:00:10      0    200     50      -     40     10\n"
    books.take(DMON + rows, host="a", accelerator="L4")
    figures = [books.total()[name] for name in ("busy_s", "idle_s", "measured_j")]
    assert figures == pytest.approx([12, 8, 6000])
    with pytest.raises(InputError, match="log with: nvidia-smi dmon -o DT"):
        books.take("# gpu pwr sm\n0 400 80\n", host="a", accelerator="L4")
