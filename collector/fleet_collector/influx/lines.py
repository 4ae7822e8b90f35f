"""Line protocol that every InfluxDB version reads the same way."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from fleet_core.text import UNASSIGNED, printable

# No version can end a tag with a backslash, and they disagree about one before these characters.
_AMBIGUOUS_BACKSLASH = re.compile(r"\\(?=[\\ ,=]|$)")
_ESCAPES = str.maketrans({",": r"\,", "=": r"\=", " ": r"\ "})


def tag_value(text: str) -> str:
    """Return a label as InfluxDB will hold it."""
    return _AMBIGUOUS_BACKSLASH.sub("\N{FULLWIDTH REVERSE SOLIDUS}", printable(text)) or UNASSIGNED


@lru_cache(maxsize=65536)
def escaped(text: str) -> str:
    """Return a tag's value as it is written in a line."""
    return tag_value(text).translate(_ESCAPES)


def tags(pairs: Iterable[tuple[str, str]]) -> str:
    """Return ',key=value,...'. The keys are ours, and the values anyone's."""
    return "".join([f",{key}={escaped(value)}" for key, value in pairs])


def line(
    measurement: str,
    labels: Mapping[str, str],
    fields: Mapping[str, float | str | None],
    time_ns: int,
) -> str:
    """Return one point with its newline, or nothing if no field is known.

    Every number is written as a float, so that no field's type can ever conflict.
    """
    known = [
        f"{key}={_quoted(value) if isinstance(value, str) else repr(float(value))}"
        for key, value in fields.items()
        if isinstance(value, str) or (value is not None and math.isfinite(value))
    ]
    return (
        f"{measurement}{tags(sorted(labels.items()))} {','.join(known)} {time_ns}\n"
        if known
        else ""
    )


def _quoted(text: str) -> str:
    return '"' + printable(text).replace("\\", "\\\\").replace('"', '\\"') + '"'
