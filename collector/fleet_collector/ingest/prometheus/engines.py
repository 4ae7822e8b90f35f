"""Sorting token counters into the engines that they count."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from fleet_collector.ingest.prometheus import pods
from fleet_collector.ingest.prometheus.client import RawSeries, Times, Values
from fleet_collector.ingest.prometheus.pods import Pod
from fleet_collector.ingest.prometheus.scrapes import disagree, running_total, usual_interval
from fleet_collector.ingest.prometheus.window import FEW_SAMPLES, QueryWindow
from fleet_core.metrics.engines import KINDS, Figure
from fleet_core.metrics.labels import SeriesLabels, address_of
from fleet_core.metrics.page import COUNTED_ELSEWHERE, COUNTERS, ENGINE_LABELS, read_points
from fleet_core.metrics.text import MetricLine

# In the order of a fact's fields.
FIGURES: tuple[Figure, ...] = ("output", "input", "requests", "cached")

_LARGEST = 1e15
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@dataclass(eq=False)
class ServedModel:
    """One model of one engine in one window."""

    pod: Pod
    label: str  # how to name it to a person
    labels: SeriesLabels
    engine: str
    model: str
    role: str
    start_ms: int
    end_ms: int
    totals: dict[Figure, list[tuple[Times, Values]]]

    def runs(self, times: Times) -> Values:
        """Return 1 for each time at which its engine ran, and 0 for the others."""
        return np.where((times >= self.start_ms) & (times < self.end_ms), 1.0, 0.0)

    def counts(self, edges: Times) -> Values:
        """Return each figure's increase between successive edges, or NaN where it is unknown."""
        counts = np.full((len(FIGURES), len(edges) - 1), np.nan)
        known = (edges[1:] > self.start_ms) & (edges[:-1] < self.end_ms)
        for row, figure in enumerate(FIGURES):
            if counters := self.totals.get(figure):
                reached = np.zeros(len(edges))
                for times, totals in counters:
                    reached += totals[np.maximum(times.searchsorted(edges, "right") - 1, 0)]
                counts[row, known] = (reached[1:] - reached[:-1])[known]
        return counts


def read_engines(window: QueryWindow, host_at: Callable[[str, str], str]) -> list[ServedModel]:
    """Return the models served in a window. `host_at` gives one name for a cluster's address."""
    read = list(_counters(window))
    # One job may know an engine's pod, and another only its address.
    at: dict[tuple[str, str], set[Pod]] = defaultdict(set)
    hosts: dict[Hashable, set[str]] = defaultdict(set)
    placed = [(pods.pod_of(window, s.labels), *address_of(s.labels)) for _, s in read]
    for (pod, address, _), (_, series) in zip(placed, read, strict=True):
        job = series.labels.get("job")
        hosts[pod.cluster, address, job].update(window.labels.host_names(series.labels)[:1])
        at[pod.cluster, address].update([pod] if pod.name else [])
    at |= pods.at_addresses(window, {address for (_, address), some in at.items() if not some})
    targets: dict[tuple[Pod, str], dict[str, list[tuple[str, RawSeries]]]] = defaultdict(dict)
    for (pod, address, port), (name, series) in zip(placed, read, strict=True):
        # Where each host scrapes itself, all have the same address.
        if address in _LOOPBACK or len(hosts[pod.cluster, address, series.labels.get("job")]) > 1:
            address = [*window.labels.host_names(series.labels), address][0]
        if not pod.name and len(at[pod.cluster, address]) == 1:
            (pod,) = at[pod.cluster, address]
        site = window.labels.get(series.labels, "site")
        where = pod if pod.name else (pod.cluster, site, host_at(pod.cluster, address))
        ports = targets[pod, "/".join(filter(None, where))]
        ports.setdefault(port, []).append((name, series))
    models: list[ServedModel] = []
    for (pod, place), ports in targets.items():
        if len(ports) == 2 and (portless := ports.pop("", None)):  # its job rewrote `instance`
            next(iter(ports.values())).extend(portless)
        for port, found in ports.items():
            label = f"{place}:{port}" if port and not pod.name else place
            models += _models(window, pod, label, found)
    return models


def _counters(window: QueryWindow) -> Iterator[tuple[str, RawSeries]]:
    """Yield the counters, without second names for a figure that every engine has a first for."""
    having: dict[Figure, set[tuple[str, str]]] = defaultdict(set)
    for name in sorted(COUNTERS.keys() & window.names, key=lambda n: (COUNTERS[n][1], n)):
        figure, choice = COUNTERS[name]
        engines = having["output"]
        if choice and figure != "output" and engines and engines <= having[figure]:
            continue
        found = window.read(name)
        late = [
            labels
            for labels, times, values in found
            if times[0] <= window.end_ms
            and (
                times[0] > window.start_ms
                or len(times) < FEW_SAMPLES
                or (np.diff(values) < 0).any()
            )
        ]
        found += window.before(name, "", late, ("instance",), lambda each: frozenset(each.items()))
        for labels, times, values in found:
            if (valid := (values >= 0) & (values <= _LARGEST)).any():
                having[figure].add((labels.get("instance", ""), labels.get("pod", "")))
                if not valid.all():
                    times, values = times[valid], values[valid]
                yield name, RawSeries(labels, times, values)


