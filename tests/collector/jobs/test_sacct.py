"""Slurm's accounting as history. The layouts are those that sacct 22.05 printed for test jobs."""

import json
from zoneinfo import ZoneInfo

import pytest
from pytest import approx

from fleet_collector.app.imports import Importer
from fleet_collector.app.sacct_import import import_sacct
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.sacct import Accounting, is_sacct
from fleet_core.errors import InputError
from fleet_core.messages import Workload
from tests.collector.jobs.support import by_id, card, found, listing, slurm
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Host, at

HEADER = "JobID|JobIDRaw|JobName|User|Account|State|Start|End|Elapsed|NodeList|AllocTRES"
TWO = "billing=1,cpu=1,gres/gpu:h100=2,gres/gpu=2,node=1"
TIMES = "2026-03-02T00:00:00|2026-03-02T01:00:00|01:00:00"
PARSABLE = f"""{HEADER}
1|1|train-20260101|ann|vision|COMPLETED|{TIMES}|n1|{TWO}
1.batch|1.batch|batch||vision|COMPLETED|{TIMES}|n1|cpu=1,gres/gpu:h100=2,gres/gpu=2,mem=0,node=1
3|3|cpu|ann|vision|COMPLETED|{TIMES}|n1|billing=1,cpu=1,node=1
4|4|sh|ann|vision|COMPLETED|{TIMES}|n1|billing=1,cpu=1,gres/shard=2,node=1
6|6|long|bob|bio|RUNNING|2026-03-02T00:00:00|Unknown|1-00:00:00|n[08-09]|gres/gpu=2,node=2
2_1|9|a|b|bob|bio|CANCELLED by 0|{TIMES}|n2|gres/gpu:3g.40gb=1,gres/gpu=1,node=1
8_[1-3]|8|waits|bob|bio|PENDING|Unknown|Unknown|00:00:00|None assigned|
"""


def as_json(wrapped):
    """Later releases wrap some numbers, and give the state as a list."""

    def job(number, name, user, account, state, end, elapsed, nodes, gres, array=(0, None)):
        task = {"set": array[1] is not None, "infinite": False, "number": array[1] or 0}
        allocated = [{"type": "energy", "name": None, "id": 3, "count": None}]
        allocated += [{"type": "gres", "name": k, "id": 1001, "count": n} for k, n in gres.items()]
        return {"job_id": number, "name": name, "user": user, "account": account} | {
            "nodes": nodes,
            "state": {"current": [state] if wrapped else state, "reason": "None"},
            "array": {"job_id": array[0], "task_id": task if wrapped else array[1]},
            "time": {"start": T0, "end": end, "elapsed": elapsed},
            "tres": {"allocated": allocated, "requested": []},
        }

    two, part, done = {"gpu": 2, "gpu:h100": 2}, {"gpu": 1, "gpu:3g.40gb": 1}, (T0 + HOUR, HOUR)
    jobs = [
        job(1, "train-20260101", "ann", "vision", "COMPLETED", *done, "n1", two),
        job(6, "long", "bob", "bio", "RUNNING", 0, DAY, "n[08-09]", {"gpu": 2}),
        job(9, "a|b", "bob", "bio", "CANCELLED", *done, "n2", part, (2, 1)),
    ]
    return json.dumps({"meta": {}, "errors": [], "jobs": jobs}, indent=2)


def read(tmp_path, text, **options):
    (path := tmp_path / "jobs.txt").write_text(text)
    assert is_sacct(path, Options(**options))
    return Accounting(path, "jobs.txt", Options(**options), T0 + 300 * DAY)


def take(books, *rows, **options):
    (path := books.folder / "jobs.txt").write_text("\n".join([HEADER, *rows]))
    options = Options(**{"accelerator": "H100-SXM"} | options)
    return import_sacct(Importer(books.settings), path, "jobs.txt", options)


def row(number, start, end, gpus=2, name="train", user="ann", nodes="h1"):
    times = f"{T0 + int(start * HOUR)}|{T0 + int(end * HOUR)}|"
    return f"{number}|{number}|{name}|{user}|vision|COMPLETED|{times}|{nodes}|gres/gpu={gpus}"


@pytest.mark.parametrize(
    "text",
    [
        PARSABLE,
        PARSABLE.replace("\n", "|\r\n"),
        "\ufeffJobs of March\n" + PARSABLE.replace(HEADER, HEADER.upper()) + HEADER,
        PARSABLE.replace("|", ";").replace("a;b", "a|b"),
        as_json(wrapped=False),
        as_json(wrapped=True),
    ],
    ids=["parsable2", "parsable", "titled", "semicolons", "json", "later json"],
)
def test_each_layout_gives_the_same_runs(tmp_path, text):
    runs = read(tmp_path, text).runs
    assert [(r.job.job_id, r.job.alias, r.job.name, r.job.outcome) for r in runs] == [
        ("1", "", "train-20260101", "completed"),
        ("6", "", "long", ""),
        ("9", "2_1", "a|b", "cancelled"),
    ]
    assert [(r.account, r.start_ms / 1000, r.end_ms / 1000, r.nodes, r.devices) for r in runs] == [
        ("vision", T0, T0 + HOUR, ["n1"], 2),
        ("bio", T0, T0 + DAY, ["n08", "n09"], 1),
        ("bio", T0, T0 + HOUR, ["n2"], 3 / 7),
    ]


