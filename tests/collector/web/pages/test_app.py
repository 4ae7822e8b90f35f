"""The app's frame, Overview, Explore and the pages of things, in Chromium."""

import csv
import json
import os
import re
import signal
import time

import paho.mqtt.publish
import pytest
from pytest import approx

from fleet_core.text import exact_money, money, percent, watts
from fleetctl.simulator.holders import SHARED
from tests.support.books import Host
from tests.support.browser import PHONE, check_page, rows
from tests.support.processes import FLEETCTL, Process, fleetctl_json, free_port, wait_for
from tests.support.web import FORMULA, SCRIPT


def dollars(amount):
    return exact_money(amount, "USD", 0)


def tile(page, name):
    return page.locator(f"#tile-{name} .figure").inner_text()


def chart(page, name):
    """Return each series' values, by its name."""
    spec = json.loads(page.locator(name).get_attribute("data-chart"))
    return {each["name"]: each["values"] for each in spec["series"]}


def charted_sum(page, name):
    return sum(value or 0 for values in chart(page, name).values() for value in values)


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).click()
    return list(csv.DictReader(download.value.path().read_text().splitlines()))


def settled(page):
    page.wait_for_function("() => !document.body.matches('.loading')")


def refresh(page):
    page.evaluate("document.querySelector('h1').textContent = 'old'")
    page.clock.run_for(7_000)
    page.clock.fast_forward(130_000)
    page.wait_for_function("() => document.querySelector('h1').textContent !== 'old'")


def test_the_overview_has_the_commands_figures_and_leads_to_a_workload(demo, page):
    page.goto(f"{demo.url}/?since=7d")
    report = fleetctl_json("report", *demo.config, *demo.week)
    total = report["total"]
    shown = {row["team"]: row["spend"] for row in rows(page, "#spend")}
    assert shown == {row["team"]: dollars(row["cost"]) for row in report["rows"]}
    assert tile(page, "spend") == dollars(total["cost"])
    assert charted_sum(page, "#spend-chart") == approx(total["cost"])
    kinds = ("allocated_idle_cost", "unallocated_cost", "unused_capacity_cost")
    wastes = [text.removesuffix(".00") for text in page.locator("#waste b").all_inner_texts()]
    assert wastes == [dollars(total[kind]) for kind in kinds]
    advice = fleetctl_json("advise", *demo.config)
    assert tile(page, "savings") == dollars(advice["total"]["monthly_saving"])
    assert page.locator("#simulated").is_visible()
    check_page(page)

    page.locator("#spend").get_by_role("link", name="assistant").click()
    assert tile(page, "spend") == shown["assistant"]
    check_page(page)
    page.locator("#spend").get_by_role("link", name="chat", exact=True).click()
    own = fleetctl_json("report", *demo.config, *demo.week, "--workload", "chat")["total"]
    assert tile(page, "spend") == dollars(own["cost"])
    assert tile(page, "tokens") == money(own["serving_cost_per_million_output_tokens"])
    assert charted_sum(page, "#chart-1") == approx(own["cost"])
    latencies = chart(page, "#chart-6")["to the first token"]
    assert min(latencies) <= own["ttft_p95_seconds"] <= max(latencies)
    assert "TPU-v6e" in page.locator("#actions").inner_text()
    check_page(page)


def test_a_rack_alert_leads_to_a_throttled_device_and_its_job(demo, page):
    page.goto(f"{demo.url}/?since=7d")
    page.locator("#alerts").get_by_role("link", name="ams1-r03").first.click()
    rack = fleetctl_json("racks", *demo.config, *demo.week)["racks"][0]
    assert tile(page, "draw") == watts(rack["watts"])
    draw = chart(page, "#chart-1")
    assert (max(draw["peak"]), draw["budget"][0]) == (rack["peak_watts"], rack["budget_watts"])
    assert [(row["host"], row["throttled"]) for row in rows(page, "#hosts")] == [
        ("ams1-gpu01", "8"),
        ("ams1-gpu02", "8"),
    ]
    check_page(page)
    worst = rows(page, "#devices")[0]
    page.get_by_role("link", name=worst["device"], exact=True).click()
    assert (tile(page, "power"), page.locator("h1").inner_text()) == ("560 W", worst["device"])
    assert len(chart(page, "#chart-2")["power"]) == approx(192, abs=1)
    saved = [row["value"] for row in downloaded(page, "Download") if row["series"] == "power"]
    assert list(map(float, saved)) == chart(page, "#chart-2")["power"]
    host = fleetctl_json("report", *demo.config, *demo.week, "--host", worst["device"].split()[0])
    price = host["total"]["cost"] / host["total"]["device_hours"]
    assert chart(page, "#held-1")["a device-hour"][-1] == approx(price)
    check_page(page)
    page.locator("#holders a").first.click()
    (job,) = fleetctl_json("jobs", page.url.partition("id=")[2], *demo.config)["jobs"]
    assert tile(page, "spend") == dollars(job["cost"])
    assert charted_sum(page, "#chart-1") == approx(job["cost"])
    assert len(rows(page, "#devices")) == job["devices"]
    check_page(page)


