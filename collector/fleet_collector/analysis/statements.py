"""A month's charges for each team, or for each value of a label, in whole cents."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fleet_collector import callers
from fleet_collector.analysis.months import CloseDoubt, doubts, find_month
from fleet_collector.analysis.sources import Entry, LedgerSource, simulated_share
from fleet_collector.ledger.closings import Closing
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError, suggest
from fleet_core.labels import POOLED, PROVIDER, Labels, check_dimensions, spell_key
from fleet_core.text import UNASSIGNED
from fleet_core.units import HOUR, format_time
from fleet_cost.accounts import Accounts
from fleet_cost.sharing import EACH, IdlePool, Method, Share, Sharing, apportion
from fleet_cost.tables import Tables
from fleet_cost.terms import Terms
from fleet_cost.usage import UNUSED, Account, Series

CENTRAL = "kept central"

_WITHOUT_CENTS = ("JPY", "KRW", "CLP", "ISK", "VND")
_SPECK = 1e-7
_DOUBTED = "The fleet's books for this month have warnings, which only a login for all teams sees."

# The payer of what is kept central is None, so that no team's name can stand for it.
_Payer = str | None


class StatementLine(Struct, frozen=True, kw_only=True):
    """One charge. What does not apply to its section is empty."""

    section: Literal["direct", "idle_share", "adjustment"]
    workload: str = ""
    accelerator: str = ""
    unused_capacity: bool = False  # the payer's own commitment or purchase, with nothing on it
    pool: str = ""
    rule: Method | None = None
    fraction: float | None = None  # of the pool, or of a split workload
    basis: float | None = None  # the payer's spend, hours or weight
    basis_total: float | None = None
    adjusts: str = ""  # a closed month
    cause: str = ""
    device_hours: float | None = None
    amount: float = 0.0


class Charge(Struct, kw_only=True):
    """Amounts in whole cents. The first three add up to the total."""

    direct: float
    idle_share: float
    adjustments: float
    total: float


class Statement(Charge, kw_only=True):
    """What one payer owes."""

    payer: str
    lines: list[StatementLine]


class SharedPool(Struct):
    """Idle capacity that was shared together."""

    name: str
    rule: Method
    amount: float


class Statements(Struct, kw_only=True):
    """A month's statements. Their JSON is a public interface."""

    month: str
    tz: str
    since: str
    until: str
    currency: str
    decimals: int
    by: str
    simulated: bool
    closed_at: str | None  # None for a draft
    closed_by: str | None
    warnings: list[str]
    total: Charge
    statements: list[Statement]
    pools: list[SharedPool]

    def only(self, payer: str) -> "Statements":
        """Return one payer's statement, without the others' figures."""
        named = [each for each in self.statements if each.payer == payer]
        named = named or [s for s in self.statements if s.payer.casefold() == payer.casefold()]
        if not named:
            hint = suggest(payer, [each.payer for each in self.statements])
            raise InputError(f"--only: no {self.by} {payer!r} is charged in {self.month}{hint}")
        lines = [line for each in named for line in each.lines]
        pools = [pool for pool in self.pools if pool.name in {line.pool for line in lines}]
        return replace(self, statements=named, pools=pools, total=Charge(**_sections(lines)))


