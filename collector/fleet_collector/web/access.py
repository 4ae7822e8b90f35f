"""Who is asking: tokens, browser sessions, a trusted proxy's word, and other sites' pages."""

import asyncio
import base64
import hmac
import ipaddress
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from aiohttp import web
from msgspec.structs import replace

from fleet_collector.callers import ROLES, Caller, Role
from fleet_collector.ledger import logins
from fleet_collector.settings import CollectorSettings, split_address
from fleet_collector.settings.http import ProxySettings, check_token
from fleet_collector.web.workers import Failure
from fleet_core.errors import InputError
from fleet_core.messages import MAX_LABEL_LENGTH
from fleet_core.settings import read_secret

ReadT = TypeVar("ReadT")

COOKIE = "fleetctl_session"
MAX_SESSIONS = 10_000

# Neither names anybody, so neither may manage tokens or close a month.
ANYONE = Caller("", "operator", via="no login")
SHARED = Caller("", "operator", via="shared token")

_UNKNOWN = Failure(401, "give a token of this collector as a bearer token, or as the password")


class TokenStoreError(Exception):
    """The tokens cannot be read. The cause is for the log, and not for whoever asked."""


class Logins:
    """Tells who sent a request. Tokens are read each time, so a change needs no restart."""

    def __init__(self, settings: CollectorSettings, clock: Callable[[], float]) -> None:
        self._state_dir, self._http, self._clock = settings.state_dir, settings.http, clock
        shared = read_secret(settings.token, settings.token_file, "token_file")
        shared = check_token(shared, "token_file" if settings.token_file else "token")
        self._shared = logins.hashed(shared) if shared else ""
        self._sessions: dict[str, tuple[str, float]] = {}  # each with its token's hash and its end
        # Its own thread, so that a flood of requests waits for none that intake needs.
        self._reader = ThreadPoolExecutor(1, "tokens")
        configured, local = (
            shared or self._http.proxy,
            is_loopback(split_address(settings.listen)[0]),
        )
        self._may_be_open = local and not configured
        if not (local or configured or logins.has_tokens(self._state_dir)):
            raise InputError(
                f"listen: {settings.listen} can be reached from other machines, so it needs a "
                "token; run fleetctl tokens create, set token_file, or listen on 127.0.0.1"
            )

    async def identify(self, request: web.Request, needed: Role) -> Caller | Failure:
        """Return the caller, with the rights that apply where a role is `needed`."""
        proxy = self._http.proxy
        if proxy and request.headers.get(proxy.user_header) and _is_listed(request.remote, proxy):
            return _vouched_for(request, proxy, needed)
        return await self._by_token(request)

    async def begin(self, secret: str) -> str | None:
        """Return a new session for a token that works."""
        if await self._holder(digest := logins.hashed(secret)) is None:
            return None
        if len(self._sessions) >= MAX_SESSIONS:
            self.end(next(iter(self._sessions)))
        session = secrets.token_urlsafe()
        self._sessions[session] = digest, self._clock() + self._http.session
        return session

    def end(self, session: str) -> None:
        """End a session."""
        self._sessions.pop(session, None)

    async def _by_token(self, request: web.Request) -> Caller | Failure:
        digest, ends = self._sessions.get(request.cookies.get(COOKIE, ""), ("", 0))
        if self._clock() < ends and (caller := await self._holder(digest)):
            return replace(caller, session=True)
        offered = _offered(request.headers)
        if offered and (caller := await self._holder(logins.hashed(offered))):
            return caller
        if not self._may_be_open or await self._read(logins.has_tokens):
            return _UNKNOWN
        if not is_loopback(_hostname(request.headers.get("Host", ""))):
            # Anyone can point a name of their own at 127.0.0.1, and then read it as their own site.
            return Failure(
                403, "without a token, this server answers only to localhost or 127.0.0.1"
            )
        return ANYONE

    async def _holder(self, digest: str) -> Caller | None:
        if hmac.compare_digest(digest, self._shared):
            return SHARED
        token = await self._read(lambda state_dir: logins.token(state_dir, digest))
        if token is None or not token.works(self._clock()):
            return None
        return Caller(token.name, token.role, token.teams, "token")

    async def _read(self, read: Callable[[Path], ReadT]) -> ReadT:
        try:
            return await asyncio.wrap_future(self._reader.submit(read, self._state_dir))
        except InputError as error:
            raise TokenStoreError(error) from None


def is_loopback(host: str) -> bool:
    """Tell whether a name or address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_from_another_site(method: str, headers: Mapping[str, str]) -> bool:
    """Browsers say where a request comes from. Only a link from elsewhere may be followed."""
    if method in ("GET", "HEAD") and headers.get("Sec-Fetch-Dest") == "document":
        return False
    if site := headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != headers.get("Host")


def _is_listed(peer: str | None, proxy: ProxySettings) -> bool:
    """Go by the connection's own address, since anyone can write X-Forwarded-For."""
    return bool(peer) and any(ipaddress.ip_address(str(peer)) in net for net in proxy.addresses)


def _vouched_for(request: web.Request, proxy: ProxySettings, needed: Role) -> Caller | Failure:
    users, lists = (request.headers.getall(h, []) for h in (proxy.user_header, proxy.groups_header))
    if len(users) > 1 or len(lists) > 1:
        # One of the two is the client's own.
        return Failure(403, "a sign-on header came twice; the proxy must replace it, not add to it")
    name = users[0].encode(errors="replace").decode()[:MAX_LABEL_LENGTH]
    groups = {"*", *(each.strip() for text in lists for each in text.split(proxy.separator))}
    if not (grants := [each for each in proxy.groups if each.name in groups]):
        return Failure(403, f"the user {name} is in no group that http.proxy.groups gives a role")
    # Someone who views the fleet and operates one team must not operate the fleet.
    enough = [each for each in grants if ROLES.index(each.role) >= ROLES.index(needed)] or grants
    teams = tuple(sorted({team for each in enough for team in each.teams or ()}))
    role = max((each.role for each in grants), key=ROLES.index)
    return Caller(name, role, teams if all(each.teams for each in enough) else None, "proxy")


def _hostname(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _offered(headers: Mapping[str, str]) -> str:
    scheme, _, value = headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return value.strip() if scheme.lower() == "bearer" else ""
    try:
        return base64.b64decode(value).partition(b":")[2].decode()
    except ValueError:
        return ""
