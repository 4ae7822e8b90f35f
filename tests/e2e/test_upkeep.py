"""What an operator is told by the real daemons, over mutual TLS, as things wear out."""

import re
import signal
from datetime import UTC, datetime, timedelta

import pytest

from fleet_core import __version__
from fleet_core.tls import end_dates
from tests.security.site import COLLECTOR, Site
from tests.support.processes import REPO, fleetctl, fleetctl_json, free_port, wait_for
from tests.support.web import request

RULES = """
rules:
  - {name: Blind, kind: source_unreadable, loses: [devices], for: 0s}
"""


@pytest.mark.parametrize("year", [2021, 2049, 2050, 9999])
def test_the_end_of_a_certificate_is_read_in_both_of_its_notations(tmp_path, year):
    end = datetime(year, 12, 31, 23, 59, 59, tzinfo=UTC)
    Site(tmp_path).issue("a", not_after=end)
    assert end_dates(tmp_path / "a.crt") == [end.timestamp()]
    assert end_dates(tmp_path / "a.key") == end_dates(tmp_path / "absent") == []


def test_a_dead_exporter_an_ending_certificate_and_a_bad_reload_are_all_shown(tmp_path):
    soon = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    url = f"http://127.0.0.1:{free_port()}"
    (tmp_path / "rules.yaml").write_text(RULES)

    def shows(*lines):
        wait_for(lambda: all(f"\n{line}" in request(url, "/metrics").text for line in lines), lines)

    with Site(tmp_path) as site:
        site.issue("broker", not_after=soon)
        site.issue("a", not_after=soon)
        site.issue(COLLECTOR)
        site.start_broker()
        own = f'listen = "{url[7:]}"\nrules = "rules.yaml"\n'
        collector = site.start_daemon("collector", "collector", own + site.certified(COLLECTOR))
        own = 'host = "a"\ninterval = "1s"\ndiscovery.enabled = false\n[devices]\nsources = []\n'
        own += (
            f'exporters = [{{url = "http://127.0.0.1:{free_port()}", preset = "dcgm-exporter"}}]\n'
        )
        site.start_daemon("agent", "a", own + site.certified("a"))
        wait_for(lambda: "subject=a" in collector.output() or not collector.running, "the alert")
        assert collector.running, collector.output()
        shows(
            'fleetctl_hosts_unreadable{loses="devices"} 1',
            f'fleetctl_agents{{version="{__version__}"}} 1',
            'fleetctl_certificate_end_timestamp_seconds{certificate="broker"}',
            "fleetctl_last_reload_successful 1",
            "process_resident_memory_bytes",
        )
        named = re.findall(
            r"(?:fleetctl|process)_\w+", (REPO / "systemd/prometheus-rules.yaml").read_text()
        )
        assert set(named) <= set(re.findall(r"# TYPE (\w+)", request(url, "/metrics").text))
        (host,) = request(url, "/api/v1/hosts").json()["hosts"]
        assert (host["version"], host["certificate_ends"]) == (__version__, soon.timestamp())

        checks = fleetctl_json("doctor", "-c", tmp_path / "a.toml", status=1)["checks"]
        assert [
            (c["detail"].split(" ends")[0], c["status"])
            for c in checks
            if c["name"] == "certificate"
        ] == [
            ("mqtt.cert_file", "warning"),
            ("mqtt.ca_file", "ok"),
            ("the broker's", "warning"),
        ]

        (tmp_path / "rules.yaml").write_text("rules: [{kind: none}]")
        collector.child.send_signal(signal.SIGHUP)
        shows("fleetctl_last_reload_successful 0")
        wait_for(lambda: "reload failed" in request(url, "/api/v1/status").text)
        said = " ".join(fleetctl("status", "-c", tmp_path / "collector.toml").stdout.split())
        assert f"collector {__version__}; agent {__version__} on 1 host" in said
        assert f"That of a host ends on {soon:%Y-%m-%d}" in said
