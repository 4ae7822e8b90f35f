"""The one way in which the tables' names match reported ones.

Letter case is ignored, and a short host name matches its full name.
"""

from collections import defaultdict
from collections.abc import Iterable


def short_name(host: str) -> str:
    """Return a host's name, casefolded and without its domain. An IP address has no domain."""
    name = host.casefold()
    return name if name.rpartition(".")[2].isdigit() else name.partition(".")[0]


class HostNames:
    """The hosts that some rows name."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_short: dict[str, set[str]] = defaultdict(set)
        for name in filter(None, names):
            self._by_short[short_name(name)].add(name.casefold())

    def alike(self, host: str) -> set[str]:
        """Return the names, casefolded, that differ from a host's by no more than the domain."""
        return self._by_short.get(short_name(host), set())

    def matching(self, host: str) -> list[str]:
        """Return the names, casefolded, that stand for a host: its own first.

        A host that reports a short name matches a full one only if there is just one.
        """
        if not self._by_short:
            return []
        name, short, alike = host.casefold(), short_name(host), self.alike(host)
        others = alike - {name} if name == short else alike & {short}
        return [*(alike & {name}), *(others if len(others) == 1 else ())]


def spellings(names: Iterable[str]) -> list[list[str]]:
    """Return each set of names that differ only in letter case."""
    found: dict[str, list[str]] = defaultdict(list)
    for name in sorted(set(names)):
        found[name.casefold()].append(name)
    return [same for same in found.values() if len(same) > 1]
