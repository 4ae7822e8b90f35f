"""Finding programs, and running them as child processes."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import forked

REPO = Path(__file__).parents[2]
FLEETCTL = [sys.executable, "-m", "fleetctl"]

_CACHE = Path(
    os.environ.get("TEST_SERVERS_DIR")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fleetctl-test"
)
_UNPACKED = _CACHE / "root"

# No agent of a test or a benchmark may find a scheduler of this machine's own.
os.environ |= {"KUBELET_DIR": os.devnull, "SLURM_CONF": f"{os.devnull}/slurm.conf"}
os.environ.pop("KUBERNETES_SERVICE_HOST", None)


def missing(what):
    """Skip for want of `what`, or fail in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing; run `make servers`")


def program(*names):
    """Return the path of the first of `names` that is on PATH or was fetched by `make servers`."""
    extra = ["/usr/sbin", _UNPACKED / "usr/bin", _UNPACKED / "usr/sbin", _CACHE / "llama/bin"]
    path = os.pathsep.join([os.environ["PATH"], *map(str, extra)])
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found or missing(names[0])


def cluster_folder(name):
    """Return where `make test-cluster` put a program, such as `slurm`. Its absence is a failure."""
    assert (_CACHE / name).is_dir(), f"{name} is missing; run `make test-cluster`"
    return _CACHE / name


def library_env():
    """Return the environment in which unpacked programs find their libraries."""
    folders = [*_UNPACKED.glob("usr/lib/*-linux-gnu"), *_UNPACKED.glob("lib/*-linux-gnu")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))}


def shared(name):
    """Return a capture from the data folder beside the checkout, or skip."""
    path = REPO.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the capture {name} is not beside this checkout")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what="the condition", timeout=60):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


def fleetctl(*arguments, status=0, env=None, cwd=None):
    """Run the command line to its end, and check its exit status.

    With `env` it starts afresh, since some variables count only at a process's start.
    """
    words = list(map(str, arguments))
    if env:
        options = {"capture_output": True, "text": True, "cwd": cwd, "timeout": 200}
        result = subprocess.run([*FLEETCTL, *words], env=os.environ | env, **options)
    else:
        result = forked.run(words, cwd, timeout=200)
    assert result.returncode == status, result.stderr or result.stdout
    return result


def fleetctl_json(*arguments, **options):
    return json.loads(fleetctl(*arguments, "--format", "json", **options).stdout)


class Process:
    """A child that can be stopped and started again. With a `port`, starting waits for it."""

    def __init__(self, command, log, *, env=None, port=None):
        self.command = [str(word) for word in command]
        self.log = Path(log)
        self.env = env or {}
        self.port = port
        self.child = None

    def start(self):
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.child = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.env,
            )
        try:
            wait_for(self._started, f"{self.command[0]} to start")
        except BaseException:
            self.kill()
            raise
        return self

    def _started(self):
        assert self.running, self.output()
        return self.ready()

    def ready(self):
        if self.port is None:
            return True
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    @property
    def running(self):
        return self.child is not None and self.child.poll() is None

    def output(self):
        return self.log.read_text(errors="replace")

    def kill(self):
        self.child.kill()
        self.child.wait()

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.child.terminate()
        try:
            return self.child.wait(20)
        except subprocess.TimeoutExpired:
            self.kill()
            return self.child.returncode

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
