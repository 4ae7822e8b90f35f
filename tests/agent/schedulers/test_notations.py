"""Slurm's notations, and controllers that a bare control plane does not run."""

import json

import pytest

from fleet_agent.schedulers.gres import device_files, fractions, read_gres
from fleet_agent.schedulers.pods import read_pod
from fleet_core.slurm import expand


@pytest.mark.parametrize(
    ("text", "held"),
    [
        ("gpu:h100:3(IDX:0,2-3)", {0: 1, 2: 1, 3: 1}),
        ("gpu(IDX:1)", {1: 1}),
        ("gpu:(null):1(IDX:1),nic:1(IDX:0)", {1: 1}),
        ("gpu:a100:1(IDX:0),gpu:a100_3g.20gb:1(IDX:2)", {0: 1, 2: 1}),
        ("gpu:0(IDX:N/A),shard:0", {}),
        ("shard:3(IDX:2)", {2: 0.75}),
        ("mps:50(IDX:1)", {1: 0.5}),
        # As sinfo's manual shows it.
        ("gpu:1(IDX:0),shard:8(-/5,5/5,3/5,0/5)", {0: 1, 1: 1, 2: 0.6}),
    ],
)
def test_gres_strings_give_each_gpus_fraction(text, held):
    assert fractions(text, {"gpu": 4, "shard": 16, "mps": 400}) == held


def test_a_nodes_gres_are_counted():
    found = read_gres("gpu:h100:4(S:0,1),gpu:1g.10gb:7(S:1),gpumem:80G,shard:h100:1K(S:0-1)")
    assert [each[:2] for each in found] == [("gpu", 4), ("gpu", 7), ("shard", 1024)]


def test_host_lists_keep_their_zeros():
    assert list(expand("r[1-2]g[09-10],login")) == ["r1g09", "r1g10", "r2g09", "r2g10", "login"]


@pytest.mark.parametrize(
    ("conf", "names"),
    [
        (
            "Name=gpu File=/dev/nvidia[2-3]\nname=gpu file=/dev/nvidia0 # x",
            "nvidia2 nvidia3 nvidia0",
        ),
        ("NodeName=g[1-2] Name=gpu File=/dev/accel1\nNodeName=g3 Name=gpu File=/dev/accel0", "1"),
        ("Name=gpu File=/dev/dri/renderD[128,136]\nName=shard Count=8", "renderD128 renderD136"),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-1]", ""),
    ],
)
def test_gres_conf_gives_the_order_of_the_gpus(conf, names):
    assert device_files(conf, "g2") == names.split()


@pytest.mark.parametrize(
    ("parent", "labels", "kind", "name", "job"),
    [
        ("Job/js-workers-0", {"jobset.sigs.k8s.io/jobset-name": "js"}, "JobSet", "js", "js"),
        (
            "StatefulSet/v-0",
            {"leaderworkerset.sigs.k8s.io/name": "v"},
            "LeaderWorkerSet",
            "v",
            None,
        ),
        ("RayCluster/ray-2", {"ray.io/cluster": "ray-2"}, "RayCluster", "ray-2", None),
        ("PyTorchJob/bert", {}, "PyTorchJob", "bert", "bert"),
        ("Job/train-20261225", {}, "Job", "train-20261225", "train"),
        ("Job/sweep-x2x4z", {}, "Job", "sweep-x2x4z", "sweep"),
        ("Job/llama-3-29000000", {}, "CronJob", "llama-3", "llama-3"),
        ("ReplicaSet/llama-3", {}, "ReplicaSet", "llama-3", None),
        ("Node/gpu-01", {}, "", "own-name", None),
    ],
)
def test_a_pod_has_its_controllers_name(parent, labels, kind, name, job):
    reference = dict(zip(("kind", "name"), parent.split("/"), strict=True))
    metadata = {"name": "own-name", "namespace": "a", "uid": "u", "labels": labels}
    metadata |= {"ownerReferences": [reference]}
    owner = read_pod(json.dumps({"metadata": metadata}), {}).owner
    assert (owner.holder.kind, owner.name, dict(owner.labels).get("job")) == (kind, name, job)
    assert owner.holder.controller == {"CronJob": "llama-3-29000000", "": ""}.get(kind, name)
