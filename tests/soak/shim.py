"""A wall clock and a disk of its own for one child. The machine's are never touched."""

import ctypes
import mmap
import subprocess
from pathlib import Path

from tests.support.processes import program

_NAMES = ("offset_seconds", "stamp_ms", "full", "refused_writes", "writes", "full_at", "kill_at")


class Control(ctypes.Structure):
    _fields_ = [(name, ctypes.c_longlong) for name in _NAMES]


def build(folder):
    library = folder / "shim.so"
    source = Path(__file__).with_name("shim.c")
    subprocess.run([program("cc"), "-shared", "-fPIC", source, "-ldl", f"-o{library}"], check=True)
    return library


def attach(library, state_dir, path):
    """Return the controls at `path`, and the environment of a child that writes `state_dir`."""
    state_dir.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(ctypes.sizeof(Control)))
    with path.open("r+b") as file:
        control = Control.from_buffer(mmap.mmap(file.fileno(), 0))
    env = {"LD_PRELOAD": library, "SOAK_CONTROL": path, "SOAK_FOLDER": f"{state_dir.resolve()}/"}
    return control, {name: str(value) for name, value in env.items()}
