"""The FinOps Open Cost and Usage Specification (FOCUS), version 1.2."""

from collections.abc import Iterator, Mapping
from datetime import UTC
from typing import TextIO
from urllib.parse import quote

import msgspec

from fleet_collector.analysis.chargeback import Charged
from fleet_collector.analysis.figures import Figures, Sums, figures
from fleet_collector.analysis.narrowing import Folding
from fleet_collector.analysis.request import Request, calendar, month_start
from fleet_collector.analysis.slices import bounds, sums_between
from fleet_collector.analysis.sources import Adjusted, ReportSource, simulated_share
from fleet_collector.ledger.queries import KeyOf, group
from fleet_collector.settings import ReportSettings
from fleet_collector.views.spreadsheet import Cell, write_rows
from fleet_core.labels import BUILT_IN, PROVIDER
from fleet_core.text import UNASSIGNED
from fleet_core.units import format_time
from fleet_cost.terms import Terms
from fleet_cost.usage import changes_anything

_COSTS = ("BilledCost", "EffectiveCost", "ContractedCost")
# These take the place of ProviderName and PublisherName after version 1.2.
_LATER = ("ServiceProviderName", "HostProviderName")
_PROVIDERS = ("InvoiceIssuerName", "ProviderName", "PublisherName", *_LATER)
_COMMITMENT = tuple(
    f"CommitmentDiscount{part}"
    for part in ("Category", "Id", "Name", "Quantity", "Status", "Type", "Unit")
)
_FIGURES = {
    "x_BusyCost": "busy_cost",
    "x_IdleCost": "idle_cost",
    "x_UnobservedCost": "unobserved_cost",
    "x_SharedCost": "shared_cost",
    "x_UnobservedDeviceHours": "unobserved_device_hours",
    "x_UnpricedDeviceHours": "unpriced_device_hours",
    "x_ListPricedDeviceHours": "list_priced_device_hours",
    "x_EnergyKwh": "energy_kwh",
    "x_CarbonKg": "carbon_kg",
    "x_InputTokens": "input_tokens",
    "x_OutputTokens": "output_tokens",
}
_IDLE_PARTS = {
    "x_AllocatedIdleCost": "allocated_idle_cost",
    "x_UnallocatedCost": "unallocated_cost",
}
# Scripts may read columns by their place, so newer ones go last.
COLUMNS = (
    *sorted(
        (
            *(*_COSTS, "ListCost", *_PROVIDERS),
            *("BillingAccountId", "BillingAccountName", "BillingCurrency"),
            *("BillingPeriodStart", "BillingPeriodEnd", "ChargePeriodStart", "ChargePeriodEnd"),
            *("ChargeCategory", "ChargeClass", "ChargeDescription", "ChargeFrequency"),
            *("ConsumedQuantity", "ConsumedUnit"),
            *("PricingCategory", "PricingQuantity", "PricingUnit"),
            *("RegionId", "RegionName", "ResourceId", "ResourceName", "ResourceType"),
            *("ServiceCategory", "ServiceName", "SubAccountId", "SubAccountName", "Tags"),
        )
    ),
    *_FIGURES,
    "x_Simulated",
    *_IDLE_PARTS,
    *(*_COMMITMENT, "InvoiceId", "ServiceSubcategory"),
)
# Version 1.2 wants every other column to start with x_, and to follow its own.
STRICT_COLUMNS = (
    *sorted(name for name in COLUMNS if name not in _LATER and not name.startswith("x_")),
    *(name for name in COLUMNS if name.startswith("x_")),
)

_UNIT = "Device-Hours"
_CATEGORIES = {
    "on-demand": "Standard",
    "list": "Standard",
    "spot": "Dynamic",
    "committed": "Committed",
}


def write_focus(
    out: TextIO,
    source: ReportSource,
    terms: Terms,
    request: Request,
    settings: ReportSettings,
    marks: Mapping[str, Cell] = {},
) -> list[str]:
    """Write one row for each UTC day, resource and set of labels. Return what was folded.

    `marks` are further columns, with the same value in every row.
    """
    own = [name for name in source.dimensions() if name not in BUILT_IN]
    entries = source.entries(*bounds(source, request), spend_only=True)
    folding = Folding(entries, own, request.where, settings.max_label_values)
    rows = _rows(source, terms, request, settings.billing_account, folding.key)
    columns = STRICT_COLUMNS if settings.focus_strict else COLUMNS
    rows = map(_strict, rows) if settings.focus_strict else rows
    added = [f"x_{name.title().replace('_', '')}" for name in marks]
    cells = ([*(row[name] for name in columns), *marks.values()] for row in rows)
    write_rows(out, [*columns, *added], cells)
    return folding.notes


def _strict(row: Figures) -> Figures:
    """Version 1.2 has nothing consumed of an unused commitment."""
    unused = row["CommitmentDiscountStatus"] == "Unused"
    return row | dict.fromkeys(("ConsumedQuantity", "ConsumedUnit") if unused else ())


