"""Sources that cannot be read, certificates near their end, and agents' versions."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fleet_collector.views.status import read_fleet_status
from fleet_collector.web.metrics import AskMetrics
from fleet_core.problems import NO_MIG_UTILIZATION


def saying(**fields):
    def edit(sample):
        for name, value in fields.items():
            setattr(sample, name, value)

    return edit


def gauge(c, name):
    page = AskMetrics().answer(c.settings, c.now).body.decode()
    (family,) = (each for each in text_string_to_metric_families(page) if each.name == name)
    return {next(iter(s.labels.values())): s.value for s in family.samples if s.value}


@pytest.mark.parametrize(
    ("source", "host", "rule", "loss"),
    [
        ("exporter 1", {"unreadable": "exporter"}, "DevicesUnreadable", "devices"),
        ("exporter 1", {"devices": 0}, "DevicesUnreadable", "devices"),
        ("nvidia", {"status": "error"}, "DevicesUnreadable", "devices"),
        ("nvidia", {"status": "paused"}, "SourceUnreadable", "readings"),
        ("nvidia", {"status": "lost"}, "DeviceLost", "readings"),
        ("engine 127.0.0.1:8000", {}, "SourceUnreadable", "engines"),
        ("pdu 2", {}, "SourceUnreadable", "power"),
        ("spool", {}, "SourceUnreadable", "delivery"),
        ("a source of a later release", {}, "SourceUnreadable", "owners"),
    ],
)
def test_any_source_that_cannot_be_read_fires_one_shipped_rule(collector, source, host, rule, loss):
    c = collector(interval=60)
    c.add("a", edit=saying(problems={source: "no answer; start it"}), **host)
    c.run("11m")
    assert c.firing() == [(rule, "a")]
    assert (
        rule == "DeviceLost" or f"a cannot read {source}: no answer; start it." in c.only().summary
    )
    assert gauge(c, "fleetctl_hosts_unreadable") == {loss: 1}


def test_what_nobody_can_mend_is_no_problem(collector):
    c = collector(interval=60)
    c.add("a", edit=saying(problems={"nvidia": NO_MIG_UTILIZATION, "limits of e": "no requests"}))
    c.run("11m")
    assert (c.firing(), gauge(c, "fleetctl_hosts_unreadable")) == ([], {})
    assert read_fleet_status(c.settings, c.pipeline.ledger).problems == []


def test_the_certificate_of_a_host_that_is_shut_out_stays_raised_through_a_restart(collector):
    c = collector("rules: [{kind: certificate_ending}]", interval=60)
    ends = c.now + 600
    host = c.add("a", edit=saying(certificate_ends_ms=round(ends * 1000)))
    c.run("9m")
    host.up = False
    c.crash()
    c.run("11m")
    assert "The certificate of a ended on 2026-06-01, 10m ago" in c.only().summary
    assert gauge(c, "fleetctl_certificate_end_timestamp_seconds") == {"host": ends}


def test_a_half_upgraded_fleet_shows_both_versions(collector):
    c = collector()
    for name, version in (("a", "0.2.0"), ("b", "0.2.0"), ("c", "")):
        c.add(name, edit=saying(version=version))
    c.run("10s")
    assert gauge(c, "fleetctl_agents") == {"0.2.0": 2, "unknown": 1}


def test_a_drained_host_pages_only_for_what_outlasts_its_maintenance(collector):
    c = collector(interval=30)
    c.add("serving")
    host = c.add("a", edit=saying(drained=True), status="lost")
    c.run("2m")
    host.up = False
    c.crash()
    c.run("5m")
    assert c.firing() == [("AgentSilent", "a"), ("DeviceLost", "a")]
    assert c.told() == []
    host.up = True
    c.run("1m")
    host.edit = None
    c.run("1m")
    assert [alert.rule for message in c.messages() for alert in message.alerts] == ["DeviceLost"]


@pytest.mark.parametrize(
    ("drained", "rules", "told"),
    [
        ("ab", None, []),
        ("a", None, ["r1"]),
        ("ab", "shipped: true\npage_drained: true", ["a", "b"]),
    ],
)
def test_a_rack_that_is_all_drained_is_not_dark(collector, drained, rules, told):
    c = collector(rules, interval=30)
    c.add("elsewhere")
    rack = [c.add(name, rack="r1", edit=saying(drained=name in drained)) for name in "ab"]
    c.run("1m")
    for host in rack:
        host.up = False
    c.run("5m")
    assert [subject for _, *subjects in c.told() for subject in subjects] == told
