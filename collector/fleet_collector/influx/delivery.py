"""Reading a server's answer to a batch. Each point is accepted, rejected for good, or kept."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fleet_collector.influx.server import InfluxError

# Only these say that the points are at fault. Any other 400 may be a proxy's or a wrong URL's,
# and must not cost data.
_BAD_POINTS = re.compile(
    r"unable to parse|parsing failed|failed to parse|partial write|field type conflict"
    r"|retention (period|policy(?! not found))|invalid column type|invalid (field|tag)",
    re.IGNORECASE,
)
_DROPPED = re.compile(r"partial write.*dropped=(\d+)", re.DOTALL)


class RejectedPoints(NamedTuple):
    """Points that the server will never take. `body` holds them, perhaps among others."""

    points: int
    error: str
    body: bytes


def deliver(write: Callable[[bytes], None], body: bytes) -> list[RejectedPoints]:
    """Write a batch, all but its bad points. Raise InfluxError if it must be tried again."""
    try:
        write(body)
    except InfluxError as error:
        at_fault = error.status in (400, 422, 500) and _BAD_POINTS.search(str(error))
        if not at_fault and error.status != 413:
            raise
        if (dropped := _DROPPED.search(str(error))) and int(dropped[1]):
            return [RejectedPoints(int(dropped[1]), str(error), body)]  # the rest is stored
        points = [point + b"\n" for point in body.split(b"\n") if point]
        if len(points) == 1:
            return [RejectedPoints(1, str(error), body)]
        # Some versions store nothing of a bad batch. Good points can be sent twice without harm.
        halves = (points[: len(points) // 2], points[len(points) // 2 :])
        return [rejection for half in halves for rejection in deliver(write, b"".join(half))]
    return []
