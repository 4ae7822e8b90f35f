"""The collector's health, as subjects for the collector_trouble rule."""

from collections.abc import Collection, Iterable

from fleet_core import text
from fleet_core.units import MINUTE, format_duration
from fleet_rules.health import Health
from fleet_rules.kinds.collector_trouble import Trouble
from fleet_rules.rule import Computed
from fleet_rules.subjects import Host

# A refusal or a rule's error counts for this long, so that a steady trickle is one trouble.
_LINGER = 5 * MINUTE


class Troubles:
    """Remembers what is wrong. Set the public attributes as news comes."""

    def __init__(self) -> None:
        self.health = Health()
        self.rules_error = ""  # why the rules file was last refused
        self.store_error = ""
        self._refused: int | None = None
        self._refusals = (0, -1e18)  # how many in this spell, and when the last came
        self._failure = ("", -1e18)

    def take(self, health: Health, now: float) -> None:
        """Take the pipeline's word. The first count of refusals is of earlier runs."""
        self.health = health
        if self._refused is not None and (new := health.refused - self._refused) > 0:
            count, last = self._refusals
            self._refusals = (new + (count if now - last < _LINGER else 0), now)
        self._refused = health.refused

    def rule_failed(self, rule: str, error: Exception, now: float) -> None:
        """Note that a rule raised an error."""
        self._failure = (f"Rule {rule} failed, and gives no verdict: {error!r}.", now)

    def subjects(
        self, receivers: Iterable[tuple[str, int, str | None]], hosts: Collection[Host], now: float
    ) -> list[Computed[Trouble]]:
        """Return one subject for each component that has something to report.

        A receiver is its name, how many messages wait, and why its latest request failed.
        """
        found = [(each.component, each) for each in self._own(hosts, now)]
        failing = [
            (
                f"receiver {name}",
                Trouble("receivers", f"{queued} messages wait for {name}: {error}."),
            )
            for name, queued, error in receivers
            if error and queued
        ]
        return [Computed(key, {}, trouble) for key, trouble in (*found, *failing)]

    def _own(self, hosts: Collection[Host], now: float) -> Iterable[Trouble]:
        health = self.health
        if health.broker_down_since is not None:
            yield Trouble(
                "broker",
                f"The broker has been out of reach for "
                f"{format_duration(max(0, now - health.broker_down_since))}, so no rule sees the "
                "fleet. Agents keep their samples until it is back.",
                unseen=hosts,
            )
        if health.prometheus_error:
            summary = (
                f"No rule sees the fleet through Prometheus: {health.prometheus_error}. "
                "What it holds is booked when it is back."
            )
            yield Trouble("prometheus", summary, unseen=hosts)
        if error := health.ledger_error or self.store_error:
            summary = f"The collector cannot write to its state folder: {error}."
            yield Trouble("ledger", summary, unseen=hosts)
        if health.archive_error:
            yield Trouble("archive", f"The collector {health.archive_error}.")
        if health.influx_failing_since is not None:
            yield Trouble(
                "influxdb",
                f"Writes to InfluxDB fail: {health.influx_error}. Dashboards are behind by "
                f"{text.plural(health.outbox_size, 'point')}; reports and alerts are not affected.",
            )
        elif health.outbox_size:
            waiting = text.plural(health.outbox_size, "point")
            yield Trouble("outbox", f"InfluxDB is behind by {waiting}.", health.outbox_size)
        if now - self._refusals[1] < _LINGER:
            refused = text.plural(self._refusals[0], "message")
            yield Trouble("refusals", f"The collector refused {refused}; see `fleetctl hosts`.")
        if self.rules_error:
            yield Trouble("rules", f"The old rules still run: {self.rules_error}")
        elif now - self._failure[1] < _LINGER:
            yield Trouble("rules", self._failure[0])
