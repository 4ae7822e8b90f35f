"""NVIDIA GPUs through NVML. Runs in a worker process."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import pynvml as nvml

from fleet_agent.devices.documents import first, total
from fleet_agent.devices.nvidia_gpm import Activity, ActivityMeter
from fleet_agent.devices.records import (
    Counters,
    DevicePart,
    Glance,
    Occupant,
    Slot,
    Snapshot,
    SourceError,
    Xid,
    now,
)
from fleet_agent.devices.sysfs import entries, read_text
from fleet_core.problems import NO_MIG_UTILIZATION

_PERMISSIONS = "check that the service may open /dev/nvidia* (no PrivateDevices or DeviceAllow)"
_ADVICE = {
    nvml.NVML_ERROR_LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 is missing; install the NVIDIA driver",
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: f"the driver is not loaded; load it, or {_PERMISSIONS}",
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the library and the kernel driver differ in version; "
    "reload the driver or reboot",
    nvml.NVML_ERROR_NO_PERMISSION: f"no permission; {_PERMISSIONS}",
    nvml.NVML_ERROR_UNKNOWN: f"unknown error, often a lack of permission; {_PERMISSIONS}, "
    "and see the kernel log",
    nvml.NVML_ERROR_GPU_IS_LOST: "the GPU has fallen off the bus; reset it or reboot",
    nvml.NVML_ERROR_RESET_REQUIRED: "the GPU needs a reset; run `fleetctl agent pause` first",
}
_LOST = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)

# Field ids, which older bindings lack names for. Scope 1 is the CPU and GPU module.
_POWER_CAP_NS, _THERMAL_POLICY_NS = 74, 75
# The first driver to give software thermal, hardware thermal and power brake time under these ids.
# The other three ids are settings of power smoothing there.
_SLOWDOWN_FIELDS = {(580, 82): (269, 270, 271), (575, 0): (251, 252, 253)}
_POWER_FIELDS = [(185, 0), (186, 0), (185, 1), (186, 1)]
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
# Clients of the Multi-Process Service have a list of their own. Driver 470 has only version 2.
_PROCESS_LISTS = ("nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetMPSComputeRunningProcesses")
_MAX_XIDS_PER_CALL = 256
_NO_SLICES = (
    "no MIG slice is visible; create one, or check that the service may open /dev/nvidia-caps/*"
)
_NOT_STARTED = "the driver could not start this GPU; see the kernel log, and reset it or reboot"
_NO_COUNTERS = "cannot read the activity of MIG slices; stop any profiler that holds the counters"


def _failure(error: Any) -> SourceError:
    text = _ADVICE.get(error.value) or f"NVML error {error.value}: {error}"
    return SourceError(text, "lost" if error.value in _LOST else "error")


def _ask(call: Callable[..., Any], *arguments: Any) -> Any:
    """Return one reading, or None if this GPU or driver does not give it."""
    try:
        return call(*arguments)
    except nvml.NVMLError as error:
        if error.value in _LOST:
            raise _failure(error) from None
    except (nvml.NVMLLibraryMismatchError, UnicodeDecodeError):
        pass
    return None


def _ask_first(names: Sequence[str], *arguments: Any) -> Any:
    """Return the reading of the first call that this binding and this driver both have."""
    calls = filter(None, (getattr(nvml, name, None) for name in names))
    return next((got for call in calls if (got := _ask(call, *arguments)) is not None), None)


def _scaled(value: float | None, divisor: float) -> float | None:
    return None if value is None else value / divisor


def _fields(handle: Any, ids: Sequence[Any]) -> list[float | None]:
    """Return field values. The call succeeds even where a field fails and reads zero."""
    values = _ask(nvml.nvmlDeviceGetFieldValues, handle, ids) or [None] * len(ids)
    return [
        getattr(field.value, _UNION_MEMBERS[field.valueType])
        if field is not None
        and field.nvmlReturn == nvml.NVML_SUCCESS
        and field.valueType < len(_UNION_MEMBERS)
        else None
        for field in values
    ]


def _seconds(*nanoseconds: float | None) -> float | None:
    known = [each for each in nanoseconds if each is not None]
    return sum(known) / 1e9 if known else None


def _memory(handle: Any) -> tuple[int | None, int | None]:
    """Return used and total bytes. Only version 2 keeps the driver's reserve out of `used`."""
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2) or _ask(
        nvml.nvmlDeviceGetMemoryInfo, handle
    )
    return (memory.used, memory.total) if memory else (None, None)


def _holders(handle: Any) -> tuple[Occupant, ...] | None:
    direct, clients = (_ask_first((name, f"{name}_v2"), handle) for name in _PROCESS_LISTS)
    if direct is None:
        return None
    # Some drivers put a client on both lists.
    sizes = {process.pid: process.usedGpuMemory for process in [*(clients or ()), *direct]}
    return tuple(Occupant(pid, size) for pid, size in sizes.items())


def _temperature(handle: Any) -> float | None:
    names = ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
    return _scaled(_ask_first(names, handle, nvml.NVML_TEMPERATURE_GPU), 1)


