"""Looking through this host's processes for engines, and for who holds its devices."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from fleet_agent.attribution.network import Listener, listeners, reach
from fleet_agent.attribution.owners import Owner, find_owner
from fleet_agent.attribution.procfs import Proc, Process
from fleet_agent.devices.records import now
from fleet_agent.engines.commands import Command, recognise
from fleet_agent.settings import MAX_ENGINES, DiscoverySettings
from fleet_core.metrics.engines import KINDS

_RANK_TITLE = re.compile("::APIServer_DP([0-9]{1,4})")
_PORT_SETTING = re.compile(r"^port: *[\"']?([0-9]{1,5})\b", re.MULTILINE)


@dataclass(frozen=True)
class Server:
    """A process that serves, or is about to. One without a `command` was found by its port."""

    process: Process
    pids: frozenset[int]  # it, and others whose descendants work for it
    cgroup: str
    owner: Owner | None
    command: Command | None = None
    address: tuple[str, int] | None = None
    unread: str = ""  # why it has no address


class Lineage(NamedTuple):
    """A process that holds a device."""

    processes: tuple[Process, ...]  # it, and then its ancestors
    cgroup: str
    owner: Owner | None


@dataclass
class Census:
    """What was found. A holder that is missing from `holders` could not be seen."""

    servers: list[Server] = field(default_factory=list)
    holders: dict[int, Lineage] = field(default_factory=dict)
    searched_at: float | None = None  # seconds after boot


class Discovery:
    """Takes a census at each sample. The search of all processes is repeated less often."""

    def __init__(self, proc: Proc, settings: DiscoverySettings, ports: Collection[int]) -> None:
        self._proc = proc
        self._settings = settings
        self._ports = ports
        self._last = Census()

    def census(self, pids: Collection[int]) -> Census:
        """Return the servers, and the lineage of each of `pids`. Blocks."""
        last, moment = self._last, now()
        holders = {pid: lineage for pid in pids if (lineage := self._lineage(pid))}
        changed = any(
            last.holders.get(pid) is not lineage for pid, lineage in holders.items()
        ) or any(not self._lives(server.process) for server in last.servers)
        if changed or last.searched_at is None or moment - last.searched_at >= self._settings.every:
            servers = _distinct(self._recognised()) if self._settings.enabled else []
            self._last = Census([*servers, *self._by_port(holders, servers)], holders, moment)
        else:
            # One that is loading its model will listen soon.
            servers = [self._locate(server) if server.unread else server for server in last.servers]
            self._last = Census(_distinct(servers), holders, last.searched_at)
        return self._last

    def _lives(self, process: Process) -> bool:
        found = self._proc.process(process.pid)
        return found is not None and found.started == process.started

    def _lineage(self, pid: int) -> Lineage | None:
        if (process := self._proc.process(pid)) is None:
            return None
        if (known := self._last.holders.get(pid)) and known.processes[0].started == process.started:
            return known
        owner = find_owner(self._proc, pid, self._settings.pod_logs)
        return Lineage(tuple(self._proc.lineage(process)), self._proc.cgroup(pid), owner)

    def _recognised(self) -> Iterator[Server]:
        proc = self._proc
        for pid in proc.pids():
            command = recognise(proc.argv(pid), partial(proc.environment, pid))
            if command and (process := proc.process(pid)):
                # TGI's shards are children of the launcher, which also starts the router.
                pids = {pid, process.parent} if command.kind == "tgi" else {pid}
                owner = find_owner(proc, pid, self._settings.pod_logs)
                server = Server(process, frozenset(pids), proc.cgroup(pid), owner, command)
                yield from map(self._locate, self._ranks(server, command) or [server])

    def _ranks(self, server: Server, command: Command) -> list[Server]:
        """Return the servers of a vLLM that has a port for each data-parallel rank."""
        ranks = {}
        for pid in self._proc.pids() if command.ranked else ():
            title = _RANK_TITLE.search(" ".join(self._proc.argv(pid)))
            if title and (child := self._proc.process(pid)) and child.parent == server.process.pid:
                ranks[int(title[1])] = child
        first = (self._asked_port(server.process.pid, command) or 0) - min(ranks, default=0)
        return [
            replace(
                server,
                process=child,
                pids=frozenset({child.pid}),
                command=command._replace(port=first + rank, config=""),
            )
            for rank, child in ranks.items()
        ]

    def _asked_port(self, pid: int, command: Command) -> int | None:
        """Return the port in the process's configuration file, or else its command's."""
        if not command.config:
            return command.port
        start = "root" if command.config.startswith("/") else "cwd"
        named = _PORT_SETTING.search(self._proc.read(f"{pid}/{start}/{command.config}"))
        return int(named[1]) if named else command.port

    def _locate(self, server: Server) -> Server:
        command, pid = server.command, server.process.pid
        if command is None or command.headless or command.port is None:
            return server
        port = self._asked_port(pid, command)
        if (listener := self._listener(pid, command, port)) is None:
            return replace(server, unread=f"it does not listen on port {port} yet")
        if (host := reach(self._proc, pid, listener)) is None:
            why = "it listens only inside its container; bind it to 0.0.0.0, or add [[engines]]"
            return replace(server, unread=why)
        return replace(server, address=(host, listener.port), unread="")

    def _listener(self, pid: int, command: Command, port: int | None) -> Listener | None:
        """Return the process's socket. Without privileges, trust the port that it asked for.

        Its only socket beats a port that is a mere default. Others than HTTP's are not tried,
        since ranks talk over them.
        """
        found = listeners(self._proc, pid)
        sockets = None if KINDS[command.kind].proxied else self._proc.sockets(pid)
        if sockets is not None:
            found = [listener for listener in found if listener.inode in sockets]
            if len({listener.port for listener in found}) == 1 and port == KINDS[command.kind].port:
                return found[0]
        return next((listener for listener in found if listener.port == port), None)

    def _by_port(self, holders: dict[int, Lineage], known: list[Server]) -> Iterator[Server]:
        """Yield the holders' ancestors that listen on the port of a configured engine."""
        missing = set(self._ports) - {server.address[1] for server in known if server.address}
        wanted = (
            {x.inode: x.port for x in listeners(self._proc) if x.port in missing} if missing else {}
        )
        if not wanted:
            return
        lineages = {p: lineage for lineage in holders.values() for p in lineage.processes}
        for process in sorted(lineages, key=_age):
            for inode in wanted.keys() & (self._proc.sockets(process.pid) or ()):
                _, cgroup, owner = lineages[process]
                address = ("127.0.0.1", wanted.pop(inode))
                yield Server(process, frozenset({process.pid}), cgroup, owner, address=address)


def _age(process: Process) -> tuple[float, int]:
    return process.started, process.pid


def _distinct(found: Iterable[Server]) -> list[Server]:
    """Merge the processes of one engine: its forks and ranks repeat its command line."""
    servers: list[Server] = []
    for server in sorted(found, key=lambda each: (each.address is None, _age(each.process))):
        for at, other in enumerate(servers):
            same = (server.command, server.cgroup) == (other.command, other.cgroup)
            if other.address == server.address if server.address else same:
                servers[at] = replace(other, pids=other.pids | server.pids)
                break
        else:
            servers.append(server)
    return servers[:MAX_ENGINES]
