"""A pod and a Slurm job that hold GPUs and run nothing, from the schedulers to the commands."""

import json
from contextlib import ExitStack

from pytest import approx

from tests.agent.support import FakeProc, agent_values
from tests.support.nvml import H100_IDLE, Nvml
from tests.support.processes import FLEETCTL, Process, fleetctl_json, free_port, wait_for

PRICES = "accelerator,price,per\nH100-SXM,3600,device-hour\n"  # one for each second
RULES = "rules:\n  - {name: HeldButIdle, kind: held_idle, window: 4s, every: 1s}\n"


def agent(folder, broker, env, **values):
    devices = {"sources": ["nvidia"], "deadline": 30}
    values = agent_values(folder, interval=1, mqtt={"url": broker.url}, devices=devices, **values)
    env = env | {
        f"FLEET_{k.upper()}": v if isinstance(v, str) else json.dumps(v) for k, v in values.items()
    }
    (config := folder / "agent.toml").touch()
    return Process([*FLEETCTL, "agent", "run", "-c", config], folder / "log", env=env)


def test_each_is_charged_alerted_on_and_listed(tmp_path, mosquitto, node, slurm):
    (tmp_path / "prices.csv").write_text(PRICES)
    (tmp_path / "rules.yaml").write_text(RULES)
    (config := tmp_path / "collector.toml").write_text(f"""
        state_dir = "state"
        listen = "127.0.0.1:{free_port()}"
        prices = "prices.csv"
        rules = "rules.yaml"
        mqtt.url = "{mosquitto.url}"
    """)
    one, two = (Nvml(tmp_path / name, 4, H100_IDLE) for name in ("one", "two"))
    parent = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "notebook", "uid": "1"}
    pod = node.run("notebook-0", one.gpus[0].id, labels={"team": "lab"}, ownerReferences=[parent])
    job = slurm.submit("--gres=gpu:3", "-J", "train", "-A", "search")
    kubernetes = {
        "kubernetes": node.settings | {"pod_labels": ["team"]},
        "workloads": [{"pod": "notebook-*", "workload": "research"}],
    }
    on_slurm = slurm.agent_env(two, FakeProc(tmp_path / "two").root)
    by_account = [{"account": "search", "team": "ranking"}]

    def alerts():
        found = fleetctl_json("alerts", "-c", config)["alerts"]
        return len(found) == 2 and {alert["labels"]["team"]: alert for alert in found}

    with ExitStack() as stack:
        collector = Process([*FLEETCTL, "collector", "run", "-c", config], tmp_path / "log")
        stack.enter_context(collector)
        stack.enter_context(agent(tmp_path / "one", mosquitto, one.env, host="one", **kubernetes))
        stack.enter_context(
            agent(tmp_path / "two", mosquitto, on_slurm, host="two", workloads=by_account)
        )
        wait_for((tmp_path / "state/alerts.db").exists, "the collector")
        firing = wait_for(alerts, "both alerts", timeout=120)

    assert "Pod notebook-0 of StatefulSet notebook" in firing["lab"]["summary"]
    assert f"--namespace={node.name} scale statefulset/notebook --replicas=0" in str(firing["lab"])
    assert f"Slurm job {job} (train)" in firing["ranking"]["summary"]
    assert f"scancel {job}" in str(firing["ranking"])

    rows = fleetctl_json("report", "-c", config, "--by", "host,team")["rows"]
    cost = {(row["host"], row["team"]): row for row in rows}
    listed = {each["id"]: each for each in fleetctl_json("jobs", "-c", config)["jobs"]}
    assert listed.keys() == {pod["metadata"]["uid"], job}
    for host, team, held, key in (
        ("one", "lab", 1, pod["metadata"]["uid"]),
        ("two", "ranking", 3, job),
    ):
        theirs, nobodys = cost[host, team], cost[host, "unassigned"]
        assert theirs["allocated_idle_cost"] == approx(theirs["cost"])
        assert listed[key]["cost"] == approx(theirs["cost"])
        assert theirs["cost"] > 4 * held
        assert nobodys["unallocated_cost"] == approx(theirs["cost"] * (4 - held) / held)
