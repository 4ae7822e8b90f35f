"""Running another program, with limits on its time and on what it prints."""

import errno
import os
import selectors
import subprocess
import time
from collections.abc import Mapping, Sequence

MAX_OUTPUT_MIB = 16


def run(
    command: Sequence[str], seconds: float, environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Return what a program printed. Raise subprocess.TimeoutExpired or OSError, and end it."""
    deadline, pipe = time.monotonic() + seconds, subprocess.PIPE
    with (
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment
        ) as child,
        selectors.PollSelector() as waiting,
    ):
        printed = bytearray(), bytearray()
        for stream, text in zip((child.stdout, child.stderr), printed, strict=True):
            assert stream
            waiting.register(stream, selectors.EVENT_READ, text)
        try:
            while waiting.get_map():
                if (left := deadline - time.monotonic()) <= 0:
                    raise subprocess.TimeoutExpired(command, seconds)
                for key, _ in waiting.select(left):
                    key.data.extend(chunk := os.read(key.fd, 2**16))
                    if not chunk:
                        waiting.unregister(key.fd)
                if sum(map(len, printed)) > MAX_OUTPUT_MIB * 2**20:
                    raise OSError(errno.EFBIG, f"it printed over {MAX_OUTPUT_MIB} MiB")
            status = child.wait(deadline - time.monotonic())
        finally:
            child.kill()
    output, errors = (text.decode(errors="replace") for text in printed)
    return subprocess.CompletedProcess(command, status, output, errors)
