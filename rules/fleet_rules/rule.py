"""The contract of a rule kind: its settings, a verdict on a subject, and the words for it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Generic, Protocol, Self, TypeVar

from pydantic import Field, field_validator, model_validator

from fleet_core.settings import Duration, Section, check_url
from fleet_rules.alerts import Alert, Delivery, Finding, Severity
from fleet_rules.selectors import HOST_LABELS, SUBJECT_LABELS, Selector, check_labels, selects
from fleet_rules.subjects import Host, TrackedWorkload


class Subject(Protocol):
    """Something that rules judge, such as a host, a workload or a rack."""

    @property
    def key(self) -> str:
        """What tells it from the others of its scope, for as long as it exists."""

    @property
    def labels(self) -> Mapping[str, str]:
        """Where it is and whose it is."""


SubjectT = TypeVar("SubjectT", bound=Subject)
ValueT = TypeVar("ValueT")


@dataclass(frozen=True, slots=True)
class Computed(Generic[ValueT]):
    """A subject that is worked out now and then, such as advice or a forecast."""

    key: str
    labels: Mapping[str, str]
    value: ValueT


class Rule(Section, Generic[SubjectT]):
    """One entry of rules.yaml. A kind adds its settings as fields, and may change the defaults."""

    kind: ClassVar[str]
    dashboard: ClassVar[str] = ""
    # The labels that this kind's subjects can have.
    selectable: ClassVar[tuple[str, ...]] = SUBJECT_LABELS

    name: str = Field(min_length=1, max_length=100, description="Default: the kind.")
    severity: Severity = Field("warning", description="`info`, `warning` or `critical`.")
    delivery: Delivery = Field("page", description="`page`, `digest` or `heartbeat`.")
    for_: Duration = Field(0, alias="for", description="How long it must hold before it fires.")
    keep_firing_for: Duration = Field(0, description="How long it must be clear to resolve.")
    match: Selector = Field({}, description="Judge only the subjects with these labels.")
    ignore: Selector = Field({}, description="Leave out the subjects with these labels.")
    labels: dict[str, str] = Field({}, description="Added to each alert; may set `team`.")
    group_by: tuple[str, ...] = Field(
        ("site", "team"), description="Alerts that share these labels go out in one message."
    )
    runbook: str = Field("", description="A URL to link in place of the shipped runbook.")

    @field_validator("labels")
    @classmethod
    def _usable_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        for name in labels:
            if name in ("alertname", "rule", "kind", "severity"):
                raise ValueError(f"{name} is set by the rule itself")
            if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
                raise ValueError(f"{name!r} is not a label's name; use letters, digits and _")
        return labels

    @field_validator("runbook")
    @classmethod
    def _is_a_url(cls, url: str) -> str:
        return url and check_url(url)

    @model_validator(mode="after")
    def _labels_exist(self) -> Self:
        check_labels(self.match | self.ignore, self.selectable)
        check_labels(self.group_by, (*SUBJECT_LABELS, *self.labels))
        return self

    @property
    def scope(self) -> str:
        """Which subjects this rule is shown."""
        raise NotImplementedError

    @property
    def reach(self) -> float:
        """Seconds of the past that a verdict rests on."""
        return 0.0

    @property
    def topic(self) -> str:
        """Of the alerts about one subject and one topic, only the most severe is sent."""
        return self.kind

    @property
    def signature(self) -> str:
        """What receivers know an alert by. If a reload changes it, the alert starts anew."""
        labels = sorted(self.labels.items())
        return repr((self.topic, self.scope, self.severity, self.delivery, labels))

    def covers(self, labels: Mapping[str, str]) -> bool:
        """Tell whether the rule applies to a subject."""
        return selects(self.match, labels) and not (self.ignore and selects(self.ignore, labels))

    def judge(self, subject: SubjectT, firing: Alert | None) -> bool | None:
        """Tell whether the condition holds. None is unknown, which neither fires nor resolves.

        `firing` is the subject's alert from this rule, if it has one, for hysteresis.
        """
        raise NotImplementedError

    def describe(self, subject: SubjectT, currency: str) -> Finding:
        """Say what is wrong with a subject that `judge` has just found at fault."""
        raise NotImplementedError


class HostRule(Rule[Host]):
    """A rule over each live sample of a host."""

    scope: ClassVar[str] = "host"
    dashboard = "fleet-host"
    selectable = HOST_LABELS


class WindowRule(Rule[TrackedWorkload]):
    """A rule over a workload's recent past."""

    scope: ClassVar[str] = "workload"

    window: Duration = Field(3600, ge=1, le=7 * 86400, description="How far back it looks.")

    @property
    def reach(self) -> float:
        """Seconds of the past that a verdict rests on."""
        return self.window


class SlowRule(Rule[Computed[ValueT]], Generic[ValueT]):
    """A rule over figures that the collector works out from the ledger, off the intake path.

    Each run shows it all of its subjects, so the alert of one that is left out resolves.
    """

    delivery: Delivery = Field("digest", description="`page`, `digest` or `heartbeat`.")
    window: Duration = Field(7 * 86400, gt=0, description="How far back it looks.")
    every: Duration = Field(6 * 3600, ge=1, description="The longest time between two runs.")

    @property
    def scope(self) -> str:
        """Each slow rule has subjects of its own, since they depend on its window."""
        return f"slow/{self.name}"

    @property
    def reach(self) -> float:
        """A finding may have been true since the run before."""
        return min(self.window, self.every)
