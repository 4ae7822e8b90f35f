"""Who is asking, and what they may see.

A question declares two things, which the server checks before it is answered:

    class AskThings(Question[Things]):
        role = "operator"        # the least that may ask; by default a viewer reads, and an
                                 # operator changes
        team_limit = "applied"   # or "needless", if the answer holds nothing of any team

`team_limit` is not inherited, and a question without one is refused to a caller who is limited to
teams. "applied" is a promise that `answer` keeps through `self.caller`:

    caller.sees(team)         whether to show a row. What has no team is not theirs
    caller.require(team)      refuses a page about another team
    caller.limited            whether to leave out what is the whole fleet's
    caller.may(AskThings)     whether to show a link, a button or a part of a page
    caller.author(claimed)    whom a change is recorded under

Most of the promise keeps itself, because what answers are made from asks `current` for the caller:
a `Request`, reports and their findings and notes, statements, jobs, advice, savings, alerts,
silences, racks and `read_live`. `analysis.team_limits` has the hosts. Whatever reads the ledger or
a source's entries without a request's filters must apply the limit itself, and a cache must have
`caller.teams` in its key. A command that runs on the collector's host may do everything.

tests/collector/web/test_every_route.py asks every route as every kind of caller.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Literal, Protocol, get_args

from msgspec import Struct

from fleet_core.errors import InputError
from fleet_core.labels import MAX_VALUE_LENGTH
from fleet_core.text import UNASSIGNED

Role = Literal["viewer", "operator", "admin"]
TeamLimit = Literal["refused", "applied", "needless"]
Via = Literal["command line", "no login", "shared token", "token", "proxy"]

ROLES: tuple[Role, ...] = get_args(Role)
MAX_TEAMS = 100


class ForbiddenError(InputError):
    """The caller is known, and may not have this."""


class Route(Protocol):
    """A question's class, as far as access goes."""

    @property
    def role(self) -> Role:
        """The least role that may ask."""

    @property
    def team_limit(self) -> TeamLimit:
        """What it does for a caller who is limited to teams."""


class Caller(Struct, frozen=True):
    """A login's rights."""

    name: str  # empty if the login names nobody, as the shared token does not
    role: Role
    teams: tuple[str, ...] | None = None  # None is the whole fleet
    via: Via = "command line"
    session: bool = False  # they signed in in a browser, and so can sign out

    @property
    def limited(self) -> bool:
        """Whether they see only some teams."""
        return self.teams is not None

    def sees(self, team: str | None) -> bool:
        """Tell whether a team's figures are theirs to see. Letter case is ignored."""
        return self.teams is None or (team or "").casefold() in map(str.casefold, self.teams)

    def require(self, *teams: str | None) -> None:
        """Refuse unless they see all of some teams. It does not tell whether one exists."""
        if not all(map(self.sees, teams)):
            raise ForbiddenError(self._only_their_teams())

    def require_fleet(self, why: str) -> None:
        """Refuse if they are limited to teams."""
        if self.limited:
            raise ForbiddenError(f"{why}, and {self._only_their_teams()}")

    def narrow(self, where: Mapping[str, Sequence[str]]) -> dict[str, tuple[str, ...]]:
        """Return filters that pass nothing of another team. Asking for one is refused."""
        self.require(*where.get("team", ()))
        # The team goes first, so that what is spread over a label stays within the team's values.
        limit = {} if self.teams is None else {"team": self.teams}
        return limit | {name: tuple(values) for name, values in where.items() if values}

    def refusal(self, route: Route) -> str | None:
        """Return why they may not ask a question, if they may not."""
        if ROLES.index(self.role) < ROLES.index(route.role):
            return f"this needs the {route.role} role, and your login has the {self.role} role"
        if self.limited and route.team_limit == "refused":
            return f"this is about the whole fleet, and {self._only_their_teams()}"
        return None

    def may(self, route: Route) -> bool:
        """Tell whether they may ask a question."""
        return self.refusal(route) is None

    def author(self, claimed: str) -> str:
        """Return who makes a change. A claim counts only if the login names nobody."""
        return self.name or claimed

    def _only_their_teams(self) -> str:
        return f"your login is limited to {', '.join(self.teams or ())}"


def check_teams(names: Sequence[str]) -> tuple[str, ...]:
    """Return the teams that a login is to be limited to, or raise InputError."""
    teams = tuple(dict.fromkeys(name.strip() for name in names))
    if len(teams) > MAX_TEAMS or any(len(team) > MAX_VALUE_LENGTH for team in teams):
        raise InputError(
            f"a login takes {MAX_TEAMS} teams of {MAX_VALUE_LENGTH} characters at most"
        )
    for team in teams:
        if team.casefold() in ("", UNASSIGNED) or "*" in team:
            raise InputError(f"{team!r} is not a team; name each one, or none for the whole fleet")
    return teams


ON_THIS_HOST = Caller("", "admin")

_current = ContextVar("caller", default=ON_THIS_HOST)


def current() -> Caller:
    """Return whose question is being answered."""
    return _current.get()


@contextlib.contextmanager
def answering(caller: Caller) -> Iterator[None]:
    """Answer for a caller for the length of the block."""
    before = _current.set(caller)
    try:
        yield
    finally:
        _current.reset(before)
