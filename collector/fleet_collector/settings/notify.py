"""The `[[notify]]` and `[links]` tables of collector.toml. Secrets are read only when asked for."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from fleet_collector.settings.schedule import parse_cron
from fleet_core.settings import ConfigPath, Duration, HttpUrl, Section, check_url
from fleet_core.units import parse_zone
from fleet_rules.alerts import Severity
from fleet_rules.selectors import Selector


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _secret_url(url: SecretStr) -> SecretStr:
    check_url(url.get_secret_value())
    return url


def _cron(text: str) -> str:
    parse_cron(text)
    return text


def _zone(name: str) -> str:
    parse_zone(name)
    return name


class LinkSettings(Section):
    """Where the links in each alert lead."""

    collector_url: HttpUrl | None = Field(
        None, description="Where people open the web app. Each alert then links to its page there."
    )
    runbook_url: HttpUrl | None = Field(
        None, description="Where you publish docs/runbook.md. Default: the alert's own page."
    )
    grafana_url: HttpUrl | None = Field(
        None, description="The Grafana that holds the shipped dashboards."
    )


class NotifySettings(Section):
    """A receiver of alerts."""

    type: Annotated[
        Literal["alertmanager", "pagerduty", "slack", "webhook"], BeforeValidator(_folded)
    ] = Field("webhook", description="`alertmanager`, `pagerduty`, `slack` or `webhook`.")
    name: str | None = Field(
        None, min_length=1, description="Its name in logs and status. Default: its type."
    )
    url: Annotated[SecretStr, AfterValidator(_secret_url)] | None = Field(
        None, description="Where to post. PagerDuty's default is its public Events API."
    )
    url_file: ConfigPath | None = Field(
        None, description="A file that holds `url`. A Slack address is a secret."
    )
    routing_key: SecretStr | None = Field(None, description="Prefer `routing_key_file`.")
    routing_key_file: ConfigPath | None = Field(
        None, description="A file that holds PagerDuty's integration key."
    )
    token: SecretStr | None = Field(None, description="Prefer `token_file`.")
    token_file: ConfigPath | None = Field(
        None, description="A file that holds a bearer token, for Alertmanager or a webhook."
    )
    ca_file: ConfigPath | None = Field(
        None, description="The authority to trust, in place of the system's."
    )
    severities: Annotated[
        list[Annotated[Severity, BeforeValidator(_folded)]] | None, BeforeValidator(_listed)
    ] = Field(
        None,
        description="The severities to send. Default: all; for PagerDuty, `critical`; "
        "for a webhook with `heartbeat`, none.",
    )
    teams: Annotated[list[str] | None, BeforeValidator(_listed)] = Field(
        None,
        description="The teams whose alerts to send. `unassigned` means alerts without a team. "
        "Default: all.",
    )
    match: Selector = Field(
        {},
        description='Send only the alerts with these labels, such as `{ project = ["a", "b-*"] }`.',
    )
    findings: Literal["digest", "immediate", "off"] | None = Field(
        None, description="How to send money findings. Default: `digest`; for PagerDuty, `off`."
    )
    digest: Annotated[str, AfterValidator(_cron)] = Field(
        "0 9 * * mon", description="When the digest goes out, as a crontab line."
    )
    timezone: Annotated[str, AfterValidator(_zone)] = Field(
        "UTC", description="The time zone of `digest`."
    )
    heartbeat: bool = Field(
        False, description="Send the heartbeat here each minute, for a dead man's switch."
    )
    timeout: Duration = Field(10.0, gt=0, description="The deadline of one request.")
    max_queued: int = Field(
        10_000, ge=1, description="Messages kept while the receiver is down or behind."
    )

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for key in ("url", "routing_key", "token"):
            if getattr(self, key) and getattr(self, f"{key}_file"):
                raise ValueError(f"set {key} or {key}_file, not both")
        keyed = self.routing_key or self.routing_key_file
        if self.type == "pagerduty" and not keyed:
            raise ValueError("pagerduty needs routing_key_file (or routing_key)")
        if self.type != "pagerduty" and keyed:
            raise ValueError('a routing key needs type = "pagerduty"')
        if self.type != "pagerduty" and not (self.url or self.url_file):
            raise ValueError(f"{self.type} needs url or url_file")
        if self.type == "pagerduty" and self.findings == "digest":
            raise ValueError('PagerDuty takes no digest; set findings to "off" or "immediate"')
        if self.heartbeat and self.type in ("pagerduty", "slack"):
            raise ValueError(
                f"the heartbeat would reach a person each minute through {self.type}; "
                "send it to a webhook or alertmanager"
            )
        return self
