import os

import msgspec
import pytest

from fleet_agent.attribution.procfs import Proc
from fleet_agent.engines.commands import Command, recognise
from fleet_agent.engines.discovery import Discovery
from fleet_agent.host import HostSampler, HostState, sample_once
from fleet_agent.settings import DiscoverySettings
from tests.agent.support import FakeProc, agent_settings, vllm_page
from tests.support.llama import Llama
from tests.support.pages import Pages


@pytest.mark.parametrize(
    ("line", "command"),
    [
        (
            "/v/bin/python3.12 -u /v/bin/vllm serve org/m --api-key k",
            Command("vllm", 8000, "org/m"),
        ),
        (
            "python -m vllm.entrypoints.openai.api_server --model /w"
            " --served_model_name=m --port 81",
            Command("vllm", 81, "m"),
        ),
        ("vllm serve m --headless --quantization fp8", Command("vllm", 8000, "m", "", "fp8", True)),
        (
            'vllm serve m --kv-transfer-config {"kv_role":"kv_consumer"}',
            Command("vllm", 8000, "m", "decode"),
        ),
        (
            "python3 -m sglang.launch_server --model-path m"
            " --disaggregation-mode prefill --node-rank 1",
            Command("sglang", 30000, "m", "prefill", headless=True),
        ),
        ("text-generation-router --port 80 --tokenizer-name m", Command("tgi", 80, "m")),
        ("/opt/bin/tritonserver --http-port=1 --metrics-port=9", Command("triton", 9)),
        ("python /bin/trtllm-serve serve m", Command("trtllm", 8000, "m")),
        ("python /bin/trtllm-serve m --port 7", Command("trtllm", 7, "m")),
        ("python3 -m nim_llm_sdk.entrypoints.openai.api_server", Command("nim", 8000)),
        ("python -m dynamo.frontend --http-port 88", Command("dynamo", 88, role="frontend")),
        (
            "python -m dynamo.vllm --model m --is-prefill-worker",
            Command("vllm", 8081, "m", "prefill"),
        ),
        (
            "python -m MaxText.maxengine_server model_name=m prometheus_port=99",
            Command("jetstream", 99, "m"),
        ),
        ("trtllm-serve m --server_role CONTEXT", Command("trtllm", 8000, "m", "prefill")),
        ("trtllm-serve m --server_role generation", Command("trtllm", 8000, "m", "decode")),
        ("trtllm-serve disaggregated -c x.yaml", None),
        (
            "python -m dynamo.trtllm --model-path m",
            Command("trtllm", 8081, "m", "decode", path="/metrics"),
        ),
        ("python -m sglang.cli.main serve org/m", Command("sglang", 30000, "org/m")),
        ("llama-server -m x.gguf --port auto", Command("llamacpp", 8080)),
        ("llama-server --models-dir models", None),
        ("vllm bench serve", None),
        ("tail -f llama-server", None),
        ("python -c vllm serve", None),
        ("python", None),
        ("", None),
    ],
)
def test_recognises_engines_and_nothing_else(line, command):
    variables = {"DYN_SYSTEM_PORT": "8081", "DYN_TRTLLM_DISAGGREGATION_MODE": "decode"}
    assert recognise(line.split(), lambda: variables) == command


def addresses(proc):
    servers = Discovery(Proc(proc.root), DiscoverySettings(), ()).census([]).servers
    return {server.process.pid: server.address and server.address[1] for server in servers}


def test_an_engine_is_found_at_a_port_that_its_command_line_does_not_give(tmp_path):
    proc = FakeProc(tmp_path)
    proc.add(10, "sglang serve --config /etc/unreadable.yaml", env={}, port=7001)
    proc.add(20, "vllm serve m --config x.yaml", env={}, port=29500)
    proc.listen(20, 7002)
    (proc.root / "20/cwd").mkdir()
    (proc.root / "20/cwd/x.yaml").write_text("data-parallel-rpc-port: 29500\nport: 7002\n")
    proc.add(30, "vllm serve m --port 7003", env={}, port=29501)  # not its HTTP port
    proc.add(40, "python -m nim_llm.start_server nim-serve", env={"NIM_SERVER_PORT": 7004})
    proc.listen(40, 8001, "127.0.0.1")
    proc.add(41, "nginx", port=7004)
    assert addresses(proc) == {10: 7001, 20: 7002, 30: None, 40: 7004}


