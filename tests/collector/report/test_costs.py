"""What things cost, from samples and tables to the report."""

import pytest
from pytest import approx

from fleet_core.messages import Histogram, Meter, Owner, Workload
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Host, gpu, price_list, serving

KWH = 3.6e6


def split(row):
    return [row["busy_cost"], row["idle_cost"], row["unobserved_cost"]]


def test_a_cheap_chip_at_30_percent_costs_more_per_token_than_a_dear_one_at_80(open_books):
    books = open_books(prices=price_list("TPU-v6e,1.38,device-hour", "H100-SXM,2.50,device-hour"))
    books.send(
        Host("tpu").sample(HOUR, [gpu(0, 0.3, name="TPU v6e", owner=0)], [serving("a", 300_000)]),
        Host("gpu").sample(HOUR, [gpu(0, 0.8, owner=0)], [serving("b", 800_000)]),
    )
    cheap, dear = (books.rows("accelerator")[name] for name in ("TPU-v6e", "H100-SXM"))
    assert cheap["cost_per_million_output_tokens"] == approx(4.6)
    assert dear["cost_per_million_output_tokens"] == approx(3.125)
    assert cheap["no_idle_cost_per_million_output_tokens"] == approx(1.38)
    assert dear["no_idle_cost_per_million_output_tokens"] == approx(2.5)


def test_an_unknown_accelerator_is_unpriced_and_makes_no_token_cheaper(open_books):
    """https://github.com/opencost/opencost/issues/2215"""
    books = open_books(prices=ONE_DOLLAR)
    books.send(
        Host("a").sample(HOUR, [gpu(name="Mystery 9000", owner=0)], [serving("a", 10**6)]),
        Host("b").sample(HOUR, [gpu(owner=0)], [serving("b", 10**6)]),
    )
    report = books.report(by=["accelerator"])
    mystery = report.rows[1]
    assert (mystery["cost"], mystery["cost_per_million_output_tokens"]) == (None, None)
    assert (report.total["device_hours"], report.total["unpriced_device_hours"]) == (2, 1)
    assert report.total["cost_per_million_output_tokens"] == approx(1)
    assert report.coverage.unpriced_accelerators == ["Mystery 9000"]


@pytest.mark.parametrize(("per", "cost"), [("device-hour", 8), ("host-hour", 1)])
def test_a_price_means_its_unit(open_books, per, cost):
    """https://github.com/opencost/opencost/issues/3160"""
    books = open_books(prices=price_list(f"H100-SXM,1.00,{per}"))
    books.send(Host().sample(HOUR, [gpu(n, 0.25) for n in range(8)]))
    assert split(books.total()) == approx([cost / 4, cost * 3 / 4, 0])


def test_a_shared_device_is_priced_and_powered_once(open_books):
    """https://github.com/opencost/opencost/issues/2901
    https://github.com/NVIDIA/dcgm-exporter/issues/582"""
    books = open_books(prices=ONE_DOLLAR)
    thirds = tuple(Owner(n, 0.333333) for n in range(3))
    books.send(Host().sample(HOUR, [gpu(owners=thirds, energy_joules=KWH)], map(Workload, "abc")))
    rows = books.rows("workload")
    assert [(row["cost"], row["energy_kwh"]) for row in rows.values()] == [
        approx((1 / 3, 1 / 3))
    ] * 3


def test_mig_is_unobserved_and_never_idle_but_for_slices_that_are_measured(open_books):
    """https://github.com/NVIDIA/dcgm-exporter/issues/216"""
    books = open_books(prices=ONE_DOLLAR)
    slices = (Owner(0, 0.5, 0.8), Owner(1, 0.25))
    books.send(Host().sample(HOUR, [gpu(0, None, owners=slices)], map(Workload, "ab")))
    rows = books.rows("workload")
    assert split(rows["a"]) == approx([0.4, 0.1, 0])
    assert split(rows["b"]) == split(rows["unassigned"]) == approx([0, 0, 0.25])
    assert rows["b"]["utilization"] is None


def test_inventory_is_the_physical_devices_whether_or_not_anyone_holds_them(open_books):
    """https://github.com/kubecost/kubecost/issues/1978"""
    books = open_books(prices=ONE_DOLLAR)
    lost = gpu(1, None, status="lost")
    books.send(Host().sample(HOUR, [gpu(0, 0.0), lost], [serving(output_tokens=None)]))
    total = books.total()
    assert split(total) == approx([0, 1, 1])
    assert total["unassigned_idle_cost"] == approx(1)
    assert (total["energy_kwh"], total["output_tokens"], total["peak_memory_fraction"]) == (
        None,
    ) * 3


