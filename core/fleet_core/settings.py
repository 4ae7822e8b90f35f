"""Loading TOML configuration, and the sections that both daemons have."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from fleet_core.decoding import check_encoding, read_text
from fleet_core.errors import InputError, suggest
from fleet_core.units import parse_duration, parse_fraction, parse_size

if TYPE_CHECKING:
    from fleet_core.mqtt import Broker

_folder: ContextVar[Path | None] = ContextVar("folder", default=None)


def _beside_config(path: Path) -> Path:
    # Outside systemd, credentials are read from where the shipped units take them.
    text = os.path.expandvars(path).replace("$CREDENTIALS_DIRECTORY", "credentials")
    return ((_folder.get() or Path()) / Path(text).expanduser()).absolute()


def check_url(url: str, schemes: Iterable[str] = ("http", "https")) -> str:
    """Return `url` if it has a host and one of `schemes`. The error never repeats the URL."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in schemes and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(
            f"write an address like {' or '.join(f'{s}://host:port' for s in schemes)}"
        )
    return url


Duration = Annotated[float, BeforeValidator(parse_duration)]
Percentage = Annotated[float, BeforeValidator(parse_fraction)]
Size = Annotated[int, BeforeValidator(parse_size)]
ConfigPath = Annotated[Path, AfterValidator(_beside_config)]
Encoding = Annotated[str, AfterValidator(lambda name: name and check_encoding(name) and name)]
HttpUrl = Annotated[str, AfterValidator(lambda url: check_url(url).rstrip("/"))]


class Section(BaseModel):
    """A table of a configuration file. Each field's description is its documentation."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_default=True, defer_build=True, allow_inf_nan=False
    )


class LogSettings(Section):
    """Logging."""

    level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least level that is logged."
    )
    format: Literal["text", "json"] = Field("text", description="`text` is logfmt.")


class MqttSettings(Section):
    """The broker."""

    url: Annotated[str, AfterValidator(lambda url: check_url(url, ("mqtt", "mqtts")))] = Field(
        "mqtt://127.0.0.1:1883", description="`mqtts://` turns on TLS.", repr=False
    )
    username: str | None = Field(None, description="The user to log in as.")
    password: SecretStr | None = Field(None, description="Prefer `password_file`.")
    password_file: ConfigPath | None = Field(None, description="A file that holds the password.")
    ca_file: ConfigPath | None = Field(
        None, description="The authority to trust, in place of the system's."
    )
    cert_file: ConfigPath | None = Field(None, description="A client certificate, for mutual TLS.")
    key_file: ConfigPath | None = Field(None, description="The client certificate's key.")

    @model_validator(mode="after")
    def _tls_is_on(self) -> Self:
        if (self.ca_file or self.cert_file) and not self.url.startswith("mqtts:"):
            raise ValueError("certificates are set but TLS is off; start url with mqtts://")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self

    def certificates(self) -> dict[str, float]:
        """Return when the certificates end, by key. A bundle of authorities lasts to its last."""
        from fleet_core.tls import end_dates

        own, trusted = end_dates(self.cert_file), end_dates(self.ca_file)
        ends = {"mqtt.cert_file": min(own, default=0), "mqtt.ca_file": max(trusted, default=0)}
        return {key: end for key, end in ends.items() if end}

    def broker(self) -> "Broker":
        """Return the connection details, with the password read and the certificates checked."""
        from fleet_core.mqtt import Broker
        from fleet_core.tls import client_context

        files = {key: getattr(self, key) for key in ("ca_file", "cert_file", "key_file")}
        files = {key: str(path) for key, path in files.items() if path}
        if files:
            try:
                client_context(**files)
            except OSError as error:
                named = ", ".join(f"mqtt.{key} ({path})" for key, path in files.items())
                raise InputError(f"cannot load {named}: {error}") from None
        broker = Broker.from_url(self.url)
        password = read_secret(self.password, self.password_file, "mqtt.password_file")
        return dataclasses.replace(
            broker,
            username=self.username or broker.username,
            password=password or broker.password,
            **files,
        )


class Settings(BaseSettings):
    """A whole configuration file. FLEET_ variables override it, with `__` between levels."""

    model_config = SettingsConfigDict(
        env_prefix="FLEET_",
        env_nested_delimiter="__",
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
    )

    log: LogSettings = Field(default_factory=LogSettings)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Put the environment above the file."""
        return env_settings, init_settings


