"""Signing in and out in Chromium."""

from fleet_collector.web.access_questions import CreateToken
from tests.collector.web.two_teams import ask
from tests.support.books import Books
from tests.support.browser import violations
from tests.support.web import server


def test_a_browser_signs_in_arrives_where_it_was_going_and_signs_out(page, tmp_path):
    def press(button):
        with page.expect_navigation():
            page.get_by_role("button", name=button).click()

    with Books(tmp_path) as books, server(books) as url:
        token = ask(books, CreateToken(name="flo", teams=("search",))).token
        assert page.goto(f"{url}/?since=7d").status == 401
        page.get_by_label("Token").fill("wrong")
        press("Sign in")
        assert "wrong" in page.get_by_role("alert").inner_text()
        assert violations(page) == []
        page.get_by_label("Token").fill(token)
        press("Sign in")
        assert page.url == f"{url}/?since=7d"
        assert "flo search only" in page.locator(".login").inner_text()

        assert page.goto(f"{url}/api/v1/status").status == 403
        assert "limited to search" in page.get_by_role("alert").inner_text()
        page.get_by_role("link", name="overview").click()
        press("Sign out")
        assert page.goto(url).status == 401
