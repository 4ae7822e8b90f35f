"""Stand-ins for what surrounds the agent: a /proc tree, an engine's page and a collector."""

import asyncio
import contextlib
import os
import shutil
import socket
import struct
import time

from fleet_agent.host import HostSampler
from fleet_agent.settings import AgentSettings
from fleet_core import topics
from fleet_core.messages import VERSION, Ack, decode_presence, decode_sample, encode
from fleet_core.settings import load
from tests.support.nvml import Nvml
from tests.support.pages import Pages


def agent_values(folder, **values):
    """Return settings under which the agent sees only `folder/proc` and the engines given."""
    devices = {"sources": [], "proc_root": str(folder / "proc")} | values.pop("devices", {})
    discovery = {"pod_logs": str(folder / "pods"), "every": 0} | values.pop("discovery", {})
    return {
        "host": "gpu-01",
        "state_dir": str(folder / "state"),
        "devices": devices,
        "discovery": discovery,
    } | values


def agent_settings(folder, **values):
    return load(AgentSettings, None, agent_values(folder, **values))


def vllm_page(prompt=0, output=0, requests=0, *, model="m", started=None, extra=""):
    """Return a synthetic page with vLLM's names."""
    labels = f'engine="0",model_name="{model}"'
    lines = [
        "# TYPE vllm:prompt_tokens_total counter",
        f"vllm:prompt_tokens_total{{{labels}}} {prompt}",
        f"vllm:generation_tokens_total{{{labels}}} {output}",
        f'vllm:request_success_total{{{labels},finished_reason="stop"}} {requests}',
        "" if started is None else f"process_start_time_seconds {started}",
    ]
    return "\n".join([*lines, extra])


async def until(condition, what="the condition", timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        await asyncio.sleep(0.005)
    return value


def _hex(address):
    return "{:08X}".format(*struct.unpack("=I", socket.inet_aton(address)))


class FakeProc:
    """The files of /proc that the agent reads, in the kernel's formats."""

    def __init__(self, folder):
        self.root = folder / "proc"
        (self.root / "net").mkdir(parents=True)
        self.network("net")

    def add(self, pid, command="worker", *, parent=1, cgroup="/", env=None, new=False, port=None):
        """Add a process. Only with `env` is it open to inspection, as it is with privileges."""
        folder = self.root / str(pid)
        folder.mkdir()
        ticks = 100 + pid
        if new:
            ticks = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")) + 1
        (folder / "stat").write_text(f"{pid} (a) b) S {parent} {'0 ' * 17}{ticks} 0 0\n")
        words = command.split() if isinstance(command, str) else command
        (folder / "cmdline").write_text("".join(f"{word}\0" for word in words))
        (folder / "cgroup").write_text(f"0::{cgroup}\n")
        (folder / "net").symlink_to("../net")
        if env is not None:
            (folder / "environ").write_text("".join(f"{k}={v}\0" for k, v in env.items()))
            (folder / "fd").mkdir()
        if port:
            self.listen(pid, port)

    def remove(self, pid):
        shutil.rmtree(self.root / str(pid))

    def listen(self, pid, port, address="0.0.0.0"):
        folder, inode = self.root / str(pid), pid * 100_000 + port
        with (folder / "net/tcp").open("a") as table:
            table.write(
                f"0: {_hex(address)}:{port:04X} 00000000:0000 0A 0:0 00:0 0 0 0 {inode} 1\n"
            )
        if (folder / "fd").exists():
            (folder / "fd" / str(port)).symlink_to(f"socket:[{inode}]")

    def network(self, name, addresses=(), routes=()):
        """Write a namespace: `net` is the host's, `<pid>/net` a container's."""
        folder = self.root / name
        if folder.is_symlink():
            folder.unlink()
            folder.mkdir()
        (folder / "tcp").write_text("sl local_address rem_address st\n")
        local = (f"  |-- {a}\n     /32 host LOCAL\n" for a in ("127.0.0.1", *addresses))
        (folder / "fib_trie").write_text(
            "Main:\n  |-- 10.0.0.255\n   /32 link BROADCAST\n" + "".join(local)
        )
        rows = (
            f"eth0 {_hex(n)} {_hex(via)} 1 0 0 0 {_hex(mask)} 0 0 0\n" for n, mask, via in routes
        )
        (folder / "route").write_text("Iface Destination Gateway\n" + "".join(rows))


class Listener:
    """Speaks the collector's side of the protocol. With `answering` off it only listens."""

    def __init__(self, link, window=4):
        self.link = link
        self.window = window
        self.answering = True
        self.samples = []
        self.presence = []
        self.booked = {}
        self._tasks = []

    async def __aenter__(self):
        filters = [topics.all_hosts(topics.SAMPLES), topics.all_hosts(topics.PRESENCE)]
        self._tasks.append(asyncio.create_task(self.link.run(filters, self)))
        await until(lambda: self.link.connected)
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def on_connect(self):
        pass

    def on_message(self, topic, payload):
        self.origin, kind = topics.parse(topic)
        if kind == topics.PRESENCE:
            self.presence.append(decode_presence(payload).state)
            return
        self.samples.append(sample := decode_sample(payload))
        if self.answering:
            self.booked.setdefault((sample.epoch, sample.seq), sample)
            self.ack(sample.epoch, [(s, s) for epoch, s in self.booked if epoch == sample.epoch])

    def ack(self, epoch, ranges=(), refused=()):
        ack = Ack(
            v=VERSION, epoch=epoch, ranges=ranges, refused=refused, window=self.window, now_ms=0
        )
        sending = self.link.publish(topics.topic(self.origin, topics.ACKS), encode(ack))
        self._tasks.append(asyncio.create_task(sending))

    def total(self, field):
        return sum(getattr(w, field) or 0 for s in self.booked.values() for w in s.workloads)


class Host(contextlib.ExitStack):
    """GPUs on the NVML double and a stand-in /proc. `values` are settings of every sampler."""

    def __init__(self, folder, gpus=3):
        super().__init__()
        self.folder = folder
        self.proc = FakeProc(folder)
        self.nvml = self.enter_context(Nvml(folder, gpus=gpus))
        self.values = {}

    def engine(self, model, pid=None, command="vllm serve", **process):
        site = self.enter_context(Pages({"/metrics": vllm_page(model=model)}))
        if pid:
            self.proc.add(pid, f"{command} --port {site.port}", port=site.port, **process)
        return site.url

    def hold(self, gpu, *processes):
        self.nvml.gpus[gpu].set(processes=processes)

    def sampler(self, saved=None, **values):
        devices = {"sources": ["nvidia"], "deadline": 30} | values.pop("devices", {})
        values = {"interval": 1, "devices": devices} | self.values | values
        return HostSampler(agent_settings(self.folder, **values), saved)

    async def owners(self, **values):
        async with self.sampler(**values) as sampler:
            self.sample = await sampler.sample("e", 1)
        return owners(self.sample)


def owners(sample):
    return [{sample.workloads[o.workload].name: o.share for o in d.owners} for d in sample.devices]


async def sample_until(sampler, condition, timeout=60):
    """Return the first sample that meets a condition."""
    deadline = time.monotonic() + timeout
    while not condition(sample := await sampler.sample("e", 1)):
        assert time.monotonic() < deadline, sample
        await asyncio.sleep(0.05)
    return sample
