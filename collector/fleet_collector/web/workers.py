"""Answering questions in a child process, so that no request can hold up intake."""

import asyncio
import contextlib
import pickle
import struct
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from typing import Any, NamedTuple

from fleet_collector.callers import Caller
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.questions import Document, Question
from fleet_core.units import format_duration

MAX_WAITING = 16
IDLE_SECONDS = 300
LENGTH = struct.Struct("!Q")


class WorkerJob(NamedTuple):
    """What a worker is sent."""

    question: Question[Any]
    settings: CollectorSettings
    now: float
    caller: Caller


class Failure(NamedTuple):
    """Why there is no answer."""

    status: int
    message: str
    trace: str = ""  # for the log


def worker_command(settings: CollectorSettings) -> list[str]:
    """Return what starts a worker. -P keeps the working folder off its import path."""
    return [sys.executable, "-P", "-m", f"{__package__}.worker", str(settings.http.memory)]


class Worker:
    """One process and its queue. It starts when it is needed, and ends when it is not."""

    def __init__(self, settings: CollectorSettings, clock: Callable[[], float]) -> None:
        self._settings = settings
        self._clock = clock
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._process: Process | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def ask(self, question: Question[Any], caller: Caller) -> Document | Failure:
        """Return an answer within the deadline, which includes the wait for a turn."""
        if self._waiting >= MAX_WAITING:
            return Failure(503, "the collector has too many requests waiting; try again shortly")
        self._waiting += 1
        deadline = self._settings.http.deadline
        try:
            async with asyncio.timeout(deadline), self._turn:
                return await self._run(question, caller)
        except TimeoutError:
            fix = "ask for a shorter range, or raise http.deadline"
            return Failure(504, f"no answer in {format_duration(deadline)}; {fix}")
        except (OSError, asyncio.IncompleteReadError) as error:
            return Failure(500, "the process that answers requests ended; try again", repr(error))
        finally:
            self._waiting -= 1

    async def close(self) -> None:
        """End the process."""
        process = self._process
        self._stop()
        if process:
            await process.wait()

    async def _run(self, question: Question[Any], caller: Caller) -> Document | Failure:
        if self._idle:
            self._idle.cancel()
        try:
            if self._process is None or self._process.returncode is not None:
                self._process = await self._start()
            jobs, replies = self._process.stdin, self._process.stdout
            assert jobs
            assert replies
            jobs.write(pickle.dumps(WorkerJob(question, self._settings, self._clock(), caller)))
            (size,) = LENGTH.unpack(await replies.readexactly(LENGTH.size))
            reply: Document | Failure = pickle.loads(await replies.readexactly(size))
        except BaseException:
            self._stop()
            raise
        self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._stop)
        return reply

    async def _start(self) -> Process:
        # Its own session keeps Ctrl-C away.
        return await asyncio.create_subprocess_exec(
            *worker_command(self._settings),
            stdin=PIPE,
            stdout=PIPE,
            start_new_session=True,
        )

    def _stop(self) -> None:
        process, self._process = self._process, None
        if self._idle:
            self._idle.cancel()
        if process and process.stdin:
            process.stdin.close()
            with contextlib.suppress(ProcessLookupError):
                process.kill()
