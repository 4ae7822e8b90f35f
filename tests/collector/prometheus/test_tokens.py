"""Engines' counters: exact increases, once each, on the devices that did the work."""

import numpy
import pytest
from pytest import approx

from fleet_core.units import HOUR
from tests.collector.prometheus.support import PRICE, dcgm, held_by, hours, scrapes, vllm

AN_HOUR = scrapes()
CHAT = {"pod": "chat-0", "namespace": "ml"}


def tokens(case):
    total = case.total()
    return total["output_tokens"], total["input_tokens"]


def test_tokens_are_the_raw_increase_through_resets_and_missed_scrapes(either):
    times = scrapes(7, 20 * HOUR, without=[(500, 700), (HOUR, 9 * HOUR)])
    steps = numpy.random.default_rng(1).integers(1, 5000, len(times))
    counter = 10**9 + steps.cumsum()
    for restart in (50, 400, len(times) - 1):
        counter[restart:] = steps[restart:].cumsum()
    gpu = scrapes(0, 20 * HOUR, without=[(2000, 2300), (12 * HOUR, 15 * HOUR)])
    either.has(dcgm(gpu, **held_by("chat-0")), vllm(times, counter, **CHAT))
    either.imports()
    made = int(steps[1:].sum())
    assert tokens(either) == (made, 3 * made)
    assert either.by("model", "output_tokens") == {"llama": made}


def test_adjoining_ranges_share_no_sample_whichever_ends_a_server_includes(either):
    times = scrapes(0, 2 * HOUR + 1)
    either.has(dcgm(times), vllm(times, times * 10))
    for since in (HOUR, 0):
        either.imports(since=since, until=since + HOUR)
        assert either.total(since=since, until=since + HOUR)["output_tokens"] == 10 * HOUR
    assert (either.total()["device_hours"], either.total()["output_tokens"]) == (2, 20 * HOUR)


def test_tokens_reach_the_gpus_of_the_pod_that_served_them(case):
    small = {"modelName": "NVIDIA L4", **held_by("embed-0")}
    info = {"pod": "embed-0", "namespace": "ml", "pod_ip": "10.1.0.7", "node": "h1"}
    case.has(
        *(dcgm(AN_HOUR, gpu=n, **held_by("chat-0")) for n in (0, 1, 2)),
        dcgm(AN_HOUR, gpu=3, **small),
        dcgm(AN_HOUR, gpu=4, **held_by("chat-0", "other")),
        dcgm(AN_HOUR, gpu=5, **held_by("")),
        vllm(AN_HOUR, AN_HOUR * 100, instance="10.1.0.5:8000", **CHAT),
        # This job knows only the address, which kube-state-metrics leads to the pod.
        vllm(AN_HOUR, AN_HOUR, instance="10.1.0.7:8000", model="e5"),
        [("kube_pod_info", info, AN_HOUR, 1)],
    )
    case.imports()
    assert case.by("model") == approx({"llama": 3, "e5": 1, "unassigned": 2})
    assert case.by("accelerator", "output_tokens") == {"H100-SXM": 357_000, "L4": 3570}
    unit_cost = case.by("model", "cost_per_million_output_tokens")["llama"]
    assert unit_cost == approx(3 * PRICE / 0.357)


def test_without_pods_an_engine_has_its_hosts_gpus_while_it_runs(case):
    late = scrapes(1800)
    case.has(
        *(dcgm(AN_HOUR, gpu=n, instance="10.0.0.1:9400") for n in (0, 1)),
        dcgm(AN_HOUR, host="h2"),
        vllm(late, late, instance="10.0.0.1:8000"),
    )
    case.imports()
    assert case.by("workload") == approx({"llama": 1, "unassigned": 2})
    assert case.by("host", "output_tokens") == {"h1": 1770, "h2": None}


def test_a_pod_without_gpus_takes_no_free_ones_and_is_named(case):
    cpu = {"pod": "cpu-0", "namespace": "ml", "node": "h1"}
    case.has(
        dcgm(AN_HOUR, **held_by("train-0")),
        dcgm(AN_HOUR, gpu=1, **held_by("")),
        vllm(AN_HOUR, AN_HOUR, **cpu),
    )
    summary = case.imports()
    assert case.by("workload") == approx({"train": 1, "unassigned": 1, "cpu": 0})
    assert case.by("workload", "output_tokens")["cpu"] == 3570
    assert any("(ml/cpu-0): matched to no device" in line for line in summary["missing"])


