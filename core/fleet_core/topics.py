"""MQTT topics: fleet/<site>/<host>/<kind>. The topic is a message's identity."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from fleet_core.messages import MAX_LABEL_LENGTH

SAMPLES = "samples"
ACKS = "acks"
PRESENCE = "presence"

_NO_SITE = "_"
_UNSAFE = re.compile(r"[^ -~\w]|[/+#%]")


class Origin(NamedTuple):
    """The site (empty for none) and host that a topic belongs to."""

    site: str
    host: str


def _level(name: str) -> str:
    if name == _NO_SITE:
        return "%5F"
    return _UNSAFE.sub(lambda match: quote(match[0], safe=""), name) or _NO_SITE


def topic(origin: Origin, kind: str) -> str:
    """Return a host's topic. Characters that MQTT reserves are percent-encoded."""
    return f"fleet/{_level(origin.site)}/{_level(origin.host)}/{kind}"


def all_hosts(kind: str, site: str | None = None) -> str:
    """Return the filter for every host of one site, or of all sites."""
    return f"fleet/{'+' if site is None else _level(site)}/+/{kind}"


@lru_cache(maxsize=65536)
def parse(name: str) -> tuple[Origin, str] | None:
    """Return a topic's origin and kind, or None for one that `topic` would not write.

    A second spelling of a name is refused, since it would let a host pass the broker's ACL
    under one name and be booked under another.
    """
    levels = name.split("/")
    if len(levels) != 4:
        return None
    origin = Origin(*("" if level == _NO_SITE else unquote(level) for level in levels[1:3]))
    if not origin.host or max(map(len, origin)) > MAX_LABEL_LENGTH:
        return None
    return (origin, levels[3]) if topic(origin, levels[3]) == name else None


def matches(topic_filter: str, name: str) -> bool:
    """Tell whether a filter, whose only wildcard is '+', selects a topic."""
    wanted, levels = topic_filter.split("/"), name.split("/")
    return len(wanted) == len(levels) and all(
        want in ("+", level) for want, level in zip(wanted, levels, strict=True)
    )


def silence_fix(origin: Origin) -> str:
    """Return what to check when a host gets no answer. A broker drops what its ACL forbids."""
    fix = (
        "check that the collector runs on this broker and serves this site, and that the broker's "
        f"ACL lets this client write {topic(origin, SAMPLES)} and read {topic(origin, ACKS)}"
    )
    if "%" in topic(origin, ""):
        fix += ". An ACL's %u cannot match an encoded name: rename the host, or list its topics"
    return fix
