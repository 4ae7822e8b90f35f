"""Silences. They are written to the store, where a running collector sees them within a second."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fleet_collector import callers
from fleet_collector.analysis.team_limits import tenancy
from fleet_collector.ledger.alerts import store
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError, suggest
from fleet_core.labels import check_dimensions, spell_key
from fleet_core.messages import MAX_LABEL_LENGTH, MAX_TEXT_LENGTH
from fleet_core.units import DAY
from fleet_rules.muting import Silence
from fleet_rules.selectors import ALERT_LABELS

MAX_SILENCES = 1000
MAX_DURATION = 366 * DAY

_MAX_PATTERNS = 1000


class Silences(msgspec.Struct):
    """What `fleetctl silence list` prints."""

    silences: list[Silence]


def list_silences(state_dir: Path, now: float) -> list[Silence]:
    """Return the silences that have not ended, soonest to end first."""
    with store.reading(state_dir) as db:
        return _visible(store.read_silences(db, now))


def _visible(silences: list[Silence]) -> list[Silence]:
    """A caller who is limited to teams has the silences that can match no other team."""
    sees = callers.current().sees
    return [each for each in silences if all(map(sees, each.match.get("team", [None])))]


def add_silence(
    state_dir: Path,
    match: Mapping[str, Sequence[str]],
    *,
    starts_at: float,
    ends_at: float,
    now: float,
    author: str = "",
    comment: str = "",
    known: Callable[[], Iterable[str]] = tuple,
) -> Silence:
    """Store a silence and return it. Raises InputError for one that makes no sense.

    `known` gives the labels that are not built in. A caller who is limited to teams mutes only
    theirs.
    """
    patterns = [pattern for each in match.values() for pattern in each]
    if not match or not all(match.values()):
        raise InputError("a silence needs a matcher, such as rack=r12; 'rule=*' mutes everything")
    caller, shared_hosts = callers.current(), None
    matchers = caller.narrow({spell_key(name): each for name, each in match.items()})
    for name in matchers.keys() - {*ALERT_LABELS}:
        check_dimensions([name], (*ALERT_LABELS, *known()), "match")
    if len(patterns) > _MAX_PATTERNS or max(map(len, [*patterns, author])) > MAX_LABEL_LENGTH:
        raise InputError(
            f"a silence takes {_MAX_PATTERNS} patterns of {MAX_LABEL_LENGTH} characters at most"
        )
    if not max(starts_at, now) < ends_at <= now + MAX_DURATION:
        raise InputError("a silence must end after it starts, in the future, and within a year")
    if caller.limited:
        with Ledger.read(state_dir) as ledger:
            held = tenancy(ledger, replace(caller, teams=matchers["team"]))
        shared_hosts = frozenset(held.hosts & held.others_hosts)
    silence = Silence(
        id=secrets.token_hex(4),
        match=matchers,
        starts_at=starts_at,
        ends_at=ends_at,
        author=author,
        comment=comment[:MAX_TEXT_LENGTH],
        shared_hosts=shared_hosts,
    )
    with store.writing(state_dir) as db:
        if len(store.read_silences(db, now)) >= MAX_SILENCES:
            raise InputError(f"there are {MAX_SILENCES} silences already; expire some")
        store.save_silence(db, silence)
    return silence


def expire_silence(state_dir: Path, silence_id: str, now: float) -> Silence:
    """End a silence now, and return it."""
    with store.writing(state_dir) as db:
        active = {silence.id: silence for silence in _visible(store.read_silences(db, now))}
        if silence_id not in active:
            hint = suggest(silence_id, active) or "; see `fleetctl silence list`"
            raise InputError(f"no active silence has the id {silence_id!r}{hint}")
        silence = replace(active[silence_id], ends_at=now)
        store.save_silence(db, silence)
    return silence
