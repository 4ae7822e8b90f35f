"""The agent against a real Slurm, whose four GPUs are those of the NVML double."""

import getpass
import re
import time
from collections import Counter

import msgspec
import pytest

from fleet_agent.host import HostState
from fleet_cost.jobs import Job
from fleet_rules.kinds.held_idle import free_command
from tests.agent.support import Host, owners, sample_until, vllm_page
from tests.support.pages import Pages


@pytest.fixture
def host(tmp_path, monkeypatch, slurm):
    with Host(tmp_path, gpus=4) as host:
        for name, value in slurm.agent_env(host.nvml, host.proc.root).items():
            monkeypatch.setenv(name, value)
        yield host


def requests(slurm):
    """Return how many of each kind of question slurmctld has answered."""
    counts = re.findall(r"REQUEST_(\w+_INFO\w*) .*count:(\d+)", slurm.run("sdiag"))
    return Counter({kind: int(count) for kind, count in counts})


async def test_jobs_pay_for_gpus_and_shards_while_they_hold_them(host, slurm):
    comment = "--comment=paper deadline, fleetctl/exempt-until=2031-02-01"
    train = slurm.submit("--gres=gpu:2", "-J", "train-20261225", "-A", "search", comment)
    slurm.submit("--gres=shard:3", "-J", "notebook", "--comment=fleetctl/exempt-until=soon")
    slurm.submit("-J", "no-gpu")
    for gpu in host.nvml.gpus:
        gpu.set(utilization=0)
    async with host.sampler(workloads=[{"account": "search", "team": "ranking"}]) as sampler:
        sample = await sample_until(sampler, lambda s: "slurm" not in s.problems)
        assert owners(sample) == [{"train": 1}, {"train": 1}, {"notebook": 0.75}, {}]
        job, notebook = sample.workloads
        assert (job.team, job.holder.id, job.holder.name) == ("ranking", train, "train-20261225")
        assert job.labels == {"job": "train", "user": getpass.getuser(), "account": "search"}
        assert job.holder.started_ms / 1000 == pytest.approx(time.time(), abs=120)
        assert (job.holder.exempt_until_ms, notebook.holder.exempt_until_ms) == (
            1927670400000,
            None,
        )
        assert "is not a date" in sample.problems["limits of exemptions"]
        before = requests(slurm)
        slurm.run("scancel", train)
        await sample_until(sampler, lambda s: owners(s)[0] == {})
        slurm.run("sbatch", "--gres=gpu:1", "--array=1-2", "-J", "sweep", "--wrap", "sleep 600")
        sample = await sample_until(sampler, lambda s: owners(s)[:2] == [{"sweep": 1}] * 2)
    assert len({w.holder.id for w in sample.workloads}) == 3
    assert sorted(w.holder.alias.partition("_")[2] for w in sample.workloads) == ["", "1", "2"]
    asked = requests(slurm) - before
    assert (asked["JOB_INFO"], asked["NODE_INFO"]) == (0, 2)  # of the whole cluster


async def test_the_printed_command_cancels_one_task_of_an_array(host, slurm):
    array = slurm.submit("--gres=gpu:1", "--array=1-2")
    async with host.sampler() as sampler:
        sample = await sample_until(
            sampler, lambda s: sum(bool(w.holder) for w in s.workloads) == 2
        )
    (last,) = (w.holder for w in sample.workloads if w.holder.id == array)
    slurm.run(*free_command([Job("slurm", last.id, alias=last.alias)], 1).split())
    assert slurm.run("squeue", "-h", "--states=running", "-o%i").split() == [f"{array}_1"]


