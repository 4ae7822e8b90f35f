"""The systemd unit, Kubernetes pod or Slurm job that a process belongs to."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from fleet_agent.attribution.procfs import Proc
from fleet_agent.settings import WorkloadRule
from fleet_core.labels import fold_labels
from fleet_core.messages import Holder, Workload
from fleet_core.metrics.labels import workload_of_pod
from fleet_core.slurm import without_run

_POD = re.compile(r"kubepods.*[/-]pod([0-9a-f_-]{32,36})")
_SLURM = re.compile(r"slurm.*?/job_(\d+)|slurmstepd\.scope/(?!system\b)(\w+)")
_USER = re.compile(r"/user-(\d+)\.slice")
_CONTAINER = re.compile(r"(docker|libpod|nerdctl|containerd|crio)[-/][0-9a-f]{12,}")


@dataclass(frozen=True)
class Owner:
    """Who runs a process. `name` is the same for every run and replica."""

    name: str
    label: str
    # A login session holds unrelated programs; a service, pod or job holds the parts of one.
    cohesive: bool = True
    unit: str = ""
    pod: str = ""
    namespace: str = ""
    job: str = ""
    account: str = ""
    user: str = ""
    unnamed: bool = False  # a pod or job whose name could not be read
    id: str = ""  # a pod's UID or a job's number
    # What only a scheduler knows.
    team: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    address: str = ""
    holder: Holder | None = None


def find_owner(proc: Proc, pid: int, pod_logs: Path) -> Owner | None:
    """Return a process's owner, or None if its control group shows none."""
    cgroup = proc.cgroup(pid)
    if match := _POD.search(cgroup):
        return _pod(match[1].replace("_", "-"), proc.environment(pid), pod_logs)
    if match := _SLURM.search(cgroup):
        variables = proc.environment(pid)
        job, account = variables.get("SLURM_JOB_NAME", ""), variables.get("SLURM_JOB_ACCOUNT", "")
        number = match[1] or variables.get("SLURM_JOB_ID") or match[2]
        name = without_run(job) or "slurm"
        user = variables.get("SLURM_JOB_USER", "")
        return Owner(
            name, f"slurm:{number}", job=job, account=account, user=user, unnamed=not job, id=number
        )
    units = [part for part in cgroup.split("/") if part.endswith((".service", ".scope"))]
    unit = units[-1] if units else ""
    if match := _CONTAINER.search(cgroup):
        return Owner(match[1], f"container:{match[0][len(match[1]) + 1 :][:12]}", unit=unit)
    if (match := _USER.search(cgroup)) and not unit.endswith(".service"):
        return Owner(f"user-{match[1]}", f"unit:{unit}", cohesive=False, unit=unit)
    if not unit:
        return None
    name = without_run(unit.rpartition(".")[0]) or unit
    return Owner(name, f"unit:{unit}", cohesive=unit != "init.scope", unit=unit)


def _pod(uid: str, variables: Mapping[str, str], pod_logs: Path) -> Owner:
    try:
        namespace, pod, _ = next(pod_logs.glob(f"*_*_{uid}")).name.split("_", 2)
    except (OSError, StopIteration):
        namespace, pod = (
            variables.get("POD_NAMESPACE", ""),
            variables.get("POD_NAME") or variables.get("HOSTNAME", ""),
        )
    label = "pod:" + "/".join(filter(None, (namespace, pod or uid)))
    return Owner(workload_of_pod(pod), label, pod=pod, namespace=namespace, unnamed=not pod, id=uid)


def matching_rule(
    rules: Iterable[WorkloadRule], owner: Owner | None, model: str
) -> WorkloadRule | None:
    """Return the first rule whose patterns all match. Letter case is ignored."""

    def matches(key: str, pattern: str) -> bool:
        value: str = model if key == "model" else getattr(owner, key, "")
        spellings = (value, value.removesuffix(".service")) if value else ()
        return any(fnmatchcase(each.casefold(), pattern.casefold()) for each in spellings)

    return next((r for r in rules if all(matches(*item) for item in r.patterns.items())), None)


def name_workload(workload: Workload, owner: Owner | None, rules: Iterable[WorkloadRule]) -> None:
    """Fill in what `workload` lacks: from a rule, else from its model, else from its owner.

    A pod that holds devices has its controller's name before its model's. The halves of a split
    deployment have a controller each, and keep the name that joins them.
    """
    if rule := matching_rule(rules, owner, workload.model):
        workload.name = workload.name or rule.workload
        workload.team = workload.team or rule.team
        workload.purpose = rule.purpose or workload.purpose
        workload.labels = rule.labels | workload.labels
    if owner:
        found = {"namespace": owner.namespace, "job": without_run(owner.job), "user": owner.user}
        found |= {"account": owner.account, **dict(owner.labels)}
        workload.labels = dict(fold_labels(found)) | workload.labels
        workload.team, workload.holder = workload.team or owner.team, owner.holder
        if owner.holder and owner.pod and not workload.role:
            workload.name = workload.name or owner.name
    workload.owner = owner.label if owner else ""
    workload.name = (
        workload.name or workload.model or (owner and owner.name) or workload.engine or "engine"
    )
