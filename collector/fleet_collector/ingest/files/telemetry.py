"""A whole file, checked and put in order. Nothing here touches the ledger."""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from fleet_collector.ingest.files import formats
from fleet_collector.ingest.files.cells import MAX_AHEAD
from fleet_collector.ingest.files.logs import with_failed_rounds
from fleet_collector.ingest.files.reader import Reader
from fleet_collector.ingest.files.records import FileRows, Options
from fleet_collector.ingest.files.staging import Staging
from fleet_collector.ingest.files.survey import (
    ClashError,
    HostSurvey,
    clash_error,
    distinct,
    infer_interval,
    spell,
    survey_host,
)
from fleet_collector.ingest.files.timeline import FOREVER_MS, HostStretch, windows
from fleet_core.errors import InputError
from fleet_core.messages import MAX_INTERVAL_SECONDS
from fleet_core.text import plural
from fleet_core.units import HOUR
from fleet_cost.catalogue import Catalogue
from fleet_cost.sheets.header import likeliest

# Told a step's name and the fraction of it that is done.
Progress = Callable[[str, float], None]

_MAX_HOST_DEVICES = 2048
_ROWS_AT_ONCE = 20_000
# How much later than the interval a device's next row may come without leaving a gap.
# nvidia-smi sleeps between rounds, so the time that its queries take adds to each step.
_JITTER = {formats.TELEMETRY: 0.1, formats.NVIDIA_SMI: 0.5, formats.AMD_SMI: 0.5}


def quiet(step: str, done: float) -> None:
    """Show no progress."""


