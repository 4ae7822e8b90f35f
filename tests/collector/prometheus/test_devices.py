"""Exporters' series, as untidy as real servers hold them."""

import time

import numpy
import pytest
from pytest import approx

from fleet_collector.ledger import facts, periods
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import load_collector_settings
from fleet_collector.web.job_questions import AskJobs
from fleet_core.units import DAY, HOUR, MINUTE
from tests.collector.prometheus.support import dcgm, held_by, hours, scrapes, uuid

AN_HOUR = scrapes()


def test_cost_energy_and_memory_follow_the_samples(either):
    used = numpy.where(AN_HOUR == 600, 72_000, 40_000)
    memory = {"DEV_FB_USED": used, "DEV_FB_FREE": 79_500 - used, "DEV_FB_RESERVED": 500}
    either.has(dcgm(AN_HOUR, 100 * (AN_HOUR < 900), more=memory), dcgm(AN_HOUR, 50, gpu=1))
    summary = either.imports()
    assert (summary["batch"], summary["found"]) == (1, ["dcgm-exporter (2 devices)"])
    assert hours(either.total()) == hours(summary["report"]["total"]) == (0.75, 1.25, 0)
    assert either.total()["energy_kwh"] == approx(0.8)
    assert either.by("host", "peak_memory_fraction") == {"h1": approx(0.9)}


def test_a_host_is_named_by_the_best_label_that_it_has(case):
    exporter = {"Hostname": "nvidia-dcgm-exporter-x7k2p", "instance": "10.0.0.9:9400"}
    in_a_pod = {"Hostname": "watch-b2c4d", "pod": "watch-b2c4d", "namespace": "gpu"}
    info = {"pod": "watch-b2c4d", "namespace": "gpu", "node": "by-its-pod"}
    case.has(
        dcgm(AN_HOUR, host="by-hostname", instance="10.0.0.1:9400"),
        dcgm(AN_HOUR, host="a", node="by-node", **exporter),
        dcgm(AN_HOUR, host="by-instance", Hostname=""),
        dcgm(AN_HOUR, host="by-docker-host", Hostname="cb76105c40d0"),
        dcgm(AN_HOUR, host="b", **in_a_pod),
        [("kube_pod_info", info, AN_HOUR, 1)],
    )
    case.imports()
    names = ("hostname", "node", "instance", "docker-host", "its-pod")
    assert case.by("host") == {f"by-{name}": approx(1) for name in names}
    assert case.by("workload") == {"unassigned": approx(5)}


def test_the_exporters_own_pod_holds_nothing(case):
    case.has(
        dcgm(AN_HOUR, gpu=0, **held_by("chat-7d9f8b6c5d-x2k4q", "search")),
        dcgm(AN_HOUR, gpu=1, **held_by("")),
        # With honor_labels, `pod` is the holder's where there is one.
        dcgm(AN_HOUR, host="h2", gpu=0, pod="train-worker-3", namespace="research"),
        dcgm(AN_HOUR, host="h2", gpu=1, pod="dcgm-exporter-b2c4d", namespace="gpu-operator"),
    )
    case.imports()
    assert case.by("workload") == approx({"chat": 1, "train": 1, "unassigned": 2})
    assert case.by("namespace") == approx({"search": 1, "research": 1, "unassigned": 2})


def test_the_mapping_can_be_overridden_and_the_series_narrowed(case):
    case.has(
        dcgm(AN_HOUR, box="right", app="ranker", cc="cc-7", env="prod"),
        dcgm(AN_HOUR, host="h2", box="other", env="test"),
    )
    mapping = ("--map", "host=box", "--map", "workload=app", "--map", "cost_centre=cc")
    mapping += ("--map", "rack=rak", "--selector", '{env=~"pr.*"}')
    missing = case.imports(*mapping, "--site", "ams", "--team", "ml")["missing"]
    (unseen,) = (line for line in missing if "No series has" in line)
    assert "label rak, which was chosen for rack" in unseen
    (row,) = case.report("--by", "host,workload,cost_centre,site,team")["rows"]
    labels = [row[key] for key in ("host", "workload", "cost_centre", "site", "team")]
    assert labels == ["right", "ranker", "cc-7", "ams", "ml"]


def test_replicas_and_jobs_count_a_gpu_once_and_fill_each_others_holes(either):
    either.has(
        dcgm(scrapes(without=[(600, 1200)]), prometheus_replica="a", **held_by("chat-0")),
        dcgm(scrapes(11, without=[(1800, 2400)]), prometheus_replica="b", **held_by("chat-0")),
        dcgm(scrapes(5, 500, 60), job="static", instance="10.0.0.1:9400", Hostname=""),
    )
    either.imports(until=HOUR)
    assert hours(either.total()) == approx((0.5, 0.5, 0), abs=15 / HOUR)
    assert either.total()["energy_kwh"] == approx(0.4, rel=0.005)
    assert either.by("workload") == approx({"chat": 1}, abs=15 / HOUR)
    assert list(either.by("host")) == ["h1"]


