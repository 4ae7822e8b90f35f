"""Finding a table's header, and which column is which."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from fleet_core.errors import InputError, suggest
from fleet_core.labels import label_key, spell_key
from fleet_cost.sheets.layout import Layout
from fleet_cost.sheets.numbers import is_currency

_DELIMITERS = ",;\t|"
_BRACKETED = re.compile(r"(.*?)\s*[(\[]([^()\[\]]*)[)\]]\s*")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_TYPO_LIKENESS = 0.84
_SWAP_LIKENESS = 0.7  # for the same letters in another order
_LONGEST_HEADING = 500
_MAX_COLUMNS = 5000
# Of two headings for one column, that with the lower rank is read. Tools' names follow these.
_MAPPED, _OWN_NAME, _ALIAS = range(3)

Records = Iterable[tuple[int, list[str]]]


@dataclass(frozen=True)
class Column:
    """A column that a table may have. A name such as 'label_*' stands for any with that start."""

    name: str
    kind: Literal["text", "number", "money", "date"] = "text"
    required: bool = False
    aliases: tuple[str, ...] = ()
    # The units that a cell or the header may state, in lower case, each with its factor.
    units: Mapping[str, float] = field(default_factory=dict)
    tool_names: tuple[str, ...] = ()  # what other programs call it; the first that a file has wins
    stand_in: str = ""  # the option that makes a required column needless
    near_misses: bool = True  # whether a heading much like its name is refused as a slip
    key: Callable[[str], str] = label_key  # checks what stands for the star
    signed: bool = False  # whether a number may be negative


class _Meaning(NamedTuple):
    rank: int
    name: str
    unit: str


@dataclass(frozen=True)
class Header:
    """Where a file keeps its columns."""

    line: int
    delimiter: str
    cells: list[str]
    places: dict[str, int]  # in a record that `unfold` yields
    units: dict[str, str]  # as in 'price (EUR)'
    ignored: list[str]
    # In a wide file, what each group of headings says (such as its device), and their places.
    groups: dict[tuple[str, ...], list[int | None]]

    @property
    def width(self) -> int:
        """The number of columns, without unnamed ones at the end."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def added(self) -> int:
        """The number of cells that `unfold` puts in front of a record."""
        return next((len(said) + len(places) for said, places in self.groups.items()), 0)

    def unfold(self, records: Records) -> Iterator[tuple[int, list[str]]]:
        """Return the records; of a wide file, one for each group of cells that is not empty."""
        return self._unfolded(records) if self.groups else iter(records)

    def _unfolded(self, records: Records) -> Iterator[tuple[int, list[str]]]:
        kept = max(self.places.values()) - self.added + 1
        for line, cells in records:
            padded = cells + [""] * (len(self.cells) - len(cells))
            for said, places in self.groups.items():
                values = ["" if place is None else padded[place] for place in places]
                if any(map(str.strip, values)):
                    yield line, [*said, *values, *padded[:kept]]


def find_header(lines: Sequence[str], columns: Sequence[Column], layout: Layout) -> Header:
    """Return the header among a file's first lines. Errors start with the line, if there is one."""
    vocabulary = _Vocabulary(columns, layout)
    required = {column.name for column in columns if column.required}
    best: tuple[int, str, list[str]] | None = None
    most = (0, 0, 0)
    for number, line in enumerate(lines, 1):
        if line.startswith("#"):
            continue
        for delimiter in _DELIMITERS:
            cells = _split(line, delimiter)
            if len(cells) > _MAX_COLUMNS:
                raise InputError(f"line {number}: over {_MAX_COLUMNS:,} columns; split the file")
            found = {known.name for cell in set(cells) if (known := vocabulary.meaning(cell))}
            if (score := (len(found & required), len(found), bool(found and cells[1:]))) > most:
                best, most = (number, delimiter, cells), score
        if most[0] == len(required) and most[1] > 1:
            break
    if best is None:
        cause = "has no header" if any(map(str.strip, lines)) else "is empty"
        names = [column.name for column in columns if column.required] or [columns[0].name]
        first = next(
            (row for line in lines for d in _DELIMITERS if (row := _split(line, d))[1:]), []
        )
        heading = likeliest(next(each for each in columns if each.name == names[0]), first)
        raise InputError(
            f"{cause}; start it with a line of column names, such as {','.join(names)}, "
            f"or, if it has other names, {layout.how_to_map(heading, names[0])}"
        )
    try:
        return _assign(*best, vocabulary)
    except InputError as error:
        raise InputError(f"line {best[0]}: {error}") from None


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _parts(cell: str) -> tuple[str, str]:
    """Return a heading's name in snake case, and the unit in its brackets."""
    match = _BRACKETED.fullmatch(" ".join(cell.split()))
    name, unit = match.groups() if match else (cell, "")
    return spell_key(name), unit.strip()