def build_statements(
    ledger: Ledger, tables: Tables, name: str, by: str = "team", tz: str | None = None
) -> Statements:
    """Return a month's statements. Those of a closed month follow the rules that it closed with."""
    by, caller = spell_key(by), callers.current()
    if by != "team":
        caller.require_fleet(f"statements by {by} add up several teams")
    with ledger.reading():
        month, source = find_month(ledger, name, tz), LedgerSource(ledger, tables, [by])
        check_dimensions([by], source.dimensions(), "--by")
        currency, closing = source.currency(month.since, month.until), month.closing
        entries = source.entries(month.since, month.until)

        @cache
        def closed_with(closing: Closing) -> _Allocation:
            sharing = msgspec.json.decode(closing.sharing, type=Sharing)
            spend = source.entries(closing.since, closing.until)
            terms = ledger.tariffs(closing.terms).terms
            return _Allocation(sharing, terms, by, spend, (closing.since + closing.until) / 2)

        if closing:
            allocation = closed_with(closing)
            found = msgspec.json.decode(closing.doubts, type=list[CloseDoubt])
        else:
            middle = (month.since + month.until) / 2
            allocation = _Allocation(tables.sharing, tables.terms, by, entries, middle)
            found = doubts(ledger, tables, month)
        # A correction is shared as its own month was.
        posted = [
            (payer, _as_adjustment(line, each.closing.month, each.cause.text))
            for each in source.adjustments(month.since, month.until)
            if each.closing
            for payer, line in closed_with(each.closing).lines(each.entries)
        ]
        simulated = simulated_share(source, month.since, entries) != 0
    decimals = 0 if currency in _WITHOUT_CENTS else 2
    own = _in_cents(_merged(allocation.lines(entries)), decimals)
    adjusted = _in_cents(_merged(posted), decimals)
    by_payer = {
        payer: [*own.get(payer, ()), *(line for line in adjusted.get(payer, ()) if line.amount)]
        for payer in {*own, *adjusted}
    }
    statements = [
        Statement(payer=_name(payer), lines=lines, **_sections(lines))
        for payer, lines in by_payer.items()
        if lines and caller.sees(payer)
    ]
    statements.sort(key=lambda s: (s.payer == CENTRAL, s.payer == UNASSIGNED, -s.total, s.payer))
    warnings = [doubt.text for doubt in found]
    if caller.limited:
        # The whole of a pool or of a split, less their part, would be the other teams' figure.
        for each in statements:
            each.lines = [replace(line, fraction=None, basis_total=None) for line in each.lines]
        warnings = [_DOUBTED] * bool(warnings)
    lines = [line for each in statements for line in each.lines]
    return Statements(
        month=month.name,
        tz=str(month.zone),
        since=format_time(month.since, month.zone),
        until=format_time(month.until, month.zone),
        currency=currency,
        decimals=decimals,
        by=by,
        simulated=simulated,
        closed_at=format_time(closing.closed_at, month.zone) if closing else None,
        closed_by=closing.closed_by if closing else None,
        warnings=warnings,
        total=Charge(**_sections(lines)),
        statements=statements,
        pools=_pools(lines),
    )


