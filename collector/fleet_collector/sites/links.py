"""Putting a question to one collector, and saying why no usable answer came."""

import contextlib
import ssl
import time
from typing import Any, Protocol, TypeVar
from urllib.parse import urlencode

import msgspec

from fleet_collector.analysis.report import CollectorState
from fleet_collector.settings import CollectorSettings
from fleet_collector.settings.collectors import LOCAL, ListedCollector
from fleet_collector.sites.messages import (
    OUTLINE_PATH,
    SUMS_PATH,
    VERSION,
    Outline,
    Readings,
    Versioned,
)
from fleet_core.errors import InputError
from fleet_core.http import HttpClient, HttpError, HttpReply, bearer
from fleet_core.text import printable

ReplyT = TypeVar("ReplyT", bound=Versioned)

MAX_REPLY_BYTES = 64 * 2**20
REST_SECONDS = 30
_LONGEST_CAUSE = 300

# When each collector last let its first question time out. Pages that wait their turn in one
# process would otherwise each wait the whole timeout again.
_hung_at: dict[ListedCollector, float] = {}


class NoAnswerError(Exception):
    """A collector's figures cannot be used."""

    def __init__(self, state: CollectorState, cause: str) -> None:
        super().__init__(printable(cause[:_LONGEST_CAUSE]))
        self.state: CollectorState = state


class Link(Protocol):
    """A ledger that can be asked. The keywords are those of the functions in `answers`."""

    name: str
    app_url: str  # empty for this collector's own app

    def outline(self, **options: Any) -> Outline:
        """Return what it holds, or raise NoAnswerError."""

    def readings(self, **options: Any) -> Readings:
        """Return some readings, or raise NoAnswerError."""


class OwnLedger:
    """This machine's ledger."""

    name, app_url = LOCAL, ""

    def __init__(self, settings: CollectorSettings, now: float) -> None:
        self._settings, self._now = settings, now

    def outline(self, **options: Any) -> Outline:
        """Return what it holds."""
        from fleet_collector.sites.answers import outline

        try:
            return outline(self._settings, self._now, **options)
        except InputError as error:
            raise NoAnswerError("failed", str(error)) from None

    def readings(self, **options: Any) -> Readings:
        """Return some readings."""
        from fleet_collector.sites.answers import readings

        try:
            return readings(self._settings, self._now, **options)
        except InputError as error:
            raise NoAnswerError("failed", str(error)) from None


class RemoteCollector:
    """A listed collector. Its timeout covers all the questions of one report together."""

    def __init__(self, listed: ListedCollector) -> None:
        self.name, self.app_url = listed.name, f"{listed.app_url or listed.url}/"
        self._listed, self._seconds_left = listed, listed.timeout

    def outline(self, **options: Any) -> Outline:
        """Return what it holds."""
        if time.monotonic() < _hung_at.get(self._listed, -REST_SECONDS) + REST_SECONDS:
            raise self._late()
        try:
            return self._ask(Outline, "GET", f"{OUTLINE_PATH}?{urlencode(options, doseq=True)}")
        except NoAnswerError as error:
            if error.state == "timeout":
                _hung_at[self._listed] = time.monotonic()
            raise

    def readings(self, **options: Any) -> Readings:
        """Return some readings."""
        return self._ask(Readings, "POST", SUMS_PATH, options)

    def _ask(self, kind: type[ReplyT], method: str, path: str, body: object = None) -> ReplyT:
        try:
            token, tls = self._listed.token(), self._listed.tls()
        except InputError as error:
            raise NoAnswerError("misconfigured", str(error)) from None
        if self._seconds_left <= 0:
            raise self._late()
        client = HttpClient(
            timeout=self._seconds_left, max_bytes=MAX_REPLY_BYTES, tls=tls, headers=bearer(token)
        )
        began = time.monotonic()
        try:
            with contextlib.closing(client):
                reply = client.request(method, self._listed.url + path, json=body)
        except HttpError as error:
            raise self._unreachable(error) from None
        self._seconds_left -= time.monotonic() - began
        if reply.status != 200:
            raise _refusal(reply, token)
        return _decode(reply.body, kind)

    def _late(self) -> NoAnswerError:
        return NoAnswerError("timeout", f"no answer in {self._listed.timeout:g}s")

    def _unreachable(self, error: HttpError) -> NoAnswerError:
        if isinstance(cause := error.cause, TimeoutError):
            return self._late()
        if isinstance(cause, ssl.SSLCertVerificationError):
            return NoAnswerError(
                "unreachable",
                f"its certificate is not trusted ({cause.verify_message.rstrip('.')}); check "
                "ca_file, and use the name on the certificate",
            )
        if cause is None:
            too_big = "larger than" in str(error)
            fix = "ask for a shorter range or fewer dimensions" if too_big else "check its url"
            return NoAnswerError("bad_reply", f"{error}; {fix}")
        return NoAnswerError("unreachable", f"cannot be reached ({error})")


def _refusal(reply: HttpReply, token: str | None) -> NoAnswerError:
    try:
        said = msgspec.json.decode(reply.body, type=dict[str, str])["error"]
    except (msgspec.DecodeError, ValueError, KeyError):
        said = ""
    said = said.replace(token, "(the token)") if token else said
    if reply.status == 401:
        return NoAnswerError("refused", "it refused the token" if token else "it needs a token")
    if reply.status == 403 and said:
        return NoAnswerError("refused", said)
    if reply.status == 404 and said:
        return NoAnswerError("too_old", "it is too old to share its sums; upgrade it to 0.2.0")
    if said:
        return NoAnswerError("failed", said)
    return NoAnswerError("bad_reply", f"HTTP {reply.status}; check that its url is a collector's")


def _decode(body: bytes, kind: type[ReplyT]) -> ReplyT:
    try:
        if (version := msgspec.json.decode(body, type=Versioned).version) != VERSION:
            raise NoAnswerError(
                "too_old" if version < VERSION else "too_new",
                f"it answers in version {version}, and this fleetctl reads version {VERSION}; "
                "upgrade the older of the two",
            )
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError):
        # The decoder's message may quote the reply.
        raise NoAnswerError("bad_reply", "its reply is not a collector's; check its url") from None
