"""An InfluxDB server of any version. Calls block, so the collector makes them in a thread."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode, urlsplit

from fleet_collector.settings import InfluxSettings
from fleet_core.errors import InputError
from fleet_core.http import HttpClient, HttpError, HttpReply, basic, bearer
from fleet_core.logs import get_logger, redact
from fleet_core.settings import read_secret
from fleet_core.tls import client_context
from fleet_core.units import HOUR

log = get_logger(__name__)

RAW_POLICY = "raw"
_DEADLINE_SECONDS = 30
_MAX_REPLY_BYTES = 2**30
_NAME_IN_VERSION_3 = re.compile("[A-Za-z0-9][A-Za-z0-9_-]{0,59}")  # leaves room for /raw
_FILE_LIMIT = re.compile("parquet files", re.IGNORECASE)


class InfluxError(Exception):
    """A request failed. `status` is None if no answer came."""

    def __init__(self, text: str, status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(redact(text)[:500])
        self.status = status
        self.retry_after = retry_after


class Version(NamedTuple):
    """A server's version. One that gives none, such as VictoriaMetrics, is (0, 0)."""

    major: int
    minor: int

    @property
    def has_v2_api(self) -> bool:
        """Whether it takes /api/v2/write."""
        return self.major != 1 or self.minor >= 8


def identifier(name: str) -> str:
    """Return a name quoted for InfluxQL."""
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


