"""The one reader of the CSV files that users write, however a spreadsheet saved them."""

from fleet_cost.sheets.header import Column
from fleet_cost.sheets.layout import PLAIN, Layout
from fleet_cost.sheets.row import Row, read_rows
from fleet_cost.sheets.sheet import Sheet

__all__ = ["PLAIN", "Column", "Layout", "Row", "Sheet", "read_rows"]
