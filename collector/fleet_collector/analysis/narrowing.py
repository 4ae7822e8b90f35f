"""Narrowing a report: which findings its filters keep, and which values of a label it shows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from fleet_collector.analysis.sources import Entry
from fleet_collector.ledger.queries import Key, Where, key_of, selector
from fleet_core.labels import OTHER
from fleet_core.text import UNASSIGNED
from fleet_cost.usage import Account

_PLACING = ("site", "rack", "host", "team", "workload", "model", "accelerator")


def subject_filter(
    where: Where, entries: Callable[[], list[Entry]]
) -> Callable[[Mapping[str, str]], bool]:
    """Return the test that the labels of a finding or of advice must pass.

    Where they lack a dimension, it is enough that some of their subject's spend passes.
    """
    wanted, passes = {n: set(map(str.casefold, kept)) for n, kept in where.items()}, selector(where)

    @cache
    def accounts() -> list[Account]:
        return [account for account, _ in entries() if passes(account)]

    @cache
    def subjects(names: Key) -> set[Key]:
        return {tuple(map(str.casefold, key_of(account, names))) for account in accounts()}

    def keeps(labels: Mapping[str, str]) -> bool:
        # Part of a subject's time may overflow its plan.
        said = {name: value.casefold() for name, value in labels.items() if name != "plan"}
        if "host" in said and "accelerator" in said:
            said.setdefault("workload", "")  # devices that nobody holds
        if not all(said[name] in kept for name, kept in wanted.items() if name in said):
            return False
        if wanted.keys() <= said.keys():
            return True
        # A subject's team and model may be only its main ones; a budget has nothing but its labels.
        loose = "model" if "workload" in said else "team" if {"host", "rack"} & {*said} else ""
        names = tuple(name for name in _PLACING if name in said and name != loose)
        names = (*names, *({"namespace"} & {*said})) if names else tuple(said)
        if not names:
            return all("" in kept for kept in wanted.values())
        return tuple("" if said[n] == UNASSIGNED else said[n] for n in names) in subjects(names)

    return keeps


class Folding:
    """Keeps the dearest values of each of some labels, and reads the others as `other`."""

    def __init__(
        self, entries: list[Entry], labels: Iterable[str], where: Where, limit: int
    ) -> None:
        self._kept: dict[str, set[str]] = {}
        self.notes: list[str] = []
        passes = selector(where)
        for label in dict.fromkeys(labels):
            spend: dict[str, float] = defaultdict(float)
            for account, sums in entries:
                if (value := account.value(label)) and passes(account):
                    spend[value] += sums.cost
            if len(spend) > limit:
                self._kept[label] = {"", *sorted(spend, key=lambda v: (-spend[v], v))[:limit]}
                self.notes.append(
                    f"The label {label} has {len(spend):,} values, so all but the dearest "
                    f"{limit:,} are added up as {OTHER}. report.max_label_values sets the limit."
                )

    def key(self, account: Account, by: Iterable[str]) -> Key:
        """Return an account's values of some dimensions, as they are shown."""
        if not self._kept:
            return tuple(map(account.value, by))
        pairs = ((account.value(name), self._kept.get(name)) for name in by)
        return tuple([value if kept is None or value in kept else OTHER for value, kept in pairs])
