"""An installation's first steps, its month end and its health, in Chromium."""

import pytest
from pydantic import SecretStr

from fleet_collector.web.access_questions import CreateToken
from tests.collector.closing.months import APRIL_3, take
from tests.support.books import Books, Host, gpu, price_list
from tests.support.browser import check_page, rows
from tests.support.processes import fleetctl, fleetctl_json
from tests.support.web import SCRIPT, server


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    """An empty collector, which the tests fill in turn."""
    prices = price_list("H100-SXM,100,device-hour")
    with (
        Books(tmp_path_factory.mktemp("month"), now=APRIL_3, prices=prices) as books,
        server(books, token=SecretStr("shared")) as books.url,
    ):
        yield books


def sign_in(page, books, name, role, *teams):
    made = CreateToken(name=name, grants=role, teams=teams).answer(books.settings, books.now)
    page.context.request.post(f"{books.url}/login", form={"token": made.token, "next": "/healthz"})


def bars(page, name):
    cells = page.locator(f"#{name} :is(th, td):not(.flow)").all_inner_texts()
    return dict(zip(cells[::2], cells[1::2], strict=True))


def test_from_an_empty_installation_to_a_closed_month_and_its_gaps(books, page):
    sign_in(page, books, "ann", "admin")
    for path in ("", "month-end", "advice", "health"):
        assert page.goto(f"{books.url}/{path}").ok
        assert "fleetctl import" in page.inner_text("#first-steps")

    config = ("--config", books.config)
    take(books, ("2026-02-03T00:00", "a", "search", "chat", 50))
    take(books, *((f"2026-03-03T0{n}:00", "a", "search", "chat", 50) for n in range(2)))
    take(books, ("2026-03-03T00:00", "b", SCRIPT, "ads", 50))
    (bill := books.folder / "bill.csv").write_text("host,hours,amount\na,2,220\nb,1.5,150\n")
    causes = fleetctl_json("reconcile", bill, "--month", "2026-03", *config)["causes"]
    assert {c["kind"]: c["amount"] for c in causes if c["amount"]} == {"rate": 20, "hours": 50}
    page.goto(f"{books.url}/month-end")
    steps = {"Ledger": "$300.00", "Rate": "+$20.00", "Hours": "+$50.00", "Bill": "$370.00"}
    assert bars(page, "bill") == steps
    assert "is $70.00 more than the ledger" in page.inner_text("#doubts")

    page.click("summary:text('Close the month')")
    page.fill("[name=reason]", "agreed")
    page.keyboard.press("Enter")
    page.wait_for_selector("h1 :text('Closed')")
    (record,) = fleetctl_json("close", *config)["closes"]
    assert (record["cost"], record["closed_by"], record["reason"]) == (300, "ann", "agreed")
    take(books, ("2026-03-04T00:00", "b", SCRIPT, "ads", 50))
    page.reload()
    assert [(r["corrects"], r["amount"]) for r in rows(page, "#adjustments")] == [
        ("2026-03", "$100.00")
    ]
    totals = {row["team"]: row["total"] for row in rows(page, "#statements")}
    assert totals == {"search": "$200.00", SCRIPT: "$100.00"}
    with page.expect_download() as download:
        page.get_by_label("CSV of search").click()
    printed = fleetctl("statements", "2026-03", "--only", "search", "--format", "csv", *config)
    assert download.value.path().read_text().split() == printed.stdout.split()
    check_page(page)

    page.click("text=Why cost changed")
    page.wait_for_selector("#waterfall-1")
    change = fleetctl_json("explain", "--month", "2026-03", *config)
    shown = list(bars(page, "waterfall-1").values())
    assert [shown[0], shown[-1]] == [f"${change[end]:.2f}" for end in ("before", "after")]
    check_page(page)

    silent, blind = Host("silent", start=books.now, team="ads"), Host("blind", start=books.now)
    books.now += 60
    books.send(silent.sample(60))
    books.now += 1800
    problems = {"nvidia": "the driver is not loaded"}
    books.send(blind.sample(1860, [gpu(name="Mystery 9000")], problems=problems))
    books.settle()
    page.goto(f"{books.url}/health")
    troubles = dict(
        zip(
            *(page.locator(f"#troubles {part}").all_inner_texts() for part in ("h3", "li")),
            strict=True,
        )
    )
    for what, fix in {
        "1 silent host": "fleetctl hosts retire",
        "Cannot read nvidia: the driver is not loaded": "fleetctl doctor",
        "Mystery 9000: 0.517 device-hours of the latest day have no price": "fleetctl reprice",
    }.items():
        assert fix in next(text for title, text in troubles.items() if title.startswith(what))
    assert len(rows(page, "#import-table")) == len(
        fleetctl_json("imports", "list", *config)["imports"]
    )
    check_page(page)

    (books.folder / "prices.csv").write_text("accelerator,price\nH100-SXM,dear\n")
    page.reload()
    assert "prices.csv" in page.inner_text("#troubles h3:has-text('dear')")
    books.write_tables()

    sign_in(page, books, "bo", "viewer", "search")
    page.goto(f"{books.url}/month-end")
    assert [row["team"] for row in rows(page, "#statements")] == ["search"]
    assert page.locator("#reconciliation, #adjustments, [data-api]").count() == 0
    assert "$300" not in page.content()
