"""Advice on a terminal."""

from rich.console import Console

from fleet_collector.views.advice import alternatives, details, situation, whole_money
from fleet_core.text import count, printable
from fleet_cost.advice import wording
from fleet_cost.advice.results import Advice, Option, WorkloadAdvice
from fleet_cost.advice.wording import saving_range
from fleetctl.terminal import console, labelled, plain, table

_STYLES = {"migrate": "green", "right-size": "green", "commit": "green", "bake-off": "yellow"}


def print_advice(advice: Advice, in_depth: bool = False) -> None:
    """Print the ranking, or everything about each workload."""
    out = console()
    label = "SIMULATED fleet: " * any(each.simulated for each in advice.workloads)
    out.print(plain(f"{label}Advice from {advice.since} to {advice.until}", "bold"))
    if not advice.workloads:
        out.print("No named workload or model ran in this range. Try `fleetctl demo`.")
    elif in_depth:
        for workload in advice.workloads:
            _print_workload(out, workload, advice)
    else:
        _print_ranking(out, advice)
    for warning in advice.warnings:
        out.print(plain(f"Warning: {warning}", "yellow"))


def _print_ranking(out: Console, advice: Advice) -> None:
    currency, total, rows = advice.currency, advice.total, []
    for each in advice.workloads:
        option = each.shown
        rows.append(
            (
                each.workload,
                f"{count(each.devices)} x {each.accelerator}",
                whole_money(each.monthly_cost, currency),
                plain(each.verdict, _STYLES.get(each.verdict, "")),
                option.label if option else "",
                whole_money(option.monthly_saving, currency) + "*" * bool(option.caveats)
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
            f"Advised: {whole_money(total.monthly_saving, currency)} a month "
            f"({whole_money(total.monthly_saving_low, currency)} to "
            f"{whole_money(total.monthly_saving_high, currency)}) of "
            f"{whole_money(total.monthly_cost, currency)}; "
            f"{whole_money(total.annual_saving, currency)} a year."
            f"\nRight-sizing is {whole_money(total.right_sizing_saving, currency)} of that, "
            f"and chips and plans {whole_money(total.chip_saving, currency)}. "
            f"Migrations cost {whole_money(total.migration_cost, currency)} once."
        )
    else:
        out.print("No saving is proven.")
    for commitment in advice.commitments:
        out.print(plain(wording.commitment_sentence(commitment, currency)))
    if any(each.shown and each.shown.caveats for each in advice.workloads):
        out.print("* The figure has a caveat, which is given in brackets below.")
    if total.unproven_saving:
        out.print(f"Bake-offs might find {whole_money(total.unproven_saving, currency)} a month.")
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
    _print_facts(out, situation(advice))
    for option in advice.proposed:
        out.print(plain(option.label, "bold"), end="")
        _print_facts(out, details(option, whole))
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
    rows, ruled_out = alternatives(advice, currency)
    if rows:
        out.print(table(["Option", ">A month", ">Saves", "Evidence", "Standing"], rows))
        out.print()
    if ruled_out:
        out.print(table(["Ruled out", "Why"], ruled_out))


def _print_facts(out: Console, facts: list[tuple[str, str]]) -> None:
    out.print()
    out.print(labelled((name, text) for name, text in facts if text))
    out.print()
