"""sharing.csv and splits.csv: who pays for idle capacity, and for a workload that teams share."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fleet_core.labels import POOLED, Labels
from fleet_cost.sharing import EACH, Method, Share, Sharing, SharingRule
from fleet_cost.sheets import Column, Row
from fleet_cost.tables.places import provider_of
from fleet_cost.tables.reading import Register, TableLoader

_METHODS: dict[Method, tuple[str, ...]] = {
    "spend": ("by spend", "cost"),
    "gpu-hours": ("by gpu-hours", "device-hours", "hours"),
    "weights": ("fixed weights", "fixed", "weight"),
    "central": ("kept central",),
}
_RULES = (
    *map(Column, (*POOLED, "team")),
    Column("rule", required=True),
    Column("weight", "number", units={"%": 1}),
)
_SPLITS = (
    Column("workload", required=True),
    Column("team"),
    Column("percent", "number", required=True, aliases=("percentage", "share"), units={"%": 1}),
)
# Three thirds may be written as 33.33 each.
_PERCENT_SLACK = 0.05

_Stated = list[tuple[Row, Share]]


def read_sharing(rules: Path | None, splits: Path | None, reading: TableLoader) -> Sharing:
    """Return both tables."""
    return Sharing(_read_rules(rules, reading), _read_splits(splits, reading))


def _read_rules(path: Path | None, reading: TableLoader) -> tuple[SharingRule, ...]:
    register: Register[str, Method] = Register("the pool's rule")
    rules: dict[str, SharingRule] = {}
    weights: dict[str, _Stated] = defaultdict(list)
    for row, labels in reading.labelled_rows(path, _RULES):
        each = [name for name in POOLED if row.text(name).casefold() == EACH]
        chip = EACH if "accelerator" in each else _accelerator(row, reading)
        rule = SharingRule(
            site=EACH if "site" in each else row.scope("site"),
            provider=provider_of(row.scope("provider")),
            accelerator=chip,
            family=chip not in ("", EACH) and not reading.catalogue.find(chip),
            method=row.need("rule", partial(row.choice, choices=_METHODS)),
        )
        register.add(row, key := str(rule.scope).casefold(), rule.method)
        rules.setdefault(key, rule)
        if rule.method == "weights":
            weights[key].append((row, _share(row, labels, "weight")))
        elif labels or row.text("team") or row.number("weight") is not None:
            raise row.error("only the rule weights has a payer and a weight; correct either")
    return tuple(replace(rule, shares=_shares(weights[key])) for key, rule in rules.items())


def _accelerator(row: Row, reading: TableLoader) -> str:
    """Return the catalogue's name, without adding a family to the terms that price devices."""
    if chip := reading.catalogue.find(name := row.scope("accelerator")):
        return chip.name
    if name and not reading.catalogue.variants(name):
        row.warn(f"{name!r} is not in the catalogue{reading.catalogue.hint(name)}")
    return name


def _read_splits(path: Path | None, reading: TableLoader) -> dict[str, tuple[Share, ...]]:
    stated: dict[str, _Stated] = defaultdict(list)
    for row, labels in reading.labelled_rows(path, _SPLITS):
        workload = row.need("workload", row.scope).casefold()
        stated[workload].append((row, _share(row, labels, "percent")))
    for rows in stated.values():
        if abs((whole := sum(share.weight for _, share in rows)) - 100) > _PERCENT_SLACK:
            last = rows[-1][0]
            raise last.error(
                f"the percentages of {last.text('workload')} add up to {whole:g}; make them 100"
            )
    return {workload: _shares(rows) for workload, rows in stated.items()}


def _share(row: Row, labels: Labels, column: str) -> Share:
    payer = (("team", team), *labels) if (team := row.text("team")) else labels
    if not payer:
        raise row.fault("team", "has no value; fill it in, or a column such as label_cost_centre")
    return Share(payer, row.need(column, lambda name: row.number(name, high=1e12)))


def _shares(rows: _Stated) -> tuple[Share, ...]:
    lines: dict[str, int] = {}
    for row, share in rows:
        if (line := lines.setdefault(str(share.payer).casefold(), row.line)) != row.line:
            raise row.error(f"names the same payer as line {line}; keep one")
    if rows and not any(share.weight for _, share in rows):
        raise rows[-1][0].error("all of this pool's weights are 0; raise one, or use central")
    return tuple(share for _, share in rows if share.weight)
