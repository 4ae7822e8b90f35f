"""Slurm's lists of nodes, and what the runs of one job are called together."""

import re
from collections.abc import Iterator
from itertools import islice, product

MAX_NODES = 100_000

_LONGEST_NAME = 253  # of a pod; any user can set a longer one in a job's environment
_RUN_SUFFIX = re.compile(r"[-_.](\d{3,}|[a-z]?\d+-i\d+|[a-z]?[0-9a-f-]{12,}|u\d+)$")


def without_run(name: str) -> str:
    """Drop the parts that change between runs, one by one: one pattern for all can take hours."""
    name = name.partition("@")[0][:_LONGEST_NAME]
    while match := _RUN_SUFFIX.search(name):
        name = name[: match.start()]
    return name


def expand(names: str) -> Iterator[str]:
    """Yield each of `gpu[01-03,07],login`, up to MAX_NODES."""

    def each() -> Iterator[str]:
        for name in re.findall(r"(?:[^,\[]|\[[^][]*])+", names):
            pieces = enumerate(re.split(r"\[([^][]*)]", name))
            options = (islice(numbers(p), MAX_NODES) if at % 2 else [p] for at, p in pieces)
            yield from map("".join, product(*options))

    return islice(each(), MAX_NODES)


def numbers(ranges: str) -> Iterator[str]:
    """Yield each of `01-03,07`, as wide as it is written."""
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
        for number in range(int(first), int(last or first) + 1)[:MAX_NODES]:
            yield f"{number:0{len(first)}}"
