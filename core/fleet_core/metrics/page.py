"""An engine's metrics page, read into figures that mean the same for every engine."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fleet_core.metrics.engines import GAUGES, HISTOGRAMS, KINDS, EngineName, Figure, Kind
from fleet_core.metrics.text import MetricLine, parse

Role = Literal["", "prefill", "decode", "frontend"]

MAX_SERIES = 10_000

_LARGEST = 1e15  # larger values stand for "unknown" or "no limit"
_STARTED = "process_start_time_seconds"
_CONFIG = "trtllm_model_config_info"
_FAILURES = ("abort", "error", "cancelled", "timeout")
_RANKS = ("pp_rank", "tp_rank")
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}
# A router repeats both halves of a split deployment, and each half counts the whole request.
COUNTED_ELSEWHERE = {
    "prefill": ("output", "requests", "itl"),
    "decode": ("input", "cached", "ttft"),
}


class PageError(Exception):
    """An engine's figures cannot be read. The message gives the cause, and the fix if known."""


class MetricSeries(NamedTuple):
    """One counter, or one bucket of a histogram."""

    key: str
    source: str  # series of one source start again together
    model: str
    figure: Figure
    choice: int  # the place of its name among the figure's names
    bound: float  # of a bucket, in seconds
    value: float


@dataclass
class Page:
    """One scrape. A model is "" where the page names none."""

    engine: EngineName | None
    series: list[MetricSeries] = field(default_factory=list)
    gauges: dict[str, dict[Figure, float]] = field(default_factory=dict)
    started: float | None = None  # the process's start, in Unix seconds
    instance: str = ""  # any other mark that changes at each start
    role: Role = ""
    precision: str = ""
    handed_over: bool = False  # most of its prompts were computed elsewhere

    @property
    def only_prefills(self) -> bool:
        """Whether it has ended requests, and made no more than the first token of each."""
        ended = [s for s in self.series if s.figure in ("requests", "failed") and not s.choice]
        made = [series.value for series in self.series if series.figure == "output"]
        return bool(made) and sum(made) <= 1.1 * sum(series.value for series in ended) > 0

    @property
    def models(self) -> list[str]:
        """The models that have any figure."""
        return sorted({series.model for series in self.series} | self.gauges.keys())


class _Name(NamedTuple):
    figure: Figure
    choice: int
    label: str
    value: str


def _index(kind: Kind) -> dict[str, _Name]:
    index = {}
    for figure, spellings in kind.figures.items():
        for choice, spelling in enumerate(spellings):
            name, _, selector = spelling.removesuffix("}").partition("{")
            label, _, value = selector.partition("=")
            name += "_bucket" if figure in HISTOGRAMS else ""
            for full in [name[1:]] if name[0] == "/" else [p + name for p in kind.prefixes]:
                index[full] = _Name(figure, choice, label, value)
    return index


_INDEX = {engine: _index(kind) for engine, kind in KINDS.items()}
_WANTED = (_STARTED, _CONFIG, *{name for index in _INDEX.values() for name in index})

# Each metric that counts tokens or requests, with its figure and its place among that one's names.
COUNTERS = {
    metric: (name.figure, name.choice)
    for index in _INDEX.values()
    for metric, name in index.items()
    if name.figure in ("input", "cached", "output", "requests")
}
# The labels by which an engine tells its own series apart, as opposed to those of a scrape.
ENGINE_LABELS = (
    *("model_name", "model", "version", "engine", "engine_type", "WorkerId", "dp_rank", *_RANKS),
    *("moe_ep_rank", "finished_reason", "is_streaming", "priority"),
    *("cache_source", "source", "status"),
)


def precision_name(text: str) -> str:
    """Return 'bf16' for 'torch.bfloat16', and nothing for a value that names no precision."""
    name = text.lower().rpartition(".")[2]
    return "" if name in ("none", "auto", "no_quant") else _PRECISIONS.get(name, name)


def read_page(text: str) -> Page:
    """Return a page's figures. Its `engine` is None if it holds no name that is known."""
    if text.lstrip().startswith(('"', "[", "{", "<")):
        raise PageError("the reply is not Prometheus text")
    # Of a series that is written twice the first stands, as in Prometheus.
    distinct: dict[str, MetricLine] = {}
    for point in parse(text, _WANTED):
        distinct.setdefault(point.key, point)
    points = list(distinct.values())
    if len(points) > MAX_SERIES:
        raise PageError(f"the page has more than {MAX_SERIES} series")
    return read_points(points)


