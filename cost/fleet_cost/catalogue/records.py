"""What the catalogue knows about a chip. An unknown figure is None."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from statistics import median

from msgspec import Struct

from fleet_core.errors import InputError, suggest
from fleet_cost.chip_names import covers, look_up, name_key, unbranded_key
from fleet_cost.terms import Plan, PowerModel


class Citation(Struct, frozen=True):
    """Where figures came from."""

    id: str
    origin: str
    revision: str = ""
    licence: str = ""


class Offer(Struct, frozen=True, kw_only=True):
    """A published price, with the host included."""

    provider: str
    region: str = ""
    instance: str = ""  # empty where the price is quoted by the chip
    chips: int = 1  # in one instance
    plan: Plan = "on-demand"
    term: str = ""  # of a commitment, such as '3y'
    usd_per_chip_hour: float
    source: str
    as_of: str = ""


class Range(Struct, frozen=True, kw_only=True):
    """A figure on which sources disagree."""

    figure: str  # 'watts', 'usd_per_chip_hour' or a field of Accelerator
    low: float
    high: float
    sources: tuple[str, ...]
    as_of: str = ""
    note: str = ""


class Accelerator(Struct, frozen=True, kw_only=True, cache_hash=True):
    """One chip. Rates are dense, never sparse."""

    name: str
    aliases: tuple[str, ...] = ()  # what drivers call it
    vendor: str = ""
    kind: str = ""  # gpu, tpu or asic
    memory_gb: float | None = None
    bandwidth_gb_s: float | None = None
    bf16_tflops: float | None = None
    fp8_tflops: float | None = None
    fp4_tflops: float | None = None
    int8_tops: float | None = None
    tdp_watts: float | None = None
    tdp_basis: str = ""  # vendor, observed (a card's power limit) or user
    idle_watts: float | None = None
    busy_watts: float | None = None
    power_source: str = ""
    own_list_price: float | None = None  # the user's, in USD, in place of the offers
    sources: tuple[str, ...] = ()
    as_of: str = ""
    note: str = ""
    offers: tuple[Offer, ...] = ()
    ranges: tuple[Range, ...] = ()

    @property
    def power_model(self) -> PowerModel | None:
        """The draw to assume when the chip reports none."""
        if self.idle_watts is None or self.busy_watts is None:
            return None
        return PowerModel(self.idle_watts, self.busy_watts)

    def list_prices(self) -> dict[str, float]:
        """Return each provider's median on-demand price, and under '' the median of those.

        An instance counts once, in its cheapest region, as that is the price that providers quote.
        """
        if self.own_list_price is not None:
            return {"": self.own_list_price}
        quoted: dict[str, dict[str, float]] = defaultdict(dict)
        for offer in sorted(self.offers, key=lambda offer: offer.usd_per_chip_hour):
            if offer.plan == "on-demand":
                quoted[offer.provider].setdefault(offer.instance, offer.usd_per_chip_hour)
        prices = {provider: median(quoted[provider].values()) for provider in sorted(quoted)}
        if prices:
            prices[""] = median(prices.values())
        return {provider: round(price, 6) for provider, price in prices.items()}

    def price_spread(self) -> list[Offer]:
        """Return each provider's cheapest offer on each plan and term, the cheapest first."""
        cheapest: dict[tuple[str, str, str], Offer] = {}
        for offer in sorted(self.offers, key=lambda offer: offer.usd_per_chip_hour):
            cheapest.setdefault((offer.provider, offer.plan, offer.term), offer)
        return list(cheapest.values())

    def list_price(self, provider: str = "") -> float | None:
        """Return USD per device-hour at a provider that offers the chip, else the median."""
        prices = self.list_prices()
        return prices.get(provider.casefold(), prices.get(""))


def _model(name: str) -> str:
    """Return the word that numbers a chip: h100, or for Trainium2 just 2, or for TPU-v6e v6."""
    word = next(
        (each for each in re.split(r"[\W_]+", name.casefold()) if re.search(r"\d", each)), ""
    )
    return re.sub(r"^[a-z]{4,}|(?<=^v\d)[a-z]$", "", word)


class Catalogue:
    """The chips, in the order listed."""

    def __init__(
        self, accelerators: Iterable[Accelerator], sources: Iterable[Citation] = ()
    ) -> None:
        self._accelerators = tuple(accelerators)
        self.sources = {source.id: source for source in sources}
        self._by_name = {chip.name: chip for chip in self._accelerators}

    def __iter__(self) -> Iterator[Accelerator]:
        return iter(self._accelerators)

    @cached_property
    def _names(self) -> dict[str, str]:
        spellings = [(name, chip) for chip in self for name in (chip.name, *chip.aliases)]
        sized = [(f"{chip.name} {chip.memory_gb:g}GB", chip) for chip in self if chip.memory_gb]
        # A cloud's 'nvidia-tesla-a100' is one variant there, but 'A100' is any of them.
        unbranded = {
            unbranded_key(name): chip.name
            for name, chip in (*sized, *spellings)
            if not covers(name, chip.name) or covers(chip.name, name)
        }
        return unbranded | {name_key(name): chip.name for name, chip in spellings}

    def find(self, name: str) -> Accelerator | None:
        """Return the chip with a catalogue or driver name. A family's name is no one chip's."""
        return self._by_name.get(look_up(self._names, name) or "")

    def variants(self, family: str) -> list[str]:
        """Return the names of the chips that a name such as H100 stands for."""
        return [name for name in self._by_name if covers(family, name)]

    def get(self, name: str) -> Accelerator:
        """Return a chip, or raise InputError with the nearest names."""
        if chip := self.find(name):
            return chip
        hint = self.hint(name) or "; `fleetctl prices --catalogue` lists them"
        raise InputError(f"unknown accelerator {name!r}{hint}")

    def hint(self, name: str) -> str:
        """Return '; did you mean ...?' for a name that is not listed, or nothing.

        Chips differ by a letter or a digit, so only those with the same model number are offered.
        """
        if variants := self.variants(name):
            return f"; did you mean {' or '.join(variants)}?"
        return suggest(name, [each for each in self._by_name if _model(each) == _model(name)])

    def names(self) -> dict[str, str]:
        """Return the catalogue's name for each accepted one, by the keys that `look_up` tries."""
        return dict(self._names)

    def providers(self) -> list[str]:
        """Return the providers that have an offer."""
        return sorted({offer.provider for chip in self for offer in chip.offers})
