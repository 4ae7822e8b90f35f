"""The HTTP client of the collector and the commands. The agent has a lighter one of its own.

No redirect is followed, since it would turn a POST into a GET or carry its secrets elsewhere.
Nothing is retried, and no error repeats a URL or a header.
"""

import asyncio
import base64
import math
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import msgspec
import urllib3

from fleet_core.units import HOUR

ResultT = TypeVar("ResultT")

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_REFUSAL_BYTES = 4096


class HttpError(Exception):
    """No usable reply came. `cause` is the system's error, or None if the reply was at fault."""

    def __init__(self, text: str, cause: OSError | None = None) -> None:
        super().__init__(text)
        self.cause = cause


class HttpReply(NamedTuple):
    """A server's answer, of any status, with its body decompressed."""

    status: int
    headers: Mapping[str, str]  # names match in any letter case
    body: bytes

    @property
    def ok(self) -> bool:
        """Whether the status is 2xx."""
        return 200 <= self.status < 300

    @property
    def retry_after(self) -> float | None:
        """The seconds that the server asks a client to wait, if it says."""
        return retry_after(self.headers.get("Retry-After", ""), time.time())


def retry_after(header: str, now: float) -> float | None:
    """Return the seconds in a Retry-After header, a number or a date. An hour is the most."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - now
        except (ValueError, OverflowError):
            return None
    return None if math.isnan(seconds) else min(max(seconds, 0), HOUR)


def basic(username: str, password: str) -> dict[str, str]:
    """Return the header for basic authentication."""
    login = base64.b64encode(f"{username}:{password}".encode()).decode()
    return {"Authorization": f"Basic {login}"}


def bearer(token: str | None) -> dict[str, str]:
    """Return the header that carries a token, or none without a token."""
    return {"Authorization": f"Bearer {token}"} if token else {}


def _login(url: SplitResult) -> dict[str, str]:
    return basic(unquote(url.username), unquote(url.password or "")) if url.username else {}


def _without_login(url: SplitResult) -> str:
    return url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()


class HttpClient:
    """Keeps connections open between requests. Any number of threads may share it.

    `timeout` covers a whole exchange, from the name's lookup to the last byte. A 2xx reply of more
    than `max_bytes` is an error, except that 0 leaves it unread; any other reply is cut short.
    With `use_proxy`, HTTP_PROXY, HTTPS_PROXY and NO_PROXY apply, except to loopback addresses.
    """

    def __init__(
        self,
        *,
        timeout: float,
        max_bytes: int,
        connect_timeout: float | None = None,
        tls: ssl.SSLContext | None = None,
        headers: Mapping[str, str] = {},
        use_proxy: bool = False,
    ) -> None:
        self._timeout, self._connect_timeout = timeout, connect_timeout or timeout
        self._max_bytes = max_bytes
        self._headers = {"User-Agent": "fleetctl", "Accept-Encoding": "gzip", **headers}
        self._proxies = getproxies() if use_proxy else {}
        self._pool_options: dict[str, Any] = {"ssl_context": tls, "retries": False, "maxsize": 16}
        self._pools = {"": urllib3.PoolManager(**self._pool_options)}

    def request(
        self,
        method: str,
        url: str,
        *,
        body: bytes | None = None,
        form: Mapping[str, Any] | None = None,
        json: object = None,
        headers: Mapping[str, str] = {},
    ) -> HttpReply:
        """Return the reply, or raise HttpError. A login in `url` becomes a basic header."""
        if form is not None:
            body = urlencode(form, doseq=True).encode()
            headers = {"Content-Type": "application/x-www-form-urlencoded", **headers}
        elif json is not None:
            body = msgspec.json.encode(json)
            headers = {"Content-Type": "application/json", **headers}
        deadline = time.monotonic() + self._timeout
        exchange = in_thread(partial(self._exchange, method, url, body, headers, deadline))
        try:
            return exchange.result(self._timeout)
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            raise self._explain(error) from None

    async def request_async(self, method: str, url: str, **options: Any) -> HttpReply:
        """Like `request`. Cancelling it delays neither the caller nor the program's exit."""
        return await asyncio.wrap_future(in_thread(partial(self.request, method, url, **options)))

    def close(self) -> None:
        """Close idle connections. The client can still be used."""
        for pool in list(self._pools.values()):
            pool.clear()

    def _pool(self, url: SplitResult) -> urllib3.PoolManager:
        proxy, host = self._proxies.get(url.scheme, ""), url.hostname or ""
        if not proxy or host in _LOOPBACK or proxy_bypass(host):
            return self._pools[""]
        if proxy not in self._pools:
            address = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
            login = {f"Proxy-{name}": value for name, value in _login(address).items()}
            self._pools[proxy] = urllib3.ProxyManager(
                _without_login(address), proxy_headers=login, **self._pool_options
            )
        return self._pools[proxy]

    def _exchange(
        self, method: str, url: str, body: bytes | None, headers: Mapping[str, str], deadline: float
    ) -> HttpReply:
        def in_time(data: bytes) -> Iterator[bytes]:
            # A request that its caller gave up on must not arrive after the next one.
            if time.monotonic() > deadline:
                raise TimeoutError
            yield data

        address = urlsplit(url)
        length = {} if body is None else {"Content-Length": str(len(body))}
        response = self._pool(address).urlopen(
            method,
            _without_login(address),
            redirect=False,
            body=None if body is None else in_time(body),
            headers={**_login(address), **self._headers, **headers, **length},
            timeout=urllib3.Timeout(connect=self._connect_timeout, read=self._timeout),
            preload_content=False,
        )
        with response:
            reply, content = HttpReply(response.status, response.headers, b""), bytearray()
            limit = self._max_bytes if reply.ok else max(self._max_bytes, _REFUSAL_BYTES)
            while limit and len(content) <= limit and (chunk := response.read1(2**20, True)):
                content += next(in_time(chunk))
        if reply.ok and len(content) > limit:
            raise HttpError(f"the reply is larger than {limit} bytes")
        return reply._replace(body=bytes(content[:limit]))

    def _explain(self, error: Exception) -> HttpError:
        cause = _system_error(error)
        if isinstance(cause, TimeoutError):
            connecting = isinstance(error, urllib3.exceptions.ConnectTimeoutError)
            seconds = self._connect_timeout if connecting else self._timeout
            return HttpError(f"no answer in {seconds:g}s", cause)
        if cause is None:
            # These errors quote what they rejected, which may be a secret.
            return HttpError(f"not valid HTTP ({type(error).__name__})")
        proxy = "the proxy failed: " if isinstance(error, urllib3.exceptions.ProxyError) else ""
        return HttpError(f"{proxy}{cause.strerror or cause}", cause)


def _system_error(error: object) -> OSError | None:
    """Return the error of the socket or of TLS that urllib3 has wrapped, if there is one."""
    if isinstance(error, urllib3.exceptions.HTTPError):
        return next(filter(None, map(_system_error, (*error.args, error.__cause__))), None)
    return error if isinstance(error, OSError) else None


def in_thread(call: Callable[[], ResultT]) -> Future[ResultT]:
    """Start a call in a thread that can be abandoned: a socket's timeout restarts at each byte."""
    future: Future[ResultT] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="http", daemon=True).start()
    return future
