"""Reading what Slurm's `sacct` prints, with --parsable2, --parsable or --json."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from fleet_collector.ingest.files.cells import MAX_AHEAD
from fleet_collector.ingest.files.records import Options
from fleet_core.errors import InputError
from fleet_core.messages import MAX_LABEL_LENGTH
from fleet_core.slurm import expand, without_run
from fleet_core.units import DAY, HOUR
from fleet_cost.jobs import Job
from fleet_cost.sheets.limits import ANY_SIZE, Limits
from fleet_cost.sheets.sheet import first_lines, open_text

FORMAT = "sacct"
COMMAND = (
    "SLURM_TIME_FORMAT=%s sacct --allusers --allocations --duplicates --parsable2 "
    "--format=JobID,JobIDRaw,JobName,User,Account,State,Start,End,Elapsed,NodeList,AllocTRES"
)

_LONGEST_JOB = 2 * 366 * DAY
_MAX_DEVICES = 2048  # on one node
_MAX_NODE_HOURS = 10**8  # of a file; each job counts as an hour or more
_MAX_JSON_MIB = 1024  # it is read whole
_FREE_TEXT = {"jobname", "comment", "admincomment", "submitline", "constraints", "workdir"}
_NO_TIME = ("", "unknown", "none", "0")
_ELAPSED = re.compile(r"(?:(\d{1,4})-)?(?:(\d{1,4}):)?(\d\d?):(\d\d)")
_GRES = re.compile(r"gres/(gpu|shard)(?::([^=,]+))?=(\d{1,9})(?:,|$)")
_MIG = re.compile(r"(\d)g\.\d+gb")


class SlurmRun(NamedTuple):
    """One run of a job that had GPUs. A job that is requeued has several."""

    job: Job
    account: str
    start_ms: int
    end_ms: int
    nodes: list[str]
    devices: float  # on each node
    kind: str  # of GPU, if Slurm says


class _Entry(NamedTuple):
    job_id: str
    alias: str
    name: str
    user: str
    account: str
    state: str
    start: float | None
    end: float | None
    nodes: str
    tres: str


class _Number(Struct):
    """How Slurm writes some numbers from release 23.02 on."""

    set: bool = True
    number: int = 0


class _Times(Struct):
    start: int | _Number | None = None
    end: int | _Number | None = None
    elapsed: int | _Number | None = None


class _Array(Struct):
    job_id: int = 0
    task_id: int | _Number | None = None


class _Resource(Struct):
    type: str
    name: str | None = None
    count: int | None = None


class _Resources(Struct):
    allocated: list[_Resource] = []


class _State(Struct):
    current: str | list[str] = ""


class _JsonJob(Struct):
    job_id: int
    time: _Times
    tres: _Resources
    name: str | None = None
    user: str | None = None
    account: str | None = None
    nodes: str | None = None
    state: _State = msgspec.field(default_factory=_State)
    array: _Array = msgspec.field(default_factory=_Array)


class _Document(Struct):
    jobs: list[_JsonJob]
    errors: list[dict[str, object]] = []


def is_sacct(path: Path, options: Options) -> bool:
    """Tell whether a file is to be read as `sacct` output."""
    try:
        lines = [options.fields] if options.fields else first_lines(path, options.layout)
    except InputError:
        return False  # the reader of other files says why
    return "".join(lines).lstrip().startswith("{") or any(map(_is_header, lines))


def _is_header(line: str) -> bool:
    words = set(re.findall(r"\w+", line.lower()))
    slurms = words & {"jobname", "alloctres", "nodelist", "alloccpus"}
    return bool(words & {"jobid", "jobidraw"} and slurms and not words & {"time", "timestamp"})


class Accounting:
    """A whole file, checked. `skipped` counts the jobs that are left out, by the reason."""

    def __init__(self, path: Path, name: str, options: Options, now: float) -> None:
        self._options, self._now = options, now
        self.skipped: Counter[str] = Counter()
        self.assumed_utc = False
        self.runs: list[SlurmRun] = []
        self._place, self._node_hours = "", 0.0
        try:
            is_json = "".join(first_lines(path, options.layout)).lstrip().startswith("{")
            limits = Limits(_MAX_JSON_MIB, line_mib=None) if is_json else ANY_SIZE
            with open_text(path, options.layout, limits) as (_, text):
                for entry in self._from_json(text.read()) if is_json else self._from_lines(text):
                    self._take(entry)
        except (InputError, csv.Error) as error:
            raise InputError(f"{name}: {self._place}{error}") from None
        if not self.runs:
            raise InputError(
                f"{name}: no job in it ran with a GPU. Check sacct's --starttime and --allusers, "
                "and that slurm.conf has AccountingStorageTRES=gres/gpu"
            )

    def _from_json(self, text: str) -> Iterator[_Entry]:
        try:
            document = msgspec.json.decode(text, type=_Document)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"is not the whole output of sacct --json ({error})") from None
        if document.errors:
            raise InputError(f"sacct failed, so jobs may be missing: {document.errors[0]}"[:400])
        for job in document.jobs:
            self._place = f"job {job.job_id}: "
            start, end, elapsed = map(_number, msgspec.structs.astuple(job.time))
            task, state = _number(job.array.task_id), job.state.current
            yield _Entry(
                str(job.job_id),
                f"{job.array.job_id}_{task}" if job.array.job_id and task is not None else "",
                job.name or "",
                job.user or "",
                job.account or "",
                state if isinstance(state, str) else " ".join(state),
                start or None,
                end or (start and start + (elapsed or 0)),
                job.nodes or "",
                ",".join(f"{r.type}/{r.name}={r.count}" for r in job.tres.allocated),
            )

    def _from_lines(self, text: Iterable[str]) -> Iterator[_Entry]:
        names: list[str] = []
        mark = "|"
        if fields := self._options.fields:
            names = _columns([name.partition("%")[0] for name in fields.split(",")])
        for number, line in enumerate(text, 1):
            self._place, line = f"line {number}: ", line.rstrip("\r\n")
            if _is_header(line) and not re.search(r"\d\d", line):
                mark = next((each for each in "|;\t," if each in line), "")
                if not mark:
                    raise InputError(f"columns of fixed width cut names short; run: {COMMAND}")
                names = _columns(_split(line, mark))
            elif names and line.strip(f" {mark}"):
                row = dict(zip(names, _aligned(_split(line, mark), names, mark), strict=True))
                if "." not in (row.get("jobid") or row.get("jobidraw", "")):  # else it is a step
                    yield self._entry(row)

    def _entry(self, row: dict[str, str]) -> _Entry:
        shown, raw = row.get("jobid", ""), row.get("jobidraw", "")
        elapsed = _elapsed(row.get("elapsedraw") or row.get("elapsed", ""))
        starts, ends = self._moments(row["start"]), self._moments(row.get("end", ""))
        start = starts[0] if starts else None
        end = start + elapsed if start and elapsed is not None else None
        if starts and ends:  # the elapsed time tells the two runs of a repeated hour apart
            pairs = product(starts, ends)
            start, end = min(pairs, key=lambda pair: abs(pair[1] - pair[0] - (elapsed or 0)))
        if not re.match(r"\d", raw or shown):
            raise InputError(f"{(raw or shown)[:60]!r} is not a job's id; run: {COMMAND}")
        return _Entry(
            raw or shown,
            shown if "_" in shown or "+" in shown else "",
            row.get("jobname", ""),
            row.get("user", ""),
            row.get("account", ""),
            row.get("state", ""),
            start,
            end,
            row["nodelist"],
            row["alloctres"],
        )

    def _moments(self, cell: str) -> list[float]:
        """Return the Unix times that a cell can mean."""
        if cell.lower() in _NO_TIME:
            return []
        try:
            if cell.isdecimal():
                return [float(cell)]
            moment = datetime.fromisoformat(cell)
            self.assumed_utc |= not (moment.tzinfo or self._options.zone)
            zone = moment.tzinfo or self._options.zone or UTC
            return [moment.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1)]
        except (ValueError, OverflowError):
            raise InputError(f"{cell[:60]!r} is not a time; run: {COMMAND}") from None

    def _take(self, entry: _Entry) -> None:
        start, end = entry.start, entry.end
        granted = _GRES.findall(entry.tres)
        typed = {kind: int(n) for gres, kind, n in granted if gres == "gpu" and kind}
        plain = sum(int(n) for gres, kind, n in granted if gres == "gpu" and not kind)
        devices = sum(n * _part(kind) for kind, n in typed.items())
        devices += max(0, plain - sum(typed.values()))
        if not devices:
            shards = any(gres == "shard" for gres, _, _ in granted)
            self.skipped["shards" if shards else "no_gpu"] += 1
            return
        if start is None or end is None or end == start:
            self.skipped["no_time"] += 1
            return
        if end > self._now + MAX_AHEAD:
            raise InputError("ends in the future; pass --tz if times are local")
        if start < 0:
            raise InputError("starts before 1970; correct or remove it")
        if not 0 < end - start <= _LONGEST_JOB:
            raise InputError("ends before it starts, or years after; correct or remove it")
        nodes = list(dict.fromkeys(expand(entry.nodes)))
        if not nodes or " " in entry.nodes or devices > _MAX_DEVICES * len(nodes):
            raise InputError(f"{entry.nodes[:60]!r} cannot be the nodes of {devices:g} GPUs")
        self._node_hours += len(nodes) * max(1, (end - start) / HOUR)
        if self._node_hours > _MAX_NODE_HOURS:
            raise InputError(f"over {_MAX_NODE_HOURS:,} node-hours; import a month at a time")
        name, user, account, number, alias = (
            text[:MAX_LABEL_LENGTH]
            for text in (entry.name, entry.user, entry.account, entry.job_id, entry.alias)
        )
        kind = max(typed, key=typed.__getitem__, default="")[:MAX_LABEL_LENGTH]
        outcome = entry.state.partition(" ")[0].lower()[:MAX_LABEL_LENGTH]
        job = Job(
            "slurm", number, name, without_run(name) or "slurm", user=user,
            slice=mig[0] if (mig := _MIG.search(kind)) else "",
            alias=alias, outcome="" if outcome in ("running", "suspended") else outcome,
        )  # fmt: skip
        times = round(start * 1000), round(end * 1000)
        kind = _MIG.sub("", kind).strip("_-")
        self.runs.append(SlurmRun(job, account, *times, nodes, devices / len(nodes), kind))


def _part(kind: str) -> float:
    """Return the part of a card that one GRES of a type is."""
    mig = _MIG.search(kind)
    return int(mig[1]) / (4 if "a30" in kind.lower() else 7) if mig else 1.0


def _number(value: int | _Number | None) -> int | None:
    return (value.number if value.set else None) if isinstance(value, _Number) else value


def _elapsed(cell: str) -> int | None:
    if match := _ELAPSED.fullmatch(cell):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return int(cell) if cell.isdecimal() and len(cell) < 10 else None


def _split(line: str, mark: str) -> list[str]:
    """Slurm quotes nothing, but a spreadsheet that saved the file does."""
    cells = line.split(mark) if mark == "|" else next(csv.reader([line], delimiter=mark))
    return [cell.strip() for cell in cells]


def _columns(headings: list[str]) -> list[str]:
    names = [heading.strip().lower() for heading in headings]
    missing = [name for name in ("Start", "NodeList", "AllocTRES") if name.lower() not in names]
    missing += ["End"] * ({"end", "elapsed", "elapsedraw"}.isdisjoint(names))
    if missing:
        raise InputError(f"there is no {' or '.join(missing)} column; run: {COMMAND}")
    return names


def _aligned(cells: list[str], names: list[str], mark: str) -> list[str]:
    """Return a cell for each column. Slurm does not escape the mark in a job's name."""
    extra = len(cells) - len(names)
    if extra < 0 or (extra and _FREE_TEXT.intersection(names) != {"jobname"}):
        raise InputError(f"{len(cells)} cells under {len(names)} column names; use sacct --json")
    at = names.index("jobname") if extra else 0
    return [*cells[:at], mark.join(cells[at : at + extra + 1]), *cells[at + extra + 1 :]]