def test_a_time_sliced_gpu_is_paid_for_once_and_divided(case):
    late = scrapes(1800)
    case.has(dcgm(AN_HOUR, **held_by("a-0")), *(dcgm(late, **held_by(p)) for p in ("b-0", "c-0")))
    case.imports()
    assert case.by("workload") == approx({"a": 2 / 3, "b": 1 / 6, "c": 1 / 6})
    assert (hours(case.total()), case.total()["energy_kwh"]) == ((0.5, 0.5, 0), approx(0.4))


def test_mig_slices_have_their_own_activity_and_share_the_cards_watts(case):
    def sliced(number, profile, pod, active, gpu=0):
        more = {"PROF_GR_ENGINE_ACTIVE": active}
        slice_ = {"GPU_I_ID": number, "GPU_I_PROFILE": profile, **held_by(pod)}
        return dcgm(AN_HOUR, 0, gpu=gpu, more=more, **slice_)

    case.has(
        sliced(1, "3g.40gb", "big-0", 0.7),
        sliced(2, "2g.20gb", "small-0", 0.35),
        sliced(3, "7g.80gb", "blind-0", None, gpu=1),
    )
    summary = case.imports()
    rows = {row["workload"]: hours(row) for row in case.report("--by", "workload")["rows"]}
    assert rows["big"] == approx((0.3, 3 / 7 - 0.3, 0), abs=1e-6)
    assert rows["small"] == approx((0.1, 2 / 7 - 0.1, 0), abs=1e-6)
    assert (rows["unassigned"], rows["blind"]) == (approx((0, 2 / 7, 0), abs=1e-6), (0, 0, 1))
    assert case.total()["energy_kwh"] == approx(0.8)
    assert any("(h1/1)" in line and "GR_ENGINE_ACTIVE" in line for line in summary["missing"])


def test_a_gpu_that_changes_pods_is_billed_once_to_each_in_turn(either):
    either.has(
        dcgm(scrapes(0, 1020), 100, **held_by("first-0")),
        dcgm(scrapes(1020, 1500), 0, **held_by("")),
        dcgm(scrapes(1500), 50, **held_by("second-0")),
    )
    either.imports()
    seconds = {name: value * HOUR for name, value in either.by("workload").items()}
    assert seconds == approx({"first": 1020, "unassigned": 480, "second": 2100})
    assert either.by("workload", "utilization") == approx(
        {"first": 1, "unassigned": 0, "second": 0.5}
    )


def test_clusters_that_repeat_host_and_pod_names_stay_apart(case):
    case.has(
        *(dcgm(AN_HOUR, n, cluster=c, UUID=uuid(c, 0)) for c, n in (("eu", 100), ("us", 0))),
        *(dcgm(AN_HOUR, 50, host="h2", cluster=c, UUID="GPU-0") for c in ("eu", "us")),
    )
    case.imports()
    assert case.by("site") == approx({"eu": 2, "us": 2})
    assert case.by("site", "utilization") == approx({"eu": 0.75, "us": 0.25})


@pytest.mark.parametrize("gap", [30, 4 * MINUTE, 20 * MINUTE, 9 * HOUR])
def test_a_gap_is_unobserved_and_no_stale_reading_fills_it(either, gap):
    times = scrapes(0, 12 * HOUR, without=[(3000, 3000 + gap)])
    either.has(dcgm(times, 100, **held_by("chat-0")))
    assert either.imports()["gap_device_hours"] == approx(gap / HOUR)
    assert hours(either.total()) == approx((12 - gap / HOUR, 0, gap / HOUR), abs=1e-5)
    assert either.by("workload") == approx({"chat": 12})


def test_a_gap_past_the_limit_is_not_billed_and_is_named(case):
    case.has(dcgm(scrapes(0, 5 * HOUR, without=[(HOUR, 4 * HOUR)])))
    case.imports("--bill-gaps", "2h", "--dry-run")
    summary = case.imports("--bill-gaps", "2h")
    assert hours(case.total()) == (1, 1, 0)
    assert any("gaps longer than 2h are not billed" in line for line in summary["missing"])


def test_a_change_of_scrape_interval_and_jitter_are_no_gaps(case):
    jitter = numpy.random.default_rng(1).uniform(0, 2, 120).round(3)
    case.has(dcgm(numpy.append(scrapes(0, 1800, 15) + jitter, scrapes(1800, 2 * HOUR, 60))))
    case.imports()
    busy, idle, unobserved = hours(case.total())
    assert busy + idle + unobserved == approx(2, abs=2 / HOUR)
    assert unobserved < 3 * MINUTE / HOUR


