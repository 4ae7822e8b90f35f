"""Figures and names as people read them. Unknown prints as a dash, never as zero."""

import re
from collections.abc import Sequence

UNKNOWN = "-"
UNASSIGNED = "unassigned"  # stands for an empty label

_SYMBOLS = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Return `text` with its control characters spelt out."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def money(amount: float | None, currency: str = "USD") -> str:
    """Return '$1,234', '$12.34' or '$0.0012': the digits that matter at that size."""
    if amount is None:
        return UNKNOWN
    size = abs(amount)
    digits = 0 if size >= 999.995 else 4 if 0.00005 <= size < 0.1 else 2
    return exact_money(amount, currency, digits)


def exact_money(amount: float, currency: str, digits: int = 2) -> str:
    """Return '$1,234.56'."""
    sign = "-" if round(amount, digits) < 0 else ""
    return f"{sign}{_SYMBOLS.get(currency, currency + ' ')}{abs(amount):,.{digits}f}"


def percent(fraction: float | None) -> str:
    """Return '43%'."""
    if fraction is None:
        return UNKNOWN
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def count(number: float | None) -> str:
    """Return '950', '12.3k', '4.56M' or '7.89B'."""
    if number is None:
        return UNKNOWN
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= max(size * 0.9995, 10_000):
            return f"{number / size:.3g}{suffix}"
    return f"{number:,.0f}" if abs(number) >= 100 else f"{round(number, 4):.3g}"


def watts(power: float | None) -> str:
    """Return '640 W' or '31.2 kW'."""
    if power is None:
        return UNKNOWN
    return f"{power / 1000:,.1f} kW" if abs(power) >= 1000 else f"{power:.0f} W"


def latency(seconds: float | None) -> str:
    """Return '85ms' or '1.2s'."""
    if seconds is None:
        return UNKNOWN
    return f"{seconds * 1000:.3g}ms" if seconds < 0.9995 else f"{seconds:.1f}s"


def some(names: Sequence[str], limit: int = 5) -> str:
    """Return 'a, b, c', or the first few and 'and 12 more'."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def plural(number: float, noun: str) -> str:
    """Return '1 device' or '8 devices'."""
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"