def read_points(points: list[MetricLine]) -> Page:
    """Return the figures in the series of one engine."""
    page = Page(_recognise(points))
    for point in points:
        if point.name == _STARTED:
            page.started = point.value
        elif point.name == _CONFIG:
            given = (point.labels.get(label, "") for label in ("quantization", "dtype"))
            page.precision = next(filter(None, map(precision_name, given)), "")
    sources = [point for point in points if point.name.endswith("prompt_tokens_by_source_total")]
    external = sum(p.value for p in sources if p.labels.get("source") == "external_kv_transfer")
    computed = sum(p.value for p in sources if p.labels.get("source") == "local_compute")
    page.handed_over = external > 0.9 * (external + computed)
    if page.engine:
        _fill(page, _INDEX[page.engine], points)
    return page


def _recognise(points: list[MetricLine]) -> EngineName | None:
    names = {point.name for point in points}
    # Triton's vLLM backend keeps vLLM's names, and labels them in Triton's way.
    first = next((point for point in points if point.name.startswith("vllm:")), None)
    if first and "model" in first.labels and "model_name" not in first.labels:
        return "triton"
    for engine, kind in KINDS.items():
        prefixes = tuple(filter(None, kind.prefixes))
        if any(name.startswith(prefixes) and name in _INDEX[engine] for name in names):
            return engine
    # NIM 1.x and old trtllm-serve both go without a prefix, and only NIM counts tokens.
    if "generation_tokens_total" in names:
        return "nim"
    return "trtllm" if names & _INDEX["trtllm"].keys() else None


def _fill(page: Page, index: Mapping[str, _Name], points: list[MetricLine]) -> None:
    router = any(point.name.startswith("sglang_") for point in points)
    gauges: dict[tuple[str, Figure], list[tuple[int, MetricLine]]] = defaultdict(list)
    for point in _one_rank_each(p for p in points if p.name in index and 0 <= p.value <= _LARGEST):
        name, labels = index[point.name], point.labels
        side = labels.get("engine_type", "")
        if (name.label and labels.get(name.label) != name.value) or (
            router and name.figure in COUNTED_ELSEWHERE.get(side, ())
        ):
            continue
        if side in ("prefill", "decode"):
            page.role = "prefill" if side == "prefill" else "decode"
        model = labels.get("model_name") or labels.get("model", "")
        model = "" if model == "undefined" else model
        if name.figure in GAUGES:
            gauges[model, name.figure].append((name.choice, point))
        elif not math.isnan(bound := _bound(point) if name.figure in HISTOGRAMS else 0):
            source = "|".join(
                (model, *(labels.get(k, "") for k in ("engine", "WorkerId", "version")))
            )
            figure = "failed" if name.figure == "requests" and _failed(labels) else name.figure
            value = point.value * 1000 if figure == "output_ms" else point.value
            page.series.append(
                MetricSeries(point.key, source, model, figure, name.choice, bound, value)
            )
    for (model, figure), found in gauges.items():
        page.gauges.setdefault(model, {})[figure] = _combine(figure, found)
    if router or page.engine == "dynamo":
        page.role = "frontend"


def _failed(labels: Mapping[str, str]) -> bool:
    """Tell the requests that a counter of "successes" includes although they got no full answer."""
    return labels.get("finished_reason") in _FAILURES or labels.get("status") in _FAILURES


def _one_rank_each(points: Iterable[MetricLine]) -> Iterator[MetricLine]:
    """Drop the copies of a series that the other ranks of its replica publish."""
    ranked: dict[object, MetricLine] = {}
    for point in points:
        if "tp_rank" not in point.labels:
            yield point
            continue
        rest = (item for item in point.labels.items() if item[0] not in (*_RANKS, "moe_ep_rank"))
        key = (point.name, *rest)
        ranked[key] = min(
            ranked.get(key, point), point, key=lambda p: [p.labels.get(r, "") for r in _RANKS]
        )
    yield from ranked.values()


def _bound(point: MetricLine) -> float:
    try:
        bound = float(point.labels.get("le", ""))
    except ValueError:
        return math.nan
    # Leaving a bound out merges its bucket into the next.
    if bound < 0 or _LARGEST < bound < math.inf:
        return math.nan
    return bound / 1000 if point.name.endswith("_ms_bucket") else bound


def _combine(figure: Figure, found: list[tuple[int, MetricLine]]) -> float:
    best = min(choice for choice, _ in found)
    points = [point for choice, point in found if choice == best]
    # Where a gauge is broken down by priority, the series with an empty one is the total.
    values = [p.value for p in points if not p.labels.get("priority")] or [p.value for p in points]
    return sum(values) if figure == "queue" else min(1.0, sum(values) / len(values))
