"""Files that live at the top of the repository, and that a wheel carries too."""

from pathlib import Path


def bundled(name: str) -> Path:
    """Return a file or folder by its path in the repository. A wheel has it under `_bundled`."""
    package = Path(__file__).parent
    in_wheel = package / "_bundled" / name
    return in_wheel if in_wheel.exists() else package.parents[1] / name
