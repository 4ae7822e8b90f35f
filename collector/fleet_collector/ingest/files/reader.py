"""Turning a file's lines into checked Records."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fleet_collector.ingest.files import formats
from fleet_collector.ingest.files.cells import CellError, Numbers, Times
from fleet_collector.ingest.files.logs import devices_in_turn
from fleet_collector.ingest.files.records import FileDevice, FileRecord, Labels, Options
from fleet_core.errors import InputError
from fleet_core.labels import Labels as OwnLabels
from fleet_core.labels import check_labels, column_key, fold_labels
from fleet_core.text import plural
from fleet_cost.catalogue import Catalogue
from fleet_cost.sheets.numbers import is_unknown

_NAMES = ("host", "device", "uuid", *Labels._fields[:-2])
_OF_A_JOB = ("workload", "job_id", "label_job", "workload_label_job")
_MESSAGE = re.compile(r"[A-Za-z]\S* \S+ \S")  # a tool's complaint, in place of a line's readings
_INDEX = re.compile(r"(?:(?:gpu|tpu|nvidia|cuda|accel|neuron|card)[ :_-]?)?(\d{1,4})(?:[.,]0+)?")
# The columns of numbers, in a Record's order, each with the most that can be believed.
_HIGHEST = {
    "utilization_pct": 100,
    "power_watts": 20_000,
    "memory_used_mib": 2**24,
    "memory_total_mib": 2**24,
    "host_watts": 1_000_000,
    **dict.fromkeys(formats.COUNTS, math.inf),
}
_ROWS_AT_ONCE = 500
_MAX_LABEL_SETS = 1_000_000

# A row's host, its numbers for the Device and the Labels, and the catalogue's memory in MiB.
_Identity = tuple[str, int, int, float | None]
_Chunk = list[tuple[int, list[str]]]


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
        if not self._places.keys() & {"device", "uuid"}:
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

    def __iter__(self) -> Iterator[tuple[list[str], list[FileRecord]]]:
        """Yield some rows at a time: their hosts, and their Records."""
        source = self._whole_records()
        while chunk := list(itertools.islice(source, _ROWS_AT_ONCE)):
            try:
                yield self._convert(chunk)
            except CellError:
                self._refuse_first_fault(chunk)
                raise
        for numbers in self._numbers.values():
            numbers.finish()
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
        header = self.sheet.header
        width = max(self._places.values()) + 1 if header.groups else header.width
        records = self.sheet.records()
        first = ""
        for record in records:
            line, cells = record
            if len(cells) >= width:
                yield record
            elif self._is_log and _MESSAGE.match(cells[-1]):
                self.failures.append(line)
                first = first or cells[-1].strip()[:100]
            elif self._is_log and next(records, None) is None:
                self.sheet.warn("skipped, as the log ends in the middle of it", line)
            else:
                found = plural(len(cells), "cell")
                raise self.sheet.error(
                    line, f"{found} under {width} column names; complete or remove it"
                )
        if self.failures:
            said = f"{plural(len(self.failures), 'line')} without readings skipped"
            self.sheet.warn(f"{first!r}; {said}, and their time is unobserved", self.failures[0])

    def _in_turn(self, hosts: Sequence[str], starts: Sequence[int]) -> Iterator[str]:
        """Yield the indexes of lines that have none."""
        if not self._round:
            stated = self._options.devices
            times = [start for host, start in zip(hosts, starts, strict=True) if host == hosts[0]]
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

    def _convert(self, chunk: _Chunk) -> tuple[list[str], list[FileRecord]]:
        """Work a column at a time, which is several times as fast as a row at a time."""
        lines, rows = zip(*chunk, strict=True)
        table = list(zip(*rows, strict=False))
        cells: dict[str, Sequence[str]] = {name: table[at] for name, at in self._places.items()}
        starts = self._times.read(cells["time"])
        if not cells.keys() & {"device", "uuid"}:
            cells["device"] = list(self._in_turn(cells.get("host", [""] * len(chunk)), starts))
        names = zip(*(cells[name] for name in self._names), strict=True)
        known = self._identities
        identities = [
            known.get(each) or known.setdefault(each, self._identify(each)) for each in names
        ]
        hosts, devices, labels, nominal_mib = zip(*identities, strict=True)
        if self._job_names:
            keys, named = (
                zip(labels, *(cells[name] for name in self._job_names), strict=True),
                self._named,
            )
            labels = tuple([named[key] if key in named else self._name(key) for key in keys])
        unknown = [None] * len(chunk)
        percent, watts, used_mib, total_mib, *others = (
            self._numbers[figure].read(cells[figure], lines) if figure in cells else unknown
            for figure in _HIGHEST
        )
        utilization = [None if each is None else each / 100 for each in percent]
        memory = [
            used / size if used is not None and (size := total or nominal) else None
            for used, total, nominal in zip(used_mib, total_mib, nominal_mib, strict=True)
        ]
        figures = (starts, devices, labels, lines, utilization, watts, memory, *others)
        return list(hosts), list(map(FileRecord, *figures))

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
        return (
            host,
            self.devices.setdefault(device, len(self.devices)),
            number,
            chip.memory_gb * 1024 if chip and chip.memory_gb else None,
        )

    def _text(self, name: str, cell: str) -> str:
        try:
            text = self.sheet.text(cell)
        except InputError as error:
            raise CellError(name, cell, error) from None
        if self._is_log and is_unknown(text):
            text = ""
        given = name in ("host", "accelerator", "site", "team")
        return text or (getattr(self._options, name) if given else "")
