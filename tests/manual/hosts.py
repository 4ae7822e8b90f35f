"""The simulated host of docs/start-hosts.md."""

import time

from tests.agent.support import Host, vllm_page
from tests.support.nvml import H100_IDLE
from tests.support.pages import Pages
from tests.support.processes import free_port
from tests.support.walkthrough import Reader


class WalkthroughHost(Host):
    """GPUs 0 and 1 are idle, and a vLLM serves on 2 and 3."""

    def __init__(self, folder):
        super().__init__(folder, gpus=4)
        start = time.monotonic()

        def metrics(_):
            seconds = time.monotonic() - start
            counts = (int(rate * seconds) for rate in (6000, 1500, 5))
            return vllm_page(*counts, model="llama-3-70b")

        port = self.enter_context(Pages({"/metrics": metrics})).port
        self.proc.add(
            100, f"vllm serve --port {port}", port=port, cgroup="/system.slice/chat.service"
        )
        for gpu in self.nvml.gpus[:2]:
            gpu.set(**H100_IDLE)
        for gpu in self.nvml.gpus[2:]:
            gpu.set(utilization=70, watts=480, used_mib=73_000, processes=[(100, 73_000)])

    def reader(self, broker, env, changes=(), tools=None):
        changes = dict(changes) | {
            "mqtt://127.0.0.1:1883": broker.url,
            "127.0.0.1:9470": f"127.0.0.1:{free_port()}",
        }
        env = env | {
            "FLEET_INTERVAL": "1s",
            "FLEET_DEVICES__SOURCES": '["nvidia"]',
            "FLEET_DEVICES__DEADLINE": "30s",
            "FLEET_DEVICES__PROC_ROOT": str(self.proc.root),
        }
        return Reader("start-hosts.md", self.folder / "work", changes, tools=tools, env=env)
