"""When to acknowledge, and how much backlog each agent may replay."""

from dataclasses import dataclass, field

from fleet_collector.ledger.streams import Stream
from fleet_core import topics
from fleet_core.messages import VERSION, Ack, Refusal, encode
from fleet_core.topics import Origin

# An acknowledgement costs about a third of what booking a sample does. A small fleet gets one
# for each sample; past this rate they wait, and each covers several samples.
_PROMPT_PER_SECOND = 10
_PROMPT_BURST = 100
_LONGEST_WAIT = 25.0

# All replaying agents together stay within the queue that Mosquitto keeps by default.
_REPLAY_IN_FLIGHT = 512
_REPLAYERS = 32
_FIRST_WINDOW = 4
_LARGEST_WINDOW = 128
_REPLAY_TURN_SECONDS = 3.0

_MAX_REFUSALS = 256


@dataclass(slots=True)
class _Owed:
    since: float
    stream: Stream | None = None
    refused: list[Refusal] = field(default_factory=list)


class Acknowledger:
    """Collects what is owed to agents. Tell it of a sample only after the commit."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[Origin, str], _Owed] = {}  # oldest first
        self._urgent: dict[tuple[Origin, str], _Owed] = {}
        self._replaying: dict[Origin, float] = {}
        self._tokens = float(_PROMPT_BURST)
        self._filled = 0.0

    def booked(self, origin: Origin, stream: Stream, now: float, *, replayed: bool) -> None:
        """Note a sample that is safe to delete. A replayed one is answered at once."""
        owed = self._owe(origin, stream.epoch, now, urgent=replayed)
        owed.stream = stream
        if replayed and (origin in self._replaying or len(self._replaying) < _REPLAYERS):
            self._replaying[origin] = now

    def answer(self, origin: Origin, epoch: str, now: float, refusal: Refusal | None) -> None:
        """Note a refusal, or a probe."""
        owed = self._owe(origin, epoch, now, urgent=True)
        if refusal and len(owed.refused) < _MAX_REFUSALS:
            owed.refused.append(refusal)

    def due(self, now: float, *, everything: bool = False) -> list[tuple[str, bytes]]:
        """Return the topic and payload of each acknowledgement to send now."""
        passed, self._filled = max(0.0, now - self._filled), now
        self._tokens = min(_PROMPT_BURST, self._tokens + passed * _PROMPT_PER_SECOND)
        self._replaying = {
            origin: time
            for origin, time in self._replaying.items()
            if abs(now - time) < _REPLAY_TURN_SECONDS
        }
        ready, self._urgent = self._urgent, {}
        for key, owed in self._waiting.items():
            if self._tokens < 1 and abs(now - owed.since) < _LONGEST_WAIT and not everything:
                break
            self._tokens = max(0.0, self._tokens - 1)
            ready[key] = owed
        for key in ready:
            self._waiting.pop(key, None)
        return [self._write(*key, owed, now) for key, owed in ready.items()]

    def clear(self) -> None:
        """Forget what is owed: streams may now hold sequences that were never committed."""
        self._waiting.clear()
        self._urgent.clear()

    def _owe(self, origin: Origin, epoch: str, now: float, *, urgent: bool) -> _Owed:
        key = (origin, epoch)
        if (owed := self._waiting.get(key)) is None:
            owed = self._waiting[key] = _Owed(now)
        if urgent:
            self._urgent[key] = owed
        return owed

    def _write(self, origin: Origin, epoch: str, owed: _Owed, now: float) -> tuple[str, bytes]:
        if origin in self._replaying:
            window = min(_LARGEST_WINDOW, _REPLAY_IN_FLIGHT // len(self._replaying))
        else:
            window = _FIRST_WINDOW if len(self._replaying) < _REPLAYERS else 0
        ack = Ack(
            v=VERSION,
            epoch=epoch,
            ranges=owed.stream.ranges if owed.stream else (),
            refused=tuple(owed.refused),
            window=window,
            now_ms=int(now * 1000),
        )
        return topics.topic(origin, topics.ACKS), encode(ack)
