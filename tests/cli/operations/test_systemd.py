"""The units, `fleetctl init`, and both daemons' side of systemd's protocols."""

import re
import signal
import socket
import subprocess
import sys
import tomllib
import uuid
from pathlib import Path

import pytest

from fleet_agent.settings import AgentSettings
from fleet_collector.settings import CollectorSettings
from fleet_core.settings import load
from tests.cli.operations.support import agent_config, collector_config, daemon
from tests.support.nvml import Nvml
from tests.support.processes import REPO, fleetctl, fleetctl_json, program, wait_for

DAEMONS = {"agent": AgentSettings, "collector": CollectorSettings}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("init")
    fleetctl("init", folder, "--broker", "mqtts://mqtt.example.com")
    return folder


def unit(name, folder=REPO / "systemd"):
    return folder / f"fleetctl-{name}.service"


def values(name, key):
    return re.findall(rf"(?m)^{key}=(.*)$", unit(name).read_text())


def analyze(*arguments):
    command = [program("systemd-analyze"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", DAEMONS)
def test_the_units_verify_and_are_sandboxed(name, written):
    analyze("verify", "--recursive-errors=no", unit(name))
    analyze("verify", "--recursive-errors=no", unit(name, written))
    analyze("security", "--offline=true", "--threshold=35", unit(name, written))


def test_the_backup_timer_verifies_and_its_service_is_sandboxed(written):
    analyze("verify", "--recursive-errors=no", *written.glob("fleetctl-backup.*"))
    analyze("security", "--offline=true", "--threshold=35", unit("backup", written))


def test_the_prometheus_rules_pass_promtool():
    cases = Path(__file__).with_name("prometheus_cases.yaml")
    for words in (
        ("check", "rules", REPO / "systemd/prometheus-rules.yaml"),
        ("test", "rules", cases),
    ):
        result = subprocess.run([program("promtool"), *words], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_the_agents_sandbox_hides_neither_devices_nor_processes():
    """https://github.com/NixOS/nixpkgs/issues/331069"""
    # ProtectClock is here because it implies a DeviceAllow list.
    hiding = "PrivateDevices|DeviceAllow|DevicePolicy|ProtectClock|ProtectProc|ProcSubset"
    assert values("agent", f"(?:{hiding}|PrivateUsers|PrivatePIDs)") == []
    assert "CAP_SYS_PTRACE" in values("agent", "AmbientCapabilities")[0]


def test_the_sysusers_file_makes_the_units_users(tmp_path):
    (tmp_path / "etc").mkdir()
    command = [program("systemd-sysusers"), "--dry-run", f"--root={tmp_path}", "-"]
    text = (REPO / "systemd/fleetctl.sysusers").read_text()
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    for name in DAEMONS:
        assert f"user '{values(name, 'User')[0]}'" in result.stderr


@pytest.mark.parametrize(("name", "model"), DAEMONS.items())
def test_the_examples_load_as_they_are_and_with_every_line_turned_on(name, model, written):
    path = written / f"{name}.toml"
    settings = load(model, path)
    assert settings.mqtt.url == "mqtts://mqtt.example.com"
    assert settings.state_dir == Path("/var/lib", *values(name, "StateDirectory"))
    everything = re.sub(r"(?m)^#(?=\S)", "", path.read_text())
    assert load(model, path, tomllib.loads(everything)).mqtt.username
    used = set(re.findall(r'"\$CREDENTIALS_DIRECTORY/([\w-]+)"', everything))
    for key in ("LoadCredential", "SetCredential"):
        assert used == {value.partition(":")[0] for value in values(name, key)}


def test_init_writes_every_file_and_points_the_units_at_this_installation(written):
    assert {p.name for p in written.iterdir()} == {p.name for p in (REPO / "systemd").iterdir()}
    script = Path(sys.executable).with_name("fleetctl")
    assert f"ExecStart={script} agent run" in unit("agent", written).read_text()


def test_init_keeps_edits_and_refuses_a_bad_broker(tmp_path):
    (tmp_path / "agent.toml").write_text("mine")
    assert "--force" in fleetctl("init", tmp_path, status=2).stderr
    error = fleetctl("init", tmp_path, "--force", "--broker", "mqtt://u:hush@b", status=2).stderr
    assert "--broker" in error
    assert "hush" not in error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert str(tmp_path / "agent.toml") in fleetctl_json("init", tmp_path, "--force")["files"]


class Manager:
    """systemd's end of the notify socket."""

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))
        self.socket.settimeout(60)
        self.env = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "3000000"}

    def expect(self, *states):
        for state in states:
            while state not in self.socket.recv(4096).decode().split("\n"):
                pass


def test_the_agent_feeds_the_watchdog_while_its_driver_hangs(tmp_path, mosquitto):
    manager = Manager(f"@fleetctl-test-{uuid.uuid4().hex}")
    config = agent_config(tmp_path, mosquitto.url)
    with manager.socket, Nvml(tmp_path) as nvml, daemon(config, manager.env | nvml.env) as agent:
        manager.expect("READY=1")
        nvml.driver.hang = True
        wait_for(lambda: "the driver does not answer" in agent.output())
        manager.expect(*["WATCHDOG=1"] * 5)
        agent.child.terminate()
        manager.expect("STOPPING=1")
        assert agent.child.wait(45) == 0
        assert nvml.users() == []


def test_the_collector_reports_ready_feeds_the_watchdog_and_reloads(tmp_path, mosquitto):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)  # a socket's address is limited to 107 bytes
        manager = Manager("notify")
        with manager.socket, daemon(collector_config(tmp_path, mosquitto.url), manager.env) as it:
            manager.expect("READY=1", "WATCHDOG=1")
            it.child.send_signal(signal.SIGHUP)
            wait_for(lambda: "rules reloaded" in it.output())
            manager.expect("WATCHDOG=1")
            it.child.terminate()
            manager.expect("STOPPING=1")
            assert it.child.wait(45) == 0
