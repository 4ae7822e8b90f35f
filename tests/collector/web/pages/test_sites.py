"""The Overview and Explore of many sites."""

import re

from tests.support.books import HOUR, ONE_DOLLAR, Books, Host, gpu, serving
from tests.support.browser import check_page, rows
from tests.support.processes import free_port
from tests.support.web import SCRIPT, request, server


def test_the_app_adds_up_sites_and_leads_on_to_each(demo, page, tmp_path):
    listed = f'[[collectors]]\nname = "demo"\nurl = "{demo.url}"\n'
    listed += f'[[collectors]]\nname = "sin"\nurl = "http://127.0.0.1:{free_port()}"\n'
    theirs = request(demo.url, "/api/v1/report?since=24h&by=host").json()
    books = Books(tmp_path, now=demo.now, toml=listed, prices=ONE_DOLLAR)
    with books, server(books) as url:
        page.goto(f"{url}/?since=24h")  # with no data of its own, it opens on all sites
        assert page.inner_text("#tile-spend .figure") == f"${theirs['total']['cost']:,.0f}"
        page.get_by_role("link", name="This collector").click()
        page.wait_for_selector("#tile-spend", state="detached")

        host = Host(start=demo.now - 11 * HOUR)
        books.send(host.sample(10 * HOUR, [gpu(owner=0)], [serving(team=SCRIPT)]))
        page.goto(f"{url}/?since=24h")
        assert page.inner_text("#tile-spend .figure") == "$10.00"
        page.get_by_role("link", name="All sites").click()
        page.wait_for_selector("#partial")
        assert "the total lacks sin: cannot be reached" in page.inner_text("#partial")
        total = f"${theirs['total']['cost'] + 10:,.0f}"
        assert page.inner_text("#tile-spend").split("\n")[:2] == ["Spend, partial", total]
        assert page.locator("#sites li b").all_inner_texts()[1:] == ["not counted", "$10.00"]
        assert page.inner_text("#tile-waste dt") == "Idle or unused, partial"
        assert re.findall(r"newest data of (\w+)", page.inner_text("#cautions")) == ["local"]
        check_page(page)

        page.get_by_role("navigation").get_by_role("link", name="Explore").click()
        page.wait_for_selector("#query")
        own = next(row for row in rows(page, "#spend") if row["team"] == SCRIPT)
        assert (own["spend"], own[""].split()[0]) == ("$10", "local")
        page.select_option("#by-1", "host")
        page.get_by_role("heading", name="Spend by host").wait_for()
        assert page.inner_text("#spend tfoot").split("\t")[:2] == ["Partial total", total]
        dearest = next(row for row in theirs["rows"] if row["host"] != "unassigned")
        row = page.locator("#spend tr", has=page.get_by_text(dearest["host"], exact=True))
        row.get_by_role("link", name="demo").click()
        page.wait_for_url(f"{demo.url}/host?*")
        assert page.inner_text("#tile-spend .figure") == f"${dearest['cost']:,.0f}"
