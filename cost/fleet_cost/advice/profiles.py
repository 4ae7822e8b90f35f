"""What one workload did on one accelerator, period by period."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from statistics import median_low
from typing import NamedTuple

import numpy as np

from fleet_core.units import DAY, HOUR
from fleet_cost.advice.steps import Bill, Step, Steps
from fleet_cost.usage import Account

# Periods in which the hosts are looked at one by one, which is dear in a large fleet.
_SAMPLED = 7
_BINS, _STEPS_PER_BIN = 10, 9
# A workload scales itself if its size, or its span against its time present, differs this much.
_COMES_AND_GOES = 1.25


class Place(NamedTuple):
    """What tells one profile from another."""

    site: str
    workload: str
    model: str
    accelerator: str
    team: str = ""
    namespace: str = ""

    @classmethod
    def of(cls, account: Account) -> "Place":
        """Return the profile that an account belongs to."""
        return cls._make(map(account.value, cls._fields))


# The p95 seconds to the first token, of a request's mean for each further one, and of single gaps.
Latencies = tuple[float | None, float | None, float | None]


class Sums(NamedTuple):
    """The amounts that advice reads. All add up, except the last, of which the greatest counts."""

    busy_s: float
    idle_s: float
    unobserved_s: float
    cost: float
    prepaid_cost: float
    unpriced_s: float
    list_priced_s: float
    input_tokens: float
    cached_tokens: float
    output_tokens: float
    requests: float
    units: float
    counted_s: float  # above zero if output, requests or units were known
    joules: float
    powered_s: float
    modelled_s: float
    peak_memory_fraction: float


class HostTime(NamedTuple):
    """One host's part of a step."""

    busy_s: float
    billed_s: float
    counted_s: float  # above zero if any count of its work was known


class CountedShare(NamedTuple):
    """The part of the busy time that was on hosts that counted work, and such a host's devices."""

    share: float
    host_devices: float


