"""The page in Chromium."""

import csv

import pytest
from pydantic import SecretStr

from fleet_collector.web.questions import AskExport
from tests.support.pages import Pages
from tests.support.web import FORMULA, SCRIPT, chromium, request, server

A4_PIXELS = 695  # inside the margins


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A tab that records what it asks for, and what the browser complains of."""
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(120_000)
        tab = context.new_page()
        tab.asked, tab.complaints = [], []
        tab.on("request", lambda sent: tab.asked.append(sent.url))
        tab.on("console", lambda message: tab.complaints.append(message.text))
        tab.on("pageerror", lambda error: tab.complaints.append(str(error)))
        yield tab


def names(page):
    return page.locator("#spend tbody th").all_inner_texts()


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_the_file_needs_nothing_else_and_fits_a_phone_and_paper(fleet, page, tmp_path):
    file = tmp_path / "report.html"
    question = AskExport(format="html", by=("workload",))
    file.write_bytes(question.answer(fleet.settings, fleet.now).body)
    page.goto(file.as_uri())
    assert (page.asked, page.complaints) == ([file.as_uri()], [])
    assert page.locator("script").count() == 0
    assert names(page) == ["chat", SCRIPT, "unassigned", FORMULA, "Total"]
    assert page.locator(".figure").all_inner_texts()[:2] == ["$28.00", "$14.00"]
    assert "leaves out 2 device-hours" in page.locator(".notice").last.inner_text()
    assert "over" in page.locator("#budgets .bad").inner_text()

    def height(kind):
        boxes = "bars => bars.map(bar => bar.getBoundingClientRect().height)"
        return page.locator(f".stack .{kind}").evaluate_all(boxes)

    # Each quarter hour is $1.75 busy and $1.75 idle, on an axis that ends at $4.
    plot = page.locator(".plot svg").bounding_box()["height"]
    assert height("busy") + height("idle") == pytest.approx([plot * 1.75 / 4] * 16, abs=0.1)
    page.set_viewport_size({"width": 360, "height": 700})
    assert not overflows(page)
    page.set_viewport_size({"width": A4_PIXELS, "height": 1000})
    page.emulate_media(media="print")
    assert not overflows(page)


def test_the_live_page_shows_names_as_text_and_asks_only_its_own_server(url, page):
    page.goto(f"{url}/?by=workload")
    assert SCRIPT in names(page)
    assert SCRIPT in page.locator("#alerts").inner_text()
    assert SCRIPT in page.locator("#findings").inner_text()
    assert "95%" in page.locator("#racks").inner_text()
    page.goto(f'{url}/?team=">{SCRIPT}&tz=">{SCRIPT}')
    assert SCRIPT in page.locator("main [role=alert]").inner_text()
    assert page.locator("script").count() == 1
    assert page.evaluate("window.hacked") is None
    assert all(address.startswith(url) for address in page.asked)
    assert [text for text in page.complaints if "status of 400" not in text] == []


def test_the_controls_regroup_narrow_and_download(url, page):
    page.goto(f"{url}/?accelerator=H100-SXM")
    assert names(page) == ["search", "ads", "unassigned", "Total"]
    page.locator("select").first.select_option("host")
    with page.expect_navigation():
        page.get_by_role("button", name="Show").click()
    assert names(page) == ["a", "b", "Total"]
    with page.expect_navigation():
        page.get_by_role("link", name="1h").click()
    assert page.locator(".figure").first.inner_text() == "$14.00"
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    rows = csv.DictReader(download.value.path().read_text().splitlines())
    assert {row["host"]: float(row["cost"]) for row in rows} == pytest.approx({"a": 8, "b": 6})


def test_the_token_is_the_password_and_the_page_keeps_itself_fresh(fleet, page):
    page.clock.install()
    with server(fleet, token=SecretStr("right")) as url:
        page.goto(url.replace("://", "://me:right@"))
        page.locator("[name=since]").fill("half-typed")
        page.evaluate("document.querySelector('h1').textContent = 'old'")
        page.clock.fast_forward(31_000)
        page.get_by_text("Accelerator fleet cost").wait_for()
        assert page.locator("[name=since]").input_value() == "half-typed"
        assert page.locator("#stale").is_hidden()
    page.clock.fast_forward(3_600_000)
    page.locator("#stale").wait_for()
    assert "$28.00" in page.locator(".tiles").inner_text()


def test_a_page_on_another_site_cannot_make_a_silence(url, page):
    with Pages({"/": "another site"}) as other:
        page.goto(other.url)
        with page.expect_response(f"{url}/api/v1/silences") as reply:
            page.evaluate(
                """address => {
                    const body = '{"match": {"rule": ["*"]}}';
                    const form = document.body.appendChild(document.createElement("form"));
                    Object.assign(form, {action: address, method: "post", enctype: "text/plain"});
                    form.appendChild(document.createElement("input")).name = body;
                    form.submit();
                }""",
                f"{url}/api/v1/silences",
            )
    assert reply.value.status == 403
    assert request(url, "/api/v1/silences").json() == {"silences": []}
