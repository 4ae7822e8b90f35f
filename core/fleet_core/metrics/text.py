"""Reading the Prometheus text format.

prometheus-client's parser reads every line, which costs tens of milliseconds for an engine's
page, and renames counters. This one reads only the lines that are asked for.
"""

import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

_LINE = re.compile(
    r'([a-zA-Z_:][\w:]*+)(?:[ \t]*+\{((?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+)\}|[ \t])'
    r"[ \t]*+([-+.0-9eE]++)(?:[ \t]++[-+.0-9eE]++)?\s*+(?:#|$)"  # a time, then an exemplar
)
_LABEL = re.compile(r'(?<!\w)(\w++)\s*+=\s*+"((?:[^"\\]++|\\.)*+)"')
_ESCAPE = re.compile(r"\\(.)")
_LONGEST_LINE = 4096


class MetricLine(NamedTuple):
    """One line. `label_text` is the labels as written."""

    name: str
    label_text: str
    value: float

    @property
    def labels(self) -> Mapping[str, str]:
        """The labels, unescaped."""
        return _parse_labels(self.label_text)

    @property
    def key(self) -> str:
        """What identifies the series, in whatever order a server writes its labels."""
        return self.name + _in_order(self.label_text)


def parse(text: str, prefixes: tuple[str, ...]) -> Iterator[MetricLine]:
    """Yield the lines whose metric name starts with one of `prefixes`.

    Malformed lines, and values that are NaN or infinite, are skipped. So is a line that is
    unreasonably long.
    """
    for line in text.split("\n"):
        if line.startswith(prefixes) and len(line) < _LONGEST_LINE and (match := _LINE.match(line)):
            try:
                value = float(match[3])
            except ValueError:
                continue
            if math.isfinite(value):
                yield MetricLine(match[1], match[2] or "", value)


@lru_cache(maxsize=2048)
def _parse_labels(text: str) -> Mapping[str, str]:
    return MappingProxyType(
        {name: _ESCAPE.sub(_unescape, value) for name, value in _LABEL.findall(text)}
    )


@lru_cache(maxsize=2048)
def _in_order(text: str) -> str:
    pairs = sorted(f'{name}="{value}"' for name, value in _LABEL.findall(text) if value)
    return "{" + ",".join(pairs) + "}"


def _unescape(match: re.Match[str]) -> str:
    return "\n" if match[1] == "n" else match[1]
