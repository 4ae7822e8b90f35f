"""What one workload did on one accelerator, period by period."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from heapq import nlargest
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from fleet_core.units import DAY, HOUR
from fleet_cost.quantities import add_all
from fleet_cost.usage import Account, Amounts, Charges, Usage, charges_of, tidy, total, usage_of

# What an uncached input token costs against an output token: the estimate, and its plausible ends.
INPUT_WEIGHT = 0.25
INPUT_WEIGHTS = (0.1, 0.5)
# Periods in which the hosts are looked at one by one, which is dear in a large fleet.
_SAMPLED = 7
_SUMMED_AT_ONCE = 24
# A correction leaves fewer seconds than this behind in the books.
_SPECK = 1e-3
# A workload scales itself if its size, or its span against its time present, differs this much.
COMES_AND_GOES = 1.25
_PREPAID = ("committed", "owned")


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


class Interval(NamedTuple):
    """One period of the ledger."""

    start: float
    seconds: float
    accounts: Mapping[Account, Amounts]


class Bill(NamedTuple):
    """What some device time cost."""

    billed_s: float = 0.0
    cost: float = 0.0
    unpriced_s: float = 0.0
    list_priced_s: float = 0.0
    prepaid_s: float = 0.0  # on committed or owned devices
    prepaid_all_in: float = 0.0  # what that time cost, with electricity and overheads
    owed: float = 0.0  # whether or not they are used


class Step(NamedTuple):
    """One period of one profile. Load is work per second: see `work`."""

    start: float
    seconds: float
    devices: float
    utilization: float | None
    load: float | None  # per device
    bill: Bill = Bill()
    burst: float = 1.0  # its busiest sample over its mean, by utilization

    @property
    def prepaid(self) -> float:
        """How many of its devices were committed or owned."""
        return self.bill.prepaid_s / self.seconds

    def demand(self, headroom: float) -> float:
        """Return the load to size for: the mean, or more if a burst would exceed the headroom."""
        return (self.load or 0) * self.devices * max(1, self.burst / (1 + headroom))


class CountedShare(NamedTuple):
    """The part of the busy time that was on hosts that counted work, and such a host's devices."""

    share: float
    host_devices: float


