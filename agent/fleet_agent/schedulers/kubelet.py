"""The kubelet's PodResources service, version 1, and the ids that device plugins give it."""

import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from fleet_agent.schedulers.allocations import Grant, SchedulerError
from fleet_agent.schedulers.unix_grpc import call

PodKey = tuple[str, str]  # namespace and name

# The fields that are read: number, name and message. A name that ends in `s` repeats.
_MESSAGES = {
    "Pods": [(1, "pods", "Pod")],
    "Pod": [(1, "name", ""), (2, "namespace", ""), (3, "containers", "Container")],
    "Container": [(2, "devices", "Devices"), (5, "claims", "Claim")],
    "Allocatable": [(1, "devices", "Devices")],
    "Devices": [(1, "resource", ""), (2, "ids", "")],
    "Claim": [(4, "devices", "Claimed")],
    "Claimed": [(1, "cdis", "Cdi"), (2, "driver", ""), (3, "pool", ""), (4, "name", "")],
    "Cdi": [(1, "name", "")],
}
_TIMEOUT_SECONDS = 5
_NOT_OFFERED = ("2", "12")  # the statuses of a call that kubelets lacked before 1.23
_REPLICA = re.compile(r"(::|/vgpu)\d+$")  # NVIDIA's and GKE's marks of a shared device
# What a bare number means, by the resource or the DRA driver.
_NUMBERED = {
    r"nvidia\.com/(gpu|mig-).*|gpu\.nvidia\.com": "",
    r"amd\.com/(gpu|[sdtqc]px_nps\d)|gpu\.amd\.com": "",
    r"google\.com/tpu|tpu\.google\.com": "tpu-",
    r"aws\.amazon\.com/neuroncore": "neuroncore-",
    r"aws\.amazon\.com/neuron(device)?|neuron\.aws\.com": "neuron-",
}
_NVIDIA_CLAIM = re.compile(r"(?:.*-)?gpu-(\d+)(?:-mig-(\d+g)(\d+gb).*)?")
_AMD_CLAIM = re.compile(r"(?:.*-)?gpu-\d+-(\d+)")


class Claimed(NamedTuple):
    """A device of dynamic resource allocation (DRA)."""

    driver: str
    pool: str
    name: str


Granted = dict[PodKey, tuple[Grant | Claimed, ...]]


class Kubelet:
    """Lists what each pod of this node holds. It blocks."""

    def __init__(self, socket: Path) -> None:
        self._socket = socket
        self._messages = _message_classes()
        self.granted: Granted | None = None  # every pod is a key, once the kubelet has answered

    def ask(self) -> None:
        """Bring `granted` up to date, or raise SchedulerError."""
        held: dict[PodKey, set[tuple[str, str] | Claimed]] = {}
        for pod in self._call("List", "Pods").pods:
            found = held[pod.namespace, pod.name] = set()
            for container in pod.containers:
                found |= {(each.resource, name) for each in container.devices for name in each.ids}
                found |= {_claimed(each) for claim in container.claims for each in claim.devices}
        shared = any(_REPLICA.search(each[-1]) for found in held.values() for each in found)
        replicas = self._replicas() if shared else Counter()
        self.granted = {
            key: tuple(
                each if isinstance(each, Claimed) else _plugin_grant(*each, replicas)
                for each in sorted(found)
            )
            for key, found in held.items()
        }

    def _replicas(self) -> Counter[str]:
        """Return how many ways each device is shared."""
        devices = self._call("GetAllocatableResources", "Allocatable", optional=True).devices
        names = {name for each in devices for name in each.ids}
        return Counter(_REPLICA.sub("", name) for name in names)

    def _call(self, method: str, reply: str, *, optional: bool = False) -> Any:
        try:
            status, body = call(self._socket, f"/v1.PodResourcesLister/{method}", _TIMEOUT_SECONDS)
        except OSError as error:
            raise SchedulerError(
                f"{self._socket} does not answer ({error.strerror or error}); check that the "
                "kubelet runs and that the agent is root, or set kubernetes.enabled = false"
            ) from None
        if status != "0" and not (optional and status in _NOT_OFFERED):
            raise SchedulerError(
                f"{method} failed with gRPC status {status}; see the kubelet's log"
            )
        from google.protobuf.message import DecodeError

        try:
            return self._messages[reply].FromString(body)
        except DecodeError:
            raise SchedulerError(
                f"{self._socket} is not a kubelet's; check kubernetes.pod_resources_socket"
            ) from None


def _message_classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="podresources", syntax="proto3")
    for message, fields in _MESSAGES.items():
        file.message_type.add(name=message).field.extend(
            field(
                number=number,
                name=name,
                label=field.LABEL_REPEATED if name.endswith("s") else field.LABEL_OPTIONAL,
                type=field.TYPE_MESSAGE if kind else field.TYPE_STRING,
                type_name=kind or None,
            )
            for number, name, kind in fields
        )
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def _claimed(device: Any) -> Claimed:
    if device.name or not device.cdis:
        return Claimed(device.driver, device.pool, device.name)
    # Before 1.31 there is only a name such as k8s.gpu.nvidia.com/device=gpu-0.
    kind, _, name = device.cdis[-1].name.partition("=")
    vendor = kind.partition("/")[0].removeprefix("k8s.")
    return Claimed(kind if _prefix(kind) is not None else vendor, "", name)


def _prefix(resource: str) -> str | None:
    return next((text for key, text in _NUMBERED.items() if re.fullmatch(key, resource)), None)


def _plugin_grant(resource: str, given: str, replicas: Counter[str]) -> Grant:
    name, prefix = _REPLICA.sub("", given), _prefix(resource)
    fraction = 1 / (replicas[name] or 1)
    if prefix is None:  # its number is no accelerator's, but a UUID or an address may be
        return Grant(f"{resource} {name}" if name.isdigit() else name, fraction, accelerator=False)
    if prefix and (number := re.fullmatch(r"(?!/dev/vfio/)\D*(\d+)", name)):
        name = prefix + number[1]
    return Grant(name, fraction)


def claim_grant(device: Claimed, identity: str) -> Grant:
    """Return a DRA device by the `identity` in its ResourceSlice, or else by its driver's name."""
    if identity:
        return Grant(identity, accelerator=_prefix(device.driver) is not None)
    if "nvidia" in device.driver and (card := _NVIDIA_CLAIM.fullmatch(device.name)):
        return Grant(f"nvidia{card[1]}", profile=f"{card[2]}.{card[3]}" if card[2] else "")
    if device.driver == "gpu.amd.com" and (render := _AMD_CLAIM.fullmatch(device.name)):
        return Grant(f"renderD{render[1]}")
    return _plugin_grant(device.driver, device.name, Counter())
