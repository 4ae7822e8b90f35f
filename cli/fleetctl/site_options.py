"""The options of `fleetctl report` that say which collectors to add up."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from fleet_collector.settings.collectors import ListedCollector, check_collectors
from fleet_core.errors import InputError
from fleet_core.settings import check_url, explain
from fleetctl.remote import TOKEN_VARIABLE, Local, Remote


def asking(
    collector: Local | Remote, flags: list[str], token_file: Path | None, timeout: str | None
) -> Local:
    """Return this machine, set to ask what --collector names, else what its configuration lists."""
    if isinstance(collector, Remote):
        raise InputError("with --url, that collector's configuration says whom to ask and how long")
    settings = collector.settings
    try:
        tables = [_table(each, token_file) for each in flags]
        tables = tables or [each.model_dump() for each in settings.collectors]
        waiting = {"timeout": timeout} if timeout else {}
        listed = check_collectors([ListedCollector(**each | waiting) for each in tables])
    except ValidationError as error:
        cause = explain(error, ListedCollector)
        raise InputError(
            f"--{cause}" if cause.startswith("timeout") else f"--collector: {cause}"
        ) from None
    except ValueError as error:
        raise InputError(f"--collector: {error}") from None
    # The flags name the whole fleet, so this machine's own ledger is no part of it.
    own = {"state_dir": Path(os.devnull)} if flags else {}
    return Local(settings.model_copy(update={"collectors": listed, **own}))


def _table(flag: str, token_file: Path | None) -> dict[str, Any]:
    """Return the `[[collectors]]` table that NAME=URL, or a URL alone, stands for."""
    name, url = flag.split("=", 1) if re.match(r"[^/@?]*=", flag) else ("", flag)
    url = check_url(url if "://" in url else f"http://{url}")
    name = name or re.sub(r"[\[\]]", "", urlsplit(url).netloc.rpartition("@")[2]).lstrip(":")
    own = f"{TOKEN_VARIABLE}_{re.sub('[^A-Z0-9]', '_', name.upper())}"
    table: dict[str, Any] = {"name": name, "url": url}
    if os.environ.get(own):
        return table | {"token_env": own}
    if token_file or not os.environ.get(TOKEN_VARIABLE):
        return table | {"token_file": token_file}
    return table | {"token_env": TOKEN_VARIABLE}
