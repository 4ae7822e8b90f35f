"""Dividing one card or slice among holders that each reserved a fraction of it."""

from collections.abc import Collection, Mapping
from typing import TypeVar

K = TypeVar("K")


def divide_reserved(
    fractions: Mapping[K, float], working: Collection[K], busy: float | None
) -> dict[K, tuple[float, float | None]]:
    """Return each holder's share and how busy that was.

    Nothing keeps a holder to its shard or time slice. So the `working` ones also pay for what they
    use of the unreserved rest, which therefore is never busy. Any further work fills the others'.
    """
    scale = max(1.0, sum(fractions.values()))
    fractions = {key: fraction / scale for key, fraction in fractions.items()}
    if busy is None:
        return {key: (fraction, None) for key, fraction in fractions.items()}
    working = working or fractions.keys()
    resting = sum(fraction for key, fraction in fractions.items() if key not in working)
    reserved = sum(fraction for key, fraction in fractions.items() if key in working)
    used = max(reserved, min(busy, 1 - resting))
    return {
        key: (fraction * used / reserved, min(1.0, busy / used))
        if key in working
        else (fraction, min(1.0, max(0.0, busy - used) / resting))
        for key, fraction in fractions.items()
    }
