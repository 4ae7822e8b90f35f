"""Reading a server's answer to a batch. Each point is accepted, rejected for good, or kept."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fleet_collector.influx.server import InfluxError

# The operator can raise these, so the points wait for that.
_SERVER_LIMIT = re.compile(r"max-(series|values)-per-\w+ limit|would exceed (limit|number) of")
_VARYING = re.compile(r"[\w.:-]*\d[\w.:-]*")  # such as a proxy's request id, or the time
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
        if not _points_are_at_fault(write, error):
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


def _points_are_at_fault(write: Callable[[bytes], None], error: InfluxError) -> bool:
    """Each version words its refusals anew, so see whether it refuses no points in the same way.

    If it does, the fault is a proxy's or a wrong URL's, and must not cost data.
    """
    if error.status not in (400, 422) or _SERVER_LIMIT.search(str(error)):
        # InfluxDB 2.0 answers a conflict of types with 500.
        return error.status == 413 or (error.status == 500 and bool(_DROPPED.search(str(error))))
    try:
        write(b"\n")
    except InfluxError as other:
        if other.status not in (400, 422):
            raise
        return _VARYING.sub("", str(other)) != _VARYING.sub("", str(error))
    return True
