"""The `[[collectors]]` tables: the other collectors that a report on many sites asks."""

import os
import re
import ssl
from collections import Counter
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fleet_collector.settings.http import MAX_DEADLINE, check_token
from fleet_core.errors import InputError
from fleet_core.settings import ConfigPath, Duration, HttpUrl, Section, read_secret
from fleet_core.tls import client_context

MAX_COLLECTORS = 64
LOCAL = "local"  # what a report calls this machine's own ledger


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,99}", name):
        raise ValueError("write a name like ams1, of letters, digits and _ . : -")
    if name.casefold() == LOCAL:
        raise ValueError(f"{LOCAL} stands for this machine's own ledger; choose another name")
    return name


def _check_base(url: str) -> str:
    if re.search(r"[?#@\s\\]", url):  # it may hold a secret, and the address is shown
        raise ValueError("write the address alone, with no login or query; a token has its own key")
    return url


BaseUrl = Annotated[HttpUrl, AfterValidator(_check_base)]


class ListedCollector(Section):
    """Another site's collector, for `report --source sites` and the app."""

    name: Annotated[str, AfterValidator(_check_name)] = Field(
        description="What reports call it, such as `ams1`."
    )
    url: BaseUrl = Field(description="Its address, with any prefix of a proxy.")
    token_file: ConfigPath | None = Field(None, description="A file that holds a viewer's token.")
    token_env: str | None = Field(
        None,
        pattern=r"^[A-Z_][A-Z0-9_]*$",
        description="The environment variable that holds the token, in place of a file.",
    )
    ca_file: ConfigPath | None = Field(
        None, description="The authority to trust, in place of the system's."
    )
    timeout: Duration = Field(
        20, gt=0, le=MAX_DEADLINE, description="How long one report waits for it, in all."
    )
    app_url: BaseUrl | None = Field(
        None, description="Where browsers reach its app, for links. Default: `url`."
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.token_file and self.token_env:
            raise ValueError("give token_file or token_env, not both")
        if self.ca_file and not self.url.startswith("https:"):
            raise ValueError("ca_file is set but TLS is off; start url with https://")
        return self

    def token(self) -> str | None:
        """Return the token. It is read each time, since tokens are rotated."""
        if not self.token_env:
            return check_token(read_secret(None, self.token_file, "token_file"), "token_file")
        if not (token := os.environ.get(self.token_env, "").strip()):
            # A token that was put in this key by mistake must not be repeated.
            raise InputError("the variable that token_env names is not set")
        return check_token(token, self.token_env)

    def tls(self) -> ssl.SSLContext | None:
        """Return the context for an https address."""
        try:
            return client_context(self.ca_file) if self.url.startswith("https") else None
        except OSError as error:
            raise InputError(f"cannot load ca_file ({self.ca_file}): {error.strerror}") from None


def check_collectors(listed: list[ListedCollector]) -> list[ListedCollector]:
    """Return a list in which each collector has a name of its own."""
    if len(listed) > MAX_COLLECTORS:
        raise ValueError(f"list at most {MAX_COLLECTORS} collectors")
    for name, times in Counter(each.name.casefold() for each in listed).items():
        if times > 1:
            raise ValueError(f"{times} collectors are named {name}; give each its own name")
    return listed
