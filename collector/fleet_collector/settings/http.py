"""The `[http]` table of collector.toml."""

import re
from typing import Self

from pydantic import Field, model_validator

from fleet_core.errors import InputError
from fleet_core.settings import ConfigPath, Duration, Section, Size
from fleet_core.units import MINUTE

MAX_DEADLINE = 10 * MINUTE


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
