"""Jobs in a telemetry file."""

from pytest import approx

from fleet_collector.app.imports import Importer
from tests.collector.jobs.support import by_id, card, found, listing, slurm
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Host

HEADER = "time,host,device,accelerator,utilization_pct"


def test_a_files_jobs_give_way_to_an_agents_and_go_with_an_undo(open_books):
    books = open_books(prices=ONE_DOLLAR)
    rows = [f"{T0 + n * HOUR},h1,0,H100-SXM,50,{n // 2},sweep,ann" for n in range(4)]
    batch = books.take("\n".join([f"{HEADER},job_id,label_job,label_user", *rows])).batch
    assert books.rows("workload").keys() == {"sweep"}
    books.send(Host(start=T0 + HOUR).sample(HOUR, [card(0, 1.0)], [slurm(7)]))
    for _ in range(2):
        assert {n: job.cost for n, job in by_id(books).items()} == approx({"0": 1, "1": 2, "7": 1})
        assert [(job.name, job.user, job.cost) for job in found(books, "0")] == [
            ("sweep", "ann", 1)
        ]
        books.settle()
    Importer(books.settings).undo(batch)
    assert by_id(books).keys() == {"7"}


def test_too_many_short_names_are_jobs_and_the_books_keep_their_money(open_books):
    books = open_books(prices=ONE_DOLLAR, toml="[ledger]\nshort_job_names = 20\n")
    rows = [f"{T0 + n * HOUR},h1,0,H100-SXM,50,run-{n},team-{n % 2}" for n in range(24)]
    rows += [f"{T0 + n * HOUR},h1,1,H100-SXM,50,chat,team-0" for n in range(24)]
    header = f"{HEADER},workload,workload_team"
    summary = books.take("\n".join([header, *rows]))
    assert "24 names held under a device-day each" in summary.warnings[0]
    assert {n: r["cost"] for n, r in books.rows("workload").items()} == {"chat": 24, "other": 24}
    assert {n: r["cost"] for n, r in books.rows("team").items()} == {"team-0": 36, "team-1": 12}
    assert (listing(books).count, found(books, "run-5")[0].team) == (24, "team-1")
    books.take("\n".join([header, f"{T0 + DAY},h1,0,H100-SXM,50,run-24,"]), interval=HOUR)
    assert books.rows("workload")["run-24"]["cost"] == 1
