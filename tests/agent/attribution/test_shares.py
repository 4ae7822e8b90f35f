"""Who gets each device, from the NVML double's processes and a stand-in /proc."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_agent.attribution.owners import Owner
from fleet_agent.attribution.shares import Attribution
from fleet_agent.devices.records import Occupant
from fleet_agent.engines.discovery import Lineage
from fleet_core.messages import Device
from tests.agent.support import owners
from tests.support.nvml import GPU_IS_LOST

SESSION = "/user.slice/user-1000.slice/session-7.scope"


async def test_two_engines_in_one_session_get_their_own_devices_and_not_a_notebooks(host):
    for gpu, model in enumerate("ab"):
        host.engine(model, pid := 100 * (gpu + 1), cgroup=SESSION)
        host.proc.add(pid + 1, "VLLM::EngineCore", parent=pid, cgroup=SESSION)
        host.proc.add(pid + 2, "VLLM::Worker", parent=pid + 1, cgroup=SESSION)
        host.hold(gpu, (pid + 2, 1000))
    host.proc.add(300, "jupyter", cgroup=SESSION)
    host.hold(1, (202, 3000), (300, 1000))
    assert await host.owners() == [{"a": 1}, {"b": 0.75, "user-1000": 0.25}, {}]
    assert host.sample.problems == {}


async def test_workers_that_are_no_descendants_join_their_engine_by_control_group(host):
    host.engine("a", 100, cgroup="/system.slice/ray.service")
    host.proc.add(200, "ray::Worker", cgroup="/system.slice/ray.service")
    host.proc.add(300, "vllm serve big --headless", cgroup="/system.slice/other.service")
    host.hold(0, (200, 1000))
    host.hold(1, (300, 1000))
    assert await host.owners() == [{"a": 1}, {"big": 1}, {}]
    assert (host.sample.workloads[0].owner, host.sample.problems) == ("unit:ray.service", {})


async def test_a_configured_engine_owns_the_hosts_devices_less_those_that_a_rule_gives_away(host):
    host.proc.add(
        300, cgroup="/system.slice/slurmstepd.scope/job_7", env={"SLURM_JOB_ACCOUNT": "Bio"}
    )
    host.hold(0, (200, 1000))
    host.hold(2, (300, 1000))
    rules = [
        {"account": "bio", "workload": "folding", "team": "science", "purpose": "training"},
        {"model": "a*", "team": "search"},
    ]
    found = await host.owners(engines=[{"url": host.engine("a")}], workloads=rules)
    assert found == [{"a": 1}, {"a": 1}, {"folding": 1}]
    assert [(w.team, w.purpose, w.owner) for w in host.sample.workloads] == [
        ("search", "inference", ""),
        ("science", "training", "slurm:7"),
    ]


async def test_configured_engines_with_their_own_launchers_are_placed_by_their_sockets(host):
    engines = []
    for gpu, model in enumerate("ab"):
        engines.append({"url": host.engine(model, pid := 100 * (gpu + 1), "python app.py", env={})})
        host.proc.add(pid + 1, parent=pid)
        host.hold(gpu, (pid + 1, 1000))
    assert await host.owners(engines=engines) == [{"a": 1}, {"b": 1}, {}]


async def test_device_lists_are_obeyed_and_checked(host):
    engines = [
        {"url": host.engine("a"), "devices": [0, 1]},
        {"url": host.engine("b"), "devices": [host.nvml.gpus[1].id, 9]},
        {"url": host.engine("c"), "devices": []},
    ]
    assert await host.owners(engines=engines) == [{"a": 1}, {"a": 0.5, "b": 0.5}, {}]
    assert "no device 9" in str(host.sample.problems)


async def test_mig_slices_are_shares_of_one_card(host):
    for pid, name in ((100, "one"), (200, "two")):
        host.proc.add(pid, cgroup=f"/system.slice/{name}.service")
    slices = [(1, 3, 40_000, 9, 80), (2, 1, 10_000, 9, 20), (3, 3, 30_000, 0, 0)]
    host.nvml.gpus[0].set(slices=slices, processes=[(100, 9, 0), (200, 9, 1)])
    assert (await host.owners())[0] == pytest.approx({"one": 3 / 7, "two": 1 / 7})


async def test_a_process_that_cannot_be_seen_leaves_its_share_unassigned_and_is_reported(host):
    host.proc.add(100, cgroup="/system.slice/one.service")
    host.hold(0, (100, None), (200, 5))
    assert (await host.owners())[0] == {"one": 0.5}
    assert "PID namespace" in host.sample.problems["attribution"]


async def test_a_lost_device_stays_with_its_owner_while_that_lives(host):
    host.proc.add(100, cgroup="/system.slice/one.service")
    host.hold(0, (100, 5))
    async with host.sampler() as sampler:
        await sampler.sample("e", 1)
        host.nvml.gpus[0].set(error=GPU_IS_LOST)
        sample = await sampler.sample("e", 2)
        assert (sample.devices[0].status, owners(sample)[0]) == ("lost", {"one": 1})
        host.proc.remove(100)
        sample = await sampler.sample("e", 3)
        assert (owners(sample)[0], sample.problems.get("attribution")) == ({}, None)


@given(st.lists(st.tuples(st.integers(0, 4), st.none() | st.integers(0, 10**11)), min_size=1))
def test_the_shares_of_a_held_device_add_up_to_one(held):
    lineages = {pid: Lineage((), "/", Owner(str(pid % 3), str(pid % 3))) for pid in range(5)}
    device = Device("a", 0, "gpu")
    Attribution({}, {"a": [Occupant(*each) for each in held]}, lineages, ()).assign([device])
    assert sum(owner.share for owner in device.owners) == pytest.approx(1)
    assert len(device.owners) == len({pid % 3 for pid, _ in held})
