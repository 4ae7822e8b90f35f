"""`fleetctl doctor` against real servers."""

import json

import pytest

from fleet_collector.ledger import lineage
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from fleetctl.doctor.broker import check_clock
from fleetctl.doctor.examine import daemon_of, examine
from tests.agent.support import vllm_page
from tests.cli.operations.support import agent_config, collector_config, daemon
from tests.support.nvml import GPU_IS_LOST, Nvml
from tests.support.pages import Pages
from tests.support.processes import REPO, fleetctl, fleetctl_json, free_port, wait_for
from tests.support.servers import Influx, Mosquitto


def nowhere(scheme):
    return f"{scheme}://127.0.0.1:{free_port()}"


async def checks_of(config, timeout=30):
    checks = await examine(config, timeout)
    assert all(check.fix for check in checks if check.status in ("failed", "warning"))
    return {check.name: check for check in checks}


def test_a_sound_fleet_passes_and_nothing_is_booked(tmp_path, mosquitto, influx):
    database = influx.new_database()
    table = f'[influxdb]\nurl = "{influx.url}"\ndatabase = "{database}"'
    collector = collector_config(tmp_path, mosquitto.url, extra=table)
    with Pages({"/metrics": vllm_page()}) as site, Nvml(tmp_path, 2) as nvml, daemon(collector):
        engine = f'deadline = "30s"\n[[engines]]\nurl = "{site.url}"'
        agent = agent_config(tmp_path, mosquitto.url, engine)
        wait_for(lambda: {"name": database} in influx.query("", "SHOW DATABASES"))
        options = ("-c", agent, "-c", collector, "--timeout", "60s")
        result = fleetctl_json("doctor", *options, env=nvml.env)
        assert fleetctl_json("report", "--config", collector)["total"]["device_hours"] == 0
    passed = {(c["part"], c["name"]): c["detail"] for c in result["checks"] if c["status"] == "ok"}
    assert result["ok"]
    assert passed["agent", "devices"] == "2 x NVIDIA H100 80GB HBM3"
    assert passed["agent", "engine"] == "vllm serves m"
    assert passed["collector", "InfluxDB"].endswith(f"takes writes to {database}")
    for name in ("config", "state", "broker", "round trip", "clock"):
        assert {("agent", name), ("collector", name)} <= passed.keys()


def test_each_failure_of_an_agent_comes_with_its_fix(tmp_path):
    config = agent_config(
        tmp_path, nowhere("mqtt"), f'deadline = "30s"\n[[engines]]\nurl = "{nowhere("http")}"'
    )
    with Nvml(tmp_path, 2) as nvml:
        nvml.gpus[1].set(error=GPU_IS_LOST)
        result = fleetctl("doctor", "--config", config, status=1, env=nvml.env | {"COLUMNS": "200"})
    for words in (
        "1 x NVIDIA H100",
        "device 1: the GPU has fallen off the bus",
        "Fix: reset it or reboot",
        "Fix: start the engine",
        "Fix: start the broker",
        "3 failures",
    ):
        assert words in result.stdout


async def test_a_dcgm_exporter_lacks_nothing_only_with_the_shipped_counters(tmp_path):
    lines = (REPO / "systemd/dcgm-counters.csv").read_text().splitlines()
    shipped = [line.partition(",")[0] for line in lines if line[0] != "#"]
    for names, lacking in ((shipped[:2], "the power limit"), (shipped, None)):
        page = "".join(f'{name}{{UUID="GPU-1",gpu="0",modelName="T4"}} 1\n' for name in names)
        with Pages({"/metrics": page}) as site:
            exporter = (
                f'[[devices.exporters]]\npreset = "dcgm-exporter"\nurl = "{site.url}/metrics"'
            )
            checks = await checks_of(agent_config(tmp_path, nowhere("mqtt"), exporter))
        assert (
            lacking in checks["dcgm-exporter"].detail if lacking else "dcgm-exporter" not in checks
        )


async def test_mig_before_hopper_is_a_warning_since_nothing_fixes_it(tmp_path, monkeypatch):
    with Nvml(tmp_path) as nvml:
        nvml.gpus[0].set(slices=[(1, 7, 40448, 100, 50)], gpm=False)
        for name, value in nvml.env.items():
            monkeypatch.setenv(name, value)
        checks = await checks_of(agent_config(tmp_path, nowhere("mqtt"), 'deadline = "30s"'))
    assert checks["nvidia"].status == "warning"


async def test_a_kubelet_that_cannot_be_asked_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBELET_DIR", str(tmp_path))
    checks = await checks_of(agent_config(tmp_path, nowhere("mqtt")))
    assert (checks["kubelet"].status, "as root" in checks["kubelet"].fix) == ("warning", True)


def test_a_bad_configuration_exits_2_and_names_the_key(tmp_path):
    (config := tmp_path / "agent.toml").write_text('intervall = "10s"')
    result = fleetctl("doctor", "--config", config, "--format", "json", status=2)
    assert f"{config}: intervall: unknown key; did you mean interval?" in result.stderr
    assert json.loads(result.stdout)["ok"] is False


