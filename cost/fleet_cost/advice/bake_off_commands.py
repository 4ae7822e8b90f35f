"""The benchmark that would settle whether another device is cheaper."""

import re
import shlex

from fleet_cost.advice.bakeoffs import PROMPTS_PER_SLOT
from fleet_cost.advice.situation import Situation

_CONCURRENCIES = "1 4 16 32 64 128 256 512"


def bake_off_command(here: Situation, accelerator: str, chips: int) -> str:
    """Return a sweep of vLLM's serving benchmark, whose results the advisor reads as they are."""
    tokens_in, tokens_out = map(round, here.request)
    # The prefix is the same in every request, and comes on top of the random input.
    cached = min(round(tokens_in * here.profile.cached), tokens_in - 1)
    model = here.profile.account.model or here.wishes.model or here.profile.name

    def call(name: str, size: int) -> str:
        file = re.sub(r"[^\w.-]+", "_", f"{here.profile.name}-{name}").lstrip("-.")
        return f"sweep {shlex.quote(name)} {size} {file}"

    return f"""\
sweep() {{ mkdir -p bakeoffs; for n in {_CONCURRENCIES}; do
  vllm bench serve --model {shlex.quote(model)} --dataset-name random \\
    --random-prefix-len {cached} --random-input-len {tokens_in - cached} \
--random-output-len {tokens_out} --ignore-eos \\
    --max-concurrency $n --num-prompts $((n * {PROMPTS_PER_SLOT})) --seed $n \
--metric-percentiles 95 \\
    --metadata "accelerator=$1" chips=$2 cached_tokens={cached} \\
    --save-result --result-dir bakeoffs --result-filename $3-$n.json
done; }}
{call(accelerator, chips)}  # beside a spare server on the candidate
{call(here.chip.name, here.layout.replica)}  # beside one on today's chip"""
