"""Reading the user's own benchmarks: vLLM's and SGLang's result files, or a CSV."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fleet_core.decoding import read_text
from fleet_core.errors import InputError
from fleet_cost.catalogue import Catalogue
from fleet_cost.sheets import Column, Row, read_rows

_SUFFIXES = (".json", ".jsonl", ".csv")
_MAX_FILES = 1000
_MILLISECONDS = {"ms": 1, "s": 1000}
# The nearest thing to a p95 that a result has. A p99 is stricter, and a median laxer.
_STATISTICS = ("p95", "p99", "p90", "median", "mean")
_COLUMNS = (
    Column("model"),
    Column("accelerator"),
    Column("chips", "number"),
    Column("concurrency", "number", aliases=("max_concurrency",)),  # for the reader; unused
    Column("output_tokens_per_second", "number", required=True, aliases=("output_throughput",)),
    Column("input_tokens", "number", required=True),
    Column("output_tokens", "number", required=True),
    Column("ttft_ms", "number", aliases=("p95_ttft_ms",), units=_MILLISECONDS),
    Column("tpot_ms", "number", aliases=("p95_tpot_ms",), units=_MILLISECONDS),
)


class Stated(NamedTuple):
    """What the configuration says of some results."""

    model: str | None = None
    accelerator: str | None = None
    chips: int | None = None


class BakeoffRun(NamedTuple):
    """One level of a sweep. Tokens are a request's mean, and latencies are in seconds."""

    model: str
    accelerator: str
    chips: int
    output_per_second: float  # over all chips
    input_tokens: float
    output_tokens: float
    ttft: float | None
    tpot: float | None
    file: str


def read_runs(
    path: Path, stated: Stated, catalogue: Catalogue, warnings: list[str]
) -> list[BakeoffRun]:
    """Return the runs in a file, or in a folder's files."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES)
        if len(files) > _MAX_FILES:
            raise InputError(f"{path}: more than {_MAX_FILES} result files; keep the current ones")
        if not files:
            warnings.append(f"{path}: no .json, .jsonl or .csv results yet")
    runs = []
    for file in files:
        if file.suffix.lower() in (".json", ".jsonl"):
            runs += _read_json(file, stated, catalogue, warnings)
        else:
            runs += [
                _csv_run(row, stated, catalogue) for row in read_rows(file, _COLUMNS, warnings)
            ]
    return runs


def _identify(found: Stated, stated: Stated, catalogue: Catalogue) -> tuple[str, str, int]:
    # A result may name its model by a local path, so there the configuration wins.
    model = stated.model or found.model
    name, chips = found.accelerator or stated.accelerator, found.chips or stated.chips
    for key, value in zip(Stated._fields, (model, name, chips), strict=True):
        if not value:
            raise InputError(f"the result has no {key}; set `{key}` in its [[advisor.bakeoffs]]")
    printable = str(model).encode(errors="replace").decode()  # JSON can escape half a character
    return printable, catalogue.get(str(name)).name, int(chips or 0)


def _csv_run(row: Row, stated: Stated, catalogue: Catalogue) -> BakeoffRun:
    def positive(name: str) -> float | None:
        return row.number(name, low=0.001)

    if (chips := row.count("chips")) == 0:
        raise row.fault("chips", "must be at least 1")
    found = Stated(row.text("model"), row.text("accelerator"), chips)
    try:
        identity = _identify(found, stated, catalogue)
    except InputError as error:
        raise row.error(str(error)) from None
    ttft, tpot = positive("ttft_ms"), positive("tpot_ms")
    return BakeoffRun(
        *identity,
        row.need("output_tokens_per_second", positive),
        row.need("input_tokens", positive),
        row.need("output_tokens", positive),
        ttft and ttft / 1000,
        tpot and tpot / 1000,
        row.sheet.path.name,
    )


def _documents(file: Path) -> Iterator[tuple[int, Any]]:
    """Yield each result with its line. Both tools append one result after another."""
    text, decoder, at = read_text(file), json.JSONDecoder(), 0
    while start := re.compile(r"\S").search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise InputError(f"{file}: line {error.lineno}: not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError):
            raise InputError(f"{file}: a number is too long, or the nesting too deep") from None
        line = text.count("\n", 0, start.start()) + 1
        yield from ((line, each) for each in (value if isinstance(value, list) else [value]))


def _read_json(
    file: Path, stated: Stated, catalogue: Catalogue, warnings: list[str]
) -> list[BakeoffRun]:
    runs = []
    for line, result in _documents(file):
        try:
            if not isinstance(result, dict) or "output_throughput" not in result:
                raise InputError("not a result of `vllm bench serve` or `sglang.bench_serving`")
            done, asked = _number(result, "completed"), _number(result, "num_prompts")
            # Failed requests make the rest look fast.
            if not done or done < 0.95 * (asked or done + (_number(result, "failed") or 0)):
                warnings.append(f"{file}: line {line}: left out, since over 5% of requests failed")
            else:
                runs.append(_json_run(result, done, stated, catalogue, file.name))
        except InputError as error:
            raise InputError(f"{file}: line {line}: {error}") from None
    return runs


def _number(result: Mapping[str, Any], key: str) -> float | None:
    """Return a figure, which `--metadata` stores as text. Zero means that it was not measured."""
    if (value := result.get(key)) is None:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{key} is not a positive number")
    return number or None


def _json_run(
    result: Mapping[str, Any], done: float, stated: Stated, catalogue: Catalogue, file: str
) -> BakeoffRun:
    def required(key: str) -> float:
        if (value := _number(result, key)) is None:
            raise InputError(f"{key} is missing or zero")
        return value

    def seconds(*metrics: str) -> float | None:
        keys = (f"{statistic}_{metric}_ms" for statistic in _STATISTICS for metric in metrics)
        return next((value / 1000 for key in keys if (value := _number(result, key))), None)

    # SGLang describes its server, but its parallel sizes count cores on some chips, so are unused.
    server = result.get("server_info")
    model = server.get("model_path") if isinstance(server, dict) else None
    chips = int(_number(result, "chips") or 0)
    found = Stated(result.get("model_id") or model, result.get("accelerator"), chips)
    return BakeoffRun(
        *_identify(found, stated, catalogue),
        required("output_throughput"),
        required("total_input_tokens") / done,
        required("total_output_tokens") / done,
        seconds("ttft"),
        seconds("tpot", "itl"),
        file,
    )