@pytest.mark.parametrize(
    "second", [{"prometheus_replica": "b"}, {"monitor": "b"}, {"job": "pods", "app": "chat"}]
)
def test_two_scrapers_of_an_engine_count_it_once_and_cover_for_each_other(case, second):
    def counter(times):
        return numpy.where(times < 5000, 10**6 + times * 10, (times - 5000) * 10)

    one, other = scrapes(0, 3 * HOUR, without=[(3000, 8000)]), scrapes(2, 9000)
    case.has(
        dcgm(scrapes(0, 3 * HOUR), **held_by("chat-0")),
        # This scraper's readings come three seconds after its stamps, and so out of order.
        vllm(one, counter(one + 3), **CHAT),
        vllm(other, counter(other), **CHAT | second),
    )
    case.imports()
    assert tokens(case)[0] == (4982 - 3) * 10 + counter(one[-1] + 3)


def test_series_of_one_engine_add_up_and_later_ones_start_from_zero(case):
    labels = {"instance": "h1:8000", "model_name": "llama"}
    late = scrapes(1800)
    case.has(
        dcgm(AN_HOUR),
        *(vllm(AN_HOUR, AN_HOUR, engine=n) for n in (0, 1)),
        *(vllm(AN_HOUR, AN_HOUR * n, engine=2, unheard_of=n) for n in (2, 3)),
        [
            ("vllm:request_success_total", labels | {"finished_reason": "stop"}, AN_HOUR, 500),
            ("vllm:request_success_total", labels | {"finished_reason": "length"}, late, 4),
            ("vllm:e2e_request_latency_seconds_count", labels, AN_HOUR, AN_HOUR),
        ],
    )
    case.imports()
    assert (tokens(case)[0], case.total()["requests"]) == (7 * 3570, 4)


def test_the_halves_of_a_split_deployment_count_each_request_once(case):
    def half(role, gpu):
        pod = {"pod": f"big-{gpu}", "namespace": "ml", "instance": f"10.0.0.{gpu}:30000"}
        series = vllm(AN_HOUR, AN_HOUR, engine_type=role, **pod)
        named = [(name.replace("vllm", "sglang"), *rest) for name, *rest in series]
        return named + dcgm(AN_HOUR, gpu=gpu, **held_by(f"big-{gpu}"))

    case.has(half("prefill", 0), half("decode", 1))
    assert "sglang (2 engines)" in case.imports()["found"]
    assert tokens(case) == (3570, 3 * 3570)


def test_processes_behind_one_address_are_left_out_not_multiplied(case):
    case.has(dcgm(AN_HOUR), vllm(AN_HOUR, AN_HOUR + 10**8 * (AN_HOUR % 60 == 0)))
    assert any("counters keep falling" in line for line in case.imports()["missing"])
    assert tokens(case) == (None, None)


def test_another_programs_counter_is_no_engine(case):
    case.has(dcgm(AN_HOUR), [("prompt_tokens_total", {"instance": "h1:80"}, AN_HOUR, AN_HOUR)])
    assert any("No serving engine" in line for line in case.imports()["missing"])
    assert tokens(case) == (None, None)


@pytest.mark.parametrize("apart", [0, 2])
def test_replicas_that_write_the_same_series_count_once(victoria_history, new_case, apart):
    case, other = new_case(victoria_history), AN_HOUR + apart
    case.has(dcgm(AN_HOUR), vllm(AN_HOUR, 10**6 + AN_HOUR + 2 * apart))
    case.has(dcgm(other), vllm(other, 10**6 + other))
    case.imports()
    assert hours(case.total()) == approx((0.5, 0.5, 0), abs=2 / HOUR)
    assert tokens(case)[0] == 3570


def test_a_pod_that_changes_its_model_pays_for_each_in_turn(case):
    old, new = scrapes(0, 1500), scrapes(1500)
    case.has(
        dcgm(scrapes(without=[(3000, 3300)]), **held_by("chat-0")),
        vllm(old, old, **CHAT),
        vllm(new, new - 1500, model="qwen", **CHAT),
    )
    case.imports()
    assert case.by("model") == approx({"llama": 1500 / HOUR, "qwen": 2100 / HOUR})
    assert case.by("model", "output_tokens") == {"llama": 1470, "qwen": 2070}