@dataclass(frozen=True, eq=False)
class Profile:
    """A workload's history. Its labels are those of its largest account."""

    account: Account
    plans: frozenset[str]
    steps: Sequence[Step]
    span: float  # the seconds that the steps stand for, with the pauses between them
    charges: Charges
    usage: Usage
    # By a step's start. Quantiles are dear, so they are worked out only when asked for.
    latency_at: Callable[[float], Latencies]
    hosts_at: Callable[[float], Sequence[Usage]]
    terms_since: float = 0.0  # when a price or a commitment that concerns it last changed

    @property
    def name(self) -> str:
        """What to call it."""
        return self.account.workload or self.account.model

    @cached_property
    def seconds(self) -> float:
        """How long it was seen."""
        return sum(step.seconds for step in self.steps)

    @cached_property
    def devices(self) -> float:
        """Its size now. The last period alone may lack hosts that have yet to report."""
        return round(max(step.devices for step in self.steps[-3:]), 2)

    @cached_property
    def coverage(self) -> CountedShare | None:
        """How much of it usually counted its work, if any of it did."""
        sample = nlargest(_SAMPLED, (step for step in self.steps if step.load), key=_roundness)
        found = [c for step in sample if (c := _coverage(self.hosts_at(step.start), step))]
        return median_low(found) if found else None

    @cached_property
    def varies(self) -> bool:
        """Whether the device count comes and goes, as opposed to having changed once."""
        if self.span > COMES_AND_GOES * self.seconds:
            return True
        counts = sorted(step.devices for step in self.steps)
        few, many = counts[len(counts) // 10], counts[-1 - len(counts) // 10]
        large = [step.devices > (few + many) / 2 for step in self.steps]
        return many > COMES_AND_GOES * few and sum(a != b for a, b in pairwise(large)) >= 2

    @cached_property
    def bill(self) -> Bill:
        """What it was charged under today's terms and at today's size, which a mean would blur."""
        steps = [step for step in self.steps if step.start >= self.terms_since] or self.steps
        if not self.varies:
            steps = [s for s in steps if abs(s.devices - self.devices) < 0.5] or steps
        return Bill._make(map(sum, zip(*(step.bill for step in steps), strict=True)))

    @property
    def rate(self) -> float | None:
        """What a device-hour costs, all in, unless some have no price."""
        bill = self.bill
        if bill.unpriced_s > 0.01 * bill.billed_s:
            return None
        return bill.cost / (bill.billed_s - bill.unpriced_s) * HOUR

    @property
    def at_list_price(self) -> bool:
        """Whether the catalogue prices most of it."""
        return self.bill.list_priced_s > self.bill.billed_s / 2

    @property
    def watts(self) -> float | None:
        """One device's mean draw."""
        seconds = self.usage.measured_s + self.charges.modelled_s
        return (self.usage.measured_j + self.charges.modelled_j) / seconds if seconds else None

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


def _roundness(step: Step) -> int:
    """The roundest starts in binary are spread evenly, and the same for most workloads."""
    return int(step.start) & -int(step.start)


def _coverage(hosts: Sequence[Usage], step: Step) -> CountedShare | None:
    counting = [h for h in hosts if h.input_s or h.output_s or h.requests_s or h.units_s]

    def seconds(some: Sequence[Usage]) -> float:
        return sum(each.busy_s if step.utilization else each.billed_s for each in some)

    if not seconds(counting):
        return None
    devices = sum(each.billed_s for each in counting) / len(counting) / step.seconds
    return CountedShare(seconds(counting) / seconds(hosts), devices)


def _uncached(usage: Usage) -> int:
    return max(usage.input_tokens - usage.cached_tokens, 0)


def work(usage: Usage) -> float | None:
    """Return output tokens plus weighted input tokens; for other models, what they count."""
    if tokens := usage.output_tokens + INPUT_WEIGHT * _uncached(usage):
        return tokens
    if max(usage.units_s, usage.requests_s, usage.output_s) > _SPECK:
        return usage.units or usage.requests
    return None


def build_profiles(
    intervals: Iterable[Interval],
    latency_at: Callable[[Place, float], Latencies],
    hosts_at: Callable[[Place, float], Sequence[Usage]],
    peaks_of: Callable[[Place], Mapping[float, float]] = lambda _: {},
) -> list[Profile]:
    """Return a profile for each tenant's named workload or model on each accelerator and site.

    `peaks_of` gives the most busy devices in any sample, by the start of the interval.
    """
    steps: dict[Place, list[Step]] = defaultdict(list)
    rows: dict[Place, dict[Account, list[Amounts]]] = defaultdict(lambda: defaultdict(list))
    place_of, first, last = cache(_place_of), math.inf, 0.0
    for interval in intervals:
        first, last = min(first, interval.start), interval.start + interval.seconds
        parts: dict[Place, list[Amounts]] = defaultdict(list)
        prepaid: dict[Place, list[Amounts]] = defaultdict(list)
        for account, amounts in interval.accounts.items():
            if (place := place_of(account)) and amounts.billed_s > _SPECK:
                parts[place].append(amounts)
                (kept := rows[place][account]).append(amounts)
                if len(kept) > _SUMMED_AT_ONCE:
                    kept[:] = [add_all(kept)]
                if account.plan in _PREPAID:
                    prepaid[place].append(amounts)
        for place, own in parts.items():
            if step := _step(interval, add_all(own), total(prepaid[place])):
                steps[place].append(step)
    profiles = []
    for place in sorted(steps):
        peaks, sums = peaks_of(place), {each: total(own) for each, own in rows[place].items()}
        whole = tidy(total(sums.values()))
        profiles.append(
            Profile(
                max(sums, key=lambda account: sums[account].billed_s),
                frozenset(account.plan for account in sums),
                [_with_burst(step, peaks.get(step.start)) for step in steps[place]],
                _span(steps[place], last - first),
                charges_of(whole),
                usage_of(whole),
                partial(latency_at, place),
                partial(hosts_at, place),
            )
        )
    return profiles


def _place_of(account: Account) -> Place | None:
    return Place.of(account) if account.accelerator and account.held else None


def _step(interval: Interval, usage: Amounts, prepaid: Amounts) -> Step | None:
    observed = usage.busy_s + usage.idle_s
    if (billed := observed + usage.unobserved_s) <= 0:
        return None
    done = work(usage)
    # A silent host's tokens are missing too, so the observed devices stand for all of them.
    load = None if done is None else done / (observed if observed > billed / 2 else billed)
    utilization = usage.busy_s / observed if observed > billed / 2 else None
    start, seconds, _ = interval
    bill = Bill(
        *(billed, usage.cost, usage.unpriced_s, usage.list_priced_s),
        *(prepaid.billed_s, prepaid.cost, prepaid.prepaid_cost),
    )
    return Step(start, seconds, billed / seconds, utilization, load, bill)


def _with_burst(step: Step, peak: float | None) -> Step:
    busy = (step.utilization or 0) * step.devices
    return Step(*step[:-1], peak / busy) if peak and 0 < busy < 0.99 * peak else step


def _span(steps: Sequence[Step], watched: float) -> float:
    """A lone gap is an outage. A workload that comes and goes has pauses at its ends too."""
    gaps = [gap for a, b in pairwise(steps) if (gap := b.start - a.start - a.seconds) > 0]
    present = sum(step.seconds for step in steps)
    if len(gaps) < 2:
        return present
    seen = present + sum(gaps)
    if seen <= COMES_AND_GOES * present:
        return seen
    days = math.ceil(seen / DAY - 0.01) * DAY if seen > DAY else seen
    return max(days, watched) if seen > watched / 2 else days
