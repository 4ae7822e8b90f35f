"""Advice on a terminal."""

from collections import defaultdict

from rich.console import Console
from rich.table import Table

from fleet_core.errors import InputError, suggest
from fleet_core.text import UNKNOWN, count, money, percent, printable, watts
from fleet_cost.advice import wording
from fleet_cost.advice.results import Advice, Option, WorkloadAdvice
from fleet_cost.advice.verdicts import only
from fleet_cost.advice.wording import months, qualified, saving_range
from fleetctl.terminal import console, plain, table

_STYLES = {"migrate": "green", "right-size": "green", "commit": "green", "bake-off": "yellow"}


def narrow(advice: Advice, workload: str) -> Advice:
    """Return the advice for one workload, which has an entry for each site, model and chip."""
    kept = tuple(
        each for each in advice.workloads if each.workload.casefold() == workload.casefold()
    )
    if not kept:
        names = {each.workload for each in advice.workloads}
        hint = suggest(workload, names) or "; `fleetctl advise` lists them"
        raise InputError(f"no workload {workload!r} ran in this range{hint}")
    return only(advice, kept)


def print_advice(advice: Advice, in_depth: bool = False) -> None:
    """Print the ranking, or everything about each workload."""
    out = console()
    out.print(plain(f"Advice from {advice.since} to {advice.until}", "bold"))
    if not advice.workloads:
        out.print("No named workload or model ran in this range. Try `fleetctl demo`.")
    elif in_depth:
        for workload in advice.workloads:
            _print_workload(out, workload, advice)
    else:
        _print_ranking(out, advice)
    for warning in advice.warnings:
        out.print(plain(f"Warning: {warning}", "yellow"))


def _whole(amount: float | None, currency: str) -> str:
    if amount is None:
        return UNKNOWN
    return money(float(round(amount)), currency).removesuffix(".00")


def _print_ranking(out: Console, advice: Advice) -> None:
    currency, total, rows = advice.currency, advice.total, []
    for each in advice.workloads:
        option = each.shown
        rows.append(
            (
                each.workload,
                f"{count(each.devices)} x {each.accelerator}",
                _whole(each.monthly_cost, currency),
                plain(each.verdict, _STYLES.get(each.verdict, "")),
                option.label if option else "",
                _whole(option.monthly_saving, currency) + "*" * bool(option.caveats)
                if option
                else "",
                saving_range(option, each.monthly_cost or 1) if option else "",
            )
        )
    headers = ["Workload", "Today", ">A month", "Verdict", "To", ">Saves", ">Range"]
    out.print()
    out.print(table(headers, rows))
    out.print()
    if total.monthly_saving:
        out.print(
            f"Advised: {_whole(total.monthly_saving, currency)} a month "
            f"({_whole(total.monthly_saving_low, currency)} to "
            f"{_whole(total.monthly_saving_high, currency)}) of "
            f"{_whole(total.monthly_cost, currency)}; "
            f"{_whole(total.annual_saving, currency)} a year."
            f"\nRight-sizing is {_whole(total.right_sizing_saving, currency)} of that, and chips "
            f"and plans {_whole(total.chip_saving, currency)}. "
            f"Migrations cost {_whole(total.migration_cost, currency)} once."
        )
    else:
        out.print("No saving is proven.")
    for commitment in advice.commitments:
        out.print(plain(wording.commitment_sentence(commitment, currency)))
    if any(each.shown and each.shown.caveats for each in advice.workloads):
        out.print("* The figure has a caveat, which is given in brackets below.")
    if total.unproven_saving:
        out.print(f"Bake-offs might find {_whole(total.unproven_saving, currency)} a month.")
    for each in advice.workloads:
        told = each.advised or (each.trial and each.trial.caveats) or each.verdict == "cannot-tell"
        if said := dict.fromkeys([each.summary] * bool(told) + [*each.held_back]):
            out.print()
            name = f"{each.workload} on {each.accelerator}: "
            out.print(plain(name, "bold") + plain(" ".join(said)))
    out.print("\n`fleetctl advise WORKLOAD` gives every option, and `--memo FILE` a page to sign.")


def _print_workload(out: Console, advice: WorkloadAdvice, whole: Advice) -> None:
    where = "".join(f", {label}" for label in (advice.site, advice.team) if label)
    today = f"{advice.model or 'unknown model'} on {count(advice.devices)} x {advice.accelerator}"
    out.print()
    out.print(plain(f"{advice.workload}: {today}{where}", "bold"))
    out.print(plain(advice.summary, _STYLES.get(advice.verdict, "")))
    _print_facts(out, _situation(advice))
    for option in advice.proposed:
        out.print(plain(option.label, "bold"), end="")
        _print_facts(out, _details(option, whole))
        if option.schedule:
            _print_schedule(out, option, advice.chips_per_replica)
    if advice.would_change:
        out.print(plain("What would change the verdict", "bold"), end="")
        _print_facts(out, [("-", text) for text in advice.would_change])
    if advice.bake_off_command and (advice.trial or advice.move):
        out.print(plain("The bake-off", "bold"))
        # Never wrapped, so that it can be pasted.
        print("\n".join(map(printable, advice.bake_off_command.split("\n"))))
        print('# Then add to collector.toml:  [[advisor.bakeoffs]]  with  path = "bakeoffs"\n')
    _print_options(out, advice, whole.currency)


def _print_schedule(out: Console, option: Option, replica: int | None) -> None:
    unit = "Replicas" if replica and option.kind == "schedule" else "Devices"
    divisor = replica if replica and unit == "Replicas" else 1
    width = len(f"{max(option.schedule) / divisor:.0f}")
    print(f"  {unit} by hour, in UTC\n     ", *(f"{hour:{max(width, 2)}}" for hour in range(24)))
    for day, sizes in wording.schedule_by_day(option).items():
        print(f"  {day}", *(f"{size / divisor:{max(width, 2)}.0f}" for size in sizes))
    print()


def _print_options(out: Console, advice: WorkloadAdvice, currency: str) -> None:
    rows = []
    ruled_out: dict[str, list[str]] = defaultdict(list)
    for option in advice.options:
        if option.evidence_kind == "modelled" and option.monthly_saving <= 0:
            reason = qualified(option, "by the estimate it costs more than today")
            ruled_out[reason].append(option.accelerator)
            continue
        standing = wording.standing(option)
        cost, ends = option.monthly_cost, saving_range(option, advice.monthly_cost or 1)
        rows.append((option.label, _whole(cost, currency), ends, option.evidence_kind, standing))
    for rejection in advice.rejected:
        ruled_out[rejection.reason].append(rejection.candidate)
    if rows:
        out.print(table(["Option", ">A month", ">Saves", "Evidence", "Standing"], rows))
        out.print()
    if ruled_out:
        reasons = ((", ".join(names), reason) for reason, names in ruled_out.items())
        out.print(table(["Ruled out", "Why"], reasons))


def _print_facts(out: Console, facts: list[tuple[str, str]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for name, text in facts:
        if text:
            grid.add_row(f"  {name}", plain(text))
    out.print()
    out.print(grid)
    out.print()


def _situation(advice: WorkloadAdvice) -> list[tuple[str, str]]:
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


def _details(option: Option, whole: Advice) -> list[tuple[str, str]]:
    def cash(amount: float | None) -> str:
        return _whole(amount, whole.currency)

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
