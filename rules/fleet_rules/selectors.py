"""Choosing subjects and alerts by their labels."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from fleet_core.errors import suggest
from fleet_core.labels import BUILT_IN, spell_key, usable_key
from fleet_core.text import UNASSIGNED

SUBJECT_LABELS = BUILT_IN
HOST_LABELS = ("site", "rack", "host", "team", "purpose", "plan")
ALERT_LABELS = (*SUBJECT_LABELS, "rule", "kind", "severity")


def _patterns(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


# Each label must match one of its patterns, in which `*` stands for any text.
Selector = dict[
    Annotated[str, AfterValidator(spell_key)],
    Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_patterns)],
]


def _fits(pattern: str, value: str) -> bool:
    """Match without backtracking, which a pattern with many stars would make endless."""
    if "*" not in pattern:
        return pattern == value
    first, *middle, last = pattern.split("*")
    at, end = len(first), len(value) - len(last)
    if at > end or not (value.startswith(first) and value.endswith(last)):
        return False
    for piece in middle:
        if (found := value.find(piece, at, end)) < 0:
            return False
        at = found + len(piece)
    return True


def selects(selector: Mapping[str, tuple[str, ...]], labels: Mapping[str, str]) -> bool:
    """Tell whether labels satisfy a selector, in any letter case.

    A label that is absent reads as empty, and as `unassigned`.
    """
    for name, patterns in selector.items():
        if (value := labels.get(name)) is None:  # a rule's own labels are spelt as it has them
            value = next((labels[key] for key in labels if spell_key(key) == name), "")
        if value not in patterns and not any(
            _fits(pattern, value.casefold()) or (pattern == UNASSIGNED and not value)
            for pattern in map(str.casefold, patterns)
        ):
            return False
    return True


def check_labels(names: Iterable[str], built_in: tuple[str, ...]) -> None:
    """Raise ValueError for a label that could never be present.

    Subjects that have a place can also have labels of the user's own.
    """
    for name in names:
        if name not in built_in and not ("site" in built_in and _is_own(name)):
            hint = suggest(name, built_in) or f"; use {', '.join(built_in)}"
            raise ValueError(f"there is no label {name!r} here{hint}")


def _is_own(name: str) -> bool:
    slip = any(name in (known[:-1], f"{known}s") for known in ALERT_LABELS)
    return usable_key(name) == name and not slip
