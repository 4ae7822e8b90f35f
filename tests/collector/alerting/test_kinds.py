"""What the kinds say, beyond the tests that ship with the rules."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet_collector.app.rule_tests import load_suite, run_suite
from fleet_core.messages import Owner, Workload
from fleet_rules.ruleset import load_rules
from tests.collector.alerting.support import Collector

LOW = "rules: [{kind: low_utilization, below: 30%, window: 10m}]"


def test_the_shipped_rules_pass_their_tests():
    assert {o.name: o.failures for o in run_suite(None, None) if o.failures} == {}


def test_every_shipped_rule_fires_in_some_shipped_test():
    expected = {a.rule for t in load_suite(None).tests for m in t.expect for a in m.alerts}
    assert expected == {rule.name for rule in load_rules(None).rules}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"utilization": 0.0, "memory_fraction": 0.005}, "nothing_running"),
        ({"utilization": 0.0, "memory_fraction": 0.3}, "memory_held"),
        ({"utilization": 0.2, "output_tokens_per_second": 9}, "low_traffic"),
        ({"utilization": 0.004, "output_tokens_per_second": 1}, "low_traffic"),
        ({"utilization": 0.2, "kv_cache_fraction": 0.98}, "kv_cache_full"),
        ({"utilization": 1.0, "power_watts": 110, "output_tokens_per_second": 0}, "hang"),
        ({"utilization": 1.0, "output_tokens_per_second": 0, "queue_depth": 4}, "hang"),
    ],
)
def test_low_utilization_names_the_cause(collector, values, cause):
    c = collector(LOW, interval=60)
    c.add("a", workload="w", team="search", **values)
    c.run("10m")
    alert = c.only()
    assert (alert.details["cause"], alert.details["spare_devices"]) == (cause, None)
    assert "could go" not in alert.summary
    wasted = 1 if cause == "hang" else 1 - values["utilization"]
    assert alert.money_per_month == pytest.approx(8 * 4 * 730 * wasted)
    assert (alert.labels["team"], alert.delivery) == ("search", "digest")


@pytest.mark.parametrize(
    "values",
    [
        {"utilization": 1.0, "power_watts": 110, "output_tokens_per_second": 5},
        {"utilization": 1.0, "power_watts": 110, "input_tokens_per_second": 5},
        {"utilization": 1.0, "power_watts": 600},
        {"utilization": 1.0},
        {"power_watts": 70, "memory_fraction": 0.0},
    ],
)
def test_work_or_ignorance_is_neither_a_hang_nor_idle(collector, values):
    c = collector(LOW, interval=60)
    c.add("a", workload="w", **values)
    c.run("15m")
    assert c.history() == []


@pytest.mark.parametrize(("together", "peak"), [(True, 14.4), (False, 7.6)])
def test_the_peak_is_that_of_all_hosts_at_one_time(collector, together, peak):
    c = collector(LOW, interval=60)
    first, second = (c.add(name, workload="w", utilization=0.05) for name in "ab")
    for burst in ([first, second], []) if together else ([first], [second]):
        for level, duration in ((0.9, "1m"), (0.05, "4m")):
            for host in burst:
                host.set(utilization=level)
            c.run(duration)
    details = c.only().details
    assert (details["devices"], details["peak_busy_devices"]) == pytest.approx((16, peak))
    assert details["cause"] == ("bursty" if together else "low_traffic")


def test_unpriced_waste_is_unknown_and_not_zero(collector):
    c = collector(LOW, interval=60)
    c.add("a", accelerator="Prototype", utilization=0.0)
    c.run("10m")
    assert (c.only().subject, c.only().money_per_month) == ("unassigned on a", None)


def test_a_shared_device_wastes_only_each_owners_share(collector):
    def share(sample):
        sample.workloads = (Workload("big", team="x"), Workload("small", team="y"))
        sample.devices[0].owners = (Owner(0, 0.75), Owner(1, 0.25))

    c = collector(LOW, interval=60)
    c.add("a", devices=1, utilization=0.0, edit=share)
    c.run("10m")
    money = {(a.subject, a.labels["team"]): a.money_per_month for a in c.history()}
    assert money == pytest.approx({("big", "x"): 3 * 730, ("small", "y"): 730})


@settings(max_examples=16)
@given(
    interval=st.sampled_from([1, 7, 60, 900]),
    steps=st.sampled_from([0.5, 1, 6, 30]),
    hosts=st.integers(1, 2),
    utilization=st.sampled_from([0.0, 0.29]),
)
def test_any_window_fires_on_time_with_exact_money(
    tmp_path_factory, interval, steps, hosts, utilization
):
    window = max(1, interval * steps)
    rules = f"rules: [{{kind: low_utilization, window: {window}s}}]"
    c = Collector(tmp_path_factory.mktemp("window"), rules, interval=interval)
    began = c.now
    for number in range(hosts):
        c.add(f"h{number}", devices=2, workload="w", utilization=utilization)
    c.run(f"{window * 1.1 + 2 * interval}s")
    c.pipeline.close()
    alert = c.only()
    assert window <= alert.fired_at - began <= window * 1.1 + interval
    assert alert.money_per_month == pytest.approx(hosts * 2 * 4 * 730 * (1 - utilization))


def test_selectors_choose_subjects_and_labels_are_added(collector):
    c = collector(
        "rules:\n"
        "  - {kind: threshold, metric: queue_depth, above: 10, labels: {team: sre},\n"
        "     match: {site: [no, '01'], workload: chat-*}, ignore: {host: spare}}\n"
    )
    for name, site, workload in [
        ("a", "no", "chat-eu"),
        ("b", "01", "chat-us"),
        ("c", "1", "chat-eu"),
        ("d", "no", "chat"),
        ("spare", "no", "chat-eu"),
    ]:
        c.add(name, site=site, workload=workload, team="ml", queue_depth=50)
    c.run("10s")
    assert [subject for _, subject in c.firing()] == ["chat-eu on a", "chat-us on b"]
    assert {alert.labels["team"] for alert in c.history()} == {"sre"}


def test_a_threshold_below_has_hysteresis_and_ignores_unknown_readings(collector):
    c = collector("rules: [{kind: threshold, metric: sm_activity, below: 20%, hysteresis: 5%}]")
    host = c.add("a", sm_activity=0.1)
    c.add("unknown")
    for level, fires in ((0.1, True), (0.24, True), (0.26, False), (0.24, False)):
        host.set(sm_activity=level)
        c.run("10s")
        assert c.firing() == [("threshold", "a")] * fires


def test_a_device_that_is_no_longer_listed_is_lost_even_after_restarts(collector):
    """https://github.com/NVIDIA/dcgm-exporter/issues/348"""
    c = collector("rules: [{kind: device_lost}]")
    host = c.add("a")
    c.run("10s")
    c.crash()
    host.host, host.epoch = host.host.model_copy(update={"devices": 7}), "two"
    c.run("10s")
    assert "1 of 8 devices are no longer listed" in c.only().summary
    assert c.only().money_per_month == pytest.approx(4 * 730)
    c.alerting.retire(["a"])
    c.run("20s")
    assert c.firing() == []


