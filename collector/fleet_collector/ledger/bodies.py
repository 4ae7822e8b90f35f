"""The bytes in which facts are stored.

A body is a header and then one packed little-endian record for each fact. The header is a version
byte, and a byte for each column of FactColumns that says how the records hold it. `end_ms` is held
as the fact's length. A change to FactColumns needs a new version.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleet_cost.columns import Ints
from fleet_cost.fact_columns import DEFAULTS, WHOLE, FactColumns

_VERSION = 1
_NAMES = FactColumns.__struct_fields__
HEADER_SIZE = 1 + len(_NAMES)
# By their byte: a type and a divisor. The highest value of an integer type is unknown.
# Byte 0 leaves out a column that holds its default throughout.
_CODES = [("", 0), ("<f8", 1), ("<f4", 1), *((f"<u{n}", d) for d in (1, 100) for n in (1, 2, 4))]


def pack(facts: FactColumns) -> tuple[bytes, NDArray[np.void]]:
    """Return the header that loses nothing of some facts in the least room, and their records."""
    codes, columns = [], {}
    for name in _NAMES:
        values = facts.end_ms - facts.start_ms if name == "end_ms" else getattr(facts, name)
        code, columns[name] = _narrowest(values, DEFAULTS.get(name, np.nan))
        codes.append(code)
    header = bytes([_VERSION, *codes])
    records = np.empty(len(facts), _record(header))
    for name in records.dtype.names or ():
        records[name] = columns[name]
    return header, records.view(f"V{records.itemsize}")


def _narrowest(values: NDArray[Any], default: float) -> tuple[int, NDArray[Any]]:
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    gaps = np.isnan(values.min())
    if np.isnan(high) if np.isnan(default) else low == high == default and not gaps:
        return 0, values
    known = values[~np.isnan(values)] if gaps else values
    for code, (kind, divisor) in enumerate(_CODES[3:], 3):
        top = 256 ** int(kind[2]) - 1
        if low >= 0 and high * divisor + 1 < top:
            if values.dtype.kind == "i":
                return code, values
            # Most columns that a divisor does not suit show it in their first values.
            if all((np.rint(v * divisor) / divisor == v).all() for v in (known[:32], known)):
                return code, np.fmin(np.rint(values * divisor), top)
    short = high < 2**100 and all((v.astype("f4") == v).all() for v in (known[:32], known))
    return 2 if short else 1, values


@lru_cache(1024)
def _record(header: bytes) -> np.dtype[np.void]:
    if header[0] != _VERSION:
        raise ValueError(f"stored facts are of version {header[0]}; upgrade fleetctl")
    kinds = zip(_NAMES, header[1:], strict=True)
    return np.dtype([(name, _CODES[code][0]) for name, code in kinds if code])


def unpack(bodies: Sequence[bytes]) -> tuple[FactColumns, Ints]:
    """Return the facts in some bodies, and for each the place of its body.

    They come in order of their headers, and then of their bodies.
    """
    by_header: dict[bytes, list[int]] = {}
    for place, body in enumerate(bodies):
        by_header.setdefault(body[:HEADER_SIZE], []).append(place)
    tables, places = [], []
    for header, same in sorted(by_header.items()):
        data = [bodies[place][HEADER_SIZE:] for place in same]
        records = np.frombuffer(b"".join(data), _record(header))
        places.append(np.repeat(same, np.fromiter(map(len, data), np.int64) // records.itemsize))
        columns = {
            name: _widened(records[name], _CODES[code][1], whole=name in WHOLE)
            for name, code in zip(_NAMES, header[1:], strict=True)
            if code
        }
        columns["end_ms"] += columns["start_ms"]
        tables.append(FactColumns.given(**columns))
    if not tables:
        return FactColumns.of([]), np.zeros(0, np.int64)
    return FactColumns.concatenate(tables), np.concatenate(places)


def _widened(stored: NDArray[Any], divisor: int, *, whole: bool) -> NDArray[Any]:
    if whole:
        return stored.astype(np.int64)
    values = stored.astype(np.float64)
    if stored.dtype.kind == "u":
        values[values == 256**stored.itemsize - 1] = np.nan
    return values / divisor if divisor > 1 else values
