"""budgets.csv and api_prices.csv: what spend is compared with."""

from pathlib import Path

from msgspec import Struct

from fleet_core.labels import Labels, dimension_key
from fleet_cost.sheets import Column
from fleet_cost.tables.reading import Register, TableLoader

_BUDGETS = (
    Column("team"),
    Column("monthly_budget", "money", True, ("budget", "monthly"), {"/month": 1, "/mo": 1}),
)
_API_PRICES = (
    Column("model", required=True),
    Column("input_per_million", "money", required=True, aliases=("input_per_million_tokens",)),
    Column("output_per_million", "money", required=True, aliases=("output_per_million_tokens",)),
    Column("name", aliases=("provider",)),
)


class ApiPrice(Struct, frozen=True):
    """What a hosted API charges for a million tokens."""

    input_per_million: float
    output_per_million: float
    name: str = ""


def read_budgets(path: Path | None, reading: TableLoader) -> dict[Labels, float]:
    """Return budgets for a month, by the values that the spend must all have."""
    register: Register[Labels, float] = Register("the budget")
    spellings: dict[str, Labels] = {}
    for row, labels in reading.labelled_rows(path, _BUDGETS, dimension_key):
        scope = dict(labels) | ({"team": team} if (team := row.text("team")) else {})
        if not scope:
            raise row.fault("team", "has no value; fill it in, or a column such as label_project")
        if pattern := next((key for key, value in scope.items() if "*" in value), None):
            raise row.error(
                f"{pattern} {scope[pattern]!r} is a pattern; a budget is one {pattern}'s, "
                "so write a row for each"
            )
        key = tuple(sorted(scope.items()))
        register.add(
            row,
            spellings.setdefault(str(key).casefold(), key),
            row.need("monthly_budget", row.number),
        )
    return register.values()


def read_api_prices(path: Path | None, reading: TableLoader) -> dict[str, ApiPrice]:
    """Return hosted prices by casefolded model. The row `*` is for any other model."""
    register: Register[str, ApiPrice] = Register("the model's price")
    for row in reading.rows(path, _API_PRICES):
        row.need("model", row.text)
        price = ApiPrice(
            row.need("input_per_million", row.number),
            row.need("output_per_million", row.number),
            row.text("name"),
        )
        register.add(row, row.scope("model").casefold() or "*", price)
    return register.values()
