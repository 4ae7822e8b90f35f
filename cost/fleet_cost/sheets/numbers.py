"""Numbers as spreadsheets write them: grouped, with either decimal mark, a currency or a unit."""

import re
import unicodedata
from collections.abc import Callable, Mapping

from fleet_core.errors import InputError

# What people and nvidia-smi write for a value that they do not have, in lower case.
_UNKNOWN = frozenset({"", "-", "--", "n/a", "na", "#n/a", "nan", "null", "none", "not supported"})

WATTS = {"w": 1, "watts": 1, "kw": 1000}
PER_HOUR = {"/h": 1, "/hr": 1, "/hour": 1}

_DOLLARS = ("USD", "CAD", "AUD", "NZD", "SGD", "HKD", "TWD", "MXN")
_SIGNS = {
    "$": _DOLLARS,
    "US$": ("USD",),
    "C$": ("CAD",),
    "CA$": ("CAD",),
    "A$": ("AUD",),
    "S$": ("SGD",),
    "R$": ("BRL",),
    "€": ("EUR",),
    "£": ("GBP",),
    "¥": ("JPY", "CNY"),
    "₹": ("INR",),
    "₩": ("KRW",),
    "KR": ("SEK", "NOK", "DKK"),
    "ZŁ": ("PLN",),
}
_CODES = {code for codes in _SIGNS.values() for code in codes} | {"CHF", "CZK", "ILS", "AED", "ZAR"}

_PARTS = re.compile(
    r"([^\d.,+-]*?) *([+-]?) *([.,]?\d(?:[\d.,']| (?=\d))*)([eE][+-]?\d+)? *(\D*)", re.ASCII
)
# With each decimal mark: plain digits, groups of three, or Indian groups; then the fraction.
_FORMS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([, ']\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([. ']\d{3})+)(,\d+)?"),
}
_PLAIN = str.maketrans("\u2019\u2212", "'-")


def is_unknown(cell: str) -> bool:
    """Tell whether a stripped cell says that there is no value, as 'n/a' and '[GPU is lost]' do."""
    return cell.casefold() in _UNKNOWN or (cell[0] == "[" and not re.search(r"\d", cell))


def is_currency(text: str) -> bool:
    """Tell whether `text` is the sign or code of a common currency."""
    return bool(currencies_of(text))


def currencies_of(mark: str) -> tuple[str, ...]:
    """Return the codes that a sign or a code can stand for, the likeliest first."""
    return (mark.upper(),) if mark.upper() in _CODES else _SIGNS.get(mark.upper(), ())


def check_currency(mark: str, currency: str) -> None:
    """Raise InputError unless `mark` can stand for `currency`."""
    if mark.upper() != currency and currency not in _SIGNS.get(mark.upper(), ()):
        raise InputError(
            f"is in {mark}, but amounts here are in {currency}; convert it, "
            "since fleetctl keeps one currency and knows no exchange rates"
        )


def _split(cell: str) -> tuple[str, ...] | None:
    text = unicodedata.normalize("NFKC", cell.translate(_PLAIN)).strip()
    # Accountants write a negative amount as ($5), 5- or -$5.
    text = re.sub(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", text)
    text = re.sub(r"^-([^\d.,+-]{1,4})", r"\1-", text)
    match = _PARTS.fullmatch(re.sub(" {3,}", "  ", text))  # a long run would take minutes
    return match.groups("") if match else None


def _marks(digits: str) -> list[str]:
    return [mark for mark, form in _FORMS.items() if form.fullmatch(digits)]


def decimal_mark_of(cell: str) -> str | None:
    """Return the decimal mark that a cell proves its file to use, if it proves one."""
    parts = _split(cell) if "." in cell or "," in cell else None
    marks = _marks(parts[2]) if parts else []
    return marks[0] if len(marks) == 1 else None


def parse_number(
    cell: str,
    decimal_mark: Callable[[], str | None],
    *,
    units: Mapping[str, float],
    header_unit: str = "",
    currency: str = "",
) -> float:
    """Return a cell's value in its column's unit. Errors continue a sentence about the cell.

    `decimal_mark` is asked only about a number like 1,234, which reads both ways.
    """
    parts = _split(cell)
    marks = _marks(parts[2]) if parts else []
    if not parts or not marks or (parts[0] and not _names_money(parts[0], currency)):
        raise InputError("is not a number; write one like 1234.5")
    prefix, sign, digits, exponent, suffix = parts
    mark: str | None = marks[0]
    if len(marks) > 1 and re.search("[.,]", digits):
        mark = re.sub(r"\d", "", digits) if exponent else decimal_mark()
    if mark is None:
        small, large = digits.replace(",", "."), re.sub(r"\D", "", digits)
        raise InputError(
            f"is ambiguous, as nothing in the file shows its decimal mark; "
            f"write {large} or {small}0"
        )
    plain = re.sub(rf"[^\d{mark}]", "", digits).replace(",", ".")
    _factor(prefix, units, currency)
    stated, headed = _factor(suffix, units, currency), _factor(header_unit, units, currency)
    return float(sign + plain + exponent) * (stated or headed or 1)


def _names_money(text: str, currency: str) -> bool:
    return bool(currency) and (is_currency(text) or text.upper() == currency)


def _factor(unit: str, units: Mapping[str, float], currency: str) -> float | None:
    """Check a unit such as 'kW', '€' or 'USD/h', and return its factor if it has one."""
    head, slash, rest = unit.replace("per ", "/").partition("/")
    if _names_money(head.strip(), currency):
        check_currency(head.strip(), currency)
        head = ""
    key = (head + slash + rest).replace(" ", "").casefold()
    if key and key not in units:
        raise InputError(f"has the unit {unit!r}, which does not fit here; write the bare number")
    return units.get(key)
