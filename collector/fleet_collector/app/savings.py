"""Listing what could be saved, and moving one saving to another state."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import asdict, replace

from fleet_collector.alerting import silences
from fleet_collector.alerting.findings import findings
from fleet_collector.analysis.advising.service import fleet_advice
from fleet_collector.analysis.savings import followed, visible_savings
from fleet_collector.analysis.sources import ends_simulated
from fleet_collector.ledger import periods, queries, savings
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError, suggest
from fleet_core.messages import MAX_LABEL_LENGTH, MAX_TEXT_LENGTH
from fleet_core.units import DAY, WEEK
from fleet_cost.advice.results import Advice, WorkloadAdvice
from fleet_cost.savings import WASTE, Saving, SavingScope, SavingState, StateChange
from fleet_cost.usage import Account, Amounts, total
from fleet_rules.alerts import Alert

_STATES: tuple[SavingState, ...] = ("open", "accepted", "done", "dismissed")


class Savings(Struct):
    """What `fleetctl savings` prints. Totals are a month's, with one saving for each workload."""

    currency: str
    predicted: dict[str, float]  # by state
    measured_monthly_saving: float | None
    predicted_for_measured: float | None
    savings: list[Saving]
    simulated: bool = False


def list_savings(settings: CollectorSettings, now: float) -> Savings:
    """Return every saving, by state and then by money."""
    with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
        found = summarize_savings(settings, followed(ledger), _open(settings, ledger, now), now)
        return replace(found, simulated=ends_simulated(ledger))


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
    saving.state, saving.history = change.state, [*saving.history, change]
    saving.returns_at = at if change.state == "dismissed" else None
    saving.done_at, saving.renamed_to = (at, renamed_to) if change.state == "done" else (None, "")
    # The new silence may be refused, and then the earlier one must stand.
    earlier = saving.silence
    saving.silence = _mute(settings, saving, change) if saving.returns_at else ""
    if earlier:
        with contextlib.suppress(InputError):  # it has ended already
            silences.expire_silence(settings.state_dir, earlier, now)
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
    end = min(now, (periods.extent(ledger) or (0, now))[1])
    by_scope: dict[SavingScope, list[WorkloadAdvice]] = defaultdict(list)
    for each in advice.workloads:
        by_scope[SavingScope.of(each.labels)].append(each)
    found = [saving for scope, parts in by_scope.items() if (saving := _advised(scope, parts))]
    # Where the advisor could size a workload, a finding's idle cost adds nothing that can be had.
    settled = [saving.scope for saving in found] + [
        scope
        for scope, parts in by_scope.items()
        if all(each.peak_load is not None and each.chips_per_replica for each in parts)
    ]
    by_owner: dict[SavingScope, list[SavingScope]] = defaultdict(list)
    for scope in settled:
        by_owner[scope.owner].append(scope)
    accounts: dict[tuple[str, str], dict[Account, Amounts]] = defaultdict(dict)
    for account, amounts in queries.by_account(ledger, end - DAY, end).items():
        name = account.workload or account.model
        accounts[name, "" if name else account.host][account] = amounts
    for alert in findings(settings, settings.tables(), ledger, end - WEEK, end):
        scope = SavingScope.of(alert.labels)
        current = alert.kind in WASTE and (alert.resolved_at or end) >= end
        if current and not any(map(scope.overlaps, by_owner[scope.owner])):
            money = _in_cash(alert, scope, accounts[scope.workload, scope.host])
            if money >= 0.005:
                by_owner[scope.owner].append(scope)
                found.append(
                    Saving(
                        kind=alert.kind,
                        subject=alert.subject,
                        summary=alert.summary,
                        scope=scope,
                        predicted_monthly_saving=money,
                    )
                )
    return found


def _advised(scope: SavingScope, parts: list[WorkloadAdvice]) -> Saving | None:
    """A workload has advice for each of its models, and is measured as a whole."""
    taken = [(p, p.advised) for p in parts if p.advised and p.advised.monthly_saving > 0]
    if not taken:
        return None
    return Saving(
        kind=taken[0][1].kind,
        subject=scope.workload,
        summary=" ".join(part.summary for part, _ in taken),
        scope=scope,
        predicted_monthly_saving=sum(option.monthly_saving for _, option in taken),
        predicted_low=sum(option.monthly_saving_low for _, option in taken),
        predicted_high=sum(option.monthly_saving_high for _, option in taken),
    )


def _in_cash(alert: Alert, scope: SavingScope, accounts: Mapping[Account, Amounts]) -> float:
    """Return a finding's money, less what is prepaid and what its peak needs."""
    paid = total(amounts for account, amounts in accounts.items() if scope.holds(account))
    owed = paid.prepaid_cost / paid.cost if paid.cost and (scope.workload or scope.host) else 0
    share = 1 - owed
    match alert.details:
        case {"spare_devices": int(spare), "devices": float(held), "utilization": float(busy)}:
            share *= min(spare / (held * (1 - busy)), 1) if busy < 1 else 1
    return (alert.money_per_month or 0) * share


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
    kinds = [*WASTE[:2], "cheaper_accelerator"] if saving.scope.workload else [saving.kind]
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
