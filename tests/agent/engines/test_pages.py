"""Pages read through the whole sampler, from a start at zero."""

import json

import pytest

from fleet_agent.engines.counters import Counters
from fleet_agent.host import HostSampler
from fleet_core.messages import Histogram
from fleet_core.metrics.page import read_page
from fleet_cost.latency import quantile
from tests.agent.support import agent_settings, vllm_page
from tests.support.pages import Pages
from tests.support.processes import shared


def zeroed(page):
    lines = (line for line in page.splitlines() if line and "process_start" not in line)
    return "\n".join(x if x[0] == "#" else x.rpartition(" ")[0] + " 0" for x in lines)


async def read(folder, page, before=None, **config):
    with Pages({"/metrics": before or zeroed(page)}) as site:
        async with HostSampler(
            agent_settings(folder, engines=[{"url": site.url, **config}])
        ) as host:
            site.pages["/metrics"] = page
            return await host.sample("e", 1)


def counts(workload):
    return workload.input_tokens, workload.cached_tokens, workload.output_tokens, workload.requests


def lines(prefix, labels, **values):
    """Return synthetic lines. A value is a number, or a dict of numbers by further labels."""
    return "".join(
        f"{prefix}{name}{{{','.join(filter(None, (labels, more)))}}} {number}\n"
        for name, value in values.items()
        for more, number in (value if isinstance(value, dict) else {"": value}).items()
    )


async def test_every_capture_gives_its_expected_totals(tmp_path):
    expected = json.loads(shared("serving/expected.json").read_text())["files"]
    assert expected.keys() == {path.name for path in shared("serving").glob("*.prom")}
    keys = ("prompt_tokens", "cached_prompt_tokens", "generated_tokens", "requests")
    for name, want in expected.items():
        sample = await read(tmp_path, shared(f"serving/{name}").read_text())
        assert {w.model: (w.engine, *counts(w)) for w in sample.workloads} == {
            model: (want["engine"], *map(totals.get, keys))
            for model, totals in want["models"].items()
        }, name


async def test_two_captures_of_one_process_give_their_difference(tmp_path):
    before, after = (shared(f"serving/vllm_v1_t{n}.prom").read_text() for n in (0, 1))
    (workload,) = (await read(tmp_path, after, before)).workloads
    assert counts(workload) == (49, 0, 571, 5)
    assert (sum(workload.ttft_seconds.counts), sum(workload.itl_seconds.counts)) == (5, 571 - 5)
    assert sum(workload.tpot_seconds.counts) == 5  # one mean for each request


@pytest.mark.parametrize(("earlier", "known"), [(0, True), (100_000, False)])
async def test_llama_cpp_gives_a_time_per_token_while_six_digits_show_it(tmp_path, earlier, known):
    def page(tokens, seconds):
        return lines(
            "llamacpp:", "", tokens_predicted_total=tokens, tokens_predicted_seconds_total=seconds
        )

    (workload,) = (await read(tmp_path, page(300, earlier + 5), page(100, earlier))).workloads
    times = workload.tpot_seconds
    median = times and quantile({times.bounds: times.counts}, 0.5)
    assert median == (pytest.approx(0.025, rel=0.06) if known else None)


