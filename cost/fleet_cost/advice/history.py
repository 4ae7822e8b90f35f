"""From the fleet's books to a profile of each workload."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fleet_cost.advice.profiles import HostTime, Latencies, Place, Profile, Sums
from fleet_cost.advice.steps import Column, Steps
from fleet_cost.columns import run_starts
from fleet_cost.terms import PREPAID
from fleet_cost.usage import INPUT_WEIGHT, Account, Amounts

# The fields of Amounts that make up each of Sums, and each of HostTime.
_JOINED = {
    "cost": ("busy_cost", "idle_cost", "unobserved_cost"),
    "counted_s": ("output_s", "requests_s", "units_s"),
    "joules": ("measured_j", "modelled_j"),
    "powered_s": ("measured_s", "modelled_s"),
}
SUMS = [_JOINED.get(name, (name,)) for name in Sums._fields]
HOST_TIME = [("busy_s",), ("busy_s", "idle_s", "unobserved_s"), ("input_s", *_JOINED["counted_s"])]

# A correction leaves fewer seconds than this behind in the books, and less of any other amount.
_SPECK = 1e-3
_LEAST = np.array([1e-9 if name.endswith("cost") else 1e-5 for name in Sums._fields])


class History(NamedTuple):
    """The fleet's past, without racks and hosts."""

    seconds: Mapping[int, float]  # of each period, by its start
    rows: Column  # each a period's start, an account's number, and then Sums
    accounts: Mapping[int, Account]
    latencies: Callable[[Place, Sequence[float]], Iterable[Latencies]]
    hosts_at: Callable[[Place, float], Sequence[HostTime]] = lambda *_: ()
    # Given numbers for places, each period's start with the most busy devices of each in a sample.
    peaks: Callable[[Mapping[Place, int]], Iterable[tuple[int, Column]]] = lambda _: ()


def build_profiles(history: History) -> list[Profile]:
    """Return a profile for each tenant's named workload or model on each accelerator and site."""
    held = {n: Place.of(a) for n, a in history.accounts.items() if a.accelerator and a.held}
    numbers = {place: number for number, place in enumerate(sorted(set(held.values())))}
    place_of = np.full(max(history.accounts, default=0) + 1, -1)
    place_of[list(held)] = [numbers[place] for place in held.values()]
    starts, accounts = history.rows[:, :2].astype(np.int64).T
    places = place_of[accounts]
    order = np.lexsort((starts, places))
    order = order[((places >= 0) & (_billed(history.rows[:, 2:]) > _SPECK))[order]]
    if not len(order):
        return []
    starts, accounts, places = starts[order], accounts[order], places[order]
    sums = history.rows[order, 2:]

    prepaid = np.isin(accounts, [n for n in held if history.accounts[n].plan in PREPAID])
    firsts = np.flatnonzero(run_starts(places, starts))
    peaks = _peaks(history.peaks(numbers), starts[firsts], places[firsts])
    steps = _steps(starts[firsts], history.seconds, sums, prepaid, firsts, peaks)
    last = max(history.seconds)
    watched = last + history.seconds[last] - min(history.seconds)
    listed, profiles = list(numbers), []
    for low, high in pairwise([*np.flatnonzero(run_starts(places)).tolist(), len(places)]):
        place, own = listed[places[low]], sums[low:high]
        mine, which = np.unique(accounts[low:high], return_inverse=True)
        whole = np.append(own[:, :-1].sum(0), own[:, -1].max())
        profiles.append(
            Profile(
                history.accounts[int(mine[np.bincount(which, _billed(own)).argmax()])],
                frozenset(history.accounts[number].plan for number in mine.tolist()),
                steps[slice(*firsts.searchsorted((low, high)))],
                watched,
                Sums._make(np.where(whole > _LEAST, whole, 0).tolist()),
                partial(history.latencies, place),
                partial(history.hosts_at, place),
            )
        )
    return profiles


def _billed(sums: Column) -> Column:
    return np.asarray(sums[:, :3].sum(1))


def _peaks(by_period: Iterable[tuple[int, Column]], starts: Column, places: Column) -> Column:
    peaks, order = np.zeros(len(starts)), np.argsort(starts, kind="stable")
    in_order = starts[order]
    for start, by_place in by_period:
        steps = order[slice(*in_order.searchsorted((start, start + 1)))]
        peaks[steps] += by_place[places[steps]]
    return peaks


def _steps(
    starts: Column,
    lengths: Mapping[int, float],
    rows: Column,
    prepaid: Column,
    firsts: Column,
    peaks: Column,
) -> Steps:
    """Join the rows from each of `firsts` to the next. Some rows are of `prepaid` devices."""
    each = Sums._make(rows.T)
    owed = np.stack([_billed(rows), each.cost, each.prepaid_cost]) * prepaid
    if len(firsts) < len(rows):
        rows, owed = np.add.reduceat(rows, firsts), np.add.reduceat(owed, firsts, axis=1)
    sums, billed = Sums._make(rows.T), _billed(rows)
    periods = np.array(sorted(lengths.items()))
    seconds = periods[periods[:, 0].searchsorted(starts), 1]

    # Work is output tokens plus weighted input tokens; for other models, what they count.
    uncached = np.maximum(sums.input_tokens - sums.cached_tokens, 0)
    tokens = sums.output_tokens + INPUT_WEIGHT * uncached
    others = np.where(sums.units, sums.units, sums.requests)
    work = np.where(tokens, tokens, np.where(sums.counted_s > _SPECK, others, np.nan))
    # A silent host's tokens are missing too, so the observed devices stand for all of them.
    observed = sums.busy_s + sums.idle_s
    mostly_seen = observed > billed / 2
    basis = np.where(mostly_seen, observed, billed)
    utilization = np.where(mostly_seen, sums.busy_s / basis, np.nan)
    devices = billed / seconds
    busy = utilization * devices
    burst = np.divide(peaks, busy, out=np.ones_like(busy), where=(busy > 0) & (busy < 0.99 * peaks))
    bills = np.stack([billed, sums.cost, sums.unpriced_s, sums.list_priced_s, *owed], axis=1)
    return Steps(starts, seconds, devices, utilization, work / basis, bills, burst)


def rows_of(
    start: int, books: Iterable[tuple[int, Amounts]], fields: Sequence[Sequence[str]] = SUMS
) -> Iterator[tuple[float, ...]]:
    """Yield a period's books, by the number of the account, as rows of a History."""
    for number, amounts in books:
        yield start, number, *(sum(getattr(amounts, name) for name in each) for each in fields)
