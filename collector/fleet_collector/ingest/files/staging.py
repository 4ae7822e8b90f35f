"""Putting any number of rows in order, through a temporary file."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleet_collector.ingest.files.records import FIGURES, FileRows
from fleet_collector.ledger.scratch import Scratch
from fleet_cost.columns import Ints, by_key, run_starts

# Rows are sorted in memory some of one host's buckets at a time.
_BUCKET_MS = 3_600_000
_ROWS_IN_MEMORY = 100_000
_PLACE = [("start_ms", "i8"), ("device", "i4"), ("labels", "i4"), ("line", "i8")]


class Staging:
    """Rows by host and time."""

    def __init__(self, figures: Sequence[str]) -> None:
        """Only `figures` are kept, as the file has no others."""
        self._file = Scratch()
        self._record = np.dtype([*_PLACE, *((name, "f8") for name in figures)])
        self._waiting: list[tuple[Ints, NDArray[np.void]]] = []

    def add(self, hosts: Ints, rows: FileRows) -> None:
        """Take some rows, each with a number for its host. Call `flush` after the last."""
        records = np.empty(len(rows), self._record)
        for name in self._record.names or ():
            records[name] = getattr(rows, name)
        # Buckets start in 1970, but for a time zone's offset.
        keys = hosts << 32 | rows.start_ms // _BUCKET_MS + 24
        self._waiting.append((keys, records.view(f"V{records.itemsize}")))
        if sum(len(each) for each, _ in self._waiting) >= _ROWS_IN_MEMORY:
            self.flush()

    def flush(self) -> None:
        """Move the rows in memory to the file."""
        if not self._waiting:
            return
        keys, records = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting, hosts, buckets = [], keys >> 32, keys & 2**32 - 1
        order = by_key(hosts * (np.ptp(buckets) + 1) + buckets)
        firsts, records = np.flatnonzero(run_starts(keys[order])), records.take(order)
        bodies = (records[a:b].data for a, b in pairwise([*firsts.tolist(), len(records)]))
        places = hosts[order[firsts]].tolist(), buckets[order[firsts]].tolist()
        self._file.put(zip(*places, bodies, strict=True))

    def in_order(self, host: int, size: int) -> Iterator[FileRows]:
        """Yield a host's rows by time, device and line, in whole hours of at least `size` rows."""
        bodies, room = [], size * self._record.itemsize
        for _, parts in groupby(self._file.parts(host), itemgetter(0)):
            for _, body in parts:
                bodies.append(body)
                room -= len(body)
            if room <= 0:
                yield self._sorted(bodies)
                bodies, room = [], size * self._record.itemsize
        if bodies:
            yield self._sorted(bodies)

    def _sorted(self, bodies: list[bytes]) -> FileRows:
        records = np.frombuffer(b"".join(bodies), self._record)
        starts, devices = records["start_ms"], records["device"]
        keys = (starts - starts.min()) * (int(devices.max()) + 1) + devices
        if (keys[1:] < keys[:-1]).any():
            order = np.argsort(keys, kind="stable")
            records = records.view(f"V{records.itemsize}").take(order).view(self._record)
        columns: dict[str, Any] = dict.fromkeys(FIGURES, np.full(len(records), np.nan))
        for name in self._record.names or ():
            columns[name] = records[name].astype(float if name in FIGURES else np.int64)
        return FileRows(tenants=np.ones(len(records), np.int64), **columns)

    def close(self) -> None:
        """Delete the file."""
        self._file.close()
