"""Google TPUs, from the PCI bus and the workload's metrics service. Runs in a worker process.

A chip that nobody holds is idle. One that is held but not measured, or whose holder cannot be
seen, is "unmeasured". TPUs report no watts.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fleet_agent.attribution.network import listeners, reach
from fleet_agent.attribution.procfs import Proc
from fleet_agent.devices.records import DevicePart, Occupant, Slot, Snapshot, SourceError, now
from fleet_agent.devices.sysfs import entries, pci_devices, read_text

try:
    import grpc
    from tpu_info.device import GOOGLE_PCI_VENDOR_ID, TpuChip, chip_path
    from tpu_info.proto.tpu_metric_service_pb2 import MetricRequest
    from tpu_info.proto.tpu_metric_service_pb2_grpc import RuntimeMetricServiceStub
except ImportError as error:
    raise SourceError(f"{error}; install fleetctl[tpu]") from None

_TOTAL = "tpu.runtime.hbm.memory.total.bytes"
_USED = "tpu.runtime.hbm.memory.usage.bytes"
_DUTY = "tpu.runtime.tensorcore.dutycycle.percent"
_BANDWIDTH = "tpu.runtime.hbm.utilization.percent"
_DEVICE_FILE = re.compile(r"/dev/(accel|vfio/)\d+")
_BLIND = (
    "cannot see which processes hold the TPUs, so idle chips are unmeasured; "
    "give the agent CAP_DAC_READ_SEARCH and CAP_SYS_PTRACE"
)


class _Chip(NamedTuple):
    address: str
    kind: Any
    files: list[str]  # one for each PCI function


class _Usage(NamedTuple):
    utilization: float | None
    dram_activity: float | None
    memory_used_bytes: float | None
    memory_total_bytes: float | None


def _find_chips(sys_root: str) -> list[_Chip]:
    chips: dict[str, _Chip] = {}
    functions = 0
    for address, folder in pci_devices(sys_root, GOOGLE_PCI_VENDOR_ID):
        ids = read_text(folder, "device"), read_text(folder, "subsystem_device")
        if kind := TpuChip.from_pci_device_id(*ids):
            file = chip_path(kind, functions)
            if "vfio" in file and os.path.islink(group := f"{folder}/iommu_group"):  # noqa: PTH114
                file = chip_path(kind, int(os.readlink(group).rpartition("/")[2]))  # noqa: PTH115
            base = address.rpartition(".")[0]
            chips.setdefault(base, _Chip(base, kind, [])).files.append(file)
            functions += 1
    # The runtime numbers chips in the order of their device files.
    return sorted(chips.values(), key=lambda chip: (len(chip.files[0]), chip.files[0]))


def _find_owners(proc_root: str) -> tuple[dict[str, set[int]], bool]:
    """Return the processes that hold each device file, and whether all processes were seen."""
    owners: dict[str, set[int]] = {}
    pids = [name for name in entries(proc_root) if name.isdigit()]
    complete = "1" in pids  # hidepid hides other users' processes altogether
    for pid in pids:
        try:
            for target in _open_files(f"{proc_root}/{pid}/fd"):
                if _DEVICE_FILE.fullmatch(target):
                    owners.setdefault(target, set()).add(int(pid))
        except (FileNotFoundError, ProcessLookupError):
            continue
        except OSError:
            complete = False
    return owners, complete


def _open_files(folder: str) -> list[str]:
    targets = []
    with os.scandir(folder) as links:
        for link in links:
            try:
                targets.append(os.readlink(link))  # noqa: PTH115
            except FileNotFoundError:
                continue
    return targets


def _container_services(proc: Proc, pid: int, ports: Sequence[int]) -> tuple[str, ...]:
    """Return where a process that has a network of its own, as in a pod, serves its metrics."""
    asked = re.findall("[0-9]{1,5}", proc.environment(pid).get("TPU_RUNTIME_METRICS_PORTS", ""))
    own = listeners(proc)
    theirs = {each.port: each for each in listeners(proc, pid) if each not in own}
    return tuple(
        f"{host}:{port}"
        for port in dict.fromkeys(map(int, asked or ports))
        if port in theirs and (host := reach(proc, pid, theirs[port]))
    )


def _parts(number: int, chip: _Chip) -> tuple[DevicePart, ...]:
    """Name each of a chip's PCI functions by its place among them all, and by its file."""
    count = len(chip.files)
    return tuple(
        DevicePart((f"tpu-{number * count + at}", file), file if count > 1 else "", 1 / count)
        for at, file in enumerate(chip.files)
    )


