"""Putting any number of rows in order, through a temporary file."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter, itemgetter

import msgspec

from fleet_collector.ingest.files.records import FileRecord
from fleet_collector.ledger.scratch import Scratch

# Rows are sorted in memory one host's bucket at a time.
_BUCKET_MS = 3_600_000
_ROWS_IN_MEMORY = 100_000

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[FileRecord]).decode
_ORDER = attrgetter("start_ms", "device", "line")


class Staging:
    """Rows by host and time."""

    def __init__(self) -> None:
        self._file = Scratch()
        self._parts: dict[tuple[str, int], list[FileRecord]] = defaultdict(list)
        self._waiting = 0

    def add(self, hosts: list[str], records: list[FileRecord]) -> None:
        """Take some rows, each with its host. Call `flush` after the last."""
        parts = self._parts
        for host, record in zip(hosts, records, strict=True):
            parts[host, record.start_ms // _BUCKET_MS].append(record)
        self._waiting += len(records)
        if self._waiting >= _ROWS_IN_MEMORY:
            self.flush()

    def flush(self) -> None:
        """Move the rows in memory to the file."""
        parts, self._parts, self._waiting = self._parts, defaultdict(list), 0
        self._file.put((*key, _encode(parts[key])) for key in sorted(parts))

    def hosts(self) -> list[str]:
        """Return the hosts, in order."""
        return self._file.names()

    def buckets(self, host: str) -> Iterator[list[FileRecord]]:
        """Yield a host's rows by time, then device. Rows of one instant come in one list."""
        for _, parts in groupby(self._file.parts(host), itemgetter(0)):
            records = [record for _, blob in parts for record in _decode(blob)]
            records.sort(key=_ORDER)
            yield records

    def close(self) -> None:
        """Delete the file."""
        self._file.close()