def test_a_pod_and_its_host_have_their_workloads_tokens_and_latency(demo, page):
    page.goto(f"{demo.url}/jobs?where=workload={SHARED}")
    check_page(page)
    page.locator("#jobs tbody a").first.click()
    own = fleetctl_json("report", *demo.config, *demo.week, "--workload", SHARED)["total"]
    costs = chart(page, "#held-3")["as billed"]
    assert min(costs) < own["serving_cost_per_million_output_tokens"] < max(costs)
    page.locator("#about a[href^=host]").click()
    latency = chart(page, "#chart-6")[SHARED]
    check_page(page)
    page.goto(f"{demo.url}/workload?workload={SHARED}")
    assert latency == chart(page, "#chart-6")["to the first token"]


def test_explore_regroups_filters_sorts_pages_and_downloads_what_the_controls_say(demo, page):
    page.goto(f"{demo.url}/explore?since=7d&by=host")
    page.get_by_label("Then by").select_option("day")
    settled(page)
    report = fleetctl_json("report", *demo.config, *demo.week, "--by", "host,day")
    assert page.locator("#spend-search span").inner_text() == f"{len(report['rows'])} rows"
    assert charted_sum(page, "#trend") == approx(report["total"]["cost"])
    for link in ("#spend-sort-idle_cost", "#spend-next"):
        page.locator(link).press("Enter")
        settled(page)
        assert page.locator(":focus").get_attribute("id") == link[1:]
    idle = sorted((row["idle_cost"] for row in report["rows"]), reverse=True)
    assert [row["idle"] for row in rows(page, "#spend")] == list(map(dollars, idle[25:50]))
    check_page(page)
    page.get_by_role("searchbox").fill("TPU01")
    page.get_by_text("8 rows", exact=True).wait_for()
    page.get_by_text("Download").click()
    saved = [dollars(float(row["idle_cost"])) for row in downloaded(page, "CSV")]
    assert saved == [row["idle"] for row in rows(page, "#spend")]
    first = rows(page, "#spend")[0]
    page.locator("#spend tbody a").first.click()
    assert dollars(float(re.sub("[$,]", "", tile(page, "spend")))) == first["spend"]

    page.goto(f"{demo.url}/explore?since=7d")
    page.get_by_label("Add a filter").fill("site=sin1")
    page.get_by_text("Download").click()  # without Apply
    saved = downloaded(page, "CSV")
    wanted = fleetctl_json("report", *demo.config, *demo.week, "--site", "sin1")["rows"]
    assert {r["team"]: float(r["cost"]) for r in saved} == approx(
        {r["team"]: r["cost"] for r in wanted}
    )
    settled(page)
    assert page.get_by_label("Add a filter").input_value() == ""
    page.go_back()
    page.locator(".chip").wait_for(state="detached")


