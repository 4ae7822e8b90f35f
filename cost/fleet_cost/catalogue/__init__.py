"""Accelerators' specifications, published prices and power, each with its source."""

from pathlib import Path

from fleet_cost.catalogue.overrides import with_overrides
from fleet_cost.catalogue.records import Accelerator, Catalogue, Citation, Offer, Range
from fleet_cost.catalogue.shipped import shipped_catalogue
from fleet_cost.sheets import PLAIN, Layout

__all__ = ["Accelerator", "Catalogue", "Citation", "Offer", "Range", "load_catalogue"]


def load_catalogue(
    path: Path | None = None, warnings: list[str] | None = None, layout: Layout = PLAIN
) -> Catalogue:
    """Return the shipped catalogue, extended and overridden by the user's CSV if there is one."""
    if path is None:
        return shipped_catalogue()
    return with_overrides(shipped_catalogue(), path, [] if warnings is None else warnings, layout)