M = 'model_name="m"'
STANDARD = {"prompt_tokens_total": 90, "generation_tokens_total": 40}
LENGTHS = {"request_input_length_sum": 90, "request_input_length_count": 3}
SYNTHETIC = {
    "vllm": lines("vllm:", M, **STANDARD, prefix_cache_hits_total=11, prompt_tokens_cached_total=10)
    + lines(
        "vllm:",
        M,
        request_success_total={'finished_reason="stop"': 2, 'finished_reason="length"': 1},
    )
    + lines("vllm:", M, prompt_tokens_created=1.7e9, request_prompt_tokens_sum=90),
    "vllm under Ray": lines(
        "ray_vllm_", M, **STANDARD, gpu_prefix_cache_hits_total=10, request_success_total=3
    ),
    "sglang": lines(
        "sglang:",
        M,
        prompt_tokens_total={'is_streaming="true"': 50, 'is_streaming="false"': 40},
        generation_tokens_total=40,
        cached_tokens_total={'cache_source="device"': 6, 'cache_source="host"': 4},
        num_requests_total=3,
    ),
    "trtllm": lines(
        "trtllm_", M, **STANDARD, prompt_cached_tokens_total=10, request_success_total=3
    ),
    "dynamo": lines(
        "dynamo_frontend_",
        'model="m"',
        input_sequence_tokens_sum=90,
        cached_tokens_sum=10,
        output_tokens_total=40,
        output_sequence_tokens_sum=38,
        requests_total={'status="success"': 3},
    ),
    "nim": lines("", M, **STANDARD, request_success_total=3, request_finish_total=3),
    "jetstream": lines(
        "jetstream_", M, **LENGTHS, request_output_length_sum=40, request_success_count_total=3
    ),
    "tgi": lines(
        "tgi_", "", **LENGTHS, request_generated_tokens_sum=40, request_success=3, request_count=4
    ),
    "triton": lines("nv_", 'model="m"', llm_input_token_len_sum=90, llm_output_token_len_sum=40)
    + lines("nv_", "", inference_request_success={'model="m"': 3, 'model="ensemble"': 3}),
    "triton with vLLM": lines(
        "vllm:", 'model="m"', **STANDARD, e2e_request_latency_seconds_count=3
    ),
}


@pytest.mark.parametrize("name", SYNTHETIC)
async def test_each_engine_counts_each_token_once(tmp_path, name):
    (workload,) = (await read(tmp_path, SYNTHETIC[name])).workloads
    cached = 10 if name.split()[0] in ("vllm", "sglang", "trtllm", "dynamo") else None
    assert (workload.engine, counts(workload)) == (name.split()[0], (90, cached, 40, 3))
    assert workload.role == ("frontend" if name == "dynamo" else "")


async def test_a_later_llama_cpp_has_its_cached_tokens_added_to_the_input(tmp_path):
    page = lines(
        "llamacpp:",
        "",
        prompt_tokens_total=80,
        prompt_tokens_cached_total=10,
        tokens_predicted_total=1.00401e6,
    )
    sample = await read(tmp_path, page)
    assert counts(sample.workloads[0]) == (90, 10, 1_004_010, None)
    (note,) = sample.problems.values()
    assert ("six digits" in note, "cached" in note) == (True, False)


async def test_histograms_merge_over_replicas_and_aliases_are_not_added(tmp_path):
    buckets = {'le="0.1"': 1, 'le="1.0"': 3, 'le="+Inf"': 4}
    both = {
        "inter_token_latency_seconds_bucket": buckets,
        "time_per_output_token_seconds_bucket": buckets,
    }
    page = "".join(
        lines(
            "vllm:",
            f'engine="{n}",{M}',
            **STANDARD,
            **both,
            num_requests_waiting=2,
            kv_cache_usage_perc=use,
            gpu_cache_usage_perc=1,
        )
        for n, use in enumerate((0.25, 0.75))
    )
    (workload,) = (await read(tmp_path, page)).workloads
    assert workload.itl_seconds == Histogram((0.1, 1.0), (2, 4, 2))
    assert (workload.output_tokens, workload.queue_depth, workload.kv_cache_fraction) == (
        80,
        4,
        0.5,
    )


def test_milliseconds_become_seconds_and_many_buckets_merge_without_loss():
    buckets = {f'le="{n}"': n for n in range(1, 201)} | {'le="+Inf"': 205}
    page = read_page(
        lines("nv_", 'model="m"', inference_first_response_histogram_ms_bucket=buckets)
    )
    histogram = Counters(absent_at=0).advance(page, "", 0)["m"].histograms["ttft"]
    assert histogram == Histogram(tuple(n / 1000 for n in range(4, 201, 4)), (*[4] * 50, 5))


