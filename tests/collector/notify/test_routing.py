"""Who gets what: routes, closing, the digest and the heartbeat."""

import asyncio
import contextlib
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from fleet_collector.ledger.alerts.receivers import register
from fleet_collector.notify.incidents import Incidents
from fleet_collector.notify.receivers import build_receivers
from fleet_collector.notify.routing import route
from fleet_collector.settings.notify import NotifySettings
from fleet_core.database import connect
from tests.collector.notify.support import LINKS, Office, alert, entry, finding, resolved, until
from tests.support.receivers import ROUTING_KEY, PagerDuty

HEARTBEAT = alert("collector", delivery="heartbeat", labels={})
PAGERDUTY = {"type": "pagerduty", "routing_key": ROUTING_KEY}


@pytest.mark.parametrize(
    ("settings", "sent", "way"),
    [
        (PAGERDUTY, alert(), "immediate"),
        (PAGERDUTY, alert(severity="warning"), "off"),
        (PAGERDUTY, alert(delivery="digest"), "off"),
        (PAGERDUTY, HEARTBEAT, "off"),
        ({"type": "alertmanager"}, HEARTBEAT, "off"),
        ({"type": "slack"}, HEARTBEAT, "off"),
        ({}, HEARTBEAT, "off"),
        ({"heartbeat": True}, HEARTBEAT, "immediate"),
        ({"heartbeat": True}, alert(), "off"),
        ({"heartbeat": True}, finding("chat", 1), "off"),
        ({"type": "alertmanager", "heartbeat": True}, alert(), "immediate"),
        ({"severities": "Warning"}, alert(), "off"),
        ({"teams": ["Search"]}, alert(), "immediate"),
        ({"teams": ["ads"]}, alert(), "off"),
        ({"teams": ["ads"]}, alert(labels={}), "off"),
        ({"teams": ["unassigned"]}, alert(labels={}), "immediate"),
        ({"match": {"OnCall": "dba"}}, alert(labels={"OnCall": "dba"}), "immediate"),
        ({"match": {"OnCall": "dba"}}, alert(labels={"OnCall": "web"}), "off"),
        ({}, finding("chat", 1), "digest"),
        ({"severities": ["critical"]}, finding("chat", 1), "off"),
        ({"severities": [], "findings": "digest"}, finding("chat", 1), "digest"),
        ({"findings": "immediate"}, finding("chat", 1), "immediate"),
    ],
)
def test_routes(settings, sent, way):
    assert route(NotifySettings(url="http://127.0.0.1", **settings), sent) == way


async def test_an_alert_closes_where_it_was_opened_and_nowhere_else(tmp_path, hook, other_hook):
    def entries(first, second):
        return entry("webhook", hook, teams=first), entry("webhook", other_hook, teams=second)

    async with Office(tmp_path, *entries("search", "ads")) as office:
        office.send(alert())
        await office.drained()
    # The routes are swapped, the file is reordered, and the alert is silenced and regrouped.
    async with Office(tmp_path, *reversed(entries("ads", "search"))) as office:
        office.send(resolved(alert(), muted_by="silence 1"), group="another")
        await office.drained()
    assert [(body["incident"], body["status"]) for body in hook.accepted] == [
        ("group", "firing"),
        ("group", "resolved"),
    ]
    assert not other_hook.requests


async def test_a_receiver_keeps_its_queue_when_its_address_is_corrected(tmp_path, hook, other_hook):
    Office(tmp_path, entry("webhook", hook)).send(alert())
    async with Office(tmp_path, entry("webhook", other_hook)) as office:
        await office.drained()
    assert len(other_hook.accepted) == 1


def test_removing_a_receiver_says_what_is_left(tmp_path, hook, capfd):
    Office(tmp_path, entry("webhook", hook)).send(alert())
    assert Office(tmp_path).dispatcher.status() == []
    assert "receiver=webhook unsent=1" in capfd.readouterr().err


async def test_an_incident_stays_open_until_its_last_alert_ends(tmp_path, pagerduty):
    async with Office(tmp_path, entry("pagerduty", pagerduty)) as office:
        office.send(alert("a"), alert("b"))
        office.send(resolved(alert("a")))
        await office.drained()
        assert len(pagerduty.incidents()) == 1
        office.send(resolved(alert("b")))
        await office.drained()
    assert [event["event_action"] for event in pagerduty.accepted] == ["trigger", "resolve"]
    assert not pagerduty.incidents()


async def test_an_alert_that_joins_an_open_incident_pages_by_itself(tmp_path, pagerduty):
    """PagerDuty tells nobody of a trigger for an incident that has been acknowledged."""
    async with Office(tmp_path, entry("pagerduty", pagerduty)) as office:
        office.send(alert("r1"))
        office.send(alert("r1"), alert("r2"))
        await office.drained()
        assert [summary[:7] for summary in pagerduty.incidents().values()] == ["Hot, r1", "Hot, r2"]
        office.send(resolved(alert("r1")), resolved(alert("r2")))
        await office.drained()
    assert not pagerduty.incidents()


