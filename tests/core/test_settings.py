"""Configuration: where values come from, and what an error says."""

import pytest

from fleet_agent.settings import AgentSettings
from fleet_collector.settings import AGENT_KEYS, CollectorSettings, load_collector_settings
from fleet_core import logs
from fleet_core.errors import InputError
from tests.support.processes import fleetctl


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "c.toml").write_text(text, encoding)
        return load_collector_settings(tmp_path / "c.toml", strict=True)

    return load


def test_paths_start_at_the_file_and_the_environment_wins(load, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_MQTT__URL", "mqtt://broker:1")
    monkeypatch.setenv("FLEET_INTERVAL", "5s")  # the agent's, in an environment that both share
    settings = load('prices = "t/p.csv"\n[mqtt]\nurl = "mqtt://old"\nusername = "me"')
    assert settings.prices == tmp_path / "t/p.csv"
    assert (settings.mqtt.url, settings.mqtt.username) == ("mqtt://broker:1", "me")


def test_a_file_from_a_windows_editor_reads_the_same(load):
    assert load('currency = "eur"\r\n', "utf-8-sig").currency == "EUR"


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 2)])
def test_a_file_that_is_not_utf_8_needs_its_encoding_named(load, monkeypatch, encoding, line):
    text = '\nsites_served = ["Zürich"]\r\n'
    with pytest.raises(InputError, match=f"line {line} is not UTF-8.*ENCODINGS=c.toml=NAME"):
        load(text, encoding)
    monkeypatch.setenv("FLEETCTL_ENCODINGS", f"token=cp1250, c.toml={encoding}")
    assert load(text, encoding).sites_served == ["Zürich"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('price = "p.csv"', r"c\.toml: price: unknown key; did you mean prices"),
        ('host = "gpu-01"', "host: unknown key"),
        ("[mqtt]\nulr = 1", r"mqtt\.ulr: unknown key; did you mean url"),
        ('[mqtt]\nurl = "broker:1883"', r"mqtt\.url: write an address like mqtt://"),
        ('[mqtt]\nca_file = "ca.pem"', "TLS is off"),
        ('[ledger]\nmax_age = "soon"', r"ledger\.max_age: 'soon' is not a duration"),
        ('listen = "9470"', "listen: write an address"),
        ("listen = \n", "not valid TOML.*line 1"),
        ('encoding = "ansi-ish"', "encoding: 'ansi-ish' is not an encoding"),
        ('encoding = "base64"', "encoding: 'base64' is not an encoding"),
        ('[[files]]\npath = "p.csv"', r"files: no key names .*p\.csv"),
        ('_env_file = "x"', "_env_file: unknown key"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_bad_variable_is_named(load, monkeypatch):
    monkeypatch.setenv("FLEET_LEDGER__MAX_AGE", "soon")
    with pytest.raises(InputError, match="from FLEET_LEDGER__MAX_AGE"):
        load("")


def test_secrets_reach_no_error_repr_or_log(load, capsys):
    with pytest.raises(InputError) as caught:
        load('[mqtt]\nurl = "ftp://me:hunter2@broker"')
    settings = load('[mqtt]\nurl = "mqtt://me:hunter2@broker"\n[influxdb]\ntoken = "hunter2"')
    assert settings.mqtt.broker().password == "hunter2"
    logs.get_logger("test").warning("failed", error=f"cannot reach {settings.mqtt.url}")
    said = f"{caught.value} {settings!r} {settings.mqtt.broker()!r} {capsys.readouterr().err}"
    assert "cannot reach mqtt://broker" in said
    assert "hunter2" not in said


def test_bad_input_exits_2_with_one_line(tmp_path):
    result = fleetctl("collector", "run", "--config", tmp_path / "absent.toml", status=2)
    assert result.stderr == f"fleetctl: {tmp_path}/absent.toml: No such file or directory\n"


def test_the_keys_that_up_gives_to_the_agent_are_the_agents_own():
    assert set(AgentSettings.model_fields) - set(CollectorSettings.model_fields) == AGENT_KEYS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 5000, "nested too deeply"),
        ("a = " + "1" * 5000, "5000 digits"),
        ("b = 1\n" + "a." * 20_000 + "a = 1", "line 2: a key has over 100 dotted parts"),
        ("# " + "x" * 2**22, "over 4 MiB"),
    ],
    ids=["nesting", "integer", "key", "size"],
)
def test_a_file_past_a_limit_is_refused_with_the_limit(tmp_path, text, cause):
    (path := tmp_path / "fleet.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_collector_settings(path)
