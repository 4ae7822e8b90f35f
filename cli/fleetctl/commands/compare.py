"""`fleetctl compare`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fleet_core.text import count
from fleet_cost.throughput.hugging_face import read_config
from fleet_cost.throughput.models import shipped_models
from fleet_cost.throughput.published import DEFAULT_TOKENS
from fleet_cost.throughput.what_if import MAX_TOKENS, what_if
from fleetctl.comparison_view import print_comparison
from fleetctl.options import Format, FormatOption
from fleetctl.terminal import console, print_json, table

app = typer.Typer()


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
        float | None,
        typer.Option(
            min=1, max=MAX_TOKENS, help="Input tokens in a request. Default: as the output."
        ),
    ] = None,
    output_tokens: Annotated[
        float, typer.Option(min=1, max=MAX_TOKENS, help="Output tokens in a request.")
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
        int | None, typer.Option(min=1, max=2048, help="Chips in one replica. Default: the best.")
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
        bool,
        typer.Option(
            "--list-models",
            callback=_list_models,
            is_eager=True,
            help="List the models that it knows.",
        ),
    ] = False,
) -> None:
    """Estimate a model's throughput and cost on two accelerators, at the same speed for users."""
    path = Path(model)
    is_config = model.endswith(".json") or os.path.isfile(path / "config.json")  # noqa: PTH113
    result = what_if(
        model,
        read_config(path) if is_config else None,
        source=source,
        target=target,
        precision=precision,
        to_precision=to_precision,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        tpot=tpot,
        ttft=ttft,
        cached=cached,
        from_price=from_price,
        to_price=to_price,
        concurrency=concurrency,
        chips=chips,
        to_chips=to_chips,
        split=split,
    )
    if output is Format.JSON:
        print_json(result)
    else:
        print_comparison(result)