def _pattern(heading: str) -> re.Pattern[str]:
    pieces = _PLACEHOLDER.split(" ".join(heading.split()))
    if len(pieces) > 5:
        raise InputError(f"{heading!r} has more than two names in braces; keep two")
    text = "(.+?)".join(map(re.escape, pieces[::2]))
    return re.compile(rf"{text}(?: ?[(\[][^()\[\]]*[)\]])?", re.IGNORECASE)


class _Vocabulary:
    """What headings mean, by a table's own names and by the user's mapping."""

    def __init__(self, columns: Sequence[Column], layout: Layout) -> None:
        self.columns = [column for column in columns if not column.name.endswith("*")]
        self.layout = layout
        self._prefixes = {each.name[:-1]: each.key for each in columns if each.name.endswith("*")}
        self._names: dict[str, tuple[int, Column]] = {}
        self._stems: dict[str, tuple[int, Column]] = {}  # which a unit must follow
        for column in reversed(self.columns):
            ranked = [(_OWN_NAME, column.name), *((_ALIAS, name) for name in column.aliases)]
            for rank, name in (*enumerate(column.tool_names, _ALIAS + 2), *ranked):
                self._names[_parts(name)[0].replace("_", "")] = rank, column
            stem, _, suffix = column.name.rpartition("_")
            if suffix in column.units:
                self._stems[stem.replace("_", "")] = _ALIAS + 1, column
        self.patterns = {heading: _pattern(heading) for heading in layout.columns}
        for heading, meaning in layout.columns.items():
            for name in filter(None, (meaning, *_PLACEHOLDER.findall(heading))):
                if not self.recognise(name):
                    known = [column.name.replace("*", "KEY") for column in columns]
                    raise InputError(
                        f"{heading!r} is mapped to {name!r}, which is no column of this kind of "
                        f"file{suggest(name, known) or '; use one of ' + ', '.join(known)}"
                    )

    def mapped(self, cell: str) -> tuple[str, tuple[str, ...]] | None:
        """Return the heading of the user's mapping that a cell fits, and what fills its braces."""
        text = " ".join(cell.split())
        for heading, pattern in self.patterns.items():
            if len(text) <= _LONGEST_HEADING and (match := pattern.fullmatch(text)):
                return heading, match.groups()
        return None

    def meaning(self, cell: str) -> _Meaning | None:
        """Return the column and unit that a cell of the header stands for."""
        if not (mapped := self.mapped(cell)):
            return self.recognise(cell)
        known = self.recognise(self.layout.columns[mapped[0]])
        # Brackets that the user wrote out are part of the name, unless they hold a unit that fits.
        unit = _parts(cell)[1]
        if known and "".join(mapped[0].split()).endswith((")", "]")):
            column = self._names.get(known.name.replace("_", ""))
            unit = unit if column and _fits(unit.split("/")[0].casefold(), column[1]) else ""
        return known and _Meaning(_MAPPED, known.name, known.unit or unit)

    def recognise(self, cell: str) -> _Meaning | None:
        """Return the column and unit that a heading names without the user's help."""
        name, unit = _parts(cell)
        if found := self._names.get(name.replace("_", "")):
            rank, column = found
            if rank > _ALIAS and unit and not _fits(unit.casefold(), column):
                return None
            spelt_out = rank != _OWN_NAME or name == column.name
            return _Meaning(rank if spelt_out else _ALIAS, column.name, unit)
        stem, _, suffix = name.rpartition("_")
        for start, stated in ((name, unit.casefold()), (stem, suffix)):
            key = start.replace("_", "")
            if (found := self._names.get(key) or self._stems.get(key)) and _fits(stated, found[1]):
                return _Meaning(
                    max(found[0], _ALIAS), found[1].name, unit if start == name else stated
                )
        heading = spell_key(cell)
        for prefix, check in self._prefixes.items():
            # One that can name no label, such as label_team, is a column like any unknown one.
            with suppress(InputError):
                if heading.startswith(prefix) and check(heading.removeprefix(prefix)):
                    return _Meaning(_OWN_NAME, heading, "")
        return None


def _fits(unit: str, column: Column) -> bool:
    return unit.replace(" ", "") in column.units or (column.kind == "money" and is_currency(unit))


