"""The JSON that benchmark tools write, each read into the same figures."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from fleet_core.errors import InputError

# The nearest thing to a p95 that a result has. A p99 is stricter, and a median laxer.
_STATISTICS = ("p95", "p99", "p90", "median", "p50", "mean", "avg")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "sec": 1.0, "s": 1.0}


class ToolResult(NamedTuple):
    """One level of load. Tokens are a request's mean, and latencies are in seconds."""

    completed: float
    asked: float | None  # None where the tool does not record failures
    concurrency: float | None = None
    output_per_second: float = 0.0
    input_tokens: float = 0.0
    output_tokens: float = 0.0
    cached_tokens: float | None = None
    ttft: float | None = None
    tpot: float | None = None  # of each request's mean
    itl: float | None = None  # of single gaps
    model: Any = None
    accelerator: Any = None
    chips: int | None = None


def read_results(document: Any) -> Iterator[ToolResult]:
    """Yield the levels in one JSON value, whichever tool wrote it."""
    if isinstance(levels := _at(document, "benchmarks"), list):
        yield from map(_guidellm, levels)
    elif _at(document, "output_throughput") is not None:
        yield _vllm_or_sglang(document)
    elif _at(document, "output_token_throughput") or _at(document, "error_request_count"):
        yield _aiperf(document)
    else:
        raise InputError(
            "not a result of vLLM's or SGLang's benchmark, AIPerf, GenAI-Perf or GuideLLM"
        )


def _at(value: Any, path: str) -> Any:
    """Follow keys that are joined by dots. A list stands for its first item."""
    for key in path.split("."):
        value = value[0] if isinstance(value, list) and value else value
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _number(result: Any, *paths: str) -> float | None:
    """Return the first figure that was measured. Zero was not, and `--metadata` stores text."""
    for path in paths:
        try:
            number = 0.0 if (value := _at(result, path)) is None else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise InputError(f"{path} is not a positive number")
        if number:
            return number
    return None


def _required(result: Any, path: str) -> float:
    if (number := _number(result, path)) is None:
        raise InputError(f"{path} is missing or zero")
    return number


def _latency(result: Any, *patterns: str, unit: float = _SECONDS["ms"]) -> float | None:
    paths = (pattern.format(statistic) for statistic in _STATISTICS for pattern in patterns)
    return (number := _number(result, *paths)) and round(number * unit, 9)


def _vllm_or_sglang(result: dict[str, Any]) -> ToolResult:
    done, asked = _number(result, "completed") or 0, _number(result, "num_prompts")
    # SGLang records no count of failures, but its details have an entry for every request.
    if isinstance(details := result.get("errors"), list):
        asked = asked or len(details)
    elif groups := _number(result, "gsp_num_groups"):
        asked = groups * _required(result, "gsp_prompts_per_group")
    elif "failed" in result:
        asked = asked or done + (_number(result, "failed") or 0)
    if not done:
        return ToolResult(done, asked)
    return ToolResult(
        done,
        asked,
        _number(result, "max_concurrency"),
        _required(result, "output_throughput"),
        _required(result, "total_input_tokens") / done,
        _required(result, "total_output_tokens") / done,
        _number(result, "cached_tokens", "gsp_system_prompt_len")
        if not isinstance(cached := result.get("cached_tokens"), list)
        else sum(each for each in cached if isinstance(each, int)) / done,
        _latency(result, "{}_ttft_ms"),
        _latency(result, "{}_tpot_ms"),
        _latency(result, "{}_itl_ms"),
        # SGLang describes its server, but its parallel sizes count cores on some chips.
        result.get("model_id") or _at(result, "server_info.model_path"),
        result.get("accelerator"),
        int(_number(result, "chips") or 0),
    )


def _aiperf(result: dict[str, Any]) -> ToolResult:
    """GenAI-Perf has the same layout, and counts no failures."""

    def seconds(metric: str) -> float | None:
        unit = _SECONDS.get(str(_at(result, f"{metric}.unit")), _SECONDS["ms"])
        return _latency(result, metric + ".{}", unit=unit)

    done = _number(result, "request_count.avg") or 0
    asked = done + (_number(result, "error_request_count.avg") or 0)
    if not done:
        return ToolResult(done, asked)
    config = result.get("input_config")
    names = _at(config, "model_names") or _at(config, "endpoint.model_names")
    names = names or _at(config, "models.items.name") or _at(config, "model")
    return ToolResult(
        done,
        asked if "aiperf_version" in result or "error_summary" in result else None,
        _number(
            config,
            "phases.concurrency",
            "loadgen.concurrency",
            "perf_analyzer.stimulus.concurrency",
        ),
        _required(result, "output_token_throughput.avg"),
        _required(result, "input_sequence_length.avg"),
        _required(result, "output_sequence_length.avg"),
        _number(result, "usage_prompt_cache_read_tokens.avg"),
        seconds("time_to_first_token"),
        seconds("inter_token_latency"),  # each request's mean, whatever its name
        seconds("inter_chunk_latency"),
        names[0] if isinstance(names, list) and names else names,
    )


def _guidellm(level: Any) -> ToolResult:
    metrics = _at(level, "metrics")

    def count(status: str) -> float:
        return _number(level, f"metrics.request_totals.{status}", f"request_totals.{status}") or 0

    def seconds(metric: str) -> float | None:
        return _latency(_at(metrics, f"{metric}.successful"), "percentiles.{}", "{}")

    # Requests that were cut off when the time ran out did not fail.
    done, asked = count("successful"), count("successful") + count("errored")
    if not done:
        return ToolResult(done, asked)
    return ToolResult(
        done,
        asked,
        _number(metrics, "request_concurrency.successful.mean"),
        _required(metrics, "output_tokens_per_second.successful.mean"),
        _required(metrics, "prompt_token_count.successful.mean"),
        _required(metrics, "output_token_count.successful.mean"),
        None,
        seconds("time_to_first_token_ms"),
        # This is each request's mean. Its `time_per_output_token_ms` includes the first token.
        seconds("inter_token_latency_ms"),
        model=_at(level, "config.backend.model") or _at(level, "worker.backend_model"),
    )
