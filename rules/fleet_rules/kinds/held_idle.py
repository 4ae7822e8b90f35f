"""Pods and Slurm jobs that hold devices and do no work, with the command that would free them."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field, field_validator

from fleet_core import text
from fleet_core.settings import Duration, Section
from fleet_core.units import HOUR, HOURS_PER_MONTH, MINUTE, format_duration, format_time, parse_time
from fleet_cost.jobs import Job
from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import Computed, SlowRule
from fleet_rules.selectors import SUBJECT_LABELS, Selector, check_labels, selects

# Controllers whose replicas stand alone, so that some can go while the others work.
_INTERCHANGEABLE = ("Deployment", "ReplicaSet", "Rollout")
_DIVISIBLE = ("", "Pod", "StatefulSet", *_INTERCHANGEABLE)
_GO_FIRST = "controller.kubernetes.io/pod-deletion-cost=-1"
_MOST_NAMED = 20


class IdleHolder(NamedTuple):
    """A pod or a job since its last work."""

    job: Job
    devices: float
    seconds: float
    device_seconds: float  # that were seen to be idle
    hourly: float | None  # for one device


class IdleHolders(NamedTuple):
    """The idle pods of one controller, or the idle jobs of one name and user."""

    idle: Sequence[IdleHolder]
    working: int  # the others
    exempt_until: float | None
    seen: bool  # their hosts report


def whole_of(job: Job) -> tuple[str, bool]:
    """Return the name of what a pod or a job is part of, and whether that can lose some parts."""
    leader, heterogeneous, _ = job.alias.partition("+")
    if heterogeneous:
        return leader, False
    return job.controller or job.workload, job.kind in _DIVISIBLE


def _moment(value: object) -> float:
    if not re.match(r"\d{4}-", str(value)):
        raise ValueError("write a date, like 2026-07-01")
    return parse_time(str(value), now=0)  # a date does not depend on it


class Exemption(Section):
    """Holders that may idle for now."""

    match: Selector = Field(min_length=1, description="Their labels.")
    until: Annotated[float, BeforeValidator(_moment)] = Field(description="A date or a time.")
    reason: str = ""

    @field_validator("match")
    @classmethod
    def _labels_exist(cls, match: Selector) -> Selector:
        check_labels(match, SUBJECT_LABELS)
        return match


class HeldIdle(SlowRule[IdleHolders]):
    """Fires for holders that have done no work for `window`. An exempt one's alert is muted."""

    kind = "held_idle"
    dashboard = "fleet-utilization"

    window: Duration = Field(45 * MINUTE, gt=0, description="How long it must have done no work.")
    every: Duration = Field(5 * MINUTE, ge=1, description="The longest time between two runs.")
    allow: tuple[Exemption, ...] = Field((), description="Holders that may idle until a date.")

    def exempt_until(self, job: Job, labels: Mapping[str, str], now: float) -> float | None:
        """Return when a holder's exemption ends, if it has one."""
        allowed = [each.until for each in self.allow if selects(each.match, labels)]
        until = max([job.exempt_until_ms / 1000, *allowed])
        return until if until > now else None

    def judge(self, subject: Computed[IdleHolders], firing: Alert | None) -> bool | None:
        """Only idle holders are shown to it."""
        return subject.value.seen or None

    def describe(self, subject: Computed[IdleHolders], currency: str) -> Finding:
        """Name the holders, the hours and the money."""
        idle, working, exempt_until, _ = subject.value
        jobs, many = [each.job for each in idle], len(idle) > 1
        devices = sum(each.devices for each in idle)
        seconds = min(each.seconds for each in idle)
        hours = sum(each.device_seconds for each in idle) / HOUR
        wasted = per_month = None
        cost = "that have no price"
        if all(each.hourly is not None for each in idle):
            wasted = sum((each.hourly or 0) * each.device_seconds for each in idle) / HOUR
            per_month = sum((each.hourly or 0) * each.devices for each in idle) * HOURS_PER_MONTH
            cost = f"or {text.money(wasted, currency)}, and {text.money(per_month, currency)} a "
            cost += "month if it goes on"
        until = format_time(exempt_until) if exempt_until else None
        command = free_command(jobs, working)
        remedy = f"To free them: {command}" if command else "Ask its owner to end it."
        if until:
            remedy = f"It may idle until {until}."
        summary = (
            f"{_named(jobs)} {'have' if many else 'has'} held {text.count(devices)} "
            f"{subject.labels.get('accelerator', 'devices')} for {format_duration(seconds)}"
            f"{' or more' * many} with no work: {text.count(hours)} device-hours, {cost}. {remedy}"
        )
        return Finding(
            subject=jobs[0].workload or jobs[0].job_id,
            summary=summary,
            money_per_month=per_month,
            details={
                "scheduler": jobs[0].scheduler,
                "holders": text.some([job.job_id for job in jobs], _MOST_NAMED),
                "devices": devices,
                "idle_seconds": seconds,
                "idle_device_hours": hours,
                "wasted": wasted,
                "command": command,
                "remedy": remedy,
                "exempt_until": until,
            },
        )