def test_impossible_readings_are_unknown(case):
    util = numpy.select([AN_HOUR < 900, AN_HOUR < 1800], [3100, numpy.nan], 100)
    case.has(dcgm(AN_HOUR, util, watts=numpy.where(AN_HOUR < 1800, 1.4e14, 400)))
    assert any("above 100%" in line for line in case.imports()["missing"])
    assert hours(case.total()) == (0.5, 0, 0.5)
    assert case.total()["energy_kwh"] == approx(0.2)


def test_the_start_of_the_data_is_named_when_retention_cut_it(case):
    case.has(dcgm(scrapes(DAY + HOUR, 2 * DAY, 60)))
    printed = case.run(*case.command()).out
    assert "T01:00Z, later than asked" in printed
    assert "earlier than asked" not in printed
    assert case.total()["device_hours"] == approx(23)


def test_nvidia_gpu_exporter_takes_names_from_its_info_and_repeats_no_dcgm_gpu(case):
    def smi(host, gpu):
        labels = {"instance": f"{host}:9835", "uuid": uuid(host, gpu).removeprefix("GPU-")}
        return [
            ("nvidia_smi_gpu_info", labels | {"name": "NVIDIA L40S"}, AN_HOUR, 1),
            ("nvidia_smi_utilization_gpu_ratio", labels, AN_HOUR, 0.5),
            ("nvidia_smi_power_draw_watts", labels, AN_HOUR, 400),
        ]

    case.has(smi("h1", 0), dcgm(AN_HOUR), smi("h2", 0), smi("h2", 1))
    case.imports()
    assert case.by("accelerator") == approx({"H100-SXM": 1, "L40S": 2})
    assert case.by("host", "energy_kwh") == approx({"h1": 0.4, "h2": 0.8})


def test_amd_gpus_and_their_partitions(case):
    def amd(prefix, host, number, kind, watts):
        labels = {"hostname": host, "gpu_id": number, "gpu_compute_partition_type": kind}
        labels |= {"card_model": "102-G30211-00", "card_series": "Aqua [Instinct MI300X VF]"}
        readings = {"gfx_activity": 40, "power_usage": watts, "package_power": 0}
        readings |= {"used_vram": 1000, "total_vram": 4000}
        return [(f"{prefix}gpu_{k}", labels, AN_HOUR, v) for k, v in readings.items()]

    halves = (amd("amd_", "split", n, "dpx", 600 * (n == 0)) for n in (0, 1))
    case.has(amd("", "whole", 0, "spx", 500), *halves)
    case.imports()
    assert case.by("accelerator") == approx({"MI300X": 2})
    assert case.by("host", "energy_kwh") == approx({"whole": 0.5, "split": 0.6})
    assert case.by("host", "utilization") == {"whole": approx(0.4), "split": None}
    assert case.by("host", "peak_memory_fraction") == {"whole": 0.25, "split": 0.25}


def test_neuron_cores_make_chips_and_their_runtimes_add_up(case):
    host = {"instance": "inf:8000", "instance_id": "i-09db9b55", "instance_type": "inf2.24xlarge"}
    sizes = {"neuron_device_count": 3, "neuroncore_per_device_count": 2}
    loads = {"a": (0.8, 0, 0, 0), "b": (0, 0.4, 0.2, 0.2)}
    case.has(
        [("neuron_hardware_info", host | sizes, AN_HOUR, 1)],
        [
            ("neuroncore_utilization_ratio", host | {"neuroncore": n, "runtime_tag": t}, AN_HOUR, v)
            for t, cores in loads.items()
            for n, v in enumerate(cores)
        ],
    )
    case.imports()
    assert case.by("accelerator") == approx({"Inferentia2": 3})
    assert case.by("host", "utilization") == approx({"inf": 0.4})


def test_gke_tpus_count_once_however_their_metrics_number_them(case):
    def tpu(name, number, value, node="n1", model="tpu-v5-lite-podslice", **more):
        labels = {"make": "cloud-tpu", "model": model, "node": node, **more}
        return [(name, labels | {"accelerator_id": f"{node}77-{number}"}, AN_HOUR, value)]

    case.has(
        *(tpu("tensorcore_utilization_node", n, 9) for n in (0, 1)),
        *(tpu("duty_cycle_node", n, 60) for n in (8, 12)),
        *(tpu("duty_cycle", n, 60, pod="jax-0", namespace="ml") for n in (8, 12)),
        *(tpu("duty_cycle", n, 20 * n, "n2", "tpu7x") for n in (0, 1)),
        [("duty_cycle", {"make": "fans", "node": "n1", "accelerator_id": "x-5"}, AN_HOUR, 99)],
    )
    case.imports()
    assert case.by("accelerator") == approx({"TPU-v5e": 2, "TPU-v7x": 1})
    assert case.by("workload", "utilization") == approx({"jax": 0.6, "unassigned": 0.1})