async def test_sglang_ranks_repeat_one_queue(tmp_path):
    ranks = {f'dp_rank="{tp // 2}",tp_rank="{tp}"': 5 + tp // 2 for tp in range(4)}
    page = lines("sglang:", f'{M},engine_type="prefill"', num_queue_reqs=ranks)
    (workload,) = (await read(tmp_path, page)).workloads
    assert (workload.queue_depth, workload.role, workload.output_tokens) == (11, "prefill", None)


async def test_trtllm_gives_its_precision_and_the_configuration_overrides_it(tmp_path):
    page = (
        SYNTHETIC["trtllm"]
        + 'trtllm_model_config_info{dtype="torch.bfloat16",quantization="none"} 1'
    )
    assert (await read(tmp_path, page)).workloads[0].precision == "bf16"
    (workload,) = (
        await read(tmp_path, page, precision="fp8", model="x", workload="chat")
    ).workloads
    assert (workload.precision, workload.model, workload.name) == ("fp8", "x", "chat")


async def test_dropped_streams_count_their_tokens_without_a_request(tmp_path):
    """https://github.com/vllm-project/vllm/issues/55634 and /41368"""
    page = vllm_page(
        3010,
        25,
        0,
        extra=lines("vllm:", M, request_prompt_tokens_sum=0, request_generation_tokens_sum=9),
    )
    assert counts((await read(tmp_path, page)).workloads[0]) == (3010, None, 25, 0)


@pytest.mark.parametrize(
    ("name", "label", "counted"),
    [
        ("vllm:request_success_total", "finished_reason", ("stop", "length", "abort", "error")),
        ("dynamo_frontend_requests_total", "status", ("success", "", "error", "cancelled")),
    ],
)
async def test_aborted_and_failed_requests_count_apart(tmp_path, name, label, counted):
    values = {f'{label}="{each}"': 10**n for n, each in enumerate(counted)}
    (workload,) = (await read(tmp_path, lines("", M, **{name: values}))).workloads
    assert (workload.requests, workload.failed_requests) == (11, 1100)


async def test_a_decoders_transfers_are_not_cache_savings(tmp_path):
    """https://github.com/vllm-project/vllm/issues/47136"""
    sources = {'source="local_cache_hit"': 0, 'source="external_kv_transfer"': 90}
    page = lines(
        "vllm:", M, **STANDARD, prompt_tokens_cached_total=90, prompt_tokens_by_source_total=sources
    )
    (workload,) = (await read(tmp_path, page, role="decode")).workloads
    assert (workload.role, counts(workload)) == ("decode", (90, 0, 40, None))
    assert "set `role`" in str((await read(tmp_path, page)).problems)
    assert (await read(tmp_path, page, role="unified")).problems == {}


async def test_tokens_go_on_when_the_request_counter_vanishes(tmp_path):
    """https://github.com/vllm-project/vllm/issues/8178"""
    page = lines("vllm:", f'engine="0",{M}', **STANDARD)
    assert counts((await read(tmp_path, page, vllm_page(80, 35, 7))).workloads[0]) == (
        10,
        None,
        5,
        None,
    )


async def test_a_routers_copy_is_marked_as_a_frontend_and_counts_a_split_request_once(tmp_path):
    """https://github.com/sgl-project/sglang/issues/12618"""
    page = "".join(
        lines(
            "sglang_",
            f'{M},engine_type="{side}"',
            prompt_tokens_total=90,
            generation_tokens_total=made,
            num_requests_total=3,
        )
        for side, made in (("prefill", 3), ("decode", 40))
    )
    (workload,) = (await read(tmp_path, page)).workloads
    assert (workload.engine, workload.role, counts(workload)) == (
        "sglang",
        "frontend",
        (90, None, 40, 3),
    )


async def test_a_nan_leaves_the_rest_of_the_page(tmp_path):
    """https://github.com/ggml-org/llama.cpp/pull/11915"""
    page = lines("llamacpp:", "", requests_deferred="-nan", tokens_predicted_total=4)
    (workload,) = (await read(tmp_path, page)).workloads
    assert (workload.output_tokens, workload.queue_depth) == (4, None)


async def test_ensemble_stages_are_never_added(tmp_path):
    """https://github.com/triton-inference-server/tensorrtllm_backend/issues/49"""
    stages = {f'model="{name}"': 59 for name in ("ensemble", "preprocessing", "postprocessing")}
    page = lines(
        "nv_", "", inference_request_success=stages, inference_count={'model="ensemble"': 236}
    )
    sample = await read(tmp_path, page)
    assert [workload.requests for workload in sample.workloads] == [None]
    assert "under `models`" in str(sample.problems)

    sample = await read(tmp_path, page, models=["ensemble"], unit="images")
    assert [(w.model, w.requests, w.units, w.unit) for w in sample.workloads] == [
        ("ensemble", 59, 236, "images")
    ]
    assert sample.problems == {}
    assert "names none of its models" in str((await read(tmp_path, page, models=["typo"])).problems)
