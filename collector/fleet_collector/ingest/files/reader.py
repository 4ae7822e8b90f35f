"""Turning a file's lines into checked Records."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fleet_collector.ingest.files import formats
from fleet_collector.ingest.files.cells import CellError, Numbers, Times
from fleet_collector.ingest.files.records import Device, Labels, Options, Record
from fleet_core.errors import InputError
from fleet_core.text import plural
from fleet_cost.catalogue import Catalogue
from fleet_cost.sheets.numbers import is_unknown

_NAMES = ("host", "device", "uuid", *Labels._fields)
_INDEX = re.compile(r"(?:(?:gpu|tpu|nvidia|cuda|accel|neuron|card)[ :_-]?)?(\d{1,4})(?:[.,]0+)?")
# The columns of numbers, in a Record's order, each with the most that can be believed.
_HIGHEST = {
    "utilization_pct": 100,
    "power_watts": 20_000,
    "memory_used_mib": 2**24,
    "memory_total_mib": 2**24,
    "host_watts": 1_000_000,
    **dict.fromkeys(formats.COUNTS, 10**15),
}
_ROWS_AT_ONCE = 500
_MAX_LABEL_SETS = 1_000_000

# A row's host, its numbers for the Device and the Labels, and the catalogue's memory in MiB.
_Identity = tuple[str, int, int, float | None]
_Chunk = list[tuple[int, list[str]]]


class Reader:
    """Reads one file. Iterate over it once."""

    def __init__(
        self, path: Path, name: str, catalogue: Catalogue, options: Options, now: float
    ) -> None:
        self.format, self.sheet, self._columns = formats.open_sheet(path, name, options)
        self.devices: dict[Device, int] = {}
        self.labels: dict[Labels, int] = {}
        self._catalogue = catalogue
        self._known_names = catalogue.names()
        self._options = options
        self._is_log = self.format == formats.NVIDIA_SMI
        self._times = Times(
            self.sheet, self._columns["time"], options.zone, now=now, in_order=self._is_log
        )
        self._numbers = {
            figure: Numbers(
                self.sheet, column, high=_HIGHEST[figure], whole=figure in formats.COUNTS
            )
            for figure, column in self._columns.items()
            if figure in _HIGHEST
        }
        self._identities: dict[tuple[str, ...], _Identity] = {}
        # The indexes of a log that has none, and lists its GPUs in turn.
        self._turns = itertools.cycle(map(str, range(options.devices or 1)))

    def has(self, figure: str) -> bool:
        """Tell whether the file has a column of the telemetry CSV, or its equivalent."""
        return figure in self._columns

    def __iter__(self) -> Iterator[tuple[list[str], list[Record]]]:
        """Yield some rows at a time: their hosts, and their Records."""
        source = self._whole_records()
        while chunk := list(itertools.islice(source, _ROWS_AT_ONCE)):
            try:
                yield self._convert(chunk)
            except CellError:
                self._refuse_first_fault(chunk)
                raise
        if self._times.assumed_utc:
            self.sheet.warn(
                "times have no offset and were read as UTC; if they are local, pass --tz"
            )

    def _refuse_first_fault(self, chunk: _Chunk) -> None:
        for row in chunk:
            try:
                self._convert([row])
            except CellError as error:
                raise self.sheet.fault(row[0], *error.args) from None

    def _whole_records(self) -> Iterator[tuple[int, list[str]]]:
        width = self.sheet.header.width
        records = self.sheet.records()
        for record in records:
            line, cells = record
            if len(cells) >= width:
                yield record
            elif self._is_log and next(records, None) is None:
                self.sheet.warn("skipped, as the log ends in the middle of it", line)
            else:
                found = plural(len(cells), "cell")
                raise self.sheet.error(
                    line, f"{found} under {width} column names; complete or remove it"
                )

    def _convert(self, chunk: _Chunk) -> tuple[list[str], list[Record]]:
        """Work a column at a time, which is several times as fast as a row at a time."""
        lines, rows = zip(*chunk, strict=True)
        table, places = list(zip(*rows, strict=False)), self.sheet.header.places
        cells: dict[str, Sequence[str]] = {
            figure: table[places[column]] for figure, column in self._columns.items()
        }
        if not cells.keys() & {"device", "uuid"}:
            cells["device"] = list(itertools.islice(self._turns, len(chunk)))
        starts = self._times.read(cells["time"])
        names = zip(*(cells.get(name, [""] * len(chunk)) for name in _NAMES), strict=True)
        known = self._identities
        identities = [
            known.get(each) or known.setdefault(each, self._identify(each)) for each in names
        ]
        hosts, devices, labels, nominal_mib = zip(*identities, strict=True)
        unknown = [None] * len(chunk)
        percent, watts, used_mib, total_mib, *others = (
            self._numbers[figure].read(cells[figure]) if figure in cells else unknown
            for figure in _HIGHEST
        )
        utilization = [None if each is None else each / 100 for each in percent]
        memory = [
            used / size if used is not None and (size := total or nominal) else None
            for used, total, nominal in zip(used_mib, total_mib, nominal_mib, strict=True)
        ]
        figures = (starts, devices, labels, lines, utilization, watts, memory, *others)
        return list(hosts), list(map(Record, *figures))

    def _identify(self, cells: tuple[str, ...]) -> _Identity:
        if len(self._identities) >= _MAX_LABEL_SETS:
            cause = f"makes over {_MAX_LABEL_SETS:,} sets of labels; split the file"
            raise CellError("the row", "", cause)
        names = {name: self._text(name, cell) for name, cell in zip(_NAMES, cells, strict=True)}
        host, label, uuid = names.pop("host"), names.pop("device"), names.pop("uuid")
        needed = {"host": host, "device": label or uuid, "accelerator": names["accelerator"]}
        for name, value in needed.items():
            if not value:
                raise CellError(self._columns.get(name, name), "", "has no value; fill it in")
        names["purpose"] = names["purpose"].lower()
        if names["purpose"] not in ("", "inference", "training"):
            raise CellError("purpose", names["purpose"], "is neither inference nor training")
        chip = self._catalogue.find(names["accelerator"])
        if chip and names["accelerator"].casefold() not in self._known_names:
            names["accelerator"] = chip.name
        index = _INDEX.fullmatch(label.lower())
        device = Device(
            int(index[1]) if index else None,
            uuid or (None if index else label),
            chip.name if chip else names["accelerator"].casefold(),
        )
        return (
            host,
            self.devices.setdefault(device, len(self.devices)),
            self.labels.setdefault(Labels(**names), len(self.labels)),
            chip.memory_gb * 1024 if chip and chip.memory_gb else None,
        )

    def _text(self, name: str, cell: str) -> str:
        try:
            text = self.sheet.text(cell)
        except InputError as error:
            raise CellError(self._columns[name], cell, error) from None
        if self._is_log and is_unknown(text):
            text = ""
        given = name in ("host", "accelerator", "site", "team")
        return text or (getattr(self._options, name) if given else "")
