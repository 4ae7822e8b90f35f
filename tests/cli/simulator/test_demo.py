"""`fleetctl demo`, as a new user runs it."""

import json
import re
import time
from types import SimpleNamespace

import pytest

from fleet_core.units import DAY
from fleetctl.simulator import build_fleet
from tests.dashboards.grafana import View
from tests.support.processes import FLEETCTL, Process, fleetctl, fleetctl_json, free_port, wait_for
from tests.support.servers import Mosquitto, open_url

FLEET = build_fleet(7, holders=True)
WEEKS_COST = 168 * sum(8 * host.deployment.job.chip.price_per_hour for host in FLEET.hosts)


@pytest.fixture
def demo(tmp_path_factory, influx):
    """One demo with every option, since each simulates a whole week."""
    folder, database = tmp_path_factory.mktemp("demo"), influx.new_database()
    kept, target = folder / "my demo", ("--influxdb", influx.url, "--database", database)
    command = [*FLEETCTL, "demo", "--seed", 7, "--keep", kept, "--format", "json", *target]
    with Mosquitto(folder / "broker") as broker:
        command += ["--serve", "--listen", "127.0.0.1:0", "--broker", broker.url]
        env = {"FLEET_STATE_DIR": str(folder / "real"), "FLEET_INFLUXDB__DATABASE": "real"}
        with Process(command, folder / "log", env=env) as process:

            def announced():
                assert process.running, process.output()
                return re.search(r"running at (\S+)", process.output())

            url = wait_for(announced, "the page's address", timeout=200)[1].rstrip("/")
            text = process.output()
            report, _ = json.JSONDecoder().raw_decode(text[text.index("{\n") :])
            yield SimpleNamespace(
                report=report, url=url, kept=kept, target=target, database=database, broker=broker
            )
            assert process.stop() == 0


def test_a_week_finds_what_was_planted_and_can_be_explored_served_and_graphed(demo, influx):
    found = {(finding["kind"], finding["subject"]) for finding in demo.report["findings"]}
    assert found == {(case.kind, case.subject) for case in FLEET.planted}
    assert len(found) == 4
    assert demo.report["simulated"]
    assert demo.report["total"]["cost"] == pytest.approx(WEEKS_COST)
    assert not (demo.kept.parent / "real").exists()

    config = ("--config", demo.kept / "collector.toml")
    week = ("--since", demo.report["since"], "--until", demo.report["until"])
    assert fleetctl_json("report", *config, *week)["total"]["cost"] == pytest.approx(WEEKS_COST)
    assert "TPU-v6e" in fleetctl("advise", *config).stdout
    assert demo.report["total"]["unallocated_cost"] > 0
    (notebook,) = fleetctl_json("jobs", "lab/notebook-0", *config)["jobs"]
    assert (notebook["utilization"], notebook["saving"]) == (0, notebook["cost"])
    racks = fleetctl("racks", *config).stdout
    assert racks.startswith("SIMULATED")
    assert "ams1-r03" in racks
    assert fleetctl("savings", *config).stdout.startswith("SIMULATED")

    now = time.time()
    live = f'SELECT * FROM "raw"."host" WHERE time > {now:.0f}s'
    wait_for(lambda: influx.query(demo.database, live), "a live sample")
    assert "fleetctl-demo" in demo.broker.output()
    with open_url(f"{demo.url}/api/v1/report?since=8d", timeout=60) as reply:
        served = json.load(reply)["total"]
    assert served["cost"] > WEEKS_COST
    assert served["unobserved_cost"] == 0
    shown = View(influx, demo.database, "fleet-cost", now - 8 * DAY, now).number("Spend")
    assert shown == pytest.approx(served["cost"], rel=0.01)  # but for the open hour

    assert "already holds a state" in fleetctl("demo", "--keep", demo.kept, status=2).stderr
    assert "already holds cost entries" in fleetctl("demo", *demo.target, status=2).stderr


def test_bad_options_are_refused_before_the_week_is_simulated(tmp_path):
    closed = f"http://me:hunter2@127.0.0.1:{free_port()}"
    for options, message in [
        (("--influxdb", closed), "--influxdb: cannot use"),
        (("--broker", f"mqtt://127.0.0.1:{free_port()}"), "needs --serve"),
        (("--by", "tean"), "did you mean team"),
    ]:
        result = fleetctl("demo", *options, status=2, env={"TMPDIR": str(tmp_path)})
        assert message in result.stderr
        assert "hunter2" not in result.stderr
        assert not result.stdout
    assert not list(tmp_path.iterdir())