def _rows(
    source: ReportSource, terms: Terms, request: Request, account: str, shown: KeyOf
) -> Iterator[Figures]:
    since, until = bounds(source, request)
    days = calendar(since, until, UTC, "day")
    edges = sorted({since, until, *(source.snap(start) for _, start, _ in days)})
    by = source.dimensions()
    simulated = simulated_share(source, since, source.entries(since, until)) != 0
    constant = _constant(account, source.currency(since, until), simulated=simulated)
    charged = Charged(source, request, (since, until), (*request.where, *request.by), by)
    # InfluxDB may lack the provider. The books' own must not follow later changes to the table.
    sites = Terms() if PROVIDER in by else terms
    for start, end, found in sums_between(source, request, edges, by, key=shown):
        shared = constant | _period(start, end)
        for key, sums in sorted(found.items()):
            labels = {name: label for name, label in zip(by, key, strict=True) if label}
            yield shared | _resource(labels, sites) | _charge(labels, figures(sums, 0))
        for each in charged.adjustments(start, end):
            for key, sums in sorted(group(each.entries, by, request.where, shown).items()):
                labels = {name: label for name, label in zip(by, key, strict=True) if label}
                if changes_anything(sums):
                    yield shared | _resource(labels, sites) | _correction(each, sums)


def _constant(account: str, currency: str, *, simulated: bool) -> dict[str, Cell]:
    return {
        "BillingAccountId": account,
        "BillingAccountName": f"{account} (simulated)" if simulated else account,
        "BillingCurrency": currency,
        "ChargeCategory": "Usage",
        "ChargeClass": None,
        "ChargeFrequency": "Usage-Based",
        "ConsumedUnit": _UNIT,
        "InvoiceId": None,
        "PricingUnit": _UNIT,
        "ServiceCategory": "Compute",
        "ServiceName": "AI accelerators",
        "ServiceSubcategory": "Virtual Machines",
        "x_Simulated": simulated,
    }


def _period(start: int, end: int) -> dict[str, Cell]:
    times = {
        "BillingPeriodStart": month_start(start, UTC),
        "BillingPeriodEnd": month_start(start, UTC, 1),
        "ChargePeriodStart": start,
        "ChargePeriodEnd": end,
    }
    return {name: format_time(time).replace("+00:00", "Z") for name, time in times.items()}


def _resource(labels: dict[str, str], terms: Terms) -> dict[str, Cell]:
    provider = labels.get(PROVIDER) or terms.site(labels.get("site", "")).provider or "Unspecified"
    path = (labels.get(name, UNASSIGNED) for name in ("site", "host", "accelerator", "workload"))
    return {
        **dict.fromkeys(_PROVIDERS, provider),
        **dict.fromkeys(("RegionId", "RegionName"), labels.get("site")),
        **dict.fromkeys(("SubAccountId", "SubAccountName"), labels.get("team", UNASSIGNED)),
        "ResourceId": "/".join(quote(part, safe="") for part in path),
        "ResourceName": labels.get("host"),
        "ResourceType": labels.get("accelerator", "Serving engine"),
        "Tags": msgspec.json.encode(labels).decode() if labels else None,
    }


def _charge(labels: dict[str, str], row: Figures) -> dict[str, Cell]:
    hours, unpriced = row["device_hours"], row["unpriced_device_hours"]
    plan = labels.get("plan", "")
    # FOCUS forbids an empty cost, so unpriced hours are consumed but never a pricing quantity.
    priced = 0.0 if row["cost"] is None else max(0.0, hours - unpriced)
    words = [labels.get("accelerator", "No accelerator")]
    words += [f"for {labels['workload']}"] if "workload" in labels else []
    words += [f"({plan} price)"] if plan not in ("", "unpriced") else []
    if unpriced:
        words.insert(0, f"UNPRICED: the cost of {unpriced:.6g} device-hours is unknown, not zero.")
    return {
        **dict.fromkeys(_COSTS, float(row["cost"] or 0)),
        "ListCost": float(row["list_cost"] or 0),
        "ChargeDescription": " ".join(words),
        "ConsumedQuantity": hours,
        "PricingQuantity": priced,
        "PricingCategory": _CATEGORIES.get(plan, "Other"),
        **{column: row[key] for column, key in (_FIGURES | _IDLE_PARTS).items()},
        **(_commitment(labels, row) if plan == "committed" else dict.fromkeys(_COMMITMENT)),
    }


def _correction(adjusted: Adjusted, sums: Sums) -> dict[str, Cell]:
    """A correction is charged for the closed month and billed in the open one."""
    closing, cause = adjusted.closing, adjusted.cause.text
    period = _period(closing.since, closing.until) if closing else {}
    return {
        **dict.fromkeys((*_FIGURES, *_IDLE_PARTS, *_COMMITMENT, "PricingCategory")),
        **dict.fromkeys(("ConsumedQuantity", "ConsumedUnit", "PricingQuantity", "PricingUnit")),
        **dict.fromkeys(_COSTS, float(sums.cost)),
        **{name: time for name, time in period.items() if name.startswith("Charge")},
        "ListCost": float(sums.list_cost),
        "ChargeClass": "Correction",
        "ChargeDescription": f"Adjustment to {closing.month}: {cause}" if closing else cause,
    }


def _commitment(labels: dict[str, str], row: Figures) -> dict[str, Cell]:
    """The books do not say which row of capacity.csv was drawn on, so a site's are one."""
    site, accelerator = (labels.get(name, UNASSIGNED) for name in ("site", "accelerator"))
    used = "host" in labels and row["unused_capacity_device_hours"] < row["device_hours"]
    values = (
        "Usage",
        f"{quote(site, safe='')}/{quote(accelerator, safe='')}",
        f"{accelerator} at {site}",
        row["device_hours"],
        "Used" if used else "Unused",
        "Committed capacity",
        _UNIT,
    )
    return dict(zip(_COMMITMENT, values, strict=True))
