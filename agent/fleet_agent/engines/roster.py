"""The engines of this host: those in the configuration joined with those that are found."""

import asyncio
import math
import time
from collections.abc import Sequence

import msgspec

from fleet_agent.devices.records import now
from fleet_agent.engines.discovery import Census, Server
from fleet_agent.engines.engine import Engine, Memory
from fleet_agent.settings import EngineSettings
from fleet_core.logs import get_logger, redact
from fleet_core.metrics.page import Page

log = get_logger(__name__)


class RosterState(msgspec.Struct):
    """What the next agent needs, to carry on counting."""

    engines: dict[str, Memory] = {}
    searched_at: float | None = None


class Roster:
    """Keeps one Engine for each server, however it came to be known."""

    def __init__(self, configs: Sequence[EngineSettings], state: RosterState) -> None:
        self._saved = state.engines
        self._searched_at = state.searched_at
        self._configured = {
            (key := redact(config.url)): Engine(config, self._saved.pop(key, Memory()))
            for config in configs
        }
        self._found: dict[str, Engine] = {}

    @property
    def engines(self) -> list[Engine]:
        """Every engine, the configured ones first."""
        return [*self._configured.values(), *self._found.values()]

    def state(self) -> RosterState:
        """Return the state to save."""
        memories = {key: e.memory for key, e in (self._configured | self._found).items()}
        return RosterState(self._saved | memories, self._searched_at)

    def update(self, census: Census) -> None:
        """Take in the servers that run now."""
        servers = {server.process.mark: server for server in census.servers}
        for engine in self._configured.values():
            known = engine.server and servers.get(engine.server.process.mark)
            at_address = (
                s for s in servers.values() if engine.config and s.address == engine.config.address
            )
            engine.server = next(at_address, known)
            if engine.server:
                del servers[engine.server.process.mark]
        for mark in self._found.keys() - servers.keys():
            self._found.pop(mark).close()
        for mark, server in servers.items():
            if server.command:
                self._found[mark] = self._found.get(mark) or self._welcome(server)
                self._found[mark].server = server
        self._saved, self._searched_at = {}, census.searched_at

    async def scrape(self, seconds: float) -> None:
        """Scrape every engine at once, and merge any that turn out to be one."""
        await asyncio.gather(*(engine.scrape(seconds) for engine in self.engines))
        # A published port or a host name gives a configured engine a second address.
        for engine in self._configured.values():
            for mark, found in self._found.items():
                if engine.server is None and _is_same_server(engine.page, found.page):
                    engine.server = found.server
                    self._found.pop(mark).close()
                    break

    def close(self) -> None:
        """Release the engines' threads."""
        for engine in self.engines:
            engine.close()

    def _welcome(self, server: Server) -> Engine:
        memory = self._saved.get(server.process.mark, Memory())
        if self._searched_at is not None and server.process.started > self._searched_at:
            age = now() - server.process.started
            memory.counters.absent_at = time.time() - age
        log.info(
            "engine found", engine=server.command and server.command.kind, pid=server.process.pid
        )
        return Engine(None, memory)


def _is_same_server(one: Page | None, other: Page | None) -> bool:
    if one is None or other is None:
        return False
    marks, others = ((p.engine, p.models, p.started, p.instance) for p in (one, other))
    totals = (sum(series.value for series in page.series) for page in (one, other))
    return marks == others and bool(
        one.started or one.instance or math.isclose(*totals, rel_tol=0.02)
    )
