"""Racks at the grain of an imported file, since a quarter hour's mean hides brief overloads."""

from itertools import groupby
from typing import NamedTuple

from fleet_collector.ingest.files.telemetry import Telemetry
from fleet_collector.ledger import periods
from fleet_collector.ledger.alerts import history
from fleet_collector.ledger.alerts.history import RackMinute
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.replay import books
from fleet_collector.replay.player import Replay
from fleet_collector.replay.rows import samples_of
from fleet_cost.tables import Tables
from fleet_rules.machine import Episode
from fleet_rules.ruleset import RuleSet
from fleet_rules.subjects import Rack


class Excursions(NamedTuple):
    """What the rack rules found in a file's rows."""

    episodes: list[Episode]
    # A rack's peak and its hungriest host's, by its key and the end of the quarter hour.
    peaks: dict[tuple[str, float], tuple[float, float]]

    def sharpen(self, rack: Rack, row: RackMinute) -> RackMinute:
        """Return a quarter hour's row with the peaks that were seen inside it."""
        watts, host = self.peaks.get((rack.key, periods.ceiling(row.time)), (0.0, 0.0))
        return row._replace(
            peak_watts=max(row.peak_watts, watts), host_watts=max(row.host_watts, host)
        )


def excursions(
    ruleset: RuleSet, tables: Tables, telemetry: Telemetry | None, retire_after: float
) -> Excursions:
    """Replay a file, if there are racks with budgets and its rows are finer than the books."""
    if telemetry is None or not tables.racks or telemetry.interval_ms >= PERIOD * 1000:
        return Excursions([], {})
    grain = telemetry.interval_ms / 1000
    rules = (books.for_means(rule, grain) for rule in ruleset.rules if rule.kind == "rack_power")
    replay = Replay(RuleSet(tuple(rules), ruleset.options), tables, telemetry.since)
    peaks: dict[tuple[str, float], tuple[float, float]] = {}
    last = telemetry.since
    for end, samples in groupby(
        samples_of(telemetry), lambda s: periods.ceiling(s[1].end_ms / 1e3)
    ):
        replay.retire(end - retire_after)
        for time, group in groupby(samples, lambda each: each[1].end_ms / 1000):
            if time - last > 2 * grain:
                replay.step(time - grain)  # so that `for` does not run on through a gap
            replay.step(time, (replay.reading(*each) for each in group))
            last = time
        for rack in replay.engine.fleet.racks.values():
            if row := history.close_minute(rack, end):
                before = peaks.get((rack.key, end), (0.0, 0.0))[0]
                peaks[rack.key, end] = (max(before, row.peak_watts), row.host_watts)
    return Excursions(replay.episodes(), peaks)