def test_latency_is_merged_over_hosts_and_closes_when_traffic_ends(collector):
    c = collector("rules: [{kind: latency_target, above: 2s, window: 5m}]", interval=60)
    fast = c.add("a", workload="w", ttft_seconds=0.2, requests_per_second=97)
    slow = c.add("b", workload="w", ttft_seconds=8.0, requests_per_second=3)
    c.run("10m")
    assert c.firing() == []
    slow.set(requests_per_second=10)
    c.run("10m")
    assert c.only().details["seconds"] == pytest.approx(8, rel=0.2)
    for host in (fast, slow):
        host.set(requests_per_second=0, output_tokens_per_second=0)
    c.run("7m")
    assert c.firing() == []


def test_a_hang_whose_power_wavers_at_the_limit_pages_once(collector):
    c = collector("rules: [{kind: low_utilization, causes: [hang], window: 1m}]", interval=60)
    host = c.add("a", workload="w", utilization=1.0, power_limit_watts=700)
    for watts in (205, 215) * 3:
        host.set(power_watts=watts)
        c.run("2m")
    assert [alert.state for alert in c.history()] == ["firing"]
    host.set(power_watts=230)
    c.run("2m")
    assert c.firing() == []


def test_devices_that_two_engines_of_one_workload_take_up_are_no_longer_unassigned(collector):
    def serve(sample):
        sample.workloads = (Workload("chat", precision="fp8"), Workload("chat", precision="bf16"))
        for number, device in enumerate(sample.devices):
            device.owners = (Owner(number, 1.0),)

    c = collector(LOW, interval=60)
    host = c.add("a", devices=2, utilization=0.0)
    c.run("10m")
    assert c.firing() == [("low_utilization", "unassigned on a")]
    host.edit = serve
    host.set(utilization=0.9)
    c.run("6m")
    assert c.firing() == []


def test_a_host_is_not_missed_by_another_sites_collector_nor_just_after_its_date(collector):
    listed = "host,site,from\nnew,ams,2026-06-01\nfar,sin,\nunplaced,,\n"
    c = collector("rules: [{kind: never_reported}]", hosts=listed)
    c.settings = c.settings.model_copy(update={"sites_served": ["ams"]})
    for down, firing in (("59m", []), ("2m", [("never_reported", "new")])):
        c.crash(down)
        c.pipeline.finish()
        assert c.firing() == firing
