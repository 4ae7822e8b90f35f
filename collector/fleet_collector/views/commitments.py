"""A plan of commitments in sentences."""

from collections.abc import Iterator

from fleet_collector.analysis.commitments import CommitmentPlan, PoolPlan
from fleet_collector.analysis.demand_history import CommitmentUse
from fleet_core.text import UNKNOWN, count, money, percent, plural
from fleet_core.units import DAY, HOUR, format_duration
from fleet_cost.commitments import CommitmentSize

_ENDING_SOON_DAYS = 90
_MISSING = {
    "history": "it takes a whole day of history",
    "price": "some of its on-demand hours have no price; add one to prices.csv",
    "quote": "there is no quote; give --price or --discount",
}


def title(plan: CommitmentPlan) -> str:
    """Return the term, and the history behind the plan."""
    return "SIMULATED fleet: " * plan.simulated + (
        f"Commitments for {_term(plan)} from {plan.start[:10]}, "
        f"on {format_duration(plan.history_days * DAY)} of demand to {plan.until[:10]}"
    )


def verdict(pool: PoolPlan, plan: CommitmentPlan) -> str:
    """Return what to do about one chip at one site."""
    name, sizing = _name(pool), pool.sizing
    if sizing is None:
        return f"{name}: cannot tell, since {_MISSING[pool.missing]}."
    more = " more" * (pool.prepaid_devices > 0)
    if not sizing.devices:
        return f"{name}: commit to {'no more' if more else 'none'}."
    size = f"{sizing.devices:,}{more}"
    action = f"commit to {size}, which" if sizing.best else f"a commitment to {size}"
    whole = money(abs(sizing.monthly_saving) * plan.term_months, plan.currency)
    return f"{name}: {action} {_outcome(sizing.monthly_saving, plan.currency)} ({whole} in all)."


def evidence(pool: PoolPlan, currency: str) -> Iterator[tuple[str, str]]:
    """Yield labelled lines: what a verdict rests on, and what would change it."""
    covered = f", {count(pool.prepaid_devices)} of them prepaid" * (pool.prepaid_devices > 0)
    mean = count(pool.mean_devices)
    yield "Demand", f"{mean} device{'s' * (mean != '1')} on average{covered}"
    if unlisted := pool.unlisted_committed_devices:
        yield (
            "WARNING",
            f"{count(unlisted)} of them were billed under a reservation or savings plan that "
            "capacity.csv lacks. Add it first, or they are bought twice",
        )
    if (sizing := pool.sizing) is None:
        return
    usual = "at LIST PRICE" if pool.at_list_price else "on demand"
    quoted, paid = money(sizing.committed_price, currency), money(sizing.on_demand_price, currency)
    yield "Quote", f"{quoted} an hour against {paid} {usual} ({pool.quote})"
    needed = percent(sizing.break_even_use)
    if sizing.devices:
        yield from _risks(sizing, currency)
    elif sizing.break_even_use >= 1:
        yield "Break-even", "never, since the quote is no cheaper"
    else:
        yield "Break-even", f"at {needed} use, which one more would miss, overall or lately"


def _risks(sizing: CommitmentSize, currency: str) -> Iterator[tuple[str, str]]:
    yield "Owed", f"{money(sizing.term_cost, currency)} over the term, used or not"
    ends = (money(x, currency) for x in (sizing.monthly_saving_low, sizing.monthly_saving_high))
    fall = percent(1 - sizing.demand_low)
    yield "80% range", f"{' to '.join(ends)} a month; the low end has {fall} less demand"
    even = f"at {percent(sizing.break_even_use)} use, against {percent(sizing.use)} in the history"
    if sizing.break_even_fall is not None:
        even += f"; or at {percent(sizing.break_even_fall)} less demand"
    yield "Break-even", even
    fallen = _outcome(sizing.monthly_saving_if_demand_falls, currency)
    yield "Demand falls", f"by {percent(sizing.fall)}, and it {fallen}"
    freed = _outcome(sizing.monthly_saving_if_idle_freed, currency)
    if sizing.devices_if_idle_freed < sizing.devices and sizing.best:
        freed += f"; {sizing.devices_if_idle_freed:,} would then be the best size"
    yield "Idle is freed", f"first, and it {freed}"


def existing(plan: CommitmentPlan) -> tuple[list[str], list[list[str]]]:
    """Return the headers and rows of the table of capacity.csv."""
    headers = ["capacity", ">price", ">use", ">coverage", ">unused/month", ">ends"]
    return headers, [
        [
            f"{row.devices:,} {row.plan} {_name(row)}"
            + f" on {row.host}" * bool(row.host)
            + f" of {row.team}" * bool(row.team)
            + f", from {row.since[:10]}" * (row.since > plan.until),
            money(row.price, plan.currency),
            percent(row.use),
            percent(row.coverage),
            money(row.monthly_unused_cost, plan.currency),
            row.until[:10] if row.until else UNKNOWN,
        ]
        for row in plan.commitments
    ]


def notes(plan: CommitmentPlan) -> Iterator[str]:
    """Yield what a reader must know before signing."""
    if not plan.history_days:
        yield "Nothing was booked in this range. Try fleetctl up or fleetctl import."
    elif not plan.pools:
        yield "No device ran on demand, so there is nothing to commit to."
    for row in plan.commitments:
        soon = row.days_left is not None and row.days_left <= _ENDING_SOON_DAYS
        if soon and row.plan == "committed" and row.until and row.until > plan.start:
            yield (
                f"The commitment to {row.devices:,} {_name(row)} ends in "
                f"{plural(row.days_left or 0, 'day')}. "
                f"To size its renewal, add --start {row.until[:10]}."
            )
    if any(
        pool.sizing and pool.sizing.devices and not pool.sizing.well_founded for pool in plan.pools
    ):
        yield (
            f"This is not proven by {format_duration(plan.history_days * DAY)} of history. That "
            "takes a quarter of the term, and a range whose low end still saves. Check it against "
            "your plans before you sign."
        )
    if plan.silent_hours:
        silence = format_duration(plan.silent_hours * HOUR)
        yield f"No device reported for {silence} of the history, which counts as no demand."


def _name(row: PoolPlan | CommitmentUse) -> str:
    return row.accelerator + f" at {row.site}" * bool(row.site)


def _term(plan: CommitmentPlan) -> str:
    years, months = divmod(plan.term_months, 12)
    return plural(plan.term_months, "month") if months else plural(years, "year")


def _outcome(saving: float, currency: str) -> str:
    return f"{'loses' if saving < -0.005 else 'saves'} {money(abs(saving), currency)} a month"
