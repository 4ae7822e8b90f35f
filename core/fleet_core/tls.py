"""TLS for every client: the peer's certificate and name are always checked."""

import base64
import re
import ssl
from datetime import UTC, datetime
from pathlib import Path

from fleet_core.units import DAY, format_duration

WARNING_SECONDS = 30 * DAY  # before a certificate ends

_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----([^-]*)")
# RFC 5280, 4.1.2.5: a sequence of two times, each a UTCTime or a GeneralizedTime.
_VALIDITY = re.compile(
    rb"\x30[\x1e\x20\x22](?:\x17\x0d|\x18\x0f\d\d)\d{12}Z(?:\x17\x0d(\d{12}Z)|\x18\x0f(\d{14}Z))"
)


def client_context(
    ca_file: Path | str | None = None,
    cert_file: Path | str | None = None,
    key_file: Path | str | None = None,
) -> ssl.SSLContext:
    """Return a context that trusts `ca_file`, or the system's authorities without one."""
    context = ssl.create_default_context(cafile=ca_file)
    if cert_file:
        # An empty password makes an encrypted key fail instead of prompting.
        context.load_cert_chain(cert_file, key_file, password="")
    return context


def end_dates(path: Path | None) -> list[float]:
    """Return when each certificate in a PEM file ends. A file that cannot be read has none."""
    try:
        blocks = _PEM.findall(path.read_bytes()) if path else []
        return [end for block in blocks if (end := end_date(base64.b64decode(block)))]
    except (OSError, ValueError):
        return []


def end_date(der: bytes) -> float | None:
    """Return when a certificate ends. `ssl` tells that only of a peer's or an authority's."""
    if not (found := _VALIDITY.search(der)):
        return None
    short, full = found.groups()
    stamp = full or (b"20" if short < b"50" else b"19") + short
    return datetime.strptime(stamp.decode(), "%Y%m%d%H%M%S%z").timestamp()


def ending(ends: float, now: float) -> str:
    """Return 'ends on 2027-01-05, in 11d', or the same in the past."""
    date, away = f"{datetime.fromtimestamp(ends, UTC):%Y-%m-%d}", format_duration(abs(ends - now))
    return f"ends on {date}, in {away}" if ends > now else f"ended on {date}, {away} ago"
