"""Dividing each device among the workloads that hold it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleet_agent.attribution.owners import Owner, matching_rule, name_workload
from fleet_agent.devices.records import Occupant
from fleet_agent.engines.discovery import Lineage
from fleet_agent.engines.engine import Engine
from fleet_agent.settings import WorkloadRule
from fleet_core import messages
from fleet_core.messages import Device, Workload

_CAPABILITIES = "give the agent CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
_PROBLEMS = {
    "hidden": "cannot see the processes that hold its devices; run the agent in the host's PID "
    "namespace, without hidepid or ProtectProc",
    "unnamed": f"cannot read the name of a pod or Slurm job; {_CAPABILITIES}",
    "unplaced": f"cannot tell which devices an engine uses; {_CAPABILITIES}, or list its "
    "`devices` in an [[engines]] entry",
}

Claimant = Engine | Owner


@dataclass
class _Claim:
    claimants: Sequence[Claimant]  # who divide it equally; nobody, for an unassigned share
    share: float = 1.0
    utilization: float | None = None


class Attribution:
    """One sample's workloads and their shares. `problems` says what could not be seen."""

    def __init__(
        self,
        engines: Mapping[Engine, list[Workload]],
        holders: Mapping[str, Sequence[Occupant]],
        lineages: Mapping[int, Lineage],
        rules: Sequence[WorkloadRule],
    ) -> None:
        self.workloads: list[Workload] = []
        self.problems: dict[str, str] = {}
        self._holders = holders
        self._lineages = lineages
        self._rules = rules
        self._engines = list(engines)
        self._indexes: dict[Claimant, range] = {}
        _agree_on_spelling(engines)
        for engine, workloads in engines.items():
            self._enrol(engine, workloads, engine.server.owner if engine.server else None)
        self._serving = {pid: self._engines_of(lineage) for pid, lineage in lineages.items()}
        placed = {engine for found in self._serving.values() for engine in found}
        open_ended = [e for e in engines if e.config and e.config.devices is None]
        workers = [e for e in engines if e.role != "frontend"]
        # These may be behind any process that is not accounted for.
        self._unplaced = [
            e for e in open_ended if e not in placed and (e in workers or not workers)
        ]
        self._by_default = self._unplaced or [e for e in open_ended if workers == [e]]

    def assign(self, devices: Sequence[Device]) -> None:
        """Set each device's owners."""
        for device in devices:
            shares: dict[int, list[tuple[float, float | None]]] = defaultdict(list)
            claims = self._claims(device)
            scale = max(1.0, sum(claim.share for claim in claims))
            for claim in claims:
                for claimant in claim.claimants:
                    indexes = self._workloads_of(claimant)
                    share = claim.share / scale / len(claim.claimants) / len(indexes)
                    for index in indexes:
                        shares[index].append((share, claim.utilization))
            device.owners = tuple(_merge(index, parts) for index, parts in sorted(shares.items()))
        self._check_lists(devices)

    def _claims(self, device: Device) -> list[_Claim]:
        if listed := self._listing(device.index, str(device.index), device.id):
            return [_Claim(listed)]
        holders = self._holders.get(device.id)
        unseen = holders is None and not self._by_default
        if unseen and any(e.config is None and e.role != "frontend" for e in self._engines):
            self._report("unplaced")
        if not holders:
            return [_Claim(self._by_default)]
        slices: dict[str, list[Occupant]] = defaultdict(list)
        for holder in holders:
            slices[holder.slice].append(holder)
        if len(slices) > 1:
            slices.pop("", None)  # a process on the whole card is also in one of its slices
        return [claim for together in slices.values() for claim in self._divide(together)]

    def _divide(self, holders: list[Occupant]) -> list[_Claim]:
        """Divide a card or a slice by the memory that each holder uses, or else equally."""
        first = holders[0]
        if first.slice and (listed := self._listing(first.slice)):
            return [_Claim(listed, first.share, first.utilization)]
        by_memory = all(holder.memory_bytes for holder in holders)
        weights: dict[tuple[Claimant, ...], int] = defaultdict(int)
        for holder in holders:
            claimants = tuple(self._claimants(holder.pid))
            weights[claimants] = weights[claimants] + (holder.memory_bytes or 0) if by_memory else 1
        total = sum(weights.values())
        return [
            _Claim(who, first.share * part / total, first.utilization)
            for who, part in weights.items()
        ]

    def _claimants(self, pid: int) -> Sequence[Claimant]:
        if engines := self._serving.get(pid):
            return engines
        lineage = self._lineages.get(pid)
        owner = lineage.owner if lineage else None
        if self._unplaced and not (owner and matching_rule(self._rules, owner, "")):
            return self._unplaced
        if lineage is None or (owner and owner.unnamed):
            self._report("unnamed" if lineage else "hidden")
        return [owner] if owner else []

    def _engines_of(self, lineage: Lineage) -> list[Engine]:
        servers = {e: e.server for e in self._engines if e.server and e.role != "frontend"}
        for process in lineage.processes:
            if found := [e for e, server in servers.items() if process.pid in server.pids]:
                return found
        if lineage.owner and lineage.owner.cohesive:
            return [e for e, server in servers.items() if server.cgroup == lineage.cgroup]
        return []

    def _listing(self, *names: int | str) -> list[Engine]:
        return [e for e in self._engines if e.config and set(e.config.devices or ()) & set(names)]

    def _workloads_of(self, claimant: Claimant) -> range:
        if claimant not in self._indexes and isinstance(claimant, Owner):
            self._enrol(claimant, [Workload(name="")], claimant)
        return self._indexes[claimant]

    def _enrol(self, claimant: Claimant, workloads: list[Workload], owner: Owner | None) -> None:
        for workload in workloads:
            name_workload(workload, owner, self._rules)
        self._indexes[claimant] = range(len(self.workloads), len(self.workloads) + len(workloads))
        self.workloads += workloads

    def _check_lists(self, devices: Sequence[Device]) -> None:
        known = {name for d in devices for name in (d.id, str(d.index))}
        known |= {holder.slice for found in self._holders.values() for holder in found}
        for engine in self._engines:
            listed = map(str, (engine.config and engine.config.devices) or ())
            # An empty MIG slice is not reported, so its absence proves nothing.
            if absent := [
                name for name in listed if name not in known and not name.startswith("MIG-")
            ]:
                self.problems[f"devices of {engine.label}"] = (
                    f"this host has no device {', '.join(absent)}; correct its `devices`"
                )

    def _report(self, problem: str) -> None:
        self.problems["attribution"] = _PROBLEMS[problem]


def _agree_on_spelling(engines: Mapping[Engine, list[Workload]]) -> None:
    """Give a frontend its workers' spelling of a model, which some versions put in lower case."""
    workloads = [workload for each in engines.values() for workload in each]
    spellings = {w.model.casefold(): w.model for w in workloads if w.role != "frontend"}
    for workload in workloads:
        if workload.role == "frontend":
            workload.model = spellings.get(workload.model.casefold(), workload.model)


def _merge(workload: int, parts: list[tuple[float, float | None]]) -> messages.Owner:
    share = sum(share for share, _ in parts)
    busy = [share * utilization for share, utilization in parts if utilization is not None]
    known = share and len(busy) == len(parts)
    return messages.Owner(workload, min(1.0, share), min(1.0, sum(busy) / share) if known else None)
