"""agent.toml."""

import socket
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    model_validator,
)

from fleet_agent.devices.settings import DeviceSettings
from fleet_agent.power.settings import PowerSettings
from fleet_agent.schedulers.settings import KubernetesSettings, SlurmSettings
from fleet_core.errors import InputError
from fleet_core.labels import check_labels, spell_key
from fleet_core.messages import MAX_LABEL_LENGTH
from fleet_core.metrics.engines import EngineName
from fleet_core.settings import (
    ConfigPath,
    Duration,
    HttpUrl,
    MqttSettings,
    Section,
    Settings,
    Size,
    default_state_dir,
    find_config,
    load,
)
from fleet_core.topics import Origin
from fleet_core.units import HOUR

MAX_ENGINES = 64
SHORTEST_INTERVAL = 1.0
# A built-in key in the plural, or with its letters in another order.
_SLIPS = {
    slip: key for key in ("site", "rack", "team") for slip in (f"{key}s", "".join(sorted(key)))
}

Name = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_LABEL_LENGTH)]


def _own_labels(labels: object) -> dict[str, str]:
    """Take a whole number, such as a cost centre's, as text."""
    if not isinstance(labels, dict):
        raise InputError('write a table such as { project = "atlas" }')
    for key, value in labels.items():
        if type(value) not in (str, int):
            raise InputError(f"put the value of {key} in quotes, and its key too if it has a dot")
    return check_labels({key: str(value) for key, value in labels.items()})


OwnLabels = Annotated[dict[str, str], BeforeValidator(_own_labels)]


def _check_interval(seconds: float) -> float:
    if not SHORTEST_INTERVAL <= seconds <= HOUR:
        raise ValueError("must be from 1s to 1h")
    return seconds


class Labels(Section):
    """Where this host is, and whose it is. Any other key is a label of your own."""

    model_config = ConfigDict(extra="allow")

    site: Name = Field("", description="The data centre or region. Part of the MQTT topic.")
    rack: Name = Field("", description="The rack, for power budgets.")
    team: Name = Field("", description="Who pays for what no workload rule gives to another team.")
    resource_id: Name = Field(
        "", description="This machine's id on its cloud's bill. Default: read from local files."
    )

    @model_validator(mode="before")
    @classmethod
    def _spelt(cls, labels: Any) -> Any:
        if not isinstance(labels, dict):
            return labels
        own = {
            key: value for key, value in labels.items() if spell_key(key) not in cls.model_fields
        }
        for key in own:
            if near := _SLIPS.get(spell_key(key)) or _SLIPS.get("".join(sorted(spell_key(key)))):
                raise InputError(f"{key} is too like {near} to be a label; did you mean {near}?")
        return {spell_key(key): labels[key] for key in labels if key not in own} | _own_labels(own)

    @property
    def own(self) -> dict[str, str]:
        """The labels that are not built in."""
        return dict(self.model_extra or {})


class SpoolSettings(Section):
    """Samples that await acknowledgement. Past a limit the oldest are dropped and counted."""

    max_age: Duration = Field(72 * HOUR, gt=0, description="How much sampled time to hold.")
    max_size: Size = Field(512 * 2**20, ge=2**16, description="How much disk to use.")


class DiscoverySettings(Section):
    """Finding serving engines among this host's processes."""

    enabled: bool = Field(True, description="When off, only `[[engines]]` are read.")
    every: Duration = Field(
        30, description="How often to look. A new process on a device prompts a look at once."
    )
    pod_logs: ConfigPath = Field(
        Path("/var/log/pods"), description="The kubelet's log folder, whose entries name the pods."
    )


class EngineSettings(Section):
    """A serving engine. Needed only where discovery misses it, or to override what it finds."""

    url: HttpUrl = Field(description="The server, or its metrics page.", repr=False)
    engine: EngineName | None = Field(None, description="Its kind. Default: detected.")
    devices: tuple[int | str, ...] | None = Field(
        None,
        description="Indexes or ids of the devices that it owns; `[]` for none. "
        "Default: the host's devices, less those seen in other hands.",
    )
    workload: Name = Field("", description="The deployment's name. Default: the model's.")
    team: Name = Field("", description="Who pays for it. Default: the host's team.")
    labels: OwnLabels = Field({}, description='Its own, such as `{ project = "atlas" }`.')
    model: Name = Field("", description="Replaces the model name that the engine gives.")
    models: tuple[str, ...] = Field(
        (), description="The models to count, such as one stage of a Triton ensemble. Default: all."
    )
    precision: Name = Field("", description="Of the weights, such as `fp8`.")
    role: Literal["unified", "prefill", "decode", "frontend"] | None = Field(
        None, description="Its part in a split deployment. Default: detected."
    )
    unit: Name = Field(
        "", description="What a Triton model without tokens makes, such as `images`."
    )
    scrape: bool = Field(True, description="When off, it owns devices but is never contacted.")
    api_key: SecretStr | None = Field(None, description="Prefer `api_key_file`.")
    api_key_file: ConfigPath | None = Field(None, description="A file that holds its API key.")
    ca_file: ConfigPath | None = Field(None, description="The authority to trust for `https://`.")

    @property
    def address(self) -> tuple[str, int]:
        """The host and port, with one spelling for this host."""
        url = urlsplit(self.url)
        host = "127.0.0.1" if url.hostname in ("localhost", "0.0.0.0") else url.hostname or ""
        return host, url.port or (443 if url.scheme == "https" else 80)


