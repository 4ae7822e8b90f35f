"""Writing generated files into a user's folder."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from pathlib import Path

from fleet_core.errors import InputError


def write_files(folder: Path, texts: Mapping[str, str], *, force: bool = False) -> list[Path]:
    """Write each text under its relative name, and return the paths.

    Without `force`, a file that is there with other contents stops it before anything is written.
    """
    files = {folder / name: text.encode() for name, text in texts.items()}
    try:
        for path, data in files.items():
            if not force and path.exists() and path.read_bytes() != data:
                raise InputError(
                    f"{path} exists with other contents; choose another folder, or pass --force"
                )
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return list(files)


@contextlib.contextmanager
def printing_to(output: Path | None) -> Iterator[None]:
    """Send what is printed to the file of --output, which is touched only once all of it is."""
    if output is None or output == Path("-"):
        yield
        return
    body = io.BytesIO()
    text = io.TextIOWrapper(body, "utf-8", newline="", write_through=True)
    with contextlib.redirect_stdout(text):
        yield
    try:
        output.write_bytes(body.getvalue())
    except OSError as error:
        raise InputError(f"--output: cannot write {output}: {error.strerror}") from None
