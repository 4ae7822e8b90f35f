"""The live page: the HTML report with controls, racks and current alerts."""

from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

import msgspec
from msgspec import Meta

from fleet_collector.ledger import periods
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.live import load, provenance, read_live
from fleet_collector.views.opened import Opened, open_report
from fleet_collector.web.questions import Document, ReportQuestion
from fleet_core.errors import InputError
from fleet_core.labels import BUILT_IN, CALENDAR
from fleet_cost.advice.results import Advice
from fleet_rules.kinds.rack_power import SAFE_LOAD

_RANGES = ("1h", "24h", "7d", "30d", "90d")
_CONTROLS = ("since", "until", "tz", "by", "where")

_last_advice: dict[object, Advice | None] = {}


class AskPage(ReportQuestion[Document], kw_only=True):
    """The page at `/`."""

    path = "/"
    returns = Document

    limit: Annotated[int, Meta(ge=0)] = 40

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return the page. A mistake in the controls is shown beside them, as its warning."""
        # Only the worker loads the templates and the advisor.
        from fleet_collector.views.html import render
        from fleet_collector.views.review import review

        page, live, warnings = None, None, []
        dimensions: Sequence[str] = BUILT_IN
        try:
            with open_report(settings, self.request(now), self.source, now) as opened:
                dimensions = opened.source.dimensions()
                page = review(opened, self.limit, _recent_advice)
            with Ledger.read(settings.state_dir, lambda: now) as ledger:
                live = read_live(settings.state_dir, opened.tables, ledger)
        except InputError as error:
            page, warnings = None, [str(error).replace("--", "")]
        text = render(
            "live.html",
            page,
            live=live,
            errors=warnings,
            asked=self,
            link=self._link,
            load=load,
            provenance=provenance,
            safe_load=SAFE_LOAD,
            ranges=_RANGES,
            kept=[pair for pair in parse_qsl(self._link()[1:]) if pair[0] not in _CONTROLS],
            dimensions=(*dimensions, *CALENDAR),
        )
        return Document("text/html", text.encode(), warnings)

    def _link(self, **changes: Any) -> str:
        """Return this page's query, with some changes."""
        values = msgspec.to_builtins(self) | changes
        kept = {name: value for name, value in values.items() if value is not None}
        return "?" + urlencode(kept, doseq=True)


def _recent_advice(opened: Opened) -> Advice | None:
    """Advice is most of a large fleet's page, and it changes little within a quarter hour."""
    from fleet_collector.views.review import advise

    key = (opened.ledger is None, opened.request.until, periods.floor(opened.source.now))
    if key not in _last_advice:
        _last_advice.clear()
        _last_advice[key] = advise(opened)
    return _last_advice[key]