def test_with_no_tokens_the_unit_cost_is_undefined_and_the_spend_remains(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(Host().sample(HOUR, [gpu(owner=0)], [serving(output_tokens=0)]))
    total = books.total()
    assert (total["cost"], total["output_tokens"], total["cost_per_million_output_tokens"]) == (
        1,
        0,
        None,
    )


def test_the_list_price_is_marked_and_follows_the_sites_provider(open_books):
    books = open_books(sites="site,provider\nfra,aws\n")
    books.send(Host("a").sample(), Host("b", site="fra").sample())
    report = books.report(by=["site"])
    assert [row["cost"] for row in report.rows] == approx([(6.88 + 11.0612) / 2, 6.88])
    assert report.coverage.list_priced_device_hours == 2


def test_the_most_specific_price_in_effect_wins(open_books):
    books = open_books(
        prices=price_list(
            "H100-SXM,1,device-hour",
            "H100-SXM,2,device-hour,2026-03-03",
            ",4,device-hour,,,fra",
            ",8,device-hour,,2026-03-03,,special",
        )
    )
    start = T0 + DAY - HOUR
    for name, site in [("plain", "ams"), ("sited", "fra"), ("special", "fra")]:
        books.send(Host(name, site=site, start=start).sample(2 * HOUR))
    costs = {host: row["cost"] for host, row in books.rows("host").items()}
    assert costs == approx({"plain": 1 + 2, "sited": 4 + 4, "special": 8 + 4})


def test_overheads_add_to_the_price(open_books):
    books = open_books(
        prices=price_list(
            "H100-SXM,2,device-hour",
            ",1,host-hour,,,,,,network",
            ",10,percent,,,,,,support",
        )
    )
    books.send(Host().sample(HOUR, [gpu(0), gpu(1)]))
    assert books.total()["cost"] == approx(2 * 2 * 1.1 + 1)


COMMITTED = "accelerator,count,from,until,price\nH100-SXM,4,2026-03-02,2026-03-03,0.5\n"


@pytest.mark.parametrize("settled", [False, True])
def test_a_commitment_is_billed_whether_or_not_anyone_reports(open_books, settled):
    books = open_books(prices=ONE_DOLLAR, capacity=COMMITTED)
    books.send(Host(team="search").sample(HOUR, [gpu(0, 1.0)]))
    if settled:
        books.settle()
    rows = books.rows("team")
    assert split(rows["search"]) == approx([0.5, 0, 0])
    assert split(rows["unassigned"]) == approx([0, 0, 4 * 24 * 0.5 - 0.5])
    assert books.total()["prepaid_cost"] == approx(48)


def test_use_above_a_commitment_pays_on_demand_and_cannot_borrow_from_another_hour(open_books):
    books = open_books(prices=ONE_DOLLAR, capacity=COMMITTED)
    books.send(Host().sample(HOUR, [gpu(n) for n in range(6)]))
    assert books.rows("host")["h1"]["cost"] == approx(4 * 0.5 + 2 * 1)
    assert books.total()["cost"] == approx(48 + 2)
    plans = {plan: (row["cost"], row["device_hours"]) for plan, row in books.rows("plan").items()}
    assert plans == {"committed": approx((48, 96)), "on-demand": approx((2, 2))}


def test_a_clock_that_runs_a_little_fast_stays_within_its_commitment(open_books):
    books = open_books(capacity=COMMITTED)
    books.send(Host().sample(900, [gpu(n) for n in range(4)], seconds=900.02))
    assert list(books.rows("plan")) == ["committed"]
    assert books.total()["list_priced_device_hours"] == 0


def test_a_commitment_is_billed_up_to_now_and_no_further(open_books):
    books = open_books(capacity=COMMITTED, now=T0 + HOUR + 360)
    for _ in range(2):
        assert books.total(until="2027-01-01")["cost"] == approx(1.1 * 2)
        books.settle()
    books.now += 180
    assert books.total()["cost"] == approx(1.15 * 2)


def test_owned_cost_is_purchase_plus_hosting_plus_electricity_at_the_wall(open_books):
    books = open_books(
        capacity="accelerator,count,from,host,purchase_price,life,hosting_per_month\n"
        "H100-SXM,1,2026-03-02,h1,8760,1y,73\n",
        sites="site,pue,price_per_kwh,carbon_g_per_kwh\nams,1.5,0.2,400\n",
        now=T0 + HOUR,
    )
    meters = (Meter("host", "bmc", 1000.0), Meter("rack", "pdu", 9000.0))
    books.send(Host().sample(HOUR, [gpu(energy_joules=0.6 * KWH)], meters=meters))
    total = books.total()
    assert total["cost"] == approx(1 + 0.1 + 1.0 * 1.5 * 0.2)
    assert total["prepaid_cost"] == approx(1.1)
    energy = [total[f"{scope}energy_kwh"] for scope in ("", "host_", "facility_")]
    assert (energy, total["carbon_kg"]) == (approx([0.6, 1.0, 1.5]), approx(0.6))


def test_watts_are_modelled_only_from_a_cited_figure_and_say_so(open_books):
    books = open_books()
    books.send(
        Host("a").sample(HOUR, [gpu(0, 0.5, name="TPU v6e")]),
        Host("b").sample(HOUR, [gpu(0, 0.5, name="TPU v5p")]),
        Host("c").sample(HOUR, [gpu(0, 0.5, energy_joules=0.63 * KWH)]),
    )
    rows = books.rows("host")
    assert (rows["a"]["energy_kwh"], rows["a"]["modelled_energy_fraction"]) == approx((0.21, 1))
    assert rows["b"]["energy_kwh"] is None
    total = books.total()
    assert (total["modelled_energy_fraction"], total["energy_coverage"]) == approx((0.25, 2 / 3))


def test_unit_costs_leave_out_what_served_nothing(open_books):
    books = open_books(
        prices=ONE_DOLLAR, api_prices="model,input_per_million,output_per_million\nllama,0.25,1\n"
    )
    workloads = [
        serving(output_tokens=10**6, input_tokens=4 * 10**6, requests=500),
        Workload("train", purpose="training"),
        Workload("draw", model="sdxl", units=250, unit="images"),
    ]
    books.send(
        Host().sample(HOUR, [gpu(n, owner=n, energy_joules=2e6) for n in range(3)], workloads)
    )
    expected = {
        "cost_per_million_output_tokens": 3,
        "serving_cost_per_million_output_tokens": 1,
        "serving_cost_per_million_input_tokens": 0.25,
        "serving_cost_per_million_blended_tokens": 0.5,
        "serving_cost_per_thousand_requests": 2,
        "serving_cost_per_thousand_images": 4,
        "no_idle_cost_per_thousand_images": 2,
        "joules_per_output_token": 2,
        "api_cost": 2,
        "cost_over_api": 0.5,
        "training_cost": 1,
        "inference_cost": 2,
    }
    assert {key: books.total()[key] for key in expected} == approx(expected)


def test_a_deployment_over_several_hosts_is_joined_and_counted_once(open_books):
    books = open_books(prices=ONE_DOLLAR)
    counts = {"input_tokens": 900, "output_tokens": 100, "requests": 5}

    def part(host, devices, **fields):
        held = [gpu(owner=0)] if devices else []
        return Host(host).sample(900, held, [Workload("big", **fields)])

    books.send(
        part("prefill", True, model="Llama", role="prefill", **counts | {"output_tokens": 5}),
        part("decode", True, model="Llama", role="decode", **counts),
        part("headless", True),
        part("router", False, model="llama", role="frontend", **counts),
    )
    (row,) = books.report(by=["model"]).rows
    assert {key: row[key] for key in (*counts, "model", "cost")} == counts | {
        "model": "Llama",
        "cost": 0.75,
    }


def test_a_router_and_the_pods_behind_it_count_each_token_once(open_books):
    books = open_books(prices=ONE_DOLLAR)
    here, elsewhere = ({"labels": {"namespace": name}} for name in ("search", "lab"))
    books.send(
        Host("router").sample(900, [], [serving("llama", 1000, role="frontend", **here)]),
        Host("a").sample(900, [gpu(owner=0)], [serving("chat-worker", 1000, **here)]),
        Host("b").sample(900, [gpu(owner=0)], [serving("other", 5000, **elsewhere)]),
    )
    rows = books.report(by=["namespace"]).rows
    assert {row["namespace"]: row["output_tokens"] for row in rows} == {"search": 1000, "lab": 5000}


def test_a_routers_latency_gives_way_to_that_of_the_pods_behind_it(open_books):
    books, here = open_books(), {"labels": {"namespace": "search"}}
    fast, slow = (Histogram((0.1, 1), counts) for counts in ((9, 0, 0), (0, 9, 0)))
    router = serving("llama", role="frontend", ttft_seconds=slow, **here)
    books.send(
        Host("router").sample(900, [], [router]),
        Host("a").sample(900, [gpu(owner=0)], [serving("chat", ttft_seconds=fast, **here)]),
    )
    assert books.rows("model")["llama"]["ttft_p95_seconds"] == approx(0.095)


def test_a_frontends_counts_go_to_the_hardware_when_no_worker_has_any(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(
        Host("router").sample(900, [], [serving("big", 1001, role="frontend")]),
        *(Host(name).sample(900, [gpu(owner=0)], [Workload("big")]) for name in "ab"),
    )
    (row,) = books.report(by=["accelerator", "model"]).rows
    assert (row["accelerator"], row["model"], row["output_tokens"]) == ("H100-SXM", "llama", 1001)


@pytest.mark.parametrize("settled", [False, True])
def test_fleet_latency_merges_histograms_instead_of_averaging_quantiles(open_books, settled):
    books = open_books()
    for host, counts in [("busy", (980, 0, 0, 0)), ("slow", (0, 0, 20, 0))]:
        workload = serving(ttft_seconds=Histogram((0.1, 1.0, 2.0), counts))
        books.send(Host(host).sample(60, [gpu(owner=0)], [workload]))
    if settled:
        books.settle()
    row = books.rows("workload")["chat"]
    assert (row["ttft_p95_seconds"], row["ttft_p99_seconds"]) == approx((0.1 * 950 / 980, 1.5))
    assert row["itl_p95_seconds"] is None
