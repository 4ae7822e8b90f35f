import os
import sys

import pytest

from tests.agent.support import Host


@pytest.fixture
def host(tmp_path, monkeypatch):
    with Host(tmp_path) as host:
        for name, value in host.nvml.env.items():
            monkeypatch.setenv(name, value)
        yield host


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Put a Python program on PATH in place of a vendor's tool."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def install(name, source):
        (folder / name).write_text(f"#!{sys.executable} -Su\nimport sys, time\n{source}\n")
        (folder / name).chmod(0o755)

    return install