class _Allocation:
    """Charges accounts to payers under one month's rules, by that month's use."""

    def __init__(
        self, sharing: Sharing, terms: Terms, by: str, month: Sequence[Entry], time: float
    ) -> None:
        self._sharing, self._by, self._time = sharing, by, time
        self._accounts = Accounts(terms)
        # The labels that a payer's `by` can follow from.
        self._sources = {by, *(row.if_label for row in terms.mappings if row.set_label == by)}
        self._pool = cache(sharing.pool)
        self._spellings = {v.casefold(): v for v in sorted({a.value(by) for a, _ in month})}
        self._use: dict[tuple[IdlePool, str], dict[Method, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        for account, sums in month:
            if account.output != UNUSED and not self._is_spare(account):
                for payer, part in self._payers(account).items():
                    use = self._use[self._pool_of(account), payer]
                    use["spend"] += sums.cost * part
                    use["gpu-hours"] += sums.billed_s / HOUR * part

    def lines(self, entries: Sequence[Entry]) -> Iterator[tuple[_Payer, StatementLine]]:
        """Yield the charges for some entries, unrounded."""
        idle: dict[IdlePool, float] = defaultdict(float)
        for account, sums in entries:
            cost, seconds = sums.cost, sums.billed_s
            if self._is_spare(account):
                # Busy time is somebody's work that lacks a label, and is not shared as idle.
                idle[self._pool_of(account)] += sums.idle_cost + sums.unobserved_cost
                cost, seconds = sums.busy_cost, sums.busy_s
            for payer, part in self._payers(account).items():
                line = StatementLine(
                    section="direct",
                    workload=account.workload or account.model,
                    accelerator=account.accelerator,
                    unused_capacity=account.output == UNUSED,
                    fraction=part if part < 1 else None,
                    device_hours=seconds / HOUR * part,
                    amount=cost * part,
                )
                yield payer, line
        for pool, cost in idle.items():
            yield from self._shared(pool, cost)

    def _is_spare(self, account: Account) -> bool:
        """Tell whether nobody held or owns an account's devices."""
        return not (account.held or account.team or account.value(self._by))

    def _pool_of(self, account: Account) -> IdlePool:
        place = Account(site=account.site, accelerator=account.accelerator)
        return self._pool(place.having([(PROVIDER, account.value(PROVIDER))]))

    def _payers(self, account: Account) -> dict[str, float]:
        """Return who pays for an account, each with its part."""
        own = account.value(self._by)
        if not (shares := self._sharing.splits.get(account.workload.casefold())):
            return {own: 1.0}
        weights = self._weights(shares, own)
        return {payer: weight / sum(weights.values()) for payer, weight in weights.items()}

    def _weights(self, shares: Sequence[Share], unsaid: str = "") -> dict[str, float]:
        weights: dict[str, float] = defaultdict(float)
        for share in shares:
            value = self._value(share.payer)
            if not value and not self._sources & {*dict(share.payer)}:
                value = unsaid
            weights[self._spellings.setdefault(value.casefold(), value)] += share.weight
        return weights

    def _value(self, payer: Labels) -> str:
        """Return a payer's value of `by`, which the mappings may give, as a team's cost centre."""
        return self._accounts.of(Series("", workload_labels=payer), self._time).value(self._by)

    def _shared(self, pool: IdlePool, cost: float) -> Iterator[tuple[_Payer, StatementLine]]:
        rule = pool.rule
        weights = self._weights(rule.shares)
        for (used, payer), use in self._use.items():
            # Capacity that names no site, say, is shared over every site.
            if used.rule == rule and {*pool.values} <= {*used.values} and use[rule.method] > 0:
                weights[payer] += use[rule.method]
        line = StatementLine(section="idle_share", pool=_pool_name(pool), rule=rule.method)
        if not (whole := sum(weights.values())):
            yield None, replace(line, fraction=1.0, amount=cost)
        for payer, weight in weights.items():
            part = weight / whole
            yield (
                payer,
                replace(line, fraction=part, basis=weight, basis_total=whole, amount=cost * part),
            )


def _pool_name(pool: IdlePool) -> str:
    values = {name: value for name, value in pool.rule.scope if value != EACH} | dict(pool.values)
    return ", ".join(f"{name} {values[name]}" for name in POOLED if values.get(name)) or "general"


def _name(payer: _Payer) -> str:
    return CENTRAL if payer is None else payer or UNASSIGNED


def _as_adjustment(line: StatementLine, month: str, cause: str) -> StatementLine:
    return StatementLine(
        section="adjustment",
        pool=line.pool,
        rule=line.rule,
        adjusts=month,
        cause=cause,
        amount=line.amount,
    )


def _merged(lines: Iterable[tuple[_Payer, StatementLine]]) -> dict[_Payer, list[StatementLine]]:
    """Add up the lines that differ only in hours and money. Each payer's dearest come first."""
    parts: dict[tuple[_Payer, StatementLine], list[StatementLine]] = defaultdict(list)
    for payer, line in lines:
        parts[payer, replace(line, device_hours=None, amount=0.0)].append(line)
    found: dict[_Payer, list[StatementLine]] = defaultdict(list)
    for (payer, line), same in parts.items():
        amount = math.fsum(each.amount for each in same)
        hours = math.fsum(each.device_hours or 0 for each in same)
        if abs(amount) > _SPECK or hours > _SPECK:
            found[payer].append(replace(line, amount=amount, device_hours=hours or None))
    return {payer: sorted(found[payer], key=_order) for payer in sorted(found, key=_name)}


def _order(line: StatementLine) -> tuple[object, ...]:
    cause = line.adjusts, line.cause, bool(line.pool)
    return line.section, *cause, -round(line.amount, 6), str(line)


def _in_cents(
    lines: dict[_Payer, list[StatementLine]], decimals: int
) -> dict[_Payer, list[StatementLine]]:
    """Round the whole, then each payer's part of it, then each line, so that all of them add up."""
    scale = 10**decimals
    exact = [[line.amount * scale for line in each] for each in lines.values()]
    sums = list(map(math.fsum, exact))
    totals = apportion(sums, round(math.fsum(sums)))
    return {
        payer: [
            replace(line, amount=cents / scale)
            for line, cents in zip(lines[payer], apportion(amounts, total), strict=True)
        ]
        for payer, amounts, total in zip(lines, exact, totals, strict=True)
    }


def _added(lines: Iterable[StatementLine]) -> float:
    return round(math.fsum(line.amount for line in lines), 2) + 0.0


def _sections(lines: list[StatementLine]) -> dict[str, float]:
    return {
        "direct": _added(line for line in lines if line.section == "direct"),
        "idle_share": _added(line for line in lines if line.section == "idle_share"),
        "adjustments": _added(line for line in lines if line.section == "adjustment"),
        "total": _added(lines),
    }


def _pools(lines: list[StatementLine]) -> list[SharedPool]:
    shares: dict[tuple[str, Method], list[StatementLine]] = defaultdict(list)
    for line in lines:
        if line.section == "idle_share" and line.rule:
            shares[line.pool, line.rule].append(line)
    pools = [SharedPool(*key, _added(each)) for key, each in sorted(shares.items())]
    return sorted(pools, key=lambda pool: -pool.amount)
