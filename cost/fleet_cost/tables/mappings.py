"""mappings.csv: labels that follow from others, such as a team's cost centre."""

from graphlib import CycleError
from pathlib import Path

from fleet_core.errors import InputError
from fleet_core.labels import BUILT_IN, dimension_key
from fleet_cost.accounts import ANY, derivation_order
from fleet_cost.sheets import Column, Row
from fleet_cost.tables.reading import FROM, UNTIL, Register, TableLoader, read_dates
from fleet_cost.terms import Derivation

_NAMES = ("if_label", "if_value", "set_label", "set_value")
_COLUMNS = (*(Column(name, required=True) for name in _NAMES), FROM, UNTIL)


def read_mappings(path: Path | None, reading: TableLoader) -> tuple[Derivation, ...]:
    """Return the mapping table, which has no cycle."""
    register: Register[tuple[str, str, str], str] = Register("the same label")
    mappings = []
    lines: dict[tuple[str, str], Row] = {}
    for row in reading.rows(path, _COLUMNS):
        source, target, dates = _key(row, "if_label"), _key(row, "set_label"), read_dates(row)
        if source == "plan":
            raise row.fault("if_label", "is known only after pricing; map from something else")
        if target in BUILT_IN and target != "team":
            raise row.fault("set_label", "is built in; a mapping sets the team or a label")
        row.need("if_value", row.text)
        named = reading.accelerator(row, "if_value") if source == "accelerator" else None
        value, result = named or row.scope("if_value") or ANY, row.need("set_value", row.text)
        if register.add(row, (source, value.casefold(), target), result, dates):
            lines.setdefault((source, target), row)
            mappings.append(
                Derivation(
                    since=dates.since,
                    until=dates.until,
                    if_label=source,
                    if_value=value,
                    set_label=target,
                    set_value=result,
                )
            )
    register.check_dates(reading)
    try:
        derivation_order(mappings)
    except CycleError as error:
        cycle = error.args[1]
        raise lines[cycle[0], cycle[1]].error(
            f"the labels derive each other in a cycle ({' to '.join(cycle)}); remove one step"
        ) from None
    reading.label_keys.update(key for pair in lines for key in pair)
    return tuple(mappings)


def _key(row: Row, name: str) -> str:
    text = row.need(name, row.text)
    try:
        return dimension_key(text)
    except InputError as error:
        raise row.error(f"{name}: {error}") from None
