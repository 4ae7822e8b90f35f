"""The table of drivers, and how to tell that a host has each one's hardware.

These checks run in the agent itself, so they read only what the kernel has cached.
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fleet_agent.devices.settings import DeviceSettings, SourceName
from fleet_agent.devices.sysfs import entries, pci_devices, read_text
from fleet_agent.devices.worker import Assignment

# Google's network and disk controllers share the vendor id. tpu-info has the full table, but a
# host that lacks it must still be told to install it.
_TPU_IDS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_GPU_CLASSES = ("0x03", "0x12")  # display controllers and processing accelerators
_INSTINCT_CLASSES = ("0x0380", "0x12")  # the same, less those that drive a screen


class DriverSource(NamedTuple):
    """A driver that runs in a worker process, from the module of the same name."""

    present: Callable[[DeviceSettings], bool]
    options: Callable[[DeviceSettings], dict[str, Any]]


def _program(name: str, folder: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=folder)


def _has_nvidia(settings: DeviceSettings) -> bool:
    cards = pci_devices(str(settings.sys_root), "0x10de")
    libraries = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/lib/wsl/lib"]
    return (
        (settings.proc_root / "driver/nvidia").exists()
        or any(read_text(folder, "class").startswith(_GPU_CLASSES) for _, folder in cards)
        or any(os.access(Path(folder, "libnvidia-ml.so.1"), os.R_OK) for folder in libraries)
    )


def _has_tpu(settings: DeviceSettings) -> bool:
    functions = pci_devices(str(settings.sys_root), "0x1ae0")
    return any(read_text(folder, "device") in _TPU_IDS for _, folder in functions)


def _tpu_options(settings: DeviceSettings) -> dict[str, Any]:
    return {
        "sys_root": str(settings.sys_root),
        "proc_root": str(settings.proc_root),
        "addresses": settings.tpu.addresses,
        # Of one call. A silent workload must leave time to report its chips as unmeasured.
        "timeout": max(0.5, (settings.deadline or 0) / 6),
    }


def _has_neuron(settings: DeviceSettings) -> bool:
    devices = entries(str(settings.sys_root), "devices/virtual/neuron_device")
    # The tool without the devices is a driver that did not load, which is worth a report.
    return bool(devices or shutil.which(settings.neuron.command))


def _neuron_options(settings: DeviceSettings) -> dict[str, Any]:
    command = settings.neuron.command
    return {
        "command": _program(command, "/opt/aws/neuron/bin") or command,
        "restart_after": settings.restart_after,
    }


def _has_amd(settings: DeviceSettings) -> bool:
    """Look for Instinct cards, and not for the graphics of a workstation or a laptop."""
    return settings.amd.method != "auto" or any(
        read_text(folder, "class").startswith(_INSTINCT_CLASSES)
        for _, folder in pci_devices(str(settings.sys_root), "0x1002")
    )


def _amd_options(settings: DeviceSettings) -> dict[str, Any]:
    return {
        "sys_root": str(settings.sys_root),
        "method": settings.amd.method,
        "tools": {name: _program(name, "/opt/rocm/bin") for name in ("amd-smi", "rocm-smi")},
    }


DRIVERS: dict[SourceName, DriverSource] = {
    "nvidia": DriverSource(_has_nvidia, lambda settings: {"proc_root": str(settings.proc_root)}),
    "tpu": DriverSource(_has_tpu, _tpu_options),
    "neuron": DriverSource(_has_neuron, _neuron_options),
    "amd": DriverSource(_has_amd, _amd_options),
}
# These drivers count a card that they cannot read. It has this name where its neighbours give none.
ONE_CARD_A_SLOT = {"nvidia": "NVIDIA GPU", "amd": "AMD GPU"}


def wanted(name: SourceName, settings: DeviceSettings) -> bool:
    """Tell whether to read a driver on this host."""
    if settings.sources is not None:
        return name in settings.sources
    return DRIVERS[name].present(settings)


def assignment(name: SourceName, settings: DeviceSettings) -> Assignment:
    """Return what a worker needs to open a driver."""
    module = f"fleet_agent.devices.{name}"
    return Assignment(module, DRIVERS[name].options(settings), settings.subsample)
