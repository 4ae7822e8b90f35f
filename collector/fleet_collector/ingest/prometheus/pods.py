"""What kube-state-metrics says of the pods that hold devices or serve tokens."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fleet_collector.ingest.prometheus.client import RawSeries, Times, Values
from fleet_collector.ingest.prometheus.scrapes import Mask, ScrapeTimes, timeline, usual_interval
from fleet_collector.ingest.prometheus.window import QueryWindow
from fleet_core.metrics.labels import SeriesLabels

SOURCE = "kube-state-metrics"

_DEVICE_RESOURCES = (
    "nvidia_com_gpu",
    "amd_com_gpu",
    "google_com_tpu",
    "aws_amazon_com_neuron",
    "aws_amazon_com_neurondevice",
)


class Pod(NamedTuple):
    """A pod. One without a name stands for none."""

    cluster: str = ""
    namespace: str = ""
    name: str = ""


class PodRequest(NamedTuple):
    """A running pod's devices. Kubernetes says how many it has, and never which."""

    pod: Pod
    devices: float
    scrapes: ScrapeTimes
    running: Mask

    def share(self, of: int, times: Times) -> Values:
        """Return its part of a node's devices at some times. A missed scrape changes nothing."""
        at = self.scrapes.times.searchsorted(times, "right") - 1
        runs = (at >= 0) & self.running[at] & (times < self.scrapes.ends[-1])
        return np.where(runs, self.devices / of, 0.0)


def pod_of(window: QueryWindow, labels: SeriesLabels) -> Pod:
    """Return the pod that a series names."""
    get = window.labels.get
    return Pod(get(labels, "cluster"), get(labels, "namespace"), get(labels, "pod"))


def _described(window: QueryWindow, labels: SeriesLabels) -> Pod:
    namespace, name = (
        labels.get(f"exported_{key}") or labels.get(key, "") for key in ("namespace", "pod")
    )
    return Pod(window.labels.get(labels, "cluster"), namespace, name)


def _node(labels: SeriesLabels) -> str:
    return labels.get("exported_node") or labels.get("node", "")


def describe(window: QueryWindow, metric: str, pods: Collection[Pod]) -> dict[Pod, dict[str, str]]:
    """Return the labels that a metric has for each of some pods."""
    names, found = {pod.name for pod in pods if pod.name}, {}
    # Unless its job honours labels, `pod` names kube-state-metrics itself.
    for label in ("pod", "exported_pod"):
        for labels, _, _ in window.read_among(metric, label, names):
            if (pod := _described(window, labels)) in pods:
                found[pod] = labels
                window.noticed.saw(SOURCE, "")
        names -= {pod.name for pod in found}
    return found


def nodes(window: QueryWindow, pods: Collection[Pod]) -> dict[Pod, str]:
    """Return where some pods run."""
    return {pod: _node(labels) for pod, labels in describe(window, "kube_pod_info", pods).items()}


def at_addresses(
    window: QueryWindow, addresses: Collection[str]
) -> dict[tuple[str, str], set[Pod]]:
    """Return the pods that had some addresses, by cluster and address."""
    found = defaultdict(set)
    for labels, _, _ in window.read_among("kube_pod_info", "pod_ip", addresses):
        if labels.get("host_ip") != labels["pod_ip"]:
            pod = _described(window, labels)
            found[pod.cluster, labels["pod_ip"]].add(pod)
    return found


def requests(window: QueryWindow) -> dict[tuple[str, str], list[PodRequest]]:
    """Return the pods that ran with devices, by cluster and node."""
    asked: dict[Pod, dict[str, float]] = defaultdict(dict)
    placed: dict[Pod, str] = {}
    metric = "kube_pod_container_resource_requests"
    for labels, _, values in window.read_among(metric, "resource", _DEVICE_RESOURCES):
        pod = _described(window, labels)
        asked[pod][labels.get("exported_container") or labels.get("container", "")] = values[-1]
        placed[pod] = _node(labels) or placed.get(pod, "")
    # A pod that has ended keeps its requests until it is deleted.
    running: dict[Pod, list[RawSeries]] = defaultdict(list)
    for label in ("pod", "exported_pod"):
        names = {pod.name for pod in asked.keys() - running.keys()}
        for series in window.read_among(
            "kube_pod_status_phase", label, names, 'phase="Running"', last=False
        ):
            running[_described(window, series.labels)].append(series)
    found = defaultdict(list)
    for pod in asked.keys() & running.keys():
        scrapes = timeline(running[pod], usual_interval(running[pod]))
        found[pod.cluster, placed[pod]].append(
            PodRequest(pod, sum(asked[pod].values()), scrapes, scrapes.values(running[pod]) == 1)
        )
        window.noticed.saw(SOURCE, "")
    return found
