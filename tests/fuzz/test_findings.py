"""Inputs that once crashed a reader, hung it or gave a wrong figure."""

import contextlib
import json

import pytest

from fleet_agent.devices.documents import text
from fleet_agent.devices.neuron import Reports
from fleet_agent.devices.records import SourceError
from fleet_agent.engines.engine import Engine, Memory
from fleet_core import units
from fleet_core.errors import InputError
from fleet_core.metrics.page import read_page
from fleet_core.metrics.text import parse
from fleet_cost.advice.bakeoffs import Stated, read_runs
from fleet_cost.catalogue import load_catalogue
from fleet_cost.sheets import Column, read_rows
from fleet_cost.throughput.hugging_face import read_config
from fleet_rules.ruleset import parse_rules
from tests.agent.attribution.test_owners import STEPD, owner_of
from tests.agent.devices.test_neuron import report, runtime
from tests.agent.support import vllm_page
from tests.cost.advice.test_bakeoffs import VLLM
from tests.fuzz.test_agent import delivered


@pytest.mark.parametrize("line", ["a 1_0", "a-5", "a.5", "a 1 234 567", "a 5 x", "a \u0663"])
def test_a_malformed_value_is_skipped(line):
    assert [point.value for point in parse(f'{line}\na 7 # {{id="x"}} 1', ("a",))] == [7]


@pytest.mark.parametrize(
    ("buckets", "counts"),
    [({"1": 2, "1e20": 3, "+Inf": 3}, (2, 1)), ({"1": 2, "+Inf": 1e14}, None)],
)
def test_an_outsized_histogram_does_not_cost_the_sample(buckets, counts):
    name = "vllm:time_to_first_token_seconds_bucket"
    lines = "".join(f'{name}{{model_name="m",le="{le}"}} {n}\n' for le, n in buckets.items())
    with contextlib.closing(Engine(None, Memory())) as engine:
        for page in (vllm_page(), vllm_page(output=9, extra=lines)):
            engine.page = read_page(page)
            (workload,) = delivered(workloads=tuple(engine.workloads())).workloads
    assert workload.output_tokens == 9
    assert (workload.ttft_seconds and workload.ttft_seconds.counts) == counts


def test_half_a_character_in_a_devices_name_is_replaced():
    assert text(json.loads('{"name": "MI\\ud800"}'), "name") == "MI?"


def test_a_job_name_with_many_numbers_is_read_at_once(tmp_path):
    name = "sweep" + "-2026" * 40 + "-x"
    assert owner_of(tmp_path, f"{STEPD}/job_7", {"SLURM_JOB_NAME": name}) == (name, "slurm:7")


@pytest.mark.parametrize(
    "line",
    [
        report(runtime(7, {0: None})),
        report(runtime(7, {0: -1})),
        json.dumps(json.loads(report()) | {"neuron_runtime_data": None}),
    ],
    ids=["null", "negative", "no list"],
)
def test_a_neuron_core_without_a_reading_is_not_idle(line):
    device = Reports().read(line.encode())[0]
    assert (device.status, device.utilization) == ("unmeasured", None)


def test_neuron_without_ecc_counts_keeps_its_other_readings():
    device = Reports().read(report(runtime(7, {0: 100}), ecc=None).encode())[0]
    assert (device.utilization, device.counters.ecc_corrected) == (0.25, None)


@pytest.mark.parametrize(
    "line", [report(neuroncore_per_device_count=2**31), '{"a":' * 5000], ids=["cores", "nesting"]
)
def test_an_outsized_neuron_report_is_a_named_problem(line):
    with pytest.raises(SourceError, match="neuron-monitor"):
        Reports().read(line.encode())


@pytest.mark.parametrize("content", ["9" * 5000, "[" * 5000], ids=["digits", "nesting"])
def test_outsized_json_is_bad_input(tmp_path, content):
    (path := tmp_path / "a.json").write_text(content)
    with pytest.raises(InputError, match=r"a\.json: a number is too long"):
        read_config(path)
    with pytest.raises(InputError, match=r"a\.json: a number is too long"):
        read_runs(path, Stated(), load_catalogue(None, []), [])


def test_cells_with_long_runs_of_spaces_are_refused_at_once(tmp_path):
    gap = " " * 100_000
    (path := tmp_path / "t.csv").write_text(f"n,t,a{gap}b\na{gap}b,a 1:11{gap}b,\n")
    (row,) = read_rows(path, [Column("n", "number"), Column("t", "date")], [])
    with pytest.raises(InputError, match="is not a number"):
        row.number("n")
    with pytest.raises(InputError, match="is not a date"):
        row.time("t")


def test_half_a_character_in_a_bakeoffs_model_is_replaced(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(VLLM | {"model_id": "m\ud800"}))
    assert read_runs(path, Stated(), load_catalogue(None, []), [])[0].model == "m?"


@pytest.mark.parametrize("value", ["!!int ''", "!!bool x", "!!timestamp x", "!!map [a]"])
def test_a_yaml_tag_that_does_not_fit_is_bad_input(value):
    with pytest.raises(InputError, match=r"rules\.yaml: not valid YAML"):
        parse_rules(f"rules: {value}", "rules.yaml")


@pytest.mark.parametrize("value", [10**400, "9" * 400, "400000d"], ids=["int", "text", "days"])
def test_an_endless_duration_or_size_is_bad_input(value):
    for parse_unit in (units.parse_duration, units.parse_size):
        with pytest.raises(InputError):
            parse_unit(value)


def test_a_time_at_the_calendars_end_can_be_shown():
    latest = units.parse_time("9999-12-31T23:59:59-23:59", now=0)
    assert units.format_time(latest) == "9999-12-31T00:00:00+00:00"
