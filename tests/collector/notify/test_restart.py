"""A real collector, broker and Alertmanager, across a SIGKILL."""

import time
from contextlib import closing
from datetime import datetime

from paho.mqtt.publish import single

from fleet_collector.ledger.alerts.receivers import read_status
from fleet_core import topics
from fleet_core.database import connect
from fleet_core.messages import VERSION, Device, Sample, encode
from tests.support.processes import FLEETCTL, Process, wait_for
from tests.support.receivers import ROUTING_KEY

RULES = """
group_wait: 0s
group_interval: 0s
rules:
  - name: Hot
    kind: threshold
    metric: temperature_celsius
    above: 90
    for: 0s
    keep_firing_for: 0s
    severity: critical
"""


class Host:
    def __init__(self, broker):
        self._broker = broker
        self._seq = 0
        self._end_ms = int(time.time() * 1000) - 1000

    def report(self, celsius):
        time.sleep(0.2)
        self._seq += 1
        start_ms, self._end_ms = self._end_ms, int(time.time() * 1000)
        device = Device("GPU-0", 0, "H100-SXM", utilization=0.9, temperature_celsius=celsius)
        times = {"start_ms": start_ms, "end_ms": self._end_ms}
        sample = Sample(
            v=VERSION, epoch="e", seq=self._seq, oldest=1, boot="b", devices=(device,), **times
        )
        topic = topics.topic(topics.Origin("ams1", "gpu-01"), topics.SAMPLES)
        single(topic, encode(sample), qos=1, hostname="127.0.0.1", port=self._broker.port)


def test_an_alert_fires_once_outlives_a_sigkill_and_resolves(
    tmp_path, mosquitto, alertmanager, pagerduty
):
    (tmp_path / "rules.yaml").write_text(RULES)
    config = tmp_path / "collector.toml"
    config.write_text(f"""
        state_dir = "state"
        listen = "off"
        rules = "rules.yaml"
        mqtt.url = "{mosquitto.url}"
        [[notify]]
        type = "alertmanager"
        url = "{alertmanager.url}"
        [[notify]]
        type = "pagerduty"
        url = "{pagerduty.url}"
        routing_key = "{ROUTING_KEY}"
    """)
    host = Host(mosquitto)

    def while_reporting(celsius, condition, what):
        return wait_for(lambda: host.report(celsius) or condition(), what)

    def delivered():
        with closing(connect(tmp_path / "state/alerts.db", read_only=True)) as db:
            return all(each.sent for each in read_status(db, time.time()))

    with Process([*FLEETCTL, "collector", "run", "-c", config], tmp_path / "log") as collector:
        (first,) = while_reporting(95, alertmanager.alerts, "the alert")
        assert (first["labels"]["alertname"], first["labels"]["host"]) == ("Hot", "gpu-01")
        wait_for(delivered, "both pages to be recorded")
        collector.kill()
        assert len(alertmanager.alerts()) == 1

        def renewed():
            (shown,) = alertmanager.alerts()
            ends = [datetime.fromisoformat(each["endsAt"]) for each in (first, shown)]
            return ends[1] > ends[0] and shown

        first = alertmanager.alerts()[0]
        collector.start()
        again = while_reporting(95, renewed, "the new collector to repeat the alert")
        assert (again["fingerprint"], again["startsAt"]) == (
            first["fingerprint"],
            first["startsAt"],
        )

        while_reporting(60, lambda: not alertmanager.alerts(), "the resolution")
        wait_for(lambda: not pagerduty.incidents(), "PagerDuty's resolution")
    assert [event["event_action"] for event in pagerduty.accepted] == ["trigger", "resolve"]
