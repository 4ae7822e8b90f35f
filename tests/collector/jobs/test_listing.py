"""What `fleetctl jobs` says of the jobs that agents report."""

import pytest
from msgspec.structs import replace
from pytest import approx

from fleet_collector.ledger import repricing
from fleet_core.errors import InputError
from fleet_core.messages import Owner
from tests.collector.jobs.support import by_id, card, found, listing, pod, run, slurm
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Host, gpu, price_list


def test_a_job_over_two_hosts_is_one_and_ends_when_they_report_without_it(open_books):
    books = open_books(prices=ONE_DOLLAR, now=T0 + HOUR)
    hosts = [Host("h1"), Host("h2")]
    for host in hosts:
        books.send(host.sample(HOUR, [card(0, 0.9, gib=60), card(1, 0.5, gib=40)], [slurm(7)]))
    (job,) = found(books, "7")
    assert (job.state, job.hosts, job.devices, job.user) == ("running", ["h1", "h2"], 4, "ann")
    assert (job.device_hours, job.cost, job.idle_cost) == approx((4, 4, 1.2))
    assert (job.utilization, job.peak_memory_fraction, job.energy_kwh) == approx((0.7, 0.75, 2))
    books.now += DAY / 2
    assert found(books, "7")[0].state == "unknown"
    books.send(*(host.sample(60, [gpu(0), gpu(1)]) for host in hosts))
    assert [(each.state, each.cost) for each in found(books, "7")] == [("finished", approx(4))]
    assert found(books, "8") == []


def test_pods_of_one_name_are_listed_apart_and_booked_together(open_books):
    books = open_books(prices=ONE_DOLLAR)
    pods = [pod("chat-a"), pod("chat-b"), slurm(1)]
    devices = [card(0, 1.0, 0), card(1, 0.25, 1), card(2, 0.5, 1), card(3, 0.0, 2)]
    books.send(Host().sample(HOUR, devices, pods))
    assert books.rows("workload")["chat"]["cost"] == approx(3)
    assert [job.name for job in listing(books).jobs] == [
        "chat-b",
        "chat-a",
        "train",
    ]
    assert listing(books, sort="utilization").jobs[0].id == "1"
    assert [job.cost for job in found(books, "prod/chat-b")] == approx([2])
    assert found(books, "dev/chat-b") == []
    top = listing(books, where=("namespace=PROD",), limit=1)
    assert (len(top.jobs), top.count, top.total.cost) == (1, 2, approx(3))
    with pytest.raises(InputError, match="did you mean user"):
        listing(books, where=("usr=ann",))


