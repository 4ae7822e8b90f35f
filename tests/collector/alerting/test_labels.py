"""Labels of the user's own in rules, silences and routes, and the money that alerts quote."""

import pytest
from pytest import approx

from fleet_collector.analysis.request import Request
from fleet_collector.ledger.hosts import listing
from fleet_collector.views.opened import report_from_ledger
from fleet_collector.web.alert_questions import AddSilence
from fleet_core.errors import InputError
from tests.collector.alerting.support import AT_ONCE

IDLE = AT_ONCE + "rules:\n  - {kind: low_utilization, window: 2m, delivery: page%s}\n"
HOSTS = "host,label_project\na,atlas\nb,zeus\nc,atlas\n"


def add(collector, name, **given):
    given = {"devices": 2, "utilization": 0, "workload": name, "team": "ml"} | given
    return collector.add(name, **given)


def report(collector, **where):
    pipeline = collector.pipeline
    request = Request.parse(now=collector.now, where={k: [v] for k, v in where.items()})
    return report_from_ledger(collector.settings, pipeline.tables, pipeline.ledger, request)


def test_rules_match_and_group_by_a_label_and_a_silence_mutes_it(collector):
    c = collector(IDLE % ", match: {Project: ATL*}, group_by: [project]", hosts=HOSTS)
    for name in "abc":
        add(c, name)
    c.run("4m")
    assert {(a.subject, a.labels["project"], a.group) for a in c.history()} == {
        (name, "atlas", "low_utilization project=atlas") for name in "ac"
    }
    silence = AddSilence(match={"project": ["atlas"]}).answer(c.settings, c.now)
    assert all(silence.mutes(alert, c.now) for alert in c.history())
    with pytest.raises(InputError, match="did you mean project"):
        AddSilence(match={"projet": ["atlas"]}).answer(c.settings, c.now)


def test_the_list_of_hosts_has_an_agents_labels_and_what_follows_from_them(collector):
    c = collector(IDLE % "", mappings="if_label,if_value,set_label,set_value\nproject,x,team,ads")
    add(c, "a", team="", edit=lambda sample: setattr(sample, "labels", {"project": "x"}))
    c.run("1m")
    (host,) = listing(c.pipeline.ledger)
    assert (host.team, host.labels) == ("ads", {"project": "x"})


@pytest.mark.parametrize(
    ("rule", "route"),
    [(", ignore: {projet: a}", ""), (", group_by: [projet]", ""), ("", 'match = {projet = "a"}')],
)
def test_a_label_that_nothing_has_is_refused(collector, rule, route):
    with pytest.raises(InputError, match=r"'projet'; did you mean project.* The known ones are"):
        collector(IDLE % rule, extra=route, hosts=HOSTS)


def test_a_silent_hosts_alert_is_routed_by_its_labels_after_a_restart(collector):
    rules = AT_ONCE + "rules:\n  - {kind: agent_silent, for: 30s}\n"
    c = collector(rules, extra='match = {project = "atlas"}', hosts=HOSTS)
    a, b, _ = (add(c, name) for name in "abc")
    c.run("1m")
    c.pipeline.close()
    c.start()
    a.up = b.up = False
    c.run("6m")
    assert c.firing() == [("agent_silent", "a"), ("agent_silent", "b")]
    assert c.told() == [("firing", "a")]


def test_namesakes_in_two_namespaces_are_judged_apart(collector):
    c = collector(IDLE % "", hosts="host,label_namespace\na,dev\nb,prod\n")
    add(c, "a", workload="chat")
    add(c, "b", workload="chat", utilization=0.95)
    c.run("4m")
    assert c.only().labels["namespace"] == "dev"


def test_a_rack_is_one_in_any_letter_case(collector):
    c = collector(AT_ONCE + "rules: [{kind: rack_power}]", racks="rack,budget_watts\nRack1,1000\n")
    for name, rack in (("a", "rack1"), ("b", "RACK1")):
        add(c, name, rack=rack, host_watts=600)
    c.run("6m")
    assert c.only().watts is not None


def test_every_filter_narrows_findings_and_alerts_quote_the_reports_money(collector):
    capacity = "accelerator,count,from,term,price\nH100-SXM,2,2020-01-01,50y,2\n"
    prices = "accelerator,price,per,host,plan\nH100-SXM,4,device-hour\n,1,device-hour,b,spot\n"
    c = collector(IDLE % "", hosts=HOSTS, prices=prices, capacity=capacity)
    add(c, "a", model="llama")
    add(c, "b")
    add(c, "c", utilization=0.95)
    c.run("15m")

    def found(**where):
        return sorted(finding["subject"] for finding in report(c, **where).findings)

    assert found() == found(team="ml") == ["a", "b"]
    assert found(plan="committed") == found(plan="on-demand") == found(project="atlas") == ["a"]
    assert found(purpose="inference") == ["a"]
    assert found(plan="spot") == found(purpose="unassigned") == found(project="zeus") == ["b"]
    assert found(plan="spot", project="atlas") == found(plan="owned") == []
    # Half of a's time is committed at $2, and the rest overflows at $4.
    hourly = report(c, host="a").total["idle_cost"] * 4
    (alert,) = (each for each in c.history() if each.subject == "a")
    assert alert.money_per_month / 730 == approx(hourly) == approx(2 * 3)
