"""Tests that use Chromium live here: its event loop must end before an async test starts."""

import pytest

from tests.support.browser import demo_collector, new_tab
from tests.support.web import chromium


@pytest.fixture(scope="package")
def demo(tmp_path_factory):
    """One demo collector for all pages. Leave it as you found it."""
    with demo_collector(tmp_path_factory.mktemp("demo")) as served:
        yield served


@pytest.fixture(scope="package")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    with new_tab(browser) as tab:
        yield tab
