"""The Slurm jobs that hold this node's GPUs.

`squeue --nodelist` makes slurmctld send every job of the cluster, so it is the last resort. Jobs
are noticed by their steps' sockets on this node, and then asked about one by one.
"""

import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fleet_agent import programs
from fleet_agent.attribution.owners import Owner
from fleet_agent.attribution.procfs import Proc
from fleet_agent.devices.records import DevicePart
from fleet_agent.devices.sysfs import read_text
from fleet_agent.schedulers.allocations import (
    EXEMPTION,
    Allocation,
    Grant,
    Poller,
    SchedulerError,
    View,
    read_exemption,
)
from fleet_agent.schedulers.gres import device_files, fractions, read_gres
from fleet_agent.settings import AgentSettings
from fleet_core.messages import MAX_LABEL_LENGTH, Holder
from fleet_core.slurm import expand, without_run

_TIMEOUT_SECONDS = 30
_POLLS_BETWEEN_REVIEWS = 5
_HOLDING = ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING")
_FIELDS = (
    *("JobID", "State", "Name", "UserName", "Account", "StartTime", "OverSubscribe"),
    *("JobArrayID", "Comment", "admin_comment"),
    *(f"tres-per-{each}" for each in ("node", "job", "task", "socket")),
)
_GRES_LINES = re.compile(r"\n   JOB_GRES=.*((?:\n {5}Nodes=.*)*)")
_HIDDEN = (
    "GPUs are held by jobs that the agent may not see; with PrivateData=jobs, "
    "make its user a Slurm operator"
)


class _QueuedJob(NamedTuple):
    id: str
    name: str
    user: str
    account: str
    started_ms: int | None
    shares: str  # whether other jobs may use its nodes
    alias: str
    comments: str
    tres: list[str]  # what it asked for


class Slurm:
    """Asks slurmctld about this node, and about each job on it."""

    def __init__(self, settings: AgentSettings, period: float, saved: View) -> None:
        self._settings = settings.slurm
        self._node = settings.slurm.node
        self._proc = Proc(settings.devices.proc_root)
        self._view = saved
        self._holders = {each.owner.id: each for each in saved.allocations}
        self._asked_at: dict[str, float] = {}
        self._local: set[str] = set()
        self._totals: dict[str, int] = {}
        self._names: list[str] = []  # of the node's GPUs
        self._poll_at = self._list_at = 0.0
        self._listed = ""  # the state of the node when its jobs were last listed
        self._unexplained = 0  # polls in a row
        self.pollers = [Poller("slurm", self._ask, period, settings.slurm.every)]

    def view(self, parts: Mapping[str, Sequence[DevicePart]]) -> View:
        """Return what slurmctld last said."""
        return self._view

    def describe(self, owner: Owner) -> Owner | None:
        """Only holders are known."""
        return None

    def _ask(self) -> None:
        now, every = time.monotonic(), self._settings.every
        socket = rf"/{re.escape(self._node)}_(\d+)\.\d+"
        local = set(re.findall(socket, self._proc.read("net/unix")))
        due = now >= self._poll_at
        node = self._read_node() if due else None
        came, went = local - self._local, self._local - local
        stale = (came - self._holders.keys()) | (went & self._holders.keys())
        if due or stale:  # nothing on this node tells when a job without a step ends
            stale |= self._holders.keys() - local
        if due:
            oldest = now - every * _POLLS_BETWEEN_REVIEWS
            stale |= {job for job in self._holders if self._asked_at.get(job, oldest) <= oldest}
        self._read_jobs(stale if self._names else set(), now)
        self._local, drained = local, self._view.drained
        if node:
            state, used, cpus = node
            drained = bool(re.search("drain|maint", state))
            self._find_others(used, cpus, now)
            self._poll_at = now + every
        self._view = View(tuple(self._holders.values()), self._unexplained < 2, drained)
        if not self._view.complete:
            raise SchedulerError(_HIDDEN)

    def _read_node(self) -> tuple[str, str, str]:
        """Learn the node's GPUs, and return its state, its GRES in use and its CPUs in use."""
        fields = "--Format=StateLong:|,Gres:|,GresUsed:|,CPUsState:|"
        rows = _run("sinfo", "--all", "--noheader", "--Node", f"--nodes={self._node}", fields)
        if not rows and (self._settings.enabled or "node" in self._settings.model_fields_set):
            raise SchedulerError(f"Slurm has no node {self._node}; set slurm.node")
        state, gres, used, cpus, *_ = (rows or "|||").split("|")
        self._totals = Counter()
        for each in read_gres(gres):
            self._totals[each.name] += each.amount
        count, folder = self._totals["gpu"], self._settings.folder
        files = device_files(read_text(str(folder), "gres.conf"), self._node) if folder else []
        chosen = list(map(str, self._settings.devices)) or (files if len(files) == count else [])
        self._names = chosen + [f"GPU {at} of {count}" for at in range(len(chosen), count)]
        return state, used, cpus

    def _find_others(self, used: str, cpus: str, now: float) -> None:
        """Look for jobs that hold GPUs here and have started no step."""
        state = f"{used} {cpus} {sorted(self._holders)}"
        # Before 23.11 a node does not tell how many of a GPU's shards are held.
        shared = any(each.name != "gpu" and each.amount for each in read_gres(used))
        if state != self._listed and (self._missing(used) or (shared and now >= self._list_at)):
            jobs = _run("squeue", "--all", "--noheader", f"--nodelist={self._node}", "-OJobID")
            self._read_jobs(set(jobs.split()) - self._holders.keys(), now, suspect=True)
            self._listed = f"{used} {cpus} {sorted(self._holders)}"
            self._list_at = now + self._settings.every * _POLLS_BETWEEN_REVIEWS
        self._unexplained = self._unexplained + 1 if self._missing(used) else 0

    def _missing(self, used: str) -> bool:
        known = {grant.name for each in self._holders.values() for grant in each.grants}
        return any(grant.name not in known for grant in self._grants(used))

    def _grants(self, gres: str) -> tuple[Grant, ...]:
        held = fractions(gres, self._totals).items()
        return tuple(Grant(self._names[at], part) for at, part in held if at < len(self._names))

    def _read_jobs(self, jobs: set[str], now: float, *, suspect: bool = False) -> None:
        for number in sorted(jobs):
            job = _describe(number)
            if job and (grants := self._held_by(job, suspect)):
                self._holders[number], self._asked_at[number] = _allocation(job, grants), now
            else:
                self._holders.pop(number, None)
                self._asked_at.pop(number, None)

    def _held_by(self, job: _QueuedJob, suspect: bool) -> tuple[Grant, ...]:
        """Return a job's GPUs here. Details make slurmctld send every node, so they are kept."""
        known = self._holders.get(job.id)
        if known and job.id in self._asked_at and _same_run(known, job):
            return known.grants
        # An exclusive job has every GPU without asking for one.
        if not (
            known or suspect or job.shares == "NO" or re.search("gpu|shard|mps", "".join(job.tres))
        ):
            return ()
        text = _run("scontrol", "--details", "show", "job", job.id)
        text = "\n\n" + text.replace(f" JobName={job.name}\n", " \n")  # it may imitate the rest
        block = _GRES_LINES.search(
            text.partition(f"\n\nJobId={job.id} ")[2].partition("\n\nJobId=")[0]
        )
        lines = re.findall(r"Nodes=(\S+) .* GRES=(\S*)", block[1] if block else "")
        return self._grants(
            next((gres for nodes, gres in lines if self._node in expand(nodes)), "")
        )


