"""The two sides of a reconciliation: a bill's accelerator lines, and the ledger's hosts."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from fleet_core.labels import Labels

LineKind = Literal["usage", "unused_commitment", "credits", "tax", "corrections"]


def exact(amount: float) -> Decimal:
    """Return money to nine places, in a form whose sums have no rounding error."""
    return Decimal(f"{amount:.9f}")


class BillLine(Struct, kw_only=True, gc=False):
    """One line of a bill, or the sum of alike ones. Commitments are amortized."""

    kind: LineKind = "usage"
    amount: float
    resource: str = ""  # the provider's id
    name: str = ""
    tags: tuple[str, ...] = ()  # the values of those that may name the host
    description: str = ""
    since: float | None = None  # None is the whole month
    until: float | None = None
    hours: float = 0.0  # 0 if it states none
    per: str = ""  # whose hours they are: host or device; empty if the bill does not say
    plan: str = ""  # on-demand, spot or committed; likewise


@dataclass
class Bill:
    """What a bill charges for accelerators in one month, in the ledger's currency."""

    format: str
    lines: list[BillLine]
    count: int  # of the file's own accelerator lines
    billed_total: float  # what is to be paid for them, with commitments as they were bought
    other_total: float  # of its other lines
    notes: list[str] = field(default_factory=list)


class Payer(Struct, frozen=True, omit_defaults=True):
    """The labels under which money is booked that no workload's time can carry."""

    host: str = ""
    site: str = ""
    rack: str = ""
    team: str = ""
    accelerator: str = ""
    labels: Labels = ()
    simulated: bool = False


@dataclass
class Metered:
    """The ledger's month for one host, or for one pool of unused capacity, which has no host."""

    payer: Payer
    hours: list[float]  # device-hours on each day
    cost: float = 0.0
    devices: int = 1
    owned: bool = False
    provider: str = ""
