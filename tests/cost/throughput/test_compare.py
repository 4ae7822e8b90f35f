"""`fleetctl compare` at a latency target and at the user's prices."""

import json
import os
import subprocess

import pytest
from typer.testing import CliRunner

from fleet_core.errors import InputError
from fleet_cost.throughput.precision import FP8
from fleetctl.commands.compare import app
from tests.cost.throughput.test_estimate import between

LLAMA = "--model Llama-3.3-70B --precision fp8 --from H100-SXM"


def run(arguments):
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def said(arguments):
    return " ".join(run(arguments).split())


def data(arguments):
    return json.loads(run(f"{arguments} --format json"))


def test_both_chips_are_compared_at_the_target_and_the_users_prices():
    result = data(
        f"{LLAMA} --to H200 --tpot 50ms --ttft 2s --cached 60% --from-price 2 --to-price 3"
    )
    assert (result["tpot_seconds"], result["ttft_seconds"], result["cached_share"]) == (
        0.05,
        2,
        0.6,
    )
    assert result["cost_ratio"] == pytest.approx(1.5 / result["throughput_ratio"])
    assert result["cost_ratio_high"] == pytest.approx(1.5 / result["throughput_ratio_low"])
    assert not result["mixed_prices"]
    for side, price in ((result["source"], 2), (result["target"], 3)):
        point = side["operating_point"]
        assert point in side["curve"]
        hourly = point["tokens_per_second_per_chip"] * 3600
        assert side["cost_per_million_output_tokens"] == pytest.approx(price / hourly * 1e6)


def test_the_target_can_change_the_winner():
    def cost(**limits):
        job = ("Llama-3.1-8B", FP8)
        return between("H100-SXM", "L40S", *job, prices=(3.9, 0.7), **limits).cost_ratio

    assert cost() < 1 < cost(tpot=0.012)


def test_the_verdict_flips_at_the_ends_of_the_break_even_range():
    def at(*prices):
        return between("H100-SXM", "H200", "Llama-3.3-70B", FP8, tpot=0.05, prices=prices)

    flip = at(3, 3).break_even_target_price
    assert at(3, flip.middle).cost_ratio == pytest.approx(1)
    assert at(at(3, 3).break_even_source_price.middle, 3).cost_ratio == pytest.approx(1)
    results = [at(3, price) for price in (flip.low * 0.99, flip.middle, flip.high * 1.01)]
    assert [each.verdict for each in results] == ["target_cheaper", "undecided", "source_cheaper"]
    assert [bool(each.experiment) for each in results] == [False, True, False]


def test_the_spread_of_list_prices_is_dated_and_the_provider_that_flips_the_verdict_is_named():
    text = said("--model Llama-3.1-8B --from H100-SXM --to TPU-v6e --concurrency 32")
    assert "H100-SXM crusoe on-demand $3.90 2026-03-03" in text
    assert "H100-SXM azure on-demand $12.29 2026-06-18" in text
    assert "H100-SXM gcp spot $5.51" in text
    assert "H100-SXM is the cheaper chip on demand at crusoe ($3.90)" in text
    assert "TPU-v6e is the cheaper below a price of $" in text


@pytest.mark.parametrize(("option", "own"), [("--from-price", "H100-SXM"), ("--to-price", "H200")])
def test_a_users_price_against_a_list_price_is_said_beside_the_figure(option, own):
    arguments = f"{LLAMA} --to H200 {option} 2"
    assert "Cost per token, with your price against a list price" in said(arguments)
    result = data(arguments)
    assert result["mixed_prices"]
    assert f"your price for {own} against a list price" in result["notes"][0]


@pytest.mark.parametrize(
    ("chips", "verdict", "headline"),
    [
        ("--from B200 --to L4", "target_too_slow", "L4 cannot meet the target"),
        ("--from L4 --to B200", "source_too_slow", "L4 cannot meet the target"),
        ("--from L4 --to T4", "both_too_slow", "neither chip can meet the target"),
    ],
)
def test_a_chip_that_cannot_meet_the_target_has_no_ratio(chips, verdict, headline):
    arguments = f"--model Llama-3.3-70B {chips} --tpot 20ms"
    result = data(arguments)
    assert (result["verdict"], result["throughput_ratio"], result["cost_ratio"]) == (
        verdict,
        None,
        None,
    )
    assert result["experiment"] == []
    assert headline in said(arguments)


def test_a_near_miss_is_not_taken_for_certain():
    floor = data(f"{LLAMA} --to MI300X")["target"]["curve"][0]["tpot_seconds"]
    result = data(f"{LLAMA} --to MI300X --tpot {floor * 0.95:.6f}")
    assert (result["target"]["meets_target"], result["target"]["near_limit"]) == (False, True)
    assert result["experiment"]


def test_requests_longer_than_any_published_are_not_taken_for_certain():
    result = data(f"{LLAMA} --to H200 --from-price 9 --to-price 1 --input-tokens 100000")
    assert (result["verdict"], bool(result["experiment"])) == ("target_cheaper", True)
    assert "requests this long" in result["notes"][0]


def test_both_curves_are_drawn_with_the_target():
    lines = run(f"{LLAMA} --to TPU-v6e --tpot 33ms").splitlines()
    end = lines.index("| the target   o H100-SXM   * TPU-v6e")
    chart = lines[end - 14 : end]
    first = {mark: next(n for n, line in enumerate(chart) if mark in line) for mark in "o*|"}
    assert first["o"] < first["*"]
    assert all(line.isascii() for line in chart)


def test_the_experiment_is_a_script_with_the_same_request(tmp_path):
    arguments = f"{LLAMA} --to TPU-v6e --tpot 50ms --cached 60%"
    text, plans = run(arguments), data(arguments)["experiment"]
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MODEL": "m"}
    runs = subprocess.check_output(["sh", "-ec", text[text.index("# ") :]], env=env, text=True)
    loads = [load for plan in plans for load in plan["concurrencies"]]
    for line, load in zip(runs.splitlines(), loads, strict=True):
        assert "--random-input-len 400 --random-prefix-len 600 --random-output-len 1000" in line
        assert f"--max-concurrency {load} --num-prompts {40 * load}" in line


def test_each_side_can_have_its_own_size_and_precision():
    result = data(f"{LLAMA} --to TPU-v6e --chips 2 --to-chips 8 --to-precision bf16")
    sides = [
        (result[key]["chips_per_replica"], result[key]["precision"]) for key in ("source", "target")
    ]
    assert sides == [(2, "fp8"), (8, "bf16")]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--tpot 50", "write 50ms"),
        ("--tpot 5", "write 5ms"),
        ("--tpot 50m", "at most 10s"),
        ("--tpot 0ms", "above 0"),
        ("--ttft soon", "--ttft: 'soon' is not a duration"),
        ("--cached 60", "write 60%"),
        ("--cached 120%", "at most 100%"),
        ("--from-price 0", "--from-price must be"),
        ("--to-price nan", "--to-price must be"),
        ("--model SDXL --tpot 1s", "makes no tokens"),
    ],
)
def test_a_bad_option_names_the_fix(option, message):
    with pytest.raises(InputError, match=message):
        run(f"{LLAMA} --to H200 {option}")