class InfluxServer:
    """Detects the version on first use."""

    def __init__(self, settings: InfluxSettings) -> None:
        self._settings = settings
        self._url = redact(settings.url)
        address = urlsplit(settings.url)
        user = settings.username or unquote(address.username or "")
        password = read_secret(settings.password, settings.password_file, "influxdb.password_file")
        password = password or unquote(address.password or "")
        token = read_secret(settings.token, settings.token_file, "influxdb.token_file")
        if token and not token.isprintable():
            raise InputError("influxdb.token: the token must be one line")
        # Basic authentication with the token as password is what all versions accept.
        login = (user or "fleetctl", token or password or "") if token or user else ()
        self._token = token or ":".join(login)
        # The API of version 2 takes only this form, and version 3 asks for it even of /ping.
        self._token_header = {"Authorization": f"Token {self._token}"} if login else {}
        try:
            context = client_context(settings.ca_file) if address.scheme == "https" else None
        except OSError as error:
            raise InputError(f"influxdb.ca_file: cannot load {settings.ca_file}: {error}") from None
        self._http = HttpClient(
            timeout=_DEADLINE_SECONDS,
            max_bytes=_MAX_REPLY_BYTES,
            tls=context,
            headers=basic(*login) if login else {},
        )
        self._version: Version | None = None

    def version(self) -> Version:
        """Return the server's version."""
        if self._version is None:
            reply = self._request("GET", "/ping", headers=self._token_header)
            found = re.search(r"(\d+)\.(\d+)", reply.headers.get("X-Influxdb-Version", ""))
            found = found or re.search(r'"version":\s*"(\d+)\.(\d+)', reply.body.decode("latin-1"))
            self._version = Version(int(found[1]), int(found[2])) if found else Version(0, 0)
        return self._version

    def provision(self) -> None:
        """Create the database and the raw retention where the server allows. Alter nothing."""
        self._version = None  # it may have been upgraded while it was away
        major = self.version().major
        settings = self._settings
        self.check_name()
        wanted = {settings.database: int(settings.retention)}
        if settings.raw:
            wanted[f"{settings.database}/{RAW_POLICY}"] = int(settings.raw_retention)
        creators = {1: self._create_v1, 2: self._create_v2, 3: self._create_v3}
        for name, seconds in wanted.items() if major in creators else ():
            try:
                creators[major](name, seconds)
            except InfluxError as error:
                if error.status is None or error.status >= 500:
                    raise
                if error.status != 409 and not re.search("already exists|conflicts", str(error)):
                    log.warning("cannot create in InfluxDB", name=name, error=str(error))

    def check_name(self) -> None:
        """Raise InfluxError if this version would refuse every write to the database."""
        name = self._settings.database
        if self.version().major == 3 and not _NAME_IN_VERSION_3.fullmatch(name):
            raise InfluxError(
                f"InfluxDB 3 cannot have a database named {name!r}; set influxdb.database to at "
                "most 60 letters, digits, _ and -, starting with a letter or a digit",
                400,
            )

    def write(self, body: bytes, *, raw: bool) -> None:
        """Write lines of line protocol."""
        database = self._settings.database
        if self.version().has_v2_api:
            bucket = f"{database}/{RAW_POLICY}" if raw else database
            target = {"org": self._settings.org or "-", "bucket": bucket, "precision": "ns"}
            path, headers = "/api/v2/write", {"Content-Type": "text/plain", **self._token_header}
        else:
            target = {"db": database} | ({"rp": RAW_POLICY} if raw else {})
            path, headers = "/write", {}
        self._request("POST", f"{path}?{urlencode(target)}", body=body, headers=headers)

    def query(self, statement: str) -> list[dict[str, Any]]:
        """Return the rows of an InfluxQL statement, tags included, with times in nanoseconds."""
        form = {"db": self._settings.database, "q": statement, "epoch": "ns"}
        headers = self._token_header if self.version().major > 1 else {}  # 3.0 has no Basic
        reply = self._request("POST", "/query", form=form, headers=headers)
        try:
            (result,) = json.loads(reply.body)["results"]
        except (ValueError, KeyError, TypeError):
            raise InfluxError("the answer to a query is not InfluxDB's", reply.status) from None
        if "error" in result or result.get("partial"):  # both arrive inside HTTP 200
            raise InfluxError(result.get("error", "the server cut the answer short"), reply.status)
        return [
            series.get("tags", {}) | dict(zip(series["columns"], row, strict=True))
            for series in result.get("series", ())
            for row in series.get("values", ())
        ]

    def query_range(
        self, statement: Callable[[str], str], since: int, until: int, *, backwards: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Yield the rows of a statement, which is made from a condition on time.

        InfluxDB 3 Core reads only about three days at once. It is asked for ever smaller windows,
        in order, that meet on whole hours. So an aggregate may come as several rows.
        """
        try:
            yield from self.query(statement(f"time >= {since}s AND time < {until}s"))
        except InfluxError as error:
            middle = (since + until) // (2 * HOUR) * HOUR
            if middle <= since or not _FILE_LIMIT.search(str(error)):
                raise
            for window in [(since, middle), (middle, until)][:: -1 if backwards else 1]:
                yield from self.query_range(statement, *window, backwards=backwards)

    def close(self) -> None:
        """Close connections."""
        self._http.close()

    def _create_v1(self, name: str, seconds: int) -> None:
        database, _, policy = name.partition("/")
        if policy:
            self.query(
                f"CREATE RETENTION POLICY {identifier(policy)} ON {identifier(database)} "
                f"DURATION {seconds}s REPLICATION 1"
            )
        else:
            kept = f" WITH DURATION {seconds}s" if seconds else ""
            self.query(f"CREATE DATABASE {identifier(database)}{kept}")

    def _create_v2(self, name: str, seconds: int) -> None:
        rules = [{"type": "expire", "everySeconds": seconds}] if seconds else []
        wanted = {"name": name, "orgID": self._org_id(), "retentionRules": rules}
        self._request("POST", "/api/v2/buckets", json=wanted, headers=self._token_header)

    def _org_id(self) -> str:
        org = self._settings.org or "-"
        if re.fullmatch("[0-9a-fA-F]{16}", org):
            return org
        path = f"/api/v2/orgs?{urlencode({'org': org})}"
        reply = self._request("GET", path, headers=self._token_header)
        try:
            return str(json.loads(reply.body)["orgs"][0]["id"])
        except (ValueError, LookupError, TypeError):
            cause = f"the token sees no organization {org!r}; check influxdb.org"
            raise InfluxError(cause, reply.status) from None

    def _create_v3(self, name: str, seconds: int) -> None:
        wanted = {"db": name} | ({"retention_period": f"{seconds}s"} if seconds else {})
        path = "/api/v3/configure/database"
        self._request("POST", path, json=wanted, headers=bearer(self._token))

    def _request(self, method: str, path: str, **options: Any) -> HttpReply:
        try:
            reply = self._http.request(method, self._url + path, **options)
        except HttpError as error:
            raise InfluxError(f"{self._url}: {error}") from None
        if reply.ok:
            return reply
        text = reply.body.decode(errors="replace")
        # The count of dropped points comes last in a message that may be long.
        text = text.strip() if len(text) < 400 else f"{text[:300]} ... {text[-100:].strip()}"
        raise InfluxError(f"HTTP {reply.status}: {text}", reply.status, reply.retry_after or 0.0)
