"""An installed fleetctl works away from its checkout: as an agent alone, and whole."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

from fleet_core import __version__
from tests.cli.operations.support import agent_config
from tests.support.nvml import Nvml
from tests.support.processes import REPO, Process, wait_for

COLLECTORS_LIBRARIES = ("aiohttp", "apscheduler", "duckdb", "jinja2", "numpy", "yaml")


def run(*command, cwd, status=0, env=None):
    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | path | (env or {}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status == 2 else result.stdout


def build_stage(name, root):
    """Run one stage of the Dockerfile, with its folders under `root`."""
    text = (REPO / "deploy/Dockerfile").read_text()
    stage = re.search(rf"(?ms)^FROM \S+ AS {name}$(.*?)^FROM ", text)[1]
    for command in re.findall(r"(?m)^RUN (.*)", stage):
        moved = re.sub(r"(?<!\S)(?=/(src|wheels|opt)\b)", str(root), command)
        run("sh", "-ec", moved.replace(" install ", " install --no-compile "), cwd=root)


def files_of(folder):
    (wheel,) = folder.glob("fleetctl-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return set(archive.namelist())


@pytest.mark.timeout(400)
def test_the_dockerfiles_steps_install_an_agent_offline_and_then_everything(tmp_path, mosquitto):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, REPO, cwd=tmp_path)
    shutil.unpack_archive(tmp_path / f"fleetctl-{__version__}.tar.gz", tmp_path)
    source = (tmp_path / f"fleetctl-{__version__}").rename(tmp_path / "src")
    for pattern in (REPO / ".dockerignore").read_text().split():
        for path in list(source.glob(pattern)):
            (shutil.rmtree if path.is_dir() else os.remove)(path)
    fleetctl = tmp_path / "opt/fleetctl/bin/fleetctl"

    build_stage("build-agent", tmp_path)
    installed = {path.name for path in tmp_path.glob("opt/fleetctl/lib/*/site-packages/*")}
    assert "fleet_agent" in installed
    assert installed.isdisjoint(COLLECTORS_LIBRARIES)
    config, env = agent_config(tmp_path, mosquitto.url), Nvml(tmp_path / "driver").env
    with Process([fleetctl, "agent", "run", "-c", config], tmp_path / "log", env=env) as agent:
        wait_for(lambda: "broker connected" in agent.output() or not agent.running)
        doctor = (fleetctl, "doctor", "-c", config, "--timeout", "1s", "--format", "json")
        checks = json.loads(run(*doctor, cwd=tmp_path, status=1, env=env))["checks"]
        assert agent.stop() == 0, agent.output()
    assert [check["name"] for check in checks if check["status"] == "failed"] == ["round trip"]
    assert "1 x NVIDIA H100" in str(checks)
    run(fleetctl, "init", "units", cwd=tmp_path)
    assert "pip install" in run(fleetctl, "collector", "run", cwd=tmp_path, status=2)

    build_stage("build-all", tmp_path)
    packages = ("agent", "cli", "collector", "core", "cost", "rules")
    needed = {
        str(path.relative_to(REPO / package))
        for package in packages
        for path in (REPO / package).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert needed <= files_of(tmp_path / "wheels")
    rows = "time,host,device,accelerator,utilization_pct\n2026-03-02T10:00Z,a,0,H100-SXM,50\n"
    (tmp_path / "rows.csv").write_text(rows)
    run(fleetctl, "import", "rows.csv", "--interval", "1h", cwd=tmp_path)
    page = run(
        fleetctl, "report", "--since=2026-03", "--by=accelerator", "--format=html", cwd=tmp_path
    )
    assert "H100-SXM" in page
    run(fleetctl, "dashboards", "grafana", cwd=tmp_path)
    assert list(tmp_path.glob("units/**/*.service"))
    assert list(tmp_path.glob("grafana/**/*.json"))
    assert "fleet_core/_bundled/docs/runbook.md" in files_of(tmp_path / "wheels")

    # A git URL names the last commit, so it gives the same files only from a clean checkout.
    if (REPO / ".git").exists() and not run("git", "status", "--porcelain", cwd=REPO):
        pip = (sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "from-git")
        run(*pip, f"git+file://{REPO}", cwd=tmp_path)
        assert files_of(tmp_path / "from-git") == files_of(tmp_path / "wheels")


def test_the_agents_requirements_and_the_chart_follow_the_project():
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    listed = re.findall(r"(?m)^[\w-]+", (REPO / "deploy/agent-requirements.txt").read_text())
    assert set(listed) < {re.match(r"[\w-]+", each)[0] for each in project["dependencies"]}
    chart = yaml.safe_load((REPO / "deploy/helm/fleetctl/Chart.yaml").read_text())
    assert chart["appVersion"] == __version__