async def test_a_steady_node_is_asked_about_alone(host, slurm):
    slurm.submit("--exclusive", "-J", "whole")
    async with host.sampler(slurm={"every": 1}) as sampler:
        await sample_until(sampler, lambda s: owners(s) == [{"whole": 1}] * 4)
        before = requests(slurm)
        await sample_until(sampler, lambda _: (requests(slurm) - before)["JOB_INFO_SINGLE"])
    asked = requests(slurm) - before
    assert (asked["JOB_INFO"], asked["NODE_INFO"], asked["JOB_INFO_SINGLE"]) == (0, 0, 1)


async def test_a_job_with_no_step_on_the_node_is_found(host, slurm):
    (host.proc.root / "net/unix").unlink()  # as on the second node of a batch job
    async with host.sampler(slurm={"every": 1, "devices": [3, 2, 1, 0]}) as sampler:
        slurm.submit("--gres=gpu:1", "-J", "reserved")
        await sample_until(sampler, lambda s: owners(s) == [{}, {}, {}, {"reserved": 1}])
        slurm.cancel_all()
        await sample_until(sampler, lambda s: not s.workloads)


async def test_a_name_or_a_comment_that_looks_like_a_field_stays_text(host, slurm):
    fields = "\n   UserId=other(7)\n   JOB_GRES=gpu:1\n     Nodes={} Mem=0 GRES=gpu:1(IDX:3)\n"
    fields = fields.format(slurm.node)
    slurm.submit("--gres=gpu:1", "-J", f"é {fields}", "--comment", fields)
    async with host.sampler() as sampler:
        sample = await sample_until(sampler, lambda s: "slurm" not in s.problems)
    assert [bool(each) for each in owners(sample)] == [True, False, False, False]
    assert sample.workloads[0].labels["user"] == getpass.getuser()


async def test_an_engine_in_a_job_is_that_job(host, slurm):
    job = slurm.submit("--gres=gpu:2", "-J", "serve")
    site = host.enter_context(Pages({"/metrics": vllm_page(model="llama")}))
    cgroup = f"/system.slice/slurmstepd.scope/job_{job}/step_batch"
    host.proc.add(100, f"vllm serve --port {site.port}", port=site.port, cgroup=cgroup)
    async with host.sampler() as sampler:
        sample = await sample_until(sampler, lambda s: "slurm" not in s.problems)
    assert owners(sample) == [{"llama": 1}, {"llama": 1}, {}, {}]
    assert [(w.holder.id, w.labels["job"]) for w in sample.workloads] == [(job, "serve")]


async def test_a_drained_node_says_so(host, slurm):
    async with host.sampler(slurm={"every": 1}) as sampler:
        slurm.run("scontrol", "update", f"NodeName={slurm.node}", "State=DRAIN", "Reason=repair")
        try:
            await sample_until(sampler, lambda s: s.drained)
        finally:
            slurm.run("scontrol", "update", f"NodeName={slurm.node}", "State=RESUME")
        await sample_until(sampler, lambda s: not s.drained)


async def test_a_wrong_node_name_is_named(host):
    async with host.sampler(slurm={"node": "elsewhere"}) as sampler:
        await sample_until(sampler, lambda s: "set slurm.node" in s.problems["slurm"])


async def test_holders_outlast_slurmctld_and_a_restart_without_it(host, slurm):
    slurm.submit("--gres=gpu:1", "-J", "train")
    held = [{"train": 1}, {}, {}, {}]
    host.values = {"slurm": {"every": 1}}
    async with host.sampler() as sampler:
        await sample_until(sampler, lambda s: owners(s) == held)
        slurm.controller.stop()
        try:
            sample = await sample_until(sampler, lambda s: "slurm" in s.problems)
            assert (owners(sample), "slurmctld" in sample.problems["slurm"]) == (held, True)
            saved = msgspec.json.decode(msgspec.json.encode(sampler.state()), type=HostState)
            async with host.sampler(saved) as again:
                assert owners(await again.sample("e", 1)) == held
            assert await host.owners() == [{"unknown": 1}] * 4
        finally:
            slurm.controller.start()
        assert owners(await sample_until(sampler, lambda s: not s.problems)) == held
