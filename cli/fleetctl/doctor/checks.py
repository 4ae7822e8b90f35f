"""The result of a check, and the one that both daemons share."""

import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct

from fleet_core.tls import WARNING_SECONDS, ending

Status = Literal["ok", "warning", "failed", "skipped"]

READABLE = "check that the file exists, is whole, and can be read by this user"

_LOW_DISK_BYTES = 256 * 2**20


class Check(Struct):
    """One finding. A warning or a failure has a fix."""

    name: str
    status: Status
    detail: str
    fix: str = ""
    part: str = ""  # "agent" or "collector"


def from_message(name: str, status: Status, message: str, fallback: str) -> Check:
    """Return a check from a message of the form 'cause; fix'."""
    detail, _, fix = message.partition("; ")
    return Check(name, status, detail, fix or fallback)


def check_certificates(ends: Mapping[str, float]) -> list[Check]:
    """Check that each certificate, given by name with its end, has a month left."""
    now, checks = time.time(), []
    for name, end in ends.items():
        check = Check("certificate", "ok", f"{name} {ending(end, now)}")
        if end - now < WARNING_SECONDS:
            check.status = "warning" if end > now else "failed"
            check.fix = "renew it; docs/security.md has the steps"
        checks.append(check)
    return checks


def check_state_dir(folder: Path) -> Check:
    """Check that a daemon could keep its state in `folder`."""
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not nearest.is_dir():
        return Check("state", "failed", f"{nearest} is not a folder", "change state_dir")
    free = shutil.disk_usage(nearest).free
    detail = f"{folder}, {free / 2**30:,.1f} GiB free"
    if free < _LOW_DISK_BYTES:
        return Check("state", "failed", detail, "free some disk space, or move state_dir")
    if not os.access(nearest, os.W_OK | os.X_OK):
        fix = "run this as root to check the service's folder, or change state_dir"
        return Check("state", "warning", f"this user cannot write to {nearest}", fix)
    return Check("state", "ok", detail)
