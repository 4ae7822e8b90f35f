"""Slurm's lists of nodes, and what the runs of one job are called together."""

import math
import re
from collections.abc import Iterator
from itertools import islice, product

from fleet_core.errors import InputError

MAX_NODES = 100_000
_MOST_BRACKETS = 8  # in one name

_LONGEST_NAME = 253  # of a pod; any user can set a longer one in a job's environment
_RUN_SUFFIX = re.compile(r"[-_.](\d{3,}|[a-z]?\d+-i\d+|[a-z]?[0-9a-f-]{12,}|u\d+)$")


def without_run(name: str) -> str:
    """Drop the parts that change between runs, one by one: one pattern for all can take hours."""
    name = name.partition("@")[0][:_LONGEST_NAME]
    while match := _RUN_SUFFIX.search(name):
        name = name[: match.start()]
    return name


def expand(names: str) -> Iterator[str]:
    """Yield each of `gpu[01-03,07],login`. Raise InputError before one past MAX_NODES."""
    left = MAX_NODES
    for name in re.findall(r"(?:[^,\[]|\[[^][]*])+", names):
        pieces = re.split(r"\[([^][]*)]", name)
        if len(pieces) // 2 > _MOST_BRACKETS or sum(map(len, pieces[::2])) > _LONGEST_NAME:
            raise InputError(f"{name[:60]!r} is too long for a node's name")
        options = [
            list(islice(numbers(piece), left + 1)) if at % 2 else [piece]
            for at, piece in enumerate(pieces)
        ]
        if (left := left - math.prod(map(len, options))) < 0:
            raise InputError(f"{names[:60]!r} names over {MAX_NODES:,} nodes")
        yield from map("".join, product(*options))


def numbers(ranges: str) -> Iterator[str]:
    """Yield each of `01-03,07`, as wide as it is written."""
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
        for number in range(int(first), int(last or first) + 1)[: MAX_NODES + 1]:
            yield f"{number:0{len(first)}}"
