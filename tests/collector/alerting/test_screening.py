"""A review finds the same with the hosts that screening leaves as with all of them."""

import random

import pytest

from fleet_collector.ledger import periods
from fleet_collector.replay import past
from fleet_collector.replay.player import Replay
from fleet_collector.replay.screening import hosts_to_replay
from fleet_rules.ruleset import parse_rules
from tests.collector.importing.books import COLUMNS, START, row
from tests.support.books import DAY

RULES = """
rules:
  - {name: Idle, kind: low_utilization, below: 10%, window: 1h, causes: [low_traffic, bursty]}
  - {name: Underused, kind: low_utilization, below: 40%, window: 6h}
  - {name: Hung, kind: low_utilization, window: 15m, causes: [hang]}
"""


def fleet(chance):
    """Each host is busy but for one spell near midnight, which may just be enough for a rule."""
    for host in range(16):
        begin, length = chance.randrange(24, 36), chance.choice([0, 1, 3, 4, 12, 15])
        spell = chance.choice(
            [
                {"utilization_pct": chance.choice([0, 9, 11, 25])},
                {"utilization_pct": 96, "power_watts": chance.choice([200, 220])},
            ]
        )
        usual = {"utilization_pct": chance.choice([45, 99]), "power_watts": 600}
        for step in range(chance.randrange(8), 56):
            cells = usual | (spell if begin <= step < begin + length else {})
            if chance.random() < 0.93:
                yield row(DAY + 900 * (step - 32), host=host, workload=f"w{host % 14}", **cells)


@pytest.mark.parametrize("seed", range(4))
def test_no_finding_is_screened_out(open_books, seed):
    books, rules = open_books(hosts="host,rack\n5,r1\n"), parse_rules(RULES, "rules")
    books.take("\n".join([COLUMNS, *fleet(random.Random(seed))]), interval=900)
    ledger, tables, span = books.ledger, books.settings.tables(), (START, START + 2 * DAY)

    def alerts(only):
        replay = Replay(rules, tables, START)
        for end, hosts in past.quarter_hours(ledger, *span, only):
            replay.step(end, hosts)
        return [episode.alert for episode in replay.episodes()]

    only = hosts_to_replay(ledger, tables.catalogue, rules.rules, periods.within(ledger, *span))
    assert alerts(only) == alerts(None) != []
    assert "5" in only
    assert len(only) < 14