def test_names_stay_text_and_what_is_unknown_says_so(url, page):
    page.goto(f"{url}/?by=workload")
    assert [row["workload"] for row in rows(page, "#spend")] == [
        "chat",
        SCRIPT,
        "unassigned",
        FORMULA,
    ]
    assert "leaves out 2 device-hours" in page.locator("#cautions").inner_text()
    assert "over" in page.locator("#budgets .bad").inner_text()
    page.locator("#spend").get_by_role("link", name=FORMULA).click()
    assert (tile(page, "spend"), tile(page, "idle")) == ("unknown", "unknown")
    page.goto(f"{url}/explore?by=workload")
    page.locator(".plot").press("End")
    assert f"{SCRIPT}\n$1.00" in re.sub("\n+", "\n", page.locator(".tip").inner_text())
    page.goto(f"{url}/fleet")
    assert page.locator("#heat .cells a").count() == 8
    assert page.locator("#heat .idle").count() == 2
    assert {r["host"]: r["utilization"] for r in rows(page, "#hosts")}["a"] == percent(0.75)
    check_page(page)
    assert {row["host"]: row["holders"] for row in downloaded(page, "CSV")}["c"] == f"'{FORMULA}"
    page.get_by_role("link", name="Temperature").click()
    page.locator("#heat .unknown").nth(7).wait_for()
    assert page.evaluate("window.hacked") is None


@pytest.mark.parametrize("path", ["", "workload"])
def test_an_error_takes_the_place_of_only_what_it_spoils(fleet, url, page, path):
    asked = f"{url}/{path}?workload={SCRIPT}"
    page.goto(f'{asked}&tz=">{SCRIPT}')
    assert SCRIPT in page.locator("main [role=alert]").inner_text()
    assert SCRIPT in page.locator("#alerts").inner_text()
    prices = fleet.folder / "prices.csv"
    sound = prices.read_text()
    prices.write_text(f"{sound}H100-SXM,dear,device-hour\n")
    try:
        page.goto(asked)
    finally:
        prices.write_text(sound)
    assert "prices.csv" in page.locator("main [role=alert]").inner_text()
    assert SCRIPT in page.locator("#alerts").inner_text()


def test_a_refresh_keeps_the_readers_place(url, page):
    page.clock.install()
    page.set_viewport_size(PHONE)
    page.goto(f"{url}/explore")
    page.get_by_label("Add a filter").fill("half-ty")
    page.evaluate("scrollTo(0, 300); document.querySelector('#spend').scrollLeft = 120")
    refresh(page)
    assert page.locator(":focus").input_value() == "half-ty"
    assert page.evaluate("[scrollY, document.querySelector('#spend').scrollLeft]") == [300, 120]
    assert page.locator("#stale").is_hidden()


def test_a_collector_that_loses_its_broker_or_freezes_says_so_in_view(mosquitto, page, tmp_path):
    url, config = f"http://127.0.0.1:{free_port()}", tmp_path / "collector.toml"
    config.write_text(
        f'state_dir = "state"\nlisten = "{url[7:]}"\n[mqtt]\nurl = "{mosquitto.url}"\n'
    )
    banner = page.locator("#stale")

    def after_30_seconds(text):
        """Only the page's timers are hurried; each step leaves time for an answer."""
        for _ in range(30):
            page.clock.run_for(1000)
            time.sleep(0.02)
        banner.filter(has_text=text).wait_for(timeout=20_000)
        assert 0 <= banner.bounding_box()["y"] < 200

    def is_ready(status):
        return lambda: page.request.get(f"{url}/readyz").status == status

    with Process([*FLEETCTL, "collector", "run", "-c", config], tmp_path / "log") as collector:
        wait_for(lambda: "collector started" in collector.output(), "the collector")
        wait_for(is_ready(200), "the broker's link")
        host = Host("a", start=int(time.time()) - 3600)
        paho.mqtt.publish.single(*host.sample(), 1, hostname="127.0.0.1", port=mosquitto.port)
        wait_for(lambda: page.request.get(f"{url}/api/v1/hosts").json()["hosts"], "the sample")
        page.clock.install()
        page.set_viewport_size({"width": 375, "height": 300})
        page.goto(url)
        cost = fleetctl_json("report", "-c", config)["total"]["cost"]
        assert cost > 0
        assert tile(page, "spend") == money(cost)
        page.evaluate("scrollTo(0, 600)")
        mosquitto.stop()
        wait_for(is_ready(503), "the loss of the broker")
        after_30_seconds("not connected to the broker")
        os.kill(collector.child.pid, signal.SIGSTOP)
        try:
            after_30_seconds(re.compile(r"does not answer.* as of \d+ \w+, \d\d:\d\d:\d\d UTC"))
            assert tile(page, "spend") == money(cost)
        finally:
            os.kill(collector.child.pid, signal.SIGCONT)
