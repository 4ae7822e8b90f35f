"""The estimator and `fleetctl compare`."""

import csv
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import advisor_accuracy, advisor_fit
from fleet_cost.catalogue import load_catalogue
from fleet_cost.throughput.calibration import shipped_calibration
from fleet_cost.throughput.comparison import compare
from fleet_cost.throughput.models import shipped_models
from fleet_cost.throughput.physics import Job, has_specs
from fleet_cost.throughput.precision import BF16, FP4, FP8
from fleet_cost.throughput.published import Setup
from tests.cost.throughput.test_models import LLAMA_8B
from tests.support.processes import REPO, fleetctl, fleetctl_json, shared

CHIPS = [chip for chip in load_catalogue() if has_specs(chip)]


def on(chip, model="Llama-3.1-8B", precision=BF16, tokens=(1000, 1000), cached=0.0, **limits):
    job = Job(shipped_models().find(model), precision, *tokens, cached)
    return Setup(job, load_catalogue().get(chip), **limits)


def between(source, target, *job, prices=(None, None), **limits):
    return compare(on(source, *job, **limits), on(target, *job, **limits), prices)


@given(
    pair=st.tuples(st.sampled_from(CHIPS), st.sampled_from(CHIPS)),
    model=st.sampled_from(list(shipped_models())),
    precision=st.sampled_from([BF16, FP8, FP4]),
    tokens=st.tuples(st.integers(1, 100_000), st.integers(1, 20_000)),
    chips=st.none() | st.integers(1, 64),
    concurrency=st.none() | st.integers(1, 5000),
)
def test_any_question_has_an_answer_whose_reverse_is_its_reciprocal(
    pair, model, precision, tokens, chips, concurrency
):
    job = Job(model, precision, *tokens)
    one, other = (Setup(job, chip, chips, concurrency) for chip in pair)
    there, back = compare(one, other), compare(other, one)
    assert 0 < there.throughput_ratio_low <= there.throughput_ratio <= there.throughput_ratio_high
    assert there.throughput_ratio * back.throughput_ratio == pytest.approx(1)
    assert there.throughput_ratio_low * back.throughput_ratio_high == pytest.approx(1)


def test_every_chip_with_specifications_has_an_estimate():
    assert len(CHIPS) == 51
    assert all(0.01 < between("H100-SXM", chip.name).throughput_ratio < 5 for chip in CHIPS)


def test_low_concurrency_hides_a_faster_chip():
    one = between("H100-SXM", "B200", "Llama-3.3-70B", chips=8, concurrency=1)
    assert 1 < one.throughput_ratio < between("H100-SXM", "B200", "Llama-3.3-70B").throughput_ratio


def test_the_range_is_widest_where_nothing_was_measured():
    results = [between("H100-SXM", chip) for chip in ("H200", "MI300X", "TPU-v5p")]
    widths = [each.throughput_ratio_high / each.throughput_ratio_low for each in results]
    assert widths == sorted(widths)
    assert widths[-1] > 3


def test_the_range_widens_where_the_estimate_rests_on_the_links_between_chips():
    one, eight = (between("H100-SXM", "H100-NVL", chips=n, concurrency=64) for n in (1, 8))
    assert eight.throughput_ratio < 0.6 * one.throughput_ratio
    widths = [each.throughput_ratio_high / each.throughput_ratio for each in (one, eight)]
    assert widths[1] > 1.15 * widths[0]


def test_an_image_result_is_no_evidence_for_a_language_model():
    assert "none on L4" in between("H100-SXM", "L4").evidence
    assert between("H100-SXM", "L4", "SDXL").evidence_kind == "published"


def test_published_results_are_matched_and_credited():
    result = between("H100-SXM", "MI300X", "Llama-2-70B", FP8, (290, 290))
    assert result.evidence_kind == "published"
    assert "MLCommons" in result.evidence
    assert result.throughput_ratio_low < 0.8 < 1.0 < result.throughput_ratio_high
    assert between("H100-SXM", "MI300X", "Llama-2-70B", BF16).evidence_kind == "modelled"


