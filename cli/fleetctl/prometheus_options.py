"""The options of `fleetctl import --prometheus`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from fleet_collector.settings.prometheus import PrometheusSettings
from fleet_core.errors import InputError
from fleet_core.settings import explain
from fleetctl.import_options import pairs

_FLAGS = {"url": "prometheus", "labels": "map"}


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="From Prometheus")


Server = Annotated[str, _option("--prometheus", "URL", "Read this server in place of a file.")]
Since = Annotated[str, _option("--since", "TIME", "Start: 30d, a date or an ISO 8601 time.")]
Until = Annotated[str | None, _option("--until", "TIME", "End, not included. Default: now.")]
Selector = Annotated[
    str | None, _option("--selector", "MATCHERS", """Only series like '{cluster="prod"}'.""")
]
Map = Annotated[
    list[str] | None, _option("--map", "MEANING=LABEL", "Which label to use, as in host=node.")
]
TokenFile = Annotated[Path | None, _option("--token-file", "FILE", "It holds a bearer token.")]
Username = Annotated[str | None, _option("--username", "NAME", "For basic authentication.")]
PasswordFile = Annotated[Path | None, _option("--password-file", "FILE", "For --username.")]
CaFile = Annotated[Path | None, _option("--ca-file", "FILE", "The authority to trust.")]
Tenant = Annotated[str | None, _option("--tenant", "NAME", "Sent as X-Scope-OrgID.")]
TenantHeader = Annotated[
    str | None, _option("--tenant-header", "NAME", "Another header, such as THANOS-TENANT.")
]


def server_from(
    url: str, configured: PrometheusSettings | None, mapping: list[str] | None, **given: object
) -> PrometheusSettings:
    """Return what the options say, on top of `[prometheus]` if that is for the same server."""
    same = configured is not None and configured.url == url.rstrip("/")
    values = configured.model_dump() if configured and same else {}
    values |= {key: value for key, value in given.items() if value is not None}
    labels = values.get("labels", {}) | pairs("--map", mapping, "host=node", str.partition)
    try:
        return PrometheusSettings(**values | {"url": url, "labels": labels})
    except ValidationError as error:
        key, _, cause = explain(error, PrometheusSettings).partition(": ")
        raise InputError(f"--{_FLAGS.get(key, key).replace('_', '-')}: {cause}") from None
