"""The agent with the plainest configuration, a partial driver and captured engine pages."""

import re
import time

import pytest

from tests.agent.support import vllm_page
from tests.support import nvml
from tests.support.pages import Pages
from tests.support.processes import FLEETCTL, Process, fleetctl_json, shared, wait_for


class EveryPath(dict):
    """Gives the metrics page whatever is asked for."""

    def get(self, path, default):
        return self["/metrics"]


def plain_agent(folder, engine, broker="mqtt://127.0.0.1:1"):
    (path := folder / "agent.toml").write_text(f"""
        host = "gpu-01"
        interval = "1s"
        state_dir = "state"
        [mqtt]
        url = "{broker}"
        [labels]
        site = "ams1"
        [discovery]
        enabled = false
        [devices]
        deadline = "30s"
        [[engines]]
        url = "{engine}"
    """)
    return path


def basic_driver(define=""):
    return {"LD_LIBRARY_PATH": str(nvml.build("nvml_basic.c", define))}


def test_a_driver_with_only_the_basic_calls_gives_a_whole_sample(tmp_path):
    with Pages({"/metrics": vllm_page()}) as site:
        config = plain_agent(tmp_path, site.url)
        sample = fleetctl_json("agent", "sample", "-c", config, env=basic_driver())
    assert (sample["host"], sample["problems"], len(sample["devices"])) == ("gpu-01", {}, 2)
    wanted = {
        "id": "GPU-1",
        "name": "NVIDIA H100 80GB HBM3",
        "status": "ok",
        "utilization": pytest.approx(0.87),
        "power_watts": 629.45,
        "memory_used_bytes": 19818 * 2**20,
        "memory_total_bytes": 81559 * 2**20,
        "temperature_celsius": 59,
        "energy_method": "integrated",
        "power_throttled_seconds": None,
        "processes": None,
        "owners": [{"workload": "m", "share": 1, "utilization": None}],
    }
    assert {key: sample["devices"][1][key] for key in wanted} == wanted
    assert sample["devices"][1]["energy_joules"] > 629


def test_mig_slices_that_cannot_be_listed_are_not_idle(tmp_path):
    with Pages({"/metrics": vllm_page()}) as site:
        config = plain_agent(tmp_path, site.url)
        sample = fleetctl_json("agent", "sample", "-c", config, env=basic_driver("MIG"))
    assert [(d["utilization"], d["power_watts"]) for d in sample["devices"]] == [(None, 629.45)] * 2
    assert "cannot list MIG slices" in sample["problems"]["nvidia"]


def test_captured_pages_reach_the_report_as_differences(tmp_path, mosquitto):
    t0, t1 = (shared(f"serving/vllm_v1_{name}.prom").read_text() for name in ("t0", "t1"))
    restarted = re.sub(r"(?m)^(process_start_time_seconds) .*", rf"\1 {time.time()}", t0)
    script = [t0, t0, 500, t1, restarted]  # the first only identifies the engine
    served = []

    def page(request):
        # The agent also asks the server what it is.
        if request.path.endswith("metrics"):
            served.append(request.path)
        return script[min(max(len(served), 1), len(script)) - 1]

    def totals():
        report = fleetctl_json("report", "-c", collector, "--since", "1h")
        return report["total"]["input_tokens"], report["total"]["output_tokens"]

    (collector := tmp_path / "collector.toml").write_text(
        f'state_dir = "ledger"\nlisten = "off"\n[mqtt]\nurl = "{mosquitto.url}"\n'
    )
    with (
        Pages(EveryPath({"/metrics": page})) as site,
        Process([*FLEETCTL, "collector", "run", "-c", collector], tmp_path / "collector.log"),
        Process(
            [*FLEETCTL, "agent", "run", "-c", plain_agent(tmp_path, site.url, mosquitto.url)],
            tmp_path / "agent.log",
            env=basic_driver(),
        ),
    ):
        wait_for(lambda: len(served) > len(script) + 1, "the scrapes")
        wait_for(lambda: (totals()[1] or 0) >= 571 + 1931, "the tokens")
        assert totals() == (49 + 179, 571 + 1931)
