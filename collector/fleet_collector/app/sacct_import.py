"""Importing Slurm's accounting as one batch of allocations."""

import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from msgspec.structs import asdict

from fleet_collector.app.imports import BatchChange, Importer, folded_names, unknown_accelerators
from fleet_collector.ingest import sacct
from fleet_collector.ingest.booking import Booking
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.sacct import SlurmRun
from fleet_collector.ledger import allocations, batches
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger, let_others_write
from fleet_core.errors import InputError
from fleet_core.labels import fold_labels
from fleet_core.text import plural, some
from fleet_core.units import HOUR
from fleet_cost.facts import Fact
from fleet_cost.folding import excess_names, without_job_name
from fleet_cost.usage import Series

_PERIODS_PER_TRANSACTION = 3000


class SacctSummary(BatchChange, kw_only=True):
    """What `fleetctl import` prints for `sacct` output."""

    file: str
    format: str
    jobs: int
    hosts: int
    allocated_device_hours: float
    skipped_jobs: dict[str, int]  # no_gpu, no_time or shards


def import_sacct(
    importer: Importer, path: Path, name: str, options: Options, *, replace: bool = False
) -> SacctSummary:
    """Check a file, and book all of it or none of it."""
    importer.progress("reading", 0)
    read = sacct.Accounting(path, name, options, time.time())
    by_node: dict[str, list[SlurmRun]] = defaultdict(list)
    seconds: dict[str, float] = defaultdict(float)
    for run in sorted(read.runs, key=lambda run: run.start_ms):
        seconds[run.job.workload] += _seconds(run) * len(run.nodes)
        for node in run.nodes:
            by_node[node].append(run)
    folded = excess_names(seconds, importer.settings.ledger.short_job_names)
    with importer.open() as ledger:
        known = {node: _known_as(ledger, node, options.site) for node in by_node}
        places = {n: known[n] or _guessed(n, runs, options) for n, runs in by_node.items()}
        terms = importer.tables.terms
        source = str(path.absolute()) if name == str(path) else name
        with batches.whole_or_not(ledger, source, sacct.FORMAT, terms, replace=replace) as batch:
            for done, (node, runs) in enumerate(by_node.items(), 1):
                for group in _transactions(runs):
                    _book(ledger, batch, node, places[node], group, folded)
                importer.progress("booking", done / len(by_node))
        change = importer.finish(ledger, batch)
    unseen = sorted(node for node in by_node if not known[node])
    change.warnings[:0] = [
        *_doubts(read, unseen),
        *unknown_accelerators(importer.tables, (places[node].accelerator for node in unseen)),
        *folded_names(len(folded)),
    ]
    return SacctSummary(
        **asdict(change),
        file=name,
        format=sacct.FORMAT,
        jobs=len({run.job.job_id for run in read.runs}),
        hosts=len(by_node),
        allocated_device_hours=sum(seconds.values()) / HOUR,
        skipped_jobs=dict(read.skipped),
    )


def _seconds(run: SlurmRun) -> float:
    return run.devices * (run.end_ms - run.start_ms) / 1000


def _known_as(ledger: Ledger, node: str, site: str) -> Series | None:
    """Return what the ledger knows of a node's place and devices."""
    found = [allocations.last_series(ledger, host) for host in allocations.namesakes(ledger, node)]
    known = [series for series in found if series]
    known = [each for each in known if site and each.site.casefold() == site.casefold()] or known
    if len(dotted := {each.host.lower() for each in known if "." in each.host}) > 1:
        raise InputError(f"node {node} may be {' or '.join(sorted(dotted))}; pass its --site")
    if not known:
        return None
    last = known[-1]
    labels = tuple(pair for pair in last.labels if pair[0] not in ("job", "user"))
    return Series(*last[:6], imported=True, simulated=last.simulated, labels=labels)


def _guessed(node: str, runs: list[SlurmRun], options: Options) -> Series:
    """Return the same of a node that has no telemetry, from its jobs and the options."""
    steps = sorted(s for r in runs for s in ((r.start_ms, r.devices), (r.end_ms, -r.devices)))
    size = options.devices or max(1, round(max(accumulate(change for _, change in steps))))
    kind = options.accelerator or next((run.kind for run in runs if run.kind), "unknown")
    labels = fold_labels(options.labels)
    return Series(node, options.site, "", options.team, kind, size, imported=True, labels=labels)


def _transactions(runs: list[SlurmRun]) -> Iterator[list[SlurmRun]]:
    group, periods = [], 0.0
    for run in runs:
        group.append(run)
        periods += 1 + (run.end_ms - run.start_ms) / 1000 / PERIOD
        if periods >= _PERIODS_PER_TRANSACTION:
            yield group
            let_others_write()
            group, periods = [], 0
    if group:
        yield group


def _book(
    ledger: Ledger, batch: int, node: str, place: Series, runs: list[SlurmRun], folded: set[str]
) -> None:
    labelled: dict[Series, list[Fact]] = defaultdict(list)
    with ledger.writing():
        for run in runs:
            job = run.job
            name = job.name and job.workload
            own = fold_labels({"job": name, "user": job.user, "account": run.account})
            series = place._replace(workload=job.workload, workload_labels=own)
            fact = Fact(run.start_ms, run.end_ms, 0, _seconds(run), job=ledger.jobs.id(job))
            labelled[without_job_name(series) if job.workload in folded else series].append(fact)
        Booking(ledger, batch).allocate(node, list(labelled.items()))


def _doubts(read: sacct.Accounting, unseen: list[str]) -> Iterator[str]:
    if read.assumed_utc:
        yield (
            "times have no offset and were read as UTC; sacct writes local ones, so pass --tz "
            "unless the cluster keeps UTC"
        )
    if shards := read.skipped["shards"]:
        yield f"left out {plural(shards, 'job')} on shards: sacct does not say how large one is"
    if unseen:
        yield (
            f"the ledger has no telemetry of {some(unseen)}, so the jobs there are billed as "
            "unobserved; if it has them under other names, undo this, or they are billed twice"
        )
