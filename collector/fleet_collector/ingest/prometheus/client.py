"""Asking a server for raw samples, one query at a time and in pieces that it will answer."""

import json
import re
import ssl
import struct
import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import urlencode
from weakref import WeakValueDictionary

import msgspec
import numpy as np
from msgspec import Raw, Struct
from numpy.typing import NDArray

from fleet_collector.settings.prometheus import PrometheusSettings
from fleet_core.backoff import Backoff
from fleet_core.errors import InputError
from fleet_core.http import HttpClient, HttpError
from fleet_core.logs import redact
from fleet_core.messages import DECODE_ERRORS
from fleet_core.text import printable

Times = NDArray[np.int64]  # Unix milliseconds
Values = NDArray[np.float64]
DataT = TypeVar("DataT")

_MAX_REPLY_BYTES = 48 * 2**20
_SHORTEST_MS = 60_000  # a query of this range that is still too much is split by target
_VALUES_A_QUERY = 500
_MOST_TIMEOUTS = 8  # in a row
_LONGEST_WAIT = 120
_LIMIT = re.compile(r"too (many|large|long)|exceed|limit|larger than|time.?out|timed out|no answer")
_SERIES_LIMIT = re.compile(r"number of [a-z ]*series|series limit")
_HINTS = {
    401: "give a token file, or a username and a password file, and a tenant if it has tenants",
    403: "check that the token or user may query, and the tenant",
    404: "give the address up to /api/v1, with any prefix such as /prometheus",
}


class ServerError(InputError):
    """The server is away, refuses, or gives no whole answer."""


class _TooMuchError(ServerError):
    """A smaller query may be answered."""


class _BusyError(ServerError):
    """The same query may be answered later."""

    def __init__(self, problem: str, wait: float | None = None) -> None:
        super().__init__(problem)
        self.wait = wait


class RawSeries(NamedTuple):
    """Samples in order of time. A value that is not a finite number is negative."""

    labels: dict[str, str]
    times: Times
    values: Values


class _Result(Struct):
    metric: dict[str, str]
    values: Raw = Raw()
    value: Raw = Raw()


class _Results(Struct):
    result: list[_Result] | None = None


class _Reply(Struct, Generic[DataT], rename="camel"):
    status: str
    data: DataT | None = None
    error: str = ""
    warnings: list[str] | None = None
    is_partial: bool = False


