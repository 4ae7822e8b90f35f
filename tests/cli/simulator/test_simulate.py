"""`fleetctl simulate` against a real broker and a real collector."""

import json
import time

import pytest

from fleet_core.units import HOUR, format_time
from tests.support.processes import FLEETCTL, Process, fleetctl, fleetctl_json, free_port, wait_for
from tests.support.servers import Mosquitto

END = int(time.time() // HOUR) * HOUR
LAST_HOUR = ("--since", format_time(END - HOUR), "--until", format_time(END))


def collector(folder, broker, extra=""):
    fleetctl("simulate", "--tables", folder)
    (folder / "collector.toml").write_text(f"""
        state_dir = "state"
        listen = "off"
        prices = "prices.csv"
        racks = "racks.csv"
        [mqtt]
        url = "{broker.url}"
        {extra}
    """)
    return Process(
        [*FLEETCTL, "collector", "run", "--config", folder / "collector.toml"], folder / "log"
    )


def test_samples_that_the_broker_dropped_are_sent_again_and_booked_once(tmp_path):
    config = ("--config", tmp_path / "collector.toml")
    small_queue = "allow_anonymous true\nmax_queued_messages 60"
    with Mosquitto(tmp_path / "broker", small_queue) as broker:
        daemon = collector(tmp_path, broker)
        with daemon:
            fleetctl("simulate", *config, "--devices", 1, "--since", "3h", "--duration", "10s")
        # The collector is away, so the broker keeps 60 of the 180 samples and drops the rest.
        command = [*FLEETCTL, "simulate", *config, *LAST_HOUR, "--interval", "5m", "--format=json"]
        with Process(command, tmp_path / "simulate.log") as simulate:
            wait_for(lambda: "no collector answers" in simulate.output(), "the warning")
            with daemon:
                assert simulate.child.wait(120) == 0, simulate.output()

    tally = json.loads(simulate.output()[simulate.output().index("{\n") :])
    assert (tally["published"], tally["acknowledged"]) == (180, 180)
    assert tally["resent"] >= 120
    report = fleetctl_json("report", *config, *LAST_HOUR)
    assert report["simulated"]
    assert report["total"]["device_hours"] == pytest.approx(120)
    assert report["total"]["unobserved_cost"] == report["total"]["list_priced_device_hours"] == 0


def test_bursts_fit_the_queue_and_refusals_are_reported(tmp_path):
    config = ("--config", tmp_path / "collector.toml")
    with (
        Mosquitto(tmp_path / "broker", "allow_anonymous true\nmax_queued_messages 200") as broker,
        collector(tmp_path, broker, '[ledger]\nmax_age = "1d"'),
    ):
        live = fleetctl_json("simulate", *config, "--interval", "1s", "--duration", "3s")
        assert live["acknowledged"] == 45

        tally = fleetctl_json("simulate", *config, *LAST_HOUR, "--interval", "1m", "--burst", 150)
        assert (tally["acknowledged"], tally["resent"]) == (900, 0)

        old = fleetctl("simulate", *config, "--since", "2d", "--duration", "10s", status=1)
        assert "15 refused (too_old)" in old.stdout


def test_without_a_collector_it_fails_unless_told_not_to_wait(mosquitto):
    command = ("simulate", "--broker", mosquitto.url, "--duration", "10s")
    assert "no collector answers" in fleetctl(*command, "--timeout", "5s", status=1).stderr
    tally = fleetctl_json(*command, "--no-ack")
    assert (tally["published"], tally["acknowledged"]) == (15, 0)


def test_an_unreachable_broker_is_named_without_its_password():
    url = f"mqtt://me:hunter2@127.0.0.1:{free_port()}"
    result = fleetctl("simulate", "--broker", url, "--duration", "10s", "--timeout", "1s", status=1)
    assert "the broker cannot be reached" in result.stderr
    assert "hunter2" not in result.stderr + result.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--interval", "100ms"), "--interval must be"),
        (("--since", "1h", "--until", "2h"), "shorter than --interval"),
        (("--faults", "--duration", "1m"), "14 intervals"),
        (("--workloads", "99"), "from 1 to 15 workloads"),
    ],
)
def test_bad_options_exit_2(tmp_path, options, message):
    assert message in fleetctl("simulate", "--tables", tmp_path, *options, status=2).stderr


def test_a_users_price_list_is_not_overwritten(tmp_path):
    (tmp_path / "prices.csv").write_text("mine")
    assert "prices.csv exists" in fleetctl("simulate", "--tables", tmp_path, status=2).stderr
    assert [path.read_text() for path in tmp_path.glob("*.csv")] == ["mine"]


@pytest.mark.parametrize("option", ["--interval", "--duration", "--timeout"])
def test_a_bad_duration_names_its_option(tmp_path, option):
    said = fleetctl("simulate", "--tables", tmp_path, option, "soon", status=2).stderr
    assert f"{option}: 'soon'" in said
