"""The cases that a fleet is built around, and the ordinary workloads that fill it up."""

import random
from dataclasses import dataclass, replace

from fleet_core.units import HOUR, MINUTE, WEEK
from fleetctl.simulator import hardware
from fleetctl.simulator.fleet import Burst, Commitment, Deployment, PlantedCase, SimulatedSite

AMSTERDAM = SimulatedSite("ams1", 1)
SINGAPORE = SimulatedSite("sin1", 8)
FRANKFURT = SimulatedSite("fra1", 1)
CLOUD = SimulatedSite("us-east5", -5)


@dataclass(frozen=True)
class Group:
    """Hosts of one deployment that share a rack."""

    deployment: Deployment
    hosts: int
    rack: str = ""  # numbered automatically when empty
    peak_fraction: float = 0.62  # of the rack's budget
    has_pdu: bool = False
    metered: bool = True


@dataclass(frozen=True)
class Scene:
    """Groups that only make sense together, and what they show."""

    groups: tuple[Group, ...]
    planted: tuple[PlantedCase, ...] = ()
    look_alikes: tuple[PlantedCase, ...] = ()
    commitments: tuple[Commitment, ...] = ()

    @property
    def hosts(self) -> int:
        """How many hosts it needs."""
        return sum(group.hosts for group in self.groups)

    @property
    def workloads(self) -> int:
        """How many workloads it has."""
        return len({group.deployment.name for group in self.groups})


def scenes(healthy: bool) -> list[Scene]:
    """Return the scenes, the first of which are kept when a fleet is too small for all."""
    return [_idle(healthy), _power_bound(healthy), _cheaper(healthy), _quiet_at_night(), _equal()]


def irregular_scenes(since: float, rng: random.Random) -> list[Scene]:
    """Return demand that an hour or a mean misjudges, and a commitment that begins at `since`."""

    def quiet(name: str, bursts: int, seconds: float, least: float, most: float) -> Deployment:
        starts = (rng.randrange(0, WEEK, 5 * MINUTE) for _ in range(bursts))
        peaks = tuple(Burst(start, seconds, rng.uniform(least, most)) for start in starts)
        job = hardware.CODE_ON_H100
        return Deployment(name, "research", AMSTERDAM, job, 0.01, 0.1, bursts=peaks)

    cases = {
        Group(quiet("evaluations", 4, 5 * MINUTE, 0.2, 0.6), 1): "is quiet but for 5-minute bursts",
        Group(quiet("weekly-batch", 1, 6 * HOUR, 0.85, 0.9), 1): "needs all its GPUs once a week",
        Group(replace(quiet("overflow", 2, HOUR, 0.1, 0.4), spot=True), 2): "idles on spot hosts",
    }
    unused = Commitment(hardware.H100, 16, FRANKFURT, since)
    name = f"committed {unused.chip.name} at {unused.site.name}"
    return [
        Scene(
            (), (PlantedCase("unused_capacity", name, "has 16 GPUs, and none runs"),), (), (unused,)
        ),
        *(
            Scene((group,), (PlantedCase("low_utilization", group.deployment.name, why),))
            for group, why in cases.items()
        ),
    ]


def _idle(healthy: bool) -> Scene:
    ranker = Deployment("legacy-ranker", "search", SINGAPORE, hardware.EXPERTS_ON_A100)
    if healthy:
        return Scene((Group(ranker, 1, metered=False),))
    return Scene(
        (Group(replace(ranker, low=0.001, high=0.01), 1, metered=False),),
        planted=(
            PlantedCase("low_utilization", ranker.name, "holds its memory with almost no traffic"),
        ),
    )


def _power_bound(healthy: bool) -> Scene:
    training = Deployment("pretrain", "research", AMSTERDAM, hardware.TRAINING_ON_H100, high=0.95)
    if healthy:
        return Scene((Group(training, 2, "ams1-r03"),))
    return Scene(
        (Group(replace(training, power_cap_watts=560), 2, "ams1-r03", peak_fraction=0.95),),
        planted=(
            PlantedCase("rack_power", "ams1-r03", "draws 95% of its budget, and is throttled"),
        ),
    )


def _cheaper(healthy: bool) -> Scene:
    chat = Deployment("chat", "assistant", AMSTERDAM, hardware.LARGE_ON_H100)
    racks = (
        Group(chat, 3, "ams1-r01", peak_fraction=0.74, has_pdu=True),
        Group(chat, 3, "ams1-r02"),
    )
    warm = (PlantedCase("rack_power", "ams1-r01", "runs warm, but under 80% of its budget"),)
    if healthy:
        other = Deployment("summaries", "assistant", CLOUD, hardware.SMALL_ON_V6E)
        return Scene((*racks, Group(other, 1)), look_alikes=warm)
    canary = Deployment("chat-canary", "assistant", CLOUD, hardware.LARGE_ON_V6E)
    why = "its model costs about 58% less per token on TPU-v6e, where chat-canary serves it"
    return Scene(
        (*racks, Group(canary, 1)), (PlantedCase("cheaper_accelerator", chat.name, why),), warm
    )


def _quiet_at_night() -> Scene:
    code = Deployment("code-assist", "devtools", AMSTERDAM, hardware.CODE_ON_H100, low=0.06)
    quiet = PlantedCase("low_utilization", code.name, "is quiet only at night")
    return Scene((Group(code, 1),), look_alikes=(quiet,))


def _equal() -> Scene:
    pair = (
        Deployment("support-eu", "support", AMSTERDAM, hardware.SMALL_ON_H100),
        Deployment("support-apac", "support", SINGAPORE, hardware.SMALL_ON_A100),
    )
    why = "its model costs about the same per token on H100 and A100"
    return Scene(
        tuple(Group(deployment, 1) for deployment in pair),
        look_alikes=tuple(PlantedCase("cheaper_accelerator", each.name, why) for each in pair),
    )


_ORDINARY = (
    ("images", "creative", hardware.IMAGES_ON_L4),
    ("moderation", "safety", hardware.SMALL_ON_V5E),
    ("completions", "devtools", hardware.CODE_ON_H100),
    ("finetune", "research", hardware.TRAINING_ON_A100),
    ("extraction", "search", hardware.SMALL_ON_H100),
    ("translation", "support", hardware.SMALL_ON_V6E),
    ("tagging", "ads", hardware.SMALL_ON_A100),
)


def ordinary(number: int, rng: random.Random) -> Deployment:
    """Return the nth workload with nothing wrong."""
    generation, position = divmod(number, len(_ORDINARY))
    name, team, job = _ORDINARY[position]
    return Deployment(
        f"{name}-{generation + 1}" if generation else name,
        team,
        (SINGAPORE, AMSTERDAM)[number % 2] if job.chip.power else CLOUD,
        job,
        low=rng.uniform(0.25, 0.4),
        high=0.95 if job.training else rng.uniform(0.8, 0.87),
    )
