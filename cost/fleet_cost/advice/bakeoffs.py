"""Reading the user's own benchmarks: the result files of benchmark tools, or a CSV."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fleet_core.decoding import read_text
from fleet_core.errors import InputError
from fleet_cost.advice.tool_results import ToolResult, read_results
from fleet_cost.catalogue import Catalogue
from fleet_cost.sheets import Column, Row, read_rows

# With fewer, a sweep measures the burst in which it starts, and capacity reads up to 41% low.
PROMPTS_PER_SLOT = 40

_SUFFIXES = (".json", ".jsonl", ".csv")
# These tools keep a summary among other files, in a folder for each run.
_SUMMARIES = ("*_aiperf.json", "*_genai_perf.json", "benchmarks.json")
_MIG_PROFILE = re.compile(r" (?:MIG )?(\dg\.\d+gb)$")
_MAX_FILES = 1000
_MILLISECONDS = {"ms": 1, "s": 1000}
_COLUMNS = (
    Column("model"),
    Column("accelerator"),
    Column("chips", "number"),
    Column("concurrency", "number", aliases=("max_concurrency",)),  # for the reader; unused
    Column("output_tokens_per_second", "number", required=True, aliases=("output_throughput",)),
    Column("input_tokens", "number", required=True),
    Column("output_tokens", "number", required=True),
    Column("cached_tokens", "number"),
    Column("ttft_ms", "number", aliases=("p95_ttft_ms",), units=_MILLISECONDS),
    Column("tpot_ms", "number", aliases=("p95_tpot_ms",), units=_MILLISECONDS),
    Column("itl_ms", "number", aliases=("p95_itl_ms",), units=_MILLISECONDS),
)


class Stated(NamedTuple):
    """What the configuration says of some results."""

    model: str | None = None
    accelerator: str | None = None
    chips: int | None = None
    cached: float | None = None


class BakeoffRun(NamedTuple):
    """One level of a sweep. Tokens are a request's mean, and latencies are in seconds."""

    model: str
    accelerator: str
    chips: int
    output_per_second: float  # over all chips
    input_tokens: float
    output_tokens: float
    ttft: float | None
    tpot: float | None  # of each request's mean
    file: str
    itl: float | None = None  # of single gaps
    cached: float = 0.0  # the part of the input
    short: bool = False  # it sent too few requests to reach a steady state
    counts_failures: bool = True


def read_runs(
    path: Path, stated: Stated, catalogue: Catalogue, warnings: list[str]
) -> list[BakeoffRun]:
    """Return the runs in a file, or in a folder's files."""
    files = [path]
    if path.is_dir():
        files = _results_in(path)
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


def _results_in(folder: Path) -> list[Path]:
    """Return the tools' summaries, two levels deep, and the files of a folder that has none."""
    patterns = (depth + name for depth in ("", "*/", "*/*/") for name in _SUMMARIES)
    files = [file for pattern in patterns for file in folder.glob(pattern)]
    if not any(file.parent == folder for file in files):
        files += [file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES]
    return sorted(files)


def _identify(found: Stated, stated: Stated, catalogue: Catalogue) -> tuple[str, str, int]:
    # A result may name its model by a local path, so there the configuration wins.
    model = stated.model or found.model
    name, chips = found.accelerator or stated.accelerator, found.chips or stated.chips
    for key, value in zip(Stated._fields, (model, name, chips), strict=False):
        if not value:
            raise InputError(f"the result has no {key}; set `{key}` in its [[advisor.bakeoffs]]")
    printable = str(model).encode(errors="replace").decode()  # JSON can escape half a character
    chip, *mig_profile = _MIG_PROFILE.split(str(name))[:2]
    return printable, " ".join([catalogue.get(chip).name, *mig_profile]), int(chips or 0)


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
    ttft, tpot, itl = (positive(f"{name}_ms") for name in ("ttft", "tpot", "itl"))
    tokens_in = row.need("input_tokens", positive)
    return BakeoffRun(
        *identity,
        row.need("output_tokens_per_second", positive),
        tokens_in,
        row.need("output_tokens", positive),
        ttft and ttft / 1000,
        tpot and tpot / 1000,
        row.sheet.path.name,
        itl and itl / 1000,
        _cached(row.number("cached_tokens", low=0), tokens_in, stated),
    )


def _documents(file: Path) -> Iterator[tuple[int, Any]]:
    """Yield each result with its line. vLLM and SGLang append one result after another."""
    text, decoder, at = read_text(file, most_mib=512), json.JSONDecoder(), 0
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
    for line, document in _documents(file):
        try:
            for result in read_results(document):
                # Failed requests make the rest look fast.
                if result.completed and result.completed >= 0.95 * (result.asked or 0):
                    runs.append(_json_run(result, stated, catalogue, file.name))
                else:
                    warnings.append(
                        f"{file}: line {line}: left out, since over 5% of requests failed"
                    )
        except InputError as error:
            raise InputError(f"{file}: line {line}: {error}") from None
    if any(run.short for run in runs):
        warnings.append(
            f"{file}: under {PROMPTS_PER_SLOT} requests were sent for each one at a time, so it "
            "measures its own start and reads low"
        )
    return runs


def _json_run(result: ToolResult, stated: Stated, catalogue: Catalogue, file: str) -> BakeoffRun:
    return BakeoffRun(
        *_identify(Stated(result.model, result.accelerator, result.chips), stated, catalogue),
        result.output_per_second,
        result.input_tokens,
        result.output_tokens,
        result.ttft,
        result.tpot,
        file,
        result.itl,
        _cached(result.cached_tokens, result.input_tokens, stated),
        short=(result.asked or result.completed) < PROMPTS_PER_SLOT * (result.concurrency or 0),
        counts_failures=result.asked is not None,
    )


def _cached(cached_tokens: float | None, input_tokens: float, stated: Stated) -> float:
    return min(cached_tokens / input_tokens, 1) if cached_tokens else stated.cached or 0.0
