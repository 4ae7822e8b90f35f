"""Showing each rule the subjects that are due."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from fleet_core.units import MINUTE
from fleet_rules.fleet import Budgets, Fleet
from fleet_rules.kinds.agent_silent import Absence
from fleet_rules.kinds.certificate_ending import Validity
from fleet_rules.kinds.latency_target import LatencyTarget
from fleet_rules.machine import Episode, Machine
from fleet_rules.rule import Computed, Rule, Subject, WindowRule
from fleet_rules.ruleset import RuleSet
from fleet_rules.subjects import Host, Part, TrackedWorkload, shared
from fleet_rules.windows import STEPS

# So that a large fleet that is all absent, as just after a start, does not crowd out intake.
_ABSENT_PER_SECOND = 1000
_ALWAYS = [Computed("collector", {}, None)]


def _shared(hosts: list[Host]) -> dict[str, str]:
    """Return the labels that all hosts have, so that a silence of them covers their group."""
    return shared(host.labels for host in hosts)


class Engine:
    """A fleet, a set of rules and their alerts. Time is always an argument."""

    def __init__(
        self, budgets: Budgets, currency: str, on_error: Callable[[str, Exception], None]
    ) -> None:
        self.fleet = Fleet(budgets)
        self.machine = Machine(currency, on_error)
        self.rules: dict[str, list[Rule[Any]]] = defaultdict(list)  # by scope
        self.device_share = 1.0
        self.timed: set[str] = set()  # the latencies that any rule reads
        # Since when the collector could have heard every host; None while it cannot.
        self.listening_since: float | None = None
        self.certificates: Mapping[str, float] = {}  # when the collector's own end, by name
        self._step = float(MINUTE)
        self._swept = self._surveyed = self._absences_checked = -1e18

    def use(self, ruleset: RuleSet, episodes: Iterable[Episode], now: float) -> None:
        """Run a set of rules from now on, continuing the episodes that it still has rules for."""
        self.rules = defaultdict(list)
        for rule in ruleset.rules:
            self.rules[rule.scope].append(rule)
        self.device_share = ruleset.options.device_share
        self.timed = {rule.metric for rule in ruleset.rules if isinstance(rule, LatencyTarget)}
        self.machine.adopt(ruleset.rules, episodes, now)
        lengths = [rule.window for rule in ruleset.rules if isinstance(rule, WindowRule)]
        self.fleet.set_windows(lengths)
        self._step = min([MINUTE, *(length / STEPS for length in lengths)])
        self._surveyed = -1e18

    def resume(self, fresh_since: float, now: float) -> None:
        """After a restart, end the alerts whose subjects are gone, and stale pending ones."""
        fleet = self.fleet
        parts = {part.key for host in fleet.hosts.values() for part in host.parts.values()}
        known: dict[str, Container[str]] = {
            "host": fleet.hosts,
            "part": parts,
            "workload": fleet.workloads,
            "rack": fleet.racks,
        }
        for scope, rules in self.rules.items():
            for rule in rules:
                for key, episode in list(self.machine.episodes[rule.name].items()):
                    if scope in known and key not in known[scope]:
                        self.machine.end(rule, key, now)
                    elif episode.described_at < fresh_since:
                        self.machine.doubt(rule, key, now)

    def recall(self, host: Host, time: float) -> None:
        """Put the hardware errors of a sample from the past into history, and page nobody."""
        for rule in self.rules["host"]:
            if rule.kind == "hardware_error":
                self.machine.record(rule, host, time)

    def judge(self, scope: str, subject: Subject, now: float) -> None:
        """Show one subject to the rules of its scope."""
        step = self.machine.step
        for rule in self.rules[scope]:
            step(rule, subject, now)

    def judge_all(self, scope: str, subjects: Sequence[Subject], now: float) -> None:
        """Show all the subjects of a scope. Alerts about any other are clear."""
        for rule in self.rules[scope]:
            self.machine.step_all(rule, subjects, now)

    def evaluate(self, now: float) -> list[TrackedWorkload]:
        """Judge what samples have touched, and what is overdue. Return the workloads judged."""
        fleet = self.fleet
        if abs(now - self._swept) >= 1:
            self._swept = now
            self._sweep(now)
        if abs(now - self._surveyed) >= MINUTE:
            if fleet.hosts:
                self._surveyed = now
            self._survey(now)
        for scope, key in fleet.gone:
            for rule in self.rules[scope]:
                self.machine.end(rule, key, now)
        fleet.gone.clear()
        for rack in fleet.touched_racks:
            rack.measure(now)
            self.judge("rack", rack, now)
        fleet.touched_racks.clear()
        due = [w for w in fleet.touched_workloads if w.last - w.judged >= self._step - 1e-3]
        fleet.touched_workloads.clear()
        for workload in due:
            self.advance(workload, now)
        return due

    def advance(self, workload: TrackedWorkload, now: float) -> None:
        """Move a workload's windows up to its last sample, and judge it."""
        for window in workload.windows.values():
            window.reach(workload.peak)
            window.advance(workload.last, workload.totals, workload.latencies)
        workload.unsaved_peak = max(workload.unsaved_peak, workload.peak)
        workload.judged, workload.peak = workload.last, 0.0
        self.judge("workload", workload, now)

    def _sweep(self, now: float) -> None:
        absent = [host for host in self.fleet.hosts.values() if host.overdue < now]
        for host in absent:
            if not host.quiet:
                self.fleet.lose_sight(host)
                self._doubt(host, now)
        self.judge_all("always", _ALWAYS, now)
        pause = len(absent) / _ABSENT_PER_SECOND
        if self.listening_since is None or abs(now - self._absences_checked) < pause:
            return
        self._absences_checked = now
        for per, groups in self._groups(absent).items():
            subjects = [
                Computed(key, labels, Absence(hosts, now, self.listening_since))
                for key, labels, hosts in groups
            ]
            self.judge_all(f"absent/{per}", subjects, now)

    def _groups(self, absent: list[Host]) -> dict[str, list[tuple[str, Any, list[Host]]]]:
        """Return the absent hosts, and each rack, site or fleet whose hosts all are."""
        groups: dict[str, list[tuple[str, Any, list[Host]]]] = {
            "fleet": [],
            "site": [],
            "rack": [],
            "host": [(host.key, host.labels, [host]) for host in absent],
        }
        if len(absent) < 2:
            return groups
        hosts, missing = self.fleet.hosts.values(), set(absent)
        if len(absent) == len(hosts):
            groups["fleet"].append(("fleet", _shared(absent), absent))
        heard = {host.site for host in hosts if host not in missing}
        sites: dict[str, list[Host]] = defaultdict(list)
        for host in absent:
            if host.site and host.site not in heard:
                sites[host.site].append(host)
        groups["site"] = [(s, _shared(each), each) for s, each in sites.items() if len(each) > 1]
        racks = dict.fromkeys(self.fleet.rack(h.site, h.rack) for h in absent if h.rack)
        groups["rack"] = [
            (rack.key, rack.labels, list(rack.hosts))
            for rack in racks
            if len(rack.hosts) > 1 and rack.hosts <= missing
        ]
        return groups

    def _doubt(self, host: Host, now: float) -> None:
        """Nothing is known to hold, or to be clear, on a host that has gone quiet."""
        parts = host.parts.values()
        subjects = [("host", host.key), *(("part", part.key) for part in parts)]
        subjects += [("workload", p.workload.key) for p in parts if len(p.workload.parts) == 1]
        if host.rack:
            rack = self.fleet.rack(host.site, host.rack)
            subjects += [("rack", rack.key)] * all(each.quiet for each in rack.hosts)
        for scope, key in subjects:
            for rule in self.rules[scope]:
                self.machine.doubt(rule, key, now)

    def _survey(self, now: float) -> None:
        self.fleet.prune(now)
        unpriced: dict[str, list[Part]] = defaultdict(list)
        for host in self.fleet.hosts.values():
            for part in host.parts.values():
                if part.hourly is None and part.size:
                    unpriced[part.identity.accelerator].append(part)
        subjects = [Computed(name, {"accelerator": name}, each) for name, each in unpriced.items()]
        self.judge_all("unpriced", subjects, now)
        self.judge_all("certificate", list(self._certificates(now)), now)

    def _certificates(self, now: float) -> Iterable[Computed[Validity]]:
        for name, ends in self.certificates.items():
            yield Computed(f"collector/{name}", {}, Validity(name, ends, now))
        for name, host in self.fleet.hosts.items():
            if host.certificate_ends:
                yield Computed(name, host.labels, Validity(name, host.certificate_ends, now))
