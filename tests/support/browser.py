"""Checks that every page of the app must pass, and the demo fleet to run them on."""

import contextlib
import time
from pathlib import Path
from types import SimpleNamespace

from axe_playwright_python.base import AXE_SCRIPT

from fleet_collector.app.pipeline import Pipeline
from fleetctl.simulator.demo import fill_demo
from tests.support.web import server

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 375, "height": 740}


@contextlib.contextmanager
def demo_collector(folder: Path):
    """Serve the demo's week, with the clock stopped at its end.

    Yields `url`, `settings`, `now`, and the `config` and `week` options of a command.
    """
    demo = fill_demo(folder, time.time())
    with Pipeline(demo.settings, lambda: demo.until) as pipeline:
        served = SimpleNamespace(pipeline=pipeline, settings=demo.settings, now=demo.until)
        served.config = ("--config", demo.config)
        since, until = (time.strftime("%FT%TZ", time.gmtime(t)) for t in (demo.since, demo.until))
        served.week = ("--since", since, "--until", until)
        with server(served) as served.url:
            yield served


@contextlib.contextmanager
def new_tab(browser):
    """A tab that records what it asks for, and what the browser complains of."""
    with browser.new_context(viewport=DESKTOP) as context:
        context.set_default_timeout(120_000)
        tab = context.new_page()
        tab.asked, tab.complaints = [], []
        tab.on("request", lambda sent: tab.asked.append(sent.url))
        tab.on("console", lambda message: tab.complaints.append(message.text))
        tab.on("pageerror", lambda error: tab.complaints.append(str(error)))
        yield tab


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def violations(page):
    """Return what axe-core finds."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    found = page.evaluate("axe.run({resultTypes: ['violations'], preload: false})")["violations"]
    return [(each["id"], node["html"]) for each in found for node in each["nodes"]]


def check_page(page):
    """Check the open page: wide and light, then narrow and dark."""
    origin = "/".join(page.url.split("/")[:3])
    for size, scheme in ((DESKTOP, "light"), (PHONE, "dark")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        assert violations(page) == []
        assert not overflows(page)
    page.set_viewport_size(DESKTOP)
    assert page.locator("[data-chart]").count() == page.locator("[data-chart] canvas").count()
    assert [address for address in page.asked if not address.startswith(origin)] == []
    assert [text for text in page.complaints if "status of 400" not in text] == []


def rows(page, table):
    """Return a table's body as dicts, by heading in lower case."""
    heads, *body = page.locator(f"{table} :is(thead, tbody) tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    )
    return [dict(zip(map(str.lower, heads), cells, strict=True)) for cells in body]
