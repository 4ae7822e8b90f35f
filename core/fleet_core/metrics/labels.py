"""What the labels of scraped series mean. No two Prometheus servers agree on them."""

import re
from collections.abc import Mapping

from fleet_core.labels import MAX_VALUE_LENGTH

SeriesLabels = Mapping[str, str]

# The labels that may hold each meaning, best first. Prometheus puts `exported_` before a label of
# the exporter's own when the target has one of the same name.
MEANINGS: Mapping[str, tuple[str, ...]] = {
    "cluster": ("cluster", "k8s_cluster_name", "kubernetes_cluster"),
    "site": ("site",),
    "rack": ("rack",),
    "team": ("team", "label_team"),
    "host": ("Hostname", "hostname", "node", "kubernetes_node", "node_name", "nodename", "host"),
    "pod": ("exported_pod", "pod_name", "pod", "kubernetes_pod_name"),
    "namespace": ("exported_namespace", "pod_namespace", "namespace", "kubernetes_namespace"),
    "workload": (),
    "model": ("model_name", "model"),
    "role": ("role",),
    "replica": ("prometheus_replica", "replica", "__replica__"),
    # Each exporter has its own labels for these.
    "device": (),
    "index": (),
    "accelerator": (),
}

# Kubernetes makes its suffixes of these characters, so that they spell no word.
RANDOM_LETTER = "[bcdfghjklmnpqrstvwxz2456789]"
_ROLE = "(-(master|worker|head|launcher))?"
_POD_SUFFIX = re.compile(
    rf"(-(?![0-9]{{8}}-){RANDOM_LETTER}{{8,10}}-{RANDOM_LETTER}{{5}}"  # of a Deployment
    rf"|{_ROLE}(-\d+)*-{RANDOM_LETTER}{{5}}"  # of a Job, with its index or its CronJob's minute
    rf"|{_ROLE}(-\d+)?)$"  # of a StatefulSet
)
_LONGEST_POD_NAME = 253
_EXPORTER = re.compile(r"dcgm|(gpu|nvidia|metrics|smi|tpu).?exporter|device-plugin|neuron-monitor")
_NOT_A_HOST = re.compile(r"[0-9a-f]{12}|localhost")  # a container's id, or its view of itself


def workload_of_pod(pod: str) -> str:
    """Return what all the runs and replicas of a pod are called, as far as its name tells."""
    return _POD_SUFFIX.sub("", pod[:_LONGEST_POD_NAME], count=1) or "pod"


def names_an_exporter(pod: str) -> bool:
    """Tell whether a pod is called what device exporters are called."""
    return bool(_EXPORTER.search(pod))


def address_of(labels: SeriesLabels) -> tuple[str, str]:
    """Return the host and the port that a series was scraped from."""
    instance = labels.get("exported_instance") or labels.get("instance", "")
    host, colon, port = instance.rpartition(":")
    return (host.strip("[]"), port) if colon else (instance, "")


class LabelMap:
    """The usual labels, with the user's choices in their place. An empty choice means none."""

    def __init__(self, chosen: Mapping[str, str], stand_ins: Mapping[str, str] = {}) -> None:
        self.chosen, self.stand_ins = chosen, stand_ins
        self.own_stand_ins = {k: v for k, v in stand_ins.items() if k not in MEANINGS}
        self._own = [key for key in chosen if key not in MEANINGS]

    def get(self, labels: SeriesLabels, meaning: str, *usual: str) -> str:
        """Return the value that a series has for a meaning, or nothing."""
        names = (self.chosen[meaning],) if meaning in self.chosen else usual or MEANINGS[meaning]
        for name in names:
            if (value := labels.get(name)) and value != "N/A":
                return value[:MAX_VALUE_LENGTH]
        return ""

    def or_stand_in(self, labels: SeriesLabels, meaning: str) -> str:
        """Like `get`, with the value that the user gave for series that have none."""
        return self.get(labels, meaning) or self.stand_ins.get(meaning, "")

    def own(self, labels: SeriesLabels) -> dict[str, str]:
        """Return the labels that the user asked to keep."""
        return {key: value for key in self._own if (value := self.get(labels, key))}

    def host_names(self, labels: SeriesLabels) -> list[str]:
        """Return what a series calls its host, best first. In a pod, `Hostname` is the pod's."""
        if "host" in self.chosen and (chosen := self.get(labels, "host")):
            return [chosen.rpartition(":")[0].strip("[]") or chosen]
        names = [
            name
            for label in MEANINGS["host"]
            if (name := labels.get(label))
            and not (label.lower() == "hostname" and name == labels.get("pod"))
            and not (names_an_exporter(name) or _NOT_A_HOST.fullmatch(name))
        ]
        return names or list(filter(None, [self.stand_ins.get("host")]))
