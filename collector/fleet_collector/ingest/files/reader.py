"""Turning a file's lines into checked rows."""

import math
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fleet_collector.ingest.files import formats
from fleet_collector.ingest.files.blocks import Block, CellError, Cells, Lookup
from fleet_collector.ingest.files.cells import Numbers, Times
from fleet_collector.ingest.files.logs import devices_in_turn
from fleet_collector.ingest.files.records import FIGURES, FileDevice, FileRows, Labels, Options
from fleet_core.errors import InputError
from fleet_core.labels import Labels as OwnLabels
from fleet_core.labels import check_labels, column_key, fold_labels
from fleet_core.text import plural
from fleet_cost.catalogue import Catalogue
from fleet_cost.columns import Ints
from fleet_cost.sheets.numbers import is_unknown

_NAMES = ("host", "device", "uuid", *Labels._fields[:-2])
_OF_A_JOB = ("workload", "job_id", "label_job", "workload_label_job")
_MESSAGE = re.compile(r"[A-Za-z]\S* \S+ \S")  # a tool's complaint, in place of a line's readings
_INDEX = re.compile(r"(?:(?:gpu|tpu|nvidia|cuda|accel|neuron|card)[ :_-]?)?(\d{1,4})(?:[.,]0+)?")
# The columns of numbers, in the order of FileRows, each with the most that can be believed.
_HIGHEST = {
    "utilization_pct": 100,
    "power_watts": 20_000,
    "memory_used_mib": 2**24,
    "memory_total_mib": 2**24,
    "host_watts": 1_000_000,
    **dict.fromkeys(formats.COUNTS, math.inf),
}
_RECORDS_AT_ONCE = 5000
_LINES_SHOWING_TURNS = 500
_MAX_LABEL_SETS = 1_000_000

# A row's place in `Reader._numbered`, and the number of its Labels without any job.
_Identity = tuple[int, int]


def _with_job(labels: OwnLabels, name: str) -> OwnLabels:
    return tuple(sorted((dict(labels) | {"job": name}).items())) if name else labels


