"""Made-up fleets, priced by the real cost function."""

import math
from dataclasses import dataclass, field

import numpy as np

from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.history import History, build_profiles, rows_of
from fleet_cost.advice.policy import Policy
from fleet_cost.advice.verdicts import advise_fleet
from fleet_cost.pricing import price_period
from fleet_cost.tables import load_tables
from fleet_cost.tariffs import Tariffs
from fleet_cost.throughput.models import shipped_models
from fleet_cost.usage import Series, Usage

START = 1_780_012_800  # a midnight
PERIOD = 900
LLAMA = "meta-llama/Meta-Llama-3.1-70B-Instruct-FP8"


def daily(peak, trough=0.5):
    """Return a load by the period, as a part of capacity, that swings once a day."""
    return lambda n: peak * (1 - (1 - trough) * (1 + math.cos(2 * math.pi * n / 96)) / 2)


@dataclass
class Served:
    """A deployment whose devices each make `capacity` output tokens a second when full."""

    name: str
    accelerator: str
    devices: object  # a number, or a function of the period
    capacity: float
    load: object = field(default_factory=lambda: daily(0.8))
    model: str = LLAMA
    utilization: object = lambda load: load
    tpot: object = None  # a function of the load
    itl: object = None  # likewise, for single gaps between tokens
    cached: float = 0
    memory: float = 0
    request: tuple = (1000, 250)
    site: str = ""
    purpose: str = ""
    watts: float = 0
    counts_requests: bool = True

    def row(self, n):
        devices = self.devices(n) if callable(self.devices) else self.devices
        seconds, load = devices * PERIOD, self.load(n)
        output = round(self.capacity * load * seconds)
        busy = self.utilization(load)
        usage = Usage(
            busy_s=seconds * (busy or 0),
            idle_s=0 if busy is None else seconds * (1 - busy),
            unobserved_s=seconds if busy is None else 0,
            measured_j=self.watts * seconds,
            measured_s=seconds if self.watts else 0,
            input_tokens=output * self.request[0] // self.request[1],
            cached_tokens=round(self.cached * output * self.request[0] / self.request[1]),
            peak_memory_fraction=self.memory,
            output_tokens=output,
            requests=output // self.request[1] * self.counts_requests,
            input_s=PERIOD,
            output_s=PERIOD,
            requests_s=PERIOD * self.counts_requests,
        )
        labels = {"workload": self.name, "model": self.model, "purpose": self.purpose}
        return Series(self.name, self.site, accelerator=self.accelerator, **labels), usage


def advise(folder, served, prices, *, periods=96, runs=(), tables=None, currency="USD", **policy):
    """Return advice by workload. `tables` has the text of any more of them."""
    rows = "".join(f"{chip},{price},device-hour,2020-01-01\n" for chip, price in prices.items())
    texts = {"prices": "accelerator,price,per,from\n" + rows} if prices else {}
    paths = {}
    for name, text in (texts | (tables or {})).items():
        paths[name] = folder / f"{name}.csv"
        paths[name].write_text(text)
    loaded = load_tables(**paths, currency=currency)
    tariffs, by_name = Tariffs(loaded.terms), {each.name: each for each in served}

    starts, numbers, rows = range(START, START + periods * PERIOD, PERIOD), {}, []
    for n, start in enumerate(starts):
        books = price_period(tariffs, start, start + PERIOD, [each.row(n) for each in served])
        rows += rows_of(start, ((numbers.setdefault(a, len(numbers)), books[a]) for a in books))

    def latency_at(place, start):
        each = by_name[place.workload]
        load = each.load((start - START) // PERIOD)
        return (
            0.3 if each.tpot or each.itl else None,
            *(f and f(load) for f in (each.tpot, each.itl)),
        )

    def latencies(place, starts):
        return [latency_at(place, start) for start in starts]

    seconds = dict.fromkeys(starts, PERIOD)
    profiles = build_profiles(History(seconds, np.array(rows), dict(enumerate(numbers)), latencies))
    now = START + periods * PERIOD
    fleet = AdvisedFleet(profiles, loaded, Policy(**policy), shipped_models(), runs, now)
    return {each.workload: each for each in advise_fleet(fleet)[0]}


def option(advice, accelerator, *kinds):
    kinds = kinds or ("move", "smaller")
    return next(o for o in advice.options if o.accelerator == accelerator and o.kind in kinds)


def why_not(advice, candidate):
    return next(each.reason for each in advice.rejected if each.candidate == candidate)
