"""Advice, savings, the what-if and commitments in Chromium, against their commands."""

import json

from pytest import approx

from fleet_collector.views.advice import whole_money
from fleet_core.text import money
from fleetctl.simulator.holders import SHARED
from tests.support.browser import check_page, rows
from tests.support.processes import fleetctl_json


def chart(page, name):
    return json.loads(page.get_attribute(f"#{name}", "data-chart"))


def test_a_verdict_leads_to_its_evidence_and_to_a_decision(demo, page):
    advice = fleetctl_json("advise", *demo.config)["workloads"]
    page.goto(f"{demo.url}/advice")
    assert [(r["workload"], r["verdict"], r["a month"]) for r in rows(page, "#verdicts")] == [
        (w["workload"], w["verdict"], whole_money(w["monthly_cost"], "USD")) for w in advice
    ]
    check_page(page)

    page.click("#verdicts a:text-is('chat')")
    chat, saves = advice[0], whole_money(advice[0]["advised"]["monthly_saving"], "USD")
    assert page.inner_text("#saves-1 .figure") == saves
    assert chat["advised"]["evidence"] in page.inner_text(".evidence")
    drawn = chart(page, "curve-1-1")["series"][0]["values"]
    assert drawn == approx([point["tpot_seconds"] for point in chat["curve"]])
    memo = page.request.get(f"{demo.url}/{page.get_attribute('text=Decision memo', 'href')}")
    assert saves in memo.text()

    page.click("summary:text-is('Dismiss')")
    page.fill("[name=reason]", "a freeze")
    page.fill("[id^=dismissed] [name=author]", "ann")
    check_page(page)
    page.keyboard.press("Enter")
    page.wait_for_selector("#savings :text('Dismissed by ann until')")
    page.click("button:text-is('Reopen')")
    page.click("summary:text-is('Mark done')")
    page.fill("[name=on]", "3d")
    page.keyboard.press("Enter")
    measured = page.inner_text(".measured")
    (done,) = (s for s in fleetctl_json("savings", *demo.config)["savings"] if s["done_at"])
    assert [each["state"] for each in done["history"]] == ["dismissed", "open", "done"]
    assert (measured, page.inner_text(".predicted")) == (
        money(done["measured"]["monthly_saving"]).removesuffix(".00"),
        whole_money(done["predicted_monthly_saving"], "USD"),
    )
    page.click("button:text-is('Reopen')")
    page.wait_for_selector("button:text-is('Accept')")


def test_the_what_if_is_compare_with_both_curves(demo, page):
    page.goto(f"{demo.url}/what-if?model=/etc/config.json")
    assert "config.json" in page.inner_text("main [role=alert]")
    for name, value in {"model": "Llama-3.1-8B", "tpot": "20ms", "to_price": "1.5"}.items():
        page.fill(f"[name={name}]", value)
    page.keyboard.press("Enter")
    page.wait_for_selector("#ratios")
    options = "--model Llama-3.1-8B --from H100-SXM --to TPU-v6e --tpot 20ms --to-price 1.5"
    result = fleetctl_json("compare", *options.split())
    ratios = [row["estimate"] for row in rows(page, "#ratios")[:2]]
    assert ratios == [f"{result[name]:.3g}x" for name in ("throughput_ratio", "cost_ratio")]
    curves = chart(page, "curves")
    for series, side in zip(curves["series"], ("source", "target"), strict=False):
        drawn = dict(zip(curves["x"], series["values"], strict=True))
        for point in result[side]["curve"]:
            assert drawn[1 / point["tpot_seconds"]] == approx(point["tokens_per_second_per_chip"])
    assert "tpot=20ms" in page.url
    page.fill("[name=to_price]", "3")  # and not sent
    with page.expect_download() as download:
        page.click("#download")
    saved = json.loads(download.value.path().read_text())
    assert saved["cost_ratio"] == approx(2 * result["cost_ratio"])
    check_page(page)


def test_a_quote_is_sized_as_commit_sizes_it(demo, page):
    page.goto(f"{demo.url}/commitments?price=H100%3D4&accelerator=H100")
    options = ("--price", "H100=4", "--accelerator", "H100")
    (pool,) = fleetctl_json("commit", *options, *demo.config)["pools"]
    size, saves = pool["sizing"]["devices"], money(pool["sizing"]["monthly_saving"])
    assert f"commit to {size}, which saves {saves} a month" in page.inner_text("#pools h2")
    check_page(page)


def test_an_idle_workload_that_cannot_shrink_is_told_why_it_has_no_saving(demo, page):
    page.goto(f"{demo.url}/advice")
    why = "4 x A100-SXM-80GB, at 2 for each replica: its peak, headroom and spare replicas need"
    (said,) = page.locator("#unavoidable li").all_inner_texts()
    assert said.startswith(f"{SHARED} is idle for $9,9")
    assert why in said
    assert SHARED not in page.inner_text("#savings")
    page.click("#unavoidable a[href^=alert]")
    page.click("#not-a-saving a")
    assert why in page.inner_text("#actions")
