"""The `[http]` table of collector.toml."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, IPvAnyNetwork, model_validator

from fleet_collector.callers import Role, check_teams
from fleet_core.errors import InputError
from fleet_core.settings import ConfigPath, Duration, Section, Size
from fleet_core.units import DAY, MINUTE

MAX_DEADLINE = 10 * MINUTE


class ProxyGroup(Section):
    """What the members of a group may do. Someone in no listed group is refused."""

    name: str = Field(min_length=1, description="As the proxy sends it, or `*` for everyone.")
    role: Role = Field("viewer", description="Their role.")
    teams: Annotated[tuple[str, ...], Field(min_length=1), AfterValidator(check_teams)] | None = (
        Field(None, description="The teams that they see. Default: the whole fleet.")
    )


class ProxySettings(Section):
    """Single sign-on, through a reverse proxy that names the user in a header."""

    addresses: tuple[IPvAnyNetwork, ...] = Field(
        min_length=1, description="The proxy's addresses or networks. Only they are believed."
    )
    user_header: str = Field("X-WEBAUTH-USER", description="The header with the user's name.")
    groups_header: str = Field("X-WEBAUTH-GROUPS", description="The header with their groups.")
    separator: str = Field(",", min_length=1, description="What stands between two groups.")
    groups: tuple[ProxyGroup, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _trusts_only_some(self) -> Self:
        if everyone := next((net for net in self.addresses if not net.prefixlen), None):
            raise ValueError(f"addresses: {everyone} lets anyone name any user; list the proxy's")
        return self


class HttpSettings(Section):
    """The server behind `listen`."""

    deadline: Duration = Field(
        MINUTE, gt=0, le=MAX_DEADLINE, description="A request is given up after this long."
    )
    memory: Size = Field(
        2**30, ge=2**27, description="The most that the process which answers requests may use."
    )
    cert_file: ConfigPath | None = Field(None, description="A certificate, which turns on TLS.")
    key_file: ConfigPath | None = Field(None, description="The certificate's key.")
    session: Duration = Field(7 * DAY, gt=0, description="How long a browser stays signed in.")
    proxy: ProxySettings | None = None

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self


def check_token(token: str | None, place: str) -> str | None:
    """Return a token that a header can carry."""
    if token and not re.fullmatch(r"[!-~]+", token):
        raise InputError(f"{place}: a token is one word of ASCII; try `openssl rand -hex 32`")
    return token or None
