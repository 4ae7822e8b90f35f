"""From sums to the figures of one row. What is unknown is None."""

from typing import Any, NamedTuple

from fleet_collector.ledger.latency_queries import Latency
from fleet_core.units import HOUR, JOULES_PER_KWH
from fleet_cost.latency import quantiles
from fleet_cost.tables import Tables
from fleet_cost.unit_costs import Breakdown
from fleet_cost.usage import Amounts

Figures = dict[str, Any]

_UNITS = ("million_output_tokens", "million_input_tokens", "million_blended_tokens")
_SERVING_KEYS, _NO_IDLE_KEYS = (
    [f"{prefix}_cost_per_{unit}" for unit in (*_UNITS, "thousand_requests", "thousand_images")]
    for prefix in ("serving", "no_idle")
)
_RANKS = (0.95, 0.99)
_LATENCY_KEYS = [f"{name}_p{rank * 100:.0f}_seconds" for name in Latency._fields for rank in _RANKS]


class Sums(Breakdown, Amounts):
    """What a report adds up."""

    __slots__ = ()
    shared_cost: float = 0.0  # moved from the unassigned row
    api_cost: float = 0.0  # the same tokens, bought from a hosted API
    api_own_cost: float = 0.0  # what those tokens cost here


class ApiRates(NamedTuple):
    """What a hosted API charges for a million tokens of a model."""

    known: bool = False
    input: float = 0.0
    output: float = 0.0

    @classmethod
    def of(cls, model: str, tables: Tables) -> "ApiRates":
        """Return a model's rates."""
        api = tables.api_price(model)
        return cls(True, api.input_per_million, api.output_per_million) if api else cls()


def sums_of(parts: Breakdown, amounts: Amounts, api: ApiRates) -> Sums:
    """Return an account's sums. As with `breakdown`, the fields may be arrays."""
    bought = parts.priced_input_tokens * api.input + parts.blended_output_tokens * api.output
    return Sums._make((0.0 * bought, bought / 1e6, parts.input_cost * api.known, *parts, *amounts))


def ratio(part: float | None, whole: float | None, scale: float = 1.0) -> float | None:
    """Return part / whole, or None where that is undefined."""
    return part / whole * scale if part is not None and whole and whole > 0 else None


def utilization(amounts: Amounts) -> float | None:
    """Return the busy part of the observed time."""
    return ratio(amounts.busy_s, amounts.busy_s + amounts.idle_s)


def throttled_fraction(amounts: Amounts) -> float | None:
    """Return the throttled part of the observed time."""
    return ratio(amounts.throttled_s, amounts.busy_s + amounts.idle_s)


def device_watts(amounts: Amounts) -> float | None:
    """Return a device's mean draw, measured or modelled."""
    return ratio(amounts.measured_j + amounts.modelled_j, amounts.measured_s + amounts.modelled_s)


def figures(sums: Sums, input_weight: float) -> Figures:
    """Return a row's figures, but for latency and the previous period."""
    billed_s = sums.billed_s
    spend, use, energy = _spend(sums, billed_s), _use(sums, billed_s), _energy(sums, billed_s)
    return {**spend, **use, **energy, **_work(sums, input_weight)}


def _spend(s: Sums, billed_s: float) -> Figures:
    cost = s.cost
    spend: Figures = {
        "cost": cost,
        "busy_cost": s.busy_cost,
        "idle_cost": s.idle_cost,
        "unobserved_cost": s.unobserved_cost,
        "unassigned_idle_cost": s.unassigned_idle_cost,
        "assigned_idle_cost": max(0.0, s.idle_cost - s.unassigned_idle_cost),
        "unused_capacity_cost": s.unused_capacity_cost,
        "inference_cost": s.inference_cost,
        "training_cost": s.training_cost,
        "other_cost": _rest(cost, s.inference_cost + s.training_cost),
        "prepaid_cost": s.prepaid_cost,
        "list_cost": s.list_cost,
        "shared_cost": s.shared_cost,
        "allocated_idle_cost": s.allocated_idle_cost,
        "unallocated_cost": s.unallocated_cost,
    }
    unpriced = not cost and s.unpriced_s > 0 and not _rest(billed_s, s.unpriced_s)
    return dict.fromkeys(spend) if unpriced else spend


