"""rules.yaml: the rules, what inhibits what, and the timing of notifications."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import Field

from fleet_core.decoding import read_text
from fleet_core.errors import InputError, suggest
from fleet_core.labels import check_dimensions, spell_key
from fleet_core.settings import Duration, Percentage, Section
from fleet_core.text import some
from fleet_rules import documents
from fleet_rules.documents import LocatedMapping
from fleet_rules.muting import Inhibition
from fleet_rules.registry import KINDS
from fleet_rules.rule import Rule
from fleet_rules.selectors import ALERT_LABELS

SHIPPED = "the shipped rules"


class RuleOptions(Section):
    """The top level of rules.yaml."""

    rules: list[Any] = Field([], description="The rules.")
    shipped: bool = Field(
        False, description="Also run the shipped rules that `rules` does not name."
    )
    disable: tuple[str, ...] = Field((), description="Shipped rules to leave out.")
    inhibit: tuple[Inhibition, ...] = Field((), description="Alerts that hold back others.")
    page_drained: bool = Field(False, description="Whether a drained or cordoned host pages.")
    group_wait: Duration = Field(10, description="Time for a group's other alerts to arrive.")
    group_interval: Duration = Field(60, description="Least time between a group's messages.")
    repeat_interval: Duration = Field(0, description="Time between reminders; 0 sends none.")
    device_share: Percentage = Field(
        0.6, ge=0.1, le=1, description="The devices' part of the draw of a host with no BMC."
    )


@dataclass(frozen=True)
class RuleSet:
    """A checked rules file."""

    rules: tuple[Rule[Any], ...]
    options: RuleOptions

    @property
    def dropped(self) -> list[str]:
        """The shipped rules that a file leaves out without saying so with its `shipped` key."""
        if "shipped" in self.options.model_fields_set:
            return []
        own = {rule.name for rule in self.rules}
        return [rule.name for rule in _shipped().rules if rule.name not in own]

    def check_known(self, known: Sequence[str], place: object) -> None:
        """Raise InputError for a label that is not `known`, so that a slip disables no rule."""
        for rule in self.rules:
            check_dimensions((*rule.match, *rule.ignore), known, f"{place}: rule {rule.name}")
            check_dimensions(rule.group_by, (*known, *rule.labels), f"{place}: rule {rule.name}")
        for each in self.options.inhibit:
            named = (*each.source, *each.target, *each.equal)
            check_dimensions(named, self.alert_labels(known), f"{place}: inhibit")

    def alert_labels(self, known: Sequence[str]) -> list[str]:
        """Return what alerts can be selected by: the `known` dimensions, and what rules add."""
        added = (spell_key(name) for rule in self.rules for name in rule.labels)
        return [*known, *ALERT_LABELS, *added]

    def warning(self, place: object) -> str:
        """Return 'what is dropped; the fix', or nothing."""
        if not (dropped := self.dropped):
            return ""
        watched = any(rule.kind == "agent_silent" for rule in self.rules)
        return (
            f"{place} replaces the shipped rules, which turns off {some(dropped, 3)}"
            f"{'' if watched else ', and no rule notices a silent agent'}; "
            "add `shipped: true` to keep them, or `shipped: false` if you mean to drop them"
        )


def shipped_text(name: str = "shipped.yaml") -> str:
    """Return the shipped rules, or another file that comes with them."""
    return files("fleet_rules").joinpath(name).read_text(encoding="utf-8")


@cache
def _shipped() -> RuleSet:
    return parse_rules(shipped_text(), SHIPPED)


def load_rules(path: Path | None, encoding: str = "") -> RuleSet:
    """Return the rules in a file, or the shipped ones. Raises InputError at the first fault."""
    return parse_rules(read_text(path, encoding), str(path)) if path else _shipped()


def parse_rules(source: str, place: str) -> RuleSet:
    """Return the rules in a YAML text, which errors call `place`."""
    document = documents.parse(source, place, "rules")
    options = documents.validate(RuleOptions, document, place)
    rules: dict[str, Rule[Any]] = {}
    for number, entry in enumerate(options.rules, 1):
        if not isinstance(entry, LocatedMapping):
            raise InputError(f"{place}: rule {number} is not a set of keys, such as `kind: ...`")
        rule = _rule(entry, place)
        if rules.setdefault(rule.name, rule) is not rule:
            raise InputError(
                f"{place}: line {entry.line}: two rules are named {rule.name}; "
                "give each a `name` of its own"
            )
    if options.disable and not options.shipped:
        raise InputError(
            f"{place}: `disable` leaves out shipped rules, so it needs `shipped: true`"
        )
    if options.shipped:
        inherited = {rule.name: rule for rule in _shipped().rules}
        for name in options.disable:
            if name not in inherited:
                hint = suggest(name, inherited)
                raise InputError(f"{place}: disable: no shipped rule is named {name!r}{hint}")
        rules = {n: rule for n, rule in inherited.items() if n not in options.disable} | rules
    return RuleSet(tuple(rules.values()), options)


def _rule(entry: LocatedMapping, place: str) -> Rule[Any]:
    for key in {"kind", "severity", "delivery", "metric"} & set(entry):
        entry[key] = str(entry[key] or "").strip().lower()
    kind = entry.pop("kind", "")
    if kind not in KINDS:
        fault = f"there is no kind {kind!r}" if kind else "the rule needs a `kind`"
        hint = suggest(kind, KINDS) or f"; use {', '.join(KINDS)}"
        raise InputError(f"{place}: line {entry.lines.get('kind', entry.line)}: {fault}{hint}")
    name = entry.setdefault("name", kind)
    # Someone who calls a money finding critical does not mean it to wait for the digest.
    if entry.get("severity") == "critical" and kind != "heartbeat":
        entry.setdefault("delivery", "page")
    return documents.validate(KINDS[kind], entry, place, f"rule {name}: ")