def _named(jobs: Sequence[Job]) -> str:
    first, plural = jobs[0], "s" * (len(jobs) > 1)
    if first.scheduler == "kubernetes":
        names = text.some([job.name or job.job_id for job in jobs], 3)
        controller = f" of {' '.join(_controller(first))}" * (first.kind not in ("", "Pod"))
        return f"Pod{plural} {names}{controller}" + f" in {first.namespace}" * bool(first.namespace)
    noun = "Slurm job" if first.scheduler == "slurm" else "Job"
    names = text.some([job.alias or job.job_id for job in jobs], 3)
    name = first.workload if plural else first.name or first.workload
    return f"{noun}{plural} {names} ({name})" + f" of {first.user}" * bool(first.user)


def _controller(pod: Job) -> tuple[str, str]:
    """Return the kind and the name of what would replace a pod."""
    return "Job" if pod.kind == "CronJob" else pod.kind, whole_of(pod)[0]


def free_command(jobs: Sequence[Job], working: int) -> str | None:
    """Return the command that ends some jobs of one workload, and leaves `working` others."""
    first, named = jobs[0], jobs[:_MOST_NAMED]
    if working and not whole_of(first)[1]:
        return None
    if first.scheduler == "slurm":
        # One task of an array has the array's own id, which would cancel every task.
        ids = [job.alias or job.job_id for job in named]
        # Anything else would be read as an option.
        ids = [each for each in ids if re.fullmatch(r"\d+([_+]\d+)?", each, re.ASCII)]
        return shlex.join(["scancel", *ids]) if ids else None
    if first.scheduler != "kubernetes" or not (first.namespace and all(j.name for j in jobs)):
        return None
    kind, name = _controller(first)
    controller, pods = f"{kind.lower()}/{name}", [f"pod/{job.name}" for job in named]
    # kubectl refuses if there are replicas that no agent has seen.
    seen = f"--current-replicas={len(jobs) + working}"
    if kind in ("", "Pod"):
        actions = [["delete", *pods]]
    elif working and kind in _INTERCHANGEABLE:
        left = f"--replicas={len(jobs) + working - len(pods)}"
        actions = [["annotate", "--overwrite", *pods, _GO_FIRST], ["scale", controller, left, seen]]
    elif working or not kind.isalnum():
        return None  # a StatefulSet that shrinks loses its last pods, which may be those that work
    elif kind in _DIVISIBLE:
        actions = [["scale", controller, "--replicas=0", seen]]
    elif kind == "LeaderWorkerSet":  # its replicas are groups of pods
        actions = [["scale", controller, "--replicas=0"]]
    else:
        actions = [["delete", controller]]
    kubectl = ["kubectl", f"--namespace={first.namespace}"]
    return " && ".join(shlex.join(map(text.printable, kubectl + each)) for each in actions)
