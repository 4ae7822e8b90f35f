"""Posting to one receiver, within its rate limit, and reading its answer."""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec

from fleet_collector.ledger.alerts.queue import Fate
from fleet_collector.notify.receivers.base import Address, Receiver
from fleet_core.logs import redact
from fleet_core.text import printable
from fleet_core.units import HOUR

_LONGEST_RETRY_AFTER = HOUR
_ANSWER_BYTES = 4096
_ERROR_CHARACTERS = 200
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Timer:
    """Time for waits, which a step of the wall clock does not disturb."""

    def now(self) -> float:
        """Return seconds since some fixed moment."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        """Wait."""
        await asyncio.sleep(seconds)


@dataclass(frozen=True)
class Answer:
    """What became of a request."""

    fate: Fate
    error: str | None = None
    wait: float = 0.0  # the least time before the next request


def retry_after(header: str, now: float) -> float | None:
    """Return the seconds that a Retry-After header asks for, as a number or a date."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - now
        except (ValueError, OverflowError):
            return None
    return None if math.isnan(seconds) else min(max(seconds, 0), _LONGEST_RETRY_AFTER)


class Sender:
    """A receiver's own connections, so that one that hangs holds up no other."""

    def __init__(self, receiver: Receiver, timer: Timer) -> None:
        self._receiver = receiver
        self._timer = timer
        self._recent: deque[float] = deque(maxlen=receiver.rate[0] if receiver.rate else 0)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._receiver.tls or True),
            timeout=aiohttp.ClientTimeout(total=self._receiver.settings.timeout),
            headers={"Content-Type": "application/json", "User-Agent": "fleetctl"},
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=urlsplit(self._receiver.first_url).hostname not in _LOOPBACK,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def wait_turn(self) -> None:
        """Wait until the receiver's rate limit allows a request."""
        if (rate := self._receiver.rate) and len(self._recent) == rate[0]:
            while (left := self._recent[0] + rate[1] - self._timer.now()) > 0:
                await self._timer.sleep(left)

    async def post(self, address: Address, body: Any) -> Answer:
        """Send one request. No secret reaches the answer."""
        await self.wait_turn()
        try:
            answer = await self._exchange(address, body)
        except TimeoutError:
            answer = Answer("retried", f"no answer in {self._receiver.settings.timeout:g}s")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            answer = Answer("retried", str(error) or type(error).__name__)
        # Counted from the answer, so that a slow request cannot arrive too close to the next.
        self._recent.append(self._timer.now())
        if answer.error is None:
            return answer
        words = printable(redact(address.scrub(answer.error)))
        return Answer(answer.fate, words[:_ERROR_CHARACTERS], answer.wait)

    async def _exchange(self, address: Address, body: Any) -> Answer:
        async with self._session.post(
            address.url,
            data=msgspec.json.encode(body),
            headers={"Authorization": f"Bearer {address.token}"} if address.token else None,
            # A redirect would turn the POST into a GET, or carry its secrets elsewhere.
            allow_redirects=False,
        ) as reply:
            if 200 <= reply.status < 300:
                return Answer("sent")
            reason = (await reply.content.read(_ANSWER_BYTES)).decode(errors="replace")
        error = f"HTTP {reply.status} {' '.join(reason.split())}".strip()
        if reply.status in self._receiver.final:
            return Answer("rejected", error)
        wait = retry_after(reply.headers.get("Retry-After", ""), time.time())
        if wait is None:
            wait = self._receiver.limited_wait if reply.status == 429 else 0.0
        return Answer("retried", error, wait)
