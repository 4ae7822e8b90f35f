"""AMD Instinct, from the amdgpu driver's sysfs files or a vendor tool. Runs in a worker process.

A package is one device, although an MI250 shows two dies and a partitioned MI300 up to eight.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence

from fleet_agent.devices import amd_tools
from fleet_agent.devices.documents import first, total
from fleet_agent.devices.records import (
    Counters,
    DevicePart,
    Glance,
    Occupant,
    Slot,
    Snapshot,
    SourceError,
    now,
)
from fleet_agent.devices.sysfs import entries, pci_devices, read_number, read_text

# For drivers that give no product name.
_NAMES = {
    "0x738c": "MI100",
    "0x7408": "MI250X",
    "0x740c": "MI250X/MI250",
    "0x740f": "MI210",
    "0x74a0": "MI300A",
    "0x74a1": "MI300X",
    "0x74a5": "MI325X",
    "0x74b5": "MI300X VF",
    "0x74b9": "MI325X VF",
    "0x75a0": "MI350X",
    "0x75a3": "MI355X",
    "0x75b0": "MI350X VF",
    "0x75b3": "MI355X VF",
}
_KFD = "class/kfd/kfd"


def _cards(sys_root: str) -> list[tuple[str, str]]:
    """Return the amdgpu driver's cards. One that drives a screen counts only on its own."""
    cards = [c for c in pci_devices(sys_root, "0x1002") if "gpu_busy_percent" in entries(c[1])]
    return [c for c in cards if not read_text(c[1], "class").startswith("0x0300")] or cards


def _sysfs_name(folder: str) -> str:
    device = read_text(folder, "device")
    product = read_text(folder, "product_name")
    if "Instinct" not in product and device in _NAMES:
        return f"AMD Instinct {_NAMES[device]}"
    return product or f"AMD GPU {device}"


def _sensors(folder: str) -> str:
    return f"{folder}/hwmon/{next(iter(entries(folder, 'hwmon')), '')}"


def _sysfs_gauges(folder: str) -> Glance:
    sensors = _sensors(folder)
    # An MI210 has only the first, and an MI300X only the second.
    watts = first(*(read_number(sensors, f"power1_{k}", scale=1e-6) for k in ("average", "input")))
    return Glance(now(), read_number(folder, "gpu_busy_percent", scale=0.01), watts)


def _sysfs_die(address: str, folder: str) -> Snapshot:
    gauges, sensors = _sysfs_gauges(folder), _sensors(folder)
    if gauges.utilization is None and gauges.power_watts is None:
        raise SourceError("amdgpu gives no readings; see the kernel log", "lost")
    ecc = dict(re.findall(r"(\w+): (\d+)", read_text(folder, "ras/umc_err_count")))
    partitioned = read_text(folder, "current_compute_partition") not in ("", "SPX")
    return Snapshot(
        id=address,
        number=0,
        name=_sysfs_name(folder),
        time=gauges.time,
        utilization=gauges.utilization,
        power_watts=gauges.power_watts,
        power_limit_watts=read_number(sensors, "power1_cap", scale=1e-6),
        memory_used_bytes=None if partitioned else read_number(folder, "mem_info_vram_used"),
        memory_total_bytes=None if partitioned else read_number(folder, "mem_info_vram_total"),
        temperature_celsius=first(
            *(read_number(sensors, f"temp{n}_input", scale=1e-3) for n in (2, 1))  # junction, edge
        ),
        counters=Counters(
            ecc_corrected=int(ecc["ce"]) if "ce" in ecc else None,
            ecc_uncorrected=int(ecc["ue"]) if "ue" in ecc else None,
        ),
    )


def _packages(names: Sequence[str]) -> list[list[int]]:
    """Group the positions of dies by package. An MI250's two dies are neighbours."""
    packages: list[list[int]] = []
    for position, name in enumerate(names):
        last = packages[-1] if packages else []
        if "MI250" in name and len(last) == 1 and names[last[0]] == name:
            last.append(position)
        else:
            packages.append([position])
    return packages


def _without_partitions(dies: Sequence[Snapshot]) -> list[Snapshot]:
    """Keep each card's first partition, which reports for the whole card except its memory."""
    cards: dict[str, Snapshot] = {}
    for die in dies:
        base = die.id.partition(".")[0]
        if base in cards:
            cards[base] = cards[base]._replace(memory_used_bytes=None, memory_total_bytes=None)
        else:
            cards[base] = die
    return list(cards.values())


def _partitions(sys_root: str, address: str) -> list[dict[str, str]]:
    """Return what the kernel's compute driver says of each partition of a die, in order."""
    found = []
    nodes = f"{sys_root}/{_KFD}/topology/nodes"
    for node in sorted(entries(nodes), key=lambda name: (len(name), name)):
        facts = dict(re.findall(r"(\w+) (\d+)", read_text(nodes, node, "properties")))
        location = int(facts.get("location_id", 0))
        base = f"{int(facts.get('domain', 0)):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}."
        if address.startswith(base):
            found.append(facts | {"gpu_id": read_text(nodes, node, "gpu_id")})
    return found


