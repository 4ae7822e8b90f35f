"""Opening the ledger, its transactions, and its small tables."""

import contextlib
import functools
import sqlite3
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import msgspec

from fleet_collector.ledger import files, schema
from fleet_collector.ledger.archive.reading import Archive
from fleet_collector.ledger.devices import Devices
from fleet_collector.ledger.upgrade import lock_for_upgrade, upgrade
from fleet_core import database
from fleet_cost.invoices.adoption import Adoption
from fleet_cost.jobs import Job
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import Terms
from fleet_cost.usage import Account, Labels, Series

LabelsT = TypeVar("LabelsT", Series, Account, Job)
ResultT = TypeVar("ResultT")

_MAX_REMEMBERED = 16
_MAX_CACHED_LABELS = 500_000
_MAX_CACHED_JOBS = 50_000
_MAX_CACHED_TERMS = 8
_MAX_MODELS = 100_000
_RELEASED_PAGES = 8192  # at once

_decode_labels = functools.lru_cache(1024)(msgspec.json.Decoder(Labels).decode)


def _columns(labels: Series | Account | Job) -> list[object]:
    return [msgspec.json.encode(v).decode() if isinstance(v, tuple) else v for v in labels]


class Interned(Generic[LabelsT]):
    """A table that numbers sets of labels. Rows never change, so they are cached."""

    def __init__(
        self,
        db: sqlite3.Connection,
        table: str,
        kind: type[LabelsT],
        cached: int = _MAX_CACHED_LABELS,
        archived: Callable[[int], list[tuple[Any, ...]]] = lambda _: [],
    ) -> None:
        """`archived` returns a row that has left the table, among others near it."""
        self._archived = archived
        self._nearby: dict[int, tuple[Any, ...]] = {}
        self._cached = cached
        self._db = db
        self._table = table
        self._kind: type[LabelsT] = kind
        self._match = " AND ".join(f"{field} = ?" for field in kind._fields)
        self._encoded = [at for at, name in enumerate(kind._fields) if name.endswith("labels")]
        self._ids: dict[LabelsT, int] = {}
        self._rows: dict[int, LabelsT] = {}

    def find(self, labels: LabelsT) -> int | None:
        """Return the id of a set of labels, if it has one."""
        if (known := self._ids.get(labels)) is not None:
            return known
        query = f"SELECT id FROM {self._table} WHERE {self._match}"
        row = self._db.execute(query, _columns(labels)).fetchone()
        return self._remember(row[0], labels) if row else None

    def id(self, labels: LabelsT) -> int:
        """Return the id of a set of labels, adding it if it is new."""
        if (known := self.find(labels)) is not None:
            return known
        insert = f"INSERT INTO {self._table} VALUES (NULL, {schema.placeholders(len(labels))})"
        return self._remember(self._db.execute(insert, _columns(labels)).lastrowid or 0, labels)

    def __getitem__(self, number: int) -> LabelsT:
        if (labels := self._rows.get(number)) is None:
            query = f"SELECT * FROM {self._table} WHERE id = ?"
            row = self._db.execute(query, (number,)).fetchone()
            if not row and number not in self._nearby:
                self._nearby = {each[0]: each for each in self._archived(number)}
            (labels,) = self._decoded([row or self._nearby[number]]).values()
        return labels

    def many(self, numbers: list[int]) -> list[LabelsT]:
        """Return the sets of labels that have some ids."""
        held = self._rows
        if not (missing := [number for number in numbers if number not in held]):
            return [held[number] for number in numbers]
        query = f"SELECT * FROM {self._table} WHERE id {schema.LISTED}"
        rows = self._db.execute(query, (msgspec.json.encode(missing).decode(),))
        found = self._decoded(rows)
        return [found.get(number) or self[number] for number in numbers]

    def count(self) -> int:
        """Return how many sets of labels the table holds."""
        return int(self._db.execute(f"SELECT count(*) FROM {self._table}").fetchone()[0])

    def everything(self) -> dict[int, LabelsT]:
        """Return every set of labels, by its id."""
        if self.count() == len(self._rows):
            return dict(self._rows)
        return self._decoded(self._db.execute(f"SELECT * FROM {self._table}"))

    def _decoded(self, rows: Iterable[tuple[Any, ...]]) -> dict[int, LabelsT]:
        """Return some rows of the table by id, and cache them."""
        if not (columns := list(zip(*rows, strict=True))):
            return {}
        numbers, *fields = columns
        for at in self._encoded:
            fields[at] = tuple(map(_decode_labels, fields[at]))
        made = map(functools.partial(tuple.__new__, self._kind), zip(*fields, strict=True))
        found: dict[int, LabelsT] = dict(zip(numbers, made, strict=True))
        if len(self._rows) + len(found) > self._cached:
            self.forget()
        self._rows.update(found)
        self._ids.update(zip(found.values(), found, strict=True))
        return found

    def forget(self) -> None:
        """Empty the cache."""
        self._ids.clear()
        self._rows.clear()

    def _remember(self, number: int, labels: LabelsT) -> int:
        if len(self._ids) >= self._cached:
            self.forget()
        self._ids[labels] = number
        self._rows[number] = labels
        return number


