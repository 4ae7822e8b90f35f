"""The questions about logins and tokens, and the record of who changed what."""

import re
import secrets
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from fleet_collector.callers import Caller, Role, answering, check_teams
from fleet_collector.ledger import logins
from fleet_collector.ledger.logins import NamedToken, RecordedChange
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.questions import API, AnswerT, Names, Question
from fleet_core.errors import InputError, suggest
from fleet_core.logs import get_logger
from fleet_core.units import DAY, parse_duration, parse_time

log = get_logger(__name__)

MAX_TOKENS = 10_000

_MAX_RECORDED_BYTES = 4096
_MAX_LIFE = 36_500 * DAY
_NAMES = ("id", "name", "month")  # of what was changed


def answer_as(
    caller: Caller, question: Question[AnswerT], settings: CollectorSettings, now: float
) -> AnswerT:
    """Return the answer for a caller. If it changed anything, record that they did."""
    with answering(caller):
        answer = question.answer(settings, now)
    if not question.reads_only:
        brief = len(msgspec.json.encode(question)) <= _MAX_RECORDED_BYTES
        change = RecordedChange(
            time=now,
            by=caller.name,
            via=caller.via,
            route=f"{question.method} {question.path}",
            subject=next((getattr(answer, n) for n in _NAMES if hasattr(answer, n)), ""),
            parameters=msgspec.to_builtins(question) if brief else {},
        )
        try:
            logins.record(settings.state_dir, change)
        except InputError as error:
            log.error("a change was made but not recorded", route=change.route, error=str(error))
    return answer


class AskLogin(Question[Caller]):
    """Who the collector takes you for."""

    path = API + "me"
    returns = Caller
    team_limit = "needless"

    def answer(self, settings: CollectorSettings, now: float) -> Caller:
        """Return the caller."""
        return self.caller


class Tokens(Struct):
    """What `fleetctl tokens` prints."""

    now: float
    tokens: list[NamedToken]


class NewToken(NamedToken, kw_only=True):
    """A token with its secret, which is shown this once."""

    token: str


class AskTokens(Question[Tokens], kw_only=True):
    """The named tokens, without their secrets."""

    path = API + "tokens"
    returns = Tokens
    role = "admin"
    team_limit = "applied"

    everything: bool = msgspec.field(default=False, name="all")

    def answer(self, settings: CollectorSettings, now: float) -> Tokens:
        """Return those that work, or with `all` the revoked and expired ones too."""
        found = _managed(settings, self.caller).values()
        listed = [each for each in found if self.everything or each.works(now)]
        return Tokens(now, sorted(listed, key=lambda each: (each.name, each.created_at)))


class CreateToken(Question[NewToken], kw_only=True):
    """A new token, which works at once."""

    path = API + "tokens"
    method = "POST"
    returns = NewToken
    role = "admin"
    team_limit = "applied"

    name: str
    grants: Role = msgspec.field(default="viewer", name="role")
    teams: Names = ()  # none is all that its maker sees
    expires: str | None = None

    def answer(self, settings: CollectorSettings, now: float) -> NewToken:
        """Store its hash, and return it."""
        if not re.fullmatch(r"\w[\w.@+-]{0,99}", self.name, re.ASCII):
            raise InputError("name a token with up to 100 letters, digits and . _ @ + -")
        token = NamedToken(
            name=self.name,
            role=self.grants,
            teams=self.caller.narrow({"team": check_teams(self.teams)}).get("team"),
            created_at=now,
            created_by=self.caller.name,
            expires_at=None if self.expires is None else _expiry(self.expires, now),
        )
        secret = f"fleetctl_{secrets.token_hex(32)}"
        with logins.writing(settings.state_dir) as db:
            names = [t.name for t in logins.tokens(settings.state_dir).values() if t.works(now)]
            if self.name.casefold() in map(str.casefold, names):
                raise InputError(f"a token is named {self.name!r}; revoke it, or use another name")
            if len(names) >= MAX_TOKENS:
                raise InputError(f"there are {MAX_TOKENS:,} tokens already; revoke some")
            logins.save_token(db, logins.hashed(secret), token)
        return NewToken(**msgspec.structs.asdict(token), token=secret)


class RevokeToken(Question[NamedToken], kw_only=True):
    """The end of a token, and of the browser sessions that it began."""

    path = API + "tokens/{id}"
    method = "DELETE"
    returns = NamedToken
    role = "admin"
    team_limit = "applied"

    id: str  # its name

    def answer(self, settings: CollectorSettings, now: float) -> NamedToken:
        """Revoke it, and return it."""
        working = {h: t for h, t in _managed(settings, self.caller).items() if t.works(now)}
        for digest, token in working.items():
            if token.name.casefold() == self.id.casefold():
                token.revoked_at, token.revoked_by = now, self.caller.name
                with logins.writing(settings.state_dir) as db:
                    logins.save_token(db, digest, token)
                return token
        # What was given is not repeated: it may be the secret, in place of the name.
        hint = suggest(self.id, [token.name for token in working.values()])
        raise InputError(f"no working token has that name{hint or '; see `fleetctl tokens`'}")


class Changes(Struct):
    """What `fleetctl tokens changes` prints."""

    changes: list[RecordedChange]


class AskChanges(Question[Changes], kw_only=True):
    """Who changed silences, savings, months and tokens."""

    path = API + "changes"
    returns = Changes
    role = "admin"

    limit: Annotated[int, Meta(ge=1, le=logins.MAX_CHANGES)] = 100

    def answer(self, settings: CollectorSettings, now: float) -> Changes:
        """Return the newest first."""
        return Changes(logins.changes(settings.state_dir, self.limit))


def _managed(settings: CollectorSettings, caller: Caller) -> dict[str, NamedToken]:
    """Return the tokens that see no more than the caller does."""
    found = logins.tokens(settings.state_dir).items()
    return {digest: each for digest, each in found if all(map(caller.sees, each.teams or [None]))}


def _expiry(text: str, now: float) -> float:
    try:
        end = now + parse_duration(text)
    except InputError:
        end = parse_time(text, now=now, option="--expires")
    if not now < end < now + _MAX_LIFE:
        raise InputError("--expires: give a duration such as 90d, or a date in the next 100 years")
    return end
