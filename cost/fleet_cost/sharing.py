"""Who pays for idle capacity and for shared workloads.

A closed month stores its Sharing, so a field may be added here, with a default, but never renamed.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from fleet_core.labels import POOLED, Labels
from fleet_cost.chip_names import chip_and_variant, covers
from fleet_cost.usage import Account

Method = Literal["spend", "gpu-hours", "weights", "central"]

EACH = "each"  # in a rule's scope: a pool for every value


class Share(Struct, frozen=True):
    """A payer, by its team or labels, and its weight among the others."""

    payer: Labels
    weight: float


class SharingRule(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How some idle capacity is shared. An empty site, provider or accelerator is any."""

    site: str = ""
    provider: str = ""
    accelerator: str = ""
    family: bool = False  # the accelerator is no one chip, such as H100, and selects its variants
    method: Method = "spend"
    shares: tuple[Share, ...] = ()  # the fixed weights

    @property
    def scope(self) -> list[tuple[str, str]]:
        """Each of the three dimensions, with what the rule says of it."""
        return [(name, getattr(self, name)) for name in POOLED]

    def selects(self, account: Account) -> bool:
        """Tell whether an account's devices are in the rule's scope."""
        return all(
            value in ("", EACH)
            or value.casefold() == account.value(name).casefold()
            or (name == "accelerator" and self.family and covers(value, account.accelerator))
            for name, value in self.scope
        )


_BY_PROVIDER = SharingRule(provider=EACH)


class IdlePool(NamedTuple):
    """Idle capacity that is shared together."""

    rule: SharingRule
    values: Labels  # of the dimensions that the rule divides, where the capacity has one


class Sharing(Struct, frozen=True, omit_defaults=True):
    """The sharing and splits tables."""

    rules: tuple[SharingRule, ...] = ()
    splits: dict[str, tuple[Share, ...]] = {}  # by casefolded workload

    def pool(self, account: Account) -> IdlePool:
        """Return the pool of an account's devices.

        A name outranks `each`, and a site a provider, and that an accelerator. A chip outranks
        its families, the narrowest first. Without a rule, each provider's capacity is shared by
        spend.
        """

        def vagueness(rule: SharingRule) -> list[int]:
            values = [value for _, value in rule.scope]
            return [
                *(value in ("", EACH) for value in values),
                *(not value for value in values),
                rule.family,
                -len(chip_and_variant(rule.accelerator)[1]),
            ]

        fitting = (rule for rule in self.rules if rule.selects(account))
        rule = min(fitting, key=vagueness, default=_BY_PROVIDER)
        divided = ((name, account.value(name)) for name, value in rule.scope if value == EACH)
        return IdlePool(rule, tuple(pair for pair in divided if pair[1]))


def apportion(amounts: Sequence[float], total: int) -> list[int]:
    """Return whole numbers that add up to `total`, each as near to its amount as that allows."""
    wholes = [round(amount) for amount in amounts]
    step = 1 if (short := total - sum(wholes)) > 0 else -1
    # Those that rounding moved furthest the other way come first.
    order = sorted(range(len(wholes)), key=lambda at: step * round(wholes[at] - amounts[at], 6))
    for turn in range(abs(short)):
        wholes[order[turn % len(order)]] += step
    return wholes
