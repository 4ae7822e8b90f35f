"""Printing tables and JSON. Users' text is printed as text, never as markup or control codes."""

import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Column, Table
from rich.text import Text

from fleet_core.text import printable

_LONGEST_WORD = 30


def console() -> Console:
    """Return a console on stdout, 100 columns wide where there is no terminal."""
    width = shutil.get_terminal_size((100, 24)).columns
    return Console(width=width, markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    """Return text that is safe to print."""
    return Text(printable(text), style)


class _FittedTable(Table):
    """A table that leaves out its lesser columns before it would break a word in two."""

    heading = ""  # a title would wrap at the table's own width
    optional: Sequence[Column] = ()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        needs = {id(column): _least_width(column) for column in self.columns}
        spare = options.max_width + 2 - sum(need + 2 for need in needs.values())
        left_out = []
        for column in reversed(self.optional):
            if spare < 0:
                spare += needs[id(column)] + 2
                self.columns = [each for each in self.columns if each is not column]
                left_out.append(" ".join(str(column.header).split()))
        # The columns that want least are served first, and the rest share what is left equally.
        waiting = sorted(
            self.columns, key=lambda each: needs[id(each)] - _widest(each, str.splitlines)
        )
        while waiting and spare >= 0:
            share, column = spare // len(waiting), waiting.pop()
            column.width = min(_widest(column, str.splitlines), needs[id(column)] + share)
            spare -= column.width - needs[id(column)]
        for number, column in enumerate(self.columns):
            column._index = number
        if self.heading:
            yield plain(self.heading, "bold")
        yield from super().__rich_console__(console, options)
        if left_out:
            yield plain(f"A wider terminal also shows: {', '.join(reversed(left_out))}.", "dim")


def _widest(column: Column, pieces: Callable[[str], list[str]]) -> int:
    texts = (str(cell) for cell in (column.header, *column.cells))
    return max((cell_len(piece) for text in texts for piece in pieces(text)), default=1)


def _least_width(column: Column) -> int:
    if column.no_wrap:
        return _widest(column, str.splitlines)
    return min(_LONGEST_WORD, _widest(column, str.split))


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], title: str = "") -> Table:
    """Return a table.

    A header that starts with '>' makes a right-aligned column, never cut. One that ends with '?'
    makes a column that gives way in a narrow terminal, the last of them first.
    """
    result = _FittedTable(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    result.heading = title
    for header in headers:
        name = header.removeprefix(">").removesuffix("?")
        if header.startswith(">"):
            result.add_column(name, justify="right", no_wrap=True)
        else:
            result.add_column(name, overflow="fold")
    result.optional = [c for c, h in zip(result.columns, headers, strict=True) if h.endswith("?")]
    for row in rows:
        result.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def labelled(lines: Iterable[tuple[str, str]]) -> Table:
    """Return indented lines that wrap beside their labels."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in lines:
        grid.add_row(plain(f"  {label}"), plain(text))
    return grid


def warn(warnings: Iterable[str]) -> None:
    """Print each warning on stderr."""
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def print_json(data: Any) -> None:
    """Print dicts, lists, dataclasses or Structs as JSON."""
    sys.stdout.write(msgspec.json.format(msgspec.json.encode(data)).decode() + "\n")
