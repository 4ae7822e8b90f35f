"""The docs that alerts link to, and that list the keys of each kind."""

import re

import pytest

from fleet_rules.metrics import METRICS
from fleet_rules.registry import KINDS
from fleet_rules.rule import Rule
from fleet_rules.ruleset import RuleOptions, load_rules, parse_rules
from tests.support.processes import REPO

ALERTS = (REPO / "docs/alerts.md").read_text()
KINDS_PAGE = (REPO / "docs/rule-kinds.md").read_text()


def sections(page):
    return dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", page, re.M | re.S))


def keys(model):
    return {field.alias or name for name, field in model.model_fields.items()}


def missing(names, text):
    return sorted(name for name in names if f"`{name}`" not in text)


def test_the_runbook_has_the_anchor_of_every_kind():
    assert set(sections((REPO / "docs/runbook.md").read_text())) == set(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_every_key_of_a_kind_is_documented(kind):
    assert missing(keys(KINDS[kind]) - keys(Rule), sections(KINDS_PAGE)[kind]) == []


def test_the_common_keys_the_metrics_and_the_shipped_rules_are_documented():
    shipped = [rule.name for rule in load_rules(None).rules]
    assert missing([*keys(Rule), *keys(RuleOptions), *shipped], ALERTS) == []
    assert missing(METRICS, KINDS_PAGE) == []


def test_each_kind_links_to_a_dashboard_that_exists():
    uids = {
        uid
        for path in (REPO / "dashboards").rglob("*.json")
        for uid in re.findall(r'"uid": "(fleet-\w+)"', path.read_text())
    }
    assert {kind.dashboard for kind in KINDS.values()} <= uids


def test_the_examples_load():
    examples = re.findall(r"```yaml\n(.*?)```", ALERTS + KINDS_PAGE, re.S)
    assert examples
    for example in examples:
        parse_rules(example, "the example")