_LONG_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]{0,200}+"|'[^'\n]{0,200}+')[ \t]*+){100}"""
)

SettingsT = TypeVar("SettingsT", bound=Settings)


def default_state_dir(daemon: str) -> Path:
    """Return where a daemon keeps its state when the configuration does not say."""
    service = Path(f"/var/lib/fleetctl-{daemon}")
    if os.access(service, os.R_OK):
        return service
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "fleetctl" / daemon


def find_config(given: Path | None, daemon: str) -> Path | None:
    """Return the file named by --config, else the daemon's file in /etc/fleetctl if it exists."""
    system = Path(f"/etc/fleetctl/{daemon}.toml")
    return given or (system if os.access(system, os.F_OK) else None)


def read_toml(path: Path) -> dict[str, Any]:
    """Return the contents of a TOML file."""
    text = read_text(path)
    # The parser's memory grows with the square of a dotted key's parts.
    if key := _LONG_KEY.search(text):
        line = text.count("\n", 0, key.start()) + 1
        raise InputError(f"{path}: line {line}: a key has over 100 dotted parts")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: not valid TOML: its brackets are nested too deeply") from None
    except ValueError as error:  # also of an integer with thousands of digits
        raise InputError(f"{path}: not valid TOML: {str(error).partition(';')[0]}") from None


def read_secret(value: SecretStr | None, file: Path | None, key: str) -> str | None:
    """Return a secret from its file if one is set, else from the configuration itself."""
    if file is None:
        return value.get_secret_value() if value else None
    try:
        secret = read_text(file).strip()
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if not secret:
        raise InputError(f"{key}: {file} is empty")
    return secret


def load(
    model: type[SettingsT], path: Path | None, values: Mapping[str, Any] | None = None
) -> SettingsT:
    """Return the settings in `path` and the environment. `values` stands in for the file's text."""
    if values is None:
        values = read_toml(path) if path else {}
    place = str(path) if path else "configuration"
    if reserved := [key for key in values if key.startswith("_")]:
        raise InputError(f"{place}: {reserved[0]}: unknown key")
    token = _folder.set(path.parent if path else None)
    try:
        return model(**values)
    except ValidationError as error:
        raise InputError(f"{place}: {explain(error, model)}") from None
    except SettingsError as error:
        raise InputError(f"a FLEET_ environment variable is not valid JSON: {error}") from None
    finally:
        _folder.reset(token)


def first_fault(error: ValidationError) -> Mapping[str, Any]:
    """A misspelt key also makes the right one missing; the misspelling is the useful half."""
    return min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    """Return a validation error's first fault as 'key: cause', without the value given."""
    fault = first_fault(error)
    steps = fault["loc"]
    key = "".join(f"[{s + 1}]" if isinstance(s, int) else f".{s}" for s in steps).lstrip(".")
    cause = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        known = sorted(_keys_at(model, steps[:-1]) - {steps[-1]})
        cause = "unknown key" + (suggest(str(steps[-1]), known) or f"; use {', '.join(known)}")
    variable = "FLEET_" + "__".join(map(str, steps)).upper()
    if variable in os.environ:
        key += f" (from {variable})"
    return f"{key}: {cause}" if key else cause


def sections_in(annotation: Any) -> list[type[BaseModel]]:
    """Return the models inside a field's type, such as `list[A | B] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in sections_in(argument)]


def _keys_at(model: type[BaseModel], steps: Iterable[str | int]) -> set[str]:
    models = [model]
    for step in steps:
        fields = [m.model_fields[str(step)] for m in models if step in m.model_fields]
        models = [inner for field in fields for inner in sections_in(field.annotation)] or models
    return {field.alias or name for m in models for name, field in m.model_fields.items()}
