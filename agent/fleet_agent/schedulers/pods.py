"""Whose a pod is, from the pod alone, so that the agent needs to read no controller."""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct, field

from fleet_agent.attribution.owners import Owner
from fleet_agent.schedulers.allocations import EXEMPTION, read_exemption
from fleet_core.messages import Holder
from fleet_core.metrics.labels import RANDOM_LETTER, workload_of_pod
from fleet_core.slurm import without_run

# Controllers that work through others, and the label with which they mark their pods.
_MARKS = {
    "LeaderWorkerSet": "leaderworkerset.sigs.k8s.io/name",
    "JobSet": "jobset.sigs.k8s.io/jobset-name",
    "RayCluster": "ray.io/cluster",
}
_HASHES = {"Deployment": "pod-template-hash", "Rollout": "rollouts-pod-template-hash"}
_USERS = ("fleetctl/user", "hub.jupyter.org/username", "user")
_FIRST_MINUTE = 26_000_000  # in 2019; a date such as 20261225 is a smaller number


class _Reference(Struct):
    kind: str
    name: str
    controller: bool = False


class _Metadata(Struct, rename="camel"):
    name: str
    namespace: str
    uid: str
    generate_name: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[_Reference] = []


class _PodStatus(Struct, rename="camel"):
    phase: str = ""
    start_time: datetime | None = None
    address: str = field(default="", name="podIP")


class _PodObject(Struct):
    metadata: _Metadata
    status: _PodStatus = field(default_factory=_PodStatus)


class NodePod(NamedTuple):
    """A pod of this node."""

    owner: Owner
    phase: str
    note: str


def read_pod(raw: Raw, wanted: Mapping[str, str]) -> NodePod:
    """Return a pod of the API server's. `wanted` maps our labels to the pod's."""
    pod = msgspec.json.decode(raw, type=_PodObject)
    about, started = pod.metadata, pod.status.start_time
    texts, label = about.annotations | about.labels, f"pod:{about.namespace}/{about.name}"
    kind, controller = _controller(about)
    name = controller or about.generate_name.rstrip("-") or about.name
    if kind == "CronJob":
        name = name.rpartition("-")[0]
    labels = {key: texts[theirs] for key, theirs in wanted.items() if theirs in texts}
    team = labels.pop("team", "")
    exempt, note = read_exemption(texts.get(EXEMPTION), label)
    started_ms = max(0, round(started.timestamp() * 1000)) if started else None
    owner = Owner(
        name,
        label,
        pod=about.name,
        namespace=about.namespace,
        user=next((texts[key] for key in _USERS if key in texts), ""),
        id=about.uid,
        team=team,
        labels=tuple((_job_label(kind, name) | labels).items()),
        address=pod.status.address,
        holder=Holder(
            "kubernetes", about.uid, about.name, kind, started_ms, "", exempt, controller
        ),
    )
    return NodePod(owner, pod.status.phase, note)


def guess_pod(namespace: str, name: str, uid: str) -> Owner:
    """Return a pod of which only the name is known, and perhaps the UID."""
    identity = uid or f"{namespace}/{name}"
    return Owner(
        workload_of_pod(name),
        f"pod:{namespace}/{name}",
        pod=name,
        namespace=namespace,
        id=identity,
        holder=Holder("kubernetes", identity, name),
    )


def _controller(pod: _Metadata) -> tuple[str, str]:
    """Return the kind and the name of the controller that a user made. A CronJob has its Job's."""
    for kind, mark in _MARKS.items():
        if name := pod.labels.get(mark):
            return kind, name
    owners = sorted(pod.owner_references, key=lambda each: not each.controller)
    if not owners or owners[0].kind == "Node":  # a static pod
        return "", ""
    kind, name = owners[0].kind, owners[0].name
    stem, _, last = name.rpartition("-")
    if kind == "ReplicaSet":
        above = [each for each, mark in _HASHES.items() if pod.labels.get(mark) == last]
        if above or re.fullmatch(f"{RANDOM_LETTER}{{8,10}}", last):
            return above[0] if above else "Deployment", stem
    # A CronJob names each Job for the minute that it was due.
    latest = time.time() / 60 + 24 * 60
    if kind == "Job" and last.isdecimal() and stem and _FIRST_MINUTE < int(last) < latest:
        return "CronJob", name
    return kind, name


def _job_label(kind: str, name: str) -> dict[str, str]:
    if kind == "CronJob":
        return {"job": name}
    if "Job" not in kind:
        return {}
    return {"job": without_run(re.sub(f"-{RANDOM_LETTER}{{5}}$", "", name)) or name}
