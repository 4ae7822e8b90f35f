"""The app's frame, Overview, Explore and the pages of things, in Chromium."""

from fleet_core.text import money
from tests.support.browser import check_page, rows
from tests.support.processes import fleetctl_json


def test_the_overview_has_the_reports_figures(demo, page):
    page.goto(f"{demo.url}/?since=7d")
    report = fleetctl_json("report", *demo.config, *demo.week)
    shown = {row["team"]: row["spend"] for row in rows(page, "#spend")}
    assert shown == {row["team"]: money(row["cost"]) for row in report["rows"]}
    assert page.locator("#simulated").is_visible()
    check_page(page)
