"""What every kind of receiver has: an address, secrets, limits and a format."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import urlsplit

from fleet_collector.ledger.alerts.queue import Message
from fleet_collector.settings.notify import LinkSettings, NotifySettings
from fleet_core.errors import InputError
from fleet_core.settings import check_url, read_secret
from fleet_core.tls import client_context


@dataclass(frozen=True, repr=False)
class Address:
    """Where a receiver is, and the secrets that it asks for."""

    url: str
    token: str | None
    routing_key: str | None

    @property
    def fingerprint(self) -> str:
        """What recognises a receiver after it is renamed or moved in the file."""
        return hashlib.sha256(f"{self.url} {self.routing_key}".encode()).hexdigest()

    def scrub(self, words: str) -> str:
        """Return `words` without the secrets, which a server's error may repeat."""
        parts = urlsplit(self.url)
        secrets = [self.token, self.routing_key, parts.password, parts.query]
        secrets += [step for step in parts.path.split("/") if len(step) >= 8]
        for secret in filter(None, secrets):
            words = words.replace(secret, "***")
        return words


class Receiver(ABC):
    """A configured receiver. It formats requests and sends none."""

    default_url: ClassVar[str] = ""
    batch: ClassVar[int] = 1  # messages formatted together
    rate: ClassVar[tuple[int, float] | None] = None  # at most this many requests in these seconds
    final: ClassVar[frozenset[int]]  # the statuses that no retry would change
    limited_wait: ClassVar[float] = 0.0  # after a 429 without Retry-After
    resend_seconds: ClassVar[float | None] = None  # for one that forgets what is not repeated
    # It pages once for an incident, and closes it only under the key that opened it.
    keeps_incidents: ClassVar[bool] = False

    def __init__(self, name: str, settings: NotifySettings, links: LinkSettings) -> None:
        self.name = name
        self.settings = settings
        self.links = links
        self.fingerprint = self.address().fingerprint
        try:
            self.tls = client_context(settings.ca_file) if settings.ca_file else None
        except OSError as error:
            raise InputError(f"ca_file: cannot load {settings.ca_file}: {error}") from None

    def address(self) -> Address:
        """Read the address and secrets afresh, so that rotating one needs no restart."""
        settings = self.settings
        url = read_secret(settings.url, settings.url_file, "url_file") or self.default_url
        try:
            check_url(url)
        except ValueError as error:
            raise InputError(f"url_file: {settings.url_file}: {error}") from None
        key = read_secret(settings.routing_key, settings.routing_key_file, "routing_key_file")
        if key and len(key) != 32:
            raise InputError(
                f"routing_key{'_file' if settings.routing_key_file else ''}: the key has "
                f"{len(key)} characters; use the 32 of an Events API v2 integration"
            )
        token = read_secret(settings.token, settings.token_file, "token_file")
        if token and not token.isprintable():
            raise InputError("token_file: the token must be one line")
        return Address(self.endpoint(url), token, key)

    def endpoint(self, url: str) -> str:
        """Return where to post, given the configured address."""
        return url

    @abstractmethod
    def bodies(self, messages: Sequence[Message], address: Address, now: float) -> list[Any]:
        """Return the JSON bodies that tell of `messages`. Their number must not depend on `now`."""