def _assign(line: int, delimiter: str, cells: list[str], vocabulary: _Vocabulary) -> Header:
    mapped = {place: each for place, cell in enumerate(cells) if (each := vocabulary.mapped(cell))}
    for heading in vocabulary.patterns.keys() - {heading for heading, _ in mapped.values()}:
        raise InputError(f"there is no column {heading!r} to map{suggest(heading, cells)}")
    named = {at: known for at, cell in enumerate(cells) if (known := vocabulary.meaning(cell))}
    wide = {at: named.pop(at) for at, (_, said) in mapped.items() if said and at in named}
    front, groups = _group(wide, mapped, vocabulary)
    chosen = dict(enumerate(front))
    places = {known.name: place for place, known in chosen.items()}
    for place, known in sorted(named.items(), key=lambda pair: pair[1].rank):
        first = places.setdefault(known.name, place + len(front))
        chosen[place + len(front)] = known
        if first != place + len(front) and chosen[first].rank == known.rank <= _ALIAS:
            raise InputError(
                f"columns {first - len(front) + 1} and {place + 1} are both {known.name}; keep one"
            )
    used = {place - len(front) for place in places.values()} | mapped.keys()
    ignored = [cell.strip() for at, cell in enumerate(cells) if at not in used and cell.strip()]
    _check_absent(
        [each for each in vocabulary.columns if each.name not in places], ignored, vocabulary
    )
    units = {name: chosen[place].unit for name, place in places.items()}
    return Header(line, delimiter, cells, places, units, ignored, groups)


def _group(
    wide: dict[int, _Meaning],
    mapped: dict[int, tuple[str, tuple[str, ...]]],
    vocabulary: _Vocabulary,
) -> tuple[list[_Meaning], dict[tuple[str, ...], list[int | None]]]:
    """Return the columns that a wide file's headings and their cells make, and its groups."""
    keys = {tuple(_PLACEHOLDER.findall(mapped[place][0])) for place in wide}
    if len(keys) > 1:
        raise InputError("the mapped headings differ in their braces; give each the same ones")
    figures = list(dict.fromkeys(wide.values()))
    if len({each.name for each in figures}) < len(figures):
        raise InputError("the mapped columns of one figure differ in their units; use one unit")
    groups: dict[tuple[str, ...], list[int | None]] = defaultdict(lambda: [None] * len(figures))
    for place, known in wide.items():
        group, slot = groups[mapped[place][1]], figures.index(known)
        if (first := group[slot]) is not None:
            raise InputError(f"columns {first + 1} and {place + 1} have one heading; keep one")
        group[slot] = place
    said = filter(None, (vocabulary.recognise(name) for each in keys for name in each))
    return [*(known._replace(rank=_MAPPED - 1) for known in said), *figures], dict(groups)


def _check_absent(absent: list[Column], ignored: list[str], vocabulary: _Vocabulary) -> None:
    layout = vocabulary.layout
    for column in absent:
        for cell in ignored if column.near_misses else ():
            name = _parts(cell)[0]
            least = _SWAP_LIKENESS if sorted(name) == sorted(column.name) else _TYPO_LIKENESS
            likeness = SequenceMatcher(None, name, column.name)
            if likeness.real_quick_ratio() >= least and likeness.ratio() >= least:
                raise InputError(
                    f"unknown column {cell!r}; did you mean {column.name}? "
                    f"If so, {layout.how_to_map(cell, column.name)}; "
                    f"if it is something else, {layout.how_to_map(cell, '')}"
                )
    for column in absent:
        if column.required:
            fix = layout.how_to_map(likeliest(column, ignored), column.name) if ignored else ""
            fixes = [column.stand_in and f"pass {column.stand_in}", "add one"]
            raise InputError(
                f"there is no {column.name} column; {' or '.join(filter(None, fixes))}"
                + (fix and f", or if it has another heading, {fix}")
            )


def likeliest(column: Column, headings: Sequence[str]) -> str:
    """Return the heading that has most in common with a column's names, to show as an example."""
    names = [_parts(name)[0] for name in (column.name, *column.aliases, *column.tool_names)]

    def likeness(heading: str) -> float:
        name = _parts(heading)[0][:50]
        return max(SequenceMatcher(None, name, each).ratio() + (each in name) for each in names)

    best = max(headings[:200], key=likeness, default="")
    return best if likeness(best) >= 0.5 else "HEADING"


def numbered(headings: Sequence[str], placeholder: str) -> str:
    """Return 'GPU {device}' for headings such as 'GPU 0' and 'GPU 1', or nothing."""
    forms = Counter(
        re.sub(r"\d+(?=\D*$)", f"{{{placeholder}}}", each[:100]) for each in set(headings)
    )
    return next((form for form, count in forms.most_common(1) if count > 1), "")
