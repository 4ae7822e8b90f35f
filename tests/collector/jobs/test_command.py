"""`fleetctl jobs`, on the collector's host and from a compute node."""

import csv
import io
import threading
import time

import pytest

from fleet_core.errors import InputError
from fleetctl.simulator import build_fleet
from fleetctl.simulator.sampling import payloads
from tests.collector.jobs.support import card, listing, pod, slurm
from tests.collector.web.test_commands import run
from tests.support.books import HOUR, ONE_DOLLAR, T0, Books, Host
from tests.support.servers import open_url
from tests.support.web import server


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    now = int(time.time())
    with Books(tmp_path_factory.mktemp("jobs"), now=now, prices=ONE_DOLLAR) as books:
        books.host = Host(start=now - HOUR)
        devices = [card(0, 0.9, gib=70), card(1, 0.0), card(2, 0.5, 1)]
        books.send(books.host.sample(HOUR, devices, [slurm(7, "=train\x1b[2J"), pod("chat-a")]))
        with server(books) as url:
            books.url = url
            yield books


@pytest.mark.parametrize("words", ["", "--user ann --format csv", "prod/chat-a", "7 --format json"])
def test_it_prints_the_same_through_the_api(site, words):
    local = run("jobs", *words.split(), "--config", site.config).stdout
    assert run("jobs", *words.split(), "--url", site.url).stdout == local
    assert "chat-a" in local or "ann" in local


def test_names_stay_text(site):
    assert "=train\\x1b[2J" in run("jobs", "--config", site.config).stdout
    text = run("jobs", "--config", site.config, "--format", "csv", "--limit", 1).stdout
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["name"][:7], float(row["cost"])) == ("'=train", pytest.approx(2))


def test_an_epilog_never_fails_for_a_job_without_samples_and_can_use_curl(site):
    assert run("jobs", 8, "--url", site.url, "--wait", "1h").stdout.startswith("No sample has")
    with open_url(f"{site.url}/api/v1/jobs/7/text") as reply:
        text = reply.read().decode()
    assert text == run("jobs", 7, "--url", site.url).stdout
    assert "its last sample is on its way" in text
    assert "1 device would have held its peaks, and saved $1.00" in text
    with pytest.raises(InputError, match="--since is for a list"):
        run("jobs", 7, "--since", "1d", "--url", site.url)


def test_it_waits_for_the_last_sample(open_books):
    now = int(time.time())
    books, host = open_books(now=now, prices=ONE_DOLLAR), Host(start=now - HOUR)
    books.send(host.sample(HOUR - 20, [card(0, 0.9, gib=70)], [slurm(7)]))
    said = []
    words = ("jobs", 7, "--config", books.config, "--wait", "60s")
    waiting = threading.Thread(target=lambda: said.append(run(*words).stdout))
    waiting.start()
    waiting.join(0.5)
    assert not said
    books.send(host.sample(10, [card(0, 0.9)], [slurm(7)]), host.sample(10, [card(0, 0, None)]))
    waiting.join()
    assert "; finished" in said[0]


def test_the_simulators_holders_have_jobs_and_both_kinds_of_idle_cost(open_books):
    books = open_books()
    books.send(*payloads(build_fleet(devices=24, holders=True), T0, T0 + HOUR, 900))
    jobs = {job.workload: job for job in listing(books).jobs}
    assert (len(jobs["pretrain"].hosts), jobs["notebook"].smaller_request) == (2, "no device")
    assert "MIG" in jobs["evaluate"].smaller_request
    assert books.total()["unallocated_cost"] == pytest.approx(jobs["evaluate"].cost)
