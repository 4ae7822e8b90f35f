"""`fleetctl alerts`, `silence`, `racks` and `rules`, as their users run them."""

import re
import signal
import time

import pytest
from paho.mqtt.publish import single

from fleet_collector.app.rule_tests import run_suite
from fleet_core.errors import InputError
from tests.collector.alerting.support import AT_ONCE, Agent, Collector, write_config
from tests.support.processes import FLEETCTL, REPO, Process, fleetctl, fleetctl_json, wait_for
from tests.support.receivers import Webhook

HOT = "rules: [{name: Hot, kind: threshold, metric: temperature_celsius, above: 90}]"
CASE = """
rules: rules.yaml
tests:
  - name: heat
    hosts: [{host: a, series: {temperature_celsius: 80+5x4 _x2 70}}]
    expect:
      - {at: 3m, alerts: []}
      - {at: 6m, alerts: [{rule: Hot, subject: a, summary: is 95}]}
      - {at: 7m, alerts: []}
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alerts")
    c = Collector(
        folder, interval=60, start=time.time() - 900, racks="rack,budget_watts\nr1,9000\n"
    )
    c.add("[bold]a\x1b", rack="r1", team="search", host_watts=8500, power_throttled=0.25)
    c.run("10m")
    c.pipeline.close()
    return c.config


def test_alerts_lists_what_fires_and_prints_names_as_text(config):
    listed = fleetctl_json("alerts", "--config", config)["alerts"]
    assert [(a["rule"], a["watts"]) for a in listed] == [
        ("RackAtBudget", 8500),
        ("RackNearBudget", 8500),
    ]
    assert "no collector is running" in fleetctl("alerts", "--config", config).stderr
    printed = fleetctl("alerts", "history", "--config", config).stdout
    assert "RackAtBudget: r1 (team search)" in printed
    assert "[bold]a\\x1b" in printed


def test_racks_shows_budget_peak_and_throttled_time(config):
    row = fleetctl("racks", "--config", config).stdout.splitlines()[3].split()
    assert " ".join(row) == "- r1 9.0 kW 8.5 kW 8.5 kW 94% 25% 0% bmc no"


def test_a_silence_is_added_listed_and_expired(config):
    made = fleetctl_json("silence", "add", "rack=r*", "--for", "1h", "--config", config)
    assert made["ends_at"] - made["starts_at"] == 3600
    assert "rack=r*" in fleetctl("silence", "--config", config).stdout
    muted = {a["muted_by"] for a in fleetctl_json("alerts", "--config", config)["alerts"]}
    assert muted == {f"silence {made['id']}"}
    fleetctl("silence", "expire", made["id"], "--config", config)
    assert fleetctl_json("silence", "list", "--config", config) == {"silences": []}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["silence", "add", "r12"], "write it like rack=r12"),
        (["silence", "add", "rak=r12"], "did you mean rack?"),
        (["silence", "add", "rack=r12", "--for", "0s"], "must end after it starts"),
        (["silence", "expire", "nothing"], "no active silence"),
        (["racks", "--since", "1h", "--until", "2h"], "--since (1h) must be before --until (2h)"),
        (["rules", "check", "absent.yaml"], "absent.yaml: No such file"),
    ],
)
def test_bad_input_exits_2_with_the_fix(config, arguments, message):
    assert message in fleetctl(*arguments, "--config", config, status=2).stderr


def test_rules_test_exits_1_and_shows_the_difference(tmp_path):
    (tmp_path / "rules.yaml").write_text(HOT)
    (tmp_path / "good.yaml").write_text(CASE)
    (tmp_path / "bad.yaml").write_text(CASE.replace("is 95", "is 96").replace("3m", "4m"))
    files = (tmp_path / "good.yaml", tmp_path / "bad.yaml")
    good, bad = fleetctl_json("rules", "test", *files, status=1)["tests"]
    assert good["failures"] == []
    assert [failure.split()[1:3] for failure in bad["failures"]] == [
        ["4m:", "got"],
        ["6m:", "expected"],
        ["6m:", "got"],
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("_x2", "2y", "line 4: .*cannot read '2y'"),
        ("_x2", "1x99999999", "use a longer interval"),
        ("temperature_celsius", "temperature", "did you mean temperature_celsius"),
        ("temperature_celsius", "utilization", "write fractions like 30%"),
        ("rule: Hot", "rule: Hott", "no rule is named 'Hott'"),
        ("name: heat", "name: heat\n    racks: {r1: lots}", "test 'heat': racks"),
    ],
)
def test_a_faulty_test_file_is_refused(tmp_path, old, new, message):
    (tmp_path / "rules.yaml").write_text(HOT)
    (tmp_path / "cases.yaml").write_text(CASE.replace(old, new))
    with pytest.raises(InputError, match=f"cases.yaml: .*{message}"):
        list(run_suite(tmp_path / "cases.yaml", None))


def test_the_documented_rule_test_passes(tmp_path):
    page = (REPO / "docs/rule-tests.md").read_text()
    rules, cases = re.findall(r"```yaml\n(.*?)```", page, re.S)
    (tmp_path / "rules.yaml").write_text(rules)
    (tmp_path / "cases.yaml").write_text(cases)
    assert [each.failures for each in run_suite(tmp_path / "cases.yaml", None)] == [[]]


def test_a_test_page_arrives_and_a_refusal_exits_1(tmp_path):
    with Webhook() as hook:
        config = write_config(tmp_path, extra=f'[[notify]]\ntype = "webhook"\nurl = "{hook.url}"')
        assert "sent" in fleetctl("alerts", "test", "--config", config).stdout
        assert hook.accepted[0]["alerts"][0]["rule"] == "TestPage"
        hook.script = [(404, "gone", {})]
        assert "failed" in fleetctl("alerts", "test", "--config", config, status=1).stdout


def test_a_running_collector_obeys_silences_and_sighup(tmp_path, mosquitto):
    hosts = [Agent(name, temperature_celsius=80) for name in ("muted", "loud")]

    def paged():
        began = time.time()
        time.sleep(0.3)
        for host in hosts:
            topic, payload = host.message(began, 0.25)
            single(topic, payload, qos=1, hostname="127.0.0.1", port=mosquitto.port)
        return [(a["state"], a["subject"]) for body in hook.accepted for a in body["alerts"]]

    def reload(rules, said):
        (tmp_path / "rules.yaml").write_text(rules)
        daemon.child.send_signal(signal.SIGHUP)
        wait_for(lambda: said in daemon.output(), said)

    with Webhook() as hook:
        extra = f'mqtt.url = "{mosquitto.url}"\n[[notify]]\ntype = "webhook"\nurl = "{hook.url}"'
        config = write_config(tmp_path, AT_ONCE + HOT, extra)
        with Process([*FLEETCTL, "collector", "run", "-c", config], tmp_path / "log") as daemon:
            wait_for(lambda: "collector started" in daemon.output(), "the collector")
            wait_for(lambda: "replaces the shipped rules" in daemon.output(), "the warning")
            assert "silent agent" in fleetctl("rules", "check", "--config", config).stderr
            made = fleetctl_json("silence", "add", "host=muted", "--config", config)
            reload(AT_ONCE + HOT.replace("90", "70"), "rules reloaded")
            assert wait_for(paged) == [("firing", "loud")]
            assert fleetctl("alerts", "--config", config).stderr == ""
            reload("rules: [{kind: nonsense}]", "the old ones still run")
            fleetctl("silence", "expire", made["id"], "--config", config)
            assert wait_for(lambda: paged()[1:]) == [("firing", "muted")]


def test_a_listed_host_that_never_reported_is_raised_and_no_other(tmp_path):
    rows = ["Live.example.com,,", "imported,,", "ghost,,", "gone,,2020-01-01", "coming,2100-01-01,"]
    listed = "\n".join(["host,from,until", *rows])
    c = Collector(tmp_path, interval=60, start=time.time() - 900, hosts=listed)
    times = (f"2026-01-01T00:0{minute}:00Z,imported,0,H100-SXM" for minute in range(3))
    (tmp_path / "old.csv").write_text("\n".join(["time,host,device,accelerator", *times]))
    fleetctl("import", tmp_path / "old.csv", "--config", c.config)
    c.add("live", utilization=0.9)
    c.run("5m")
    c.pipeline.finish()
    assert c.firing() == [("HostNeverReported", "ghost")]
    c.pipeline.close()
    for command in ("hosts", "status"):
        assert fleetctl_json(command, "--config", c.config)["never_reported"] == ["ghost"]
        assert "ghost: in hosts.csv, but never" in fleetctl(command, "--config", c.config).stdout


@pytest.mark.parametrize("named_by", ["the configuration", "--rules", "the tests"])
def test_rules_are_tested_in_the_configured_encoding(tmp_path, named_by):
    """The tests' own file and their tables stay UTF-8."""
    rules, cases, config = (tmp_path / name for name in ("rules.yaml", "cases.yaml", "c.toml"))
    rules.write_text(f"{HOT} # trop élevé", encoding="cp1252")
    text = CASE.replace("name: heat", "name: heat\n    listed: {a: Đà}")
    text = text.replace("summary: is 95", "labels: {team: Đà}")
    own = text if named_by == "the tests" else text.replace("rules: rules.yaml", "")
    cases.write_text(own, encoding="utf-8")
    key = 'rules = "rules.yaml"' * (named_by == "the configuration")
    config.write_text(f'state_dir = "state"\nencoding = "cp1252"\n{key}')
    options = ("--rules", rules) * (named_by == "--rules")
    assert fleetctl_json("rules", "test", cases, *options, "--config", config)["passed"] == 1