def test_kube_state_metrics_shares_out_a_node_whose_exporter_names_no_pods(case):
    def pod(name, gpus, running):
        own = {"pod": "ksm-0", "namespace": "monitoring"}
        labels = own | {"exported_pod": name, "exported_namespace": "ml"}
        asked = labels | {"node": "h1", "resource": "nvidia_com_gpu", "container": "main"}
        return [
            ("kube_pod_container_resource_requests", asked, AN_HOUR, gpus),
            ("kube_pod_status_phase", labels | {"phase": "Running"}, AN_HOUR, running),
            ("kube_pod_labels", labels | {"label_team": f"{name[0]}-team"}, AN_HOUR, 1),
        ]

    gpus = (dcgm(AN_HOUR, gpu=n) for n in range(4))
    case.has(*gpus, pod("serve-0", 1, 1), pod("batch-0", 2, 1 * (AN_HOUR < 900)))
    assert "kube-state-metrics" in case.imports()["found"]
    assert case.by("workload") == approx({"serve": 1, "batch": 0.5, "unassigned": 2.5})
    assert case.by("team") == approx({"s-team": 1, "b-team": 0.5, "unassigned": 2.5})


def test_a_burst_keeps_its_five_minutes_and_throttling_is_a_part_of_the_time(case):
    burst = numpy.where((AN_HOUR >= 1200) & (AN_HOUR < 1500), 100, 10)
    # The exporter refreshes this counter of nanoseconds less often than it is scraped.
    throttled = {"DEV_POWER_VIOLATION": AN_HOUR // 150 * 75e9}
    case.has(dcgm(AN_HOUR, burst, more=throttled))
    case.imports()
    with Ledger.read(case.folder / "state") as ledger:
        won = facts.within(ledger, periods.within(ledger, case.start, case.start + HOUR))
    stored = sorted(won.facts.rows(), key=lambda fact: fact.start_ms)
    assert [fact.seconds for fact in stored] == [900, 300, 300, 300, 900, 900]
    assert [fact.utilization for fact in stored] == approx([0.1, 0.1, 1, 0.1, 0.1, 0.1])
    assert [fact.throttled for fact in stored[:-1]] == approx([0.5] * 5)


def test_a_few_samples_do_not_stand_for_the_gap_between_them(case):
    case.has(dcgm(numpy.array([0, 30, 1200, 1230]), 100))
    case.imports()
    assert hours(case.total()) == approx((120 / HOUR, 0, 1140 / HOUR), abs=1e-6)


def test_a_label_that_changes_on_a_device_counts_from_then(case):
    def job(start, end, user, number):
        return dcgm(scrapes(start, end), hpc_job=number, job_user=user)

    case.has(job(0, 600, "ann", 1), job(600, 2400, "bob", 2), job(2400, HOUR, "ann", 3))
    case.has(
        dcgm(scrapes(without=[(600, 1500)]), host="h2", app="rank"),
        dcgm(scrapes(600, 1500), host="h2", app="embed"),
    )
    case.imports("--map", "workload=app")
    assert case.by("user") == approx({"ann": 0.5, "bob": 0.5, "unassigned": 1})
    assert case.by("workload") == approx({"slurm": 1, "rank": 0.75, "embed": 0.25})
    listed = AskJobs(since="2020-01-01").answer(load_collector_settings(case.config), time.time())
    assert {job.id: (job.user, job.device_hours) for job in listed.jobs} == {
        "1": ("ann", approx(1 / 6)),
        "2": ("bob", approx(1 / 2)),
        "3": ("ann", approx(1 / 3)),
    }


def test_time_that_nobody_held_keeps_its_rack_and_team(case):
    place = {"rack": "r1", "team": "infra"}
    slice_ = {"GPU_I_ID": 1, "GPU_I_PROFILE": "3g.40gb", **held_by("c-0"), **place}
    case.has(
        dcgm(scrapes(0, 900), **held_by("a-0"), **place),
        dcgm(scrapes(1800), **held_by("b-0"), **place),
        dcgm(AN_HOUR, gpu=1, more={"PROF_GR_ENGINE_ACTIVE": 0.5}, **slice_),
    )
    case.imports()
    assert (case.by("rack"), case.by("team")) == (approx({"r1": 2}), approx({"infra": 2}))
