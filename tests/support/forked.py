"""Running the command line in a fork of a process that has imported it already.

Imports take most of a short command's time, and the tests run hundreds of commands.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_COMMON = ("report", "import_", "advise", "alerts", "rules", "prices", "status")
_CONTEXT.set_forkserver_preload(
    ["pytest", __name__, "fleetctl.main", *(f"fleetctl.commands.{name}" for name in _COMMON)]
)


def run(arguments, cwd, timeout):
    """Like `subprocess.run`, with this process's environment and its output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        place = cwd or Path.cwd()
        child = _CONTEXT.Process(target=_main, args=(arguments, dict(os.environ), place, outputs))
        child.start()
        child.join(timeout)
        if child.exitcode is None:
            child.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        texts = (path.read_text() for path in outputs)
        return subprocess.CompletedProcess(arguments, child.exitcode, *texts)


def _main(arguments, environment, cwd, outputs):
    from fleetctl.main import main

    os.environ.clear()
    os.environ |= environment
    os.chdir(cwd)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["fleetctl", *arguments]
    main()
