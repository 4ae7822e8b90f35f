"""Results of the user's own benchmarks. The files are made up, in each tool's layout."""

import json
import os
import subprocess

import pytest

from fleet_core.errors import InputError
from fleet_cost.advice.bakeoffs import BakeoffRun, Stated, read_runs
from fleet_cost.catalogue import load_catalogue
from tests.cost.advice.fleets import LLAMA, Served, advise, option, why_not

H100, TPU = "H100-SXM", "TPU-v6e"
TOTALS = {"completed": 640, "total_input_tokens": 640_000, "total_output_tokens": 160_000}
VLLM = TOTALS | {
    "backend": "vllm",
    "model_id": LLAMA,
    "num_prompts": 640,
    "accelerator": "tpu v6e",
    "chips": "8",
    "request_rate": "inf",
    "max_concurrency": 16,
    "output_throughput": 2500.5,
    "median_ttft_ms": 200.0,
    "p95_ttft_ms": 450.0,
    "median_tpot_ms": 25.0,
    "p95_tpot_ms": 31.0,
    "p95_itl_ms": 90.0,
}
SGLANG = TOTALS | {
    "backend": "sglang",
    "request_rate": float("inf"),
    "max_concurrency": None,
    "server_info": {"model_path": LLAMA, "tp_size": 2},
    "output_throughput": 1800,
    "median_ttft_ms": 100,
    "p99_ttft_ms": 900,
    "p99_tpot_ms": 40,
    "errors": [""] * 640,
}
GENAI_PERF = {
    "request_count": {"unit": "count", "avg": 640},
    "output_token_throughput": {"unit": "tokens/sec", "avg": 1800},
    "input_sequence_length": {"unit": "tokens", "avg": 1000},
    "output_sequence_length": {"unit": "tokens", "avg": 250},
    "time_to_first_token": {"unit": "ms", "avg": 300, "p95": 900},
    "inter_token_latency": {"unit": "ms", "avg": 20, "p95": 40},
    "input_config": {"model_names": [LLAMA], "perf_analyzer": {"stimulus": {"concurrency": 16}}},
}
AIPERF = GENAI_PERF | {
    "aiperf_version": "0.13.0",
    "inter_chunk_latency": {"unit": "ms", "p95": 90},
    "usage_prompt_cache_read_tokens": {"unit": "tokens", "avg": 600},
    "input_config": {"models": {"items": [{"name": LLAMA}]}, "phases": [{"concurrency": 16}]},
}


def guidellm(errored=0):
    means = {"output_tokens_per_second": 1800, "prompt_token_count": 1000}
    means |= {"output_token_count": 250, "request_concurrency": 15.8}
    tails = {"time_to_first_token_ms": 900, "inter_token_latency_ms": 40}
    tails |= {"time_per_output_token_ms": 44}
    metrics = {name: {"successful": {"mean": mean}} for name, mean in means.items()}
    metrics |= {name: {"successful": {"percentiles": {"p95": ms}}} for name, ms in tails.items()}
    metrics["request_totals"] = {"successful": 640, "incomplete": 64, "errored": errored}
    return {"benchmarks": [{"config": {"backend": {"model": LLAMA}}, "metrics": metrics}]}


HEADER = "model,accelerator,chips,concurrency,output_tokens_per_second,input_tokens,output_tokens"


def read(path, text, **stated):
    path.write_text(text)
    warnings = []
    return read_runs(path, Stated(**stated), load_catalogue(), warnings), warnings


def test_vllm_results_carry_their_own_chip(tmp_path):
    runs, _ = read(tmp_path / "r.json", json.dumps(VLLM, indent=2))
    assert runs == [BakeoffRun(LLAMA, TPU, 8, 2500.5, 1000, 250, 0.45, 0.031, "r.json", 0.09)]


def test_sglang_appends_results_and_needs_to_be_told_the_chip(tmp_path):
    text = f"{json.dumps(SGLANG)}\n" * 2
    runs, _ = read(tmp_path / "r.jsonl", text, accelerator="NVIDIA H100 80GB HBM3", chips=2)
    assert runs == [BakeoffRun(LLAMA, H100, 2, 1800, 1000, 250, 0.9, 0.04, "r.jsonl")] * 2
    with pytest.raises(InputError, match=r"r.jsonl: line 1: .* set `accelerator`"):
        read(tmp_path / "r.jsonl", text)


