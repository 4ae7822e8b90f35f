"""Structured logs on stderr."""

import re
import sys
import time
from collections.abc import MutableMapping
from typing import Any

# structlog imports rich for a console renderer that is not used here. Hiding it for the moment
# saves the agent 5 MiB.
_hide_rich = "rich" not in sys.modules
if _hide_rich:
    sys.modules["rich"] = None  # type: ignore[assignment]
try:
    import structlog
    from structlog.typing import FilteringBoundLogger
finally:
    if _hide_rich:
        del sys.modules["rich"]

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_MAX_THROTTLED_KEYS = 1000


def redact(text: str) -> str:
    """Remove the user and password from any URL in `text`."""
    return _CREDENTIALS.sub("", text)


def _redact_values(_: Any, __: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    return {key: redact(value) if isinstance(value, str) else value for key, value in event.items()}


def configure(level: str = "info", style: str = "text") -> None:
    """Send logs of `level` and above to stderr, as logfmt (`text`) or JSON."""
    processors = structlog.processors
    structlog.configure(
        processors=[
            processors.add_log_level,
            processors.TimeStamper(fmt="iso", key="time"),
            processors.format_exc_info,
            _redact_values,
            processors.JSONRenderer()
            if style == "json"
            else processors.LogfmtRenderer(key_order=["time", "level", "event"]),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )


def get_logger(name: str) -> FilteringBoundLogger:
    """Return a module's logger."""
    logger: FilteringBoundLogger = structlog.get_logger(name)
    return logger


class Throttle:
    """Lets a repeating complaint into the log once in a while, per key."""

    def __init__(self, seconds: float = 60.0) -> None:
        self._seconds = seconds
        self._seen: set[object] = set()
        self._until = 0.0

    def allows(self, key: object) -> bool:
        """Tell whether to log `key` now."""
        if (now := time.monotonic()) >= self._until:
            self._seen.clear()
            self._until = now + self._seconds
        if key in self._seen or len(self._seen) >= _MAX_THROTTLED_KEYS:
            return False
        self._seen.add(key)
        return True


configure()