def _parts(
    sys_root: str, dies: Mapping[str, Sequence[Mapping[str, str]]]
) -> tuple[DevicePart, ...]:
    """Name each partition by its files, and by its die or, after the first, its platform device."""
    platform = f"{sys_root}/devices/platform"
    folders = {address: f"{sys_root}/bus/pci/devices/{address}" for address in dies}
    if any(len(partitions) > 1 for partitions in dies.values()):
        folders |= {name: f"{platform}/{name}" for name in entries(platform) if "_xcp" in name}
    files = {name: entries(folder, "drm") for name, folder in folders.items()}
    found = []
    for address, partitions in dies.items():
        found.append((address, *files[address]))
        for render in (f"renderD{each.get('drm_render_minor')}" for each in partitions[1:]):
            found.append(next(((n, *f) for n, f in files.items() if render in f), (render,)))
    return tuple(
        DevicePart(names, names[0] if found[1:] else "", 1 / len(found)) for names in found
    )


def _holders(sys_root: str, gpu_ids: Sequence[str]) -> tuple[Occupant, ...] | None:
    """Return the processes with memory on these partitions."""
    if not any(gpu_ids):
        return None
    sizes = {
        int(pid): sum(read_number(sys_root, _KFD, "proc", pid, f"vram_{n}") or 0 for n in gpu_ids)
        for pid in entries(sys_root, _KFD, "proc")
        if pid.isdigit()
    }
    return tuple(Occupant(pid, int(size)) for pid, size in sizes.items() if size)


def _package(dies: Sequence[Snapshot], number: int, sys_root: str) -> Snapshot:
    """Join dies. The first reports the power of both."""

    def summed(read: Callable[[Snapshot], float | None]) -> float | None:
        return total(*map(read, dies))

    main, busy = dies[0], summed(lambda die: die.utilization)
    readings = {"utilization": busy, "power": main.power_watts}
    missing = " or ".join(name for name, value in readings.items() if value is None)
    partitions = {die.id: _partitions(sys_root, die.id) for die in dies}
    return main._replace(
        id=f"amd-{main.id}",
        number=number,
        utilization=None if busy is None else busy / len(dies),
        power_watts=main.power_watts or None,
        memory_used_bytes=summed(lambda die: die.memory_used_bytes),
        memory_total_bytes=summed(lambda die: die.memory_total_bytes),
        counters=main.counters._replace(
            ecc_corrected=summed(lambda die: die.counters.ecc_corrected),
            ecc_uncorrected=summed(lambda die: die.counters.ecc_uncorrected),
        ),
        holders=_holders(sys_root, [p["gpu_id"] for each in partitions.values() for p in each]),
        parts=_parts(sys_root, partitions),
        problem=missing and f"device {number} gives no {missing}; try another devices.amd.method",
    )


class _SysfsPackage(Slot):
    def __init__(self, dies: Sequence[tuple[str, str]], number: int, sys_root: str) -> None:
        self._dies = dies
        self._number = number
        self._sys_root = sys_root

    def read(self) -> Sequence[Snapshot]:
        return [_package([_sysfs_die(*die) for die in self._dies], self._number, self._sys_root)]

    def glance(self) -> Glance:
        dies = [_sysfs_gauges(folder) for _, folder in self._dies]
        busy = total(*(die.utilization for die in dies))
        return Glance(now(), busy and busy / len(dies), dies[0].power_watts or None)


class _ToolOutput(Slot):
    def __init__(self, read_dies: Callable[[], list[Snapshot]], sys_root: str) -> None:
        self._read_dies = read_dies
        self._sys_root = sys_root

    def read(self) -> Sequence[Snapshot]:
        dies = _without_partitions(self._read_dies())
        return [
            _package([dies[position] for position in positions], number, self._sys_root)
            for number, positions in enumerate(_packages([die.name for die in dies]))
        ]


class _Amd:
    def __init__(self, sys_root: str, method: str, tools: dict[str, str | None]) -> None:
        self._slots: Sequence[Slot]
        cards = _cards(sys_root)
        if cards and method in ("auto", "sysfs"):
            groups = _packages([_sysfs_name(folder) for _, folder in cards])
            self._slots = [
                _SysfsPackage([cards[position] for position in positions], number, sys_root)
                for number, positions in enumerate(groups)
            ]
        elif method in ("auto", "amd-smi") and (path := tools["amd-smi"]):
            self._slots = [_ToolOutput(amd_tools.AmdSmi(path).read, sys_root)]
        elif method in ("auto", "rocm-smi") and (path := tools["rocm-smi"]):
            self._slots = [_ToolOutput(functools.partial(amd_tools.read_rocm_smi, path), sys_root)]
        elif method in tools:
            raise SourceError(f"{method} is not on PATH or in /opt/rocm/bin; install it")
        else:
            raise SourceError("no card is bound to the amdgpu driver; load it")

    def slots(self) -> Sequence[Slot]:
        return self._slots

    def close(self) -> None:
        """Nothing is held open."""


open_driver = _Amd