def test_a_csv_reads_however_it_was_saved(tmp_path):
    text = f"\ufeffMarch\n{HEADER},tpot_ms\n{LLAMA},{TPU},8,64,2500.5,1000,250,31\n"
    runs, _ = read(tmp_path / "r.csv", text.replace(",", ";").replace("2500.5", "2500,5"))
    assert runs == [BakeoffRun(LLAMA, TPU, 8, 2500.5, 1000, 250, None, 0.031, "r.csv")]


@pytest.mark.parametrize(
    ("name", "result", "more"),
    [
        ("c16/profile_export_aiperf.json", AIPERF, {"itl": 0.09, "cached": 0.6}),
        ("c16/profile_export_genai_perf.json", GENAI_PERF, {"counts_failures": False}),
        ("benchmarks.json", guidellm(), {}),
    ],
)
def test_other_tools_summaries_are_found_among_their_other_files(tmp_path, name, result, more):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(result))
    file.with_name("inputs.json").write_text("{}")
    file.with_suffix(".csv").write_text("Metric,avg\n")
    runs = read_runs(tmp_path, Stated(None, H100, 2), load_catalogue(), [])
    assert runs == [BakeoffRun(LLAMA, H100, 2, 1800, 1000, 250, 0.9, 0.04, file.name, **more)]


def test_a_run_too_short_to_settle_is_named(tmp_path):
    (run,), warnings = read(tmp_path / "r.json", json.dumps(VLLM | {"max_concurrency": 64}))
    assert run.short
    assert "reads low" in warnings[0]


@pytest.mark.parametrize(
    "result",
    [
        VLLM | {"completed": 100},
        SGLANG | {"errors": [""] * 640 + ["timed out"] * 40},
        SGLANG | {"errors": None, "gsp_num_groups": 1, "gsp_prompts_per_group": 680},
        AIPERF | {"error_request_count": {"avg": 40}},
        guidellm(errored=40),
    ],
)
def test_a_run_whose_requests_failed_is_left_out_and_named(tmp_path, result):
    runs, warnings = read(tmp_path / "r.json", json.dumps(result))
    assert runs == []
    assert "r.json: line 1: left out" in warnings[0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.json", "{\n oops", "line 2: not valid JSON"),
        ("r.json", "[1]", "not a result of"),
        ("r.json", json.dumps(VLLM | {"output_throughput": "fast"}), "output_throughput is not"),
        ("r.json", json.dumps(VLLM | {"accelerator": "TPU-v6"}), "did you mean TPU-v6e"),
        ("r.csv", f"{HEADER}\nm,L4,0,1,5,1,1\n", "line 2"),
        ("r.csv", f"{HEADER}\nm,L4,1,1,,1,1\n", "output_tokens_per_second"),
    ],
)
def test_a_bad_result_names_its_file_and_fault(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name, text)


def sweep(chip, chips, levels):
    return [BakeoffRun(LLAMA, chip, chips, rate, 1000, 250, 0.3, tpot, "") for rate, tpot in levels]


CONTROL = sweep(H100, 2, [(1000, 0.02), (1600, 0.04), (2000, 0.1), (2100, 0.3)])
CANDIDATE = sweep(TPU, 4, [(800, 0.03), (1600, 0.04), (4000, 0.1), (6000, 0.3)])


def advice_with(folder, runs, tpot="100ms"):
    served, wishes = [Served("chat", H100, 128, 1000)], [{"tpot": tpot}]
    return advise(folder, served, {H100: 4, TPU: 2.4}, runs=runs, workloads=wishes)["chat"]


def test_sweeps_are_compared_at_the_latency_target(tmp_path):
    relaxed = advice_with(tmp_path, CONTROL + CANDIDATE)
    assert (relaxed.verdict, relaxed.advised.evidence_kind) == ("migrate", "bake-off")
    assert relaxed.advised.throughput_ratio == pytest.approx(1.0)
    strict = advice_with(tmp_path, CONTROL + CANDIDATE, "40ms")
    assert option(strict, TPU).throughput_ratio == pytest.approx(0.5)
    assert strict.move is None
    assert "no run" in why_not(advice_with(tmp_path, CONTROL + CANDIDATE, "25ms"), TPU)


