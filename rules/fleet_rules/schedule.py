"""When each slow rule is due."""

from collections.abc import Iterable
from typing import Any

from fleet_core.units import DAY, MINUTE
from fleet_rules.rule import Rule, SlowRule


class Schedule:
    """Runs each slow rule soon after a start, and then at growing intervals up to its `every`."""

    def __init__(self, rules: Iterable[Rule[Any]], now: float) -> None:
        self.rules = [rule for rule in rules if isinstance(rule, SlowRule)]
        self._began = now
        self._last = {rule.name: now for rule in self.rules}

    def due(self, now: float, *, sparingly: bool = False) -> list[SlowRule[Any]]:
        """Return the rules to run now, and count them as run.

        Simulated time goes `sparingly`: after one day, two, four and so on.
        """
        due = []
        for rule in self.rules:
            last = self._last[rule.name]
            age = last - self._began
            wait = min(rule.every, max(min(MINUTE, rule.window / 4), age / 2))
            if abs(now - last) >= (max(DAY, age) if sparingly else wait):
                self._last[rule.name] = now
                due.append(rule)
        return due
