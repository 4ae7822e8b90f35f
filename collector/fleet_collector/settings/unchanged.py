"""Keeping what was parsed from some files for as long as none of them changes."""

import os
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

ParsedT = TypeVar("ParsedT")

# A file system's clock is coarse, so a file that is this new may change again at the same time.
_SETTLED_SECONDS = 2


class UntilChanged(Generic[ParsedT]):
    """Holds the last result."""

    def __init__(self) -> None:
        self._held: tuple[Hashable, ParsedT] | None = None

    def get(
        self, options: Hashable, paths: Sequence[Path], parse: Callable[[], ParsedT]
    ) -> ParsedT:
        """Return what `parse` does, which depends on nothing but the options and the files."""
        stamps, held = tuple(map(_stamp, paths)), self._held
        if None in stamps:
            return parse()
        if not held or held[0] != (options, stamps):
            held = self._held = (options, stamps), parse()
        return held[1]


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Return what differs after any change to a file, or None if nothing is sure to."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:  # until it is opened, NFS may give old attributes
            found = os.fstat(file.fileno())
    except OSError:
        return None
    if time.time() - found.st_mtime < _SETTLED_SECONDS:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