def test_a_sweep_of_the_candidate_alone_has_a_wider_range(tmp_path):
    both, alone = (option(advice_with(tmp_path, r), TPU) for r in (CONTROL + CANDIDATE, CANDIDATE))
    assert alone.throughput_ratio == pytest.approx(1.0, rel=0.01)
    assert alone.throughput_ratio_low < both.throughput_ratio_low


def test_a_control_that_stopped_short_of_its_limit_proves_nothing(tmp_path):
    advice = advice_with(tmp_path, CONTROL[:1] + sweep(TPU, 4, [(2000, 0.1), (2100, 0.3)]))
    assert option(advice, TPU).throughput_ratio == pytest.approx(1.0)
    assert advice.move is None


def test_a_short_control_cannot_make_a_candidate_look_better(tmp_path):
    short = [run._replace(short=True) for run in CONTROL]
    assert advice_with(tmp_path, short + CANDIDATE).move is None


def test_cached_prompts_are_no_work_and_the_like_sweep_is_chosen(tmp_path):
    """With 80% cached, a chip that does the same work makes 2 / 1.2 times the output."""
    cached = [
        run._replace(cached=0.8, output_per_second=run.output_per_second * 2 / 1.2)
        for run in CANDIDATE
    ]
    flattering = [run._replace(output_per_second=3 * run.output_per_second) for run in CANDIDATE]
    served = [Served("chat", H100, 128, 1000 * 2 / 1.2, cached=0.8)]
    advice = advise(tmp_path, served, {H100: 4, TPU: 2.4}, runs=cached + flattering)["chat"]
    assert option(advice, TPU).throughput_ratio == pytest.approx(1.0, rel=0.01)


@pytest.mark.parametrize(("measure", "ratio"), [("tpot", 1.0), ("itl", 0.5)])
def test_a_sweep_is_held_to_the_measure_that_the_fleet_reports(tmp_path, measure, ratio):
    """Its requests' means reach 100 ms at 4,000 tokens a second, and its gaps at 2,000."""
    levels = [(1000, 0.03, 0.05), (2000, 0.05, 0.1), (4000, 0.1, 0.3), (6000, 0.3, 0.9)]
    runs = [BakeoffRun(LLAMA, TPU, 4, rate, 1000, 250, 0.3, a, "", b) for rate, a, b in levels]
    served = [Served("chat", H100, 128, 1000, **{measure: lambda load: 0.05})]

    def move(runs):
        wishes = [{"tpot": "100ms"}]
        advice = advise(tmp_path, served, {H100: 4, TPU: 1}, runs=runs, workloads=wishes)
        return option(advice["chat"], TPU)

    assert move(runs).throughput_ratio == pytest.approx(ratio, rel=0.01)
    means_only = move([run._replace(itl=None) for run in runs])
    assert means_only.standing == ("proven" if measure == "tpot" else "promising")


def test_results_that_hide_their_failures_say_so_beside_the_saving(tmp_path):
    runs = CONTROL + [run._replace(counts_failures=False) for run in CANDIDATE]
    assert "do not say how many requests failed" in advice_with(tmp_path, runs).summary


def test_the_suggested_command_runs_in_a_shell_and_keeps_a_name_as_text(tmp_path):
    name = "it's $(touch oops) m"
    wishes = [{"model": "Llama-3.1-8B"}]
    served = [Served("a chat", H100, 64, 1000, model=name, cached=0.6)]
    advice = advise(tmp_path, served, {H100: 8, TPU: 0.2}, workloads=wishes)["a chat"]
    vllm = tmp_path / "vllm"
    vllm.write_text("#!/bin/sh\nprintf '%s|' \"$@\"; echo\n")
    vllm.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    out = subprocess.check_output(["sh", "-ec", advice.bake_off_command], cwd=tmp_path, env=env)
    calls = out.decode().splitlines()
    assert len(calls) == 16
    assert calls[1].startswith(f"bench|serve|--model|{name}|")
    assert "|--max-concurrency|4|--num-prompts|160|" in calls[1]
    assert "|--random-prefix-len|600|--random-input-len|400|" in calls[1]
    assert f"|--metadata|accelerator={TPU}|chips=1|cached_tokens=600|" in calls[1]
    assert not (tmp_path / "oops").exists()