async def test_a_broker_without_a_collector_fails_the_round_trip(tmp_path, mosquitto):
    checks = await checks_of(agent_config(tmp_path, mosquitto.url, "sources = []"), timeout=2)
    results = [checks[name].status for name in ("broker", "round trip", "clock", "devices")]
    assert results == ["ok", "failed", "skipped", "warning"]
    assert "check that the collector runs" in checks["round trip"].fix


async def test_a_refused_login_is_named_without_the_password(tmp_path):
    with Mosquitto(tmp_path / "broker", "allow_anonymous false") as broker:
        login = 'username = "u"\npassword_file = "$CREDENTIALS_DIRECTORY/collector-mqtt-password"'
        config = collector_config(tmp_path, broker.url, extra=login)
        assert "collector-mqtt-password" in (await checks_of(config))["broker"].detail
        (tmp_path / "credentials").mkdir()
        (tmp_path / "credentials/collector-mqtt-password").write_text("hush\n")
        check = (await checks_of(config))["broker"]
    assert check.status == "failed"
    assert "mqtt.username" in check.fix
    assert "hush" not in repr(check)


async def test_each_bad_file_of_a_collector_is_named(tmp_path):
    (tmp_path / "prices.csv").write_text("accelerator,price,per\nH100-SXM,cheap,device-hour\n")
    (tmp_path / "rules.yaml").write_text("rules:\n  - {name: A, kind: nonsense}\n")
    (tmp_path / "collector-state").write_text("a file")
    top = 'prices = "prices.csv"\nrules = "rules.yaml"\ntoken_file = "no-token"'
    extra = (
        f'[influxdb]\nurl = "{nowhere("http")}"\n[[notify]]\ntype = "slack"\nurl_file = "no-url"'
    )
    checks = await checks_of(collector_config(tmp_path, nowhere("mqtt"), top, extra))
    for name, word in {
        "state": "not a folder",
        "tables": "prices.csv",
        "rules": "rules.yaml",
        "notify": "no-url",
        "API token": "no-token",
        "InfluxDB": "127.0.0.1",
    }.items():
        assert checks[name].status == "failed"
        assert word in checks[name].detail


async def test_a_rules_file_that_drops_the_shipped_rules_is_a_warning(tmp_path):
    (tmp_path / "rules.yaml").write_text("rules: [{kind: heartbeat}]")
    config = collector_config(tmp_path, nowhere("mqtt"), 'rules = "rules.yaml"', "")
    check = (await checks_of(config))["rules"]
    assert (check.status, check.fix[:19]) == ("warning", "add `shipped: true`")
    assert "no rule notices a silent agent" in check.detail


async def test_influxdb_with_no_database_or_no_login(tmp_path, influx):
    async def check(server):
        table = f'[influxdb]\nurl = "{server.url}"\ndatabase = "{influx.new_database()}"'
        return (await checks_of(collector_config(tmp_path, nowhere("mqtt"), "", table)))["InfluxDB"]

    assert "no database" in (await check(influx)).detail
    with Influx(tmp_path / "guarded", "auth-enabled = true") as guarded:
        guarded.query("", "CREATE USER admin WITH PASSWORD 'hush' WITH ALL PRIVILEGES")
        assert "a login that may write" in (await check(guarded)).fix


async def test_the_second_write_api_is_checked_too(tmp_path, victoria):
    config = collector_config(tmp_path, nowhere("mqtt"), "", f'[influxdb]\nurl = "{victoria.url}"')
    assert (await checks_of(config))["InfluxDB"].status == "ok"


@pytest.mark.parametrize(
    ("collector_time", "status", "words"),
    [
        (1009, "ok", "within"),  # a slow answer is not skew
        (995, "warning", "5s ahead of"),
        (1015, "warning", "5s behind"),
        (4610, "failed", "1h behind"),
    ],
)
def test_skew_is_what_the_round_trip_cannot_explain(collector_time, status, words):
    check = check_clock(collector_time, sent=1000, received=1010)
    assert check.status == status
    assert words in check.detail


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("a.toml", 'prices = "p.csv"', "collector"),
        ("collector-host.toml", 'interval = "5s"', "agent"),
        ("collector.toml", "[mqtt]", "collector"),
        ("collector.toml", "not toml", "collector"),
        ("b.toml", "[mqtt]", "agent"),
    ],
)
def test_a_file_is_told_by_its_keys_then_by_its_name(tmp_path, name, text, wanted):
    (tmp_path / name).write_text(text)
    assert daemon_of(tmp_path / name) == wanted


async def test_a_state_folder_that_was_put_back_is_a_warning(tmp_path):
    config = collector_config(tmp_path, nowhere("mqtt"))
    assert "history" not in await checks_of(config)
    with Ledger.open(load_collector_settings(config).state_dir) as ledger, ledger.writing():
        lineage.note_rollback(ledger, "InfluxDB has later entries than the ledger")
    check = (await checks_of(config))["history"]
    assert (check.status, "older copy" in check.detail) == ("warning", True)
