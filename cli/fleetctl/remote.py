"""Where a command's questions go: to the state on this host, or with --url to a collector."""

import contextlib
import os
import ssl
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast
from urllib.parse import SplitResult, quote, urlencode, urlsplit

import msgspec
import typer

from fleet_collector.callers import Caller
from fleet_collector.settings import CollectorSettings, load_collector_settings
from fleet_collector.settings.http import MAX_DEADLINE, check_token
from fleet_collector.web.access_questions import answer_as
from fleet_collector.web.questions import WARNINGS_HEADER, Document, Question
from fleet_core.errors import InputError
from fleet_core.service import collect_garbage_rarely
from fleet_core.settings import check_url, read_secret
from fleet_core.text import printable
from fleetctl.options import current_user

if TYPE_CHECKING:  # otherwise only --url loads it, since that is slow
    from fleet_core.http import HttpError, HttpReply

AnswerT = TypeVar("AnswerT")

TOKEN_VARIABLE = "FLEETCTL_TOKEN"

_CONNECT_SECONDS = 10
_MAX_REPLY_BYTES = 2**31
_UNREADABLE = "the reply is not one that this fleetctl reads; check the address and versions"


@dataclass(frozen=True)
class Local:
    """The collector's state, read in this process."""

    settings: CollectorSettings

    def ask(self, question: Question[AnswerT]) -> AnswerT:
        """Return the answer."""
        collect_garbage_rarely()
        return answer_as(Caller(current_user(), "admin"), question, self.settings, time.time())


@dataclass(frozen=True)
class Remote:
    """A running collector. No proxy is used and no redirect followed, so the token stays put."""

    address: SplitResult
    token: str | None = field(repr=False)

    def ask(self, question: Question[AnswerT]) -> AnswerT:
        """Return the answer."""
        from fleet_core.http import HttpError

        try:
            return cast(AnswerT, self._decode(question, self._exchange(question)))
        except HttpError as error:
            cause = self._unreachable(error)
        except msgspec.DecodeError:
            cause = _UNREADABLE
        raise InputError(f"--url {self.address.geturl()}: {cause}")

    def _unreachable(self, error: "HttpError") -> str:
        if (cause := error.cause) is None:
            return f"{error}; {_UNREADABLE}"
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"certificate verify failed: {cause.verify_message.rstrip('.')}; set SSL_CERT_FILE "
                "to the authority that signed it, and use the name on the certificate"
            )
        if isinstance(cause, ssl.SSLError):
            fix = "use http:// if the collector has no http.cert_file"
        elif isinstance(cause, ConnectionResetError) and self.address.scheme == "http":
            fix = "use https:// if the collector has an http.cert_file"
        else:
            fix = "check that the collector runs, and its `listen`"
        return f"{error}; {fix}"

    def _exchange(self, question: Question[Any]) -> "HttpReply":
        from fleet_core.http import HttpClient, bearer

        values = msgspec.to_builtins(question)
        path, body = question.path, None
        if "{id}" in path:
            path = path.format(id=quote(values.pop("id"), safe=""))
        if question.method == "POST":
            body = values
        elif values:
            path += f"?{urlencode(values, doseq=True, errors='replace')}"
        client = HttpClient(
            timeout=MAX_DEADLINE + _CONNECT_SECONDS,
            connect_timeout=_CONNECT_SECONDS,
            max_bytes=_MAX_REPLY_BYTES,
            headers=bearer(self.token),
        )
        with contextlib.closing(client):
            return client.request(question.method, self.address.geturl() + path, json=body)

    def _decode(self, question: Question[Any], reply: "HttpReply") -> object:
        if reply.status != 200:
            raise InputError(self._explain(reply.status, reply.body))
        if question.returns is not Document:
            return msgspec.json.decode(reply.body, type=question.returns)
        # A collector always sends this header, so a proxy's login page is not saved as a report.
        warnings = msgspec.json.decode(reply.headers.get(WARNINGS_HEADER, ""), type=list[str])
        media_type = reply.headers.get("Content-Type", "").partition(";")[0]
        return Document(media_type, reply.body, warnings)

    def _explain(self, status: int, body: bytes) -> str:
        try:
            said = printable(msgspec.json.decode(body, type=dict[str, str])["error"])
        except (msgspec.DecodeError, ValueError, KeyError):
            said = ""
        if status == 400 and said:
            return said
        if status == 401:
            fault = "refused the token" if self.token else "needs a token"
            said = f"the collector {fault}; set {TOKEN_VARIABLE} or --token-file"
        elif status == 404 or not said:
            said = f"HTTP {status}; check that this is the address of a collector"
        return f"--url {self.address.geturl()}: {said}"


def inherit(
    context: typer.Context, config: Path | None, url: str | None, token_file: Path | None
) -> Local | Remote:
    """Return what a subcommand's options name. They may also come before its name."""
    before = context.parent.params if context.parent else {}
    paths = (before.get(name) for name in ("config", "token_file"))
    earlier_config, earlier_file = (Path(path) if path else None for path in paths)
    return connect(config or earlier_config, url or before.get("url"), token_file or earlier_file)


def local_settings(context: typer.Context, config: Path | None) -> CollectorSettings:
    """Return the settings for a subcommand that works only on the collector's host."""
    collector = inherit(context, config, None, None)
    if isinstance(collector, Remote):
        raise InputError(f"{context.command_path} has no --url; run it on the collector's host")
    return collector.settings


def connect(config: Path | None, url: str | None, token_file: Path | None) -> Local | Remote:
    """Return what a command's --config, --url and --token-file options name."""
    if url is None:
        if token_file:
            raise InputError("--token-file needs --url")
        return Local(load_collector_settings(config))
    if config:
        raise InputError("give --config or --url, not both")
    try:
        address = urlsplit(check_url(url if "://" in url else f"http://{url}"))
        (address.hostname or "").encode("idna")
    except ValueError:
        raise InputError("--url: write an address like http://127.0.0.1:9470") from None
    if address.username is not None:
        raise InputError(f"--url: give the token in {TOKEN_VARIABLE} or --token-file, not here")
    token = read_secret(None, token_file, "--token-file") or os.environ.get(TOKEN_VARIABLE, "")
    base = address._replace(path=address.path.rstrip("/"), query="", fragment="")
    return Remote(base, check_token(token.strip(), str(token_file or TOKEN_VARIABLE)))
