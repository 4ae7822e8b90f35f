"""A change and its causes, as plain data."""

import math
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

_MAX_NAMED = 5


class Contributor(Struct, frozen=True):
    """Something's part in a cause. What `before` and `after` measure depends on the cause."""

    name: str
    amount: float
    before: float | None = None
    after: float | None = None


class ChangeCause(Struct, frozen=True):
    """One reason for a change. A positive amount raised the cost."""

    kind: str
    amount: float
    largest: list[Contributor] = []


class Change(Struct, kw_only=True):
    """Two figures, and the causes of their difference. Every kind is listed, even if it is nil."""

    before: float
    after: float
    change: float
    causes: list[ChangeCause]

    def amount(self, kind: str) -> float:
        """Return what one kind of cause came to."""
        return sum(cause.amount for cause in self.causes if cause.kind == kind)


def change_of(
    before: float, after: float, kinds: Iterable[str], parts: Iterable[tuple[str, Contributor]]
) -> Change:
    """Add up each kind's parts, and name the largest. Parts of one name are one contributor."""
    speck = 1e-11 * max(abs(before), abs(after))  # what floating-point arithmetic leaves behind
    found: dict[str, dict[str, list[Contributor]]] = {kind: defaultdict(list) for kind in kinds}
    for kind, part in parts:
        found[kind][part.name].append(part)
    causes = []
    for kind, by_name in found.items():
        named = [
            same[0] if len(same) == 1 else Contributor(name, math.fsum(p.amount for p in same))
            for name, same in by_name.items()
        ]
        amount = math.fsum(part.amount for part in named)
        amount = amount if abs(amount) > speck else 0.0
        named = [part for part in named if part.name and abs(part.amount) > speck]
        # Those that pulled the way the cause went come first.
        named.sort(key=lambda part: (part.amount * amount < 0, -abs(part.amount), part.name))
        causes.append(ChangeCause(kind, amount, named[:_MAX_NAMED]))
    return Change(before=before, after=after, change=after - before, causes=causes)
