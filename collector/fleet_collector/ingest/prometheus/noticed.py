"""What a server turned out to have, and what it lacks, in words that say what to do."""

from typing import Literal

from msgspec import Struct, field

from fleet_core.metrics.engines import KINDS
from fleet_core.metrics.exporters import EXPORTERS
from fleet_core.text import plural
from fleet_core.units import format_duration

Problem = Literal[
    "host", "device", "accelerator", "utilization", "slices", "impossible", "power", "absent",
    "unplaced", "decoder", "erratic",
]  # fmt: skip

# What each concerns, and what comes of it.
_PROBLEMS: dict[Problem, tuple[str, str]] = {
    "host": ("exporter", "series that name no host are left out; use --map host=LABEL"),
    "device": ("exporter", "series that name no device are left out; use --map device=LABEL"),
    "accelerator": ("device", "no model name, so no price; use --accelerator NAME"),
    "utilization": ("device", "no utilization for some time, which is billed as unobserved"),
    "slices": (
        "device",
        "split into parts that give no utilization, so billed as unobserved; "
        "for MIG, have dcgm-exporter publish DCGM_FI_PROF_GR_ENGINE_ACTIVE",
    ),
    "impossible": ("device", "readings of utilization above 100% are left out"),
    "power": ("device", "no power readings, so energy is modelled or unknown"),
    "absent": (
        "device",
        "gaps longer than {gap} are not billed; raise --bill-gaps if that time was paid for",
    ),
    "unplaced": (
        "engine",
        "matched to no device for some time, so those tokens have no cost beside them; "
        "an engine needs its devices' pod or host among its labels",
    ),
    "decoder": (
        "engine",
        "it looks like the decode half of a split deployment, whose prompts count twice; "
        "label both halves prefill or decode, and use --map role=LABEL",
    ),
    "erratic": (
        "engine",
        "counters keep falling, so those counts are left out; scrape each process, "
        "not an address that several share",
    ),
}


class Noticed(Struct):
    """Each source and each problem, with the names of the devices or engines that it concerns."""

    found: dict[str, set[str]] = field(default_factory=dict)
    amiss: dict[Problem, set[str]] = field(default_factory=dict)
    pods: bool = False  # some pod was seen to hold a device

    def saw(self, source: str, subject: str) -> None:
        """Record a device or an engine that a source describes."""
        self.found.setdefault(source, set()).add(subject)

    def note(self, problem: Problem, subject: str) -> None:
        """Record a problem."""
        self.amiss.setdefault(problem, set()).add(subject)

    def sources(self) -> list[str]:
        """Return what was found, as in 'dcgm-exporter (8 devices)'."""
        nouns = dict.fromkeys(KINDS, "engine") | {each.name: "device" for each in EXPORTERS}
        return [
            f"{name} ({plural(len(subjects), nouns[name])})" if name in nouns else name
            for name, subjects in self.found.items()
        ]

    def missing(self, longest_gap: float) -> list[str]:
        """Return a sentence for each thing that makes the figures less complete."""
        lines = []
        if not any(exporter.name in self.found for exporter in EXPORTERS):
            lines.append("No device exporter was found, so there are tokens but no cost.")
        elif not self.found.keys() & KINDS.keys():
            lines.append("No serving engine's counters were found, so cost per token is unknown.")
        elif not self.pods and "unplaced" in self.amiss:
            lines.append(
                "No pod was seen to hold a device; "
                "have the exporter name pods, or scrape kube-state-metrics."
            )
        return lines + self.problems(longest_gap)

    def why_nothing(self, selector: str) -> str:
        """Return the likely reason that there is nothing to book."""
        narrowed = f" that match {{{selector}}}" if selector else ""
        return " ".join(self.problems(0)) or (
            f"it has no series of {', '.join(each.name for each in EXPORTERS)} or a known serving "
            f"engine{narrowed}. Check the range, and the tenant if it has tenants"
        )

    def problems(self, longest_gap: float) -> list[str]:
        """Return a sentence for each problem."""
        lines = []
        for problem, (noun, outcome) in _PROBLEMS.items():
            if subjects := self.amiss.get(problem):
                named = min(subjects) + (", ..." if len(subjects) > 1 else "")
                outcome = outcome.format(gap=format_duration(longest_gap))
                lines.append(f"{plural(len(subjects), noun)} ({named}): {outcome}.")
        return lines
