"""Alerts in Chromium, from a notification's link to a silence."""

import json

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.notify.message import links_of
from fleet_collector.settings.notify import LinkSettings
from tests.support.browser import check_page, rows
from tests.support.processes import fleetctl, fleetctl_json
from tests.support.web import SCRIPT


def summaries(page, card):
    return page.locator(f"{card} .summary").all_text_contents()


def test_an_alert_is_silenced_by_keyboard_and_told_from_one_that_is_held_back(demo, page):
    alerts = fleetctl_json("alerts", *demo.config)["alerts"]
    page.goto(f"{demo.url}/alerts")
    assert summaries(page, "#firing") == [a["summary"] for a in alerts if not a["muted_by"]]
    assert summaries(page, "#held-back") == [a["summary"] for a in alerts if a["muted_by"]]
    assert "held back by RackAtBudget on ams1-r03" in page.inner_text("#held-back")

    page.focus(f"#silence-{alerts[0]['id']} summary")
    for key, text in (("Enter", ""), ("Tab", "soon"), ("Tab", SCRIPT), ("Tab", "ann")):
        page.keyboard.press(key)
        page.keyboard.insert_text(text) if text else None
    page.keyboard.press("Enter")
    assert "'soon'" in page.inner_text("#firing [role=alert]:visible")
    page.locator("#firing [name=for]").first.fill("3h")
    page.keyboard.press("Enter")
    said = page.inner_text("#silenced .muting")
    (silence,) = fleetctl_json("silence", "list", *demo.config)["silences"]
    assert (silence["author"], silence["ends_at"]) == ("ann", demo.now + 3 * 3600)
    assert said.startswith("Silenced by ann until")
    assert said.endswith(SCRIPT)
    assert summaries(page, "#silenced") == [alerts[0]["summary"]]
    check_page(page)

    page.click("#silenced button")
    page.wait_for_selector("#silenced", state="detached")
    assert fleetctl_json("alerts", *demo.config)["alerts"] == alerts


def test_silences_of_the_command_and_of_the_form_are_listed_alike(demo, page):
    fleetctl("silence", "add", "rack=r98", "--comment", "new PDU", *demo.config)
    page.goto(f"{demo.url}/alerts?show=silenced")
    page.click("#new-silence summary")
    page.fill("[name=matchers]", "rack=r99 host=gpu-*")
    page.fill("[name=comment]", "firmware")
    page.keyboard.press("Enter")
    page.wait_for_selector("#silences li:has-text('firmware')")
    made = {s["comment"]: s for s in fleetctl_json("silence", "list", *demo.config)["silences"]}
    assert made["firmware"]["match"] == {"rack": ["r99"], "host": ["gpu-*"]}
    for comment, silence in made.items():
        row = page.locator(f"#silence-{silence['id']}", has_text=comment)
        row.get_by_role("button").click()
        row.wait_for(state="detached")
    assert fleetctl_json("silence", "list", *demo.config)["silences"] == []


def test_a_notification_leads_to_the_racks_chart_devices_runbook_and_plan(demo, page):
    alert = current_alerts(demo.settings.state_dir)[0]
    page.goto(links_of(alert, LinkSettings(collector_url=demo.url))["runbook_url"])
    assert summaries(page, "#alert") == [alert.summary]
    assert "check the PDU before you shed load" in page.inner_text("#runbook")
    racks = fleetctl_json("racks", "--rack", alert.subject, *demo.config, *demo.week)["racks"]
    peak, _, budget = json.loads(page.get_attribute("#chart-1", "data-chart"))["series"]
    assert max(filter(None, peak["values"])) == racks[0]["peak_watts"]
    assert set(budget["values"]) == {racks[0]["budget_watts"]}
    assert [row["host"] for row in rows(page, "#hosts")] == ["ams1-gpu01", "ams1-gpu02"]
    assert len(rows(page, "#devices")) == 16
    worst = max(rows(page, "#devices"), key=lambda row: float(row["throttling"].rstrip("%")))
    host, index = worst["device"].split(" #")
    assert page.get_attribute("#devices a", "href") == f"device?host={host}&device={index}"
    check_page(page)

    page.click("text=This rack's power plan")
    cap = racks[0]["plans"][0]["caps"][0]
    assert cap["command"] in page.locator(".plan pre").first.inner_text()
    check_page(page)
    page.goto(f"{demo.url}/runbook")
    check_page(page)


def test_a_bad_range_is_told_where_the_past_would_be(demo, page):
    assert page.goto(f"{demo.url}/alerts?show=past&since=lately").status == 400
    assert "'lately'" in page.inner_text("main [role=alert]")
    page.click("a:text-is('Now')")
    page.wait_for_selector("#firing")
