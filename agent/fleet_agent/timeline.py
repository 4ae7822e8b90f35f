"""The time that samples are stamped with: contiguous, and close to the wall clock."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from fleet_core.messages import DECODE_ERRORS, MAX_INTERVAL_SECONDS

_DEAD_BAND_MS = 2000
_SLEW = 0.05
_JUMP_MS = 5 * 60_000
_JUMP_AFTER_MS = 5 * 60_000
# The first sample after a restart adds up to an interval, and must stay within the limit.
_LONGEST_GAP_MS = (MAX_INTERVAL_SECONDS - 86400) * 1000


class Now(NamedTuple):
    """One reading of both clocks."""

    wall_ms: int
    uptime_ms: int

    @classmethod
    def read(cls) -> "Now":
        """Read the system's clocks. CLOCK_BOOTTIME never steps, and counts a suspension."""
        wall, uptime = time.time_ns(), time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        # Rounding their difference gives every agent of a boot the same offset between them.
        return cls((wall - uptime) // 10**6 + uptime // 10**6, uptime // 10**6)


class Span(NamedTuple):
    """A sample's interval. `elapsed_ms` is the time that really passed."""

    start_ms: int
    end_ms: int
    elapsed_ms: int


class Timeline(msgspec.Struct):
    """Where the last sample ended, on the samples' clock and on the boot clock."""

    boot: str
    end_ms: int
    uptime_ms: int
    wrong_since_ms: int | None = None

    @classmethod
    def begin(cls, boot: str, now: Now, earlier: "Timeline | None") -> "Timeline":
        """Start now, on the clock of an earlier timeline of this boot.

        Without one, start at the wall clock, or where a timeline that ran a little ahead ended.
        """
        if earlier and boot and earlier.boot == boot:
            return cls(boot, now.uptime_ms + earlier.offset_ms, now.uptime_ms)
        ahead = earlier.end_ms - now.wall_ms if earlier else 0
        return cls(boot, now.wall_ms + (ahead if 0 < ahead <= _JUMP_MS else 0), now.uptime_ms)

    @property
    def offset_ms(self) -> int:
        """What turns the boot clock into the samples' clock."""
        return self.end_ms - self.uptime_ms

    def reaches(self, boot: str, now: Now) -> bool:
        """Tell whether one sample can cover the time from this timeline's end until now."""
        return (
            bool(boot)
            and boot == self.boot
            and 0 <= now.uptime_ms - self.uptime_ms < _LONGEST_GAP_MS
        )

    def advance(self, now: Now) -> Span:
        """Return the next interval, which ends now."""
        elapsed = max(1, now.uptime_ms - self.uptime_ms)
        start, end = self.end_ms, self.end_ms + elapsed
        error = now.wall_ms - end
        if abs(error) <= _JUMP_MS:
            self.wrong_since_ms = None
        elif self.wrong_since_ms is None:
            self.wrong_since_ms = now.uptime_ms
        if (
            self.wrong_since_ms is not None
            and now.uptime_ms - self.wrong_since_ms >= _JUMP_AFTER_MS
        ):
            start, end, self.wrong_since_ms = start + error, end + error, None
        elif abs(error) > _DEAD_BAND_MS:
            most = int(elapsed * _SLEW)
            end += max(-most, min(most, error))
        self.end_ms, self.uptime_ms = end, self.uptime_ms + elapsed
        return Span(start, end, elapsed)


def read_anchor(path: Path) -> Timeline | None:
    """Return the timeline that `write_anchor` left."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=Timeline)
    except (OSError, *DECODE_ERRORS):
        return None


def write_anchor(path: Path, timeline: Timeline) -> None:
    """Keep a timeline apart from the spool, so that its offset outlives the spool's loss."""
    with contextlib.suppress(OSError):
        path.touch()
        with path.open("r+b") as file:  # in place, which works on a full disk
            file.write(msgspec.json.encode(timeline).ljust(256))


def boot_id(proc_root: Path) -> str:
    """Return the kernel's name for this boot, or nothing if it cannot be read."""
    for root in (proc_root, Path("/proc")):
        try:
            return (root / "sys/kernel/random/boot_id").read_text().strip()
        except OSError:
            continue
    return ""
