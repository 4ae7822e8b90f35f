"""Input past a stated limit is refused by name, and what users really bring is not."""

import gzip
import json

import pytest

from fleet_collector.app.rule_tests import load_suite
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.sacct import Accounting
from fleet_core.errors import InputError
from fleet_core.slurm import expand
from fleet_cost.tables import load_tables
from fleet_rules.ruleset import parse_rules
from tests.collector.jobs.test_sacct import HEADER, as_json, row
from tests.support.processes import fleetctl


def doubling(first, uses):
    """Return YAML in which each of 40 lines uses the line before it twice."""
    lines = [f"a{n}: &a{n} {uses.format(f'*a{n - 1}')}" for n in range(1, 40)]
    return "\n".join([f"a0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (doubling("[x]", "[{0}, {0}]"), "line 16: over 100,000 keys and values"),
        (doubling("{k: v}", "{{<<: [{0}, {0}]}}"), "line 15: over 100,000 keys and values"),
        (f"a: &a {'x' * 10**5}\nb: [{'*a,' * 100}]", "line 2: over 100,000 keys and values"),
        ("rules: &a [*a]", r"line 1: \*a is used inside"),
        ("rules: &a {<<: *a}", r"line 1: \*a is used inside"),
        ("rules: " + "[" * 5000, "line 1: it is nested over 50 levels"),
    ],
    ids=["aliases", "merge keys", "long text", "loop", "merged loop", "nesting"],
)
def test_yaml_that_stands_for_too_much_is_refused(text, cause):
    with pytest.raises(InputError, match=f"^rules.yaml: {cause}"):
        parse_rules(text, "rules.yaml")


def test_a_rule_may_be_repeated_for_many_racks():
    first = "- &near {name: R, kind: rack_power, above: 89%, for: 2m, severity: critical}\n"
    rest = "".join(f"- {{<<: *near, name: R{n}, match: {{rack: [r{n}]}}}}\n" for n in range(200))
    assert len(parse_rules(f"shipped: false\nrules:\n{first}{rest}", "").rules) == 201


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("collector.toml", "a = " + "[" * 5000, "nested too deeply"),
        ("collector.toml", "a = " + "9" * 5000, "not valid TOML"),
        ("collector.toml", "a" + ".b" * 20_000 + " = 1", "over 100 dotted parts"),
        ("prices.csv", ",".join(f"c{n}" for n in range(50_000)), "over 5,000 columns"),
        ("rules.yaml", "rules:\n" + "- kind: xid\n" * 1_700_000, "over 4 MiB"),
    ],
    ids=["brackets", "digits", "dotted key", "columns", "rules"],
)
def test_an_outsized_file_ends_a_command_with_one_line(tmp_path, name, text, cause):
    key = {"prices.csv": "prices", "rules.yaml": "rules"}.get(name, "")
    (config := tmp_path / "collector.toml").write_text(f'state_dir = "s"\n{key} = "{name}"\n')
    (tmp_path / name).write_text(text)
    said = fleetctl("import", config, "--config", config, status=2).stderr
    assert f"{name}: " in said
    assert cause in said
    assert len(said) < 400


def test_a_table_is_limited_by_its_size_before_it_is_read(tmp_path):
    with (path := tmp_path / "hosts.csv").open("w") as file:
        file.write("host,team\n" + "a,b\n" * 100_000)
        file.truncate(65 * 2**20)
    with pytest.raises(InputError, match=r"hosts\.csv: it is over 64 MiB"):
        load_tables(hosts=path)


@pytest.mark.parametrize("start", ["host,team\na,", f"{HEADER}\n1|", "time,host,device\n1,"])
def test_an_endless_line_in_a_small_gzip_is_refused(tmp_path, start):
    packed = gzip.compress(start.encode()) + gzip.compress(b"x" * 2**20) * 2000
    (path := tmp_path / "a.gz").write_bytes(packed)
    (config := tmp_path / "collector.toml").write_text(
        'state_dir = "s"\n' + 'hosts = "a.gz"' * start.startswith("host")
    )
    said = fleetctl("import", path, "--accelerator", "L4", "--config", config, status=2).stderr
    assert "a line is over 4 MiB" in said


def test_the_json_of_sacct_may_be_one_long_line(tmp_path):
    document = json.loads(as_json(wrapped=True)) | {"meta": "x" * 5 * 2**20}
    (path := tmp_path / "jobs.json").write_text(json.dumps(document))
    assert len(Accounting(path, "jobs.json", Options(), 2**32).runs) == 3


@pytest.mark.parametrize(
    ("nodes", "hours", "cause"),
    [
        ("n[0-100000]", 1, "names over 100,000 nodes"),
        ("n[1-999999]-[1-999999]", 1, "names over 100,000 nodes"),
        ("n" + "[1]" * 9, 1, "too long for a node's name"),
        ("n" * 300 + "[1-9]", 1, "too long for a node's name"),
        ("n[1-10000]", 10_001, "over 100,000,000 node-hours"),
    ],
)
def test_a_job_on_too_many_nodes_is_refused_and_not_cut_short(tmp_path, nodes, hours, cause):
    (path := tmp_path / "jobs.txt").write_text(f"{HEADER}\n{row(1, 0, hours, nodes=nodes)}")
    with pytest.raises(InputError, match=f"jobs.txt: line 2: .*{cause}"):
        Accounting(path, "jobs.txt", Options(), 2**32)


def test_the_largest_list_of_nodes_is_whole():
    assert len(set(expand("a[1-99999],b"))) == 100_000


def test_a_rule_test_of_too_many_samples_is_refused(tmp_path):
    hosts = ", ".join(f"{{host: h{n}}}" for n in range(30))
    (path := tmp_path / "t.yaml").write_text(
        f"tests: [{{name: a, hosts: [{hosts}], expect: [{{at: 60d}}]}}]"
    )
    with pytest.raises(InputError, match="over 2,000,000 samples"):
        load_suite(path)
