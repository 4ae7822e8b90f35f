import pytest

from fleet_agent.attribution.owners import Owner, find_owner, name_workload
from fleet_agent.attribution.procfs import Proc
from fleet_agent.settings import WorkloadRule
from fleet_core.messages import Workload
from tests.agent.support import FakeProc

UID = "0f3c1a52-77de-4c0b-9a41-5be2c8d90e11"
SLICE = (
    f"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UID.replace('-', '_')}.slice"
)
POD = f"{SLICE}/cri-containerd-{'ab' * 32}.scope"
STEPD = "/system.slice/slurmstepd.scope"


def owner_of(folder, cgroup, env=None):
    (proc := FakeProc(folder)).add(10, cgroup=cgroup, env=env)
    owner = find_owner(Proc(proc.root), 10, folder / "pods")
    return owner and (owner.name, owner.label)


@pytest.mark.parametrize(
    ("cgroup", "env", "name", "label"),
    [
        ("/system.slice/llama-70b.service", None, "llama-70b", "unit:llama-70b.service"),
        (
            "/system.slice/system-train.slice/train@42.service",
            None,
            "train",
            "unit:train@42.service",
        ),
        ("/system.slice/run-u17.service", None, "run", "unit:run-u17.service"),
        ("/user.slice/user-1000.slice/session-7.scope", None, "user-1000", "unit:session-7.scope"),
        (f"/system.slice/docker-{'ab' * 32}.scope", None, "docker", "container:abababababab"),
        (f"/docker/{'ab' * 32}", None, "docker", "container:abababababab"),
        (POD, None, "pod", f"pod:{UID}"),
        (POD, {"HOSTNAME": "chat-7d9f8b6c5d-x2x4z"}, "chat", "pod:chat-7d9f8b6c5d-x2x4z"),
        (
            f"/kubepods/besteffort/pod{UID}/ab",
            {"HOSTNAME": "tune-worker-3"},
            "tune",
            "pod:tune-worker-3",
        ),
        (POD, {"HOSTNAME": "index-0-b7kq2"}, "index", "pod:index-0-b7kq2"),
        (POD, {"HOSTNAME": "llama-3-7d9f8b6c5d-x2x4z"}, "llama-3", "pod:llama-3-7d9f8b6c5d-x2x4z"),
        (POD, {"HOSTNAME": "llama-4-0"}, "llama-4", "pod:llama-4-0"),
        (POD, {"HOSTNAME": "nightly-29456789-b7kq2"}, "nightly", "pod:nightly-29456789-b7kq2"),
        (POD, {"HOSTNAME": "image-model"}, "image-model", "pod:image-model"),
        ("/slurm/uid_1000/job_77/step_0", None, "slurm", "slurm:77"),
        (f"{STEPD}/job_77/step_0/user", {"SLURM_JOB_NAME": "sweep-20260101"}, "sweep", "slurm:77"),
        (f"{STEPD}/s8FXM671P7DM00/step_0", {"SLURM_JOB_ID": "78"}, "slurm", "slurm:78"),
    ],
)
def test_names_are_stable_and_labels_exact(tmp_path, cgroup, env, name, label):
    assert owner_of(tmp_path, cgroup, env) == (name, label)


def test_the_kubelets_logs_name_a_pod_that_has_the_hosts_network(tmp_path):
    (tmp_path / "pods" / f"search_chat-0_{UID}").mkdir(parents=True)
    assert owner_of(tmp_path, POD, {"HOSTNAME": "node-1"}) == ("chat", "pod:search/chat-0")


def test_the_root_group_is_nobody(tmp_path):
    assert owner_of(tmp_path, "/") is None


def test_an_engines_labels_beat_a_rules_which_beat_what_was_found():
    rule = WorkloadRule(namespace="prod", labels={"project": "rule", "job": "rule"})
    workload = Workload("chat", labels={"project": "engine"})
    name_workload(workload, Owner("chat", "pod:chat", namespace="prod", job="train"), [rule])
    assert workload.labels == {"project": "engine", "job": "rule", "namespace": "prod"}
