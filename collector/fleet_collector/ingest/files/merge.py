"""Booking a checked file, in transactions short enough for a running collector to wait out."""

import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fleet_collector.ingest.files import ranges
from fleet_collector.ingest.files.batches import Batch, batches, entries_of
from fleet_collector.ingest.files.inventory import correct_sizes, take_inventory
from fleet_collector.ingest.files.ranges import Ranges
from fleet_collector.ingest.files.sums import cut
from fleet_collector.ingest.files.telemetry import Progress, Telemetry, quiet
from fleet_collector.ingest.files.timeline import START
from fleet_collector.ledger import books, coverage, periods, repricing, streams
from fleet_collector.ledger.booking import Booking
from fleet_collector.ledger.coverage import Source
from fleet_collector.ledger.devices import HostDevices
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from fleet_core.units import format_time
from fleet_cost.catalogue import Catalogue
from fleet_cost.terms import Terms
from fleet_cost.usage import Series

_ROWS_PER_BATCH = 10_000
# A transaction ends once it has this many rows, or this many things to write.
_ROWS_PER_TRANSACTION = 30_000
_WRITES_PER_TRANSACTION = 2_000


@dataclass
class Outcome:
    """What an import changed. Seconds are device-seconds, except those of silences."""

    booked_s: float = 0.0
    already_held_s: float = 0.0
    gaps_billed_s: float = 0.0
    silences: int = 0
    silent_host_s: float = 0.0
    longest_silence_s: float = 0.0
    warnings: list[str] = field(default_factory=list)


def book(
    telemetry: Telemetry,
    ledger: Ledger,
    terms: Terms,
    catalogue: Catalogue,
    progress: Progress = quiet,
) -> Outcome:
    """Book the time that the ledger lacks, and price it. A refusal comes before any change.

    Each transaction books usage together with its coverage, so an import that is stopped can be
    run again.
    """
    with ledger.reading():
        inventories = {host: take_inventory(telemetry, ledger, host) for host in telemetry.hosts}
    merger = _Merger(telemetry, ledger)
    prepared = (
        batch
        for host, inventory in inventories.items()
        for batch in batches(telemetry, host, inventory, _ROWS_PER_BATCH)
    )
    rows, done = sum(survey.rows for survey in telemetry.hosts.values()), 0
    try:
        books.adopt(ledger, terms)
        for host, inventory in inventories.items():
            correct_sizes(ledger, host, inventory)
        for group in _transactions(prepared):
            if done:
                books.let_others_write()
            merger.commit(group)
            done += sum(len(batch.records) for batch in group)
            progress("booking", done / rows)
        progress("pricing", 0)
        books.settle(ledger)
    except sqlite3.OperationalError as error:
        raise InputError(
            f"cannot write the ledger ({error}); put that right and import the file again, "
            "which adds only what is missing"
        ) from None
    merger.outcome.warnings += _doubts(telemetry, ledger, terms, catalogue)
    return merger.outcome


def _transactions(prepared: Iterable[Batch]) -> Iterator[list[Batch]]:
    group: list[Batch] = []
    rows = writes = 0
    for batch in prepared:
        group.append(batch)
        rows += len(batch.records)
        writes += len(batch.entries) + len(batch.gaps) + sum(map(len, batch.covered.values()))
        if rows >= _ROWS_PER_TRANSACTION or writes >= _WRITES_PER_TRANSACTION:
            yield group
            group, rows, writes = [], 0, 0
    if group:
        yield group


def _doubts(
    telemetry: Telemetry, ledger: Ledger, terms: Terms, catalogue: Catalogue
) -> Iterator[str]:
    for name in sorted({labels.accelerator for labels in telemetry.labels}):
        if name.casefold() not in terms.names:
            yield f"{name!r} is not in the catalogue or the price tables{catalogue.hint(name)}"
    since, until = periods.floor(telemetry.since), periods.ceiling(telemetry.until)
    if (stale := repricing.stale_since(ledger, terms, since, until)) is not None:
        yield (
            "some of this time was first booked under other tables, and keeps their prices; "
            f"to apply today's, run: fleetctl reprice --since {format_time(stale)}"
        )


