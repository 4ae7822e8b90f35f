"""The `[prometheus]` table."""

import re
import ssl
from typing import Annotated

from pydantic import AfterValidator, Field

from fleet_core.errors import InputError
from fleet_core.labels import label_key
from fleet_core.metrics.labels import MEANINGS
from fleet_core.settings import ConfigPath, Duration, HttpUrl, Section, read_secret
from fleet_core.tls import client_context
from fleet_core.units import DAY, MINUTE

_NAME = r"[a-zA-Z_][a-zA-Z0-9_]*"
_MATCHER = rf"""\s*{_NAME}\s*(?:=~|!~|!=|=)\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*"""


def _matchers(selector: str) -> str:
    text = selector.strip().removeprefix("{").removesuffix("}").strip().removesuffix(",")
    if text and not re.fullmatch(f"{_MATCHER}(?:,{_MATCHER})*", text):
        raise ValueError("""write label matchers with quoted values, like {cluster="prod"}""")
    return text


def _base(url: str) -> str:
    if "?" in url or "#" in url:  # what follows may be a secret, and the address is printed
        raise ValueError("end the address before ? or #, and give any token or password as a file")
    return url


def _mapping(labels: dict[str, str]) -> dict[str, str]:
    for name in labels.values():
        if name and not re.fullmatch(_NAME, name):
            raise ValueError(f"{name!r} is not the name of a Prometheus label")
    return {key if key in MEANINGS else label_key(key): name for key, name in labels.items()}


class PrometheusSettings(Section):
    """A Prometheus-compatible server to follow. With it, `[mqtt]` may be left out."""

    url: Annotated[HttpUrl, AfterValidator(_base)] = Field(
        description="The server, with any prefix before `/api/v1`.", repr=False
    )
    selector: Annotated[str, AfterValidator(_matchers)] = Field(
        "", description='Read only the series that match, such as `{cluster="prod"}`.'
    )
    labels: Annotated[dict[str, str], AfterValidator(_mapping)] = Field(
        {}, description='The label that holds each meaning, such as `{host = "node"}`.'
    )
    token_file: ConfigPath | None = Field(None, description="A file that holds a bearer token.")
    username: str | None = Field(None, description="The user, for basic authentication.")
    password_file: ConfigPath | None = Field(None, description="A file that holds the password.")
    ca_file: ConfigPath | None = Field(
        None, description="The authority to trust, in place of the system's."
    )
    tenant: str | None = Field(
        None, pattern=r"^[!-~]+$", description="The tenant, for Mimir, Cortex or Thanos."
    )
    tenant_header: str = Field(
        "X-Scope-OrgID", pattern=r"^[A-Za-z0-9-]+$", description="The header that names the tenant."
    )
    timeout: Duration = Field(MINUTE, gt=0, description="A query that takes longer is split.")
    interval: Duration = Field(30, ge=1, description="How often to ask for new samples.")
    delay: Duration = Field(
        30, ge=1, description="How far to stay behind, so that every scrape has reached the server."
    )
    bill_gaps: Duration = Field(
        DAY, le=7 * DAY, description="A device's gap up to this long is billed as unobserved."
    )

    def headers(self) -> dict[str, str]:
        """Return the login and the tenant. Files are read each time, since tokens are rotated."""
        from fleet_core import http  # most commands make no request

        headers = http.bearer(read_secret(None, self.token_file, "the token file"))
        password = read_secret(None, self.password_file, "the password file")
        if bool(self.username) != bool(password) or (headers and password):
            raise InputError("give a token file, or else both a username and a password file")
        if self.username and password:
            headers = http.basic(self.username, password)
        return headers | ({self.tenant_header: self.tenant} if self.tenant else {})

    def tls(self) -> ssl.SSLContext | None:
        """Return the context for an https address."""
        try:
            return client_context(self.ca_file) if self.url.startswith("https") else None
        except OSError as error:
            raise InputError(f"cannot load the CA file {self.ca_file}: {error}") from None
