"""Durability, retries, limits and independence of the receivers' queues."""

import asyncio
import re
import sqlite3
import ssl
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest
import trustme

from fleet_collector.ledger.alerts.receivers import read_status
from fleet_core.database import connect, transaction
from fleet_core.http import retry_after
from tests.collector.notify.support import Office, alert, entry, resolved, until
from tests.support.receivers import Webhook


def told(hook):
    return [(a["subject"], a["state"]) for body in hook.accepted for a in body["alerts"]]


async def test_a_page_is_kept_or_lost_with_the_callers_transaction(tmp_path, hook):
    before = Office(tmp_path, entry("webhook", hook))
    with transaction(before.db):
        before.send(alert("kept"))
    before.db.execute("BEGIN")
    before.send(alert("undone"))
    before.db.close()

    for _ in range(2):
        async with Office(tmp_path, entry("webhook", hook)) as office:
            await office.drained()
    assert told(hook) == [("kept", "firing")]


async def test_a_failed_request_is_retried_after_the_wait_it_asks_for(tmp_path, hook):
    hook.script = [(503, "", {}), (429, "", {"Retry-After": 100})]
    async with Office(tmp_path, entry("webhook", hook)) as office:
        office.send(alert())
        await office.drained()
        status = office.status()
    assert hook.requests[2][0] - hook.requests[1][0] >= 100
    assert (status.sent, status.retried, status.error) == (1, 2, None)
    assert len(hook.accepted) == 1


async def test_pagerduty_gets_half_a_minute_after_a_bare_429(tmp_path, pagerduty):
    pagerduty.script = [(429, "", {})]
    async with Office(tmp_path, entry("pagerduty", pagerduty)) as office:
        office.send(alert())
        await office.drained()
    assert pagerduty.requests[1][0] - pagerduty.requests[0][0] >= 30


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("7", 7),
        (formatdate(1_000_090, usegmt=True), 90),
        (formatdate(5, usegmt=True), 0),
        ("1e99", 3600),
        ("nan", None),
        ("soon", None),
        ("", None),
    ],
)
def test_retry_after(header, seconds):
    assert retry_after(header, 1_000_000) == seconds


async def test_a_final_refusal_is_counted_and_blocks_nothing(tmp_path, slack):
    slack.script = [(404, "no_service", {})]
    async with Office(tmp_path, entry("slack", slack)) as office:
        office.send(alert("first"))
        await office.drained()
        assert office.status().error == "HTTP 404 no_service"
        office.send(alert("second"))
        await office.drained()
        assert (office.status().rejected, office.status().sent) == (1, 1)
    assert "second" in slack.text()
    assert len(slack.requests) == 2


async def test_a_receiver_that_hangs_delays_no_other(tmp_path, hook, other_hook):
    hook.hang.set()
    entries = entry("webhook", hook, timeout="10m"), entry("webhook", other_hook)
    async with Office(tmp_path, *entries) as office:
        for number in range(20):
            office.send(alert(f"h{number}"), group=str(number))
        await until(lambda: office.status("webhook-2").sent == 20)
        reader = connect(tmp_path / "alerts.db", read_only=True)
        stuck, _ = read_status(reader, time.time() + 100)
    assert (stuck.queued, stuck.sent) == (20, 0)
    assert stuck.oldest_seconds >= 100


async def test_a_request_has_a_deadline(tmp_path, hook):
    hook.hang.set()
    async with Office(tmp_path, entry("webhook", hook, timeout="200ms")) as office:
        office.send(alert())
        assert await until(lambda: office.status().error) == "no answer in 0.2s"
        hook.hang.clear()
        await office.drained()
    assert len({body["id"] for body in hook.accepted}) == 1


async def test_the_severe_go_first_but_an_incident_keeps_its_order(tmp_path, hook):
    office = Office(tmp_path, entry("webhook", hook))
    office.send(alert("a", severity="warning"), group="one")
    office.send(alert("b"), group="one")
    office.send(alert("c"), group="two")
    async with office:
        await office.drained()
    assert [subject for subject, _ in told(hook)] == ["c", "a", "b"]


