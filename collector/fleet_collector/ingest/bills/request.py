"""What to take from a bill."""

from collections.abc import Collection
from dataclasses import dataclass

from fleet_core.errors import InputError
from fleet_cost.catalogue import Catalogue
from fleet_cost.sheets import PLAIN, Layout


@dataclass(frozen=True, kw_only=True)
class BillRequest:
    """A month, and how to tell the accelerator lines and their hosts."""

    month: str  # such as 2026-03
    since: float
    until: float
    currency: str  # the ledger's
    catalogue: Catalogue
    known: Collection[str] = ()  # the resource keys and names of hosts that have accelerators
    tags: tuple[str, ...] = ()  # that hold a host's name, besides the usual ones
    exchange: tuple[str, float] | None = None  # a currency, and one unit of it in the ledger's
    prorate: bool = False  # take a share of the credits and tax that name no machine
    layout: Layout = PLAIN

    @property
    def unstated(self) -> str:
        """The currency of a bill that names none."""
        return self.exchange[0] if self.exchange else self.currency

    def factor(self, currency: str) -> float:
        """Return what turns an amount into the ledger's currency. Empty is an unstated one."""
        code = currency.upper() or self.unstated
        if self.exchange and code == self.exchange[0]:
            return self.exchange[1]
        if code == self.currency:
            return 1.0
        raise InputError(
            f"the bill is in {code} and the ledger in {self.currency}; pass --exchange-rate "
            f"{code}=RATE, with what one {code} is worth in {self.currency}"
        )

    def share(self, accelerators: float, others: float) -> float:
        """Return the accelerators' part of the credits and tax that name no machine."""
        if accelerators <= 0 or (others > 0 and not self.prorate):
            return 0.0
        return accelerators / (accelerators + max(others, 0))

    def left_out(self, amount: float) -> list[str]:
        """Return a note on the credits and tax that were not counted."""
        if self.prorate or not round(amount, 2):
            return []
        return [
            f"Credits and tax of {amount:,.2f} {self.currency} name no machine, and the bill has "
            "other services, so they are left out. --prorate takes the accelerators' share."
        ]
