"""A real llama.cpp scraped by a real Prometheus, with no agent and no broker."""

import json
from urllib.parse import urlencode

from tests.support.llama import Llama
from tests.support.processes import FLEETCTL, Process, fleetctl, fleetctl_json, wait_for
from tests.support.servers import Prometheus, open_url

SCRAPE = """
global: {{scrape_interval: 200ms, scrape_timeout: 200ms}}
scrape_configs:
- job_name: one
  static_configs: [{{targets: ["127.0.0.1:{port}"], labels: {{model_name: tiny}}}}]
- job_name: two
  static_configs: [{{targets: ["127.0.0.1:{port}"], labels: {{model_name: tiny}}}}]
"""


def test_its_tokens_are_exact_whether_followed_or_imported(tmp_path):
    with (
        Llama(tmp_path / "llama") as llama,
        Prometheus(tmp_path / "prometheus", config=SCRAPE.format(port=llama.port)) as server,
    ):

        def scraped(tokens):
            query = urlencode({"query": f"llamacpp:tokens_predicted_total == {tokens}"})
            with open_url(f"{server.url}/api/v1/query?{query}") as reply:
                return len(json.load(reply)["data"]["result"]) == 2

        def counted(*options, **more):
            total = fleetctl_json("report", "--model", "tiny", *options, **more)["total"]
            return {
                "prompt_tokens": total["input_tokens"],
                "completion_tokens": total["output_tokens"],
            }

        config = tmp_path / "collector.toml"
        config.write_text(
            f'state_dir = "state"\nlisten = "off"\n'
            f'[prometheus]\nurl = "{server.url}"\ninterval = "1s"\ndelay = "2s"\n'
        )
        wait_for(lambda: scraped(0), "the first scrapes")
        with Process([*FLEETCTL, "collector", "run", "-c", config], tmp_path / "log") as collector:
            for tokens in (16, 40, 9):
                llama.complete(tokens)
            wait_for(lambda: scraped(65), "the tokens")
            llama.stop()
            llama.start()
            llama.complete(21, "after a restart")
            wait_for(lambda: scraped(21), "the tokens after the restart")
            wait_for(lambda: counted("-c", config) == llama.usage, "the collector's count")
            # Its health is stored on a timer, and may still be that of its first seconds.
            wait_for(lambda: "Problem" not in fleetctl("status", "-c", config).stdout, "its health")
            status = fleetctl("status", "-c", config).stdout
            checks = json.loads(fleetctl("doctor", "-c", config, "--format", "json").stdout)
            assert collector.stop() == 0
        fleetctl("import", "--prometheus", server.url, "--since", "1h")
    assert counted() == llama.usage
    assert f"{server.url}: booked up to" in status
    assert "Problem" not in status
    assert "llamacpp (1 engine)" in str(checks)
    assert "broker" not in str(checks) + collector.output()