class PrometheusClient:
    """Ranges leave out their start and include their end, whatever the server's own habit."""

    def __init__(self, settings: PrometheusSettings, tries: int) -> None:
        self.address = redact(settings.url)
        self.queries = self.samples = self._timeouts = 0
        self.labels: set[str] = set()  # that any series read has had
        self._settings, self._tries = settings, tries
        self._closed = threading.Event()
        # The series of one target have the same times, which are kept once.
        self._times: WeakValueDictionary[bytes, Times] = WeakValueDictionary()
        # By metric, once more has been refused.
        self._longest_ms: dict[str, int] = {}
        self._most_targets: dict[str, int] = {}
        self._http = HttpClient(
            timeout=settings.timeout,
            connect_timeout=min(10, settings.timeout),
            max_bytes=_MAX_REPLY_BYTES,
            tls=settings.tls(),
            # Compressing would cost the server more than answering does.
            headers={"Accept-Encoding": "identity"},
            use_proxy=True,
        )

    def close(self) -> None:
        """End the work that another thread is doing, after its current query."""
        self._closed.set()
        self._http.close()

    def forget_limits(self) -> None:
        """Try whole queries again, as after an outage that was taken for a limit."""
        self._longest_ms, self._most_targets, self._timeouts = {}, {}, 0

    def now(self) -> float:
        """Return the time by the server's clock."""
        data = self._ask("query", {"query": "vector(time())"}, _Reply[_Results])
        try:
            times, _ = _decode(((data and data.result) or [])[0].value)
            return float(times[0] / 1000)
        except (ValueError, IndexError):
            raise ServerError(f"{self.address} does not tell its time") from None

    def names(self, start_ms: int, end_ms: int, matching: Iterable[str] = ()) -> list[str]:
        """Return the metrics that may have samples in a range."""
        return self._values("__name__", start_ms, end_ms, matching)

    def read(
        self, name: str, matchers: Iterable[str], start_ms: int, end_ms: int, *, last: bool = False
    ) -> list[RawSeries]:
        """Return a metric's series. With `last`, only their labels and last values are true."""
        matchers = list(matchers)
        while True:
            groups, targets = [""], []
            if name in self._most_targets:
                targets = self._targets(selector(name, matchers), start_ms, end_ms)
                groups = _one_of("instance", ["", *targets], self._most_targets[name])
            try:
                return [
                    series
                    for group in groups
                    for series in self._by_time(name, [*matchers, group], start_ms, end_ms, last)
                ]
            except _TooMuchError:
                most = min(self._most_targets.get(name, _VALUES_A_QUERY), len(targets) or 10**9)
                if most == 1:
                    raise
                self._most_targets[name] = (most + 1) // 2
                self._longest_ms.pop(name, None)

    def read_among(
        self,
        name: str,
        label: str,
        values: Collection[str],
        matchers: Iterable[str],
        start_ms: int,
        end_ms: int,
        *,
        last: bool = False,
    ) -> list[RawSeries]:
        """Like `read`, for the series that have one of some values of a label."""
        return [
            series
            for among in _one_of(label, sorted(values), _VALUES_A_QUERY)
            for series in self.read(name, (*matchers, among), start_ms, end_ms, last=last)
        ]

    def _by_time(
        self, name: str, matchers: list[str], start_ms: int, end_ms: int, last: bool
    ) -> list[RawSeries]:
        pieces: dict[frozenset[tuple[str, str]], list[RawSeries]] = {}
        while start_ms < end_ms:
            stop_ms = min(end_ms, start_ms + self._longest_ms.get(name, end_ms))
            try:
                found = self._query(name, matchers, start_ms, stop_ms, last)
            except _TooMuchError as error:
                too_wide = _SERIES_LIMIT.search(str(error)) and self._most_targets.get(name) != 1
                if too_wide or stop_ms - start_ms <= _SHORTEST_MS:
                    raise
                self._longest_ms[name] = (stop_ms - start_ms + 1) // 2
                continue
            for series in found:
                pieces.setdefault(frozenset(series.labels.items()), []).append(series)
            start_ms = stop_ms
        return [_joined(each) for each in pieces.values()]

    def _targets(self, matching: str, start_ms: int, end_ms: int) -> list[str]:
        try:
            return self._values("instance", start_ms, end_ms, [matching])
        except ServerError:  # VictoriaMetrics limits the series that this may match, too
            return self._values("instance", start_ms, end_ms, [])

    def _values(self, label: str, start_ms: int, end_ms: int, matching: Iterable[str]) -> list[str]:
        asked = {"start": start_ms // 1000, "end": -(-end_ms // 1000), "match[]": list(matching)}
        path = f"label/{label}/values?{urlencode(asked, doseq=True)}"
        return self._ask(path, None, _Reply[list[str]]) or []

    def _query(
        self, name: str, matchers: list[str], start_ms: int, end_ms: int, last: bool
    ) -> list[RawSeries]:
        query = f"{selector(name, matchers)}[{(end_ms - start_ms) // 1000 + 1}s]"
        form = {
            "query": f"last_over_time({query})" if last else query,
            "time": f"{end_ms / 1000:.3f}",
            "timeout": f"{self._settings.timeout:g}",
            "partial_response": "false",  # Thanos
            "deny_partial_response": "1",  # VictoriaMetrics
        }
        data = self._ask("query", form, _Reply[_Results])
        found = []
        for result in (data and data.result) or ():
            try:
                times, values = _decode(result.values or result.value)
            except ValueError:
                raise ServerError(f"{self.address} sent samples that are not numbers") from None
            first, after = times.searchsorted((start_ms, end_ms), "right")
            if first < after:
                result.metric.pop("__name__", None)
                self.labels.update(result.metric)
                key = times[first:after].tobytes()
                shared = self._times.get(key)
                if shared is None:
                    shared = self._times[key] = np.frombuffer(key, np.int64)
                found.append(RawSeries(result.metric, shared, values[first:after]))
                self.samples += int(after - first)
        return found

    def _ask(
        self, path: str, form: Mapping[str, str] | None, kind: type[_Reply[DataT]]
    ) -> DataT | None:
        """Return a whole answer, trying again while the server is away or busy."""
        backoff = Backoff()
        for _ in range(self._tries - 1):
            try:
                return self._ask_once(path, form, kind)
            except _BusyError as error:
                self._closed.wait(min(error.wait or backoff.next(), _LONGEST_WAIT))
        return self._ask_once(path, form, kind)

    def _ask_once(
        self, path: str, form: Mapping[str, str] | None, kind: type[_Reply[DataT]]
    ) -> DataT | None:
        if self._closed.is_set():
            raise ServerError("stopped")
        self.queries += 1
        url, headers = f"{self._settings.url}/api/v1/{path}", self._settings.headers()
        try:
            reply = self._http.request("POST" if form else "GET", url, form=form, headers=headers)
        except HttpError as error:
            problem = f"cannot read {self.address}: {error}"
            if form and _LIMIT.search(str(error)):
                raise self._too_much(problem, slow=bool(error.cause)) from None
            if isinstance(error.cause, ssl.SSLCertVerificationError):
                raise ServerError(f"{problem}; give its authority as the CA file") from None
            # If it has never answered, the address is more likely wrong than the server away.
            raise (_BusyError if self.queries > 1 else ServerError)(problem) from None
        try:
            answer = msgspec.json.decode(reply.body, type=kind)
        except DECODE_ERRORS:
            answer = kind("error", error=reply.body[:1000].decode(errors="replace"))
        # Prometheus 3 also warns about the wording of a query, which costs no data.
        doubts = [each for each in answer.warnings or () if not each.startswith("PromQL ")]
        doubts += ["some of its storage did not answer"] * answer.is_partial
        if reply.ok and answer.status == "success" and not doubts:
            self._timeouts = 0
            return answer.data
        status, said = reply.status, (doubts or [answer.error])[0]
        for secret in headers.get("Authorization", "").split()[1:]:
            said = said.replace(secret, "...")  # a proxy's page may quote the request
        said = re.sub(r"Basic \S+", "Basic ...", said)  # a login in the address
        limited = status in (413, 504) or _LIMIT.search(said.lower())
        said = printable(said.strip()[-400:])
        if status in _HINTS or (status < 400 and not doubts):
            hint = _HINTS.get(status, f"that is not Prometheus's answer, so {_HINTS[404]}")
            raise ServerError(f"{self.address} answered {status}; {hint}")
        problem = (
            f"{self.address} {'gave a partial answer' if doubts else f'answered {status}'}: {said}"
        )
        if form and status != 429 and limited:
            raise self._too_much(problem, slow=status >= 500)
        if doubts or status == 429 or status >= 500:
            raise _BusyError(problem, reply.retry_after)
        raise ServerError(problem)

    def _too_much(self, problem: str, *, slow: bool) -> ServerError:
        """Give a server that is timing out a rest, and leave it alone if that does not help."""
        self._timeouts += slow
        if self._timeouts > _MOST_TIMEOUTS:
            return ServerError(problem)
        self._closed.wait(0.2 * self._timeouts * slow)
        return _TooMuchError(problem)


def selector(name: str, matchers: Iterable[str]) -> str:
    """Return the PromQL that selects a metric's series."""
    return f"{name}{{{','.join(filter(None, matchers))}}}"


def _one_of(label: str, values: list[str], most: int) -> list[str]:
    """Return matchers that between them select some values of a label."""
    escaped = [re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value) for value in values]
    choices = ("|".join(escaped[at : at + most]) for at in range(0, len(escaped), most))
    return [f"{label}=~{json.dumps(each, ensure_ascii=False)}" for each in choices]


_decode_numbers = msgspec.json.Decoder(list[float]).decode


def _decode(pairs: Raw) -> tuple[Times, Values]:
    """Read `[[time,"value"],...]` as one flat list, which is several times faster than as pairs."""
    text = bytes(pairs).translate(None, b'[]"')
    if b"N" in text or b"I" in text:
        text = re.sub(rb"NaN|[-+]?Inf", b"-1", text)
    numbers = _decode_numbers(b"[%b]" % text)
    table = np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers)).reshape(-1, 2)
    times = np.rint(table[:, 0] * 1000).astype(np.int64)
    if (times[1:] <= times[:-1]).any():  # VictoriaMetrics keeps a sample that it was sent twice
        times, distinct = np.unique(times, return_index=True)
        table = table[distinct]
    return times, table[:, 1].copy()


def _joined(pieces: list[RawSeries]) -> RawSeries:
    if len(pieces) == 1:
        return pieces[0]
    labels, times, values = zip(*pieces, strict=True)
    return RawSeries(labels[0], np.concatenate(times), np.concatenate(values))
