"""Archive copies of a state folder, each in a process that gets SIGKILL one step later.

python -m tests.collector.archive.killer STATE FOLDER
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import duckdb  # noqa: F401  # once, for all the forks

from fleet_collector.ledger.archive import moving
from fleet_collector.ledger.store import Ledger


def archive(state, steps):
    """A step is a commit that changes something, a rename, or the deletion of a folder."""
    left, changes = itertools.count(steps, -1), 0

    def step(event, *_):
        if event in ("commit", "os.rename", "shutil.rmtree") and not next(left):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_statement(text):
        nonlocal changes
        if text == "COMMIT" and changes != (changes := ledger.db.total_changes):
            step("commit")

    with Ledger.open(state, lambda: 2**32) as ledger:
        ledger.db.set_trace_callback(on_statement)
        sys.addaudithook(step)
        moving.run(ledger, moving.Policy(2**32, 0))


def main(state, folder):
    for steps in itertools.count():
        copy = shutil.copytree(state, folder / f"killed{steps}")
        if not (child := os.fork()):
            archive(copy, steps)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            shutil.rmtree(copy)
            sys.exit(status)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
