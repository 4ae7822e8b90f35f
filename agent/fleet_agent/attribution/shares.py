"""Dividing each device among the workloads that hold it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fleet_agent.attribution.owners import Owner, matching_rule, name_workload
from fleet_agent.attribution.sharing import divide_reserved
from fleet_agent.devices.records import Occupant
from fleet_agent.engines.discovery import Lineage
from fleet_agent.engines.engine import Engine
from fleet_agent.schedulers.holds import Hold, Holds
from fleet_agent.settings import WorkloadRule
from fleet_core import messages
from fleet_core.labels import OTHER
from fleet_core.messages import Device, Workload
from fleet_core.problems import LIMITS

_CAPABILITIES = "give the agent CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
_PROBLEMS = {
    "hidden": "cannot see the processes that hold its devices; run the agent in the host's PID "
    "namespace, without hidepid or ProtectProc",
    "unnamed": f"cannot read the name of a pod or Slurm job; {_CAPABILITIES}",
    "unplaced": f"cannot tell which devices an engine uses; {_CAPABILITIES}, or list its "
    "`devices` in an [[engines]] entry",
}
_OTHERS = Owner(OTHER, "")
_TOO_MANY = f"a sample names {messages.MAX_WORKLOADS} workloads, so further holders are `{OTHER}`"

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
        holds: Holds | None = None,
    ) -> None:
        self.workloads: list[Workload] = []
        self.problems: dict[str, str] = {}
        self._holders = holders
        self._holds = holds = holds or Holds()
        self._lineages = {
            pid: lineage._replace(owner=holds.identify(lineage.owner))
            for pid, lineage in lineages.items()
        }
        self._rules = rules
        self._engines = list(engines)
        self._indexes: dict[Claimant, range] = {}
        self._serving = {pid: self._engines_of(lineage) for pid, lineage in lineages.items()}
        placed = {engine for found in self._serving.values() for engine in found}
        open_ended = [e for e in engines if e.config and e.config.devices is None]
        workers = [e for e in engines if e.role != "frontend"]
        # These may be behind any process that is not accounted for.
        self._unplaced = [
            e for e in open_ended if e not in placed and (e in workers or not workers)
        ]
        self._owners = {engine: self._owner_of(engine) for engine in engines}
        # An engine in a pod or a job has that one's devices, and no others by default.
        open_ended = [e for e in open_ended if self._owners[e] not in holds.holders]
        self._unplaced = [e for e in self._unplaced if e in open_ended]
        self._by_default = self._unplaced or [e for e in open_ended if workers == [e]]
        _agree_on_spelling(engines)
        for engine, workloads in engines.items():
            self._enrol(engine, workloads, self._owners[engine])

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

    def _owner_of(self, engine: Engine) -> Owner | None:
        """Return its process's owner, or else the one holder at its address or of its devices."""
        owner = self._holds.identify(engine.server.owner if engine.server else None)
        if (owner and owner.id) or engine.role == "frontend":
            return owner
        host = engine.config.address[0] if engine.config else None
        found = {each for each in self._holds.holders if each.address == host} or {
            hold.owner
            for holds in self._holds.by_device.values()
            for hold in holds
            if self._uses(engine, hold)
        }
        return found.pop() if len(found) == 1 else owner

    def _uses(self, engine: Engine, hold: Hold) -> bool:
        if engine in self._listing(
            hold.device.index, str(hold.device.index), hold.device.id, hold.part.slice
        ):
            return True
        return any(engine in (self._serving.get(pid) or self._unplaced) for pid in self._pids(hold))

    def _pids(self, hold: Hold) -> list[int]:
        """Return the processes that may be on what is held."""
        found, part = self._holders.get(hold.device.id, ()), hold.part.slice
        return [each.pid for each in found if not part or each.slice in (part, "")]

    def _claims(self, device: Device) -> list[_Claim]:
        """Give each part to its holders, and divide what is left by its processes."""
        occupants = self._holders.get(device.id)
        if not (holds := self._holds.by_device.get(device.id)):
            claims = self._unheld(device, occupants)
            unknown = self._holds.unknown
            return (
                [replace(c, claimants=c.claimants or [unknown]) for c in claims]
                if unknown
                else claims
            )
        parts: dict[str, list[Hold]] = defaultdict(list)
        for hold in holds:
            parts[hold.part.slice].append(hold)
        claims = [claim for together in parts.values() for claim in self._held(together)]
        left = 1 - sum(together[0].part.share for together in parts.values())
        owners = {hold.owner for hold in holds}
        others = [
            each
            for each in occupants or ()
            if each.slice not in parts and not owners & self._behind(each.pid)
        ]
        if left > 1e-6 and others:
            rest = self._by_process(others)
            scale = max(1.0, sum(claim.share for claim in rest) / left)
            claims += [replace(claim, share=claim.share / scale) for claim in rest]
        return claims

    def _held(self, holds: list[Hold]) -> list[_Claim]:
        """Divide one part among those that hold it."""
        first, pids = holds[0], self._pids(holds[0])
        part, fractions = first.part, {hold.owner: hold.fraction for hold in holds}
        if len(holds) == 1 and first.fraction > 1 - 1e-6:
            return [_Claim(self._within(first.owner, pids), part.share, part.utilization)]
        behind = [self._behind(pid) & fractions.keys() for pid in pids]
        working = [each for each in fractions if all(behind) and any(each in b for b in behind)]
        busy = part.utilization if part.slice else first.device.utilization
        return [
            _Claim(self._within(owner, pids), part.share * share, utilization)
            for owner, (share, utilization) in divide_reserved(fractions, working, busy).items()
        ]

    def _behind(self, pid: int) -> set[Owner | None]:
        """Return whom a process works for."""
        own = self._lineages[pid].owner if pid in self._lineages else None
        return {own, *(self._owners[engine] for engine in self._serving.get(pid, ()))}

    def _within(self, holder: Owner, pids: Sequence[int]) -> Sequence[Claimant]:
        """Return a holder's engines that run these processes, else all of them, else itself."""
        engines = [e for e in self._engines if self._owners[e] == holder and e.role != "frontend"]
        running = [e for e in engines if any(e in self._serving.get(pid, ()) for pid in pids)]
        return running or engines or [holder]

    def _unheld(self, device: Device, holders: Sequence[Occupant] | None) -> list[_Claim]:
        if listed := self._listing(device.index, str(device.index), device.id):
            return [_Claim(listed)]
        unseen = holders is None and not self._by_default
        found = [e for e in self._engines if e.config is None and e.role != "frontend"]
        if unseen and any(self._owners[e] not in self._holds.holders for e in found):
            self._report("unplaced")
        return self._by_process(holders) if holders else [_Claim(self._by_default)]

    def _by_process(self, holders: Sequence[Occupant]) -> list[_Claim]:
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
            if by_memory:
                weights[claimants] += holder.memory_bytes or 0
            else:  # each counts once, however many processes it has
                weights[claimants] = 1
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
        if owner and owner.holder:
            return self._within(owner, ())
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
            if len(self.workloads) >= messages.MAX_WORKLOADS - 1 and claimant is not _OTHERS:
                self.problems[LIMITS + "holders"] = _TOO_MANY
                return self._workloads_of(_OTHERS)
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
