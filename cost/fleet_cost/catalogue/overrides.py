"""The user's additions to the catalogue, and changes to it."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fleet_cost.catalogue.records import Accelerator, Catalogue
from fleet_cost.chip_names import name_key
from fleet_cost.sheets import Column, Layout, Row, read_rows
from fleet_cost.sheets.numbers import PER_HOUR, WATTS

_FIGURES = (
    Column("memory_gb", "number", units={"gb": 1}),
    Column("bandwidth_gb_s", "number", units={"gb/s": 1, "tb/s": 1000}),
    Column("bf16_tflops", "number"),
    Column("fp8_tflops", "number"),
    Column("fp4_tflops", "number"),
    Column("int8_tops", "number"),
    Column("tdp_watts", "number", aliases=("tdp",), units=WATTS),
    Column("idle_watts", "number", aliases=("idle",), units=WATTS),
    Column("busy_watts", "number", aliases=("busy",), units=WATTS),
)
_TEXTS = ("vendor", "kind", "as_of", "note")
_COLUMNS = (
    Column("name", required=True, aliases=("accelerator",)),
    Column("aliases", aliases=("nvml_names", "driver_names")),
    Column("list_price", "money", units=PER_HOUR),
    Column("source"),
    *_FIGURES,
    *map(Column, _TEXTS),
)


def with_overrides(
    shipped: Catalogue, path: Path, warnings: list[str], layout: Layout
) -> Catalogue:
    """Return `shipped` with a file's chips added, and its filled cells in place of the shipped."""
    chips = {chip.name: chip for chip in shipped}
    claimed: dict[str, int] = {}
    for row in read_rows(path, _COLUMNS, warnings, "USD", layout):
        name = row.need("name", row.text)
        chip = shipped.find(name) or Accelerator(name=name)
        aliases = tuple(filter(None, map(str.strip, re.split("[|;]", row.text("aliases")))))
        for spelling in (chip.name, *aliases):
            if (line := claimed.setdefault(name_key(spelling), row.line)) != row.line:
                raise row.error(f"{spelling!r} is also on line {line}; keep one")
        for alias in aliases:
            _release(chips, alias, chip, row)
        chip = chips.get(chip.name, chip)
        chips[chip.name] = _changed(replace(chip, aliases=(*chip.aliases, *aliases)), row)
    return Catalogue(chips.values(), shipped.sources.values())


def _release(chips: dict[str, Accelerator], alias: str, owner: Accelerator, row: Row) -> None:
    """Take a driver's name away from the chip that had it."""
    for chip in chips.values():
        if chip.name != owner.name and name_key(chip.name) == name_key(alias):
            raise row.error(f"{alias!r} is the name of another accelerator; remove that alias")
        kept = tuple(each for each in chip.aliases if name_key(each) != name_key(alias))
        chips[chip.name] = replace(chip, aliases=kept)


def _changed(chip: Accelerator, row: Row) -> Accelerator:
    source = row.text("source") or row.source
    changes: dict[str, Any] = {column.name: row.number(column.name) for column in _FIGURES}
    changes |= {name: row.text(name) or None for name in _TEXTS}
    changes["own_list_price"] = row.number("list_price")
    changes = {name: value for name, value in changes.items() if value is not None}
    if "tdp_watts" in changes:
        changes["tdp_basis"] = "user"
    if changes.keys() & {"idle_watts", "busy_watts"}:
        changes["power_source"] = source
    chip = replace(chip, sources=(*chip.sources, source), **changes)
    if (chip.idle_watts is None) != (chip.busy_watts is None):
        raise row.error("a power model needs both idle_watts and busy_watts")
    if (chip.idle_watts or 0) > (chip.busy_watts or 0):
        raise row.error(f"idle_watts is above busy_watts ({chip.busy_watts:g}); correct either")
    return chip
