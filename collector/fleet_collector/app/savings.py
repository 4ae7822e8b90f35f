"""Listing what could be saved, and moving one saving to another state."""

import contextlib
from collections import Counter

from msgspec import Struct
from msgspec.structs import asdict, replace

from fleet_collector.alerting import silences
from fleet_collector.alerting.findings import findings
from fleet_collector.analysis.advising.service import fleet_advice
from fleet_collector.analysis.savings import followed, visible_savings
from fleet_collector.ledger import periods, savings
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError, suggest
from fleet_core.messages import MAX_LABEL_LENGTH, MAX_TEXT_LENGTH
from fleet_core.units import WEEK
from fleet_cost.advice.results import Advice
from fleet_cost.savings import Saving, SavingScope, SavingState, StateChange

# The findings whose money a change would save. The rest are incidents, or the advisor's own.
_WASTE = ("low_utilization", "held_idle", "unused_capacity")
_STATES: tuple[SavingState, ...] = ("open", "accepted", "done", "dismissed")


class Savings(Struct):
    """What `fleetctl savings` prints. Totals are a month's, with one saving for each workload."""

    currency: str
    predicted: dict[str, float]  # by state
    measured_monthly_saving: float | None
    predicted_for_measured: float | None
    savings: list[Saving]


def list_savings(settings: CollectorSettings, now: float) -> Savings:
    """Return every saving, by state and then by money."""
    with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
        return summarize_savings(settings, followed(ledger), _open(settings, ledger, now), now)


def summarize_savings(
    settings: CollectorSettings, stored: list[Saving], fresh: list[Saving], now: float
) -> Savings:
    """Return the savings that people have acted on, with those that are on offer."""
    listed = _merged(stored, fresh, settings, now)
    measured = [(each.measured, each) for each in listed if each.measured]
    listed.sort(key=lambda each: (_STATES.index(each.state), -each.predicted_monthly_saving))
    return Savings(
        settings.tables().terms.currency,
        {s: sum(e.predicted_monthly_saving for e in listed if e.state == s) for s in _STATES},
        sum(result.monthly_saving for result, _ in measured) if measured else None,
        sum(each.predicted_monthly_saving for _, each in measured) if measured else None,
        listed,
    )


def change_saving(
    settings: CollectorSettings, name: str, change: StateChange, at: float | None, renamed_to: str
) -> Saving:
    """Give a saving a new state. `at` is when it was done, or when a dismissed one returns."""
    now = change.time
    if len(change.reason) > MAX_TEXT_LENGTH or len(change.author + renamed_to) > MAX_LABEL_LENGTH:
        raise InputError(f"a reason takes {MAX_TEXT_LENGTH} characters, a name {MAX_LABEL_LENGTH}")
    if change.state == "dismissed" and not (change.reason.strip() and at and at > now):
        raise InputError("to dismiss a saving, give --reason and a date in the future as --until")
    if change.state == "done" and (at := at or now) > now:
        raise InputError("--on is in the future; mark the saving done once the change is made")
    # What is done no longer shows, so its prediction is the one that stood before.
    moment = at if at and change.state == "done" else now
    with Ledger.read(settings.state_dir, lambda: moment) as ledger, ledger.reading():
        listed = _merged(visible_savings(ledger), _open(settings, ledger, moment), settings, now)
    saving = _named(listed, name)
    if saving.silence:
        with contextlib.suppress(InputError):  # it has ended already
            silences.expire_silence(settings.state_dir, saving.silence, now)
    saving.state, saving.history = change.state, [*saving.history, change]
    saving.returns_at = at if change.state == "dismissed" else None
    saving.done_at, saving.renamed_to = (at, renamed_to) if change.state == "done" else (None, "")
    saving.silence = _mute(settings, saving, change) if saving.returns_at else ""
    with Ledger.open(settings.state_dir) as ledger, ledger.writing():
        savings.save(ledger, saving)
    return saving


def _open(settings: CollectorSettings, ledger: Ledger, now: float) -> list[Saving]:
    advice = fleet_advice(ledger, settings.tables(), settings.advisor, None, now)
    return on_offer(settings, ledger, advice, now)


def on_offer(
    settings: CollectorSettings, ledger: Ledger, advice: Advice, now: float
) -> list[Saving]:
    """Return one saving for each scope: the advisor's, which weighs them all, or the largest."""
    tables = settings.tables()
    end = min(now, (periods.extent(ledger) or (0, now))[1])
    found = [
        Saving(
            kind=alert.kind,
            subject=alert.subject,
            summary=alert.summary,
            scope=SavingScope.of(alert.labels),
            predicted_monthly_saving=alert.money_per_month,
        )
        for alert in reversed(findings(settings, tables, ledger, end - WEEK, end))
        if alert.kind in _WASTE and alert.money_per_month and (alert.resolved_at or end) >= end
    ]
    found += [
        Saving(
            kind=option.kind,
            subject=each.workload,
            summary=each.summary,
            scope=SavingScope.of(each.labels),
            predicted_monthly_saving=option.monthly_saving,
            predicted_low=option.monthly_saving_low,
            predicted_high=option.monthly_saving_high,
        )
        for each in reversed(advice.workloads)
        if (option := each.advised) and option.monthly_saving > 0
    ]
    return list({each.scope: each for each in found}.values())


def _merged(
    stored: list[Saving], offered: list[Saving], settings: CollectorSettings, now: float
) -> list[Saving]:
    fresh = {each.scope: replace(each) for each in offered}
    done = Counter(each.scope for each in stored if each.done_at)
    for saving in fresh.values():
        saving.id = saving.scope.id(done[saving.scope])
    listed = []
    for saving in stored:
        # Findings look back, so for a while they still see what has been done.
        recent = now - (saving.done_at or 0) < max(WEEK, settings.advisor.lookback)
        if saving.state == "open" or (saving.returns_at and saving.returns_at <= now):
            if current := fresh.get(saving.scope):
                current.id, current.history = saving.id, saving.history
            continue
        listed.append(saving)
        if recent or not saving.done_at:
            fresh.pop(saving.scope, None)
    return [*listed, *fresh.values()]


def _named(listed: list[Saving], name: str) -> Saving:
    found = [each for each in listed if name == each.id]
    found = found or [each for each in listed if name.casefold() == each.subject.casefold()]
    if len(found) > 1:
        raise InputError(f"{name!r} has several savings; name one of {[e.id for e in found]}")
    if not found:
        hint = suggest(name, [text for each in listed for text in (each.id, each.subject)])
        raise InputError(
            f"no saving is named {name!r}{hint or '; see `fleetctl savings`'}. For a change that "
            "was made earlier, give its date: fleetctl savings done NAME --on DATE"
        )
    return found[0]


def _mute(settings: CollectorSettings, saving: Saving, change: StateChange) -> str:
    match = {name: [value] for name, value in asdict(saving.scope).items() if value}
    kinds = [*_WASTE[:2], "cheaper_accelerator"] if saving.scope.workload else [saving.kind]
    return silences.add_silence(
        settings.state_dir,
        match | {"kind": kinds},
        starts_at=change.time,
        ends_at=saving.returns_at or 0,
        now=change.time,
        author=change.author,
        comment=f"Saving {saving.id} is dismissed: {change.reason}",
        known=lambda: match,
    ).id
