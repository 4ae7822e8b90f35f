"""The page in Chromium."""

import pytest

from fleet_collector.web.questions import AskExport
from tests.support.browser import overflows
from tests.support.pages import Pages
from tests.support.web import FORMULA, SCRIPT, request

A4_PIXELS = 695  # inside the margins


def names(page):
    return page.locator("#spend tbody th").all_inner_texts()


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
