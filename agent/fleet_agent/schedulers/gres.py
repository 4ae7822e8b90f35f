"""Slurm's notations for generic resources (GRES) and for lists of hosts."""

import re
from pathlib import PurePath
from typing import NamedTuple

from fleet_core.slurm import expand, numbers

_GRES = re.compile(
    r"(?:^|,)(?:gres[:/])?(gpu|shard|mps)(?=[:(])([^(,]*)(?:\(null\)[^(,]*)?(?:\((.*?)\))?"
)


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
            indexes = [int(each) for each in numbers(detail.removeprefix("IDX:"))]
            on_each = totals.get(name, 0) / (totals.get("gpu") or 1)
            for index in indexes:
                held[index] = 1 if name == "gpu" else min(1, amount / len(indexes) / (on_each or 1))
        else:  # since 23.11, shards are given GPU by GPU
            for index, pair in enumerate(detail.split(",")):
                if match := re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", pair):
                    held[index] = min(1, int(match[1]) / int(match[2]))
    return held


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
