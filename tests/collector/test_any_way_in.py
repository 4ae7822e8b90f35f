"""The same usage gives the same report, whichever way and in whatever order it comes.

FLEETS=500 in the environment tries more fleets than the usual few.
"""

import asyncio
import os
import random
from dataclasses import dataclass

import pytest
from pytest import approx

from fleet_collector.app import backlog
from fleet_collector.app.imports import Importer
from fleet_core.errors import ServiceError
from fleet_core.messages import Meter, Owner, Workload
from tests.support.books import DAY, HOUR, T0, Host, gpu, price_list
from tests.support.processes import fleetctl_json

COLUMNS = (
    "time,host,device,accelerator,site,team,label_room,utilization_pct,power_watts,memory_used_mib,"
    "memory_total_mib,host_watts,workload,model,workload_team,workload_label_project,output_tokens"
)
# Each with its model, team and project.
WORKLOADS = {"chat": ("llama", "search", "p1"), "rank": ("bert", "", "p2"), "etl": ("", "ads", "")}
BY = ["host", "team", "workload", "model", "accelerator", "plan", "purpose", "room", "project"]


@dataclass
class Step:
    """What one host did in one interval. Each device has percent, watts, MiB and its tenants."""

    start: int
    devices: list
    tokens: dict
    wall: int


@dataclass
class Machine:
    name: str
    team: str
    kind: str
    interval: int
    steps: list  # those that are missing are gaps

    def uuid(self, index):
        return f"GPU-{self.name}-{index:032}"

    def samples(self):
        host = Host(self.name, team=self.team, labels={"room": f"{self.name}1"})
        for step in self.steps:
            names = list(step.tokens)
            devices = [
                gpu(
                    n,
                    percent / 100,
                    id=self.uuid(n),
                    name=self.kind,
                    power_watts=watts,
                    memory_used_bytes=mib * 2**20,
                    memory_total_bytes=100 * 2**20,
                    owners=tuple(Owner(names.index(name), 1 / len(tenants)) for name in tenants),
                )
                for n, (percent, watts, mib, tenants) in enumerate(step.devices)
            ]
            workloads = [
                Workload(name, model, team, output_tokens=made, labels={"project": project})
                for name, made in step.tokens.items()
                for model, team, project in [WORKLOADS[name]]
            ]
            host.time = step.start
            meters = (Meter("host", "bmc", step.wall),)
            yield host.sample(self.interval, devices, workloads, meters=meters)

    def file(self, steps, *, by_uuid, only=None, wrong=False):
        rows = [COLUMNS]
        for step in steps:
            tokens = dict(step.tokens)  # on the first device of each workload
            for n, (percent, watts, mib, tenants) in enumerate(step.devices):
                place = [step.start, self.name, self.uuid(n) if by_uuid else n, self.kind, "ams"]
                readings = [7, 1, 100] if wrong else [percent, watts, mib]
                cells = [*place, self.team, f"{self.name}1", *readings, 100, step.wall]
                for name in tenants or [""]:
                    own = [name, *WORKLOADS.get(name, ("", "", "")), tokens.pop(name, None) or ""]
                    rows += [",".join(map(str, cells + own))] * (only in (None, n))
        return "\n".join(rows)


def machines(chance):
    for name in "abc"[: chance.randint(1, 3)]:
        size, interval = chance.randint(1, 3), chance.choice([60, 300, 420, HOUR])
        first, steps = T0 + DAY - 3 * interval + chance.choice([0, 17]), []
        for number in sorted(chance.sample(range(10), chance.randint(2, 8))):
            tenancies = [chance.sample(list(WORKLOADS), chance.randint(0, 2)) for _ in range(size)]
            devices = [(*chance.sample(range(2, 100), 3), tenants) for tenants in tenancies]
            tokens = {
                name: chance.randint(1, 10**6) if WORKLOADS[name][0] else None
                for tenants in tenancies
                for name in tenants
            }
            steps.append(Step(first + number * interval, devices, tokens, chance.randint(400, 900)))
        kind = chance.choice(["H100-SXM", "H100-SXM", "L4"])
        yield Machine(name, chance.choice(["", "infra", "ads"]), kind, interval, steps)


def tables(chance):
    prices = ["H100-SXM,4,device-hour", "H100-SXM,5,device-hour,2026-03-03", "L4,3,host-hour"]
    capacity = f"H100-SXM,{chance.randint(1, 4)},2026-03-02T23:00,2026-03-03T02:00,2"
    return {
        "prices": price_list(*prices),
        "capacity": f"accelerator,count,from,until,price\n{capacity}\n",
        "hosts": "host,team\nb,platform\n",
    }


