"""The figures that come with fleetctl."""

import csv
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from fleet_cost.catalogue.records import Accelerator, Catalogue, Citation

_DATA = Path(__file__).with_name("data")


def _rows(name: str) -> list[dict[str, Any]]:
    with (_DATA / name).open(encoding="utf-8", newline="") as file:
        rows: list[dict[str, Any]] = [
            {column: cell for column, cell in row.items() if cell} for row in csv.DictReader(file)
        ]
    for row in rows:
        row["sources"] = row["source"].split("|") if "source" in row else ()
        row["aliases"] = row["aliases"].split("|") if "aliases" in row else ()
    return rows


def _by_accelerator(name: str) -> dict[str, list[dict[str, Any]]]:
    groups = defaultdict(list)
    for row in _rows(name):
        groups[row["accelerator"]].append(row)
    return groups


@cache
def shipped_catalogue() -> Catalogue:
    """Return the catalogue without the user's changes."""
    offers, ranges = _by_accelerator("offers.csv"), _by_accelerator("ranges.csv")
    chips = [
        row | {"offers": offers[row["name"]], "ranges": ranges[row["name"]]}
        for row in _rows("accelerators.csv")
    ]
    return Catalogue(
        msgspec.convert(chips, list[Accelerator], strict=False),
        msgspec.convert(_rows("sources.csv"), list[Citation]),
    )
