"""Slurm's notations for generic resources (GRES) and for lists of hosts."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

_GRES = re.compile(
    r"(?:^|,)(?:gres[:/])?(gpu|shard|mps)(?=[:(])([^(,]*)(?:\(null\)[^(,]*)?(?:\((.*?)\))?"
)
_MAX_RANGE = 100_000


class Gres(NamedTuple):
    """One entry, such as `gpu:h100:2(IDX:1-2)` or `shard:3(0/4,3/4)`."""

    name: str
    amount: int
    detail: str


def read_gres(text: str) -> list[Gres]:
    """Return the entries for GPUs and for the ways to share them."""
    found = []
    for match in _GRES.finditer(text):
        count = re.search(r":(\d+)(K?)(\(.*)?$", match[0].partition("(IDX")[0])
        amount = int(count[1]) * (1024 if count[2] else 1) if count else 1
        found.append(Gres(match[1], amount, match[3] or ""))
    return found


def fractions(text: str, totals: dict[str, int]) -> dict[int, float]:
    """Return how much of each GPU a GRES string holds. `totals` are the node's, by name."""
    held: dict[int, float] = {}
    for name, amount, detail in read_gres(text):
        if detail.startswith("IDX:"):
            indexes = [int(each) for each in _numbers(detail.removeprefix("IDX:"))]
            on_each = totals.get(name, 0) / (totals.get("gpu") or 1)
            for index in indexes:
                held[index] = 1 if name == "gpu" else min(1, amount / len(indexes) / (on_each or 1))
        else:  # since 23.11, shards are given GPU by GPU
            for index, pair in enumerate(detail.split(",")):
                if match := re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", pair):
                    held[index] = min(1, int(match[1]) / int(match[2]))
    return held


def expand(names: str) -> Iterator[str]:
    """Yield each of `gpu[01-03,07],login`."""
    for name in re.findall(r"(?:[^,\[]|\[[^]]*])+", names):
        if match := re.fullmatch(r"(.*?)\[(.*?)](.*)", name):
            for number in _numbers(match[2]):
                yield from expand(match[1] + number + match[3])
        else:
            yield name


def device_files(conf: str, node: str) -> list[str]:
    """Return the agent's name for each of a node's GPUs in gres.conf, unless Slurm detects them."""
    names = []
    for line in conf.splitlines():
        words = (word.partition("=") for word in line.partition("#")[0].split())
        keys = {key.lower(): value for key, _, value in words}
        if node not in expand(keys.get("nodename", node)):
            continue
        if keys.get("autodetect", "off").lower() != "off":
            return []
        if keys.get("name", "").lower() == "gpu":
            names += [PurePath(file).name for file in expand(keys.get("file", ""))]
    # Other vendors number their files as the agent numbers their devices.
    return [re.sub(r"^(?!nvidia|renderD|card)\D+(?=\d+$)", "", name) for name in names]


def _numbers(ranges: str) -> Iterator[str]:
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
        for number in range(int(first), int(last or first) + 1)[:_MAX_RANGE]:
            yield f"{number:0{len(first)}}"