def mixed(books, machine, chance):
    """Return things to do, in an order that may be interleaved with another machine's."""
    by_uuid, steps = chance.random() < 0.5, machine.steps
    batches = []

    def take(some, *, replace=False, **what):
        text = machine.file(some, by_uuid=by_uuid, **what)
        size = {"devices": len(steps[0].devices)}
        options = {"interval": machine.interval, "bill_gaps": DAY, "replace": replace} | size
        return lambda: batches.append(books.take(text, **options).batch)

    def some():
        first = chance.randrange(len(steps))
        return steps[first : chance.randint(first + 1, len(steps))]

    def undo_last():
        Importer(books.settings).undo(batches.pop())

    files = chance.choice(
        [
            [take(some()), take(steps)],
            [take(steps), take(some(), wrong=True, replace=True), undo_last],
            [take(some(), wrong=True, only=0), take(steps, replace=True)],
            [
                take(some(), wrong=True),
                take(steps),
                lambda: Importer(books.settings).undo(batches[0]),
            ],
        ]
    )
    samples = [sample for sample in machine.samples() for _ in range(chance.choice([0, 0, 1, 2]))]
    chance.shuffle(samples)
    return [files, [lambda sample=sample: books.send(sample) for sample in samples]]


def figures(books):
    found = {}
    for by in (BY, ["day", "team"]):
        report = books.report(since="2026-03-02", until="2026-03-04", by=by)
        for row in [report.total, *report.rows]:
            labels = tuple(row.get(name) for name in by)
            found |= {(*labels, key): value for key, value in row.items() if key not in by}
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("FLEETS", "6"))))
def test_live_by_file_and_mixed_give_one_report(open_books, seed):
    chance = random.Random(seed)
    fleet, terms = list(machines(chance)), tables(chance)
    live, filed, both = (open_books(name, **terms) for name in ("live", "filed", "both"))
    for machine in fleet:
        live.send(*machine.samples())
        text = machine.file(machine.steps, by_uuid=False)
        filed.take(text, interval=machine.interval, bill_gaps=DAY)
    expected = figures(live)
    made = sum(n or 0 for each in fleet for step in each.steps for n in step.tokens.values())
    assert (expected[*[None] * len(BY), "output_tokens"] or 0) == made
    assert figures(filed) == approx(expected, abs=1e-7)

    queues = [queue for machine in fleet for queue in mixed(both, machine, chance)]
    while queues := [queue for queue in queues if queue]:
        chance.choice(queues).pop(0)()
        chance.choice([list, list, both.settle, both.restart])()
    assert figures(both) == approx(expected, abs=1e-7)
    both.settle()
    assert figures(both) == approx(expected, abs=1e-7)


async def test_an_idle_day_gives_one_finding_as_a_backlog_as_a_file_and_in_a_backtest(open_books):
    devices = [(2, 90, 50, ["chat"])] * 2
    steps = [Step(T0 + 900 * n, devices, {"chat": 10}, 800) for n in range(96)]
    machine = Machine("a", "infra", "H100-SXM", 900, steps)
    late, filed = (open_books(name, prices=price_list("H100-SXM,4,device-hour")) for name in "ab")
    late.send(*machine.samples())
    alerts = late.settings.state_dir / "alerts.db"
    aside = alerts.rename(alerts.with_name("aside"))
    alerts.mkdir()  # a review that cannot be stored is tried again
    with pytest.raises(ServiceError):
        await backlog.review_when_quiet(late.settings, late.pipeline.tables, late.ledger)
    alerts.rmdir()
    aside.rename(alerts)
    await backlog.review_when_quiet(late.settings, late.pipeline.tables, late.ledger)
    await asyncio.to_thread(filed.take, machine.file(steps, by_uuid=True))
    tested = fleetctl_json("rules", "backtest", filed.folder / "rows.csv", "-c", filed.config)

    def idle(alerts):
        (found,) = (each for each in alerts if each["kind"] == "low_utilization")
        return found["subject"], found["labels"]["team"], round(found["money_per_month"], 6)

    day = {"since": "2026-03-02", "until": "2026-03-03"}
    assert late.report(**day).findings == filed.report(**day).findings
    first = [each for each in tested["alerts"] if each["rule"] == "WorkloadIdle"]
    assert (
        idle(first) == idle(late.report(**day).findings) == ("chat", "search", 2 * 4 * 730 * 0.98)
    )
    filed.archive()
    assert filed.report(**day).findings == late.report(**day).findings
