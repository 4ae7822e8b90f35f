"""Advice in labelled lines and rows, for the terminal and the web app."""

from collections import defaultdict

from fleet_core.errors import InputError, suggest
from fleet_core.text import UNKNOWN, count, money, percent, watts
from fleet_cost.advice import wording
from fleet_cost.advice.results import Advice, Option, WorkloadAdvice
from fleet_cost.advice.verdicts import only
from fleet_cost.advice.wording import months, qualified, saving_range


def narrow(advice: Advice, workload: str, site: str = "", team: str = "") -> Advice:
    """Return the advice for one workload, which has an entry for each site, model and chip."""
    kept = tuple(
        each
        for each in advice.workloads
        if each.workload.casefold() == workload.casefold()
        and site in ("", each.site)
        and team in ("", each.team)
    )
    if not kept:
        names = {each.workload for each in advice.workloads}
        hint = suggest(workload, names) or "; `fleetctl advise` lists them"
        raise InputError(f"no workload {workload!r} ran in this range{hint}")
    return only(advice, kept)


def whole_money(amount: float | None, currency: str) -> str:
    """Return money without cents."""
    if amount is None:
        return UNKNOWN
    return money(float(round(amount)), currency).removesuffix(".00")


def situation(advice: WorkloadAdvice) -> list[tuple[str, str]]:
    """Return labelled lines about a workload as it is. Some may be empty."""
    peak = "" if advice.peak_load is None else f"; peaks at {percent(advice.peak_load)} of capacity"
    contender = advice.contender
    return [
        ("Observed", f"{count(advice.hours_observed)} hours{peak}"),
        ("Latency target", wording.target_sentence(advice)),
        ("List prices", wording.price_spread(advice.accelerator, advice.list_prices)),
        (
            "",
            wording.price_spread(contender.accelerator, contender.list_prices) if contender else "",
        ),
        ("For leaving GPUs", ", ".join(advice.for_leaving_gpus)),
        ("Against", ", ".join(advice.against_leaving_gpus)),
        *(
            ("Note", text)
            for text in advice.held_back
            if text not in (advice.summary, *advice.would_change)
        ),
        *(("Note", note) for note in advice.notes),
    ]


def details(option: Option, whole: Advice) -> list[tuple[str, str]]:
    """Return labelled lines about an option. Some may be empty."""

    def cash(amount: float | None) -> str:
        return whole_money(amount, whole.currency)

    once = option.migration
    facts = [
        ("Evidence", option.evidence),
        (
            "Saves a month",
            f"{cash(option.monthly_saving)} ({cash(option.monthly_saving_low)} to "
            f"{cash(option.monthly_saving_high)}): {cash(option.right_sizing_saving)} by "
            f"right-sizing, {cash(option.chip_saving)} beyond it",
        ),
    ]
    facts += [
        (f"  {n}", f"{a.label}: {cash(a.monthly_saving)}") for n, a in enumerate(option.actions, 1)
    ]
    facts += [("Caveat", caveat) for caveat in option.caveats]
    facts.append(("Latency", wording.latency_sentence(option)))
    if option.freed_capacity:
        facts.append(("Frees", f"prepaid devices worth {cash(option.freed_capacity)} a month"))
    if option.throughput_ratio:
        ends = f"{option.throughput_ratio_low:.2f} to {option.throughput_ratio_high:.2f}"
        facts.append(("Throughput", f"{option.throughput_ratio:.2f} times today's chip ({ends})"))
    if once.total:
        parts = (
            f"{cash(once.total)}: engineering {cash(once.engineering)}, running both "
            f"{cash(once.running_both)}, a fallback {cash(once.fallback)}, the risk of moving back "
            f"{cash(once.moving_back)}"
        )
        payback = f"{months(option.payback_months)}; at the low end, "
        facts += [("Migration", parts), ("Payback", payback + months(option.payback_months_high))]
    if option.break_even_price:
        limits = (
            f"over {whole.horizon_months:g} months, at "
            f"{money(option.break_even_price, whole.currency)} a device-hour, or at "
            f"{option.break_even_throughput_ratio:.2f} times the throughput"
        )
        facts.append(("Breaks even", limits))
    return [*facts, ("Power", _power(option)), *(("Note", note) for note in option.notes)]


def _power(option: Option) -> str:
    def change(amount: float, size: str) -> str:
        return f"{size} {'more' if amount > 0 else 'less'}"

    power, carbon = option.power_change_watts, option.carbon_change_kg
    if power is None:
        return "unknown" if option.throughput_ratio else ""
    text = change(power, watts(abs(power)))
    if carbon is None:
        return f"{text}; carbon needs each site's intensity"
    return f"{text}; {change(carbon, f'{abs(carbon):,.0f} kg')} CO2e a month"


def alternatives(
    advice: WorkloadAdvice, currency: str
) -> tuple[list[tuple[str, ...]], list[tuple[str, str]]]:
    """Return a row for each option that was priced, and the rest by why they were ruled out."""
    rows: list[tuple[str, ...]] = []
    ruled_out: dict[str, list[str]] = defaultdict(list)
    for option in advice.options:
        if option.evidence_kind == "modelled" and option.monthly_saving <= 0:
            reason = qualified(option, "by the estimate it costs more than today")
            ruled_out[reason].append(option.accelerator)
            continue
        standing = wording.standing(option)
        cost, ends = option.monthly_cost, saving_range(option, advice.monthly_cost or 1)
        rows.append(
            (option.label, whole_money(cost, currency), ends, option.evidence_kind, standing)
        )
    for rejection in advice.rejected:
        ruled_out[rejection.reason].append(rejection.candidate)
    return rows, [(", ".join(names), reason) for reason, names in ruled_out.items()]
