import json
import threading
import time

import pytest

from fleet_agent.host import HostSampler, sample_once
from tests.agent.support import agent_settings, vllm_page
from tests.support.llama import Llama
from tests.support.pages import Pages
from tests.support.processes import wait_for
from tests.support.servers import open_url


def watching(folder, url, **config):
    return agent_settings(folder, engines=[{"url": url, **config}])


@pytest.mark.parametrize(
    "bad", [500, json.dumps(vllm_page(output=110)), "<html>", "other_metric 1"]
)
async def test_a_failed_scrape_is_unknown_and_the_next_supplies_the_difference(tmp_path, bad):
    """https://github.com/ggml-org/llama.cpp/issues/17384"""
    with Pages({"/metrics": vllm_page(output=100)}) as site:
        async with HostSampler(watching(tmp_path, site.url)) as host:
            site.pages["/metrics"] = bad
            failed = await host.sample("e", 1)
            site.pages["/metrics"] = vllm_page(output=130)
            good = await host.sample("e", 2)
    assert [(w.name, w.output_tokens) for w in failed.workloads + good.workloads] == [
        ("m", None),
        ("m", 30),
    ]
    assert (list(failed.problems), good.problems) == ([f"engine 127.0.0.1:{site.port}"], {})


async def test_a_hung_engine_does_not_hold_up_another(tmp_path):
    release = threading.Event()
    with (
        Pages({"/metrics": vllm_page(model="a")}) as hung,
        Pages({"/metrics": vllm_page()}) as well,
    ):
        engines = [{"url": hung.url}, {"url": well.url}]
        async with HostSampler(agent_settings(tmp_path, engines=engines, interval=4)) as host:
            hung.pages["/metrics"] = lambda _: release.wait(100) and None
            well.pages["/metrics"] = vllm_page(output=9)
            sample = await host.sample("e", 1)
        release.set()
    assert [(w.name, w.output_tokens) for w in sample.workloads] == [("a", None), ("m", 9)]


@pytest.mark.parametrize("suffix", ["", "/v1", "/metrics"])
async def test_old_trtllm_serve_is_named_by_its_api_and_its_queue_is_left_alone(tmp_path, suffix):
    """https://github.com/vllm-project/aibrix/issues/2004"""
    pages = {
        "/metrics": [],
        "/prometheus/metrics": 'request_success_total{model_name="undefined"} 4',
        "/v1/models": {"data": [{"id": "Qwen3-8B", "owned_by": "tensorrt_llm"}]},
    }
    with Pages(pages) as site:
        sample = await sample_once(watching(tmp_path, site.url + suffix), 0)
    (workload,) = sample.workloads
    assert (workload.engine, workload.model, workload.output_tokens) == ("trtllm", "Qwen3-8B", None)
    assert "no token counters" in str(sample.problems)
    assert "/metrics" not in site.requests


async def test_a_dynamo_worker_that_runs_tensorrt_llm_is_read_at_the_url_given(tmp_path):
    with Pages({"/metrics": 'trtllm_generation_tokens_total{model_name="m"} 4'}) as site:
        sample = await sample_once(watching(tmp_path, site.url + "/metrics", engine="trtllm"), 0)
    assert (sample.workloads[0].output_tokens, sample.problems) == (0, {})


async def test_tgi_is_named_by_its_info_and_counts_from_its_empty_first_page(tmp_path):
    with Pages({"/metrics": "", "/info": {"model_id": "org/model"}}) as site:
        async with HostSampler(watching(tmp_path, site.url)) as host:
            site.pages["/metrics"] = "tgi_request_generated_tokens_sum 12"
            (workload,) = (await host.sample("e", 1)).workloads
    assert (workload.engine, workload.model, workload.output_tokens) == ("tgi", "org/model", 12)


async def test_nim_is_found_at_its_own_path(tmp_path):
    with Pages({"/v1/metrics": 'generation_tokens_total{model_name="m"} 3'}) as site:
        (workload,) = (await sample_once(watching(tmp_path, site.url), 0)).workloads
    assert (workload.engine, workload.output_tokens) == ("nim", 0)


@pytest.mark.parametrize(
    ("maker", "page", "switch"),
    [
        ("vllm", "# TYPE python_info gauge\npython_info 1", "without --disable-log-stats"),
        ("sglang", 404, "with --enable-metrics"),
        ("tensorrt_llm", [], "return_perf_metrics: true"),
    ],
)
async def test_metrics_that_are_off_name_their_switch(tmp_path, maker, page, switch):
    with Pages({"/metrics": page, "/v1/models": {"data": [{"owned_by": maker}]}}) as site:
        assert switch in str((await sample_once(watching(tmp_path, site.url), 0)).problems)
    assert not {"/health", "/server_info", "/get_server_info"} & set(site.requests)


async def test_an_engine_that_is_opted_out_is_never_contacted(tmp_path):
    with Pages() as site:
        sample = await sample_once(watching(tmp_path, site.url, scrape=False, model="m"), 0)
    assert (site.requests, sample.workloads[0].name, sample.problems) == ([], "m", {})


async def test_llama_cpp_without_metrics_or_without_its_key_says_what_to_set(tmp_path):
    with Llama(tmp_path, "--api-key", "sesame", metrics=False) as llama:
        assert "set api_key_file" in str(
            (await sample_once(watching(tmp_path, llama.url), 0)).problems
        )
        (tmp_path / "key").write_text("sesame\n")
        sample = await sample_once(watching(tmp_path, llama.url, api_key_file=tmp_path / "key"), 0)
    assert "start it with --metrics" in str(sample.problems)
    assert sample.workloads[0].model == "tiny"


async def test_llama_cpp_that_starts_late_counts_from_zero_and_is_not_woken(tmp_path):
    """https://github.com/ggml-org/llama.cpp/issues/23096"""
    llama = Llama(tmp_path, "--sleep-idle-seconds", 3)

    def asleep():
        with open_url(f"{llama.url}/props", timeout=30) as reply:
            return json.load(reply)["is_sleeping"]

    async with HostSampler(watching(tmp_path, llama.url)) as host:
        with llama:
            llama.complete(11)
            wait_for(asleep, "llama.cpp to sleep")
            sleeping = await host.sample("e", 1)
            assert asleep()
            llama.complete(5)
            awake = await host.sample("e", 2)
    assert (sleeping.workloads[0].output_tokens, sleeping.problems) == (None, {})
    assert awake.workloads[0].output_tokens == 16


async def test_the_first_sample_begins_after_a_slow_engine_is_identified(tmp_path):
    """Its counts begin with a scrape, so its time must not begin long before that."""
    identified = []

    def slowly(_):
        time.sleep(0.05)
        identified.append(time.clock_gettime(time.CLOCK_BOOTTIME))
        return 404

    with Pages({"/props": slowly, "/metrics": vllm_page()}) as site:
        sample = await sample_once(watching(tmp_path, site.url), 0)
    assert sample.uptime_seconds - sample.elapsed > identified[0] - 0.002
