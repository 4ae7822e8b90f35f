"""The one way in which accelerators' names match: in tables, telemetry, samples and options."""

import re
from collections.abc import Mapping
from functools import lru_cache

_BRANDS = frozenset(
    ("nvidia", "tesla", "geforce", "amd", "instinct", "intel", "aws", "google", "generation")
)
# The words that tell the variants of one chip apart: its form and its memory.
_VARIANT = re.compile(r"(sxm|hbm)\d?e?|(pcie|nvl|oam|\d+gb)")


def name_key(name: str) -> str:
    """Return a name without the case, spaces and dashes in which people differ."""
    return re.sub(r"[\s_-]+", "", name.casefold())


@lru_cache(1024)
def chip_and_variant(name: str) -> tuple[str, frozenset[str]]:
    """Return ('v100', {'sxm', '16gb'}) for 'Tesla V100-SXM2-16GB'."""
    words = re.split(r"[\s_-]+", re.sub(r"(?<=\d) ?gi?b\b", "gb", name.casefold()))
    found = {word: _VARIANT.fullmatch(word) for word in words if word not in _BRANDS}
    chip = "".join(word for word, variant in found.items() if not variant)
    return chip, frozenset(each[1] or each[2] for each in found.values() if each)


def unbranded_key(name: str) -> str:
    """Return a key that also ignores brands, and the order of a variant's words."""
    chip, variant = chip_and_variant(name)
    return "".join((chip, *sorted(variant)))


def covers(family: str, name: str) -> bool:
    """Tell whether `name` is a variant of `family`, as A100-SXM-80GB is of A100 and A100-80GB."""
    (chip, wanted), (other, variant) = chip_and_variant(family), chip_and_variant(name)
    return bool(chip) and chip == other and wanted <= variant


def look_up(names: Mapping[str, str], name: str) -> str | None:
    """Return what a name stands for, given names by either key or casefolded."""
    return names.get(name.casefold()) or names.get(name_key(name)) or names.get(unbranded_key(name))
