"""Reading rules.yaml."""

import pytest

from fleet_core.errors import InputError
from fleet_rules.ruleset import load_rules, parse_rules, shipped_text

EXAMPLE = """\
# rules.yaml; other kinds include low_utilization and cheaper_accelerator
rules:
  - name: RackNearBudget
    kind: rack_power
    above: 89%
    for: 2m
    severity: critical
"""


def rule(keys):
    return f"rules:\n  - kind: heartbeat\n  - {keys}\n"


def test_a_short_file_needs_no_other_key():
    source = EXAMPLE + "  - {kind: low_utilization, below: 30%, window: 1h}\n"
    rack, low = parse_rules(source, "rules.yaml").rules
    assert (rack.above, rack.for_, rack.severity, rack.delivery) == (0.89, 120, "critical", "page")
    assert (low.name, low.below, low.window) == ("low_utilization", 0.3, 3600)
    assert low.delivery == "digest"


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.encode("utf-8-sig"),
        EXAMPLE.replace("\n", "\r\n").encode(),
        EXAMPLE.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        f"---\n{EXAMPLE}...\n".encode(),
        EXAMPLE.replace("89%", '"89 %"').replace("2m", "120").encode(),
        EXAMPLE.replace("89%", "0.89").replace("critical", "Critical").encode(),
        (EXAMPLE + "    match:\ninhibit:\n").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "rules.yaml").write_bytes(saved)
    assert load_rules(tmp_path / "rules.yaml").rules == parse_rules(EXAMPLE, "rules.yaml").rules


def test_another_encoding_is_read_only_when_it_is_named(tmp_path):
    (tmp_path / "rules.yaml").write_text(EXAMPLE, "utf-16")
    with pytest.raises(InputError, match=r"line 1 is not UTF-8.*`encoding` key"):
        load_rules(tmp_path / "rules.yaml")
    assert load_rules(tmp_path / "rules.yaml", "utf-16").rules == parse_rules(EXAMPLE, "").rules


def test_shipped_rules_can_be_replaced_by_name_or_left_out():
    rules = parse_rules(f"shipped: true\ndisable: [Heartbeat]\n{EXAMPLE}", "rules.yaml").rules
    by_name = {each.name: each for each in rules}
    assert set(by_name) == {each.name for each in load_rules(None).rules} - {"Heartbeat"}
    assert by_name["RackNearBudget"].above == 0.89


def test_anchors_share_settings_between_rules():
    source = "rules:\n  - &a {name: A, kind: rack_power, for: 1m}\n  - {<<: *a, name: B}\n"
    assert [(r.name, r.for_) for r in parse_rules(source, "x").rules] == [("A", 60), ("B", 60)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "should start with `rules:`"),
        ("- kind: heartbeat", "should start with `rules:`"),
        ("rule: []", "line 1: rule: unknown key; did you mean rules?"),
        ("rules:\n\t- kind: heartbeat", "line 2: not valid YAML: there is a tab"),
        ("rules: [a]", "rule 1 is not a set of keys"),
        ("rules: []\n---\nrules: []", "several YAML documents"),
        ("rules: &a [*a]", "is used inside what it stands for"),
        (EXAMPLE + "    above: 80%\n", "line 8: not valid YAML: above is set twice"),
        (EXAMPLE.replace("89%", "89"), "line 5: rule RackNearBudget: above: '89' is above 1"),
        (EXAMPLE.replace("above", "abov"), "line 5: .*did you mean above?"),
        (EXAMPLE.replace("2m", "2 mins"), "line 6: .*for: '2 mins' is not a duration"),
        (EXAMPLE.replace("critical", "high"), "line 7: .*'info', 'warning' or 'critical'"),
        (rule("kind: rackpower"), "line 3: .*did you mean rack_power?"),
        (EXAMPLE.replace("89%", ""), "line 5: .*above: .*not a percentage"),
        (rule("{kind: rack_power, match: {rack: }}"), "match.rack"),
        (rule("name: A"), "line 3: the rule needs a `kind`"),
        (rule("kind: heartbeat"), "line 3: two rules are named heartbeat"),
        (rule("{kind: rack_power, match: {host: a}}"), "no label 'host' here"),
        (rule("{kind: rack_power, match: {rack: *1}}"), "starts with . in quotes"),
        (rule("{kind: rack_power, match: {rack: []}}"), "at least 1 item"),
        (rule("{kind: rack_power, labels: {severity: x}}"), "labels: .*severity"),
        (rule("{kind: rack_power, labels: {'a b': x}}"), "labels: .*letters"),
        (rule("{kind: rack_power, runbook: wiki/page}"), "runbook: write an address"),
        (rule("{kind: threshold, metric: temperature, above: 1}"), "temperature_celsius"),
        (rule("{kind: threshold, metric: utilization}"), "either `above` or `below`"),
        (rule("{kind: threshold, metric: utilization, below: 30}"), "write 30%"),
        (rule("{kind: threshold, metric: power_watts, above: 90%}"), "not a fraction"),
        (rule("{kind: threshold, metric: power_watts, above: nan}"), "finite"),
        (rule("{kind: hardware_error, for: 1m}"), "for: "),
        (rule("{kind: latency_target}"), "above: Field required"),
        ("shipped: true\ndisable: [Hartbeat]", "did you mean Heartbeat?"),
        ("disable: [Heartbeat]", "needs `shipped: true`"),
        ("inhibit: [{source: {rul: a}, target: {rule: b}}]", "did you mean rule?"),
    ],
)
def test_a_fault_is_named_with_its_place_and_fix(source, message):
    with pytest.raises(InputError, match=f"^rules.yaml: .*{message}"):
        parse_rules(source, "rules.yaml")


def test_a_file_that_drops_shipped_rules_without_saying_so_gets_a_warning():
    warning = parse_rules("rules: [{kind: heartbeat}]", "f").warning("f")
    assert warning.startswith("f replaces the shipped rules, which turns off WorkloadIdle, ")
    assert "no rule notices a silent agent; add `shipped: true`" in warning
    renamed = parse_rules(shipped_text().replace("name: AgentSilent", "name: Quiet"), "f")
    assert "which turns off AgentSilent; add" in renamed.warning("f")
    for source in (
        shipped_text(),
        "shipped: false\nrules: []",
        "shipped: true\ndisable: [RackDark]",
    ):
        assert parse_rules(source, "f").warning("f") == ""