class _Runtime:
    """One workload's metrics service."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._channel: grpc.Channel | None = None

    def usage(self, devices_per_chip: int) -> list[_Usage]:
        """Return the usage of each of its chips in order, or none if it does not answer."""
        total = self._metric(_TOTAL)
        if not total:
            # A kept channel would wait out gRPC's backoff, up to minutes, before it tried again.
            self.close()
            return []
        if len(total) % devices_per_chip:
            return []
        used, duty, bandwidth = map(self._metric, (_USED, _DUTY, _BANDWIDTH))
        ids = sorted(total)
        chips = [ids[n : n + devices_per_chip] for n in range(0, len(ids), devices_per_chip)]
        return [
            _Usage(*values)
            for values in zip(
                _fractions(duty, chips),
                _fractions(bandwidth, chips),
                _sums(used, chips),
                _sums(total, chips),
                strict=True,
            )
        ]

    def close(self) -> None:
        """Drop the connection."""
        if self._channel:
            self._channel.close()
        self._channel = None

    def _metric(self, name: str) -> dict[int, float]:
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self._channel = self._channel or grpc.insecure_channel(self._address, options)
        stub = RuntimeMetricServiceStub(self._channel)
        try:
            reply = stub.GetRuntimeMetric(MetricRequest(metric_name=name), timeout=self._timeout)
        except grpc.RpcError:
            return {}
        return {
            metric.attribute.value.int_attr: getattr(metric.gauge, kind)
            for metric in reply.metric.metrics
            if (kind := metric.gauge.WhichOneof("value")) in ("as_int", "as_double")
        }


def _sums(values: dict[int, float], chips: list[list[int]]) -> list[float | None]:
    return [
        sum(values[core] for core in cores) if values.keys() >= set(cores) else None
        for cores in chips
    ]


def _fractions(percents: dict[int, float], chips: list[list[int]]) -> list[float | None]:
    cores = len(chips[0])
    if cores > 1 and len(percents) == len(chips):  # v2 and v3 give one figure for a chip
        return [percents[key] / 100 for key in sorted(percents)]
    return [None if total is None else total / cores / 100 for total in _sums(percents, chips)]


class _Tpus(Slot):
    def __init__(
        self, sys_root: str, proc_root: str, addresses: Sequence[str], timeout: float
    ) -> None:
        self._sys_root = sys_root
        self._proc_root = proc_root
        self._addresses = addresses
        self._timeout = timeout
        self._runtimes: dict[str, _Runtime] = {}

    def slots(self) -> Sequence[Slot]:
        return [self]

    def close(self) -> None:
        for runtime in self._runtimes.values():
            runtime.close()

    def read(self) -> Sequence[Snapshot]:
        chips = _find_chips(self._sys_root)
        if not chips:
            raise SourceError("no TPU is on the PCI bus", "lost")
        owners, complete = _find_owners(self._proc_root)
        pids = [{pid for file in chip.files for pid in owners.get(file, ())} for chip in chips]
        cores = chips[0].kind.value.devices_per_chip
        matched: dict[int, _Usage] = {}
        for addresses, held in self._services(pids).items():
            usages = [usage for each in addresses for usage in self._runtimes[each].usage(cores)]
            # The service's ids are the slice's, not this host's, so chips are matched by order.
            measured = range(len(chips)) if len(usages) == len(chips) else held
            if len(measured) == len(usages):
                matched |= zip(measured, usages, strict=True)
            elif len(usages) > len(held):
                complete = False  # metrics that match no visible holder show that one is hidden
        return [
            self._snapshot(number, chip, matched.get(number), pids[number], complete)
            for number, chip in enumerate(chips)
        ]

    def _services(self, pids: Sequence[set[int]]) -> dict[tuple[str, ...], list[int]]:
        """Return the held chips by the addresses of their metrics, and keep a client for each."""
        proc = Proc(Path(self._proc_root))
        ports = [int(address.rpartition(":")[2]) for address in self._addresses]
        services: dict[tuple[str, ...], list[int]] = {tuple(self._addresses): []}
        for number, holders in enumerate(pids):
            if holders:
                addresses = _container_services(proc, min(holders), ports) or tuple(self._addresses)
                services.setdefault(addresses, []).append(number)
        wanted = {address for addresses in services for address in addresses}
        for address in self._runtimes.keys() - wanted:
            self._runtimes.pop(address).close()
        for address in wanted - self._runtimes.keys():
            self._runtimes[address] = _Runtime(address, self._timeout)
        return services

    def _snapshot(
        self, number: int, chip: _Chip, usage: _Usage | None, pids: set[int], complete: bool
    ) -> Snapshot:
        snapshot = Snapshot(
            id=f"tpu-{chip.address}",
            number=number,
            name=str(chip.kind).removesuffix(" chip"),
            time=now(),
            holders=tuple(map(Occupant, sorted(pids))) if pids or complete else None,
            parts=_parts(number, chip),
        )
        if usage:
            snapshot = snapshot._replace(**usage._asdict())
            if usage.utilization is not None:
                return snapshot
        if complete and not pids:
            return snapshot._replace(utilization=0.0, memory_used_bytes=0)
        silent = (
            f"TPUs are held, but {', '.join(self._addresses)} gives no metrics for them; "
            "list the workload's TPU_RUNTIME_METRICS_PORTS in devices.tpu.addresses"
        )
        return snapshot._replace(status="unmeasured", problem=silent if pids else _BLIND)


open_driver = _Tpus
