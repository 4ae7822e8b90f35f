"""Any sampled metric against a limit."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fleet_core import text
from fleet_core.errors import suggest
from fleet_core.units import parse_fraction
from fleet_rules.alerts import Alert, Finding
from fleet_rules.metrics import FRACTIONS, HOST_METRICS, METRICS
from fleet_rules.rule import Rule
from fleet_rules.selectors import HOST_LABELS, check_labels
from fleet_rules.subjects import Host, Part, monthly


def _known(name: str) -> str:
    if name not in METRICS:
        hint = suggest(name, METRICS) or f"; use {', '.join(METRICS)}"
        raise ValueError(f"there is no metric {name!r}{hint}")
    return name


def _number(value: object) -> object:
    return parse_fraction(value) if isinstance(value, str) and value.endswith("%") else value


Limit = Annotated[float | None, BeforeValidator(_number)]


class Threshold(Rule[Host | Part]):
    """Fires once for each host and workload on which some reading of a metric is out of bounds."""

    kind = "threshold"
    dashboard = "fleet-host"

    metric: Annotated[str, AfterValidator(_known)] = Field(description="What to watch.")
    above: Limit = Field(None, description="Fire over this value.")
    below: Limit = Field(None, description="Fire under this value.")
    hysteresis: Annotated[float, BeforeValidator(_number)] = Field(
        0, ge=0, description="It resolves this far inside the limit."
    )
    summary: str = Field("", max_length=300, description="A sentence to add to the alert.")

    @model_validator(mode="before")
    @classmethod
    def _percent_of_something(cls, keys: dict[str, Any]) -> dict[str, Any]:
        metric = str(keys.get("metric"))
        percent = any(str(keys.get(key)).endswith("%") for key in ("above", "below", "hysteresis"))
        if percent and metric in METRICS and metric not in FRACTIONS:
            raise ValueError(f"{metric} is not a fraction; write its limit without %")
        return keys

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        limits = [limit for limit in (self.above, self.below) if limit is not None]
        if len(limits) != 1:
            raise ValueError("set either `above` or `below`")
        if self.metric in FRACTIONS and limits[0] > 1.5:
            raise ValueError(f"{self.metric} runs from 0 to 1; write {limits[0]:g}%")
        if self.metric in HOST_METRICS:
            check_labels(self.match | self.ignore, HOST_LABELS)
        return self

    @property
    def scope(self) -> str:
        """Which subjects this rule is shown."""
        return "host" if self.metric in HOST_METRICS else "part"

    @property
    def topic(self) -> str:
        """Each metric and direction is a trouble of its own."""
        return f"{self.kind}/{self.metric}/{'below' if self.above is None else 'above'}"

    def _limit(self, slack: float) -> float:
        return (self.below or 0) + slack if self.above is None else self.above - slack

    def _breaches(self, values: list[float | None], slack: float) -> list[float]:
        limit = self._limit(slack)
        if self.above is not None:
            return [value for value in values if value is not None and value > limit]
        return [value for value in values if value is not None and value < limit]

    def judge(self, subject: Host | Part, firing: Alert | None) -> bool | None:
        """It is clear only while at least as many readings are known as when it last held."""
        values = METRICS[self.metric](subject)
        if self._breaches(values, self.hysteresis if firing else 0):
            return True
        if firing is None:
            return False
        known = len(values) - values.count(None)
        return False if known and known >= min(len(values), _readings(firing)) else None

    def describe(self, subject: Host | Part, currency: str) -> Finding:
        """Give the worst reading, and the device that gave it."""
        values = METRICS[self.metric](subject)
        slack = 0 if self._breaches(values, 0) else self.hysteresis
        breaches = self._breaches(values, slack)
        worst = min(breaches) if self.above is None else max(breaches)
        show = text.percent if self.metric in FRACTIONS else "{:,.6g}".format
        limit = f"{'under' if self.above is None else 'over'} {show(self._limit(slack))}"
        if slack:
            limit += ", where it resolves"
        name, hourly, which = subject.key, subject.hourly, ""
        if isinstance(subject, Part):
            workload, host = subject.identity.workload, subject.host.key
            name = f"{workload} on {host}" if workload else host
            hourly = None if hourly is None else hourly * subject.size
            if len(values) > 1:
                names = [str(device.index) for device in subject.devices] or list(subject.facts)
                which = f" on device {names[values.index(worst)]}"
        others = f" {len(breaches)} of {len(values)} devices are." if len(breaches) > 1 else ""
        summary = f"{name}: {self.metric}{which} is {show(worst)}, {limit}.{others} {self.summary}"
        return Finding(
            subject=name,
            summary=summary.strip(),
            money_per_month=monthly(hourly),
            details={"value": worst, "readings": len(values) - values.count(None)},
        )


def _readings(alert: Alert) -> float:
    count = alert.details["readings"]
    return count if isinstance(count, int | float) else 0
