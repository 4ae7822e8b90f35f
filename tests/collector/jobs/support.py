"""Pods and Slurm jobs as an agent reports them, and the questions about them."""

from fleet_collector.web.job_questions import AskJob, AskJobs
from fleet_core.messages import Holder, Workload
from tests.support.books import gpu

GIB = 2**30


def slurm(number, name="train", user="ann", team="vision", **holder):
    labels = {"user": user, "job": name}
    return Workload(
        name, team=team, labels=labels, holder=Holder("slurm", str(number), name, **holder)
    )


def pod(name, controller="chat", kind="Deployment", namespace="prod", **holder):
    holder = Holder("kubernetes", f"uid-{name}", name, kind, **holder)
    return Workload(controller, team="search", labels={"namespace": namespace}, holder=holder)


def card(index, utilization, owner=0, gib=1):
    memory = {"memory_used_bytes": gib * GIB, "memory_total_bytes": 80 * GIB}
    return gpu(index, utilization, owner=owner, power_watts=500, **memory)


def run(books, host, seconds, devices, workloads, step=300):
    """Report the same readings for a while, as they are taken."""
    for _ in range(seconds // step):
        message = host.sample(step, devices, workloads)
        books.now = host.time
        books.send(message)


def listing(books, **options):
    return AskJobs(**{"since": "2020-01-01"} | options).answer(books.settings, books.now)


def by_id(books, **options):
    return {job.id: job for job in listing(books, **options).jobs}


def found(books, name):
    return AskJob(name).answer(books.settings, books.now).jobs
