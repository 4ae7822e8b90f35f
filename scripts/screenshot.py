"""Regenerate the app's pictures in docs/images from the demo: python -m scripts.screenshot"""

import tempfile
from pathlib import Path

from fleet_core import logs
from tests.support.browser import demo_collector, new_tab
from tests.support.processes import REPO
from tests.support.web import chromium

# Each picture's page, and the part that it ends with.
PICTURES = {
    "page": ("/?since=7d", "#alerts"),
    "rack": ("/rack?rack=ams1-r03&since=7d", ".card:has(#chart-1)"),
}
MARGIN = 7


def main() -> None:
    """Photograph each page from its top."""
    logs.configure("error")
    with (
        tempfile.TemporaryDirectory() as scratch,
        demo_collector(Path(scratch)) as demo,
        chromium() as browser,
        new_tab(browser) as page,
    ):
        for name, (path, last) in PICTURES.items():
            image = REPO / "docs" / "images" / f"{name}.png"
            page.goto(demo.url + path)
            bottom = page.locator(last).evaluate("part => part.getBoundingClientRect().bottom")
            clip = {"x": 0, "y": 0, "width": page.viewport_size["width"], "height": bottom + MARGIN}
            page.screenshot(path=image, full_page=True, clip=clip)
            print(f"wrote {image.relative_to(REPO)}, {image.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
