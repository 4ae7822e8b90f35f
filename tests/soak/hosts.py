"""Hosts whose counters rise at fixed rates, so that what they really did is known."""

import json
import math
import time
import uuid
from itertools import pairwise
from typing import NamedTuple

from tests.agent.support import vllm_page
from tests.soak.cable import Cable
from tests.soak.daemon import Daemon
from tests.support.nvml import H100_LOADED, Nvml
from tests.support.pages import Pages
from tests.support.servers import Prometheus, open_url

GPUS = 2
WATTS = H100_LOADED["watts"]
INPUT_RATE, OUTPUT_RATE = 2000, 1000
_AT_START = 10**7  # so that booking a whole counter would show


class Reading(NamedTuple):
    """Two moments on the boot clock, in milliseconds."""

    stamped: int  # when the agent stamped its sample
    served: int  # when its request reached the engine


class Host:
    """GPUs, a stand-in for vLLM, and the agents that read them.

    The engine gives its output tokens as they are when it is asked, like a real one. It gives its
    input tokens as they were when the asking agent stamped its sample. So a late reading shows
    in the first, and anything that shows in the second is an error in the books.
    """

    def __init__(self, fleet, name, spool="72h", original=None):
        self.name, self.team = name, original.team if original else name
        self._fleet = fleet
        self._spool = spool
        self.nvml = fleet.stack.enter_context(Nvml(fleet.folder / name, GPUS))
        self._engine = fleet.stack.enter_context(Pages())
        self.cable = fleet.stack.enter_context(Cable(fleet.broker.port))
        self._proc = fleet.folder / name / "proc"
        (boot := self._proc / "sys/kernel/random/boot_id").parent.mkdir(parents=True)
        boot.write_text(str(uuid.uuid4()))
        self.readings = []
        self.clones = []
        self.twins = self.damage = 0
        self.agent = self.new_agent(name)

    def new_agent(self, folder):
        config = f"""
            host = "{self.name}"
            interval = "1s"
            mqtt.url = "mqtt://127.0.0.1:{self.cable.port}"
            labels.team = "{self.team}"  # InfluxDB's cost entries name no host
            spool.max_age = "{self._spool}"
            discovery.enabled = false
            engines = [{{url = "{self._engine.url}/{folder}/metrics"}}]
            [devices]
            sources = ["nvidia"]
            deadline = "60s"
            restart_after = "120s"
            proc_root = "{self._proc}"
        """
        fleet = self._fleet
        agent = Daemon("agent", fleet.folder / folder, config, fleet.library, self.nvml.env)
        self._engine.pages[f"/{folder}/metrics"] = lambda _: self._page(agent)
        return fleet.own(agent)

    def _page(self, agent):
        if not self.nvml.gpus[
            0
        ].energy_reads:  # the host's time begins with its GPUs' first reading
            return vllm_page(_AT_START, _AT_START)
        now = Reading(agent.control.stamp_ms, time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 10**6)
        self.readings.append(now)
        return vllm_page(*(_AT_START + tokens for tokens in self._tokens(now)))

    def _tokens(self, reading):
        first = self.readings[0]
        return (
            (reading.stamped - first.stamped) * INPUT_RATE // 1000,
            (reading.served - first.served) * OUTPUT_RATE // 1000,
        )

    def truth(self):
        """Return what happened between the first reading and the last."""
        tokens = self._tokens(self.readings[-1])
        return {
            "device_seconds": GPUS * tokens[0] / INPUT_RATE,
            "joules": sum(gpu.joules_read() for gpu in self.nvml.gpus),
            "input_tokens": tokens[0],
            "output_tokens": tokens[1],
        }


class ScrapedHost:
    """A host without an agent: stand-ins for dcgm-exporter and vLLM, and a real Prometheus."""

    team = "scraped"

    def __init__(self, fleet):
        self._pages = fleet.stack.enter_context(Pages({"/metrics": lambda _: self._page()}))
        self._from = self._to = math.inf
        config = f"""
        global: {{scrape_interval: 1s}}
        scrape_configs:
          - job_name: gpus
            static_configs:
              - targets: ["127.0.0.1:{self._pages.port}"]
                labels: {{hostname: {self.team}, team: {self.team}}}
        """
        self.server = fleet.own(
            Prometheus(fleet.folder / "prometheus", config=config, history=False)
        )
        self.cable = fleet.stack.enter_context(Cable(self.server.port))

    def begin(self):
        """Start making tokens. Those before the first scrape could not be known."""
        self._from = time.monotonic()

    def end(self):
        self._to = time.monotonic()

    def switch_off(self):
        self._pages.pages.clear()

    def _tokens(self):
        seconds = max(0, min(time.monotonic(), self._to) - self._from)
        return int(INPUT_RATE * seconds), int(OUTPUT_RATE * seconds)

    def _page(self):
        gauges = "".join(
            f'DCGM_FI_DEV_{name}{{gpu="{n}",UUID="GPU-{n:036}",modelName="H100-SXM"}} {value}\n'
            for name, value in (("GPU_UTIL", 100), ("POWER_USAGE", WATTS))
            for n in range(GPUS)
        )
        return vllm_page(*(_AT_START + tokens for tokens in self._tokens()), extra=gauges)

    def scrapes(self):
        """Return the times of the scrapes that the server holds."""
        query = "DCGM_FI_DEV_GPU_UTIL%7Bgpu=%220%22%7D[1d]"
        with open_url(f"{self.server.url}/api/v1/query?query={query}", timeout=60) as reply:
            found = json.load(reply)["data"]["result"]
        return [moment for series in found for moment, _ in series["values"]]

    def gaps(self):
        """Return the seconds that each run of missed scrapes left unread."""
        return [end - start - 1 for start, end in pairwise(self.scrapes()) if end - start > 1.5]

    def truth(self):
        first, *_, last = self.scrapes()
        tokens = self._tokens()
        return {
            "device_seconds": GPUS * (last - first),
            "joules": GPUS * WATTS * (last - first),
            "input_tokens": tokens[0],
            "output_tokens": tokens[1],
        }