def test_the_elapsed_time_places_an_end_in_a_repeated_hour(tmp_path):
    line = f"1|1|a|u|x|COMPLETED|2026-10-25T01:30:00|2026-10-25T02:30:00|02:00:00|n1|{TWO}"
    (run,) = read(tmp_path, f"{HEADER}\n{line}", zone=ZoneInfo("Europe/Paris")).runs
    assert (run.start_ms / 1000, run.end_ms / 1000) == (
        at("2026-10-24T23:30"),
        at("2026-10-25T01:30"),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("JobID    JobName  Partition\n----- ----- -----\n", "line 1: .*fixed width.*--parsable2"),
        ("JobID|JobName|Start|End\n", "line 1: there is no NodeList or AllocTRES column"),
        (PARSABLE.replace("2026-03-02T00:00:00", "Ystday 12:00"), "line 2: 'Ystday 12:00' is not"),
        (PARSABLE[:150], "line 2: 8 cells under 11"),
        (f"{HEADER}\n3|3|cpu|ann|x|COMPLETED|{TIMES}|n1|cpu=1", "AccountingStorageTRES"),
        (PARSABLE.replace("2026", "2031"), "line 2: ends in the future"),
        (as_json(wrapped=False)[:900], "not the whole output"),
        ('{"jobs": [], "errors": [{"error": "no slurmdbd"}]}', "sacct failed.*no slurmdbd"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_without_telemetry_jobs_are_billed_once_as_unobserved_until_undone(open_books):
    books = open_books(prices=ONE_DOLLAR)
    first = take(books, row(1, 0, 1, 4, nodes="h[1-2]"))
    assert "no telemetry of h1, h2" in first.warnings[0]
    again = take(books, row(1, 0, 1.5, 4, nodes="h[1-2]"))
    assert (first.cost_change, again.cost_change) == approx((4, 2))
    assert books.rows("account")["vision"]["unobserved_cost"] == approx(6)
    (job,) = found(books, "1")
    assert (job.cost, job.utilization, job.idle_cost, job.devices) == (approx(6), None, None, 4)
    Importer(books.settings).undo(again.batch)
    assert found(books, "1")[0].cost == approx(4)
    Importer(books.settings).undo(first.batch)
    assert (books.total()["cost"], listing(books).count) == (0, 0)


def test_a_task_that_is_known_only_by_its_place_in_an_array_is_not_charged_again(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(Host().sample(HOUR, [card(0, 0.5), card(1, 0.0, None)], [slurm(9, alias="7_2")]))
    take(books, row("7_2", 0, 1, 1))
    assert [job.cost for job in listing(books).jobs] == approx([1])
    assert books.total()["unallocated_cost"] == approx(1)


def telemetry(books, way):
    """Two hours of four GPUs under a fuller name. Two are 80% busy for the first half hour."""
    levels = [[0.8, 0.8, 0.0, 0.0]] * 2 + [[0.0] * 4] * 6
    if way == "agent":
        host = Host("h1.example.com")
        books.send(
            *(host.sample(900, [card(n, u, None) for n, u in enumerate(us)]) for us in levels)
        )
    else:
        rows = [
            f"{T0 + step * 900},h1.example.com,{n},H100-SXM,{busy * 100}"
            for step, each in enumerate(levels)
            for n, busy in enumerate(each)
        ]
        books.take("\n".join(["time,host,device,accelerator,utilization_pct", *rows]))


@pytest.mark.parametrize("way", ["agent", "file"])
@pytest.mark.parametrize("sacct_first", [False, True])
def test_telemetry_goes_to_the_jobs_and_is_never_billed_twice(open_books, way, sacct_first):
    books = open_books(prices=ONE_DOLLAR)
    if not sacct_first:
        telemetry(books, way)
    batch = take(books, row(1, 0, 0.5), row(2, 1.1, 3, 1, "shell", "bob")).batch
    if sacct_first:
        telemetry(books, way)
    for _ in range(2):
        total, jobs = books.total(), by_id(books)
        assert (total["cost"], total["busy_cost"], total["unobserved_cost"]) == approx((9, 0.8, 1))
        assert total["allocated_idle_cost"] == approx(0.2 + 0.9)
        assert (jobs["1"].cost, jobs["1"].utilization, jobs["1"].estimated) == approx(
            (1, 0.8, True)
        )
        assert (jobs["2"].cost, jobs["2"].utilization, jobs["2"].saving) == (approx(1.9), 0, None)
        assert books.rows("user")["bob"]["cost"] == approx(1.9)
        books.settle()
    Importer(books.settings).undo(batch)
    assert (books.total()["cost"], books.total()["allocated_idle_cost"]) == approx((8, 0))


def test_what_an_agent_says_of_a_job_stands(open_books):
    books, host = open_books(prices=ONE_DOLLAR), Host()
    devices = [card(0, 0.5), card(1, 0.5), card(2, 0.0, None)]
    books.send(host.sample(HOUR, devices, [slurm(1)]))
    books.send(host.sample(HOUR, [card(n, 0.0, None) for n in range(3)]))
    assert take(books, row(1, 0, 1.01)).cost_change == approx(0)
    (job,) = found(books, "1")
    assert (job.cost, job.estimated) == (approx(2), False)


def test_work_that_is_attributed_keeps_its_owner_and_jobs_never_exceed_their_host(open_books):
    books = open_books(prices=ONE_DOLLAR)
    devices = [card(0, 0.9, 0), card(1, 0.1, 1)]
    books.send(Host().sample(HOUR, devices, [Workload("train"), Workload("python")]))
    before = books.rows("workload")
    take(books, row(1, 0, 1, 1, "eval"), row(2, 0, 1, 1, "train-20260302"), row(3, 0, 1, 3, "big"))
    assert books.rows("workload") == before
    assert (by_id(books)["2"].utilization, listing(books).total.cost) == approx((0.9, 2))
