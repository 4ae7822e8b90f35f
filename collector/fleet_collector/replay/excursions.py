"""Racks at the grain of imported facts, since a quarter hour's mean hides brief overloads."""

from itertools import chain, groupby, islice
from statistics import median_high
from typing import NamedTuple

from fleet_collector.ledger import periods
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_collector.replay import past
from fleet_collector.replay.player import Replay
from fleet_cost.tables import Tables
from fleet_rules.machine import Episode
from fleet_rules.ruleset import RuleSet
from fleet_rules.subjects import Rack, RackMinute

_SAMPLED_STEPS = 20  # that show the grain


class Excursions(NamedTuple):
    """What the rack rules found in imported facts."""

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
    ruleset: RuleSet,
    tables: Tables,
    ledger: Ledger,
    since: float,
    until: float,
    retire_after: float,
) -> Excursions:
    """Replay a range's imports, if there are racks with budgets and facts finer than the books."""
    steps = past.imported(ledger, since, until) if tables.racks else iter(())
    first = list(islice(steps, _SAMPLED_STEPS))
    lengths = [usage.end - usage.start for _, step in first for usage in step]
    if (grain := median_high(lengths or [PERIOD])) >= PERIOD:
        return Excursions([], {})
    rules = (past.for_means(rule, grain) for rule in ruleset.rules if rule.kind == "rack_power")
    replay = Replay(RuleSet(tuple(rules), ruleset.options), tables, since)
    peaks: dict[tuple[str, float], tuple[float, float]] = {}
    last = since
    for end, quarter_hour in groupby(chain(first, steps), lambda step: periods.ceiling(step[0])):
        replay.retire(end - retire_after)
        for time, hosts in quarter_hour:
            if time - last > 2 * grain:
                replay.step(time - grain)  # so that `for` does not run on through a gap
            replay.step(time, hosts)
            last = time
        for rack in replay.engine.fleet.racks.values():
            if row := rack.close_minute(end):
                peaks[rack.key, end] = (row.peak_watts, row.host_watts)
    return Excursions(replay.episodes(), peaks)
