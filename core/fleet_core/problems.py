"""What the entries of a sample's `problems` mean, by the names that agents give their sources."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # the agent's workers import this module, and only the standard library
    from fleet_core.messages import Sample

# Starts the name of a problem that is a lasting limit of an engine, and no fault.
LIMITS = "limits of "
# The one problem of a device source that nothing can fix.
NO_MIG_UTILIZATION = "MIG slices have no utilization before Hopper"

# What goes unknown. `readings` are some of a device's, and `devices` are all of them.
Loss = Literal["devices", "readings", "engines", "power", "owners", "delivery"]

# By the first word of a source's name. Any other source finds owners.
_LOSSES: dict[str, Loss] = {
    **dict.fromkeys(("nvidia", "amd", "tpu", "neuron", "exporter"), "readings"),
    **dict.fromkeys(("redfish", "ipmi", "pdu"), "power"),
    **dict.fromkeys(("spool", "collector"), "delivery"),
    "engine": "engines",
}


def faults(problems: Mapping[str, str]) -> dict[str, str]:
    """Return the problems that someone could mend."""
    return {
        source: text
        for source, text in problems.items()
        if not source.startswith(LIMITS) and text != NO_MIG_UTILIZATION
    }


def losses(sample: "Sample") -> dict[str, Loss]:
    """Return what each source that cannot be read leaves unknown."""
    if not sample.problems:
        return {}
    blind = not sample.devices or any(device.status == "error" for device in sample.devices)
    found = {
        name: _LOSSES.get(name.partition(" ")[0], "owners") for name in faults(sample.problems)
    }
    return {
        name: "devices" if blind and loss == "readings" else loss for name, loss in found.items()
    }
