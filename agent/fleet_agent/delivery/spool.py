"""The samples that await acknowledgement.

Which samples are held is known in memory, and the file is written behind that in a thread. So
neither a slow disk nor a full one holds up sampling or the handling of acknowledgements.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from fleet_agent.delivery.store import Contents, DamageError, DiskError, Entry, Key, Run, Store
from fleet_agent.threads import Lane
from fleet_core.logs import Throttle, get_logger
from fleet_core.ranges import Ranges

log = get_logger(__name__)

MEMORY_BYTES = 4 * 2**20


class Spool:
    """A bounded store of samples. `dropped` counts what it lost, by cause."""

    def __init__(self, folder: Path, max_seconds: float, max_bytes: int) -> None:
        self.dropped: Counter[str] = Counter()
        self.problem: str | None = None
        self._store = Store(folder, max_seconds, max_bytes)
        self._lane = Lane("spool")
        self._held: dict[str, Ranges] = {}
        self._done: dict[str, Ranges] = {}  # released, but perhaps still in the file
        self._unwritten: dict[Key, Entry] = {}
        self._unwritten_bytes = 0
        self._new: list[Key] = []  # not held until a write has been tried
        self._state = b""
        self._indexed = False
        self._added = asyncio.Event()
        self._throttle = Throttle()

    def __len__(self) -> int:
        return sum(seqs.size for seqs in self._held.values())

    def __contains__(self, key: Key) -> bool:
        return self._held.get(key.epoch, Ranges()).holds(key.seq)

    def holds_epoch(self, epoch: str) -> bool:
        """Tell whether any sample of `epoch` is held."""
        return epoch in self._held

    def awaits(self, key: Key) -> bool:
        """Tell whether a sample that was added is still held, or about to be."""
        return key in self or key in self._unwritten

    def oldest(self, epoch: str) -> int:
        """Return the lowest sequence held of an epoch that has one."""
        return self._held[epoch][0][0]

    def newest(self) -> Key | None:
        """Return the last sample held."""
        return next((Key(e, seqs[-1][1] - 1) for e, seqs in reversed(self._held.items())), None)

    def keys_after(self, cursor: Key | None) -> Iterator[Key]:
        """Yield the held samples from after `cursor`, and then again from the oldest."""
        epochs = list(self._held)
        if cursor and cursor.epoch in self._held:
            yield from self._keys(cursor.epoch, cursor.seq + 1)
            at = epochs.index(cursor.epoch) + 1
            epochs = epochs[at:] + epochs[:at]
        for epoch in epochs:
            yield from self._keys(epoch, 0)

    def _keys(self, epoch: str, first: int) -> Iterator[Key]:
        for low, end in list(self._held[epoch]):
            yield from (Key(epoch, seq) for seq in range(max(low, first), end))

    async def open(self) -> Contents:
        """Read the file's index. A file that is corrupt or out of reach counts as empty."""
        try:
            contents = await self._lane.call(self._store.read_contents)
        except (DamageError, DiskError) as error:
            self._note(error)
            return Contents([], None, current=False)
        self._indexed = True
        for epoch, low, high in contents.runs:
            self._held.setdefault(epoch, Ranges()).add(low, high + 1)
        return contents

    def add(self, entry: Entry, state: bytes) -> None:
        """Queue a sample, and the agent's state after it, for one commit."""
        self._unwritten[entry.key] = entry
        self._unwritten_bytes += len(entry.payload)
        self._new.append(entry.key)
        self._state = state
        while self._unwritten_bytes > MEMORY_BYTES:
            self.drop(oldest := next(iter(self._unwritten)), "spool_unwritable")
            self._forget(oldest)
        self._added.set()

    async def keep_writing(self, on_ready: Callable[[Key], None]) -> None:
        """Commit samples as they are added, and then call `on_ready` for each, until cancelled."""
        while True:
            await self._added.wait()
            self._added.clear()
            for key in await self.flush():
                on_ready(key)

    async def flush(self) -> list[Key]:
        """Try to bring the file up to date. Return the samples that may now be sent."""
        if not self._indexed:
            await self.open()
        entries, new = list(self._unwritten.values()), list(self._new)
        done = [Run(e, low, end - 1) for e, seqs in self._done.items() for low, end in seqs]
        evicted = await self._write(entries, self._state, done) if self._indexed else None
        if evicted is None:
            # Deleting alone may succeed, and make room for the next try.
            await self._lane.call(self._store.unseal)
            if done and self._indexed:
                await self._write([], b"", done)
        del self._new[: len(new)]  # only now, so that a cancelled call leaves them to the next
        for key in new:
            if key in self._unwritten:
                self._hold(key)
        if evicted is not None:
            self.problem = None
            for entry in entries:
                self._forget(entry.key)
            for key in filter(self.__contains__, evicted):
                self.drop(key, "spool_overflow")
        return [key for key in new if key in self]

    async def read(self, key: Key) -> bytes | None:
        """Return a payload, or None if it cannot be read now."""
        if entry := self._unwritten.get(key):
            return entry.payload
        try:
            payload = await self._lane.call(self._store.read, key)
        except (DamageError, DiskError) as error:
            self._note(error)
            return None
        if payload is None and key in self:
            self.drop(key, "spool_corrupt")
        return payload

    def release(self, epoch: str, low: int, high: int) -> None:
        """Let go of samples. They leave the file with the next commit."""
        if (held := self._held.get(epoch)) is None:
            return
        for span in held.take(low, high + 1):
            self._done.setdefault(epoch, Ranges()).add(*span)
        if not held:
            del self._held[epoch]
        for key in [k for k in self._unwritten if self._done.get(k.epoch, Ranges()).holds(k.seq)]:
            self._forget(key)

    def drop(self, key: Key, cause: str, detail: str = "") -> None:
        """Give up on a sample, and count it."""
        self.release(key.epoch, key.seq, key.seq)
        self.dropped[cause] += 1
        if self._throttle.allows(cause):
            log.error("sample dropped", cause=cause, detail=detail, total=self.dropped[cause])

    async def close(self) -> None:
        """Write what is outstanding and close the file."""
        await self.flush()
        if self._unwritten:
            log.error("samples lost at exit", cause=self.problem, count=len(self._unwritten))
        await self._lane.call(self._store.close)
        self._lane.close()

    async def _write(self, entries: list[Entry], state: bytes, done: list[Run]) -> list[Key] | None:
        try:
            evicted = await self._lane.call(self._store.write, entries, state, done)
        except (DamageError, DiskError) as error:
            self._note(error)
            return None
        for epoch, low, high in done:
            self._done.get(epoch, Ranges()).take(low, high + 1)
        self._done = {epoch: seqs for epoch, seqs in self._done.items() if seqs}
        return evicted

    def _hold(self, key: Key) -> None:
        self._held.setdefault(key.epoch, Ranges()).add(key.seq, key.seq + 1)

    def _forget(self, key: Key) -> None:
        if entry := self._unwritten.pop(key, None):
            self._unwritten_bytes -= len(entry.payload)

    def _note(self, error: DamageError | DiskError) -> None:
        path = self._store.path
        if isinstance(error, DiskError):
            self.problem = f"cannot use {path}: {error}; samples wait in memory, so check the disk"
            return
        before, kept = len(self), [key for key in self._unwritten if key in self]
        self._held = {}
        for key in kept:
            self._hold(key)
        self.dropped += {"spool_files_corrupt": 1, "spool_corrupt": before - len(kept)}
        log.error(
            "corrupt spool moved aside",
            to=f"{path}.corrupt",
            error=str(error),
            samples_lost=before - len(kept) if self._indexed else "unknown",
        )
