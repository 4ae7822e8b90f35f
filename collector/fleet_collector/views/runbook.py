"""The runbook's sections as HTML."""

import functools
import re

from markdown_it import MarkdownIt
from markupsafe import Markup

from fleet_core.bundled import bundled

# The other pages of the manual are not served, so a link to one becomes its name.
_MANUAL_LINK = re.compile(r"\[([^]]+)\]\(([\w-]+\.md)[^)]*\)")


@functools.cache
def sections() -> dict[str, Markup]:
    """Return each section by its heading, which for an alert is its kind."""
    source = _MANUAL_LINK.sub(r"\1 (docs/\2)", bundled("docs/runbook.md").read_text("utf-8"))
    _, *parts = re.split(r"(?m)^## (.+)\n", source)
    render = MarkdownIt("js-default").render
    return {name: Markup(render(body)) for name, body in zip(parts[::2], parts[1::2], strict=True)}
