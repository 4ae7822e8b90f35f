"""What every workload's advice draws on: prices, models, bake-offs and the other workloads."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from fleet_core.units import DAY
from fleet_cost.advice.bakeoffs import BakeoffRun
from fleet_cost.advice.policy import Policy
from fleet_cost.advice.profiles import Profile
from fleet_cost.advice.quotes import Quotes
from fleet_cost.advice.situation import Situation
from fleet_cost.advice.steps import Column
from fleet_cost.catalogue import Accelerator
from fleet_cost.savings import MoveResult
from fleet_cost.tables import Tables
from fleet_cost.terms import Capacity, Scoped
from fleet_cost.throughput.models import Models
from fleet_cost.throughput.physics import has_specs

_YEAR = 365 * DAY


class SharedCapacity:
    """The terms of one chip at one site."""

    def __init__(self, rows: list[Capacity], now: float) -> None:
        self._rows = rows
        signed = (row.since for row in rows if 0 < row.since - now < _YEAR)
        # The most that are owed at once in the coming year. A renewal replaces its term.
        self.most = max(map(self.at, (now, *signed)))

    def at(self, time: float) -> int:
        """Return the devices under a term at a time."""
        return sum(row.count for row in self._rows if row.holds(time))

    def covering(self, prepaid: Column, on_demand: Column | float, times: Column) -> Column:
        """Return how many devices the terms to come would cover, from what those of then did."""
        then, open_to_all = np.zeros((2, len(times)))
        for row in self._rows:
            count = row.count * ((row.since <= times) & (times < (row.until or np.inf)))
            then += count
            open_to_all += count * (not row.exclusive)
        # With nothing on demand, the terms may have had room for more.
        prepaid = np.where(on_demand < 0.01, np.maximum(prepaid, open_to_all), prepaid)
        fewer = np.minimum(prepaid, self.most + np.maximum(prepaid - then, 0))
        return np.asarray(np.where(self.most >= then, prepaid + self.most - then, fewer))


class AdvisedFleet:
    """The fleet at one time."""

    def __init__(
        self,
        profiles: Iterable[Profile],
        tables: Tables,
        policy: Policy,
        models: Models,
        runs: Iterable[BakeoffRun],
        now: float,
        moves: Iterable[MoveResult] = (),
    ) -> None:
        self.moves = {(models.identity(m.model), m.source, m.target): m for m in moves}
        self.tables, self.policy, self.models, self.now = tables, policy, models, now
        self.quotes = Quotes(tables.terms, now)
        self.currency = tables.terms.currency
        self._families_of = cache(tables.terms.families_of)
        dated = (replace(each, terms_since=self._last_change(each)) for each in profiles)
        self.situations = [Situation.of(p, policy, tables.catalogue, models) for p in dated]
        priced = {row.accelerator for row in tables.terms.prices} | {*tables.terms.list_prices}
        self._catalogue = [(c, has_specs(c) or c.name in priced) for c in tables.catalogue]
        self._runs: dict[tuple[str, str], list[BakeoffRun]] = defaultdict(list)
        for run in runs:
            self._runs[models.identity(run.model), run.accelerator].append(run)
        # For each model and chip, the deployment that did the most work speaks for the rest.
        self._peers: dict[tuple[str, str, bool], dict[str, Situation]] = defaultdict(dict)
        for each in sorted(self.situations, key=_work_done):
            if each.identity and each.curve:
                self._peers[_kind_of_work(each)][each.chip.name] = each

    def peers(self, here: Situation) -> dict[str, Situation]:
        """Return, by accelerator, a deployment that does the same work as a workload."""
        return self._peers.get(_kind_of_work(here), {})

    def runs(self, here: Situation, chip: Accelerator) -> list[BakeoffRun]:
        """Return the bake-off runs of a workload's model on a chip."""
        if not self._runs:
            return []
        return [run for name in self.names(here) for run in self._runs.get((name, chip.name), ())]

    def names(self, here: Situation) -> list[str]:
        """Return the identities of a workload's model: as configured, and as served."""
        return sorted({here.identity, self.models.identity(here.profile.account.model)})

    def concerns(self, row: Scoped, site: str, chip: str) -> bool:
        """Tell whether a price or a term is for a chip at a site, as the cost function has it."""
        here = row.site.casefold() in ("", site.casefold())
        return here and row.accelerator in ("", chip, *self._families_of(chip))

    def _last_change(self, profile: Profile) -> float:
        terms, account = self.tables.terms, profile.account
        recent = (
            at
            for row in (*terms.prices, *terms.capacity)
            for at in (row.since, row.until)
            if at and profile.first < at <= profile.last
            if self.concerns(row, account.site, account.accelerator)
        )
        return max(recent, default=0)

    def capacity(self, site: str, chip: str) -> SharedCapacity:
        """Return the committed or owned devices that any host of a chip at a site can draw on."""
        rows = self.tables.terms.capacity
        return SharedCapacity(
            [r for r in rows if not r.host and self.concerns(r, site, chip)], self.now
        )

    def signed(self, here: Situation) -> int:
        """Return how many more of a workload's chip will be prepaid than when it was last seen."""
        if "spot" in here.profile.plans:
            return 0
        capacity = self.capacity(here.profile.account.site, here.chip.name)
        return max(capacity.most - capacity.at(here.profile.last), 0)

    def candidates(self, here: Situation) -> list[Accelerator]:
        """Return the other chips that have figures or a price, and any that run the same model."""
        chips = {
            chip.name: chip for chip, usable in self._catalogue if usable or self.runs(here, chip)
        }
        chips |= {name: peer.chip for name, peer in self.peers(here).items()}
        return [chip for name, chip in chips.items() if name != here.chip.name]


def _kind_of_work(here: Situation) -> tuple[str, str, bool]:
    return here.identity, here.profile.measure, here.profile.account.purpose == "training"


def _work_done(here: Situation) -> float:
    steps = here.profile.steps
    return float(np.nansum(steps.load * steps.devices * steps.seconds))