class Ledger:
    """One connection to a ledger. The modules beside this one read and write through it."""

    def __init__(
        self,
        db: sqlite3.Connection,
        clock: Callable[[], float],
        state_dir: Path,
        *,
        writable: bool = False,
    ) -> None:
        """The archive is in `state_dir`. Only the ledger that lies there is `writable`."""
        self.db = db
        self.archive = Archive(db, state_dir, writable=writable)
        self.clock = clock
        self.series = Interned(db, "series", Series)
        self.accounts = Interned(db, "accounts", Account)
        self.jobs = Interned(db, "jobs", Job, _MAX_CACHED_JOBS, self.archive.jobs_near)
        self.devices = Devices(db)
        self.adoptions: dict[bytes, Adoption] = {}  # by digest; a cache for `invoices`
        self._remembered: dict[str, dict[Hashable, Any]] | None = None
        self._tariffs: dict[int, Tariffs] = {}
        self._models: dict[str, str] = {}

    @classmethod
    def open(
        cls, state_dir: Path, clock: Callable[[], float] = time.time, *, locked: bool = False
    ) -> Self:
        """Open a ledger for writing, creating or upgrading it as needed.

        An upgrade takes the collector's lock, unless the caller has `locked` the folder itself.
        """
        with files.explained(state_dir / schema.FILE), contextlib.ExitStack() as stack:
            state_dir.mkdir(parents=True, exist_ok=True)
            db = database.connect(state_dir / schema.FILE)
            if not locked and 0 < _version(db) < len(schema.STEPS):
                stack.enter_context(lock_for_upgrade(state_dir))
            upgrade(db, state_dir)
        db.execute("PRAGMA cache_size = -65536")
        # Each commit rewrites the same hot pages, which a later checkpoint copies only once.
        db.execute("PRAGMA wal_autocheckpoint = 12000")
        # Debian's SQLite would write each point that leaves the outbox a second time, as zeros.
        db.execute("PRAGMA secure_delete = FAST")
        return cls(db, clock, state_dir, writable=True)

    @classmethod
    def read(cls, state_dir: Path, clock: Callable[[], float] = time.time) -> Self:
        """Open a ledger without changing it. One that does not exist yet reads as empty."""
        with files.explained(path := state_dir / schema.FILE):
            if path.exists():
                if _version(db := database.connect(path, read_only=True)) == len(schema.STEPS):
                    return cls(db, clock, state_dir)
                db.close()
        return cls.copy(state_dir, clock)

    @classmethod
    def copy(cls, state_dir: Path | None, clock: Callable[[], float] = time.time) -> Self:
        """Open a private copy of a ledger in today's format, or else an empty one."""
        db = sqlite3.connect("", isolation_level=None)
        path = (state_dir or Path()) / schema.FILE
        with files.explained(path):
            if state_dir and path.exists():
                with contextlib.closing(database.connect(path, read_only=True)) as stored:
                    _version(stored)
                    stored.backup(db)
            upgrade(db, None)
        return cls(db, clock, path.parent)

    def size(self) -> int:
        """Return the bytes in use."""
        pages, free, page = (
            self.db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((pages - free) * page)

    def release_space(self) -> bool:
        """Give some free pages back to the file system, keeping enough for the outbox's churn.

        Return whether it gave any.
        """
        (free,) = self.db.execute("PRAGMA freelist_count").fetchone()
        if free > 4 * _RELEASED_PAGES:
            self.db.executescript(f"PRAGMA incremental_vacuum({_RELEASED_PAGES})")
        return bool(self.db.execute("PRAGMA freelist_count").fetchone()[0] < free)

    @functools.cached_property
    def merged_days(self) -> set[int]:
        """The starts of the days that the first release merged into one period each."""
        query = f"SELECT start FROM periods WHERE seconds > {schema.PERIOD}"
        return {start for (start,) in self.db.execute(query)}

    def skip_syncing(self) -> None:
        """Commit without waiting for the disk, for a ledger of made-up data."""
        self.db.execute("PRAGMA synchronous = OFF")

    def close(self) -> None:
        """Close the connection."""
        self.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Commit the block whole or not at all."""
        self._remembered = None
        try:
            with database.transaction(self.db):
                yield
        except BaseException:
            # Ids that were handed out inside the transaction are gone with it.
            self.series.forget()
            self.accounts.forget()
            self.jobs.forget()
            self.devices.forget()
            self._tariffs.clear()
            self._models.clear()
            raise

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """See one state of the ledger throughout the block."""
        if self.db.in_transaction:
            yield
            return
        self._remembered = {}
        try:
            with database.transaction(self.db, write=False):
                yield
        finally:
            self._remembered = None

    def once(self, kind: str, compute: Callable[[], ResultT], key: Hashable = None) -> ResultT:
        """Return what `compute` does. Inside `reading`, each kind's latest results are kept."""
        if self._remembered is None:
            return compute()
        held = self._remembered.setdefault(kind, {})
        result: ResultT = held.pop(key) if key in held else compute()
        held[key] = result
        if len(held) > _MAX_REMEMBERED:
            del held[next(iter(held))]
        return result

    def get(self, key: str, default: Any = None) -> Any:
        """Return a value from the `meta` table."""
        row = self.db.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
        return row[0] if row else default

    def put(self, key: str, value: str | float | bytes) -> None:
        """Set a value in the `meta` table."""
        self.db.execute("REPLACE INTO meta VALUES (?, ?)", (key, value))

    def count(self, amounts: Mapping[str, float]) -> None:
        """Add to lifetime counters."""
        self.db.executemany(
            "INSERT INTO counters VALUES (?, ?) "
            "ON CONFLICT DO UPDATE SET value = value + excluded.value",
            amounts.items(),
        )

    def counters(self) -> dict[str, float]:
        """Return the lifetime counters."""
        return dict(self.db.execute("SELECT name, value FROM counters ORDER BY name"))

    def spelling(self, model: str) -> str:
        """Return a model's name as it was first seen: some frontends change its letter case."""
        if (known := self._models.get(model)) is None:
            folded = model.casefold()
            room = f"NOT EXISTS (SELECT 1 FROM models WHERE rowid = {_MAX_MODELS})"
            self.db.execute(
                f"INSERT OR IGNORE INTO models SELECT ?, ? WHERE {room}", (folded, model)
            )
            query = "SELECT spelling FROM models WHERE folded = ?"
            (known,) = self.db.execute(query, (folded,)).fetchone() or (model,)
            if len(self._models) < _MAX_MODELS:
                self._models[model] = known
        return known

    def tariffs(self, terms_id: int | None = None) -> Tariffs:
        """Return the tariffs under some stored Terms, by default the current ones."""
        number: int = self.get("terms", 0) if terms_id is None else terms_id
        if number not in self._tariffs:
            if len(self._tariffs) >= _MAX_CACHED_TERMS:
                del self._tariffs[min(self._tariffs)]
            row = self.db.execute("SELECT json FROM terms WHERE id = ?", (number,)).fetchone()
            self._tariffs[number] = _tariffs_under(row[0] if row else b"{}")
        return self._tariffs[number]


def let_others_write() -> None:
    """Pause between transactions. SQLite has no queue: a waiting writer must find the lock free."""
    time.sleep(0.03)


@functools.lru_cache(_MAX_CACHED_TERMS)
def _tariffs_under(terms: bytes) -> Tariffs:
    """Connections share these, since each remembers what it has looked up."""
    return Tariffs(msgspec.json.decode(terms, type=Terms))


def _version(db: sqlite3.Connection) -> int:
    return database.stored_version(db, "ledger", len(schema.STEPS))
