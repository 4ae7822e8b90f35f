"""The report as one HTML page that needs nothing else."""

import base64
import functools
import hashlib
from datetime import datetime
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from fleet_collector.views import charts, wording
from fleet_collector.views.review import Review
from fleet_core import text
from fleet_core.units import format_duration
from fleet_cost.advice.wording import months, qualified

_ROUNDING_ERROR = 1e-6  # what is left when equal sums are subtracted


def render(template: str, review: Review | None, **context: Any) -> str:
    """Return a page."""
    report = review and review.report
    return _environment().get_template(template).render(page=review, report=report, **context)


def _asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _as_text(value: object) -> object:
    """Spell out control characters, which could turn the text beside a name around."""
    return text.printable(value) if type(value) is str else value


def _moment(iso: str) -> str:
    moment = datetime.fromisoformat(iso)
    return f"{moment.day} {moment:%b %Y, %H:%M}"


def _whole_money(amount: float | None, currency: str, always: bool = False) -> str:
    """Return money without cents, where they would only be noise."""
    if amount is None or (_ROUNDING_ERROR < abs(amount) < 100 and not always):
        return text.money(amount, currency)
    return text.money(round(amount), currency).removesuffix(".00")


@functools.cache
def _environment() -> jinja2.Environment:
    environment, style = new_environment(jinja2.FunctionLoader(_asset)), _asset("page.css")
    # The browser runs nothing, and loads nothing from anywhere.
    policy = f"default-src 'none'; style-src {_digest(style)}; img-src data:; base-uri 'none'"
    environment.globals |= {"style": Markup(style), "policy": policy}
    return environment


def new_environment(loader: jinja2.BaseLoader) -> jinja2.Environment:
    """Return what escapes names and writes figures, for files and for the web app."""
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "segments": charts.segments, "kinds": charts.KINDS}
    environment.filters |= {
        "money": text.money,
        "exact": text.exact_money,
        "whole": _whole_money,
        "percent": text.percent,
        "amount": text.count,
        "watts": text.watts,
        "plural": text.plural,
        "duration": format_duration,
        "months": months,
        "qualified": qualified,
        "latency": text.latency,
        "moment": _moment,
        "pos": lambda position: f"{position:.2f}%",
    }
    return environment
