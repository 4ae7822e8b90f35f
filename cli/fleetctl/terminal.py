"""Printing tables and JSON. Users' text is printed as text, never as markup or control codes."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fleet_core.text import printable


def console() -> Console:
    """Return a console on stdout, 100 columns wide where there is no terminal."""
    width = shutil.get_terminal_size((100, 24)).columns
    return Console(width=width, markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    """Return text that is safe to print."""
    return Text(printable(text), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """Return a table. A header that starts with '>' makes a right-aligned column, never cut."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        if header.startswith(">"):
            result.add_column(header[1:], justify="right", no_wrap=True)
        else:
            result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def labelled(lines: Iterable[tuple[str, str]]) -> Table:
    """Return indented lines that wrap beside their labels."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    for label, text in lines:
        grid.add_row(plain(f"  {label}"), plain(text))
    return grid


def print_json(data: Any) -> None:
    """Print dicts, lists, dataclasses or Structs as JSON."""
    sys.stdout.write(msgspec.json.format(msgspec.json.encode(data)).decode() + "\n")