def test_two_clusters_jobs_with_one_id_stay_two(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(*(Host(s, site=s).sample(HOUR, [card(0, 1.0)], [slurm(7)]) for s in ("ams", "fra")))
    assert {job.site: job.cost for job in found(books, "7")} == approx({"ams": 1, "fra": 1})


def test_an_id_that_slurm_gives_out_again_is_another_job(open_books):
    books, host = open_books(prices=ONE_DOLLAR), Host()
    books.send(host.sample(HOUR, [card(0, 1.0)], [slurm(7)]))
    books.send(host.sample(2 * HOUR, [card(0, 1.0)], [slurm(7, user="bob")]))
    assert {job.user: job.cost for job in found(books, "7")} == approx({"ann": 1, "bob": 2})


def test_a_requeued_job_held_one_hosts_devices_at_a_time(open_books):
    books = open_books(prices=ONE_DOLLAR)
    for host in (Host("h1"), Host("h2", start=T0 + HOUR)):
        books.send(host.sample(HOUR, [card(0, 0.9), card(1, 0.0)], [slurm(7)]))
    (job,) = found(books, "7")
    assert (job.devices, job.cost, job.smaller_request) == (2, approx(4), None)


@pytest.mark.parametrize("models", ["aa", "ab"])
@pytest.mark.parametrize("shared", [False, True])
def test_a_job_with_two_engines_holds_the_devices_of_both(open_books, models, shared):
    books = open_books(prices=ONE_DOLLAR)
    engines = [replace(slurm(7), name=model, model=model) for model in models]
    devices = [card(n, 0.9, owner=n, gib=70) for n in range(2)]
    if shared:
        devices = [replace(each, owners=(Owner(0, 0.5), Owner(1, 0.5))) for each in devices]
    books.send(Host().sample(HOUR, devices, engines))
    (job,) = found(books, "7")
    assert (job.devices, job.cost, job.smaller_request) == (2, approx(2), None)


def test_a_job_that_outlasts_the_range_has_not_finished(open_books):
    books, host = open_books(now=T0), Host()
    run(books, host, HOUR, [card(0, 0.5, 0), card(1, 0.5, 1)], [slurm(1), slurm(2)])
    run(books, host, HOUR, [card(0, 0.5, 0), card(1, 0.0, None)], [slurm(1)])
    states = {n: job.state for n, job in by_id(books, until="2026-03-02T01:00").items()}
    assert states == {"1": "running", "2": "finished"}


def test_jobs_of_one_name_draw_on_a_commitment_at_their_own_hours_rate(open_books):
    capacity = "accelerator,count,price,from,term\nH100-SXM,1,0.5,2026-03-02,1y\n"
    books, host = open_books(prices=ONE_DOLLAR, capacity=capacity), Host()
    for number, devices in ((1, 1), (2, 3)):
        books.send(host.sample(HOUR, [card(n, 0.5) for n in range(devices)], [slurm(number)]))
    for change in (list, books.settle, books.archive):
        change()
        assert {n: job.cost for n, job in by_id(books).items()} == approx({"1": 0.5, "2": 2.5})


@pytest.mark.parametrize("settled", [False, True])
def test_jobs_add_up_to_the_report_under_a_commitment_and_after_a_reprice(open_books, settled):
    capacity = "accelerator,count,price,from,term\nH100-SXM,2,0.5,2026-03-02T01:00:00Z,1y\n"
    books, host = open_books(prices=ONE_DOLLAR, capacity=capacity), Host()
    for number in range(4):
        devices = [card(n, 0.2 * n, owner=n % 2) for n in range(4)]
        books.send(host.sample(HOUR / 2, devices, [slurm(number), slurm(9, "long", "bob")]))
    if settled:
        books.settle()
    assert by_id(books)["9"].cost == approx(2 + 1.5)
    books.write_tables(prices=price_list("H100-SXM,3,device-hour"))
    repricing.apply(books.ledger, books.settings.tables().terms, T0, T0 + DAY)
    assert found(books, "9")[0].cost == approx(6 + 3.5)
    for span in (
        {"until": "2026-03-02T02:00"},
        {"since": "2026-03-02T00:45", "until": "2026-03-02T01:15"},
    ):
        jobs, report = listing(books, **span).total, books.total(**span)
        assert (jobs.cost, jobs.idle_cost) == approx((report["cost"], report["idle_cost"]))


@pytest.mark.parametrize(
    ("readings", "request_", "saving"),
    [
        ([(0.9, 70), (0.9, 70), (0.0, 0), (0.0, 0)], "2 devices", 2),
        ([(0.1, 8)] * 4, "a 4g MIG slice with 1/2 of the memory", 4 - 4 / 7),
        ([(0.1, 70)] * 4, None, None),
        ([(0.1, 7)], "a 1g MIG slice with 1/8 of the memory", 6 / 7),
        ([(0.1, 15)], "a 1g MIG slice with 1/4 of the memory", 0.75),
        ([(0.9, 7)], None, None),
        ([(0.0, 0)] * 2, "no device", 2),
        ([(None, 1)] * 2, None, None),
    ],
)
def test_a_smaller_request_holds_the_peaks_of_work_and_memory(
    open_books, readings, request_, saving
):
    books, host = open_books(prices=ONE_DOLLAR), Host()
    for part in (1, 0.1):
        devices = [card(n, busy and busy * part, gib=gib) for n, (busy, gib) in enumerate(readings)]
        books.send(host.sample(HOUR / 2, devices, [slurm(1)]))
    job = by_id(books)["1"]
    assert (job.smaller_request, job.saving) == (request_, approx(saving))


def test_a_shared_device_is_paid_by_share_and_offers_no_slice(open_books):
    books = open_books(prices=ONE_DOLLAR)
    shared = gpu(0, 0.1, owners=(Owner(0, 0.25), Owner(1, 0.5)))
    books.send(Host().sample(HOUR, [shared], [slurm(1), slurm(2)]))
    assert {n: (j.cost, j.saving) for n, j in by_id(books).items()} == {
        "1": (approx(0.25), None),
        "2": (approx(0.5), None),
    }


def test_names_of_short_jobs_are_bounded_across_hosts_and_lose_no_money(open_books):
    books = open_books(prices=ONE_DOLLAR, toml="[ledger]\nshort_job_names = 3\n")
    hosts = [Host("h1"), Host("h2")]
    for n in range(20):
        run(books, hosts[n % 2], 300, [card(0, 0.5)], [slurm(n, f"try-{n}x")])
    run(books, hosts[0], 2 * HOUR, [card(0, 0.5)], [slurm(99, "long")])
    rows = books.rows("workload")
    assert rows.keys() == {"try-0x", "try-1x", "try-2x", "other", "long"}
    assert books.rows("job").keys() == rows.keys()
    assert rows["long"]["cost"] == approx(13 / 12)
    assert books.rows("user")["ann"]["cost"] == approx(20 / 12 + 2)
    assert listing(books).total.cost == approx(20 / 12 + 2)
    assert by_id(books, where=("workload=try-17x",)).keys() == {"17"}
    assert found(books, "99")[0].cost == approx(2)


def test_a_clock_that_steps_far_ahead_deletes_no_job(open_books):
    books, host = open_books(prices=ONE_DOLLAR), Host()
    books.send(host.sample(DAY, [card(0, 0.5)], [slurm(7)]))
    books.now += 500 * DAY
    books.pipeline.maintain()
    books.now -= 500 * DAY
    assert by_id(books).keys() == {"7"}


def test_old_jobs_are_forgotten_and_their_money_is_not(open_books):
    books, host = open_books(prices=ONE_DOLLAR, toml='[ledger]\nkeep_jobs = "2d"\n'), Host()
    books.send(*(host.sample(DAY, [card(0, 0.5)], [slurm(n)]) for n in range(2)))
    books.now += DAY
    books.pipeline.maintain()
    assert by_id(books).keys() == {"1"}
    assert books.total()["cost"] == approx(48)
