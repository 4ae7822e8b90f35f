"""The one table of engines: how each is started, and what it calls each figure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

EngineName = Literal[
    "vllm", "sglang", "tgi", "triton", "trtllm", "nim", "dynamo", "jetstream", "llamacpp", "ollama"
]
# `itl` is each gap between tokens, and `tpot` each request's mean of them. `output_ms` is the time
# that requests spent making their output, from an engine that has no histogram of either.
Figure = Literal[
    "input", "cached", "output", "output_ms", "requests", "failed", "units",
    "ttft", "itl", "tpot", "queue", "kv",
]  # fmt: skip

HISTOGRAMS = ("ttft", "itl", "tpot")
GAUGES = ("queue", "kv")


@dataclass(frozen=True)
class Kind:
    """One engine.

    A figure lists metric names, best first, of which one is used. `name{label=value}` selects
    series, and a leading `/` marks a name that takes no prefix.
    """

    commands: tuple[str, ...]  # a program or Python module, and its subcommand if it needs one
    port: int | None = None
    port_options: tuple[str, ...] = ("--port",)  # in capitals, an environment variable
    model_options: tuple[str, ...] = ()
    path: str | None = "/metrics"
    switch: str = ""  # how to turn its metrics on
    prefixes: tuple[str, ...] = ()
    figures: Mapping[Figure, tuple[str, ...]] = field(default_factory=dict)
    lazy: bool = False  # its page may be empty until the first request
    keeps_counts: bool = False  # a reused PROMETHEUS_MULTIPROC_DIR carries them over a restart
    input_excludes_cached: bool = False
    proxied: bool = False  # another process of its container listens for it
    itl_by_request: bool = False  # its `itl` is already each request's mean


_COMMON: Mapping[Figure, tuple[str, ...]] = {
    "input": ("prompt_tokens_total",),
    "output": ("generation_tokens_total",),
    "requests": ("request_success_total", "e2e_request_latency_seconds_count"),
    "ttft": ("time_to_first_token_seconds",),
    "itl": ("inter_token_latency_seconds", "time_per_output_token_seconds"),
    "queue": ("num_requests_waiting",),
    "kv": ("kv_cache_usage_perc", "gpu_cache_usage_perc"),
}
_TRITON: Mapping[Figure, tuple[str, ...]] = {
    "input": ("llm_input_token_len_sum", "/vllm:prompt_tokens_total"),
    "output": ("llm_output_token_len_sum", "/vllm:generation_tokens_total"),
    "requests": ("inference_request_success", "/vllm:e2e_request_latency_seconds_count"),
    "units": ("inference_count",),
    "ttft": ("/vllm:time_to_first_token_seconds", "inference_first_response_histogram_ms"),
    "itl": ("/vllm:time_per_output_token_seconds",),
    "queue": ("inference_pending_request_count",),
    "kv": ("trt_llm_kv_cache_block_metrics{kv_cache_block_type=fraction}",),
}

KINDS: Mapping[EngineName, Kind] = {
    "triton": Kind(
        commands=("tritonserver",),
        port=8002,
        port_options=("--metrics-port",),
        switch="start it with --allow-metrics=true, and use its metrics port (8002)",
        prefixes=("nv_",),
        figures=_TRITON,
    ),
    "dynamo": Kind(
        commands=("dynamo.frontend",),
        port=8000,
        port_options=("--http-port", "DYN_HTTP_PORT"),
        switch="set DYN_SYSTEM_PORT on its workers",
        prefixes=("dynamo_frontend_",),
        figures={
            **_COMMON,
            "input": ("input_sequence_tokens_sum",),
            "cached": ("cached_tokens_sum",),
            "output": ("output_tokens_total", "output_sequence_tokens_sum"),
            "requests": ("requests_total",),
            "queue": ("queued_requests",),
        },
        lazy=True,
    ),
    "vllm": Kind(
        commands=(
            "vllm serve",
            "vllm.entrypoints.openai.api_server",
            "vllm.entrypoints.cli.main serve",
        ),
        port=8000,
        model_options=("--served-model-name", "--model", "serve"),
        switch="start it without --disable-log-stats",
        prefixes=("vllm:", "ray_vllm:", "ray_vllm_"),
        figures={
            **_COMMON,
            # The second name also counts what a decoder was sent by its prefill worker.
            "cached": (
                "prompt_tokens_by_source_total{source=local_cache_hit}",
                "prompt_tokens_cached_total",
                "prefix_cache_hits_total",
                "gpu_prefix_cache_hits_total",
            ),
            "tpot": ("request_time_per_output_token_seconds",),
        },
        keeps_counts=True,
    ),
    "sglang": Kind(
        commands=("sglang.launch_server", "sglang serve", "sglang.cli.main serve"),
        port=30000,
        model_options=("--served-model-name", "--model-path", "--model", "serve"),
        switch="start it with --enable-metrics",
        prefixes=("sglang:", "sglang_"),
        figures={
            **_COMMON,
            "cached": ("cached_tokens_total",),
            "requests": ("num_requests_total", "e2e_request_latency_seconds_count"),
            "queue": ("num_queue_reqs",),
            "kv": ("token_usage",),
        },
        lazy=True,
        keeps_counts=True,
    ),
    "tgi": Kind(
        commands=("text-generation-router",),
        port=3000,
        port_options=("--port", "-p", "PORT"),
        model_options=("--tokenizer-name",),
        prefixes=("tgi_",),
        figures={
            "input": ("request_input_length_sum",),
            "output": ("request_generated_tokens_sum",),
            "requests": ("request_success",),
            "itl": ("request_mean_time_per_token_duration",),
            "queue": ("queue_size",),
        },
        itl_by_request=True,
        lazy=True,
    ),
    "jetstream": Kind(
        commands=("maxengine_server",),
        port_options=("prometheus_port",),
        model_options=("model_name",),
        switch="start it with prometheus_port=N",
        prefixes=("jetstream_",),
        figures={
            "input": ("request_input_length_sum",),
            "output": ("request_output_length_sum",),
            "requests": ("request_success_count_total",),
            "ttft": ("time_to_first_token",),
            "itl": ("time_per_output_token",),
            "queue": ("prefill_backlog_size",),
        },
        itl_by_request=True,
        lazy=True,
    ),
    "llamacpp": Kind(
        commands=("llama-server",),
        port=8080,
        port_options=("--port", "LLAMA_ARG_PORT"),
        model_options=("--alias", "-a"),
        switch="start it with --metrics",
        prefixes=("llamacpp:",),
        figures={
            "input": ("prompt_tokens_total",),
            "cached": ("prompt_tokens_cached_total",),
            "output": ("tokens_predicted_total",),
            "output_ms": ("tokens_predicted_seconds_total",),
            "queue": ("requests_deferred",),
        },
        input_excludes_cached=True,
    ),
    "trtllm": Kind(
        commands=("trtllm-serve",),
        port=8000,
        model_options=(
            *("--served-model-name", "DYN_TRTLLM_SERVED_MODEL_NAME", "--model", "--model-path"),
            *("DYN_TRTLLM_MODEL", "serve", "trtllm-serve"),
        ),
        path="/prometheus/metrics",
        switch="set return_perf_metrics: true in its YAML options; old versions count no tokens",
        prefixes=("trtllm_", ""),
        figures={
            **_COMMON,
            "cached": ("prompt_cached_tokens_total",),
            "kv": ("kv_cache_utilization",),
        },
        itl_by_request=True,
        keeps_counts=True,
    ),
    "nim": Kind(
        commands=(
            "vllm_nvext.entrypoints.openai.api_server",
            "nim_llm_sdk.entrypoints.openai.api_server",
            "nim_llm.start_server",
        ),
        port=8000,
        port_options=("--port", "NIM_SERVER_PORT", "NIM_HTTP_API_PORT"),
        model_options=("NIM_SERVED_MODEL_NAME",),
        path="/v1/metrics",
        prefixes=("",),
        figures=_COMMON,
        proxied=True,
    ),
    "ollama": Kind(commands=("ollama serve",), path=None),
}

# Dynamo's workers run another engine, whose names they expose on a port of their own.
DYNAMO_WORKERS: Mapping[str, EngineName] = {
    "dynamo.vllm": "vllm",
    "dynamo.sglang": "sglang",
    "dynamo.trtllm": "trtllm",
}