async def test_a_full_queue_counts_its_drops_and_still_closes_what_it_opened(tmp_path, pagerduty):
    settings = entry("pagerduty", pagerduty, max_queued=5)
    async with Office(tmp_path, settings) as office:
        office.send(alert("early"), group="early")
        await office.drained()
    office = Office(tmp_path, settings)
    office.send(resolved(alert("early")), group="early")
    for number in range(20):
        office.send(alert(f"h{number}"), group=str(number))
    assert (office.status().queued, office.status().dropped) == (5, 16)
    async with office:
        await office.drained()
    still_open = " ".join(pagerduty.incidents().values())
    assert re.findall(r"Hot, (\w+)", still_open) == ["h16", "h17", "h18", "h19"]


async def test_a_disk_that_takes_no_writes_does_not_repeat_a_page(tmp_path, hook):
    office = Office(tmp_path, entry("webhook", hook))
    office.send(alert())
    office.db.execute("PRAGMA query_only = ON")
    with pytest.raises(sqlite3.OperationalError):
        office.send(alert("refused"))
    async with office:
        await until(lambda: hook.accepted)
        await asyncio.sleep(0.3)
        office.db.execute("PRAGMA query_only = OFF")
        await office.drained()
    assert len(hook.requests) == 1


async def test_a_storm_of_500_incidents_is_opened_and_closed_whole(tmp_path, pagerduty, slack):
    alerts = [alert(f"gpu-{number:03}") for number in range(500)]
    hosts = {each.subject for each in alerts}
    async with Office(tmp_path, entry("pagerduty", pagerduty), entry("slack", slack)) as office:
        for each in alerts:
            office.send(each, group=each.id)
        await office.drained()
        assert set(re.findall(r"gpu-\d+", " ".join(pagerduty.incidents().values()))) == hosts
        assert sorted(re.findall(r"• (gpu-\d+)", slack.text())) == sorted(hosts)
        for each in alerts:
            office.send(resolved(each), group=each.id)
        await office.drained()
    assert len(pagerduty.accepted) == 1000
    assert not pagerduty.incidents()
    assert slack.text().count("Resolved: Hot") == 500
    assert pagerduty.refused == slack.refused == []


async def test_a_storm_in_one_group_is_one_page_that_names_every_host(tmp_path, pagerduty, slack):
    alerts = [alert(f"gpu-{number:03}" + "x" * 60) for number in range(500)]
    slack.script = [(200, "ok", {}), (500, "", {})]
    async with Office(tmp_path, entry("pagerduty", pagerduty), entry("slack", slack)) as office:
        office.send(*alerts)
        await office.drained()
        slack_retried = office.status("slack").retried
    (event,) = pagerduty.accepted
    assert len(set(re.findall(r"gpu-\d+", str(event)))) == 500
    # The scripted answers are not recorded: the first post is not sent again, and the second is.
    assert slack_retried == 1
    assert "gpu-000" not in slack.text()
    named = re.findall(r"gpu-(\d+)", slack.text())
    assert named == [f"{number:03}" for number in range(int(named[0]), 500)]


async def test_secrets_are_read_afresh_and_never_shown(tmp_path, hook, capfd):
    token = tmp_path / "token"
    token.write_text("first-secret\n")
    url = tmp_path / "url"
    url.write_text(f"{hook.url}/services/path-secret\n")
    hook.script = [(401, "first-secret may not post to /services/path-secret", {})] * 1000
    settings = entry("webhook", SimpleNamespace(url=None), url_file=url, token_file=token)
    async with Office(tmp_path, settings) as office:
        office.send(alert())
        assert await until(lambda: office.status().error) == "HTTP 401 *** may not post to /***/***"
        token.unlink()
        await until(lambda: "token_file" in office.status().error)
        hook.script.clear()
        token.write_text("second-secret")
        await office.drained()
    assert hook.requests[-1][1]["Authorization"] == "Bearer second-secret"
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("alerts.db*"))
    logged = capfd.readouterr().err
    assert "notification retried" in logged
    assert "-secret" not in logged
    assert b"-secret" not in stored


async def test_only_a_trusted_certificate_is_sent_to(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with Webhook(tls=context) as hook:
        trusting = entry("webhook", hook, name="trusting", ca_file=tmp_path / "ca.pem")
        async with Office(tmp_path, trusting, entry("webhook", hook)) as office:
            office.send(alert())
            await until(lambda: office.status("trusting").sent)
            assert "certificate verify failed" in await until(
                lambda: office.status("webhook").error
            )
    assert len(hook.requests) == 1
