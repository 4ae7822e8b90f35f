"""From the options of `fleetctl compare`, as people write them, to a comparison."""

import math
from collections.abc import Callable

from fleet_core.errors import InputError
from fleet_core.units import parse_duration, parse_fraction
from fleet_cost.catalogue import load_catalogue
from fleet_cost.throughput.comparison import Comparison, compare
from fleet_cost.throughput.models import ModelShape, require_model, served_precision, shipped_models
from fleet_cost.throughput.physics import Job
from fleet_cost.throughput.precision import parse_precision
from fleet_cost.throughput.published import DEFAULT_TOKENS, Setup

MAX_TOKENS = 10_000_000


def what_if(
    model: str,
    shape: ModelShape | None = None,
    *,
    source: str,
    target: str,
    precision: str | None = None,
    to_precision: str | None = None,
    input_tokens: float | None = None,
    output_tokens: float = DEFAULT_TOKENS,
    tpot: str | None = None,
    ttft: str | None = None,
    cached: str = "0%",
    from_price: float | None = None,
    to_price: float | None = None,
    concurrency: int | None = None,
    chips: int | None = None,
    to_chips: int | None = None,
    split: bool = False,
) -> Comparison:
    """Compare a model on two chips. Without its `shape`, it must be a shipped one."""
    catalogue, shape = load_catalogue(), shape or require_model(shipped_models(), model)
    stated = parse_precision(precision) if precision else served_precision(model, shape)
    if math.isnan(output_tokens + (input_tokens or 0)):
        raise InputError("--input-tokens and --output-tokens must be numbers")
    for option, price in (("--from-price", from_price), ("--to-price", to_price)):
        if price is not None and not 1e-6 <= price <= 1e6:
            raise InputError(f"{option} must be a price per device-hour above 0, such as 2.50")
    if (share := _parsed("--cached", parse_fraction, cached)) > 1:
        raise InputError(f"--cached {cached} is more than the whole prompt; write at most 100%")
    job = Job(shape, stated, input_tokens or output_tokens, output_tokens, share)
    limits = _limit("--tpot", tpot, "10s"), _limit("--ttft", ttft, "1h")
    if not job.token_bytes and (any(limits) or share or split):
        raise InputError(
            f"{shape.name} makes no tokens; leave out --tpot, --ttft, --cached and --split"
        )
    here = Setup(job, catalogue.get(source), chips, concurrency, *limits, split=split)
    there = here._replace(
        job=job._replace(precision=parse_precision(to_precision or stated.name)),
        chip=catalogue.get(target),
        chips=to_chips or chips,
    )
    return compare(here, there, (from_price, to_price))


def _limit(option: str, text: str | None, most: str) -> float | None:
    if text is None:
        return None
    seconds = _parsed(option, parse_duration, text)
    if text.strip()[-1].isdigit() and seconds >= (1 if option == "--tpot" else 10):
        raise InputError(f"{option} {text} needs a unit; write {text}ms or {text}s")
    if not 0 < seconds <= parse_duration(most):
        raise InputError(f"{option} must be above 0 and at most {most}; write it like 50ms or 2s")
    return seconds


def _parsed(option: str, parse: Callable[[str], float], text: str) -> float:
    try:
        return parse(text)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