@pytest.mark.parametrize("restart", [False, True])
async def test_incidents_close_after_the_routing_key_is_rotated(tmp_path, pagerduty, restart):
    (key := tmp_path / "key").write_text("a" * 32)
    settings = entry("pagerduty", pagerduty, routing_key=None, routing_key_file=key)
    async with contextlib.AsyncExitStack() as stack:
        office = await stack.enter_async_context(Office(tmp_path, settings))
        for name in ("r1", "r2"):
            office.send(alert(name), group=name)
        await office.drained()
        if restart:
            await stack.aclose()
        key.write_text("b" * 32)
        office = await stack.enter_async_context(Office(tmp_path, settings)) if restart else office
        office.send(resolved(alert("r1")), group="r1")
        await office.drained()
        assert [summary[:7] for summary in pagerduty.incidents().values()] == ["Hot, r2"]
        office.send(resolved(alert("r2")), group="r2")
        await office.drained()
    assert not pagerduty.incidents()


@given(
    st.lists(
        st.tuples(st.sampled_from("abcd"), st.sampled_from("xyz"), st.booleans(), st.booleans()),
        max_size=40,
    ),
    st.integers(1, 6),
)
def test_no_sequence_of_events_or_drops_strands_an_incident(steps, limit):
    (receiver,) = build_receivers([NotifySettings(**PAGERDUTY, max_queued=limit)], LINKS)
    db = connect(":memory:")
    incidents = Incidents(db, *register(db, [("p", "pagerduty", "")], 0), receiver)
    events = []

    def deliver():
        if batch := incidents.queue.peek(1):
            events.extend(receiver.bodies(list(batch.values()), receiver.address(), 0))
            incidents.queue.settle(batch, "sent", None)
        return batch

    for host, group, firing, reachable in steps:
        incidents.accept(group, [alert(host) if firing else resolved(alert(host))], 0)
        if reachable:
            deliver()
    incidents.accept("end", [resolved(alert(host)) for host in "abcd"], 0)
    while deliver():
        pass
    assert not PagerDuty.incidents(type("Log", (), {"accepted": events}))


async def test_findings_wait_for_the_digest_and_page_no_one(tmp_path, hook, slack, pagerduty):
    now = [datetime.fromisoformat("2026-03-01T12:00:00+00:00").timestamp()]  # a Sunday
    schedule = {"digest": "0 9 * * 1", "timezone": "Asia/Kolkata"}
    entries = [entry("webhook", hook, **schedule), entry("slack", slack, **schedule)]
    entries.append(entry("pagerduty", pagerduty))

    async def run_at(moment, *alerts):
        now[0] = datetime.fromisoformat(moment).timestamp()
        async with Office(tmp_path, *entries, clock=lambda: now[0]) as office:
            office.send(*alerts)
            await asyncio.sleep(0.1)
            await office.drained()
        return [[a["subject"] for a in body["alerts"]] for body in hook.accepted]

    small, large, gone, muted = (finding(name, 10) for name in ("small", "large", "gone", "muted"))
    assert await run_at("2026-03-01T12:00+00:00", small, large, gone, muted) == []
    changes = replace(large, money_per_month=9000), resolved(gone), replace(muted, muted_by="s")
    assert await run_at("2026-03-02T08:59+05:30", *changes) == []
    assert await run_at("2026-03-02T09:00+05:30") == [["large", "small"]]
    assert len(await run_at("2026-03-02T09:01+05:30")) == 1
    # Down for three of them: one is sent late.
    assert len(await run_at("2026-03-25T00:00+00:00")) == 2
    assert len(await run_at("2026-04-25T00:00+00:00", resolved(small), resolved(large))) == 2
    assert "Digest: 2 money findings" in slack.text()
    assert "team: search; at stake: $9,000 a month" in slack.text()
    assert not pagerduty.requests


async def test_a_finding_sent_at_once_is_not_sent_again_for_new_figures(tmp_path, hook):
    async with Office(tmp_path, entry("webhook", hook, findings="immediate")) as office:
        for each in (finding("chat", 1), finding("chat", 2), resolved(finding("chat", 2))):
            office.send(each)
        await office.drained()
    assert [body["status"] for body in hook.accepted] == ["firing", "resolved"]


async def test_heartbeats_do_not_pile_up_or_outlive_the_rules(tmp_path, hook):
    office = Office(tmp_path, entry("webhook", hook, heartbeat=True))
    for _ in range(5):
        office.send(HEARTBEAT)
    async with office:
        await until(lambda: hook.accepted)
        await asyncio.sleep(0.5)  # 100 s of the dispatcher's time
    assert [body["type"] for body in hook.accepted] == ["heartbeat"]
