"""Turning the bytes of a user's file into text. It is UTF-8 unless the user says otherwise."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fleet_core.errors import InputError

# For the files that no key or option can speak for, such as the configuration itself.
_VARIABLE = "FLEETCTL_ENCODINGS"


def check_encoding(name: str) -> str:
    """Return the codec for an encoding's name. UTF-8 may have a BOM."""
    try:
        "\n".encode(name).decode(name, "replace")
    except (LookupError, ValueError):
        raise InputError(
            f"{name!r} is not an encoding; use a name like utf-16, cp1252 or shift_jis"
        ) from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


@contextmanager
def decoded(data: IO[bytes], path: Path, encoding: str = "", fix: str = "") -> Iterator[IO[str]]:
    """Yield a file's text. `fix` says where its encoding is set. An error starts with the line."""
    listed = dict(each.strip().rpartition("=")[::2] for each in os.getenv(_VARIABLE, "").split(","))
    encoding = encoding or listed.get(path.name) or "UTF-8"
    codec = check_encoding(encoding)
    with io.TextIOWrapper(data, codec) as text:
        try:
            yield text
        except UnicodeError:
            fix = fix or (
                f"set {_VARIABLE}={path.name}=NAME (for rules, an `encoding` key does the same)"
            )
            raise InputError(
                f"line {_first_undecodable(text)} is not {encoding}; save the file as UTF-8, "
                f"or {fix}, where NAME is its encoding, such as utf-16 or cp1252"
            ) from None


def _first_undecodable(text: io.TextIOWrapper) -> int:
    text.seek(0)
    text.reconfigure(errors="replace")
    try:
        return next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
    except UnicodeError:  # UTF-16 without its BOM
        return 1


def read_text(path: Path, encoding: str = "", most_mib: int = 4) -> str:
    """Return a whole file that a person wrote."""
    try:
        with path.open("rb") as file:
            data = file.read(most_mib * 2**20 + 1)
        if len(data) > most_mib * 2**20:
            raise InputError(f"it is over {most_mib} MiB; check that this is the file")
        with decoded(io.BytesIO(data), path, encoding) as text:
            return text.read()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