def _rest(whole: float, part: float) -> float:
    return whole - part if whole - part > 1e-9 * whole else 0.0


def _use(s: Sums, billed_s: float) -> Figures:
    return {
        "device_hours": billed_s / HOUR,
        "busy_device_hours": s.busy_s / HOUR,
        "idle_device_hours": s.idle_s / HOUR,
        "unobserved_device_hours": s.unobserved_s / HOUR,
        "unused_capacity_device_hours": s.unused_capacity_s / HOUR,
        "unpriced_device_hours": s.unpriced_s / HOUR,
        "list_priced_device_hours": s.list_priced_s / HOUR,
        "utilization": utilization(s),
        "memory_fraction": ratio(s.memory_fraction_s, s.memory_s),
        "peak_memory_fraction": s.peak_memory_fraction if s.memory_s else None,
    }


def _energy(s: Sums, billed_s: float) -> Figures:
    joules, known_s = s.measured_j + s.modelled_j, s.measured_s + s.modelled_s
    return {
        "energy_kwh": joules / JOULES_PER_KWH if known_s else None,
        "modelled_energy_fraction": ratio(s.modelled_j, joules),
        "energy_coverage": ratio(min(known_s, billed_s), billed_s),
        "host_energy_kwh": s.host_j / JOULES_PER_KWH if s.host_s else None,
        "host_energy_coverage": ratio(min(s.host_s, billed_s), billed_s),
        "facility_energy_kwh": s.facility_j / JOULES_PER_KWH or None,
        "carbon_kg": s.carbon_g / 1000 if s.carbon_s else None,
        "carbon_coverage": ratio(min(s.carbon_s, billed_s), billed_s),
        "joules_per_output_token": ratio(s.token_j, s.metered_output_tokens),
    }


def _work(s: Sums, input_weight: float) -> Figures:
    inputs, outputs = s.priced_input_tokens, s.priced_output_tokens
    work: Figures = {
        "input_tokens": round(s.input_tokens) if s.input_s else None,
        "cached_tokens": round(s.cached_tokens) if s.cached_s else None,
        "output_tokens": round(s.output_tokens) if s.output_s else None,
        "requests": round(s.requests) if s.requests_s else None,
        "units": round(s.units) if s.units_s else None,
        "images": round(s.images) or None,
        "cost_per_million_output_tokens": ratio(s.cost, outputs, 1e6),
        "serving_cost": s.token_cost if s.token_cost or outputs else None,
    }
    blended = s.blended_output_tokens + input_weight * inputs
    units = (  # in the order of their keys
        (s.token_cost, s.token_busy_cost, outputs, 1e6),
        (s.input_cost, s.input_busy_cost, inputs, 1e6),
        (s.input_cost, s.input_busy_cost, blended, 1e6),
        (s.request_cost, s.request_busy_cost, s.priced_requests, 1e3),
        (s.image_cost, s.image_busy_cost, s.priced_images, 1e3),
    )
    for key, (cost, _, count, scale) in zip(_SERVING_KEYS, units, strict=True):
        work[key] = ratio(cost, count, scale)
    for key, (cost, busy, count, scale) in zip(_NO_IDLE_KEYS, units, strict=True):
        # With no busy time on record, the cost without idle time is unknown, not nil.
        work[key] = None if cost and not busy else ratio(busy, count, scale)
    work["api_cost"] = s.api_cost or None
    work["cost_over_api"] = ratio(s.api_own_cost, work["api_cost"])
    return work


def latency_figures(latency: Latency | None) -> Figures:
    """Return p95 and p99 of time to first token and of inter-token latency."""
    if latency is None:
        return dict.fromkeys(_LATENCY_KEYS)
    found = (*quantiles(latency.ttft, _RANKS), *quantiles(latency.itl, _RANKS))
    return dict(zip(_LATENCY_KEYS, found, strict=True))
