"""`fleetctl compare`."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from fleet_core.errors import InputError
from fleet_core.text import count
from fleet_core.units import parse_duration, parse_fraction
from fleet_cost.catalogue import load_catalogue
from fleet_cost.throughput.comparison import compare
from fleet_cost.throughput.hugging_face import read_config
from fleet_cost.throughput.models import require_model, served_precision, shipped_models
from fleet_cost.throughput.physics import Job
from fleet_cost.throughput.precision import parse_precision
from fleet_cost.throughput.published import DEFAULT_TOKENS, Setup
from fleetctl.comparison_view import print_comparison
from fleetctl.options import Format, FormatOption
from fleetctl.terminal import console, print_json, table

app = typer.Typer()

_MAX_TOKENS = 10_000_000


def _list_models(wanted: bool) -> None:
    if wanted:
        rows = (
            (m.name, count(m.params_b), count(m.active_params_b), m.precision)
            for m in shipped_models()
        )
        console().print(table(["Model", ">Parameters (B)", ">Active (B)", "Published in"], rows))
        raise typer.Exit


@app.command()
def main(
    model: Annotated[str, typer.Option(help="A served name, or a Hugging Face config.json.")],
    source: Annotated[str, typer.Option("--from", metavar="CHIP", help="Today's accelerator.")],
    target: Annotated[str, typer.Option("--to", metavar="CHIP", help="The one to consider.")],
    precision: Annotated[
        str | None, typer.Option(help="Default: from the name, else as published.")
    ] = None,
    input_tokens: Annotated[
        float | None, typer.Option(min=1, max=_MAX_TOKENS, help="Default: as the output.")
    ] = None,
    output_tokens: Annotated[
        float, typer.Option(min=1, max=_MAX_TOKENS, help="Per request.")
    ] = DEFAULT_TOKENS,
    tpot: Annotated[
        str | None, typer.Option(metavar="TIME", help="Mean time per output token, such as 50ms.")
    ] = None,
    ttft: Annotated[
        str | None, typer.Option(metavar="TIME", help="Mean time to the first token, such as 2s.")
    ] = None,
    cached: Annotated[
        str, typer.Option(metavar="SHARE", help="How much of a prompt is cached, such as 60%.")
    ] = "0%",
    from_price: Annotated[
        float | None, typer.Option(help="Your USD per device-hour. Default: the list price.")
    ] = None,
    to_price: Annotated[float | None, typer.Option(help="The same, for --to.")] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=10**9, help="The most requests at once. Default: no limit."),
    ] = None,
    chips: Annotated[
        int | None, typer.Option(min=1, max=2048, help="In one replica. Default: the best.")
    ] = None,
    to_chips: Annotated[
        int | None, typer.Option(min=1, max=2048, help="For --to. Default: as --chips.")
    ] = None,
    to_precision: Annotated[
        str | None, typer.Option(help="For --to. Default: as --precision.")
    ] = None,
    split: Annotated[
        bool, typer.Option("--split", help="Run prefill and decode on separate replicas.")
    ] = False,
    output: FormatOption = Format.TABLE,
    list_models: Annotated[
        bool, typer.Option("--list-models", callback=_list_models, is_eager=True, help="List them.")
    ] = False,
) -> None:
    """Estimate a model's throughput and cost on two accelerators, at the same speed for users."""
    catalogue, path = load_catalogue(), Path(model)
    is_config = model.endswith(".json") or os.path.isfile(path / "config.json")  # noqa: PTH113
    shape = read_config(path) if is_config else require_model(shipped_models(), model)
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
    result = compare(here, there, (from_price, to_price))
    if output is Format.JSON:
        print_json(result)
    else:
        print_comparison(result)


def _limit(option: str, text: str | None, most: str) -> float | None:
    if text is None:
        return None
    seconds = _parsed(option, parse_duration, text)
    if text.strip()[-1].isdigit() and seconds >= 10:
        raise InputError(f"{option} {text} needs a unit; write {text}ms or {text}s")
    if not 0 < seconds <= parse_duration(most):
        raise InputError(f"{option} must be above 0 and at most {most}; write it like 50ms or 2s")
    return seconds


def _parsed(option: str, parse: Callable[[str], float], text: str) -> float:
    try:
        return parse(text)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
