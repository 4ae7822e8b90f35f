"""The collector's own trouble."""

from collections.abc import Collection
from typing import ClassVar, Literal, NamedTuple, get_args

from pydantic import Field

from fleet_core.settings import Duration
from fleet_rules.alerts import Alert, Finding
from fleet_rules.kinds.agent_silent import unwatched
from fleet_rules.rule import Computed, Rule
from fleet_rules.subjects import Host

Component = Literal[
    "broker",
    "prometheus",
    "ledger",
    "influxdb",
    "outbox",
    "refusals",
    "receivers",
    "rules",
    "archive",
]


class Trouble(NamedTuple):
    """Something that may be wrong with one component."""

    component: Component
    summary: str
    size: int = 0  # of the outbox
    unseen: Collection[Host] = ()  # the hosts that go unwatched because of it


class CollectorTrouble(Rule[Computed[Trouble]]):
    """Fires once for each component of the collector that is failing."""

    kind = "collector_trouble"
    scope: ClassVar[str] = "collector"
    dashboard = "fleet-pipeline"
    selectable = ()

    for_: Duration = Field(120, alias="for", description="How long it must hold before it fires.")
    components: tuple[Component, ...] = Field(
        get_args(Component), min_length=1, description="The components to watch."
    )
    outbox_above: int = Field(100_000, ge=0, description="An outbox this long is a trouble.")

    def judge(self, subject: Computed[Trouble], firing: Alert | None) -> bool | None:
        """Only components with something to report are shown to it."""
        trouble = subject.value
        if trouble.component not in self.components:
            return False
        return trouble.component != "outbox" or trouble.size > self.outbox_above

    def describe(self, subject: Computed[Trouble], currency: str) -> Finding:
        """Pass on the component's own words, with what goes unwatched."""
        trouble = subject.value
        money, stake = unwatched(list(trouble.unseen), currency)
        return Finding(
            subject=subject.key,
            summary=trouble.summary + stake,
            money_per_month=money,
            details={"component": trouble.component},
        )
