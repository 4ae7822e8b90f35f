"""Durations, fractions, sizes and times as people write them."""

import math
import re
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from fleet_core.errors import InputError, suggest

MINUTE = 60
HOUR = 3600
DAY = 86400
WEEK = 7 * DAY
HOURS_PER_MONTH = 730
MONTH = HOURS_PER_MONTH * HOUR  # the mean one, for rates
JOULES_PER_KWH = 3.6e6

_SECONDS = {"ms": 0.001, "s": 1, "m": MINUTE, "h": HOUR, "d": DAY, "w": WEEK}
_TERM = r"(\d+(?:\.\d+)?)\s*(ms|[smhdw])\s*"
_DURATION = re.compile(f"(?:{_TERM})+")
_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_LONGEST_SECONDS = 1000 * 365 * DAY
_LARGEST_BYTES = 2**63
_LAST_OF_A_RANGE = 2.0**37  # leaves room for the calendar's arithmetic around it
# A day short of the calendar's ends, so that every zone can show them.
_TIMES = datetime(1, 1, 2, tzinfo=UTC).timestamp(), datetime(9999, 12, 31, tzinfo=UTC).timestamp()


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def parse_duration(value: str | float) -> float:
    """Return the seconds in '90s' or '1h30m'. A bare number is seconds."""
    seconds = _duration(value)
    if seconds > _LONGEST_SECONDS:
        raise InputError(f"{value!r} is over 1,000 years; write it like 30s, 5m, 1h30m or 7d")
    return float(seconds)


def _duration(value: str | float) -> float:
    if not isinstance(value, str) and _is_number(value):
        return value
    text = str(value).strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    # A capital M could mean months, so only the other units may be capitals.
    if "M" in text or not _DURATION.fullmatch(text.lower()):
        raise InputError(f"{value!r} is not a duration; write it like 30s, 5m, 1h30m or 7d")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_TERM, text.lower()))


def format_duration(seconds: float) -> str:
    """Return the two largest units of a duration, such as '1h30m'."""
    left = round(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, int(_SECONDS[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def parse_fraction(value: str | float) -> float:
    """Return 0.89 for '89%' or 0.89. A bare 89 is refused, since it could mean either."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{value!r} is not a percentage; write it like 30%")
    if text.endswith("%"):
        return number / 100
    if number > 1:
        raise InputError(f"{value!r} is above 1; write {text}% for a percentage")
    return number


def parse_size(value: str | float) -> int:
    """Return the bytes in '512MiB' or '2GB'. A bare number is bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmg]i?|)b?", str(value).strip().lower())
    if not match or float(match[1]) * _BYTES[match[2]] >= _LARGEST_BYTES:
        raise InputError(f"{value!r} is not a size; write it like 512MiB or 2GB")
    return int(float(match[1]) * _BYTES[match[2]])


def parse_zone(name: str) -> tzinfo:
    """Return the time zone with an IANA name."""
    if name.upper() == "UTC":
        return UTC
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        hint = suggest(name, available_timezones()) or "; use a name like Europe/Amsterdam"
        raise InputError(f"unknown time zone {name!r}{hint}") from None


def parse_time(text: str, *, now: float, zone: tzinfo = UTC, option: str = "") -> float:
    """Return Unix seconds for 'now', '30d' (ago), a date or an ISO 8601 time.

    A date, or a time without an offset, is read in `zone`. An error names `option`.
    """
    text = text.strip()
    if text == "now":
        return now
    if _DURATION.fullmatch(text):
        return max(0.0, now - parse_duration(text))
    try:
        moment = datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text)
        seconds = (moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp()
    except ValueError:
        cause = f"{text!r} is not a time; write it like 30d, 2026-03-01 or 2026-03-01T12:00:00Z"
        raise InputError(f"{option}: {cause}" if option else cause) from None
    return min(max(seconds, _TIMES[0]), _TIMES[1])


def parse_range(
    since: str, until: str | None, *, now: float, zone: tzinfo = UTC
) -> tuple[float, float]:
    """Return the half-open range that --since and --until name. With no `until` it ends now."""
    start, end = (
        min(max(parse_time(text, now=now, zone=zone, option=option), 0.0), _LAST_OF_A_RANGE)
        for option, text in (("--since", since), ("--until", until or "now"))
    )
    if start >= end:
        raise InputError(f"--since ({since}) must be before --until ({until or 'now'})")
    return start, end


def format_time(seconds: float, zone: tzinfo = UTC) -> str:
    """Return an ISO 8601 time with its offset, to the second."""
    return datetime.fromtimestamp(min(seconds, _TIMES[1]), zone).isoformat(timespec="seconds")
