"""What each receiver is sent, checked by a real Alertmanager or against documented limits."""

import asyncio
import json
import re
import time
from datetime import datetime

from hypothesis import given
from hypothesis import strategies as st

from fleet_collector.ledger.alerts.queue import Message
from fleet_collector.notify.message import links_of
from fleet_collector.notify.receivers import build_receivers
from fleet_collector.notify.trial import send_test_page
from fleet_collector.settings.notify import LinkSettings
from tests.collector.notify.support import LINKS, Office, alert, entry, finding, resolved, until
from tests.support.receivers import PagerDuty, Slack

DASHBOARD = "https://g.example/d/fleet-hosts?var-team=search&var-host=gpu-01"
RUNBOOK = "https://wiki.example/runbook#threshold"


async def test_alertmanager_shows_an_alert_until_it_is_resolved(tmp_path, alertmanager):
    # The host's clock is ahead, and the names are not ones that Alertmanager takes.
    hot = alert(started_at=time.time() + 300, details={"9 lives": 1.5, "unknown": None}, watts=700)
    twin = alert(id="Hot/gpu-01/1", labels=hot.labels | {"cost-centre": "é\n"})
    async with Office(tmp_path, entry("alertmanager", alertmanager)) as office:
        office.send(hot, twin)
        await office.drained()
        shown = {each["labels"]["alert_id"]: each for each in alertmanager.alerts()}
        assert shown[twin.id]["labels"]["cost_centre"] == "é\n"
        assert shown[hot.id]["labels"]["alertname"] == "Hot"
        assert shown[hot.id]["annotations"] == {
            "_9_lives": "1.5",
            "subject": "gpu-01",
            "summary": "95 C, above 90 C.",
            "at_stake": "700 W",
            "runbook_url": RUNBOOK,
            "dashboard_url": DASHBOARD,
        }
        # The rule's severity was edited meanwhile.
        office.send(resolved(hot, severity="warning"), resolved(twin))
        await until(lambda: not alertmanager.alerts())
        assert office.status().rejected == 0


async def test_a_restarted_alertmanager_is_told_again(tmp_path, alertmanager):
    async with Office(tmp_path, entry("alertmanager", alertmanager)) as office:
        office.send(*(alert(f"h{number}") for number in range(300)))
        await office.drained()
        alertmanager.kill()
        alertmanager.start()
        await until(lambda: len(alertmanager.alerts()) == 300)


async def test_alertmanager_is_sent_a_resolution_for_five_minutes(tmp_path, hook):
    ahead = [0]
    settings = entry("alertmanager", hook)
    async with Office(tmp_path, settings, clock=lambda: time.time() + ahead[0]) as office:
        office.send(alert())
        await until(lambda: len(hook.accepted) >= 2)
        ends_at = datetime.fromisoformat(hook.accepted[1][0]["endsAt"]).timestamp()
        assert ends_at > time.time() + 4 * 60
        office.send(resolved(alert()))
        await office.drained()
        before = len(hook.accepted)
        await until(lambda: len(hook.accepted) > before)
        assert datetime.fromisoformat(hook.accepted[-1][0]["endsAt"]).timestamp() <= time.time()
        ahead[0], before = 301, len(hook.accepted)
        await asyncio.sleep(0.8)
        assert len(hook.accepted) <= before + 1  # one may have been on its way
    assert hook.requests[0][2] == "/api/v2/alerts"


async def test_alertmanager_takes_the_digest_as_one_info_alert(tmp_path, alertmanager):
    behind = [120]
    settings = entry("alertmanager", alertmanager, digest="* * * * *")
    async with Office(tmp_path, settings, clock=lambda: time.time() - behind[0]) as office:
        office.send(finding("chat", 50), finding("embed", 5000))
        behind[0] = 0
        (shown,) = await until(alertmanager.alerts)
    assert shown["labels"] == {"alertname": "FleetDigest", "severity": "info", "delivery": "digest"}
    assert re.findall(r"\$[\d,]+", shown["annotations"]["description"]) == ["$5,000", "$50"]


