"""Advice in sentences, which the command, the findings and the pages share."""

from collections.abc import Sequence

from fleet_core.text import count, latency, money, percent, plural, some
from fleet_cost.advice.results import Option, SharedCommitment, WorkloadAdvice
from fleet_cost.catalogue import Offer

_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def months(number: float | None) -> str:
    """Return '9 days' or '5.2 months'."""
    if number is None:
        return "never"
    days = max(round(number * 365 / 12), 1)
    return f"{number:.1f} months" if days > 45 else plural(days, "day")


def saving_range(option: Option, cost: float) -> str:
    """Return '22 to 41%', or one figure where rounding to whole devices leaves no range."""
    ends = (option.monthly_saving_low, option.monthly_saving_high)
    return " to ".join(dict.fromkeys(str(round(100 * end / cost)) for end in ends)) + "%"


def qualified(option: Option, text: str | None = None) -> str:
    """Return some words about an option, by default its reason, with its caveats."""
    text = option.reason if text is None else text
    caveats = "; ".join(caveat for caveat in option.caveats if caveat not in text)
    return f"{text} ({caveats})" if caveats else text


def target_sentence(advice: WorkloadAdvice) -> str:
    """Return the latency that every option must keep, and where each part of it comes from."""

    def part(name: str, target: float | None, today: float | None, what: str) -> str:
        origin = f"today {latency(today)}" if today else "not measured"
        if name in advice.stated_targets or not today:
            origin = f"{'stated' if name in advice.stated_targets else 'the default'}; {origin}"
        return f"{latency(target)} {what} ({origin})"

    if advice.ttft_target_seconds is None:
        return ""
    first = part(
        "ttft", advice.ttft_target_seconds, advice.ttft_today_seconds, "to the first token"
    )
    each = "between tokens" if advice.tpot_measure == "itl" else "for each further one"
    rest = part("tpot", advice.tpot_target_seconds, advice.tpot_today_seconds, each)
    return f"p95 of {first}, and {rest}"


def latency_sentence(option: Option) -> str:
    """Return what a workload's own curve predicts for an option's fullest hour."""
    if not (fit := option.latency) or fit.tpot_seconds is None:
        return ""
    ends = f"{latency(fit.tpot_seconds_low)} to {latency(fit.tpot_seconds_high)}"
    return f"p95 of {latency(fit.tpot_seconds)} a token ({ends}) in its fullest hour"


def price_spread(chip: str, offers: Sequence[Offer]) -> str:
    """Return the ends of the list prices on each plan, with their providers and dates."""

    def one(offer: Offer) -> str:
        return f"{money(offer.usd_per_chip_hour)} ({offer.provider}, {offer.as_of or 'undated'})"

    plans: dict[str, list[Offer]] = {"on-demand": []}
    for offer in offers:
        plans.setdefault(f"{offer.plan} {offer.term}".strip(), []).append(offer)
    ends = "; ".join(
        f"{plan} {' to '.join(dict.fromkeys((one(each[0]), one(each[-1]))))}"
        for plan, each in plans.items()
        if each
    )
    return f"{chip} {ends}" if ends else ""


def schedule_by_day(option: Option) -> dict[str, tuple[float, ...]]:
    """Return each day's 24 sizes."""
    return {day: option.schedule[24 * n : 24 * (n + 1)] for n, day in enumerate(_DAYS)}


def commitment_sentence(commitment: SharedCommitment, currency: str) -> str:
    """Return what to sign, and what it saves."""
    sizing, at = commitment.sizing, f" at {commitment.site}" if commitment.site else ""
    low, high = (
        money(end, currency) for end in (sizing.monthly_saving_low, sizing.monthly_saving_high)
    )
    return (
        f"That includes one commitment to {sizing.devices} x {commitment.accelerator}{at}, for "
        f"{some(commitment.workloads)}: {money(sizing.monthly_saving, currency)} a month "
        f"({low} to {high})."
    )


def standing(option: Option) -> str:
    """Return how an option stands, with the reason and the caveats."""
    return qualified(option, ": ".join(filter(None, (option.standing, option.reason))))


def _less(option: Option, cost: float) -> str:
    share, ends = percent(option.saving_fraction), saving_range(option, cost)
    if ends == share:
        return f"{share} less"
    if option.monthly_saving_low == option.monthly_saving:
        # Rounding up to whole replicas left enough room for the low end of the throughput.
        return f"at least {share} less (up to {percent(option.monthly_saving_high / cost)})"
    return f"{share} less (range {ends})"


def saving_sentence(option: Option, cost: float, currency: str) -> str:
    """Return what an option would cost and save."""
    text = (
        f"{money(option.monthly_cost, currency)} a month instead of {money(cost, currency)}, "
        f"{_less(option, cost)}, "
        f"or {money(option.annual_saving, currency)} a year"
    )
    if option.chip_saving and option.right_sizing_saving >= 0.01 * cost:
        text += f", of which right-sizing is {money(option.right_sizing_saving, currency)} a month"
    text = qualified(option, text)
    if option.payback_months is not None:
        text += (
            f". It pays back a migration of {money(option.migration.total, currency)} "
            f"in {months(option.payback_months)}"
        )
    return text + "."


def summary(advice: WorkloadAdvice, unit: str) -> str:
    """Return the verdict, for a workload that has something to do."""
    advised, move, trial, cost = advice.advised, advice.move, advice.trial, advice.monthly_cost or 0
    today, parts = f"{count(advice.devices)} x {advice.accelerator}", []
    if advised:
        verbs = dict.fromkeys(("right-size", "schedule", "smaller"), f"Right-size from {today} to")
        verbs["commit"] = f"Keep {advice.accelerator} and"
        lead = verbs.get(advised.kind, f"Move from {today} to")
        parts.append(f"{lead} {advised.label}: {saving_sentence(advised, cost, unit)}")
    if advised and move and advised.kind != move.kind:
        saves = (
            f"After that, {move.label} would save {money(move.chip_saving, unit)} a month "
            f"beyond right-sizing, and at least {money(move.chip_saving_low, unit)}"
        )
        parts.append(qualified(move, saves) + ".")
    if advised and advice.caveat:
        parts.append(advice.caveat)
    if trial:
        parts.append(
            f"{trial.accelerator} is worth a bake-off: it might cost "
            f"{_less(trial, cost)}, but {qualified(trial)}."
        )
    return " ".join(parts)
