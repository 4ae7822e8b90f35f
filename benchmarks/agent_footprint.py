"""The agent's memory, and its CPU against node_exporter's.

The real `fleetctl agent run` reads 8 GPUs on the NVML double, discovers one engine with a 50 kB
synthetic vLLM page in a stand-in /proc of 500 processes, and publishes through Mosquitto to a
listener that acknowledges each sample. Time is compressed, as each run describes.

With --scheduler, each GPU also has a holder: a pod among 100 on a real API server, with a stand-in
kubelet, or a job of a real Slurm. Run `scripts/get-servers.sh cluster` first.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from fleet_core import topics
from fleet_core.messages import decode_sample
from fleet_core.mqtt import Broker, MqttLink
from tests.agent.support import FakeProc, Listener, agent_values, until, vllm_page
from tests.cluster.nodes import POD, Node, chart_token
from tests.support.kubernetes import Kubernetes
from tests.support.nvml import Nvml
from tests.support.pages import Pages
from tests.support.processes import Process, free_port, program
from tests.support.servers import Mosquitto, open_url
from tests.support.slurm import Slurm

MOST_PSS_MIB = {None: 50, "slurm": 50, "kubernetes": 70}
UNSHARED_MIB = 10  # on top of that
MOST_GROWTH_MIB = 1
MOST_CPU_RATIO = 1.5

# The command line, except that it accepts an interval under a second.
_HURRIED = "import fleet_agent.settings as s, fleetctl.main as m; s.SHORTEST_INTERVAL = 0; m.main()"


def engine_page(scrape):
    """Return a page whose counters and histograms all move at each scrape."""
    model = "meta-llama/Llama-3.3-70B-Instruct"
    labels = f'engine="0",model_name="{model}"'
    lines = [
        f"vllm:{name}{{{labels}}} 0.5" for name in ("kv_cache_usage_perc", "num_requests_waiting")
    ]
    names = ["time_to_first_token", "inter_token_latency", "time_per_output_token"]
    others = (f"other_{number}" for number in itertools.count())
    for name in itertools.chain(names, others):
        lines += [f"# HELP vllm:{name}_seconds Synthetic.", f"# TYPE vllm:{name}_seconds histogram"]
        for place, bound in enumerate([*(0.001 * 2**n for n in range(20)), "+Inf"], 1):
            lines.append(f'vllm:{name}_seconds_bucket{{{labels},le="{bound}"}} {place * scrape}.0')
        if sum(map(len, lines)) > 50_000:
            break
    extra = "\n".join(lines)
    return vllm_page(900 * scrape, 300 * scrape, scrape, model=model, started=1, extra=extra)


class Tally(Listener):
    """Acknowledges samples, and keeps only the last."""

    last = None

    def on_message(self, topic, payload):
        self.origin, kind = topics.parse(topic)
        if kind == topics.SAMPLES:
            self.last = decode_sample(payload)
            self.ack(self.last.epoch, [(self.last.seq, self.last.seq)])

    async def reach(self, seq):
        await until(lambda: self.last and self.last.seq >= seq, f"sample {seq}", timeout=900)
        sample = self.last
        assert [device.status for device in sample.devices] == ["ok"] * 8, sample.problems
        assert all(device.owners for device in sample.devices), sample.problems
        assert sample.workloads[0].itl_seconds, sample.problems
        return sample.seq


def cpu_seconds(pids):
    threads = (task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in threads) / 1e9


def memory_mib(pids):
    """Return PSS, and what it would be if no other program shared these libraries."""
    pss, anonymous, files = 0, 0, Counter()
    for pid in pids:
        for region in re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{pid}/smaps").read_text()):
            _, _, offset, _, inode, *_ = region.partition("\n")[0].split()
            kb = {key: int(size) for key, size in re.findall(r"(\w+): +(\d+) kB", region)}
            pss += kb["Pss"]
            anonymous += kb["Anonymous"]
            files[inode, offset] = max(files[inode, offset], kb["Rss"] - kb["Anonymous"])
    return pss / 1024, (anonymous + files.total()) / 1024


@contextlib.contextmanager
def holders(scheduler, folder, nvml):
    """Give each GPU to a pod or a job, and yield the environment of an agent that sees them."""
    if scheduler == "kubernetes":
        with Kubernetes(folder / "cluster") as cluster, Node(cluster, chart_token(cluster)) as node:
            for number, gpu in enumerate(nvml.gpus):
                node.run(f"chat-{number}", gpu.id)
            for number in range(92):
                node.create("v1", "Pod", f"other-{number}", POD | {"nodeName": node.name})
                node.give(f"other-{number}")
            yield nvml.env | {"FLEET_KUBERNETES": json.dumps(node.settings)}
    elif scheduler == "slurm":
        with Slurm(gpus=8) as slurm:
            for _ in nvml.gpus:
                slurm.submit("--gres=gpu:1")
            yield slurm.agent_env(nvml, folder / "proc")
    else:
        yield nvml.env


def agent(folder, broker, own_env, interval):
    """Return the agent, with its other periods in the default ratio to `interval` if allowed."""
    values = agent_values(
        folder,
        interval=interval,
        mqtt={"url": broker.url},
        devices={"sources": ["nvidia"], "subsample": max(0.05, interval / 5), "deadline": 30},
        discovery={"every": max(0.5, interval * 3)},
    )
    env = {
        f"FLEET_{k.upper()}": v if isinstance(v, str) else json.dumps(v) for k, v in values.items()
    }
    (config := folder / "agent.toml").touch()
    command = [sys.executable, "-c", _HURRIED, "agent", "run", "--config", config]
    return Process(command, folder / "log", env=env | own_env)


async def measure_cpu(daemon, nvml, tally, folder, cycles):
    """Return the CPU seconds of a cycle and of a node_exporter scrape, taken turn about."""
    port = free_port()
    command = [program("prometheus-node-exporter"), f"--web.listen-address=127.0.0.1:{port}"]
    with Process(command, folder / "node-exporter.log", port=port) as exporter:

        def scrape():
            with open_url(f"http://127.0.0.1:{port}/metrics", timeout=60) as reply:
                reply.read()

        scrape()
        first = seq = await tally.reach(3)
        ours, theirs = [daemon.child.pid, *nvml.users()], [exporter.child.pid]
        before = cpu_seconds(ours), cpu_seconds(theirs)
        for _ in range(cycles):
            await asyncio.to_thread(scrape)
            seq = await tally.reach(seq + 1)
        per_cycle = (cpu_seconds(ours) - before[0]) / (seq - first)
        return per_cycle, (cpu_seconds(theirs) - before[1]) / cycles


async def measure(folder, cycles, cpu_cycles, scheduler):
    scrapes = itertools.count(1)
    with (
        Mosquitto(folder / "broker") as broker,
        Nvml(folder, gpus=8) as nvml,
        Pages({"/metrics": lambda _: engine_page(next(scrapes))}) as engine,
        contextlib.ExitStack() as stack,
    ):
        proc, unit = FakeProc(folder), "/system.slice/vllm.service"
        proc.add(100, f"vllm serve model --port {engine.port}", cgroup=unit, port=engine.port)
        for pid, gpu in enumerate(nvml.gpus, 101):
            proc.add(pid, "VLLM::Worker", parent=100, cgroup=unit)
            gpu.set(processes=[(pid, 70_000)])
        for pid in range(109, 600):
            proc.add(pid, "/usr/bin/python3 /usr/bin/something --else")
        env = stack.enter_context(holders(scheduler, folder, nvml))

        async with Tally(MqttLink(Broker.from_url(broker.url), "tally")) as tally:
            with agent(folder, broker, env, interval=1.0) as daemon:
                cpu = await measure_cpu(daemon, nvml, tally, folder, cpu_cycles)
            await asyncio.sleep(0.5)
            tally.last, memory = None, {}
            with agent(folder, broker, env, interval=0.002) as daemon:
                for tenth in range(1, 11):
                    seq = await tally.reach(cycles * tenth // 10)
                    memory[seq] = memory_mib([daemon.child.pid, *nvml.users()])
            assert sum(bool(w.holder) for w in tally.last.workloads) == 8 * bool(scheduler)
    return cpu, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=10_000, help="back to back, for memory")
    parser.add_argument("--cpu-cycles", type=int, default=30, help="a second apart, for CPU")
    parser.add_argument("--scheduler", choices=["kubernetes", "slurm"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = measure(Path(folder), arguments.cycles, arguments.cpu_cycles, arguments.scheduler)
        (ours, theirs), memory = asyncio.run(work)

    print("cycle   PSS MiB   with no library shared")
    for seq, (pss, alone) in memory.items():
        print(f"{seq:>5}   {pss:7.1f}   {alone:7.1f}")
    print(f"CPU: {ours * 1000:.1f} ms a cycle; node_exporter {theirs * 1000:.1f} ms a scrape")
    pss, alone = zip(*memory.values(), strict=True)
    most_mib = MOST_PSS_MIB[arguments.scheduler]
    results = {
        "peak PSS, MiB": (max(pss), most_mib),
        "peak with no library shared, MiB": (max(alone), most_mib + UNSHARED_MIB),
        "growth after the first tenth, MiB": (alone[-1] - alone[0], MOST_GROWTH_MIB),
        "CPU against node_exporter": (ours / theirs, MOST_CPU_RATIO),
    }
    for name, (figure, most) in results.items():
        print(
            f"{name}: {figure:.2f} (target {most} or less: {'met' if figure <= most else 'MISSED'})"
        )
    sys.exit(any(figure > most for figure, most in results.values()))


if __name__ == "__main__":
    main()
