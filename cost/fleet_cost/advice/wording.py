"""Advice in sentences, and the command that would settle a doubt."""

import re
import shlex

from fleet_core.text import count, money, percent
from fleet_cost.advice.results import Option
from fleet_cost.advice.situation import Situation

_CONCURRENCIES = "1 4 16 32 64 128 256 512"


def months(number: float | None) -> str:
    """Return '9 days' or '5.2 months'."""
    if number is None:
        return "never"
    days = max(round(number * 365 / 12), 1)
    return f"{number:.1f} months" if days > 45 else f"{days} day{'s' * (days > 1)}"


def saving_range(option: Option, cost: float) -> str:
    """Return '22 to 41%', or one figure where rounding to whole devices leaves no range."""
    ends = (option.monthly_saving_low, option.monthly_saving_high)
    return " to ".join(dict.fromkeys(str(round(100 * end / cost)) for end in ends)) + "%"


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
    if option.kind != "right-size" and option.right_sizing_saving >= 0.01 * cost:
        text += f", of which right-sizing is {money(option.right_sizing_saving, currency)} a month"
    if option.payback_months is not None:
        text += (
            f". It pays back a migration of {money(option.migration.total, currency)} "
            f"in {months(option.payback_months)}"
        )
    return text + "."


def summary(
    here: Situation, advised: Option | None, move: Option | None, trial: Option | None, unit: str
) -> str:
    """Return the verdict, for a workload that has something to do."""
    today, parts = f"{count(here.devices)} x {here.chip.name}", []
    if advised:
        verb = {"right-size": f"Right-size from {today} to", "commit": f"Keep {here.chip.name} and"}
        lead = verb.get(advised.kind, f"Move from {today} to")
        parts.append(f"{lead} {advised.label}: {saving_sentence(advised, here.cost, unit)}")
    if advised and move and move is not advised:
        joint = "After that," if advised.kind == "right-size" else "Instead,"
        parts.append(
            f"{joint} {move.label} would save {money(move.chip_saving, unit)} a month "
            f"beyond right-sizing, and at least {money(move.chip_saving_low, unit)}."
        )
    if advised and here.caveat:
        parts.append(here.caveat)
    if trial:
        parts.append(
            f"{trial.accelerator} is worth a bake-off: it might cost "
            f"{_less(trial, here.cost)}, but {trial.reason}."
        )
    return " ".join(parts)


def bake_off_command(here: Situation, trial: Option, chips: int) -> str:
    """Return a sweep of vLLM's serving benchmark, whose results the advisor reads as they are."""
    tokens_in, tokens_out = here.request
    model = here.profile.account.model or here.wishes.model or here.profile.name

    def sweep(accelerator: str, size: int) -> str:
        file = re.sub(r"[^\w.-]+", "_", f"{here.profile.name}-{accelerator}").lstrip("-.")
        return (
            f"for n in {_CONCURRENCIES}; do\n"
            f"  vllm bench serve --model {shlex.quote(model)} \\\n"
            f"    --dataset-name random --ignore-eos --seed $n \\\n"
            f"    --random-input-len {tokens_in:.0f} --random-output-len {tokens_out:.0f} \\\n"
            f"    --max-concurrency $n --num-prompts $((n * 10)) --metric-percentiles 95 \\\n"
            f"    --metadata {shlex.quote(f'accelerator={accelerator}')} chips={size} \\\n"
            f"    --save-result --result-dir bakeoffs --result-filename {file}-$n.json\n"
            "done"
        )

    return "\n".join(
        [
            "# If the served name is not a Hugging Face one, add --tokenizer PATH.",
            "mkdir -p bakeoffs",
            f"# Beside a spare server of the model on {chips} of the candidate chip:",
            sweep(trial.accelerator, chips),
            f"# Beside one on {here.layout.replica} of today's:",
            sweep(here.chip.name, here.layout.replica),
            '# Then add to collector.toml:  [[advisor.bakeoffs]]  with  path = "bakeoffs"',
        ]
    )
