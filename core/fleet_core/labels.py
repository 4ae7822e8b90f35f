"""The dimensions that spend is divided by: the built-in ones, and labels of the user's own."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping

from fleet_core.errors import InputError, suggest
from fleet_core.text import UNASSIGNED

BUILT_IN = ("team", "workload", "model", "accelerator", "site", "rack", "host", "purpose", "plan")
CALENDAR = ("day", "month")
# Ordinary labels, which sources fill in where they can.
WELL_KNOWN = ("namespace", "user", "job")
PROVIDER = "provider"  # a label that the sites table fills in
COLLECTOR = "collector"  # a label that a report on many sites fills in
POOLED = ("site", PROVIDER, "accelerator")  # what idle capacity can be pooled by

OTHER = "other"  # stands for the values that a limit has folded together
COLUMN_PREFIX = "label_"
MAX_KEY_LENGTH = 63
MAX_VALUE_LENGTH = 200
MAX_LABELS = 16  # on one host or one workload, from one source
_MAX_FOLDED = 48

# Pairs of key and value in order of key. No value is empty.
Labels = tuple[tuple[str, str], ...]

# A label becomes a key of a report's row, of an alert and of an InfluxDB point.
_RESERVED = re.compile(
    "|".join(
        (
            *BUILT_IN,
            *CALENDAR,
            *("precision", "unit", "output", "labels"),
            *("cost", "cost_change", "cost_difference", "cost_over_api"),
            *("utilization", "requests", "units", "images"),
            *("currency", "since", "until", "simulated", "time", "rule", "kind", "severity"),
            r".*_(cost|hours|tokens?|kwh|kg|fraction|seconds|coverage)",
            r".*cost_per_.*",
        )
    )
)


@functools.lru_cache(256)
def spell_key(text: str) -> str:
    """Return a dimension's name in snake case: 'Cost Centre' and 'cost-centre' are one."""
    return re.sub(r"[\W_]+", "_", text.casefold()).strip("_")


def label_key(text: str) -> str:
    """Return the key that a user means by `text`, or raise InputError if no label can have it."""
    key = spell_key(text)
    if not re.fullmatch("[a-z][a-z0-9_]*", key) or len(key) > MAX_KEY_LENGTH:
        raise InputError(
            f"{text[:MAX_VALUE_LENGTH]!r} cannot name a label; start with a letter, and use at "
            f"most {MAX_KEY_LENGTH} of the letters a to z, digits and underscores"
        )
    if _RESERVED.fullmatch(key):
        raise InputError(f"{key!r} is built in, so it cannot name a label; choose another name")
    return key


def dimension_key(text: str) -> str:
    """Return the built-in dimension or the label that a user means, or raise InputError."""
    return key if (key := spell_key(text)) in BUILT_IN else label_key(text)


def column_key(header: str) -> str | None:
    """Return the key that a column headed `label_KEY` holds, or None for any other column."""
    name = spell_key(header)
    return label_key(name.removeprefix(COLUMN_PREFIX)) if name.startswith(COLUMN_PREFIX) else None


def check_labels(
    labels: Mapping[str, str], spell: Callable[[str], str] = label_key, most: float = MAX_LABELS
) -> dict[str, str]:
    """Return labels that a user wrote with their keys spelt, or raise InputError."""
    checked: dict[str, str] = {}
    for text, value in labels.items():
        if (key := spell(text)) in checked:
            raise InputError(f"the label {key} is given twice; keep one")
        if len(value) > MAX_VALUE_LENGTH:
            raise InputError(f"the label {key} is over {MAX_VALUE_LENGTH} characters; shorten it")
        checked[key] = value.strip()
    if len(checked) > most:
        raise InputError(f"there are {len(checked)} labels; keep at most {MAX_LABELS}")
    return {key: value for key, value in checked.items() if value}


def fold_labels(labels: Mapping[str, str]) -> Labels:
    """Return measured labels within the limits. It never fails, so no label costs a sample.

    A value that is too long reads `other`, as do those of the keys after the first MAX_LABELS.
    What cannot be a key is left out.
    """
    keyed = {key: value.strip() for text, value in labels.items() if (key := usable_key(text))}
    pairs = sorted(pair for pair in keyed.items() if pair[1])[: MAX_LABELS + _MAX_FOLDED]
    return tuple(
        (key, value if number < MAX_LABELS and len(value) <= MAX_VALUE_LENGTH else OTHER)
        for number, (key, value) in enumerate(pairs)
    )


@functools.lru_cache(256)
def usable_key(text: str) -> str | None:
    """Return the key of a label, or None if no label can have it."""
    try:
        return label_key(text)
    except InputError:
        return None


def parse_filters(filters: Iterable[str]) -> dict[str, list[str]]:
    """Return the values in words such as `project=atlas`, by dimension."""
    found: dict[str, list[str]] = {}
    for text in filters:
        key, equals, value = text.partition("=")
        if not equals or key.endswith("!") or not spell_key(key):
            raise InputError(f"--where: {text!r} is not a filter; write it like project=atlas")
        found.setdefault(spell_key(key), []).append(value.strip() or UNASSIGNED)
    return found


def spell_out(labels: Iterable[tuple[str, str]]) -> str:
    """Return 'customer=acme, project=atlas'."""
    return ", ".join(f"{key}={value}" for key, value in labels)


def check_dimensions(names: Iterable[str], known: Iterable[str], place: str) -> None:
    """Raise InputError, listing the `known` dimensions, for a name that is none of them."""
    listed = list(dict.fromkeys(known))
    for name in names:
        if name not in listed:
            hint = suggest(name, listed) or "."
            raise InputError(
                f"{place}: unknown dimension {name!r}{hint} The known ones are {', '.join(listed)}"
                ". List a label that is yet to come under known_labels in collector.toml"
            )