@dataclass(frozen=True, eq=False)
class Profile:
    """A workload's history. Its labels are those of its largest account."""

    account: Account
    plans: frozenset[str]
    steps: Steps
    watched: float  # the seconds from the start of the fleet's history to its end
    usage: Sums
    # By the starts of steps. These are dear, so they are read only when asked for.
    latencies: Callable[[Sequence[float]], Iterable[Latencies]]
    hosts_at: Callable[[float], Sequence[HostTime]]
    terms_since: float = 0.0  # when a price or a commitment that concerns it last changed

    @property
    def name(self) -> str:
        """What to call it."""
        return self.account.workload or self.account.model

    def latency_at(self, start: float) -> Latencies:
        """Return the latencies of one step."""
        (found,) = self.latencies([start])
        return found

    @cached_property
    def first(self) -> float:
        """When its first step starts."""
        return float(self.steps.start[0])

    @cached_property
    def last(self) -> float:
        """When its last step starts."""
        return float(self.steps.start[-1])

    @cached_property
    def seconds(self) -> float:
        """How long it was seen."""
        return float(self.steps.seconds.sum())

    @cached_property
    def span(self) -> float:
        """The seconds that the steps stand for, with the pauses between them.

        A lone gap is an outage. A workload that comes and goes has pauses at its ends too.
        """
        gaps = np.diff(self.steps.start) - self.steps.seconds[:-1]
        if len(gaps := gaps[gaps > 0]) < 2:
            return self.seconds
        seen = self.seconds + float(gaps.sum())
        if seen <= _COMES_AND_GOES * self.seconds:
            return seen
        days = math.ceil(seen / DAY - 0.01) * DAY if seen > DAY else seen
        return max(days, self.watched) if seen > self.watched / 2 else days

    @cached_property
    def devices(self) -> float:
        """Its size now. The last period alone may lack hosts that have yet to report."""
        return round(float(self.steps.devices[-3:].max()), 2)

    @cached_property
    def by_load(self) -> list[list[int]]:
        """The indexes of its steps that had load, in groups of like load, the lightest first."""
        loaded = np.flatnonzero(self.steps.load > 0)
        ranked = loaded[np.argsort(self.steps.load[loaded], kind="stable")].tolist()
        bins = max(min(_BINS, len(ranked) // 3), 1)
        edges = pairwise(len(ranked) * index // bins for index in range(bins + 1))
        return [ranked[low:high] for low, high in edges if low < high]

    @cached_property
    def samples(self) -> list[list[int]]:
        """A few of each of those groups, spread evenly over it."""
        return [group[:: math.ceil(len(group) / _STEPS_PER_BIN)] for group in self.by_load]

    @cached_property
    def sample(self) -> Steps:
        """The steps of those samples, which are the ones whose latency is read."""
        return self.steps[np.array([*chain(*self.samples)], int)]

    @cached_property
    def coverage(self) -> CountedShare | None:
        """How much of it usually counted its work, if any of it did."""
        loaded = np.flatnonzero(self.steps.load > 0)
        # The roundest starts in binary are spread evenly, and the same for most workloads.
        starts = self.steps.start[loaded].astype(np.int64)
        sample = self.steps[loaded[np.argsort(-(starts & -starts), kind="stable")[:_SAMPLED]]]
        found = [c for step in sample if (c := _coverage(self.hosts_at(step.start), step))]
        return median_low(found) if found else None

    @cached_property
    def varies(self) -> bool:
        """Whether the device count comes and goes, as opposed to having changed once."""
        if self.span > _COMES_AND_GOES * self.seconds:
            return True
        counts = np.sort(self.steps.devices)
        few, many = counts[len(counts) // 10], counts[-1 - len(counts) // 10]
        large = self.steps.devices > (few + many) / 2
        return bool(many > _COMES_AND_GOES * few and (large[1:] != large[:-1]).sum() >= 2)

    @cached_property
    def bill(self) -> Bill:
        """What it was charged under today's terms and at today's size, which a mean would blur."""
        recent = self.steps.start >= min(self.terms_since, self.last)
        as_large = recent & (abs(self.steps.devices - self.devices) < 0.5)
        kept = as_large if as_large.any() and not self.varies else recent
        return Bill._make(self.steps.bills[kept].sum(0).tolist())

    @cached_property
    def rate(self) -> float | None:
        """What a device-hour costs, all in, unless some have no price."""
        bill = self.bill
        if bill.unpriced_s > 0.01 * bill.billed_s:
            return None
        return bill.cost / (bill.billed_s - bill.unpriced_s) * HOUR

    @cached_property
    def at_list_price(self) -> bool:
        """Whether the catalogue prices most of it."""
        return self.bill.list_priced_s > self.bill.billed_s / 2

    @cached_property
    def watts(self) -> float | None:
        """One device's mean draw."""
        return self.usage.joules / self.usage.powered_s if self.usage.powered_s else None

    @property
    def measure(self) -> str:
        """What its load counts. Only like measures can be compared."""
        usage = self.usage
        if usage.output_tokens:
            return "tokens" if usage.input_tokens else "output tokens"
        if usage.units:
            return self.account.unit or "units"
        return "input tokens" if usage.input_tokens else "requests"

    @property
    def mix(self) -> float:
        """Uncached input tokens for each output token."""
        usage = self.usage
        return _uncached(usage) / usage.output_tokens if usage.output_tokens else 0.0

    @property
    def cached(self) -> float:
        """The part of its input that was cached."""
        usage = self.usage
        return 1 - _uncached(usage) / usage.input_tokens if usage.input_tokens else 0.0

    @property
    def request(self) -> tuple[float, float] | None:
        """The mean request's input and output tokens."""
        usage = self.usage
        if not (usage.requests and usage.input_tokens and usage.output_tokens):
            return None
        return usage.input_tokens / usage.requests, usage.output_tokens / usage.requests


def _coverage(hosts: Sequence[HostTime], step: Step) -> CountedShare | None:
    counting = [host for host in hosts if host.counted_s]

    def seconds(some: Sequence[HostTime]) -> float:
        return sum(each.busy_s if step.utilization else each.billed_s for each in some)

    if not seconds(counting):
        return None
    devices = sum(each.billed_s for each in counting) / len(counting) / step.seconds
    return CountedShare(seconds(counting) / seconds(hosts), devices)


def _uncached(usage: Sums) -> float:
    return max(usage.input_tokens - usage.cached_tokens, 0)
