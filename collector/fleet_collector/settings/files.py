"""[[files]] of collector.toml."""

from pydantic import Field

from fleet_core.settings import ConfigPath, Encoding, Section
from fleet_cost.sheets.layout import DateOrder


class FileSettings(Section):
    """How one of the tables, or the rules file, is written."""

    path: ConfigPath = Field(description="The file, as its own key names it.")
    encoding: Encoding = Field("", description="Default: the `encoding` above.")
    date_order: DateOrder | None = Field(None, description="Of dates like 05/06/2026.")
    columns: dict[str, str] = Field(
        {}, description='What its headings mean, as in `{ "GPU type" = "accelerator" }`.'
    )
