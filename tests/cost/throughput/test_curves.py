"""One chip's throughput against each user's speed."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_cost.throughput.curves import curve, fastest, operating_point
from fleet_cost.throughput.estimate import TooSlowError, estimate_ratio
from fleet_cost.throughput.models import shipped_models
from fleet_cost.throughput.physics import Arrangement, room_for
from fleet_cost.throughput.precision import BF16, FP8
from tests.cost.throughput.test_estimate import CHIPS, on

LANGUAGE_MODELS = [model.name for model in shipped_models() if model.kv_values_per_token]


def rate(*job, **limits):
    return operating_point(on(*job, **limits)).tokens_per_second_per_chip


@given(
    chip=st.sampled_from([chip.name for chip in CHIPS]),
    model=st.sampled_from(LANGUAGE_MODELS),
    tokens=st.tuples(st.integers(1, 50_000), st.integers(1, 10_000)),
    cached=st.floats(0, 1),
    tpot=st.floats(0.002, 0.5),
    ttft=st.floats(0.05, 30),
    split=st.booleans(),
)
def test_a_point_keeps_its_limits_and_fits_and_a_looser_limit_never_costs_throughput(
    chip, model, tokens, cached, tpot, ttft, split
):
    setup = on(chip, model, FP8, tokens, cached, tpot=tpot, ttft=ttft, split=split)
    if (point := operating_point(setup)) is None:
        best = fastest(setup)
        assert best.tpot_seconds > tpot or best.ttft_seconds > ttft
        return
    assert point.tpot_seconds <= tpot
    assert point.ttft_seconds <= ttft
    assert point.concurrency <= room_for(setup.job, setup.chip, point.chips_per_replica) * 1.0001
    looser = operating_point(setup._replace(tpot=2 * tpot, ttft=None))
    assert looser.tokens_per_second_per_chip >= point.tokens_per_second_per_chip * 0.9999
    for faster, slower in pairwise(curve(setup)):
        assert faster.tpot_seconds <= slower.tpot_seconds
        assert faster.tokens_per_second_per_chip < slower.tokens_per_second_per_chip


def test_throughput_is_the_requests_in_progress_over_the_time_per_token():
    point = operating_point(on("H100-SXM", "Llama-3.3-70B", FP8, tpot=0.03))
    total = point.tokens_per_second_per_chip * point.chips_per_replica
    assert point.tpot_seconds == pytest.approx(0.03)
    assert total == pytest.approx(point.concurrency / 0.03)


def test_a_tighter_target_takes_more_chips_in_a_replica():
    sizes = [
        operating_point(on("H200", "Llama-3.3-70B", FP8, tpot=tpot)).chips_per_replica
        for tpot in (0.2, 0.02, 0.009)
    ]
    assert sizes[0] < sizes[1] < sizes[2]


def test_no_chip_is_faster_than_reading_its_weights():
    setup = on("L40S", chips=1, tpot=16.06e9 / 864e9)
    assert operating_point(setup) is None
    with pytest.raises(
        TooSlowError, match="L40S cannot meet the target: one request alone on 1 chip"
    ):
        estimate_ratio(setup._replace(chip=on("H200").chip), setup)


def test_a_long_prompt_can_miss_the_first_token_and_a_cached_one_meets_it():
    job = ("A100-SXM-80GB", "Llama-3.1-8B", BF16, (30_000, 200))
    assert operating_point(on(*job, chips=1, ttft=2)) is None
    assert curve(on(*job, chips=1, ttft=2)) == []
    assert rate(*job, 0.9, chips=1, ttft=2) > 2 * rate(*job, chips=1)


def test_splitting_prefill_off_pays_under_a_tight_target_and_not_at_full_load():
    job = ("H200", "Llama-3.3-70B", FP8, (8000, 500))
    assert rate(*job, tpot=0.015, split=True) > 1.2 * rate(*job, tpot=0.015)
    assert rate(*job, split=True) < rate(*job)


def test_latent_attention_runs_by_experts_at_full_load_and_by_tensors_when_hurried():
    points = curve(on("B200", "DeepSeek-R1", FP8, chips=8))
    assert (points[0].parallelism, points[-1].parallelism) == ("tensor", "expert")
    assert Arrangement(8).cache_copies(shipped_models().find("DeepSeek-R1")) == 8


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Llama-3.1-8B", 100_000 * 32 * 2 * 8 * 128 * 2),
        ("Gemma-3-27B", (10 * 100_000 + 52 * 1024) * 2 * 16 * 128 * 2),
        ("Qwen3.5-27B", (16 * 100_000 * 2 * 4 * 256 + 48 * 48 * 128 * 128) * 2),
    ],
)
def test_only_layers_with_full_attention_cache_every_token(model, expected):
    assert on("H200", model).job.cache_bytes(100_000) == expected


def test_sparse_attention_helps_long_requests_only():
    def gain(tokens):
        return rate("B200", "DeepSeek-V3.2", FP8, tokens) / rate("B200", "DeepSeek-V3", FP8, tokens)

    assert gain((500, 500)) == pytest.approx(1)
    assert gain((100_000, 1000)) > 1.5


def test_a_latency_limit_widens_the_range():
    def span(**limits):
        setups = (
            on(chip, "Llama-3.1-70B", FP8, chips=4, **limits) for chip in ("H100-SXM", "H200")
        )
        ratio = estimate_ratio(*setups).ratio
        return ratio.high / ratio.low

    assert span(tpot=0.015) > 1.2 * span()
