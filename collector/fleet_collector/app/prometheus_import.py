"""An import from a Prometheus-compatible server, from end to end."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict

from fleet_collector.analysis.report import Report
from fleet_collector.analysis.request import Request
from fleet_collector.app.imports import BatchChange, Importer
from fleet_collector.ingest.booking import Booking
from fleet_collector.ingest.prometheus.client import ServerError
from fleet_collector.ingest.prometheus.facts import DeviceFacts
from fleet_collector.ingest.prometheus.noticed import Noticed
from fleet_collector.ingest.prometheus.source import PrometheusSource, ReadWindow, book_host
from fleet_collector.ledger import batches
from fleet_collector.ledger.store import Ledger, let_others_write
from fleet_collector.settings.prometheus import PrometheusSettings
from fleet_collector.views.opened import report_from_ledger
from fleet_core.errors import InputError
from fleet_core.http import in_thread
from fleet_core.units import HOUR, format_time, parse_range

FORMAT = "prometheus"

_FACTS_PER_TRANSACTION = 40_000
_LATE_MS = 600_000  # data that begins or ends this far inside the range is remarked on


class PrometheusSummary(BatchChange, kw_only=True):
    """What `fleetctl import --prometheus` prints."""

    server: str
    resumed: bool
    found: list[str]
    missing: list[str]
    queries: int
    samples: int
    booked_device_hours: float
    already_booked_device_hours: float
    gap_device_hours: float
    report: Report


class _Cursor(Struct):
    """How far an import has come. It is stored with the facts, so that the same command resumes."""

    command: str
    since_ms: int
    reached_ms: int
    noticed: Noticed = field(default_factory=Noticed)
    booked_s: float = 0.0
    already_held_s: float = 0.0
    gaps_s: float = 0.0


def import_prometheus(
    importer: Importer,
    server: PrometheusSettings,
    since: str,
    until: str | None,
    stand_ins: Mapping[str, str],
    *,
    now: float,
    replace: bool = False,
) -> PrometheusSummary:
    """Book a range as one batch, which counts once all of it has been read."""
    first, last = parse_range(since, until, now=now)
    since_ms, until_ms = round(first * 1000), round(min(last, now) * 1000)
    asked = server.model_dump(include={"selector", "labels", "tenant", "bill_gaps"})
    command = msgspec.json.encode(
        [since, until, replace, stand_ins, asked], order="sorted"
    ).decode()
    source = PrometheusSource(server, importer.tables.catalogue, stand_ins)
    client, terms = source.client, importer.tables.terms
    fine = bool(importer.tables.racks)  # a rack is over its budget within minutes
    with contextlib.closing(client), importer.open() as ledger:
        batch, cursor = _unfinished(ledger, client.address, command)
        resumed, cursor = bool(cursor), cursor or _Cursor(command, since_ms, since_ms)
        source.noticed = cursor.noticed
        try:
            for window in _one_ahead(source.read(cursor.since_ms, cursor.reached_ms, until_ms)):
                if hosts := window.by_host(fine=fine):
                    batch = batch or batches.begin(
                        ledger, client.address, FORMAT, terms, replace=replace
                    )
                    _book(ledger, batch, hosts, window.end_ms, cursor)
                done = (window.end_ms - cursor.since_ms) / (until_ms - cursor.since_ms)
                importer.progress(f"read up to {_minute(window.end_ms)}", done)
        except ServerError as error:
            if not batch or importer.dry_run:
                raise
            raise InputError(
                f"{error}. Nothing counts yet. Run the same command again to go on from "
                f"{_minute(cursor.reached_ms)}, or drop it with: fleetctl imports undo {batch}"
            ) from None
        if not batch:
            raise InputError(
                f"{client.address} has nothing to book from {_minute(since_ms)} to "
                f"{_minute(until_ms)}; {cursor.noticed.why_nothing(server.selector)}"
            )
        change = importer.finish(ledger, batch)
        held = batches.get(ledger, batch)
        by = ("namespace", "workload") if cursor.noticed.pods else ("host",)
        report = report_from_ledger(
            importer.settings, importer.tables, ledger, Request(*held.quarter_hours, by=by)
        )
    missing = cursor.noticed.missing(server.bill_gaps)
    missing += [
        f"No series has the label {label}, which was chosen for {meaning}; check its spelling."
        for meaning, label in server.labels.items()
        if label and client.labels and label not in client.labels
    ]
    if (began := round((held.since or 0) * 1000)) > cursor.since_ms + _LATE_MS:
        missing.insert(
            0,
            f"The data starts at {_minute(began)}, later than asked: "
            "the server's retention may end there.",
        )
    if (ended := round((held.until or 0) * 1000)) < until_ms - _LATE_MS:
        missing.append(f"The data ends at {_minute(ended)}, earlier than asked.")
    return PrometheusSummary(
        **asdict(change),
        server=client.address,
        resumed=resumed,
        found=cursor.noticed.sources(),
        missing=missing,
        queries=client.queries,
        samples=client.samples,
        booked_device_hours=cursor.booked_s / HOUR,
        already_booked_device_hours=cursor.already_held_s / HOUR,
        gap_device_hours=cursor.gaps_s / HOUR,
        report=report,
    )


def _minute(time_ms: int) -> str:
    return format_time(time_ms / 1000)[:16] + "Z"


def _unfinished(ledger: Ledger, address: str, command: str) -> tuple[int, _Cursor | None]:
    for batch in reversed(batches.listing(ledger)):
        ours = batch.format == FORMAT and batch.source == address
        if ours and batch.state == "unfinished" and batch.cursor:
            cursor = msgspec.json.decode(batch.cursor, type=_Cursor)
            if cursor.command == command:
                return batch.id, cursor
    return 0, None


def _one_ahead(windows: Iterator[ReadWindow]) -> Iterator[ReadWindow]:
    """Read the next window while this one is booked."""
    read = functools.partial(next, windows, None)
    coming = in_thread(read)
    while window := coming.result():
        coming = in_thread(read)
        yield window


def _book(
    ledger: Ledger, batch: int, hosts: dict[str, list[DeviceFacts]], end_ms: int, cursor: _Cursor
) -> None:
    """Book a window in short transactions. Booking part of it again adds nothing."""
    while hosts:
        with ledger.writing():
            booking, facts = Booking(ledger, batch), 0
            while hosts and facts < _FACTS_PER_TRANSACTION:
                host, found = hosts.popitem()
                _, booked, gaps = book_host(ledger, booking, host, found)
                cursor.booked_s += booked.won_s
                cursor.already_held_s += booked.lost_s
                cursor.gaps_s += gaps.won_s
                facts += sum(len(each.observed) for each in found)
            booking.flush()
            if not hosts:
                cursor.reached_ms = end_ms
            batches.set_cursor(ledger, batch, msgspec.json.encode(cursor).decode())
        let_others_write()
