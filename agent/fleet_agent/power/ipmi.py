"""Host power from the management controller, through `ipmitool dcmi power reading`."""

import os
import re
import shutil
import subprocess

from fleet_agent import programs
from fleet_agent.devices.records import SourceError


def is_usable() -> bool:
    """Tell whether this host has a controller that this user may read."""
    return os.access("/dev/ipmi0", os.R_OK | os.W_OK) and shutil.which("ipmitool") is not None


def read_watts(timeout: float) -> float:
    """Return the instantaneous draw. The average beside it can span days."""
    try:
        result = programs.run(["ipmitool", "dcmi", "power", "reading"], timeout)
    except subprocess.TimeoutExpired:
        raise SourceError(f"ipmitool gave no answer in {timeout:g}s") from None
    except OSError as error:
        raise SourceError(f"cannot run ipmitool: {error.strerror}; install it") from None
    reading = re.search(r"Instantaneous power reading:\s*(\d+) Watts", result.stdout)
    if not reading:
        said = " ".join(result.stderr.split())[:200]
        raise SourceError(f"ipmitool gave no reading ({said}); it needs access to /dev/ipmi0")
    if re.search(r"Power reading state is:\s*deactivated", result.stdout):
        raise SourceError(
            "the controller's power reading is deactivated; turn it on or use Redfish"
        )
    return float(reading[1])
