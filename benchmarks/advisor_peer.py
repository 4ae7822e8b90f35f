"""NVIDIA's AIConfigurator beside `fleetctl compare`, on the held-out pairs that it can answer.

python -m venv /tmp/aic && /tmp/aic/bin/pip install aiconfigurator==0.12.0
python -m benchmarks.advisor_peer /tmp/aic/bin/python
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.advisor_accuracy import held_out_scores
from benchmarks.advisor_fit import all_sources, fit_rates, without
from fleet_cost.throughput.published import setup_of

SYSTEMS = {
    "A100-SXM-80GB": "a100_sxm",
    "B200": "b200_sxm",
    "GB200": "gb200",
    "H100-SXM": "h100_sxm",
    "H200": "h200_sxm",
    "L40S": "l40s",
}
# The configurations that come with it. Each Llama of one size has the same shape.
MODELS = {
    **dict.fromkeys(("Llama-3-8B", "Llama-3.1-8B"), "meta-llama/Meta-Llama-3.1-8B"),
    **dict.fromkeys(("Llama-3-70B", "Llama-3.3-70B"), "meta-llama/Meta-Llama-3.1-70B"),
    "Llama-3.1-405B": "meta-llama/Meta-Llama-3.1-405B",
    "Llama-4-Maverick": "meta-llama/Llama-4-Maverick-17B-128E-Instruct",
    "DeepSeek-R1": "deepseek-ai/DeepSeek-R1",
    "Qwen3-30B-A3B": "Qwen/Qwen3-30B-A3B",
    "Qwen3-235B-A22B": "Qwen/Qwen3-235B-A22B",
    "gpt-oss-20b": "openai/gpt-oss-20b",
    "gpt-oss-120b": "openai/gpt-oss-120b",
}
FORMATS = {"bf16": ("bfloat16", "bfloat16"), "fp8": ("fp8", "fp8"), "fp4": ("nvfp4", "fp8")}


def question(row):
    """Return a result's set-up in AIConfigurator's words."""
    (weights, cache), mixture = FORMATS[row.precision], setup_of(row).job.model.is_mixture
    options = {
        "model_path": MODELS[row.model],
        "system_name": SYSTEMS[row.accelerator],
        "isl": row.input_tokens,
        "osl": row.output_tokens,
    }
    if not row.model.startswith("gpt-oss"):  # which has one format
        options |= {"gemm_quant_mode": weights, "kvcache_quant_mode": cache}
        options |= {"moe_quant_mode": weights} if mixture else {}
    asked = {"chips": row.chips, "concurrency": row.concurrency, "mixture": mixture}
    return json.dumps(asked | {"options": options})


def main():
    scores = held_out_scores()
    known = [
        score
        for score in scores
        if score.one.input_tokens
        and score.one.model in MODELS
        and {score.one.accelerator, score.other.accelerator} <= SYSTEMS.keys()
    ]
    rows = list(dict.fromkeys(score.one for score in known))
    command = [sys.argv[1], Path(__file__).with_name("parts") / "aiconfigurator_rate.py"]
    answers = subprocess.check_output(command, input="\n".join(map(question, rows)), text=True)
    rates = dict(zip(rows, map(json.loads, answers.splitlines()), strict=True))
    both = [score for score in known if rates[score.one] and rates[score.other]]
    rows = list(dict.fromkeys(score.one for score in both))
    theirs = {row: rates[row] / row.per_chip for row in rows}
    ours = [fit_rates(without(all_sources(), row.source)).missed(row) for row in rows]
    print(f"It answers {len(both)} of {len(scores)} pairs, and was asked {len(known)}.")
    for name, errors in {
        "AIConfigurator, ratio": [theirs[score.other] / theirs[score.one] - 1 for score in both],
        "fleetctl, ratio": [score.error for score in both],
        "AIConfigurator, one chip's own speed": [each - 1 for each in theirs.values()],
        "fleetctl, one chip's own speed": np.expm1(-np.array(ours)),
    }.items():
        print("{}: {:.0%} / {:.0%}".format(name, *np.percentile(np.abs(errors), [50, 90])))


if __name__ == "__main__":
    main()
