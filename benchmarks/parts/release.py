"""The first release, unpacked from git, for benchmarks and the soak to run beside this tree."""

import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

import msgspec

COMMIT = "044ddde"
PACKAGES = ("core", "agent", "cost", "rules", "collector", "cli")


def first_release() -> Path:
    """Return a Python that imports that commit's code, with this environment's libraries.

    Run it as `PYTHON -m fleetctl`.
    """
    libraries = Path(msgspec.__file__).parents[1]
    home = Path(sysconfig.get_path("data")) / f"release-{COMMIT}"
    if not home.exists():
        building = Path(tempfile.mkdtemp(dir=home.parent))
        venv.create(building, symlinks=True)
        site = building / Path(sysconfig.get_path("purelib")).relative_to(home.parent)
        (site / "libraries.pth").write_text(f"{libraries}\n")
        for package in PACKAGES:
            archive = ["git", "archive", f"{COMMIT}:{package}"]
            tar = subprocess.check_output(archive, cwd=Path(__file__).parents[2])
            subprocess.run(["tar", "-xC", site], input=tar, check=True)
        subprocess.run([building / "bin/python", "-m", "compileall", "-q", site], check=True)
        building.rename(home)
    return home / "bin/python"
