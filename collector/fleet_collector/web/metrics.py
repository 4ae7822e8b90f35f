"""Prometheus metrics. No label takes more than a fixed number of values."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.live import FleetRates, Live, WorkloadRates, add_rates, load, read_live
from fleet_collector.views.status import ArchiveStatus, Status, read_fleet_status
from fleet_collector.web.questions import Document, Question
from fleet_core import __version__
from fleet_core.messages import refusal_counter, refusals
from fleet_core.text import UNASSIGNED

MEDIA_TYPE = "text/plain; version=0.0.4"
MAX_LABEL_VALUES = 50

Values = Mapping[str, float | None]

_RATES = {
    "devices": "Devices that report",
    "busy_devices": "Devices times their utilization",
    "unpriced_devices": "Devices that have no price",
    "cost_per_hour": "The rate of spend, in the currency of fleetctl_info",
    "idle_cost_per_hour": "The rate of spend on idle time",
}


class AskMetrics(Question[Document]):
    """The metrics that come from the stored state."""

    path = "/metrics"
    returns = Document
    media_types = ("text/plain",)
    team_limit = "applied"

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return them as text."""
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            fleet_wide = not self.caller.limited
            pipeline = _pipeline(read_fleet_status(settings, ledger)) if fleet_wide else ()
            live = read_live(settings.state_dir, settings.tables(), ledger)
        return Document(MEDIA_TYPE, _text([*pipeline, *_fleet(live)]), [])


def own_metrics(
    alerting: Mapping[str, int],
    responses: Mapping[str, int],
    *,
    ready: bool,
    readable: bool,
    reloaded: bool,
) -> bytes:
    """Return the metrics that only the collector's own process has."""
    return _text(
        [
            *PROCESS_COLLECTOR.collect(),
            _gauges("build_info", "Always 1", "version", {__version__: 1}),
            _gauge(
                "last_reload_successful", "Whether the files were taken when last read", reloaded
            ),
            _gauge("ready", "Whether /readyz succeeds", ready),
            _gauge("state_readable", "Whether the stored figures are in this scrape", readable),
            _counter("rule_events", "What the rules counted since the start", "event", alerting),
            _counter("http_responses", "Responses since the start", "code", responses),
        ]
    )


def _pipeline(status: Status) -> Iterator[Metric]:
    counters = dict(status.counters)
    refused = {reason: counters.pop(refusal_counter(reason)) for reason in refusals(counters)}
    yield CounterMetricFamily("fleetctl_samples", "Samples booked", counters.pop("samples", 0))
    yield _counter("refused", "Messages refused", "reason", refused)
    yield _counter("events", "Duplicates, points written or dropped, and more", "event", counters)
    yield _gauges("hosts", "Hosts", "state", status.hosts)
    meaning = "Hosts with a source that cannot be read"
    yield _gauges("hosts_unreadable", meaning, "loses", status.unreadable)
    versions = dict(Counter(status.agent_versions).most_common(MAX_LABEL_VALUES))
    yield _gauges("agents", "Hosts, by their agent's version", "version", versions)
    ends = {name.split()[-1]: time for name, time in status.certificates.items()}
    yield _gauges("certificate_end_timestamp_seconds", "When it ends", "certificate", ends)
    yield _gauges("alerts_firing", "Firing alerts", "severity", status.alerts)
    yield _gauge("ledger_bytes", "The ledger's size", status.ledger_bytes)
    archive = status.archive or ArchiveStatus(0, 0, "", 0)
    yield _gauge("archive_bytes", "The size of the files that hold old days", archive.bytes)
    yield _gauge("archive_days", "Days that they hold", archive.days)
    yield _gauge("archive_unreadable_files", "Missing or cut short", archive.unreadable_files)
    yield _gauge("last_backup_timestamp_seconds", "When it was taken", status.last_backup)
    if outbox := status.outbox:
        yield _gauge("outbox_points", "Points that wait for InfluxDB", outbox.points)
        yield _gauge("outbox_bytes", "Their size", outbox.bytes)
        yield _gauge("outbox_age_seconds", "The age of the oldest", outbox.age_seconds)

    def each(field: str) -> Values:
        return {receiver.name: getattr(receiver, field) for receiver in status.receivers}

    failing = {receiver.name: bool(receiver.error) for receiver in status.receivers}
    yield _gauges("receiver_failing", "Whether the last request failed", "receiver", failing)
    yield _gauges("receiver_queued", "Messages that wait", "receiver", each("queued"))
    yield _gauges("receiver_age_seconds", "The oldest's age", "receiver", each("oldest_seconds"))
    for fate in ("sent", "retried", "rejected", "dropped"):
        yield _counter(f"receiver_{fate}", f"Messages {fate}", "receiver", each(fate))


def _fleet(live: Live) -> Iterator[Metric]:
    info = GaugeMetricFamily("fleetctl_info", "Always 1", labels=["currency", "simulated"])
    info.add_metric([live.currency, str(live.simulated).lower()], 1)
    yield info
    for label in ("accelerator", "team"):
        groups = _largest(live.workloads, label)
        for field, meaning in _RATES.items():
            values = {name: getattr(rates, field) for name, rates in groups.items()}
            yield _gauges(f"{label}_{field}", meaning, label, values)
    unobserved = live.unobserved_cost_per_hour
    yield _gauge("unobserved_cost_per_hour", "In the last whole quarter hour", unobserved)
    fullest = load(live.racks[0]) if live.racks else None
    yield _gauge("rack_load_max_ratio", "The fullest rack's draw over its budget", fullest)


def _largest(workloads: list[WorkloadRates], label: str) -> dict[str, FleetRates]:
    """Return the rates by a label, with all but the values that have most devices as 'other'."""
    groups: dict[str, list[WorkloadRates]] = defaultdict(list)
    for each in workloads:
        groups[getattr(each, label) or UNASSIGNED].append(each)
    ranked = sorted(groups, key=lambda name: -sum(each.devices for each in groups[name]))
    for name in ranked[MAX_LABEL_VALUES:]:
        moved = groups.pop(name)
        groups["other"] += moved
    return {name: add_rates(members) for name, members in groups.items()}


def _gauge(name: str, meaning: str, value: float | None) -> Metric:
    return GaugeMetricFamily(f"fleetctl_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Values) -> Metric:
    return _filled(GaugeMetricFamily(f"fleetctl_{name}", meaning, labels=[label]), values)


def _counter(name: str, meaning: str, label: str, values: Values) -> Metric:
    return _filled(CounterMetricFamily(f"fleetctl_{name}", meaning, labels=[label]), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    for label, value in sorted(values.items()):
        if value is not None:
            family.add_metric([label], value)
    return family


def _text(families: Iterable[Metric]) -> bytes:
    class Snapshot:
        def collect(self) -> Iterable[Metric]:
            return families

    return generate_latest(Snapshot())
