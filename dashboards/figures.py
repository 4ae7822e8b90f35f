"""The measurements that the collector writes, and the figures that several dashboards show."""

from dataclasses import replace

from dashboards.queries import SHARED_VARIABLES, Figure, Source, raw, total

MONEY = "currencyUSD"  # `fleetctl dashboards` puts in the collector's currency
FRACTION = "percentunit"
COUNT = "short"

# `rollup` is a hidden variable, which picks `cost_hourly` for a long range.
COST = Source('"cost${rollup}"', SHARED_VARIABLES, "1h")
DEVICES = Source(raw("device"), SHARED_VARIABLES, "1m")


def lately(source: Source, duration: str) -> Source:
    """Return a source that reads only the end of the range, however long that is."""
    return replace(source, when=f"time > ${{__to}}ms - {duration} AND time <= ${{__to}}ms")


_BILLED = total("busy_s", "idle_s", "unobserved_s")
_OBSERVED = total("busy_s", "idle_s")


def _spend(title: str, field: str) -> Figure:
    # Spend on devices that have no price is unknown, not zero.
    return Figure(title, MONEY, total(field), known=total("cost"))


def _idle_part(title: str, field: str) -> Figure:
    # The first release's entries lack the field, which makes a range that has any of them unknown.
    whole = f'floor(count("{field}") / count("cost"))'
    return Figure(title, MONEY, f"{total(field)} * {whole}", known=f"({total('cost')} * {whole})")


SPEND = _spend("Spend", "cost")
BUSY_SPEND = _spend("Busy spend", "busy_cost")
IDLE_SPEND = _spend("Idle spend", "idle_cost")
HELD_IDLE_SPEND = _idle_part("Held but idle", "allocated_idle_cost")
NOT_HELD_SPEND = _idle_part("Held by nobody", "unallocated_cost")
UNOBSERVED_SPEND = _spend("Unobserved spend", "unobserved_cost")
DEVICE_HOURS = Figure("Device-hours", COUNT, _BILLED, scale="/ 3600")
UNPRICED_HOURS = Figure("Unpriced device-hours", COUNT, total("unpriced_s"), scale="/ 3600")
UTILIZATION = Figure("Utilization", FRACTION, total("busy_s"), per=_OBSERVED)
COVERAGE = Figure("Coverage", FRACTION, _OBSERVED, per=_BILLED)
MEMORY = Figure("Memory in use", FRACTION, total("memory_fraction_s"), per=total("memory_s"))
ENERGY = Figure(
    "Accelerator energy",
    "kwatth",
    total("measured_j", "modelled_j"),
    known=total("measured_s", "modelled_s"),
    scale="/ 3600000",
)
INPUT_TOKENS = Figure("Input tokens", COUNT, total("input_tokens"), known=total("input_s"))
OUTPUT_TOKENS = Figure("Output tokens", COUNT, total("output_tokens"), known=total("output_s"))
UNIT_COST = Figure(
    "Cost per million output tokens",
    MONEY,
    total("token_cost"),
    per=total("priced_output_tokens"),
    scale="* 1000000",
)
JOULES_PER_TOKEN = Figure(
    "Joules per output token", "joule", total("token_j"), per=total("metered_output_tokens")
)


def reading(title: str, unit: str, function: str, field: str) -> Figure:
    """Return a figure that is one aggregate of one field."""
    return Figure(title, unit, f'{function}("{field}")')