def test_each_data_parallel_rank_with_a_port_of_its_own_is_an_engine(tmp_path):
    proc = FakeProc(tmp_path)
    proc.add(10, "vllm serve m --port 7000 --data-parallel-multi-port-external-lb", port=9256)
    for place in (0, 1):
        proc.add(11 + place, f"VLLM::APIServer_DP{4 + place}", parent=10, port=7000 + place)
    assert addresses(proc) == {11: 7000, 12: 7001}


@pytest.mark.parametrize(
    ("connector", "sources", "output", "role", "warned"),
    [
        ("NixlConnector", (1000, 0, 0), 10, "prefill", False),
        ("NixlConnector", (10, 500, 490), 400, "decode", False),
        ("NixlConnector", (500, 0, 500), 400, "", True),
        ("LMCacheConnectorV1", (500, 0, 500), 400, "", False),
    ],
)
async def test_a_half_that_says_kv_both_shows_its_role_in_its_counts(
    tmp_path, connector, sources, output, role, warned
):
    names = ("local_compute", "local_cache_hit", "external_kv_transfer")
    extra = "\n".join(
        f'vllm:prompt_tokens_by_source_total{{model_name="m",source="{name}"}} {tokens}'
        for name, tokens in zip(names, sources, strict=True)
    )
    with Pages({"/metrics": vllm_page(1000, output, 10, extra=extra)}) as site:
        transfer = f'{{"kv_connector":"{connector}","kv_role":"kv_both"}}'
        line = f"vllm serve m --port {site.port} --kv-transfer-config {transfer}"
        FakeProc(tmp_path).add(10, line, port=site.port)
        sample = await sample_once(agent_settings(tmp_path), 0)
    assert (sample.workloads[0].role, "set `role`" in str(sample.problems)) == (role, warned)


async def test_finds_a_real_llama_cpp_in_the_real_proc(tmp_path):
    (root := tmp_path / "proc").mkdir()
    (root / "net").symlink_to("/proc/net")
    async with HostSampler(agent_settings(tmp_path)) as host:
        with Llama(tmp_path / "llama") as llama:
            # Only this server's entry is shown, so that no other on this machine is contacted.
            (root / str(llama.child.pid)).symlink_to(f"/proc/{llama.child.pid}")
            llama.complete(9)
            (workload,) = (await host.sample("e", 1)).workloads
        assert (workload.name, workload.engine, workload.output_tokens) == ("tiny", "llamacpp", 9)
        assert (await host.sample("e", 2)).workloads == ()


async def test_asks_a_recognised_engine_for_its_metrics_and_nobody_for_anything_else(tmp_path):
    proc = FakeProc(tmp_path)
    with Pages({"/metrics": vllm_page(output=5)}) as engine, Pages() as other:
        for pid in (10, 11):  # a fork repeats the command line
            proc.add(pid, f"vllm serve m --port {engine.port}", parent=pid - 1)
        proc.listen(10, engine.port)
        proc.add(20, f"postgres --port {other.port}", port=other.port)
        proc.add(30, f"llama-server --port {other.port}", env={})  # it does not own that socket
        sample = await sample_once(agent_settings(tmp_path), 0)
        assert (engine.requests, other.requests) == (["/metrics"] * 3, [])
        assert [(w.engine, w.output_tokens) for w in sample.workloads] == [
            ("vllm", 0),
            ("llamacpp", None),
        ]

        sample = await sample_once(agent_settings(tmp_path, discovery={"enabled": False}), 0)
        assert (sample.workloads, len(engine.requests)) == ((), 3)


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("llama-server --port {port} --sleep-idle-seconds 60", "keep it from sleeping"),
        ("python -m dynamo.sglang --model-path m", "set DYN_SYSTEM_PORT"),
        ("python maxengine_server.py", "prometheus_port=N"),
        ("ollama serve", "publishes no metrics"),
    ],
)
async def test_says_why_it_leaves_an_engine_unread(tmp_path, line, note):
    with Pages() as site:
        FakeProc(tmp_path).add(10, line.format(port=site.port), port=site.port)
        sample = await sample_once(agent_settings(tmp_path), 0)
    assert (len(sample.workloads), site.requests) == (1, [])
    assert note in str(sample.problems)


