"""Joining what the kubelet, a device exporter and the API server each know of this node's pods."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from fleet_agent.attribution.owners import Owner
from fleet_agent.devices.documents import dig, items, text
from fleet_agent.devices.records import DevicePart
from fleet_agent.schedulers.allocations import Allocation, Grant, Poller, View
from fleet_agent.schedulers.api_server import ApiWatch
from fleet_agent.schedulers.kubelet import Claimed, Granted, Kubelet, PodKey, claim_grant
from fleet_agent.schedulers.pods import NodePod, guess_pod, read_pod
from fleet_agent.settings import AgentSettings

T = TypeVar("T")

# Autoscalers mark a node that they will remove with one of these taints, and need not cordon it.
_LEAVING = {"ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted", "karpenter.sh/disruption"}


class Kubernetes:
    """The pods that hold this node's devices."""

    def __init__(self, settings: AgentSettings, period: float, saved: View) -> None:
        self._settings = own = settings.kubernetes
        self._node = own.node or settings.host
        self._logs = settings.discovery.pod_logs
        self._last = saved
        self._kubelet = Kubelet(own.pod_resources_socket) if own.has_kubelet else None
        self.pollers = [Poller("kubelet", self._kubelet.ask, period, 5)] if self._kubelet else []
        self._pods: ApiWatch[NodePod] | None = None
        self._nodes: ApiWatch[bool] | None = None
        self._slices: ApiWatch[dict[Claimed, str]] | None = None
        if own.api_url and (self._kubelet or "api_url" in own.model_fields_set):
            read = partial(read_pod, wanted=own.pod_labels)
            self._pods = self._watch("/api/v1/pods", "spec.nodeName", read)
            self._nodes = self._watch("/api/v1/nodes", "metadata.name", _is_cordoned)

    def view(self, parts: Mapping[str, Sequence[DevicePart]]) -> View:
        """Return what is known now. A source that is away is taken at its last word."""
        pods = (self._pods and self._pods.objects) or {}
        last = {(each.owner.namespace, each.owner.pod): each for each in self._last.allocations}
        allocations = []
        for key, granted in self._granted(parts, pods, last).items():
            pod = pods.get(key)
            # Before 1.34 the kubelet also lists the devices of pods that have ended.
            if granted and not (pod and pod.phase in ("Succeeded", "Failed")):
                owner = pod.owner if pod else self._recall(key, last.get(key))
                grants = tuple(map(self._grant, granted))
                allocations.append(Allocation(owner, grants, pod.note if pod else ""))
        answered = not self._kubelet or self._kubelet.granted is not None
        self._last = View(tuple(allocations), answered or self._last.complete, self._drained())
        return self._last

    def describe(self, owner: Owner) -> Owner | None:
        """Return a process's pod as the API server knows it. It may hold nothing."""
        pods = (self._pods and self._pods.objects) or {}
        same = (pod.owner for pod in pods.values() if pod.owner.id == owner.id)
        return next((replace(each, holder=None) for each in same), None)

    def _watch(self, path: str, field: str, read: Callable[[Raw], T]) -> ApiWatch[T]:
        self.pollers.append(watch := ApiWatch(self._settings, path, f"{field}={self._node}", read))
        return watch

    def _drained(self) -> bool:
        if self._nodes is None or self._nodes.objects is None:
            return self._last.drained and self._nodes is not None
        absent = f"the cluster has no node {self._node}; set kubernetes.node"
        if self._nodes.problem in ("", absent):
            self._nodes.problem = "" if self._nodes.objects else absent
        # A node that was drained and then deleted is still on its way out.
        return next(iter(self._nodes.objects.values()), self._last.drained)

    def _granted(
        self,
        parts: Mapping[str, Sequence[DevicePart]],
        pods: Mapping[PodKey, NodePod],
        last: Mapping[PodKey, Allocation],
    ) -> Granted:
        exported: Granted = defaultdict(tuple)
        for device, part in ((key, part) for key, each in parts.items() for part in each):
            for key in part.pods:
                exported[key] += (Grant(f"{device}/{part.slice}"),)
        if self._kubelet is None:
            return exported
        before: Granted = {key: each.grants for key, each in last.items()}
        if (granted := self._kubelet.granted) is None:
            return exported or before
        if not granted:  # a kubelet that has just started knows of no pod, although they run
            return {k: v for k, v in before.items() if k in pods and pods[k].phase == "Running"}
        # An exporter's page lacks the UUIDs by which the kubelet knows MIG slices.
        sliced = {key for each in parts.values() for p in each if p.slice for key in p.pods}
        return granted | {key: exported[key] for key in sliced & granted.keys()}

    def _grant(self, device: Grant | Claimed) -> Grant:
        if isinstance(device, Grant):
            return device
        if self._slices is None and self._pods and device.driver == "gpu.nvidia.com":
            path = "/apis/resource.k8s.io/v1/resourceslices"
            self._slices = self._watch(path, "spec.nodeName", _identities)
            self._slices.problem = ""  # the device's name serves meanwhile
            self._slices.start()
        slices = ((self._slices and self._slices.objects) or {}).values()
        return claim_grant(device, next((each[device] for each in slices if device in each), ""))

    def _recall(self, key: PodKey, last: Allocation | None) -> Owner:
        """Return a pod that the API server does not show: as it was, or from its name."""
        uid = ""
        with contextlib.suppress(OSError, ValueError):
            folders = self._logs.glob("{}_{}_*".format(*key))
            uid = max(folders, key=lambda each: each.stat().st_mtime).name.rpartition("_")[2]
        # An id that changed would split one run in two.
        if last and (not uid or last.owner.id in (uid, "/".join(key))):
            return last.owner
        return guess_pod(*key, uid)


def _is_cordoned(node: Raw) -> bool:
    spec: Any = dig(msgspec.json.decode(node), "spec")
    taints = {text(each, "key") for each in items(spec, "taints")}
    return dig(spec, "unschedulable") is True or bool(taints & _LEAVING)


def _identities(resource_slice: Raw) -> dict[Claimed, str]:
    """Return the UUID of each device that has one."""
    spec: Any = dig(msgspec.json.decode(resource_slice), "spec")
    driver, pool = text(spec, "driver"), text(spec, "pool", "name")
    return {
        Claimed(driver, pool, text(each, "name")): text(each, "attributes", "uuid", "string")
        for each in items(spec, "devices")
    }
