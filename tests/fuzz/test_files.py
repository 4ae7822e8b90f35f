"""Whatever is wrong with a user's file or option, the result is a sound value or an InputError."""

import contextlib
import json
import math
import tempfile
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_collector.app.rule_tests import load_suite
from fleet_core import units
from fleet_core.errors import InputError
from fleet_cost.advice.bakeoffs import Stated, read_runs
from fleet_cost.catalogue import load_catalogue
from fleet_cost.sheets import Column, read_rows
from fleet_cost.tables import load_tables
from fleet_cost.throughput.hugging_face import read_config
from fleet_rules.ruleset import parse_rules
from tests.collector.importing.books import COLUMNS, Books, row
from tests.collector.importing.test_nvidia_smi import HEADER as SMI_HEADER
from tests.collector.importing.test_nvidia_smi import log
from tests.cost.advice.test_bakeoffs import AIPERF, HEADER, SGLANG, VLLM, guidellm
from tests.cost.throughput.test_models import LLAMA_8B
from tests.fuzz.damage import PIECES, damaged_json, damaged_text, fuzz

TABLES = {
    "prices": "accelerator,price,per,from,until\nL4,0.8,device-hour,2026-01-01,2026-02-01\n"
    'H100-SXM,"1,234.5",host-hour,13/01/2026 10:00,\n',
    "capacity": "accelerator,count,from,term,price,purchase_price,life\n"
    "L4,8,2026-01-01,12 months,0.5,,\nH100-SXM,16,2026-01-31,,,25000,4 years\n",
    "racks": "rack;budget_watts\nr1;12,5 kW\nr2;40000\n",
    "sites": "site,pue,price_per_kwh\nams1,1.3,0.12\n",
    "hosts": "host,site,rack,team,resource_id,label_project\na,ams1,r1,ads,i-0aaa,atlas\n",
    "mappings": "if_label,if_value,set_label,set_value,from\nnamespace,ml,team,ads,\n"
    "team,*,cost_centre,cc-1,2026-07-01\n",
    "budgets": "team,label_project,monthly_budget\nads,,25000\n,atlas,20000\n",
    "sharing": "site,provider,accelerator,rule,team,weight\n,each,,spend,,\nams1,,L4,weights,a,2\n",
    "splits": "workload,team,percent\nchat,search,70\nchat,ads,30\n",
    "api_prices": "model,input_per_million,output_per_million\nllama,0.2,0.6\n",
    "catalogue": "name,memory_gb,tdp_watts,idle_watts,busy_watts,list_price\nX1,80,700,70,600,2\n",
}
TELEMETRY = "\n".join(
    [COLUMNS, *(row(t, n, power_watts=400.5, output_tokens=7) for t in (0, 60) for n in (0, 1))]
)
LOGS = [
    "#Date Time gpu pwr gtemp sm fb\n#YYYYMMDD HH:MM:SS Idx W C % MB\n"
    + "".join(f"20260301 00:00:{s}0 {n} 400 60 9{n} 100\n" for s in range(3) for n in (0, 1)),
    "timestamp,gpu,gfx_activity,socket_power,used_vram\n"
    + "".join(f"177232320{s},{n},5{n},400,N/A\n" for s in range(3) for n in (0, 1)),
    SMI_HEADER + log(rounds=2),
]
MIXTURE = LLAMA_8B | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
    "decoder_sparse_step": 1,
    "layer_types": ["full_attention", "mamba"],
    "quantization_config": {"quant_method": "awq", "bits": 4},
}
RULES = """\
shipped: true
disable: [WorkloadIdle]
rules:
  - &near
    name: Near
    kind: rack_power
    above: 89%
    for: 2m
    match: {site: [ams*]}
  - <<: *near
    name: Again
  - kind: low_utilization
    window: 1h
"""
RULE_TEST = """\
tests:
  - name: hot
    interval: 1m
    racks: {r1: 1000}
    hosts: [{host: a, rack: r1, series: {utilization: 5%x1h _x3 1%+2%x5, agent: upx5m down}}]
    expect: [{at: 10m, alerts: [{rule: RackNearBudget}]}]
"""
YAML_PIECES = [f"!!{tag} " for tag in ("int", "float", "bool", "timestamp", "binary", "set", "map")]
YAML_PIECES += ["&near ", "*near", "? ", "<<: ", "---\n", "!!omap ", '"\\UFFFFFFFF"', "%YAML 9\n"]