class Telemetry:
    """A file that has passed every check. Get one from `open_telemetry`."""

    def __init__(
        self, reader: Reader, staging: Staging, options: Options, progress: Progress, now: float
    ) -> None:
        self._sheet = reader.sheet
        self._staging = staging
        self._numbers = reader.hosts
        self._failures = reader.failures
        self.name = reader.sheet.name
        self.format = reader.format
        self.options = options
        self.jitter = _JITTER[reader.format]
        self.devices = list(reader.devices)  # by FileRows.device
        self.labels = list(reader.labels)  # by FileRows.labels
        self.hosts = self._survey(progress)
        self.interval_ms = round((options.interval or 0) * 1000) or infer_interval(
            self.name, self.hosts, self.jitter
        )
        surveys = self.hosts.values()
        self.since = min(r.start_ms for each in surveys for r in each.first.values()) / 1000
        self.until = (max(max(each.last_ms.values()) for each in surveys) + self.interval_ms) / 1000
        self._horizon_ms = FOREVER_MS
        if self.until > now + HOUR:
            self.until = now + MAX_AHEAD + 1
            self._horizon_ms = round(self.until * 1000)
            self._sheet.warn("the last rows run into the future, which is left for a later import")
        self._note_doubts(reader)

    @property
    def warnings(self) -> list[str]:
        """Doubts that did not stop the reading."""
        return self._sheet.warnings

    def rows(self, host: str, size: int = _ROWS_AT_ONCE) -> Iterator[FileRows]:
        """Yield a host's distinct rows in order, about `size` at a time."""
        staged = self._staging.in_order(self._numbers[host], size)
        parts = (distinct(part, self.labels) for part in staged)
        if not self._failures:
            return parts
        longest_ms = self.interval_ms * (1 + self.jitter)
        return with_failed_rounds(parts, self._failures, self.interval_ms, longest_ms)

    def windows(self, host: str, size: int) -> Iterator[HostStretch]:
        """Yield a host's facts in order, about `size` at a time."""
        parts = self.rows(host, size)
        return windows(parts, self.interval_ms, self.jitter, -(-size // 2), self._horizon_ms)

    def _survey(self, progress: Progress) -> dict[str, HostSurvey]:
        names = sorted(self._numbers)
        if not names:
            raise InputError(f"{self.name}: has a header but no rows; there is nothing to import")
        hosts = {}
        for done, host in enumerate(names):
            progress("checking", done / len(names))
            try:
                parts = self._staging.in_order(self._numbers[host], _ROWS_AT_ONCE)
                hosts[host] = survey_host(parts, self.labels, self.jitter)
            except ClashError as clash:
                device = self.devices[clash.args[0].device]
                raise clash_error(self._sheet, host, device, *clash.args) from None
            self._check_identities(host, hosts[host])
        return hosts

    def _check_identities(self, host: str, found: HostSurvey) -> None:
        """Refuse a device that is two things at once. One after the other is a replacement."""
        if len(found.first) > _MAX_HOST_DEVICES:
            raise InputError(
                f"{self.name}: {host} has {len(found.first):,} devices, and the limit is "
                f"{_MAX_HOST_DEVICES:,}; check the host and device columns"
            )
        latest: dict[object, int] = {}
        for number, first in found.first.items():
            device = self.devices[number]
            for key in {device.number, device.uuid} - {None}:
                other = latest.get(key)
                if other is not None and found.last_ms[other] >= first.start_ms:
                    raise self._sheet.error(
                        first.line,
                        f"device {key} of {host} has another accelerator or id than on line "
                        f"{found.first[other].line}, over the same time; correct either",
                    )
                latest[key] = number

    def _note_doubts(self, reader: Reader) -> None:
        warn = self._sheet.warn
        steps = sorted(each.pace.usual_ms for each in self.hosts.values() if each.pace)
        usual = steps[len(steps) // 2] if steps else self.interval_ms
        apart = (
            f"rows are usually {spell(usual)} apart, but --interval is {spell(self.interval_ms)}"
        )
        if usual > self.interval_ms * (1 + self.jitter):
            warn(f"{apart}, so the time between them is a gap")
        elif usual * (1 + self.jitter) < self.interval_ms:
            warn(f"{apart}, so each ends where the next begins")
        if not reader.has("utilization_pct"):
            said = "there is no utilization, so all of the time is unobserved"
            if unused := self._sheet.header.ignored:
                heading = likeliest(self._sheet.columns["utilization_pct"], unused)
                fix = self.options.layout.how_to_map(heading, "utilization_pct")
                said += f"; if a column holds it, {fix}"
            warn(said)
        elif 0 < max(each.peak_utilization for each in self.hosts.values()) <= 0.01:
            warn("utilization never exceeds 1%; it is read as a percentage, not a fraction")
        if uncounted := sum(each.uncounted for each in self.hosts.values()):
            warn(
                f"output_tokens is empty in {plural(uncounted, 'row')} of quarter hours that have "
                "counts; that time is in the serving cost, so cost per token may read high"
            )


@contextmanager
def open_telemetry(
    path: Path, catalogue: Catalogue, options: Options, progress: Progress = quiet, name: str = ""
) -> Iterator[Telemetry]:
    """Read and check a telemetry CSV or an nvidia-smi log; `-` is stdin. Raises InputError."""
    if options.interval is not None and not 0.001 <= options.interval <= MAX_INTERVAL_SECONDS:
        raise InputError("--interval must be from 1ms to 7d")
    now = time.time()
    with ExitStack() as stack:
        path, own_name = stack.enter_context(on_disk(path))
        reader = Reader(path, name or own_name, catalogue, options, now)
        staging = stack.enter_context(closing(Staging(reader.figures)))
        size = path.stat().st_size or 1
        for hosts, rows in reader:
            staging.add(hosts, rows)
            progress("reading", (reader.sheet.position() or size) / size)
        staging.flush()
        yield Telemetry(reader, staging, options, progress, now)


@contextmanager
def on_disk(path: Path) -> Iterator[tuple[Path, str]]:
    """Yield a file that can be read more than once, and what to call it; `-` is stdin."""
    name = "stdin" if str(path) == "-" else str(path)
    if str(path) == "-" or path.is_fifo():
        with tempfile.TemporaryDirectory() as folder:
            yield _spool(path, Path(folder)), name
    else:
        yield path, name


def _spool(pipe: Path, folder: Path) -> Path:
    """Copy a pipe to a file, as an ambiguous cell is settled by reading the file again."""
    copy = folder / "input"
    try:
        with (
            copy.open("wb") as target,
            sys.stdin.buffer if str(pipe) == "-" else pipe.open("rb") as source,
        ):
            shutil.copyfileobj(source, target)
    except OSError as error:
        raise InputError(f"cannot copy {pipe} to {folder}: {error.strerror}") from None
    return copy