def _models(
    window: QueryWindow, pod: Pod, label: str, found: list[tuple[str, RawSeries]]
) -> Iterator[ServedModel]:
    counters = _distinct(window, found)
    page = read_points(
        [
            point._replace(value=max(c.values[-1] for c in copies))
            for point, copies in counters.items()
        ]
    )
    by_key = {point.key: (point.name, copies) for point, copies in counters.items()}
    with_tokens = {s.model for s in page.series if s.figure in ("input", "output")}
    # Each stage of a Triton ensemble counts the request, and other programs use unprefixed names.
    models = with_tokens or set(
        page.models if page.engine == "triton" and len(page.models) == 1 else ()
    )
    if page.engine is None or (
        page.engine == "trtllm" and not any(n.startswith("trtllm") for n, _ in found)
    ):
        return
    kind = KINDS[page.engine]
    labels = {k: v for _, s in reversed(found) for k, v in s.labels.items()}
    role = given if (given := window.labels.get(labels, "role")) in COUNTED_ELSEWHERE else page.role
    began: dict[Hashable, int] = {}
    for name, series in found:
        for key in ((_scraper(window, series), each) for each in (name, "")):
            began[key] = min(began.get(key, series.times[0]), series.times[0])
    for model in sorted(models):
        own = [s for s in page.series if s.model == model]
        seen = [series for each in own for series in by_key[each.key][1]]
        start_ms = min(int(series.times[0]) for series in seen)
        end_ms = max(int(series.times[-1]) for series in seen) + usual_interval(seen)
        served = ServedModel(pod, label, labels, page.engine, model, role, start_ms, end_ms, {})
        window.noticed.saw(page.engine, served.label)
        if page.handed_over and not role:
            window.noticed.note("decoder", served.label)
        for each in own:
            if each.choice > min(s.choice for s in own if s.figure == each.figure):
                continue
            name, copies = by_key[each.key]
            if (total := running_total(copies)) is None:
                window.noticed.note("erratic", served.label)
                served.totals = {}
                break
            times, totals = total
            # A series that joins a known engine began at zero. Any other may be old.
            scraper = _scraper(window, min(copies, key=lambda copy: int(copy.times[0])))
            if times[0] > began[scraper, "" if kind.lazy else name]:
                total = np.append(times[0] - 1, times), np.append(0.0, totals)
                served.start_ms = min(served.start_ms, int(times[0]) - 1)
            served.totals.setdefault(each.figure, []).append(total)
        if kind.input_excludes_cached and "input" in served.totals:
            served.totals["input"] += served.totals.get("cached", [])
        for figure in COUNTED_ELSEWHERE.get(role, ()):
            served.totals.pop(figure, None)  # type: ignore[call-overload]
        yield served


def _distinct(
    window: QueryWindow, found: list[tuple[str, RawSeries]]
) -> dict[MetricLine, list[RawSeries]]:
    """Return an engine's counters, each with the copies that different scrapers made of it."""
    alike: dict[Hashable, list[list[RawSeries]]] = defaultdict(list)
    counters: dict[MetricLine, list[RawSeries]] = {}
    # What only some jobs give, such as a pod's `version`, is not the engine's own label.
    given: dict[str, dict[str | None, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name, series in found:
        given[name][series.labels.get("job")].update(series.labels)
    for name, series in sorted(found, key=_fullest_first):
        own = {key: value for key in ENGINE_LABELS if (value := series.labels.get(key))}
        if "model" in window.labels.chosen:
            own["model_name"] = window.labels.get(series.labels, "model")
        shared = set.intersection(*given[name].values()) - {window.labels.chosen.get("replica")}
        if window.labels.chosen.get("model") in shared:
            shared.add("model_name")
        known = alike[name, *(item for item in own.items() if item[0] in shared)]
        for copies in known:
            if not any(_differ(window, series, other) for other in copies):
                copies.append(series)
                break
        else:
            own["number"] = str(len(known))
            text = ",".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in own.items())
            known.append(counters.setdefault(MetricLine(name, text, 0), [series]))
    return counters


def _fullest_first(counter: tuple[str, RawSeries]) -> tuple[int, list[tuple[str, str]]]:
    labels = counter[1].labels
    return -len(labels.keys() & ENGINE_LABELS), sorted(labels.items())


def _scraper(window: QueryWindow, series: RawSeries) -> Hashable:
    return series.labels.get("job"), window.labels.get(series.labels, "replica")


def _differ(window: QueryWindow, one: RawSeries, other: RawSeries) -> bool:
    """Tell whether two series are of two counters, which a label not known here tells apart."""
    if disagree(one, other) or disagree(other, one):
        return True
    if _scraper(window, one) != _scraper(window, other):
        return False
    _, here, there = np.intersect1d(one.times, other.times, True, True)
    return bool((one.values[here] != other.values[there]).any())
