"""Printing the catalogue: every chip on a line, or one chip with each figure's source."""

from collections.abc import Iterable

from msgspec.structs import asdict

from fleet_core.text import UNKNOWN
from fleet_cost.catalogue import Accelerator, Catalogue
from fleet_cost.tables.explain import rate
from fleetctl.options import Format
from fleetctl.terminal import console, plain, print_json, table

_HEADERS = (
    "Accelerator",
    ">GB",
    ">GB/s",
    ">BF16",
    ">FP8",
    ">TDP W",
    ">Model W",
    ">List",
    ">On demand",
)


def show(catalogue: Catalogue, name: str, output: Format) -> None:
    """Print the chip with a name, or without one all of them."""
    chips = [catalogue.get(name)] if name else list(catalogue)
    cited = {source for chip in chips for source in _citations(chip)}
    sources = [source for source in catalogue.sources.values() if source.id in cited]
    if output == Format.JSON:
        listed = [asdict(chip) | {"list_price": chip.list_price()} for chip in chips]
        print_json({"currency": "USD", "accelerators": listed, "sources": sources})
        return
    out = console()
    out.print(table(_HEADERS, map(_line, chips), "Catalogue"))
    out.print(
        "\nBF16 and FP8 are dense TFLOPS. Model W is idle to busy. Prices are USD a chip-hour."
    )
    if not name:
        out.print("For a chip's offers, ranges and sources, add --accelerator NAME.")
        return
    _show_details(chips[0])
    credits_ = [(s.id, s.origin, s.revision or UNKNOWN, s.licence or UNKNOWN) for s in sources]
    if credits_:
        out.print("", table(("Source", "Origin", "Revision", "Licence"), credits_, "Sources"))


def _citations(chip: Accelerator) -> Iterable[str]:
    disputed = (source for each in chip.ranges for source in each.sources)
    return (*chip.sources, chip.power_source, *disputed, *(offer.source for offer in chip.offers))


def _line(chip: Accelerator) -> tuple[str, ...]:
    figures = (
        chip.memory_gb,
        chip.bandwidth_gb_s,
        chip.bf16_tflops,
        chip.fp8_tflops,
        chip.tdp_watts,
    )
    model, price = chip.power_model, chip.list_price()
    quoted = sorted({o.usd_per_chip_hour for o in chip.offers if o.plan == "on-demand"})
    return (
        chip.name,
        *(UNKNOWN if figure is None else f"{figure:g}" for figure in figures),
        f"{model.idle_watts:g}-{model.busy_watts:g}" if model else UNKNOWN,
        UNKNOWN if price is None else f"{price:.2f}",
        "-".join(f"{each:.2f}" for each in quoted[:1] + quoted[1:][-1:]) or UNKNOWN,
    )


def _show_details(chip: Accelerator) -> None:
    dated = f", recorded {chip.as_of}" if chip.as_of else ""
    lines = [
        f"Also named: {', '.join(chip.aliases)}" if chip.aliases else "",
        f"Specifications: {', '.join(chip.sources)}{dated}",
        chip.power_source and f"Power model: {chip.power_source}",
        chip.note,
        *(
            f"{each.figure}: {each.low:g} to {each.high:g} ({', '.join(each.sources)}). {each.note}"
            for each in chip.ranges
        ),
    ]
    out = console()
    out.print()
    for line in filter(None, lines):
        out.print(plain(line))
    offers = [
        (
            offer.provider,
            offer.region or UNKNOWN,
            f"{offer.instance} ({offer.chips})" if offer.instance else UNKNOWN,
            f"{offer.plan} {offer.term}".strip(),
            rate(offer.usd_per_chip_hour, "USD"),
            offer.source,
            offer.as_of or UNKNOWN,
        )
        for offer in chip.offers
    ]
    if offers:
        headers = ("Provider", "Region?", "Instance (chips)", "Plan", ">Price", "Source?", "As of")
        out.print("", table(headers, offers, "Published prices"))