@pytest.mark.parametrize(
    ("bound", "own", "reached"),
    [
        ("0.0.0.0", "172.17.0.2", "172.17.0.2"),
        ("127.0.0.1", "172.17.0.2", None),
        ("0.0.0.0", "10.0.2.100", None),  # a rootless container, beyond the default route
        ("0.0.0.0", "10.244.7.9", None),  # routed to another node
    ],
)
def test_a_container_is_reached_only_at_an_address_on_this_host(tmp_path, bound, own, reached):
    proc = FakeProc(tmp_path)
    routes = [
        ("0.0.0.0", "0.0.0.0", "192.0.2.1"),
        ("172.17.0.0", "255.255.0.0", "0.0.0.0"),
        ("10.244.7.0", "255.255.255.0", "192.0.2.8"),
    ]
    proc.network("net", ["192.0.2.7", "172.17.0.1"], routes)
    proc.add(10, "vllm serve m")
    proc.network("10/net", [own])
    proc.listen(10, 8000, bound)
    (server,) = Discovery(Proc(proc.root), DiscoverySettings(), ()).census([]).servers
    assert server.address == (reached and (reached, 8000))


@pytest.mark.parametrize("same_address", [True, False])
async def test_an_engine_that_is_configured_and_discovered_counts_once(tmp_path, same_address):
    pages = {"/metrics": vllm_page(output=5, started=1)}
    with Pages(pages) as direct, Pages(pages) as published:
        FakeProc(tmp_path).add(10, f"vllm serve m --port {direct.port}", port=direct.port)
        engines = [{"url": (direct if same_address else published).url, "workload": "chat"}]
        async with HostSampler(agent_settings(tmp_path, engines=engines)) as host:
            for seq in (1, 2):
                pages["/metrics"] = vllm_page(output=5 + seq, started=1)
                sample = await host.sample("e", seq)
                assert [(w.name, w.output_tokens) for w in sample.workloads] == [("chat", 1)]


@pytest.mark.parametrize(("boot", "tokens"), [("first", 30), ("second", 0)])
async def test_a_new_agent_continues_the_counts_only_in_the_same_boot(tmp_path, boot, tokens):
    proc = FakeProc(tmp_path)
    (boot_file := proc.root / "sys/kernel/random/boot_id").parent.mkdir(parents=True)
    boot_file.write_text("first\n")
    with Pages({"/metrics": vllm_page(output=100)}) as site:
        proc.add(10, f"vllm serve m --port {site.port}", port=site.port)
        async with HostSampler(agent_settings(tmp_path)) as host:
            before, saved = await host.sample("a", 1), msgspec.json.encode(host.state())
        site.pages["/metrics"] = vllm_page(output=130)
        boot_file.write_text(boot)
        async with HostSampler(
            agent_settings(tmp_path), msgspec.json.decode(saved, type=HostState)
        ) as host:
            after = await host.sample("b", 1)
    assert (after.workloads[0].output_tokens, after.boot) == (tokens, boot)
    assert after.start_ms == before.end_ms if tokens else after.start_ms >= before.end_ms


async def test_tokens_flow_while_reading_proc_hangs(tmp_path):
    proc = FakeProc(tmp_path)
    with Pages({"/metrics": vllm_page()}) as site:
        proc.add(10, f"vllm serve m --port {site.port}", port=site.port)
        async with HostSampler(agent_settings(tmp_path, interval=4)) as host:
            (proc.root / "11").mkdir()
            os.mkfifo(stuck := proc.root / "11/cmdline")
            site.pages["/metrics"] = vllm_page(output=4)
            sample = await host.sample("e", 1)
            stuck.write_bytes(b"")
    assert (sample.workloads[0].output_tokens, list(sample.problems)) == (4, ["discovery"])


async def test_a_frontend_takes_its_workers_spelling_of_the_model(tmp_path):
    """https://github.com/ai-dynamo/dynamo/pull/9799"""
    front = {"/metrics": 'dynamo_frontend_output_tokens_total{model="qwen/qwen3"} 1'}
    with Pages(front) as frontend, Pages({"/metrics": vllm_page(model="Qwen/Qwen3")}) as worker:
        engines = [{"url": frontend.url}, {"url": worker.url}]
        sample = await sample_once(agent_settings(tmp_path, engines=engines), 0)
    assert [(w.name, w.model, w.role) for w in sample.workloads] == [
        ("Qwen/Qwen3", "Qwen/Qwen3", "frontend"),
        ("Qwen/Qwen3", "Qwen/Qwen3", ""),
    ]