def test_a_crash_loop_loses_no_tokens(case):
    counter = numpy.where(AN_HOUR < 1800, 10**6 + AN_HOUR, AN_HOUR % 180)
    case.has(dcgm(AN_HOUR), vllm(AN_HOUR, counter))
    case.imports()
    assert tokens(case)[0] == 1770 + 10 * 150


@pytest.mark.parametrize(
    "second", [{"instance": "10.0.0.1:8000"}, {"instance": "h1"}, {"version": "v2"}]
)
def test_a_second_job_that_names_an_engine_differently_adds_nothing(case, second):
    case.has(
        dcgm(AN_HOUR, instance="10.0.0.1:9400"),
        vllm(AN_HOUR, AN_HOUR),
        vllm(AN_HOUR[:-1] + 4, AN_HOUR[:-1] + 4, job="pods", **second),
    )
    assert "vllm (1 engine)" in case.imports()["found"]
    assert tokens(case)[0] == 3570


def test_engines_that_each_host_scrapes_as_localhost_stay_apart(case):
    for n in (1, 2):
        own = {"host": f"h{n}", "instance": "localhost:8000"}
        case.has(dcgm(AN_HOUR, host=f"h{n}"), vllm(AN_HOUR + n, AN_HOUR * n, **own))
    assert "vllm (2 engines)" in case.imports()["found"]
    assert case.by("host", "output_tokens") == {"h1": 3570, "h2": 7140}


def test_engines_that_only_their_job_tells_apart_add_up(case):
    late = scrapes(605)
    case.has(
        dcgm(AN_HOUR),
        vllm(AN_HOUR, 10**7 + AN_HOUR, instance="h1", job="a"),
        vllm(late, 10**6 + late, instance="h1", job="b"),
    )
    case.imports()
    assert tokens(case)[0] == 3570 + 2970


def test_an_engine_outside_kubernetes_has_its_host_unless_jobs_hold_it(case):
    case.has(
        dcgm(AN_HOUR, host="node", **held_by("train-0")),
        dcgm(AN_HOUR),
        vllm(AN_HOUR, AN_HOUR),
    )
    case.imports(until=HOUR)
    assert case.by("model") == approx({"llama": 1, "unassigned": 1})
    later = AN_HOUR + 2 * HOUR
    case.has(dcgm(later, hpc_job=7), dcgm(later, gpu=1), vllm(later, later))
    assert "(h1:8000): matched to no device" in str(case.imports(since=2 * HOUR)["missing"])
    assert case.by("model") == approx({"llama": 1, "unassigned": 3})


@pytest.mark.parametrize("node", [{}, {"node": "h1"}])
def test_tokens_count_once_when_only_one_import_finds_their_devices(case, node):
    engine = {"instance": "10.1.0.5:8000", "pod": "other", "real": "chat-0", "namespace": "ml"}
    case.has(
        dcgm(AN_HOUR, real="chat-0", **held_by("chat-0")), vllm(AN_HOUR, AN_HOUR, **engine | node)
    )
    case.imports()
    case.imports("--replace", "--map", "pod=real")
    assert (tokens(case)[0], case.by("model")) == (3570, {"llama": 1})
    case.run("imports", "undo", 1)
    case.imports()
    assert (tokens(case)[0], list(case.by("host"))) == (3570, ["h1"])


@pytest.mark.parametrize(("old", "counted"), [(10**9, 3570), (0, 3570 + 1770)])
def test_a_slight_fall_is_a_restart_only_if_that_much_could_be_served(case, old, counted):
    counter = old + AN_HOUR - 50 * (AN_HOUR == 1800)
    case.has(dcgm(AN_HOUR), vllm(AN_HOUR, counter))
    case.imports()
    assert tokens(case)[0] == counted


def test_replicas_that_reach_different_processes_count_no_earlier_life(case):
    case.has(
        dcgm(AN_HOUR),
        vllm(AN_HOUR, 10**7 + AN_HOUR, prometheus_replica="a"),
        vllm(AN_HOUR + 9, 10**6 + AN_HOUR, prometheus_replica="b"),
    )
    case.imports()
    assert tokens(case)[0] == 2 * 3570


def test_two_replicas_agree_on_a_young_engine_that_restarts(case):
    for replica, times in (("a", scrapes(0, 720, 60)), ("b", scrapes(41, 720, 60))):
        counter = numpy.where(times < 270, times, (times - 270) * 2)
        case.has(vllm(times, counter, prometheus_replica=replica))
    case.imports()
    assert tokens(case)[0] == 240 + (701 - 270) * 2
