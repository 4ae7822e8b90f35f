"""The configured rules, held against the labels that exist."""

from fleet_collector.ledger import labels
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.labels import check_dimensions
from fleet_cost.tables import Tables
from fleet_rules.ruleset import RuleSet, load_rules


def checked_rules(settings: CollectorSettings, tables: Tables, ledger: Ledger) -> RuleSet:
    """Return the rules. Raises InputError if they, or a route, name an unknown label."""
    ruleset = load_rules(settings.rules, settings.rules_encoding)
    known = labels.known(ledger, tables.label_keys)
    ruleset.check_known(known, settings.rules)
    for number, receiver in enumerate(settings.notify, 1):
        check_dimensions(receiver.match, ruleset.alert_labels(known), f"notify[{number}].match")
    return ruleset


def known_labels(settings: CollectorSettings) -> list[str]:
    """Return every dimension, for a command that has no ledger open."""
    with Ledger.read(settings.state_dir) as ledger:
        return labels.known(ledger, settings.tables().label_keys)
