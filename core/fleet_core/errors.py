"""The errors that a user can fix."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad configuration, file or argument. The message names the place, the cause and the fix."""


class ServiceError(InputError):
    """What a request needs is damaged or away. Its operator can fix that, but not who asks."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return '; did you mean ...?' for the names nearest to `word`, or nothing."""
    by_fold = {name.casefold(): name for name in known}
    near = difflib.get_close_matches(word.casefold(), by_fold, n=3, cutoff=0.6)
    return f"; did you mean {' or '.join(by_fold[name] for name in near)}?" if near else ""