def test_what_does_not_fit_or_is_not_supported_is_said():
    result = between("H200", "A100-SXM-40GB", "Llama-3.3-70B", FP8, chips=1)
    assert (result.source.fits, result.target.fits) == (True, False)
    assert not result.target.precision_supported
    assert "does not fit" in result.notes[0]


def test_the_shipped_calibration_is_what_the_fit_gives(tmp_path):
    command = [sys.executable, "-m", "benchmarks.advisor_fit", tmp_path / "fresh.json"]
    subprocess.check_output(command, cwd=REPO)
    fresh, shipped = json.loads((tmp_path / "fresh.json").read_text()), shipped_calibration()
    assert fresh["parameters"] == pytest.approx(shipped.parameters, rel=2e-3)
    assert list(fresh["weights"].values()) == pytest.approx([*shipped.weights.values()], abs=0.01)
    assert fresh["spread"] == pytest.approx(shipped.spread)
    assert fresh["speed_width"] == shipped.speed_width


def test_held_out_publishers_score_as_the_manual_says(capsys):
    assert advisor_accuracy.main() == 0
    table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(table) > 10
    assert "\n".join(table) in (REPO / "docs/compare.md").read_text()


def test_a_held_out_source_leaves_no_edition_of_itself_in_the_fit():
    sources = frozenset({"trtllm-v1.0", "mlperf-v4.1", "mlperf-v5.1", "mlperf-v6.1"})
    blind = advisor_fit.fit_rates(advisor_fit.without(sources, "mlperf-v4.1"))
    assert {row.source for row in blind.rows} == {"trtllm-v1.0"}
    assert blind.parameters != shipped_calibration().parameters


def test_the_pairs_of_an_independent_list_are_all_scored_and_meet_its_targets():
    rows = csv.DictReader(shared("cost/baseline_pairs.csv").read_text().splitlines())
    expected = {(int(row["from_id"]), int(row["to_id"])): float(row["measured"]) for row in rows}
    by_ids = {(s.one.id, s.other.id): s for s in advisor_accuracy.held_out_scores()}
    scores = [by_ids[ids] for ids in expected]
    measured = [score.other.per_chip / score.one.per_chip for score in scores]
    assert measured == pytest.approx(list(expected.values()), abs=1e-3)
    median, p90, *_, coverage, _ = advisor_accuracy.summarize(scores)
    assert median <= 0.22
    assert p90 <= 0.7
    assert 0.75 <= coverage <= 0.9
    assert advisor_accuracy.summarize([s for s in scores if s.across_vendors])[0] < 0.34


def test_the_command_needs_no_fleet_and_takes_served_and_driver_names():
    result = fleetctl_json(
        *("compare", "--model", "meta-llama/Meta-Llama-3.1-70B-Instruct-FP8"),
        *("--from", "NVIDIA H100 80GB HBM3", "--to", "TPU-v6e", "--chips", 8),
        *("--input-tokens", 2000, "--output-tokens", 200, "--concurrency", 32),
    )
    same = between(
        "H100-SXM", "TPU-v6e", "Llama-3.1-70B", FP8, (2000, 200), chips=8, concurrency=32
    )
    for key in ("throughput_ratio", "throughput_ratio_low", "throughput_ratio_high", "evidence"):
        assert result[key] == getattr(same, key)


def test_the_command_takes_a_hugging_face_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    out = fleetctl("compare", "--model", tmp_path, "--from", "H100-SXM", "--to", "L40S").stdout
    assert f"{between('H100-SXM', 'L40S').throughput_ratio:.3g}x" in out


@pytest.mark.parametrize(
    ("model", "chip", "hint"),
    [("Lama-3.1-70B", "H200", "did you mean Llama-3.1-70B"), ("Qwen3-8B", "TPU-v6", "TPU-v6e")],
)
def test_an_unknown_name_gets_the_nearest_ones(model, chip, hint):
    result = fleetctl("compare", "--model", model, "--from", "H100-SXM", "--to", chip, status=2)
    assert hint in result.stderr
