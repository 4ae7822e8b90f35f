"""A C double of NVIDIA's library, under the unmodified pynvml binding.

    with Nvml(folder, gpus=2) as nvml:        # loaded H100s
        start_agent(env=nvml.env)
        nvml.gpus[0].set(**H100_IDLE)         # any field of Gpu; None means "not supported"
        nvml.gpus[1].set(error=GPU_IS_LOST)   # or hang=True
        nvml.gpus[0].set(processes=[(pid, 2048)])

The energy counter runs at `watts` in real time, whoever reads it. `joules()` is what it has
gained so far, and `joules_read()` the gain between the first and the last time it was read. At
watts=0 it stands still, so a test that begins and ends there knows the total exactly.
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import math
import mmap
import os
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.processes import program

NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN = 4, 9, 15, 18, 999

# Figures from `nvidia-smi -q` on an H100 with driver 590.48.01, in the test data of
# github.com/utkuozdemir/nvidia_gpu_exporter.
H100_IDLE = {"utilization": 0, "watts": 69.85, "used_mib": 0, "celsius": 41}
H100_LOADED = {"utilization": 100, "watts": 629.45, "used_mib": 19818, "celsius": 59}
_H100 = {
    "name": b"NVIDIA H100 80GB HBM3",
    "total_mib": 81559,
    "reserved_mib": 479,
    "limit_watts": 700,
    "module_watts": None,
    # The captures hold neither GPM readings nor the energy counter; these are made up.
    "gpm": True,
    "sm_when_busy": 90,
    "tensor_when_busy": 60,
    "dram_when_busy": 30,
    "counter_joules": 5_000_000,
}

_LIMITS = {"MAX_GPUS": 16, "MAX_PIDS": 64, "MAX_XIDS": 256}
_INT, _REAL = ctypes.c_longlong, ctypes.c_double


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class Process(ctypes.Structure):
    _fields_ = [("pid", _INT), ("used_mib", _REAL), ("slice", _INT)]


class Slice(ctypes.Structure):
    _fields_ = _fields(_INT, "instance size") + _fields(_REAL, "total_mib used_mib utilization")


class Gpu(ctypes.Structure):
    _fields_ = [
        *_fields(ctypes.c_char * 96, "uuid name"),
        *_fields(_INT, "hang crash error gpm mig remap_pending remap_failed minor"),
        *_fields(_REAL, "utilization watts module_watts limit_watts celsius"),
        *_fields(_REAL, "total_mib reserved_mib used_mib"),
        *_fields(_REAL, "sm_when_busy tensor_when_busy dram_when_busy"),
        *_fields(_REAL, "power_cap_seconds power_brake_seconds"),
        *_fields(_REAL, "software_thermal_seconds hardware_thermal_seconds"),
        *_fields(_REAL, "ecc_corrected ecc_uncorrected rows_correctable rows_uncorrectable"),
        *_fields(_REAL, "counter_joules counter_watts since"),
        *_fields(_INT, "version energy_reads first_millijoules last_millijoules"),
        *_fields(_INT, "process_count slice_count xid_count"),
        ("processes", Process * 32),
        ("slices", Slice * 7),
        ("xids", _INT * _LIMITS["MAX_XIDS"]),
    ]

    def set(self, *, processes=None, slices=None, **readings):
        """Change readings.

        A process is (pid, MiB) or (pid, MiB, slice position). A slice is (instance, sevenths,
        total MiB, used MiB, utilization). The counter follows `watts` unless `counter_watts` is
        given too.
        """
        if "watts" in readings:
            readings.setdefault("counter_watts", readings["watts"] or 0)
        self.version += 1
        moment = time.monotonic()
        self.counter_joules += self.counter_watts * (moment - self.since)
        self.since = moment
        for name, value in readings.items():
            getattr(self, name)  # a misspelt name must fail
            setattr(self, name, math.nan if value is None else value)
        self.version += 1
        if processes is not None:
            for n, (pid, mib, *position) in enumerate(processes):
                self.processes[n] = Process(pid, math.nan if mib is None else mib, *position)
            self.process_count = len(processes)
        if slices is not None:
            self.slices[: len(slices)] = [Slice(*each) for each in slices]
            self.slice_count, self.mig = len(slices), True

    def xid(self, code):
        self.xids[self.xid_count % len(self.xids)] = code
        self.xid_count += 1

    def joules(self):
        running = self.counter_watts * (time.monotonic() - self.since)
        return self.counter_joules + running - _H100["counter_joules"]

    def joules_read(self):
        return (self.last_millijoules - self.first_millijoules) / 1000

    @property
    def id(self):
        return self.uuid.decode()


class Driver(ctypes.Structure):
    _fields_ = [
        *_fields(_INT, "count hang error unprivileged inits shutdowns"),
        ("version", ctypes.c_char * 32),
        ("pids", _INT * _LIMITS["MAX_PIDS"]),
        ("gpus", Gpu * _LIMITS["MAX_GPUS"]),
    ]


def _declaration(name, kind):
    if issubclass(kind, ctypes.Array):
        return _declaration(f"{name}[{kind._length_}]", kind._type_)
    plain = {_INT: "long long", _REAL: "double", ctypes.c_char: "char"}
    return f"{plain.get(kind) or 'struct ' + kind.__name__} {name};"


def _header():
    lines = [f"#define {name} {value}" for name, value in _LIMITS.items()]
    for struct in (Process, Slice, Gpu, Driver):
        members = " ".join(_declaration(*field) for field in struct._fields_)
        lines.append(f"struct {struct.__name__} {{ {members} }};")
    return "\n".join(lines) + "\n"


@functools.cache
def build(name="nvml_double.c", define=""):
    """Return the folder that holds a library, compiled with the macro `define`."""
    source = Path(__file__).with_name(name)
    digest = hashlib.sha256(f"{source.read_text()}{_header()}{define}".encode()).hexdigest()
    folder = Path(tempfile.gettempdir()) / f"nvml-double-{os.getuid()}-{digest[:16]}"
    library = folder / "libnvidia-ml.so.1"
    if not library.exists():
        folder.mkdir(exist_ok=True)
        files = importlib.metadata.files("nvidia-nvml-dev")
        include = next(file for file in files if file.name == "nvml.h").locate().parent
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "state.h").write_text(_header())
            flags = ["-shared", "-fPIC", "-O1", f"-I{include}", f"-I{scratch}"]
            flags += [f"-D{define}"] if define else []
            subprocess.run([program("cc"), *flags, source, "-lm", f"-o{scratch}/out"], check=True)
            Path(scratch, "out").replace(library)
    return folder


class Nvml:
    """The driver of one host. `driver.hang` and `driver.error` affect every call."""

    def __init__(self, folder, gpus=1, readings=H100_LOADED, *, old_driver=False):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "nvml-state"
        path.write_bytes(bytes(ctypes.sizeof(Driver)))
        with path.open("r+b") as file:
            self.driver = Driver.from_buffer(mmap.mmap(file.fileno(), 0))
        self.driver.count, self.driver.version = gpus, b"590.48.01"
        self.gpus = self.driver.gpus[:gpus]
        host = hashlib.sha256(bytes(folder)).hexdigest()[:8]
        for index, gpu in enumerate(self.gpus):
            uuid = f"GPU-{host}-0000-0000-0000-{index:012}".encode()
            gpu.set(uuid=uuid, minor=index, **_H100 | readings)
        library = build(define="OLD_DRIVER" if old_driver else "")
        self.env = {"LD_LIBRARY_PATH": str(library), "NVML_DOUBLE_STATE": str(path)}

    def users(self):
        """Return the live processes that have opened the library."""
        pids = self.driver.pids[: self.driver.inits]
        return [pid for pid in pids if _is_running(pid)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.driver.hang = False
        for gpu in self.gpus:
            gpu.hang = False


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
