"""A fleet that is split over several collectors reports what it would on one."""

import csv
import io
import json
import os
import random

import msgspec
import pytest

from fleet_collector.callers import Caller
from fleet_collector.web.questions import AskExport
from fleet_core.labels import BUILT_IN
from fleet_core.messages import Histogram
from tests.collector.closing.months import close, reprice
from tests.collector.sites.support import CAPACITY, NOW, ask
from tests.support.books import H100, HOUR, Host, at, gpu, price_list, serving

SITES = ("ams", "fra", "sin")
BUDGETS = "team,monthly_budget\nsearch,100\nads,100000\n"
FIRST = at("2026-02-28T12:00")


def samples(rng, site):
    """Yield a site's samples. Racks' names recur, and only ams has the label `project`."""
    for number in range(2):
        start = FIRST + rng.randrange(3) * 900 * number
        host = Host(f"{site}{number}", start=start, site=site, rack=rng.choice(["r1", "r2"]))
        chip = rng.choice([H100, H100, "TPU v6e", "Mystery 9000"]) if number else H100
        bounds = rng.choice([(0.1, 0.5, 2.0), (0.2, 1.0)])
        # One host of each site always reports: a site that is silent has no unused capacity.
        end = NOW - 120 - number * rng.randrange(10 * HOUR)
        while length := min(rng.choice([4, 7, 9]) * HOUR + 300, end - host.time):
            work = serving(
                rng.choice(["chat", "embed"]),
                rng.randrange(10**6),
                team=rng.choice(["search", "ads", ""]),
                model=rng.choice(["llama", "qwen"]),
                input_tokens=rng.choice([None, 5000]),
                labels={"project": rng.choice(["atlas", "borea"])} if site == "ams" else {},
                ttft_seconds=Histogram(bounds, tuple(rng.randrange(50) for _ in (0, *bounds))),
            )
            readings = {"energy_joules": rng.uniform(50, 600) * length, "name": chip}
            readings |= {"memory_used_bytes": rng.randrange(80), "memory_total_bytes": 80}
            devices = [gpu(0, rng.random(), owner=0, **readings), gpu(1, rng.choice([0, None]))]
            yield host.sample(length, devices, [work])


def options(rng):
    dimensions = [*BUILT_IN, "project", "day", "month"]
    filters = [
        "team=search",
        "team=unassigned",
        "site=FRA",
        "rack=r1",
        "project=atlas",
        "host=none",
    ]
    since, until = rng.choice(
        [
            ("2026-03-01", "2026-03-03"),
            ("2026-03-02", None),
            ("2026-02", "2026-03"),
            ("2026-02-28T17:22", "2026-03-02T11:52"),
            ("30d", None),
        ]
    )
    spread = rng.random() < 0.3
    return {
        "since": since,
        "until": until,
        "tz": rng.choice(["UTC", "Asia/Kathmandu", "America/Los_Angeles"]),
        "by": tuple(rng.sample(dimensions, rng.randint(1, 3))),
        "where": tuple(rng.sample(filters, rng.choice([0, 0, 1, 2]))),
        "spread_unassigned": spread,
        "pool": ("site",) * (spread and rng.random() < 0.5),
    }


def differences(many, one, path=""):
    """Yield where two reports differ by more than the order of their sums explains."""
    if isinstance(one, dict) and many.keys() == one.keys():
        for key in one:
            yield from differences(many[key], one[key], f"{path}.{key}")
    elif isinstance(one, list) and len(many) == len(one):
        for n, pair in enumerate(zip(many, one, strict=True)):
            yield from differences(*pair, f"{path}[{n}]")
    elif many != one and not (
        many is not None and isinstance(one, float) and abs(many - one) < 1e-7 + 1e-9 * abs(one)
    ):
        yield path, many, one


def figures(report):
    found = msgspec.to_builtins(report)
    found["adjustments"].sort(key=lambda each: each["cause"])
    return {
        key: each for key, each in found.items() if key not in ("notes", "findings", "collectors")
    }


def focus(document):
    def cell(name, text):
        if name == "Tags":
            return {key: value for key, value in json.loads(text).items() if key != "collector"}
        return float(text) if name.endswith(("Cost", "Quantity", "Kwh", "Hours")) and text else text

    rows = csv.DictReader(io.StringIO(document.body.decode()))
    added = ("x_Partial", "x_MissingCollectors")
    found = [{name: cell(name, row[name]) for name in row if name not in added} for row in rows]
    return sorted(found, key=lambda r: (r["ChargePeriodStart"], r["ChargeClass"], str(r["Tags"])))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SITES_SEEDS", "1"))))
def test_a_split_fleet_reports_the_same_as_one_collector(fleet, seed):
    rng = random.Random(seed)
    pools = {site: f"H100-SXM,{rng.randint(1, 5)},0.6,{site},2026-02-28,1y\n" for site in SITES}
    ams, fra = (fleet.books(site, capacity=CAPACITY + pools[site]) for site in SITES[:2])
    # The third site is the hub's own ledger.
    hub = fleet.books(
        "sin", fleet.served(ams, fra), capacity=CAPACITY + pools["sin"], budgets=BUDGETS
    )
    whole = fleet.books("whole", capacity=CAPACITY + "".join(pools.values()), budgets=BUDGETS)
    for site, books in zip(SITES, (ams, fra, hub), strict=True):
        messages = list(samples(rng, site))
        books.send(*messages)
        whole.send(*messages)
    for books in (ams, fra, hub, whole):
        books.settle()
        if seed % 2 == 0:
            close(books, "2026-02")
            reprice(books, prices=price_list("H100-SXM,3,device-hour", "TPU-v6e,2,device-hour"))
            books.settle()
    for number in range(10):
        asked = options(rng)
        if number % 5 == 4:
            kept = tuple(each for each in asked["where"] if each != "team=unassigned")
            asked |= {"caller": Caller("ann", "viewer", ("search",)), "where": kept}
        many, one = ask(hub, **asked), ask(whole, source="ledger", **asked)
        assert not many.partial, many.notes
        assert not [*differences(figures(many), figures(one))], asked
    many, one = ask(hub, since="2026-03-02"), ask(whole, since="2026-03-02", source="ledger")
    assert not [*differences(figures(many), figures(one))]
    assert all(one.total[key] for key in ("ttft_p95_seconds", "previous_cost", "energy_kwh"))
    assert bool(ask(hub, until=None).adjustments) == (seed % 2 == 0)
    many, one = (
        ask(hub, AskExport, format="focus"),
        ask(whole, AskExport, source="ledger", format="focus"),
    )
    assert not [*differences(focus(many), focus(one))]
