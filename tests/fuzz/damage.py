"""Strategies that damage a good input. FUZZ_EXAMPLES=20000 makes a run long, and unseeded."""

import copy
import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

_LONG = int(os.environ.get("FUZZ_EXAMPLES", "0"))
fuzz = settings(
    max_examples=_LONG or 40,
    derandomize=not _LONG,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # an example has few edits, so is small already
)

slow_fuzz = settings(fuzz, max_examples=_LONG // 10 or 4)

NUMBERS = [
    *("0", "-1", "-0", "1e-320", "1e18", "1e308", "1e999", "9" * 400, "9" * 5000, "nan", "+Inf"),
    *("1_0", "0x1f", "1,5", "1.2.3", "\N{SUPERSCRIPT TWO}", "\N{ARABIC-INDIC DIGIT THREE}", "N/A"),
]
PIECES = [
    *"\"'\\{}[](),;:=#%&*!|<>-+./ \t\r\n\0\x1b\x85\ufeff\u2028\U0001f600",
    *NUMBERS,
    *("null", "true", "0001-01-01", "9999-12-31T23:59:59-23:59", "1970-01-01", "[" * 2000),
]
_ODD_VALUES = [
    *(None, True, 0, -1, 0.5, 2**31, 10**30, 10**400, 1e308, 1e-320, float("nan"), float("inf")),
    *("", "x", "\ud800", "x" * 1000, [], [None], [[]], {}, {"": None}, *NUMBERS),
]


@st.composite
def damaged_text(draw, text, pieces=()):
    """Return `text` after a few edits. Words and numbers are replaced whole."""
    for _ in range(draw(st.integers(1, 3))):
        start = end = draw(st.integers(0, len(text)))
        edit = draw(st.sampled_from(["word", "word", "insert", "delete", "repeat", "cut"]))
        piece = draw(st.sampled_from([*pieces, *PIECES]))
        if edit == "word":
            while start and (text[start - 1].isalnum() or text[start - 1] == "."):
                start -= 1
            while end < len(text) and (text[end].isalnum() or text[end] == "."):
                end += 1
        elif edit == "delete":
            piece, end = "", start + draw(st.integers(1, 20))
        elif edit == "repeat":
            start = end = text.rfind("\n", 0, start) + 1
            piece = text[start:].partition("\n")[0] + "\n"
        elif edit == "cut":
            piece, end = "", len(text)
        text = text[:start] + piece + text[end:]
    return text


@st.composite
def damaged_bytes(draw, data):
    """Return `data` with a few bytes changed, added or removed."""
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=2)) + data[at + draw(st.integers(0, 2)) :]
    return data


@st.composite
def damaged_cells(draw, rows):
    """Return a table's rows, which are dicts, with a few cells changed. It stays a table."""
    rows = copy.deepcopy(rows)
    others = sorted({str(cell) for row in rows for cell in row.values()})
    for _ in range(draw(st.integers(1, 3))):
        row = rows[draw(st.integers(0, len(rows) - 1))]
        key = draw(st.sampled_from(list(row)))
        row[key] = draw(st.sampled_from(["", *PIECES, *others]) | damaged_text(str(row[key])))
    return rows


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def damaged_json(draw, document):
    """Return a copy of `document` with a few parts replaced, renamed or removed."""
    root = [copy.deepcopy(document)]
    for _ in range(draw(st.integers(1, 3))):
        places = list(_places(root))
        parent, key = places[draw(st.integers(0, len(places) - 1))]
        edit = draw(st.sampled_from(["replace", "replace", "replace", "remove", "rename"]))
        if edit == "replace" or parent is root:
            parent[key] = copy.deepcopy(draw(st.sampled_from(_ODD_VALUES)))
        else:
            value = parent.pop(key)
            if edit == "rename" and isinstance(parent, dict):
                parent[draw(st.sampled_from(NUMBERS))] = value
    return root[0]
