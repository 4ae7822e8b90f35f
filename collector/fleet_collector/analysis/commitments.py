"""What to commit to at a supplier's quote: the answer of `fleetctl commit`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from msgspec import Struct

from fleet_collector.analysis.demand_history import CommitmentUse, DemandHistory, PooledDemand
from fleet_collector.analysis.sources import LedgerSource, simulated_share
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from fleet_core.text import UNASSIGNED, some
from fleet_core.units import DAY, HOUR, format_time
from fleet_cost.advice.policy import Policy
from fleet_cost.catalogue import Catalogue
from fleet_cost.chip_names import covers
from fleet_cost.commitments import USUAL_FALL, CommitmentSize, listed_discount, size_commitment
from fleet_cost.tables import Tables


@dataclass(frozen=True)
class CommitmentOffer:
    """What a supplier quotes, and what is asked about it."""

    prices: Mapping[str, float] = field(default_factory=dict)  # by chip or family, before overheads
    discount: float | None = None  # off the on-demand price, for the chips that have no price
    term_months: float = 12
    start: float | None = None  # default: now
    fall: float = USUAL_FALL
    devices: int | None = None  # a size to judge, in place of the best one
    accelerator: str = ""  # the only chip or family that is asked about
    site: str = ""

    def concerns(self, accelerator: str, site: str, catalogue: Catalogue) -> bool:
        """Tell whether a chip or family at a site is asked about."""
        alike = _is_of(self.accelerator, accelerator, catalogue) or (
            bool(accelerator) and _is_of(accelerator, self.accelerator, catalogue)
        )
        return alike and self.site.casefold() in ("", site.casefold() or UNASSIGNED)


def _is_of(wanted: str, accelerator: str, catalogue: Catalogue) -> bool:
    """Only a name that is no one chip's stands for variants: H100 does, and H200 does not."""
    if chip := catalogue.find(wanted):
        return chip is catalogue.find(accelerator)
    return wanted in ("", accelerator) or covers(wanted, accelerator)


class PoolPlan(Struct, frozen=True, kw_only=True):
    """What to commit to of one chip at one site."""

    accelerator: str
    site: str
    mean_devices: float
    prepaid_devices: float  # how many of those existing terms cover
    unlisted_committed_devices: float  # as PooledDemand.unlisted
    at_list_price: bool
    quote: str  # where the committed price came from
    sizing: CommitmentSize | None
    missing: str = ""  # why there is no sizing: 'history', 'price' or 'quote'


class CommitmentPlan(Struct, frozen=True, kw_only=True):
    """The answer of `fleetctl commit`. Its JSON is a public interface."""

    since: str
    until: str
    start: str
    term_months: float
    currency: str
    simulated: bool
    history_days: float
    silent_hours: float  # in which nothing reported, which count as no demand
    monthly_saving: float
    pools: list[PoolPlan]
    commitments: list[CommitmentUse]


def plan_commitments(
    ledger: Ledger,
    tables: Tables,
    policy: Policy,
    offer: CommitmentOffer | None = None,
    since: float | None = None,
    until: float | None = None,
) -> CommitmentPlan:
    """Return a sizing for each chip and site, the greatest saving first, and the existing terms.

    By default the history is the last 13 weeks, and the offer a year at the policy's discount.
    """
    offer = offer or CommitmentOffer()
    now = ledger.clock() if until is None else min(until, ledger.clock())
    start = now if offer.start is None else offer.start
    with ledger.reading():
        history = DemandHistory(
            *(ledger, tables, since, until),
            start=start,
            term_months=offer.term_months,
            headroom=policy.headroom,
        )
        source = LedgerSource(ledger, tables, ())
        entries = source.entries(history.since, history.until)
        simulated = simulated_share(source, history.since, entries) != 0
    asked = _asked(history.pools(), offer, tables.catalogue)
    pools = [_plan(pool, offer, tables, policy) for pool in asked]
    pools.sort(key=lambda pool: -pool.sizing.monthly_saving if pool.sizing else 0)
    return CommitmentPlan(
        since=format_time(history.since),
        until=format_time(history.until),
        start=format_time(start),
        term_months=offer.term_months,
        currency=tables.terms.currency,
        simulated=simulated,
        history_days=len(history.starts) * PERIOD / DAY,
        silent_hours=len(history.silent) * PERIOD / HOUR,
        monthly_saving=sum(pool.sizing.monthly_saving for pool in pools if pool.sizing),
        pools=pools,
        commitments=[
            row
            for row in history.commitments(now)
            if offer.concerns(row.accelerator, row.site or offer.site, tables.catalogue)
        ],
    )


def _asked(
    pools: list[PooledDemand], offer: CommitmentOffer, catalogue: Catalogue
) -> list[PooledDemand]:
    """Return the demand that an offer is about, refusing one that fits none or is ambiguous."""
    asked = [pool for pool in pools if offer.concerns(pool.accelerator, pool.site, catalogue)]
    chips = sorted({pool.accelerator for pool in asked})
    if pools and not asked:
        known = some([f"{pool.accelerator} at {pool.site or UNASSIGNED}" for pool in pools], 10)
        raise InputError(f"--accelerator and --site match no demand; there is {known}")
    for name in offer.prices if asked else ():
        if not any(_is_of(name, pool.accelerator, catalogue) for pool in pools):
            raise InputError(f"--price: no {name!r} ran on demand; there is {some(chips, 10)}")
    if "" in offer.prices and len(chips) > 1:
        raise InputError(f"--price: name its chip, like {chips[0]}={offer.prices['']:g}")
    if offer.devices is not None and len(asked) > 1:
        raise InputError("--devices is for one chip at one site; add --accelerator and --site")
    return asked


def _plan(pool: PooledDemand, offer: CommitmentOffer, tables: Tables, policy: Policy) -> PoolPlan:
    steps, all_in = pool.steps, pool.tariff.all_in
    price, origin = _quote(pool, offer, tables, policy)
    sizing, missing = None, ""
    if len(steps) * PERIOD < DAY - HOUR:
        missing = "history"
    elif pool.rate is None or not all_in(pool.rate):
        missing = "price"
    elif price is None:
        missing = "quote"
    else:
        sizing = size_commitment(
            *(steps, all_in(pool.rate), all_in(price)),
            term_months=offer.term_months,
            fall=offer.fall,
            devices=offer.devices,
        )
    return PoolPlan(
        accelerator=pool.accelerator,
        site=pool.site,
        mean_devices=pool.reserved + fmean(step.devices for step in steps),
        prepaid_devices=pool.reserved + fmean(step.prepaid for step in steps),
        unlisted_committed_devices=pool.unlisted,
        at_list_price=pool.tariff.plan == "list",
        quote=origin,
        sizing=sizing,
        missing=missing,
    )


def _quote(
    pool: PooledDemand, offer: CommitmentOffer, tables: Tables, policy: Policy
) -> tuple[float | None, str]:
    """Return the committed price before overheads, and where it came from."""
    name, rate = pool.accelerator, pool.rate or 0.0
    quoted = [key for key in offer.prices if _is_of(key, name, tables.catalogue)]
    if quoted:
        return offer.prices[max(quoted, key=len)], "--price"
    if offer.discount is not None:
        return rate * (1 - offer.discount), "--discount"
    if policy.commitment_discount is not None and offer.term_months == 12:
        return rate * (1 - policy.commitment_discount), "advisor.commitment_discount"
    chip = tables.catalogue.find(name) if pool.tariff.plan == "list" else None
    if listed := chip and listed_discount(chip, offer.term_months):
        return rate * (1 - listed[0]), listed[1]
    return None, ""
