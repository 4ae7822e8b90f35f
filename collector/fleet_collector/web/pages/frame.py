"""What every page of the app shares. Pages are rendered on the server, and work without scripts.

To add a page:

1. Subclass `DownloadablePage`. Its fields are the URL's parameters, and its `path` has one segment,
   so that every link is relative and the app works under a proxy's prefix. List it in `server`.
2. Return the template's values from `context`. Get each part through `attempt`: bad input then
   yields a `PartError`, which is false, and which `ui.card` shows in that part's place. Import
   templates, the advisor and other heavy modules inside `context`: only the worker needs them.
3. Write `templates/NAME.html`, which extends `frame.html` and fills the blocks `title`, `content`
   and, if it has them, `subtitle` and `controls`. `overview.html` is the pattern. It can use
   `asked` (the question), `now`, `link`, `page_of`, the filters of `views.html`, and the macros of
   `ui.html`, which draw the `Chart` and `Listing` of `widgets`. Style attributes are blocked.
4. Test it in `tests/collector/web/pages`, which has a browser and a demo collector.

`static/app.js` does the rest. It refreshes the page in place, keeping focus, scroll, open
`<details>` and what is being typed; give repeated elements an `id` to help it. It says when the
data is stale. It follows links and GET forms to the same page in place, and a form with `data-auto`
applies itself on each change. `ui.action` is a form that calls the JSON API and then refreshes.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, ClassVar, Literal, NamedTuple, ParamSpec, TypeVar
from urllib.parse import urlencode

import msgspec

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.analysis.sources import ends_simulated
from fleet_collector.ledger import periods
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.pages import downloads
from fleet_collector.web.questions import Document, Question
from fleet_core.errors import InputError, ServiceError
from fleet_core.text import UNASSIGNED

Arguments = ParamSpec("Arguments")
PartT = TypeVar("PartT")
AssetName = Literal["app.css", "app.js"]

NAVIGATION = {
    "./": "Overview",
    "explore": "Explore",
    "fleet": "Fleet",
    "alerts": "Alerts",
    "advice": "Advice",
    "month-end": "Month end",
    "health": "Health",
}
# The dimensions whose values have a page of their own.
SUBJECTS = ("team", "workload", "rack", "host")

_ASSETS: dict[AssetName, tuple[str, tuple[str, ...]]] = {
    "app.css": ("text/css", ("vendor/uPlot.min.css", "app.css", "pages.css")),
    "app.js": (
        "text/javascript",
        ("vendor/uPlot.iife.min.js", "vendor/idiomorph.min.js", "charts.js", "app.js"),
    ),
}
_RANGE = ("since", "until", "tz")
_fields = functools.cache(msgspec.structs.fields)


@dataclass(frozen=True)
class PartError:
    """Why a part of a page cannot be shown."""

    message: str
    status: int = 400  # or 500, for a ServiceError

    def __bool__(self) -> bool:
        return False


def attempt(
    build: Callable[Arguments, PartT], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> PartT | PartError:
    """Return a part of a page, or what is wrong with its input or with what it reads."""
    try:
        return build(*args, **kwargs)
    except ServiceError as error:
        return PartError(str(error), 500)
    except InputError as error:
        # Options are parameters here, unless the message gives a command to run.
        message = str(error)
        return PartError(message if "fleetctl " in message else message.replace("--", ""))


def address(path: str, **parameters: Any) -> str:
    """Return a relative URL. A parameter that is None or empty is left out."""
    query = urlencode({name: value for name, value in parameters.items() if value}, doseq=True)
    return (path.lstrip("/") or "./") + (f"?{query}" if query else "")


class FrameFacts(NamedTuple):
    """What the frame says on every page."""

    newest: float | None  # the last sample's time
    simulated: bool
    firing: int  # alerts that are not muted


class AppPage(Question[Document]):
    """A page of the app."""

    returns = Document
    slow = True

    template: ClassVar[str]
    section: ClassVar[str]  # its entry in NAVIGATION, such as "Alerts"

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the template's values. A true `simulated` marks the page as such."""
        raise NotImplementedError

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return the page. The errors of its parts are its warnings."""
        found = attempt(self.context, settings, now)
        values = {"failed": found} if isinstance(found, PartError) else found
        text = _renderer(self.template)(
            {"failed": None, "simulated": False}
            | {"asked": self, "now": now, "link": self.link, "page_of": self.page_of}
            | {"frame": attempt(_frame_facts, settings, now)}
            | values,
        )
        errors = [each for each in values.values() if isinstance(each, PartError)]
        status = max((each.status for each in errors), default=200)
        return Document("text/html", text.encode(), [each.message for each in errors], status)

    def parameters(self) -> dict[str, Any]:
        """Return the parameters that differ from their defaults."""
        given = ((each, getattr(self, each.name)) for each in _fields(type(self)))
        return {each.name: value for each, value in given if value != each.default}

    def link(self, path: str | None = None, **changes: Any) -> str:
        """Return this page's URL with some changes, or another path's with the same parameters."""
        values = self.parameters() | changes
        # Zero is a value, as in limit=0.
        return address(path or self.path, **{n: "0" if v == 0 else v for n, v in values.items()})

    def span(self) -> dict[str, Any]:
        """Return the range and zone, which links to other pages keep."""
        return {name: value for name, value in self.parameters().items() if name in _RANGE}

    def page_of(self, dimension: str, labels: Mapping[str, Any]) -> str:
        """Return the URL of the team, rack or other thing that some labels have as `dimension`."""
        name = labels.get(dimension) or UNASSIGNED
        if dimension == "job":
            return address("job", id=name)
        if dimension == "device":
            return address("device", host=labels["host"], device=str(name), **self.span())
        if dimension not in SUBJECTS:
            return address("explore", where=f"{dimension}={name}", **self.span())
        # These tell namesakes apart.
        within = {"rack": ("site",), "workload": ("site", "team")}.get(dimension, ())
        scope = {dimension: name} | {key: labels.get(key) for key in within}
        return address(dimension, **scope, **self.span())


class DownloadablePage(AppPage, kw_only=True):
    """A page whose main part is also a file: a table or charts as CSV, or else a result as JSON."""

    format: Literal["csv", "json"] | None = None

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return the one of the template's values that is downloaded."""
        raise NotImplementedError

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return the page, or with `format` the file."""
        if self.format is None:
            return super().answer(settings, now)
        part = self.main_part(values := self.context(settings, now))
        if isinstance(part, PartError):
            raise (ServiceError if part.status == 500 else InputError)(part.message)
        own = "csv" if downloads.is_tabular(part) else "json"
        if self.format != own:
            raise InputError(f"format: use {own}")
        if own == "json":
            return downloads.as_json(part)
        shared = {name: values[name] for name in ("currency",) if name in values}
        simulated = values.get("simulated") or _frame_facts(settings, now).simulated
        return downloads.as_csv(part, shared | {"simulated": simulated})


class AskAsset(Question[Document]):
    """The app's style sheet or script."""

    path = "/static/{name}"
    returns = Document
    team_limit = "needless"

    name: AssetName
    v: str = ""  # the content's digest, so that browsers can keep it

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return the file."""
        return _asset(self.name)


@functools.cache
def _renderer(template: str) -> Callable[[dict[str, Any]], str]:
    from fleet_collector.web.pages.rendering import app_environment

    environment = app_environment()
    environment.globals |= {
        "navigation": NAVIGATION,
        "out_of_date": periods.OUT_OF_DATE,
        "address": address,
        "asset_address": asset_address,
    }
    environment.tests["error"] = lambda value: isinstance(value, PartError)
    return environment.get_template(template).render


@functools.cache
def asset_address(name: AssetName) -> str:
    """Return a URL that changes whenever the file does."""
    return address(f"static/{name}", v=hashlib.sha256(_asset(name).body).hexdigest()[:12])


def _asset(name: AssetName) -> Document:
    media_type, parts = _ASSETS[name]
    folder = files(__package__) / "static"
    return Document(media_type, b"\n".join((folder / part).read_bytes() for part in parts), [])


def _frame_facts(settings: CollectorSettings, now: float) -> FrameFacts:
    with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
        newest = extent[1] if (extent := periods.extent(ledger)) else None
        simulated = ends_simulated(ledger)
    firing = sum(not alert.muted_by for alert in current_alerts(settings.state_dir))
    return FrameFacts(newest, simulated, firing)
