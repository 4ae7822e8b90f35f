"""The app's templates. Only the worker loads them."""

import functools
from datetime import datetime

import jinja2
import msgspec

from fleet_collector.views.html import new_environment
from fleet_collector.views.live import load, provenance
from fleet_core.errors import InputError
from fleet_core.units import parse_zone
from fleet_rules.kinds.rack_power import SAFE_LOAD


@jinja2.pass_context
def _when(context: jinja2.runtime.Context, time: float, seconds: bool = False) -> str:
    """Return a Unix time in the page's zone."""
    try:
        zone = parse_zone(getattr(context["asked"], "tz", None) or "UTC")
    except InputError:
        zone = parse_zone("UTC")
    moment = datetime.fromtimestamp(time, zone)
    year = "" if moment.year == datetime.fromtimestamp(context["now"], zone).year else " %Y"
    return f"{moment.day} {moment.strftime(f'%b{year}, %H:%M' + ':%S' * seconds + ' %Z')}"


@functools.cache
def app_environment() -> jinja2.Environment:
    """Return the templates, with all that they use but for the frame's own functions."""
    environment = new_environment(jinja2.PackageLoader(__package__))
    environment.globals |= {
        "zip": zip,
        "load": load,
        "provenance": provenance,
        "safe_load": SAFE_LOAD,
    }
    environment.filters |= {"when": _when, "json": lambda x: msgspec.json.encode(x).decode()}
    return environment
