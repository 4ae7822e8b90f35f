"""Running rule tests. Their samples go through the real intake, ledger and rules."""

import csv
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.app.pipeline import Pipeline
from fleet_collector.app.rule_cases import Expected, Moment, RuleCase, Suite, Value, expand
from fleet_collector.settings import CollectorSettings
from fleet_collector.settings.files import FileSettings
from fleet_core import messages, topics
from fleet_core.decoding import read_text
from fleet_core.errors import InputError, suggest
from fleet_core.units import format_duration
from fleet_rules import documents
from fleet_rules.alerts import Alert
from fleet_rules.health import Health
from fleet_rules.ruleset import load_rules, shipped_text

# Every test begins at 2026-06-01T00:00:00Z: a Monday, and the first of a month of 30 days.
START = 1_780_272_000.0

_HEADERS = {
    "racks": ["rack", "budget_watts"],
    "prices": ["accelerator", "price", "per"],
    "budgets": ["team", "monthly_budget"],
    "hosts": ["host", "team"],
}


class CaseResult(Struct):
    """One test's result. It passed if it has no failures."""

    file: str
    name: str
    failures: list[str]


def load_suite(path: Path | None) -> Suite:
    """Return the tests in a file, or those of the shipped rules."""
    source = read_text(path) if path else shipped_text("shipped_tests.yaml")
    place = str(path or "the shipped tests")
    return documents.validate(Suite, documents.parse(source, place, "tests"), place)


def run_suite(
    path: Path | None, default_rules: Path | None, configured: CollectorSettings | None = None
) -> Iterator[CaseResult]:
    """Run a file of tests, or the shipped ones, against its own rules or else `default_rules`.

    The rules are read in the encoding that is `configured` for them.
    """
    suite, place = load_suite(path), str(path or "the shipped tests")
    rules = path.parent / suite.rules if path and suite.rules else default_rules
    encoding = configured.layout(rules).encoding if configured else ""
    names = [rule.name for rule in load_rules(rules, encoding).rules]
    for case in suite.tests:
        try:
            for moment in case.expect:
                for name in filter(None, (moment.rule, *(each.rule for each in moment.alerts))):
                    if name not in names:
                        raise InputError(f"no rule is named {name!r}{suggest(name, names)}")
            yield CaseResult(place, case.name, run_case(case, rules, encoding))
        except InputError as error:
            raise InputError(f"{place}: test {case.name!r}: {error}") from None


def run_case(case: RuleCase, rules: Path | None, encoding: str) -> list[str]:
    """Return the ways in which a test's alerts differ from what it expects."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Only the rules have that encoding: the tables are written here, in UTF-8.
        files = [FileSettings.model_construct(path=rules, encoding=encoding)] if rules else []
        # Built without the environment, whose FLEET_ variables could name real receivers.
        settings = CollectorSettings.model_construct(
            state_dir=folder, rules=rules, files=files, **_write_tables(case, folder)
        )
        try:
            return _CaseRun(case, settings).failures()
        except InputError as error:
            raise InputError(str(error).replace(f"{folder}/", "")) from None


def _write_tables(case: RuleCase, folder: Path) -> dict[str, Any]:
    paths = {}
    if case.capacity:
        paths["capacity"] = folder / "capacity"
        paths["capacity"].write_text(case.capacity, encoding="utf-8")
    for name, header in _HEADERS.items():
        if rows := getattr(case, "listed" if name == "hosts" else name):
            paths[name] = folder / name
            with paths[name].open("w", newline="", encoding="utf-8") as file:
                extra = ["device-hour"] * (len(header) - 2)
                csv.writer(file).writerows([header, *([*row, *extra] for row in rows.items())])
    return paths


def _at(series: dict[str, list[Value]], step: int) -> dict[str, Value]:
    return {name: values[min(step, len(values) - 1)] for name, values in series.items()}


class _CaseRun:
    def __init__(self, case: RuleCase, settings: CollectorSettings) -> None:
        self._case = case
        self._settings = settings
        self._now = START
        self._series = [self._expand(host.series) for host in case.hosts]
        self._collector = self._expand(case.collector)
        self._down_since: dict[str, float] = {}

    def _expand(self, series: dict[str, str]) -> dict[str, list[Value]]:
        return {name: expand(name, text, self._case.interval) for name, text in series.items()}

    def failures(self) -> list[str]:
        found, done = [], 0
        with Pipeline(self._settings, lambda: self._now) as pipeline:
            pipeline.ledger.skip_syncing()
            for moment in sorted(self._case.expect, key=lambda each: each.at):
                steps = math.floor(moment.at / self._case.interval + 1e-9)
                for step in range(done, steps):
                    self._step(pipeline, step)
                done, self._now = steps, START + moment.at
                pipeline.finish()
                alerts = current_alerts(self._settings.state_dir, everything=True)
                at = format_duration(moment.at)
                found += [f"at {at}: {fault}" for fault in _compare(moment, alerts)]
            if pipeline.alerting.counters.get("rule_errors"):
                found.append("a rule failed with an error; see the log")
        return found

    def _step(self, pipeline: Pipeline, step: int) -> None:
        interval = self._case.interval
        start = START + step * interval
        self._now = start + interval
        down = [name for name, value in _at(self._collector, step).items() if value == "down"]
        since = self._down_since = {name: self._down_since.get(name, start) for name in down}
        pipeline.alerting.set_health(
            Health(since.get("broker"), since.get("influxdb"), "no answer")
        )
        for host, series in zip(self._case.hosts, self._series, strict=True):
            values, origin = _at(series, step), topics.Origin(host.site, host.host)
            agent = values.get("agent", "up")
            if "broker" in down or agent == "down":
                continue
            if agent == "up":
                payload = messages.encode(host.sample(values, step + 1, start, interval))
                _check(payload, host.host)
                pipeline.receive(topics.topic(origin, topics.SAMPLES), payload)
            else:
                state = {"v": messages.VERSION, "epoch": "test", "state": agent}
                pipeline.receive(topics.topic(origin, topics.PRESENCE), messages.encode(state))
        pipeline.commit()


def _check(payload: bytes, host: str) -> None:
    try:
        messages.decode_sample(payload)
    except messages.RefusedError as error:
        raise InputError(
            f"host {host} has a value that no agent could send ({error.detail}); "
            "write fractions like 30%"
        ) from None


def _matches(wanted: Expected, alert: Alert) -> bool:
    return (
        wanted.rule == alert.rule
        and wanted.subject in (None, alert.subject)
        and wanted.severity in (None, alert.severity)
        and wanted.muted in (None, bool(alert.muted_by))
        and wanted.labels.items() <= alert.labels.items()
        and wanted.summary in alert.summary
    )


def _compare(moment: Moment, alerts: list[Alert]) -> Iterator[str]:
    named = {moment.rule, *(each.rule for each in moment.alerts)}
    left = [
        alert
        for alert in alerts
        if alert.state == "firing"
        and (alert.rule in named or not (moment.rule or alert.kind == "heartbeat"))
    ]
    # The most particular expectations choose first.
    for wanted in sorted(moment.alerts, key=lambda each: -len(each.model_fields_set)):
        if match := next((alert for alert in left if _matches(wanted, alert)), None):
            left.remove(match)
        else:
            keys = wanted.model_dump(exclude_unset=True).items()
            yield f"expected {', '.join(f'{key} {value!r}' for key, value in keys)}"
    for alert in left:
        yield f"got {alert.rule}{' (muted)' if alert.muted_by else ''}: {alert.summary}"
