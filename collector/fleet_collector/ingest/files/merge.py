"""Booking a checked file's rows as facts, in transactions short enough for intake to wait out."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from fleet_collector.ingest.booking import Booking
from fleet_collector.ingest.files.inventory import check_names, device_names, take_inventory
from fleet_collector.ingest.files.stretches import Stretch, stretches
from fleet_collector.ingest.files.telemetry import Progress, Telemetry, quiet
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger, let_others_write
from fleet_cost.columns import groups, integers
from fleet_cost.facts import Fact
from fleet_cost.folding import excess_names, without_job_name
from fleet_cost.jobs import Job
from fleet_cost.usage import Series

_ROWS_PER_STRETCH = 20_000
_ROWS_PER_TRANSACTION = 80_000
_ROWS_LIKE_A_PERIOD = 10  # each period that a stretch touches takes as long to write


@dataclass
class FileOutcome:
    """What a file added. Seconds are device-seconds, except those of silences."""

    booked_s: float = 0.0
    already_held_s: float = 0.0
    gaps_billed_s: float = 0.0
    silences: int = 0
    silent_host_s: float = 0.0
    longest_silence_s: float = 0.0
    folded_names: int = 0


def book_file(
    telemetry: Telemetry,
    ledger: Ledger,
    batch: int,
    progress: Progress = quiet,
    name_limit: float = math.inf,
) -> FileOutcome:
    """Book a file under a batch. Raises InputError if its devices cannot be told apart."""
    merger = _Merger(telemetry, ledger, batch, name_limit)
    rows, done = sum(survey.rows for survey in telemetry.hosts.values()), 0
    for group in _transactions(merger.prepare()):
        if done:
            let_others_write()
        merger.commit(group)
        done += sum(len(stretch.facts) for stretch in group)
        progress("booking", done / rows)
    return merger.outcome


def _transactions(prepared: Iterable[Stretch]) -> Iterator[list[Stretch]]:
    group: list[Stretch] = []
    work = 0.0
    for stretch in prepared:
        group.append(stretch)
        rows = stretch.facts
        length_ms = rows.end_ms[-1] - rows.start_ms[0] if rows else 0
        work += len(rows) + _ROWS_LIKE_A_PERIOD * (len(stretch.gaps) + length_ms / 1000 / PERIOD)
        if work >= _ROWS_PER_TRANSACTION:
            yield group
            group, work = [], 0
    if group:
        yield group


class _Merger:
    """Turns rows into facts, books them, and keeps the score."""

    def __init__(self, telemetry: Telemetry, ledger: Ledger, batch: int, name_limit: float) -> None:
        self._telemetry = telemetry
        self._ledger = ledger
        self._batch = batch
        self._serving = {labels for host in telemetry.hosts.values() for labels in host.serving}
        self._names = [(each.workload, each.label("job")) for each in telemetry.labels]
        seconds: dict[tuple[str, str], float] = defaultdict(float)
        for host in telemetry.hosts.values():
            for number, rows in host.rows_by_labels.items():
                seconds[self._names[number]] += rows * telemetry.interval_ms / 1000
        seconds.pop(("", ""), None)
        self._folded = excess_names(seconds, name_limit)
        self.outcome = FileOutcome(folded_names=len(self._folded))

    def prepare(self) -> Iterator[Stretch]:
        telemetry = self._telemetry
        for host, survey in telemetry.hosts.items():
            inventory = take_inventory(telemetry, host)
            with self._ledger.reading():
                check_names(telemetry, self._ledger, host, inventory)
            periods_a_row = telemetry.interval_ms / 1000 / PERIOD / len(survey.first)
            size = _ROWS_PER_STRETCH / (1 + _ROWS_LIKE_A_PERIOD * periods_a_row)
            yield from stretches(telemetry, host, inventory, max(1, round(size)))

    def commit(self, group: list[Stretch]) -> None:
        with self._ledger.writing():
            booking = Booking(self._ledger, self._batch)
            for stretch in group:
                self._book(booking, stretch)
            booking.flush()

    def _book(self, booking: Booking, stretch: Stretch) -> None:
        host, outcome = stretch.host, self.outcome
        names = device_names(self._telemetry, host)
        ids = {number: self._ledger.devices.id(name) for number, name in names.items()}
        facts, sizes = stretch.facts, stretch.host_devices()
        first, kind = groups(facts.series, sizes)
        kinds = list(zip(facts.series[first].tolist(), sizes[first].tolist(), strict=True))
        series = integers([self._ledger.series.id(self._series(host, *each)) for each in kinds])
        jobs = integers([self._job(labels) or 0 for labels, _ in kinds])
        devices = np.zeros(max(ids) + 1, np.int64)
        devices[list(ids)] = list(ids.values())
        facts = replace(facts, series=series[kind], device=devices[facts.device], job=jobs[kind])
        booked = booking.book_columns(host, facts)
        outcome.booked_s += booked.won_s
        outcome.already_held_s += booked.lost_s

        gaps: dict[Series, list[Fact]] = defaultdict(list)
        for device, labels, size, start, end in stretch.gaps:
            nobody = self._series(host, labels, size)._replace(
                workload="", workload_team="", workload_labels=(), model="", purpose=""
            )
            gaps[nobody].append(Fact(start, end, ids[device], (end - start) / 1000))
        outcome.gaps_billed_s += booking.book(host, list(gaps.items()), gap=True).won_s
        for start, end in stretch.silences:
            outcome.silences += 1
            outcome.silent_host_s += (end - start) / 1000
            outcome.longest_silence_s = max(outcome.longest_silence_s, (end - start) / 1000)

    def _job(self, number: int) -> int | None:
        """Return the id of some rows' job. A workload is one if the books lack its name."""
        labels, (workload, name) = self._telemetry.labels[number], self._names[number]
        if not (labels.job_id or name or (workload, name) in self._folded):
            return None
        whose = labels.label("namespace"), labels.label("user")
        return self._ledger.jobs.id(
            Job("", labels.job_id or name or workload, name, workload, *whose)
        )

    def _series(self, host: str, number: int, host_devices: int) -> Series:
        labels = self._telemetry.labels[number]
        serves = labels.model and number in self._serving
        series = Series(
            host,
            labels.site,
            labels.rack,
            labels.team,
            labels.accelerator,
            host_devices,
            workload=labels.workload,
            model=labels.model and self._ledger.spelling(labels.model),
            purpose=labels.purpose or ("inference" if serves else ""),
            imported=True,
            workload_team=labels.workload_team,
            labels=labels.labels,
            workload_labels=labels.workload_labels,
        )
        return without_job_name(series) if self._names[number] in self._folded else series
