"""Posting to one receiver, within its rate limit, and reading its answer."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from fleet_collector.ledger.alerts.queue import Fate
from fleet_collector.notify.receivers.base import Address, Receiver
from fleet_core.http import HttpClient, HttpError, bearer
from fleet_core.logs import redact
from fleet_core.text import printable

_ERROR_CHARACTERS = 200


class Timer:
    """Time for waits, which a step of the wall clock does not disturb."""

    def now(self) -> float:
        """Return seconds since some fixed moment."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        """Wait."""
        await asyncio.sleep(seconds)


@dataclass(frozen=True)
class PostResult:
    """What became of a request."""

    fate: Fate
    error: str | None = None
    wait: float = 0.0  # the least time before the next request


class Sender:
    """A receiver's own connections, so that one that hangs holds up no other."""

    def __init__(self, receiver: Receiver, timer: Timer) -> None:
        self._receiver = receiver
        self._timer = timer
        self._recent: deque[float] = deque(maxlen=receiver.rate[0] if receiver.rate else 0)
        self._http = HttpClient(
            timeout=receiver.settings.timeout, max_bytes=0, tls=receiver.tls, use_proxy=True
        )

    def close(self) -> None:
        """Close the connections."""
        self._http.close()

    async def wait_turn(self) -> None:
        """Wait until the receiver's rate limit allows a request."""
        if (rate := self._receiver.rate) and len(self._recent) == rate[0]:
            while (left := self._recent[0] + rate[1] - self._timer.now()) > 0:
                await self._timer.sleep(left)

    async def post(self, address: Address, body: Any) -> PostResult:
        """Send one request. No secret reaches the answer."""
        await self.wait_turn()
        try:
            answer = await self._exchange(address, body)
        except HttpError as error:
            answer = PostResult("retried", str(error))
        # Counted from the answer, so that a slow request cannot arrive too close to the next.
        self._recent.append(self._timer.now())
        if answer.error is None:
            return answer
        words = printable(redact(address.scrub(answer.error)))
        return PostResult(answer.fate, words[:_ERROR_CHARACTERS], answer.wait)

    async def _exchange(self, address: Address, body: Any) -> PostResult:
        reply = await self._http.request_async(
            "POST", address.url, json=body, headers=bearer(address.token)
        )
        if reply.ok:
            return PostResult("sent")
        error = " ".join([f"HTTP {reply.status}", *reply.body.decode(errors="replace").split()])
        if reply.status in self._receiver.final:
            return PostResult("rejected", error)
        if (wait := reply.retry_after) is None:
            wait = self._receiver.limited_wait if reply.status == 429 else 0.0
        return PostResult("retried", error, wait)