def _violation_ns(handle: Any, policy: int) -> float | None:
    """Return throttled time from the deprecated call, which a field has replaced."""
    status = _ask_first(["nvmlDeviceGetViolationStatus"], handle, policy)
    return status.violationTime if status else None


def _slowdown_fields() -> tuple[int, ...]:
    """Return the ids that the running driver has for the times of its slowdowns, if it has any."""
    version = tuple(map(int, re.findall("[0-9]+", _ask(nvml.nvmlSystemGetDriverVersion) or "")))
    return next((ids for since, ids in _SLOWDOWN_FIELDS.items() if version >= since), ())


def _counters(handle: Any, slowdowns: tuple[int, ...]) -> Counters:
    energy = _ask(nvml.nvmlDeviceGetTotalEnergyConsumption, handle)
    cap, policy, *times = _fields(handle, [_POWER_CAP_NS, _THERMAL_POLICY_NS, *slowdowns])
    software, hardware, brake = times or (None,) * 3
    thermal = _seconds(software, hardware)
    if cap is None:
        cap = _violation_ns(handle, nvml.NVML_PERF_POLICY_POWER)
    if thermal is None and policy is None:
        policy = _violation_ns(handle, nvml.NVML_PERF_POLICY_THERMAL)
    corrected, uncorrected = (
        _ask(nvml.nvmlDeviceGetTotalEccErrors, handle, kind, nvml.NVML_VOLATILE_ECC)
        for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    return Counters(
        energy_joules=_scaled(energy, 1000),
        power_throttled_seconds=_seconds(cap, brake),
        thermal_throttled_seconds=_seconds(policy) if thermal is None else thermal,
        ecc_corrected=corrected,
        ecc_uncorrected=uncorrected,
    )


class _Gpu(Slot):
    def __init__(self, index: int) -> None:
        self._index = index
        self._handle: Any = None
        self._uuid = self._name = self._file = ""
        self._events: Any = None
        self._has_gpm = False
        self._slowdowns: tuple[int, ...] = ()
        self._meters: dict[int | None, ActivityMeter] = {}

    def read(self) -> Sequence[Snapshot]:
        try:
            if self._handle is None:
                self._open()
            return [self._snapshot()]
        except SourceError:
            self._handle = None
            raise

    def glance(self) -> Glance | None:
        return None if self._handle is None else self._gauges()

    def xids(self) -> Sequence[Xid]:
        xids: list[Xid] = []
        while self._events is not None and len(xids) < _MAX_XIDS_PER_CALL:
            try:
                event = nvml.nvmlEventSetWait_v2(self._events, 0)
            except nvml.NVMLError:  # silence is a timeout
                break
            xids.append(Xid(int(time.time() * 1000), self._uuid, event.eventData))
        return xids

    def _open(self) -> None:
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(self._index)
            self._uuid = nvml.nvmlDeviceGetUUID(handle)
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_INVALID_ARGUMENT:
                raise SourceError(_NOT_STARTED, "lost") from None
            failure = _failure(error)
            # A GPU that has fallen off the bus can also answer "unknown error".
            lost = error.value == nvml.NVML_ERROR_UNKNOWN
            raise SourceError(failure.text, "lost" if lost else failure.status) from None
        self._name = _ask(nvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"
        self._slowdowns = _slowdown_fields()
        minor = _ask(nvml.nvmlDeviceGetMinorNumber, handle)
        self._file = f"nvidia{self._index if minor is None else minor}"
        support = _ask(nvml.nvmlGpmQueryDeviceSupport, handle)
        self._has_gpm = bool(support and support.isSupportedDevice)
        self._keep_meters(set())
        if self._events is None:
            self._events = _ask(nvml.nvmlEventSetCreate)
        if self._events is not None:
            xid = nvml.nvmlEventTypeXidCriticalError
            _ask(nvml.nvmlDeviceRegisterEvents, handle, xid, self._events)
        self._handle = handle

    def _gauges(self) -> Glance:
        rates = _ask(nvml.nvmlDeviceGetUtilizationRates, self._handle)
        milliwatts = _ask(nvml.nvmlDeviceGetPowerUsage, self._handle)
        if milliwatts is None:
            fields = _fields(self._handle, _POWER_FIELDS)
            milliwatts = first(*fields)
        return Glance(now(), rates.gpu / 100 if rates else None, _scaled(milliwatts, 1000))

    def _snapshot(self) -> Snapshot:
        handle = self._handle
        gauges = self._gauges()
        counters = _counters(handle, self._slowdowns)
        used, size = _memory(handle)
        rows = _ask(nvml.nvmlDeviceGetRemappedRows, handle)
        snapshot = Snapshot(
            id=self._uuid,
            number=self._index,
            name=self._name,
            time=gauges.time,
            utilization=gauges.utilization,
            power_watts=gauges.power_watts,
            power_limit_watts=_scaled(_ask(nvml.nvmlDeviceGetEnforcedPowerLimit, handle), 1000),
            memory_used_bytes=used,
            memory_total_bytes=size,
            temperature_celsius=_temperature(handle),
            remapped_rows=rows[0] + rows[1] if rows else None,
            remap_pending=bool(rows[2]) if rows else None,
            remap_failed=bool(rows[3]) if rows else None,
            counters=counters,
        )
        mig = _ask(nvml.nvmlDeviceGetMigMode, handle)
        if mig and mig[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            return self._with_slices(snapshot)
        if gauges.utilization is None and gauges.power_watts is None and size is None:
            raise SourceError(_ADVICE[nvml.NVML_ERROR_UNKNOWN])
        self._keep_meters({None})
        snapshot = _with_activity(snapshot, self._activity(None))
        return snapshot._replace(holders=_holders(handle), parts=(DevicePart((self._file,)),))

    def _with_slices(self, card: Snapshot) -> Snapshot:
        """Add up a card's MIG slices. Power and price stay with the card."""
        try:
            positions = nvml.nvmlDeviceGetMaxMigDeviceCount(self._handle)
            slices = [each for n in range(positions) if (each := _slice(self._handle, n))]
        except nvml.NVMLError as error:
            return card._replace(problem=f"cannot list MIG slices: {_failure(error).text}")
        instances = {each.instance: each.instance_size / positions for each in slices}
        self._keep_meters(set(instances))
        # Slices that the agent may not open look like none, so only the card can show it is idle.
        if not slices and _holders(self._handle) != ():
            return card._replace(problem=_NO_SLICES)
        activity = {instance: self._activity(instance) for instance in instances}
        holders: list[Occupant] | None = []
        parts = [DevicePart((self._file,))]
        for each in slices:
            busy, share = activity[each.instance].graphics, each.size / positions
            names = each.uuid, f"{self._file}/gi{each.instance}"
            parts.append(DevicePart(names, each.uuid, share, busy, each.profile))
            found = _holders(each.handle)
            if found is None or holders is None:
                holders = None
                continue
            holders += [Occupant(h.pid, h.memory_bytes, each.uuid, share, busy) for h in found]
        whole = Activity.weighted([(activity[key], share) for key, share in instances.items()])
        if card.memory_used_bytes is None:  # the card's own figure needs privilege
            used = {each.instance: _memory(each.handle)[0] for each in slices}.values()
            card = card._replace(memory_used_bytes=total(*used))
        problem = _NO_COUNTERS if any(meter.failed for meter in self._meters.values()) else ""
        return _with_activity(card, whole)._replace(
            utilization=whole.graphics,
            averaged=True,
            holders=None if holders is None else tuple(holders),
            parts=tuple(parts),
            problem=problem if self._has_gpm else NO_MIG_UTILIZATION,
        )

    def _activity(self, instance: int | None) -> Activity:
        if not self._has_gpm:
            return Activity()
        if instance not in self._meters:
            self._meters[instance] = ActivityMeter(instance)
        return self._meters[instance].read(self._handle)

    def _keep_meters(self, instances: set[int | None]) -> None:
        for instance in self._meters.keys() - instances:
            self._meters.pop(instance).close()


def _with_activity(snapshot: Snapshot, activity: Activity) -> Snapshot:
    return snapshot._replace(
        sm_activity=activity.sm, tensor_activity=activity.tensor, dram_activity=activity.dram
    )


class _Slice:
    """A MIG device. Its handle goes stale when the card is divided anew, so it is never kept."""

    def __init__(self, handle: Any) -> None:
        attributes = nvml.nvmlDeviceGetAttributes(handle)
        self.handle = handle
        self.uuid: str = nvml.nvmlDeviceGetUUID(handle)
        self.instance: int = nvml.nvmlDeviceGetGpuInstanceId(handle)
        self.instance_size: int = attributes.gpuInstanceSliceCount
        self.size: int = attributes.computeInstanceSliceCount
        self.profile: str = (_ask(nvml.nvmlDeviceGetName, handle) or "").partition(" MIG ")[2]


def _slice(card: Any, position: int) -> _Slice | None:
    try:
        return _Slice(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, position))
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_NOT_FOUND:
            return None
        raise


class _Nvml:
    def __init__(self, proc_root: str) -> None:
        self._cards = f"{proc_root}/driver/nvidia/gpus"
        self._gpus: list[_Gpu] = []
        try:
            nvml.nvmlInit()
        except nvml.NVMLError as error:
            raise _failure(error) from None

    def slots(self) -> Sequence[Slot]:
        try:
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            raise _failure(error) from None
        if not count:
            raise SourceError(f"the driver lists no GPU; {_PERMISSIONS}", "lost")
        # The library leaves out a card that failed to start. The kernel lists it, without a UUID.
        cards = [read_text(self._cards, card, "information") for card in entries(self._cards)]
        failed = sum("GPU-??" in text and not re.search(r"Excluded:\s*Yes", text) for text in cards)
        count += min(failed, max(0, len(cards) - count))
        self._gpus += [_Gpu(index) for index in range(len(self._gpus), count)]
        return self._gpus

    def close(self) -> None:
        _ask(nvml.nvmlShutdown)


open_driver = _Nvml
