"""Following some objects of the Kubernetes API: one list, and then a watch that is renewed."""

import contextlib
import http.client
import random
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec
from msgspec import Raw, Struct, field

from fleet_agent.schedulers.allocations import Poller, SchedulerError
from fleet_agent.schedulers.settings import KubernetesSettings
from fleet_core.errors import InputError
from fleet_core.settings import read_secret
from fleet_core.tls import client_context
from fleet_core.units import HOUR

T = TypeVar("T")

_WATCH_SECONDS = 300, 600
_ANSWER_SECONDS = 15
_SHORTEST_WATCH_SECONDS = 10  # a proxy that ends each watch at once must not cause a storm
_MAX_BYTES = 32 * 2**20
# A server that vanishes sends nothing, like one with no news.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}
_FIXES = {
    401: "check kubernetes.token_file",
    403: "let the agent's service account list and watch them",
}


class _NotServedError(Exception):
    """The cluster is too old to have a kind of object."""


class _Identity(Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _Object(Struct):
    """An object, a list of them or an error, as far as they are alike."""

    metadata: _Identity = field(default_factory=_Identity)
    items: list[Raw] | None = None


class _WatchEvent(Struct):
    type: str
    object: Raw


class ApiWatch(Poller, Generic[T]):
    """Keeps what `read` makes of each object at `path` that `selector` picks."""

    def __init__(
        self, settings: KubernetesSettings, path: str, selector: str, read: Callable[[Raw], T]
    ) -> None:
        self._kind = path.rpartition("/")[2]
        super().__init__(f"kubernetes {self._kind}", self._follow, 0, 60)
        self._settings = settings
        self._path = path
        self._selector = selector
        self._read = read
        self._version = ""
        self._socket: socket.socket | None = None
        # By namespace and name. It is replaced, never changed, so any thread may read it.
        self.objects: dict[tuple[str, str], T] | None = None

    def stop(self) -> None:
        """End the thread and its watch."""
        super().stop()
        if self._socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def _follow(self) -> None:
        began = time.monotonic()
        try:
            if not self._version:
                self._list()
            self._watch()
        except _NotServedError:
            self.problem = ""
            self.stopping.wait(HOUR)
        except (OSError, InputError) as error:
            raise SchedulerError(
                f"cannot read the API server: {error}; check api_url, token_file and ca_file"
            ) from None
        except (http.client.HTTPException, ValueError, msgspec.DecodeError) as error:
            self._version = ""
            # These errors quote what they rejected, which may be the token.
            raise SchedulerError(f"the API server broke off ({type(error).__name__})") from None
        self.stopping.wait(began + _SHORTEST_WATCH_SECONDS - time.monotonic())

    def _list(self) -> None:
        # Version 0 is answered from the server's cache, which is indexed by node, not from etcd.
        with self._get(_ANSWER_SECONDS, resourceVersion="0") as reply:
            listed = msgspec.json.decode(reply.read(_MAX_BYTES), type=_Object)
        self.objects = {_identify(each)[0]: self._read(each) for each in listed.items or ()}
        self._version = listed.metadata.resource_version

    def _watch(self) -> None:
        seconds = random.randint(*_WATCH_SECONDS)
        query = {"watch": 1, "allowWatchBookmarks": "true", "timeoutSeconds": seconds}
        with self._get(seconds + _ANSWER_SECONDS, resourceVersion=self._version, **query) as reply:
            self.problem = ""
            while not self.stopping.is_set() and (line := reply.readline(_MAX_BYTES)):
                event = msgspec.json.decode(line, type=_WatchEvent)
                if event.type == "ERROR":  # the version is too old to resume from
                    self._version = ""
                    return
                key, self._version = _identify(event.object)
                if event.type == "DELETED":
                    self.objects = {k: v for k, v in (self.objects or {}).items() if k != key}
                elif event.type != "BOOKMARK":
                    self.objects = (self.objects or {}) | {key: self._read(event.object)}

    @contextlib.contextmanager
    def _get(self, silence: float, **query: Any) -> Iterator[http.client.HTTPResponse]:
        settings, url = self._settings, urlsplit(self._settings.api_url)
        server, headers = url.netloc.rpartition("@")[2], {"User-Agent": "fleetctl-agent"}
        if url.scheme == "https":
            token = read_secret(None, settings.token_file, "kubernetes.token_file")
            headers["Authorization"] = f"Bearer {token}"
            connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                server, timeout=_ANSWER_SECONDS, context=client_context(settings.ca_file)
            )
        else:  # `kubectl proxy`, which needs no token
            connection = http.client.HTTPConnection(server, timeout=_ANSWER_SECONDS)
        with contextlib.closing(connection):
            terms = urlencode(query | {"fieldSelector": self._selector})
            connection.request("GET", f"{url.path}{self._path}?{terms}", headers=headers)
            self._socket = channel = connection.sock
            channel.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEP_ALIVE.items():
                channel.setsockopt(socket.IPPROTO_TCP, option, value)
            with connection.getresponse() as reply:
                if reply.status != 200:
                    self._version = ""
                    if reply.status == 404 and self._path.startswith("/apis/"):
                        raise _NotServedError
                    fix = _FIXES.get(reply.status, "it is asked again")
                    raise SchedulerError(f"HTTP {reply.status} for {self._kind}; {fix}")
                channel.settimeout(silence)
                yield reply


def _identify(raw: Raw) -> tuple[tuple[str, str], str]:
    metadata = msgspec.json.decode(raw, type=_Object).metadata
    return (metadata.namespace, metadata.name), metadata.resource_version