async def test_each_page_has_its_owner_stake_and_links(tmp_path, hook, slack, pagerduty):
    servers = {"webhook": hook, "slack": slack, "pagerduty": pagerduty}
    async with Office(tmp_path, *(entry(*pair) for pair in servers.items())) as office:
        office.send(alert(money_per_month=1200, watts=3100))
        await office.drained()
    words = "gpu-01: 95 C, above 90 C. (team: search; at stake: $1,200 a month, 3.1 kW)"
    (event,) = pagerduty.accepted
    assert event["payload"]["summary"] == f"Hot, {words}"
    assert [link["href"] for link in event["links"]] == [RUNBOOK, DASHBOARD]
    dashboard = DASHBOARD.replace("&", "&amp;")
    assert slack.text() == (
        f"*Critical: Hot (1 firing)*\n• {words} <{RUNBOOK}|Runbook> <{dashboard}|Dashboard>"
    )
    (item,) = hook.accepted[0]["alerts"]
    assert (item["money_per_month"], item["dashboard_url"]) == (1200, DASHBOARD)


def test_links_without_a_place_to_link_to():
    assert links_of(alert(), LinkSettings()) == {"runbook": "docs/runbook.md#threshold"}
    own = alert(runbook="https://wiki.example/hot", dashboard="")
    assert links_of(own, LINKS) == {"runbook_url": "https://wiki.example/hot"}


async def test_each_receiver_links_to_the_alerts_page(tmp_path, hook, slack, pagerduty):
    links = LinkSettings(collector_url="https://fleet.example/")
    hot = alert(started_at=1700000000.4)
    page = "https://fleet.example/alert?id=Hot%2Fgpu-01&started=1700000000"
    assert links_of(hot, links) == {"alert_url": page, "runbook_url": f"{page}#runbook"}
    assert links_of(alert(kind="test", runbook=""), links) == {
        "alert_url": "https://fleet.example/alerts"
    }
    servers = {"webhook": hook, "slack": slack, "pagerduty": pagerduty}
    async with Office(tmp_path, *(entry(*pair) for pair in servers.items()), links=links) as office:
        office.send(hot)
        await office.drained()
    assert pagerduty.accepted[0]["links"][0] == {"href": page, "text": "Alert"}
    assert f"<{page.replace('&', '&amp;')}|Alert>" in slack.text()
    assert hook.accepted[0]["alerts"][0]["alert_url"] == page


_TEXT = st.builds(
    lambda piece, times: piece * times,
    st.sampled_from(["<!channel>", "&", "a&b", "😀", "\n", "\0"]) | st.text(min_size=1, max_size=5),
    st.sampled_from([1, 40, 2000]),
)


@given(_TEXT, _TEXT, st.sampled_from([1, 7, 120]))
def test_any_text_fits_the_limits_and_mentions_no_one(name, summary, count):
    name = name[:200]
    alerts = (alert(name, summary=summary, rule=name),) * count
    message = Message("alerts", name * 5, 0, alerts, count)
    long = "https://a.example/" + "a" * 560
    links = LinkSettings(collector_url=long, runbook_url=long, grafana_url=long)
    for kind, stand_in in (("slack", Slack), ("pagerduty", PagerDuty)):
        server = stand_in.__new__(stand_in)
        server.url, server.accepted_at = "http://127.0.0.1", []
        (receiver,) = build_receivers([entry(kind, server)], links)
        for body in receiver.bodies([message], receiver.address(), 0):
            assert server.check(body, len(json.dumps(body, ensure_ascii=False).encode()), 0) is None
            assert kind != "slack" or "<!" not in json.dumps(body)


async def test_the_test_page_reports_on_each_receiver(alertmanager, pagerduty, hook, other_hook):
    hook.script = [(500, "broken", {})]
    entries = [entry("alertmanager", alertmanager), entry("pagerduty", pagerduty)]
    entries += [entry("webhook", hook), entry("webhook", other_hook, teams="ads", name="ads")]
    trials = await send_test_page(entries, LINKS, ring_seconds=0)
    assert [trial.outcome for trial in trials] == ["sent", "sent", "failed", "skipped"]
    assert trials[2].detail == "HTTP 500 broken"
    assert [each["labels"]["alertname"] for each in alertmanager.alerts()] == ["TestPage"]
    assert [event["event_action"] for event in pagerduty.accepted] == ["trigger", "resolve"]
    assert not pagerduty.incidents()

    (named,) = await send_test_page(entries, LINKS, receiver="ads")
    assert named.outcome == "sent"
    assert [body["status"] for body in other_hook.accepted] == ["firing", "resolved"]
