"""Limits on a file's size and on the length of its lines, which hold after it is unpacked."""

import io
from pathlib import Path
from typing import IO, Any, NamedTuple

from fleet_core.errors import InputError

_CHUNK_BYTES = 2**16


class Limits(NamedTuple):
    """None is no limit."""

    file_mib: int | None
    line_mib: int | None = 4

    def on(self, data: io.BufferedIOBase, path: Path) -> IO[bytes]:
        """Return the contents of the file at `path`. Reading past a limit raises InputError."""
        self.check(path.stat().st_size, 0)
        return io.BufferedReader(_Watched(data, self), _CHUNK_BYTES)

    def check(self, file_bytes: int, line_bytes: int) -> None:
        """Raise InputError if either is past its limit."""
        if self.file_mib and file_bytes > self.file_mib * 2**20:
            raise InputError(f"it is over {self.file_mib:,} MiB; check that this is the file")
        if self.line_mib and line_bytes > self.line_mib * 2**20:
            raise InputError(f"a line is over {self.line_mib} MiB; check that this is the file")


ANY_SIZE = Limits(None)  # for a file that is streamed
TABLE = Limits(64)


class _Watched(io.RawIOBase):
    def __init__(self, data: io.BufferedIOBase, limits: Limits) -> None:
        self._data, self._limits = data, limits
        self._position = self._line_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._line_start = self._data.seek(offset, whence)
        return self._position

    def readinto(self, buffer: Any) -> int:
        chunk = self._data.read(min(len(buffer), _CHUNK_BYTES))
        buffer[: len(chunk)] = chunk
        if (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0:
            self._line_start = self._position + end
        self._position += len(chunk)
        self._limits.check(self._position, self._position - self._line_start)
        return len(chunk)
