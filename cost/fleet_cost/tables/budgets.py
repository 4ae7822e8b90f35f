"""budgets.csv and api_prices.csv: what spend is compared with."""

from pathlib import Path

from msgspec import Struct

from fleet_cost.sheets import Column
from fleet_cost.tables.reading import Reading, Register

_BUDGETS = (
    Column("team", required=True),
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


def read_budgets(path: Path | None, reading: Reading) -> dict[str, float]:
    """Return each team's budget for a month."""
    register: Register[str, float] = Register("the team's budget")
    spellings: dict[str, str] = {}
    for row in reading.rows(path, _BUDGETS):
        team = row.need("team", row.text)
        if "*" in team:
            raise row.fault("team", "is a pattern; a budget is one team's, so write a row for each")
        team = spellings.setdefault(team.casefold(), team)
        register.add(row, team, row.need("monthly_budget", row.number))
    return register.values()


def read_api_prices(path: Path | None, reading: Reading) -> dict[str, ApiPrice]:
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
