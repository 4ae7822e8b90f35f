"""A simulated TPU host: sysfs and procfs folders, and tpu-info's metrics service on loopback.

with Tpu(folder, "v6e", chips=4) as tpu:  # held by a process, and 75% busy
    config += tpu.toml                    # or DeviceSettings(**tpu.settings)
    tpu.duty = [10, 20, 30, 40]           # percent; `used` and `total` are bytes
    tpu.stop_service(); tpu.release()     # now idle
"""

import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as service

from tests.support.processes import free_port

GIB = 2**30
OWNER = 4242

# Device id, subsystem id, PCI functions and runtime devices of a chip, and GiB of a device.
_KINDS = {
    "v2": ("0x0027", "0x004e", 1, 2, 8),
    "v3": ("0x0027", "0x004f", 1, 2, 16),
    "v4": ("0x005e", "0x0000", 1, 1, 32),
    "v5e": ("0x0063", "0x0000", 1, 1, 16),
    "v5p": ("0x0062", "0x0000", 1, 1, 95),
    "v6e": ("0x006f", "0x0000", 1, 1, 32),
    "7x": ("0x0076", "0x0000", 2, 2, 96),
}


def add_pci_device(sys_root, address, **files):
    folder = sys_root / "bus/pci/devices" / address
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


class Tpu(service.RuntimeMetricServiceServicer):
    def __init__(self, folder, kind="v6e", chips=4):
        device, subsystem, functions, devices, gib = _KINDS[kind]
        self.sys_root, self.proc_root = folder / "sys", folder / "proc"
        (self.proc_root / "1/fd").mkdir(parents=True)
        # The network card of every Google Cloud machine has the same vendor.
        add_pci_device(self.sys_root, "0000:00:03.0", vendor="0x1ae0", device="0x0042")
        self.files = [[] for _ in range(chips)]
        for number in range(chips * functions):
            chip, function = divmod(number, functions)
            address = f"0000:00:{chip + 4:02x}.{function}"
            ids = {"vendor": "0x1ae0", "device": device, "subsystem_device": subsystem}
            pci = add_pci_device(self.sys_root, address, **ids)
            if kind in ("v2", "v3", "v4"):
                self.files[chip].append(f"/dev/accel{number}")
            else:
                (pci / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{number + 8}")
                self.files[chip].append(f"/dev/vfio/{number + 8}")
        self.ids = list(range(8, 8 + chips * devices))
        self.total = [gib * GIB] * chips * devices
        self.used = [gib * GIB // 2] * chips * devices
        self.duty = [75.0] * chips * functions
        self.address = f"127.0.0.1:{free_port()}"
        self._server = None
        self.settings = {
            "sys_root": str(self.sys_root),
            "proc_root": str(self.proc_root),
            "tpu": {"addresses": [self.address]},
        }
        self.toml = (
            f'[devices]\nsys_root = "{self.sys_root}"\nproc_root = "{self.proc_root}"\n'
            f'tpu.addresses = ["{self.address}"]\n'
        )

    def hold(self, pid=OWNER, chips=None):
        """Let a process open some chips, or all."""
        folder = self.proc_root / str(pid) / "fd"
        folder.mkdir(parents=True, exist_ok=True)
        held = self.files if chips is None else [self.files[chip] for chip in chips]
        for number, file in enumerate(file for files in held for file in files):
            (folder / str(number + 3)).symlink_to(file)

    def release(self, pid=OWNER):
        shutil.rmtree(self.proc_root / str(pid))

    def start_service(self):
        self._server = grpc.server(ThreadPoolExecutor(2))
        service.add_RuntimeMetricServiceServicer_to_server(self, self._server)
        self._server.add_secure_port(self.address, grpc.local_server_credentials())
        self._server.start()

    def stop_service(self):
        if self._server:
            self._server.stop(None).wait()
        self._server = None

    def GetRuntimeMetric(self, request, context):  # noqa: N802
        values = {
            "tpu.runtime.hbm.memory.total.bytes": self.total,
            "tpu.runtime.hbm.memory.usage.bytes": self.used,
            "tpu.runtime.tensorcore.dutycycle.percent": self.duty,
        }.get(request.metric_name)
        if values is None:
            context.abort(grpc.StatusCode.NOT_FOUND, "no such metric")
        reply = messages.MetricResponse()
        for key, value in reversed(list(zip(self.ids, values, strict=False))):
            if value is not None:
                metric = reply.metric.metrics.add()
                metric.attribute.value.int_attr = key
                setattr(metric.gauge, "as_int" if isinstance(value, int) else "as_double", value)
        return reply

    def __enter__(self):
        self.hold()
        self.start_service()
        return self

    def __exit__(self, *_):
        self.stop_service()