class _Merger:
    """Writes batches, and keeps the score."""

    def __init__(self, telemetry: Telemetry, ledger: Ledger) -> None:
        self._telemetry = telemetry
        self._ledger = ledger
        self._serving = {labels for host in telemetry.hosts.values() for labels in host.serving}
        self.outcome = Outcome()

    def commit(self, group: list[Batch]) -> None:
        with self._ledger.writing():
            booking = Booking(self._ledger)
            for batch in group:
                self._book(booking, batch)
            booking.flush()

    def _book(self, booking: Booking, batch: Batch) -> None:
        ledger, outcome = self._ledger, self.outcome
        end = max((spans[-1][1] for spans in batch.covered.values()), default=0)
        if any(s.run and s.run.start_ms < end for s in streams.load(ledger, batch.host)):
            streams.take_over(ledger, batch.host)
        ids = self._ids(batch)
        won: dict[int, Ranges] = {}
        for device, spans in batch.covered.items():
            own, *twins = ids[device]
            free = ranges.minus(spans, self._held(twins, spans, Source.IMPORTED))
            won[device] = [r for span in free for r in booking.claim(own, *span, Source.IMPORTED)]
            outcome.booked_s += ranges.length(won[device]) / 1000
            outcome.already_held_s += (ranges.length(spans) - ranges.length(won[device])) / 1000
        entries = batch.entries
        if won != batch.covered:
            live = {n: self._held(ids[n], spans, Source.LIVE) for n, spans in batch.covered.items()}
            new = [
                part
                for r in batch.records
                if (parts := ranges.clip(won[r.device], r.start_ms, r.end_ms))
                for part in cut(
                    r, parts, by_live=bool(ranges.clip(live[r.device], r.start_ms, r.end_ms))
                )
            ]
            entries = entries_of(sorted(new, key=START), batch.inventory)
        for entry in entries:
            series = self._series(batch.host, entry.labels, entry.host_devices)
            booking.add(ledger.series.id(series), entry.usage, entry.start_ms, entry.end_ms)
        self._bill_gaps(booking, batch, ids)

    def _ids(self, batch: Batch) -> dict[int, list[int]]:
        """Return each device's id in the ledger, then those of other cards that had its index."""
        known = HostDevices(self._ledger, batch.host)
        ids = {}
        for number, first in self._telemetry.hosts[batch.host].first.items():
            index, uuid, _ = self._telemetry.devices[number]
            own = known.id(uuid, index, self._telemetry.labels[first.labels].accelerator)
            twins = [row.id for row in known.known if not uuid and row.number == index]
            ids[number] = [own, *(twin for twin in twins if twin != own)]
        return ids

    def _held(self, devices: list[int], spans: Ranges, least: Source) -> Ranges:
        found = (
            coverage.held(self._ledger.db, each, spans[0][0], spans[-1][1]) for each in devices
        )
        return ranges.union(sorted(s[:2] for held in found for s in held if s.source >= least))

    def _bill_gaps(self, booking: Booking, batch: Batch, ids: dict[int, list[int]]) -> None:
        outcome = self.outcome
        for gap in batch.gaps:
            series = self._series(batch.host, gap.labels, gap.host_devices)
            nobody = series._replace(workload="", model="", purpose="")
            own, *twins = ids[gap.device]
            spans = [(gap.start_ms, gap.end_ms)]
            for span in ranges.minus(spans, self._held(twins, spans, Source.GAP)):
                outcome.gaps_billed_s += booking.bill_gap(own, nobody, *span) / 1000
        for start, end in batch.silences:
            outcome.silences += 1
            outcome.silent_host_s += (end - start) / 1000
            outcome.longest_silence_s = max(outcome.longest_silence_s, (end - start) / 1000)

    def _series(self, host: str, number: int, host_devices: int) -> Series:
        labels = self._telemetry.labels[number]
        serves = labels.model and number in self._serving
        return Series(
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