class WorkloadRule(Section):
    """Names a workload. Patterns take `*` and `?`; the first rule whose patterns all match wins."""

    unit: str = Field("", description="Pattern for the systemd unit, such as `train@*.service`.")
    pod: str = Field("", description="Pattern for the Kubernetes pod's name.")
    namespace: str = Field("", description="Pattern for the pod's namespace.")
    job: str = Field("", description="Pattern for the Slurm job's name.")
    account: str = Field("", description="Pattern for the Slurm job's account.")
    model: str = Field("", description="Pattern for the model that an engine serves.")
    workload: Name = Field("", description="The name to give it.")
    team: Name = Field("", description="Who pays for it.")
    purpose: Literal["", "inference", "training"] = Field("", description="What it does.")
    labels: OwnLabels = Field({}, description='Its own, such as `{ project = "atlas" }`.')

    @property
    def patterns(self) -> dict[str, str]:
        """The patterns that are set."""
        keys = ("unit", "pod", "namespace", "job", "account", "model")
        return {key: getattr(self, key) for key in keys if getattr(self, key)}

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.patterns:
            raise ValueError("say what it matches: unit, pod, namespace, job, account or model")
        if not (self.workload or self.team or self.purpose or self.labels):
            raise ValueError("say what it sets: workload, team, purpose or labels")
        return self


def _check_distinct(engines: tuple[EngineSettings, ...]) -> tuple[EngineSettings, ...]:
    seen: dict[object, int] = {}
    for number, engine in enumerate(engines, 1):
        path = urlsplit(engine.url).path.removesuffix("/metrics").removesuffix("/v1")
        if (first := seen.setdefault((engine.address, path), number)) != number:
            raise ValueError(
                f"entries {first} and {number} are one server, whose tokens would count twice; "
                "remove one"
            )
    return engines


class AgentSettings(Settings):
    """The agent."""

    host: Name = Field(
        default_factory=socket.gethostname,
        min_length=1,
        description="This host's name, unique among its collector's hosts. Default: the system's.",
    )
    interval: Annotated[Duration, AfterValidator(_check_interval)] = Field(
        10, description="The time between samples, from 1s to 1h."
    )
    state_dir: ConfigPath = Field(
        default_factory=lambda: default_state_dir("agent"),
        description="Holds the spool. Default: /var/lib/fleetctl-agent if it exists, "
        "else ~/.local/state/fleetctl/agent.",
    )
    resource_id_file: ConfigPath = Field(
        Path("/var/lib/cloud/data/instance-id"),
        description="Holds the machine's id, where neither a label nor the firmware gives it.",
    )
    mqtt: MqttSettings = Field(default_factory=MqttSettings)
    labels: Labels = Field(default_factory=Labels)
    spool: SpoolSettings = Field(default_factory=SpoolSettings)
    devices: DeviceSettings = Field(default_factory=DeviceSettings)
    power: PowerSettings = Field(default_factory=PowerSettings)
    discovery: DiscoverySettings = Field(default_factory=DiscoverySettings)
    kubernetes: KubernetesSettings = Field(default_factory=KubernetesSettings)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)
    engines: Annotated[tuple[EngineSettings, ...], AfterValidator(_check_distinct)] = Field(
        (), max_length=MAX_ENGINES
    )
    workloads: tuple[WorkloadRule, ...] = ()

    @property
    def origin(self) -> Origin:
        """The site and host that this agent publishes as."""
        return Origin(self.labels.site, self.host)


def load_settings(config: Path | None) -> AgentSettings:
    """Return the settings in `config`, else those in /etc/fleetctl/agent.toml or the defaults."""
    return load(AgentSettings, find_config(config, "agent"))