class Reader:
    """Reads one file. Iterate over it once."""

    def __init__(
        self, path: Path, name: str, catalogue: Catalogue, options: Options, now: float
    ) -> None:
        self._options = options
        self.format, self.sheet = formats.open_sheet(path, name, options)
        self._places = self.sheet.header.places
        self._label_keys = self._read_label_keys()
        names = [name for name in (*_NAMES, *self._label_keys) if name in self._places]
        # These can be new in every few rows, so they are read apart from the rest.
        self._job_names = [name for name in names if name in _OF_A_JOB]
        self._names = [name for name in names if name not in _OF_A_JOB]
        self._jobless: dict[int, Labels] = {}
        self._named: dict[tuple[Any, ...], int] = {}
        self.hosts: dict[str, int] = {}
        self._nominal_mib: list[float] = []  # the catalogue's memory, by device
        self._numbered = array("q")  # the numbers of each identity's host and device
        self._by_names = Lookup(self._number_names)
        self.failures: list[int] = []  # the lines of a log that hold a message
        self.devices: dict[FileDevice, int] = {}
        self.labels: dict[Labels, int] = {}
        self._catalogue = catalogue
        self._is_log = self.format != formats.TELEMETRY
        self._times = Times(self.sheet, "time", options.zone, now=now, in_order=self._is_log)
        self._numbers = {
            figure: Numbers(self.sheet, figure, high=high, whole=figure in formats.COUNTS)
            for figure, high in _HIGHEST.items()
            if figure in self._places
        }
        self._identities: dict[tuple[str, ...], _Identity] = {}
        # For a log without indexes: how it lists its devices, and each host's latest line.
        self._round: tuple[int, float] | None = None
        self._turns: dict[str, tuple[int, int]] = {}
        self._takes_turns = not self._places.keys() & {"device", "uuid"}
        if self._takes_turns:
            self._names.append("device")

    def _read_label_keys(self) -> dict[str, tuple[bool, str]]:
        """Return each column of labels: whether they are a workload's own, and their key."""
        try:
            keys = {
                name: (name.startswith("workload_"), key)
                for name in self._places
                if (key := column_key(name.removeprefix("workload_")))
            }
            check_labels({key: "" for own, key in keys.values() if own}, most=math.inf)
            check_labels(
                {key: "" for own, key in keys.values() if not own} | {**self._options.labels},
                most=math.inf,
            )
        except InputError as error:
            raise self.sheet.error(self.sheet.header.line or 1, str(error)) from None
        return keys

    def has(self, figure: str) -> bool:
        """Tell whether the file has a column of the telemetry CSV, or its equivalent."""
        return figure in self._places

    @property
    def figures(self) -> list[str]:
        """The FIGURES that the file has."""
        columns = (name for name in _HIGHEST if name != "memory_total_mib")
        return [name for name, column in zip(FIGURES, columns, strict=True) if self.has(column)]

    def __iter__(self) -> Iterator[tuple[Ints, FileRows]]:
        """Yield some rows at a time, after the numbers of their hosts."""
        for block in self._blocks():
            try:
                yield self._convert(block)
            except CellError as error:
                raise self._first_fault(block, error) from None
        for numbers in self._numbers.values():
            numbers.finish()
        if self._times.assumed_utc:
            self.sheet.warn(
                "times have no offset and were read as UTC; if they are local, pass --tz"
            )

    def _first_fault(self, block: Block, error: CellError) -> InputError:
        """Return a column's first fault, unless an earlier row has one in a later column."""
        try:
            with suppress(InputError):
                if error.row:
                    self._convert(block.before(error.row))
        except CellError as earlier:
            return self._first_fault(block, earlier)
        return self.sheet.fault(int(block.lines[error.row]), *error.args)

    def _blocks(self) -> Iterator[Block]:
        header = self.sheet.header
        width = max(self._places.values()) + 1 if header.groups else header.width
        message = ""
        cut_short: tuple[int, InputError] | None = None  # which only a log's last line may be
        for piece in self.sheet.blocks(partial(Block.split, self.sheet)):
            if isinstance(piece, Block):
                if cut_short:
                    raise cut_short[1]
                yield piece
                continue
            whole = []
            try:
                for line, cells in piece:
                    if cut_short:
                        raise cut_short[1]
                    if len(cells) >= width:
                        whole.append((line, cells))
                    elif self._is_log and _MESSAGE.match(cells[-1]):
                        self.failures.append(line)
                        message = message or cells[-1].strip()[:100]
                    else:
                        found = f"{plural(len(cells), 'cell')} under {width} column names"
                        cut_short = line, self.sheet.error(line, f"{found}; complete or remove it")
                    if len(whole) >= _RECORDS_AT_ONCE:
                        yield Block.of(self.sheet, whole)
                        whole = []
            except InputError as error:
                if whole and not self._takes_turns:  # a fault in a cell above it comes first
                    yield Block.of(self.sheet, whole)
                raise cut_short[1] if cut_short else error from None
            if whole:
                yield Block.of(self.sheet, whole)
        if cut_short:
            if not self._is_log:
                raise cut_short[1]
            self.sheet.warn("skipped, as the log ends in the middle of it", cut_short[0])
        if self.failures:
            said = f"{plural(len(self.failures), 'line')} without readings skipped"
            self.sheet.warn(f"{message!r}; {said}, and their time is unobserved", self.failures[0])

    def _in_turn(self, hosts: Sequence[str], starts: Sequence[int]) -> Iterator[str]:
        """Yield the indexes of lines that have none."""
        if not self._round:
            stated = self._options.devices
            first = islice(zip(hosts, starts, strict=True), _LINES_SHOWING_TURNS)
            times = [start for host, start in first if host == hosts[0]]
            self._round = devices_in_turn(times, stated)
            if not self._round:
                raise InputError(
                    f"{self.sheet.name}: has no device index or uuid; "
                    "pass --devices with the number of devices that it lists in turn"
                )
            if self._round[0] != stated:
                shown = plural(self._round[0], "device")
                self.sheet.warn(f"no column names the device, and the times show {shown} in turn")
        count, pause = self._round
        for host, start in zip(hosts, starts, strict=True):
            turn, before = self._turns.get(host, (-1, start))
            turn = 0 if abs(start - before) > pause else (turn + 1) % count
            self._turns[host] = turn, start
            yield str(turn)

    def _convert(self, block: Block) -> tuple[Ints, FileRows]:
        cells, size = dict(block.cells), len(block)
        starts = self._times.read(cells["time"])
        if self._takes_turns:
            named = list(map(cells["host"].text, range(size))) if "host" in cells else [""] * size
            cells["device"] = Cells.of(list(self._in_turn(named, starts.tolist())))
        names = [cells[name] for name in (*self._names, *self._job_names)]
        found = self._by_names.of(names).astype(np.int64)
        hosts, devices = (
            np.frombuffer(self._numbered, np.int64).reshape(-1, 2).take(found >> 24, 0).T
        )
        labels = found & 2**24 - 1
        unknown = np.full(size, math.nan)
        percent, watts, used_mib, total_mib, *others = (
            self._numbers[figure].read(cells[figure], block.lines) if figure in cells else unknown
            for figure in _HIGHEST
        )
        memory = used_mib / np.where(total_mib > 0, total_mib, np.take(self._nominal_mib, devices))
        place = starts, devices, labels, block.lines, np.ones(size, np.int64)
        return hosts, FileRows(*place, percent / 100, watts, memory, *others)

    def _number_names(self, *cells: str) -> int:
        """Return a row's place in `_numbered`, above 24 bits for the number of its Labels."""
        names, of_job = cells[: len(self._names)], cells[len(self._names) :]
        if not (identity := self._identities.get(names)):
            identity = self._identities[names] = self._identify(names)
        place, labels = identity
        if of_job:
            key = (labels, *of_job)
            labels = self._named[key] if key in self._named else self._name(key)
        return place << 24 | labels

    def _check_room(self) -> None:
        if max(len(self._identities), len(self._named)) >= _MAX_LABEL_SETS:
            cause = f"makes over {_MAX_LABEL_SETS:,} sets of labels; split the file"
            raise CellError("the row", "", cause)

    def _name(self, key: tuple[Any, ...]) -> int:
        """Return the number of some Labels once they have the cells of a workload or a job."""
        self._check_room()
        labels = self._jobless[key[0]]
        given = dict(zip(self._job_names, map(self._text, self._job_names, key[1:]), strict=True))
        workload, job_id, of_host, own = [given.get(name, "") for name in _OF_A_JOB]
        labels = Labels(
            *labels[:4],
            workload or own or of_host or (job_id and "job"),
            *labels[5:-3],
            job_id,
            _with_job(labels.labels, of_host),
            _with_job(labels.workload_labels, own),
        )
        number = self._named[key] = self.labels.setdefault(labels, len(self.labels))
        return number

    def _identify(self, cells: tuple[str, ...]) -> _Identity:
        self._check_room()
        given = dict.fromkeys(_NAMES, "") | dict(zip(self._names, cells, strict=True))
        names = {name: self._text(name, cell) for name, cell in given.items()}
        tags: dict[bool, dict[str, str]] = {False: {**self._options.labels}, True: {}}
        for name, (own, key) in self._label_keys.items():
            if value := names.pop(name, ""):
                tags[own][key] = value
        hosts, workloads = map(fold_labels, tags.values())
        host, label, uuid = names.pop("host"), names.pop("device"), names.pop("uuid")
        needed = {"host": host, "device": label or uuid, "accelerator": names["accelerator"]}
        for name, value in needed.items():
            if not value:
                raise CellError(name, "", "has no value; fill it in")
        names["purpose"] = names["purpose"].lower()
        if names["purpose"] not in ("", "inference", "training"):
            raise CellError("purpose", names["purpose"], "is neither inference nor training")
        chip = self._catalogue.find(names["accelerator"])
        index = _INDEX.fullmatch(label.lower())
        device = FileDevice(
            int(index[1]) if index else None,
            uuid or (None if index else label),
            chip.name if chip else names["accelerator"].casefold(),
        )
        labels = Labels(**names, labels=hosts, workload_labels=workloads)
        number = self.labels.setdefault(labels, len(self.labels))
        self._jobless[number] = labels
        if device not in self.devices:
            self.devices[device] = len(self.devices)
            self._nominal_mib.append(chip.memory_gb * 1024 if chip and chip.memory_gb else math.nan)
        self._numbered.extend((self.hosts.setdefault(host, len(self.hosts)), self.devices[device]))
        return len(self._numbered) // 2 - 1, number

    def _text(self, name: str, cell: str) -> str:
        try:
            text = self.sheet.text(cell)
        except InputError as error:
            raise CellError(name, cell, error) from None
        if self._is_log and is_unknown(text):
            text = ""
        given = name in ("host", "accelerator", "site", "team")
        return text or (getattr(self._options, name) if given else "")
