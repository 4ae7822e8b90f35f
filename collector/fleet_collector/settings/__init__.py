"""collector.toml."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from fleet_collector import callers
from fleet_collector.settings.advisor import AdvisorSettings
from fleet_collector.settings.collectors import ListedCollector, check_collectors
from fleet_collector.settings.files import FileSettings
from fleet_collector.settings.http import HttpSettings
from fleet_collector.settings.notify import LinkSettings, NotifySettings
from fleet_collector.settings.prometheus import PrometheusSettings
from fleet_collector.settings.unchanged import UntilChanged
from fleet_core import settings
from fleet_core.errors import InputError
from fleet_core.labels import label_key
from fleet_core.settings import ConfigPath, Duration, Encoding, HttpUrl, MqttSettings, Section, Size
from fleet_core.tls import end_dates
from fleet_core.units import DAY, HOUR, MINUTE
from fleet_cost.sheets import Layout
from fleet_cost.tables import Tables, load_tables
from fleet_cost.unit_costs import Breakdown
from fleet_cost.usage import AMOUNT_FIELDS

AGENT_KEYS = frozenset(
    ("host", "interval", "labels", "spool", "devices", "power", "discovery", "engines", "workloads")
) | {"kubernetes", "slurm", "resource_id_file"}

_TABLE_KEYS = (
    *("prices", "capacity", "hosts", "racks", "sites", "mappings", "budgets", "sharing"),
    *("splits", "api_prices", "catalogue"),
)
_last_tables = UntilChanged[Tables]()


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of 'host:port' or '[::1]:port'."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise ValueError('write an address like 127.0.0.1:9470, or "off"')
    return match[1] or match[2], int(match[3])


def _check_listen(address: str) -> str:
    if address != "off":
        split_address(address)
    return address


def _check_currency(code: str) -> str:
    if not re.fullmatch("[A-Za-z]{3}", code):
        raise ValueError("write a three-letter code such as USD or EUR")
    return code.upper()


def _tag_key(text: str) -> str:
    if (key := label_key(text)) in ("ledger", "revision", *AMOUNT_FIELDS, *Breakdown._fields):
        raise ValueError(f"cost entries already have a {key}, so that label cannot be a tag")
    return key


class InfluxSettings(Section):
    """InfluxDB, for Grafana. Without this table the collector uses SQLite alone."""

    url: HttpUrl = Field("http://127.0.0.1:8086", description="The server.", repr=False)
    database: str = Field(
        "fleet",
        pattern=r"^[^/\\\x00-\x1f]+$",
        description="The database, or on InfluxDB 2 the bucket.",
    )
    org: str | None = Field(None, description="The organization; InfluxDB 2 needs it.")
    username: str | None = Field(None, description="InfluxDB 1: the user.")
    password: SecretStr | None = Field(None, description="Prefer `password_file`.")
    password_file: ConfigPath | None = Field(None, description="A file that holds the password.")
    token: SecretStr | None = Field(None, description="InfluxDB 2 and 3. Prefer `token_file`.")
    token_file: ConfigPath | None = Field(None, description="A file that holds the token.")
    ca_file: ConfigPath | None = Field(
        None, description="The authority to trust, in place of the system's."
    )
    retention: Duration = Field(
        0,
        description="How long a new database keeps cost entries; `0s` is for ever.",
    )
    labels: list[Annotated[str, AfterValidator(_tag_key)]] = Field(
        [], max_length=16, description="The labels of your own that become tags of cost entries."
    )
    max_label_values: int = Field(
        1000, ge=1, description="Values of one such tag. Those that come later read `other`."
    )
    raw: bool = Field(True, description="Whether to write raw samples as well as cost entries.")
    raw_retention: Duration = Field(
        7 * DAY, ge=HOUR, description="How long a new database keeps raw samples."
    )
    raw_interval: Duration = Field(
        0, description="Write one raw sample per host in this time. No cost figure changes."
    )
    outbox_size: Size = Field(
        2**30,
        description="Disk for points that wait. Past it the oldest raw ones are dropped, and "
        "counted; cost entries never are.",
    )

    @model_validator(mode="after")
    def _retention_is_usable(self) -> Self:
        if 0 < self.retention < HOUR:
            raise ValueError("retention must be 0s or at least 1h")
        return self


class LedgerSettings(Section):
    """What the ledger accepts, and when it archives."""

    compact_above: Size = Field(
        256 * 2**20,
        description="While `ledger.db` holds more than this, its oldest days move to the archive. "
        "They keep their quarter hours there.",
    )
    keep_detail: Duration = Field(
        3 * DAY, ge=DAY, description="A day is not archived until it has been over for this long."
    )
    max_age: Duration = Field(30 * DAY, gt=0, description="An older sample is refused.")
    max_ahead: Duration = Field(
        10 * MINUTE,
        gt=0,
        description="A sample this far ahead of the collector's clock is refused.",
    )
    new_series_per_hour: int = Field(
        500,
        ge=1,
        description="New sets of labels that one host may add for an hour of samples. "
        "The rest are booked as `other`.",
    )
    short_job_names: int = Field(
        1000,
        ge=0,
        description="Names of short jobs that the books take in a day, or from one file. Past "
        "it they are booked as `other`, and only `fleetctl jobs` tells them apart.",
    )
    keep_jobs: Duration = Field(
        400 * DAY,
        ge=DAY,
        description="How long `fleetctl jobs` lists what agents reported. The money stays.",
    )
    retire_after: Duration = Field(
        DAY, gt=0, description="A host that is silent this long retires, unless it is prepaid."
    )


class ReportSettings(Section):
    """Reports."""

    input_weight: float = Field(
        0.25, ge=0, description="What an input token counts as, in output tokens, in blended cost."
    )
    max_label_values: int = Field(
        1000, ge=1, description="Values of one label in a report. The cheapest others read `other`."
    )
    billing_account: str = Field(
        "fleetctl", min_length=1, description="The billing account that FOCUS exports name."
    )
    focus_strict: bool = Field(
        False, description="Keep FOCUS exports to the letter of version 1.2. Columns move."
    )


class CollectorSettings(settings.Settings):
    """The collector, and every command that reads its state."""

    state_dir: ConfigPath = Field(
        default_factory=lambda: settings.default_state_dir("collector"),
        description="The ledger and alert state. Default: `/var/lib/fleetctl-collector` where it "
        "exists, else `~/.local/state/fleetctl/collector`.",
    )
    listen: Annotated[str, AfterValidator(_check_listen)] = Field(
        "127.0.0.1:9470", description="The page and API, or `off`. Beyond loopback, set a token."
    )
    token: SecretStr | None = Field(None, description="The API's token. Prefer `token_file`.")
    token_file: ConfigPath | None = Field(None, description="A file that holds the API's token.")
    sites_served: list[str] = Field(
        [], description="Take samples from these sites only. Default: from all."
    )
    currency: Annotated[str, AfterValidator(_check_currency)] = Field(
        "USD", description="The one currency of prices and reports."
    )
    prices: ConfigPath | None = Field(None, description="Your prices. Default: list prices.")
    capacity: ConfigPath | None = Field(None, description="Committed and owned devices.")
    hosts: ConfigPath | None = Field(None, description="Labels that override the agents'.")
    racks: ConfigPath | None = Field(None, description="Racks' power budgets.")
    sites: ConfigPath | None = Field(None, description="Providers, PUE, tariffs and carbon.")
    known_labels: list[Annotated[str, AfterValidator(label_key)]] = Field(
        [], description="Labels that rules and routes may name before any source has sent them."
    )
    mappings: ConfigPath | None = Field(None, description="Labels that follow from others.")
    budgets: ConfigPath | None = Field(None, description="Monthly budgets, by team or label.")
    sharing: ConfigPath | None = Field(None, description="How statements share idle capacity.")
    splits: ConfigPath | None = Field(None, description="Workloads that several payers share.")
    api_prices: ConfigPath | None = Field(None, description="Hosted-API prices to compare with.")
    catalogue: ConfigPath | None = Field(None, description="Accelerators to add or override.")
    rules: ConfigPath | None = Field(None, description="Alert rules. Default: the shipped ones.")
    encoding: Encoding = Field(
        "", description="Of the tables and the rules, such as `cp1252`. Default: UTF-8."
    )
    files: list[FileSettings] = Field(default_factory=list)
    mqtt: MqttSettings = Field(default_factory=MqttSettings)
    prometheus: PrometheusSettings | None = None
    influxdb: InfluxSettings | None = None
    http: HttpSettings = Field(default_factory=HttpSettings)
    ledger: LedgerSettings = Field(default_factory=LedgerSettings)
    report: ReportSettings = Field(default_factory=ReportSettings)
    advisor: AdvisorSettings = Field(default_factory=AdvisorSettings)
    links: LinkSettings = Field(default_factory=LinkSettings)
    notify: list[NotifySettings] = Field(default_factory=list)
    collectors: Annotated[list[ListedCollector], AfterValidator(check_collectors)] = Field(
        default_factory=list
    )

    @model_validator(mode="after")
    def _files_are_used(self) -> Self:
        for each in self.files:
            if each.path not in vars(self).values():
                raise ValueError(f"files: no key names {each.path}; write it as its key does")
        return self

    def layout(self, path: Path | None) -> Layout:
        """Return how a table or the rules file is written."""
        for each in self.files:
            if each.path == path:
                return Layout(each.encoding or self.encoding, each.date_order, each.columns)
        return Layout(self.encoding)

    @property
    def rules_encoding(self) -> str:
        """The encoding of the rules file."""
        return self.layout(self.rules).encoding

    @property
    def uses_broker(self) -> bool:
        """Whether agents are expected. A collector that only follows Prometheus has no `[mqtt]`."""
        return self.prometheus is None or "mqtt" in self.model_fields_set

    def certificates(self) -> dict[str, float]:
        """Return when the collector's certificates end, by key."""
        served = end_dates(self.http.cert_file)
        return self.mqtt.certificates() | ({"http.cert_file": min(served)} if served else {})

    def tables(self) -> Tables:
        """Return the user's tables and the catalogue, as their files are now."""
        paths = {key: path for key in _TABLE_KEYS if (path := getattr(self, key))}
        try:
            return _last_tables.get(repr(self), [*paths.values()], lambda: self._tables(paths))
        except InputError:  # it quotes a row, which may be any team's
            if not callers.current().limited:
                raise
        raise InputError("one of the collector's tables has a fault; tell whoever runs it")

    def _tables(self, paths: dict[str, Path]) -> Tables:
        tables = load_tables(
            **paths,
            currency=self.currency,
            layouts={path: self.layout(path) for path in paths.values()},
        )
        listed = (*self.known_labels, *(self.influxdb.labels if self.influxdb else ()))
        return dataclasses.replace(tables, label_keys=(*tables.label_keys, *listed))


def load_collector_settings(config: Path | None, *, strict: bool = False) -> CollectorSettings:
    """Return the settings that a command's --config option names.

    One file can configure both halves of `fleetctl up`, and the commands that read its state.
    So the agent's keys are passed over, unless `strict`.
    """
    path = settings.find_config(config, "collector")
    values = settings.read_toml(path) if path else {}
    ours = {key: value for key, value in values.items() if strict or key not in AGENT_KEYS}
    return settings.load(CollectorSettings, path, ours)
