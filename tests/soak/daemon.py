"""An agent or the collector, with a clock and a disk of its own."""

import sys
import time

from tests.soak import shim
from tests.support.processes import Process, wait_for

PATIENCE = 400  # an agent that is refused for now waits up to five minutes


class Daemon(Process):
    """`python` chooses the release that the next start runs."""

    def __init__(self, kind, folder, config, library, env=None):
        self.state_dir = folder / "state"
        self.control, shimmed = shim.attach(library, self.state_dir, folder / "control")
        self.config = folder / f"{kind}.toml"
        self.config.write_text(f'state_dir = "state"\n{config}')
        self.python = sys.executable
        command = [self.python, "-m", "fleetctl", kind, "run", "--config", self.config]
        super().__init__(command, folder / "log", env=shimmed | (env or {}))
        self._greeting = f"{kind} started".encode()

    def start(self):
        """Start it as systemd would: again and again, while its disk is full."""
        while True:
            refused = self.control.refused_writes
            if self.try_to_start():
                return self
            assert self.control.refused_writes > refused, f"it ended at its start; see {self.log}"
            time.sleep(1)

    def try_to_start(self):
        """Return whether it came up."""
        self.command[0] = str(self.python)
        begins = self.log.stat().st_size if self.log.exists() else 0
        super().start()

        def greeted():
            with self.log.open("rb") as log:
                log.seek(begins)
                return self._greeting in log.read()

        wait_for(lambda: greeted() or not self.running, f"a greeting in {self.log}", PATIENCE)
        return self.running

    def _started(self):
        return True

    def stop_when_empty(self):
        """Stop an agent with nothing left in its spool."""
        for wait in range(2, 30, 2):
            assert self.stop() == 0, f"see {self.log}"
            if "backlog=0" in self.output().rpartition("agent stopped")[2]:
                return
            self.start()
            time.sleep(wait)
        raise AssertionError(f"the spool does not empty; see {self.log}")