@contextlib.contextmanager
def saved(name, text):
    """Yield a file. Its reader may raise only an InputError, which must name it."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_text(text, errors="surrogatepass")
        try:
            yield path
        except InputError as error:
            assert name in str(error)  # noqa: PT017


def positive(*values):
    return all(0 < value < math.inf for value in values)


@fuzz
@given(
    st.sampled_from(list(TABLES)).flatmap(lambda n: st.tuples(st.just(n), damaged_text(TABLES[n])))
)
def test_tables(case):
    table, text = case
    with saved(f"{table}.csv", text) as path:
        assert positive(*load_tables(**{table: path}).racks.values())


@fuzz
@given(st.integers(0, 10**11), st.sampled_from([",.", ".,", " ,", "'."]), st.sampled_from(";\t|"))
def test_a_number_in_any_style_is_read_exactly(cents, marks, delimiter):
    cell = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    with saved("t.csv", f"a{delimiter}b\nx{delimiter}{cell}\n") as path:
        (record,) = read_rows(path, [Column("a"), Column("b", "number")], [])
        value = record.number("b")
    assert value == cents / 100


@fuzz
@given(damaged_text(TELEMETRY) | st.sampled_from(LOGS).flatmap(damaged_text))
def test_telemetry(text):
    with saved("rows.csv", "") as path:
        books = Books(path.parent)
        with contextlib.closing(books.ledger):
            books.take(text, host="a", accelerator="L4")
            assert all(0 <= amount < math.inf for amount in books.total().values())


@fuzz
@given(
    st.tuples(st.just("b.json"), damaged_json([VLLM, SGLANG, AIPERF, guidellm()]).map(json.dumps))
    | st.tuples(st.just("b.json"), damaged_text(json.dumps(VLLM)))
    | st.tuples(st.just("b.csv"), damaged_text(f"{HEADER}\nm,L4,1,8,900.5,1000,250\n"))
)
def test_bakeoffs(case):
    with saved(*case) as path:
        for run in read_runs(path, Stated(None, "L4", 1), load_catalogue(None, []), []):
            assert positive(run.chips, run.output_per_second, run.input_tokens, run.output_tokens)
            assert run.model.encode()


@fuzz
@given(damaged_json(MIXTURE).map(json.dumps) | damaged_text(json.dumps(LLAMA_8B)))
def test_config_json(text):
    with saved("config.json", text) as path:
        shape = read_config(path)
        assert positive(shape.active_params_b, shape.layers, shape.kv_values_per_token)
        assert shape.active_params_b <= shape.params_b


@fuzz
@given(damaged_text(RULES, YAML_PIECES * 4))
def test_rules(text):
    with saved("rules.yaml", ""):
        assert all(rule.name for rule in parse_rules(text, "rules.yaml").rules)


@fuzz
@given(damaged_text(RULE_TEST, YAML_PIECES))
def test_rule_tests(text):
    with saved("cases.yaml", text) as path:
        assert all(case.expect for case in load_suite(path).tests)


@pytest.mark.parametrize("text", LOGS)
def test_the_undamaged_logs_are_read(tmp_path, text):
    with contextlib.closing((books := Books(tmp_path)).ledger):
        books.take(text, host="a", accelerator="L4")
        assert books.total()["busy_s"] > 0


def test_the_undamaged_files_are_read(tmp_path):
    for table, text in TABLES.items():
        (tmp_path / table).write_text(text)
    assert load_tables(**{table: tmp_path / table for table in TABLES}).racks["", "r1"] == 12500
    assert {"Near", "Again"} < {rule.name for rule in parse_rules(RULES, "").rules}
    (tmp_path / "cases.yaml").write_text(RULE_TEST)
    assert load_suite(tmp_path / "cases.yaml").tests[0].name == "hot"


@fuzz
@given(
    st.sampled_from(["1h30m", "89%", "512MiB", "2026-03-01T12:00Z", "2026-03", "Etc/UTC"]).flatmap(
        damaged_text
    )
    | st.tuples(st.sampled_from(PIECES), st.sampled_from(["", "d", "%", "GB"])).map("".join)
    | st.floats()
    | st.sampled_from([10**400, True])
)
def test_units(value):
    for parse in (units.parse_duration, units.parse_fraction, units.parse_size):
        with contextlib.suppress(InputError):
            assert 0 <= float(parse(value)) < math.inf
    with contextlib.suppress(InputError):
        assert units.format_duration(units.parse_duration(value))
    with contextlib.suppress(InputError):
        assert units.format_time(0, units.parse_zone(str(value)))
    for zone in map(ZoneInfo, ("Pacific/Kiritimati", "America/Adak")):
        with contextlib.suppress(InputError):
            assert units.format_time(units.parse_time(str(value), now=1.8e9, zone=zone), zone)