def _same_run(known: Allocation, job: _QueuedJob) -> bool:
    return bool(known.owner.holder and known.owner.holder.started_ms == job.started_ms)


def _describe(number: str) -> _QueuedJob | None:
    """Return a job, unless it holds nothing now."""
    end = f"|{os.urandom(8).hex()}"  # which no name or comment contains
    fields = ",".join(f"{name}:{end}" for name in _FIELDS)
    every = _run("squeue", "-ah", "--states=all", f"-j{number}", f"-O{fields}").split(end)
    for at in range(0, len(every) - 1, len(_FIELDS)):
        cells = ["" if cell == "(null)" else cell for cell in every[at : at + len(_FIELDS)]]
        # An array's number gives all its tasks.
        if cells[0].strip() == number and cells[1] in _HOLDING:
            _, _, name, user, account, start, shares, alias, comment, remark, *tres = cells
            started = int(start) * 1000 if start.isdecimal() else None
            return _QueuedJob(
                number, name, user, account, started, shares, alias, f"{remark} {comment}", tres
            )
    return None


def _allocation(job: _QueuedJob, grants: tuple[Grant, ...]) -> Allocation:
    label, name = f"slurm:{job.id}", job.name[:MAX_LABEL_LENGTH]
    comment = re.search(rf"{EXEMPTION}=([^\s,;]*)", job.comments)
    exempt, note = read_exemption(comment[1] if comment else None, label)
    alias = "" if job.alias == job.id else job.alias
    owner = Owner(
        without_run(name) or "slurm",
        label,
        job=name,
        account=job.account,
        user=job.user,
        id=job.id,
        holder=Holder("slurm", job.id, name, "", job.started_ms, "", exempt, alias=alias),
    )
    return Allocation(owner, grants, note)


def _run(*command: str) -> str:
    # A user's defaults for these commands would filter or reshape their output.
    own = ("SQUEUE_", "SINFO_", "SCONTROL_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(own)}
    try:
        result = programs.run(command, _TIMEOUT_SECONDS, environment | {"SLURM_TIME_FORMAT": "%s"})
    except subprocess.TimeoutExpired:
        raise SchedulerError(f"{command[0]} hangs; check that slurmctld runs") from None
    except OSError as error:
        raise SchedulerError(f"cannot run {command[0]}: {error.strerror}; put it on PATH") from None
    if result.returncode and "Invalid job id" not in result.stderr:
        cause = result.stderr.strip().rpartition("\n")[2]
        fix = "check that slurmctld and munged run, or set slurm.enabled = false"
        raise SchedulerError(f"{command[0]} failed: {cause}; {fix}")
    return result.stdout
