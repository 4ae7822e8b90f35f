"""Work on whole columns gives what the same work gives one cell, fact or period at a time."""

import math
import random

import numpy as np
import pytest
from msgspec.structs import astuple
from pytest import approx

from fleet_collector.ingest.files.blocks import Block, CellError, Cells, Lookup
from fleet_collector.ingest.files.cells import Numbers
from fleet_collector.ledger import bodies, periods
from fleet_collector.ledger import books as books_module
from fleet_core.errors import InputError
from fleet_cost.fact_columns import FactColumns
from fleet_cost.facts import Fact, add_up, busiest, cut
from fleet_cost.sheets import Column, Sheet
from fleet_cost.sheets import sheet as sheet_module
from fleet_cost.sheets.numbers import WATTS
from tests.collector.importing.books import COLUMNS, START, minutes, row
from tests.support.books import ONE_DOLLAR

SHEET = [Column("name"), Column("power", "number", units=WATTS), Column("note")]
ODD_CELLS = ["", " ", " a", "a ", '"a"', ' "b"', '"a,b"', '"a""b"', 'a"b', '"x\ny"', '"', "é", "\0"]
ODD_LINES = ["", "# note,1,2", "Total,1,2", "name,power,note", "a,1", "a,1,2,", "a,1,2,3", ",,"]


def sheet_of(folder, text):
    (folder / "rows.csv").write_text(text)
    return Sheet(folder / "rows.csv", SHEET)


def until_refused(records):
    found = []
    try:
        for line, cells in records:
            found.append((line, cells[:3]))
    except InputError as error:
        found.append(str(error))
    return found


def test_blocks_hold_the_records_of_the_csv_module(tmp_path, monkeypatch):
    chance, split = random.Random(1), 0

    def in_blocks(sheet):
        nonlocal split
        for piece in sheet.blocks(lambda text, line: Block.split(sheet, text, line)):
            if not isinstance(piece, Block):
                yield from piece
                continue
            split += 1
            for at, line in enumerate(piece.lines.tolist()):
                yield line, [piece.cells[column.name].text(at) for column in SHEET]

    for _ in range(150):
        monkeypatch.setattr(sheet_module, "_BLOCK_CHARACTERS", chance.choice([1, 20, 1000]))
        lines = [",".join(chance.choices(["a", "12", "7"] * 20 + ODD_CELLS, k=3)) for _ in range(8)]
        lines.insert(chance.randrange(9), chance.choice(ODD_LINES + lines))
        one, other = (sheet_of(tmp_path, "\n".join(["name,power,note", *lines])) for _ in "12")
        assert until_refused(in_blocks(one)) == until_refused(other.records())
        assert one.warnings == other.warnings
    assert split > 150


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "text", ["name,power\na,1.5", "name;power (kW)\na;1,5", "name;power\na;1", "name,power (h)\n"]
)
def test_numbers_read_as_each_cell_does_alone(tmp_path, text, whole):
    sheet, chance = sheet_of(tmp_path, text), random.Random(1)
    cells = [repr(chance.random() * 10 ** chance.randrange(6)) for _ in range(20)]
    cells += ["", "N/A", "9" * 15, "9" * 16, "1" * 30, "12.0", "1e3", "-1", " W", "1²"]
    cells += [
        "".join(chance.choices("0123456789..,", k=chance.randrange(1, 8)))
        + chance.choice(["", "", " W", "kW"])
        for _ in range(300)
    ]
    expected = {}
    for cell in cells:
        try:
            value = sheet.number("power", cell, whole=whole, high=1e15 if whole else math.inf)
            expected[cell] = math.nan if value is None else value
        except InputError:
            with pytest.raises(CellError):
                Numbers(sheet, "power", whole=whole).read(Cells.of([cell]), np.zeros(1))
    read = Numbers(sheet, "power", whole=whole).read(Cells.of(list(expected)), np.zeros(400))
    np.testing.assert_array_equal(read, list(expected.values()))


def test_cells_that_look_alike_are_told_apart():
    numbers = {}
    lookup, long = Lookup(lambda *cells: numbers.setdefault(cells, len(numbers))), "x" * 200
    for rows in (
        [("a", "", "b" * 9), ("a\0", "", "b"), ("a", "", "b")],
        [("a" * 9, "b", ""), ("a", "b", "")],
        [(long + "1", "", ""), (long + "2", "", ""), (long[:128], "", "")],
    ):
        found = lookup.of([Cells.of(column) for column in zip(*rows, strict=True)])
        assert [list(numbers)[int(number)] for number in found] == rows


def some_facts(chance):
    def maybe(value):
        return chance.choice([value, value, None])

    digits, facts = chance.choice([0, 2, 17]), []
    for _ in range(chance.randrange(1, 12)):
        start, length = START * 1000 + chance.randrange(4) * 500, chance.choice([1000, 65_535])
        gauges = [maybe(round(chance.random() * high, digits)) for high in (1, 700, 1.1, 300)]
        counts = [maybe(chance.choice([0, 7, 254, 255, 65_535, 10**15 // 12])) for _ in range(5)]
        parts = [chance.choice([1.0, 0.3]), chance.choice([1.0, 0.6]), chance.choice([0.0, 0.2])]
        place = start, start + length, chance.choice([1, 300]), length / chance.choice([1000, 3000])
        facts.append(Fact(*place, *gauges, *counts, *parts, maybe(0.9), maybe(70_000)))
    return facts


@pytest.mark.parametrize("seed", range(20))
def test_facts_are_stored_cut_and_summed_as_they_are_one_by_one(seed):
    lists = [some_facts(random.Random(3 * seed + n)) for n in range(3)]
    packed = [bodies.pack(FactColumns.of([(n, facts)])) for n, facts in enumerate(lists)]
    table, place = bodies.unpack([header + records.tobytes() for header, records in packed])
    assert place.tolist() == table.series.tolist()
    assert [table[place == n].rows() for n in range(3)] == lists

    low, high = table.start_ms + 100, table.end_ms - 333
    parts = [part for f in table.rows() for part in cut(f, [(f.start_ms + 100, f.end_ms - 333)])]
    assert list(map(astuple, table.clip(low, high).rows())) == list(map(astuple, parts))
    assert table.add_up(place, 3).tolist() == [approx(list(add_up(f)), rel=1e-14) for f in lists]
    peaks = [peak.devices if (peak := busiest(facts)) else math.nan for facts in lists]
    assert table.busiest(place, 3).tolist() == approx(peaks, nan_ok=True, abs=1e-13)


def test_a_period_is_priced_alone_to_the_last_bit_as_it_was_in_a_run(open_books):
    capacity = "accelerator,count,from,until,price\nH100-SXM,3,2026-03-01,2026-03-01T01:30,0.7\n"
    books, chance = open_books(prices=ONE_DOLLAR, capacity=capacity), random.Random(1)
    for hosts, steps in (("ba", range(12)), ("ca", range(9, 12))):
        rows = [
            row(700 * step, device, host=host, utilization_pct=100 * chance.random(),
                workload=chance.choice("xy"), model=chance.choice(["m", ""]), output_tokens=997)
            for step in steps for host in hosts for device in (0, 1, 2) if chance.random() < 0.9
        ]  # fmt: skip
        books.take("\n".join([COLUMNS, *rows]), interval=700)
    ledger = books.ledger
    settled = periods.within(ledger, START, START + 86_400)
    assert len(settled) == 10
    for period in settled:
        alone = books_module.price(ledger, period, ledger.tariffs(period.terms))
        assert alone == books_module.stored(ledger, period.start)


def test_a_long_row_that_loses_a_sliver_to_another_import_keeps_its_counts(books):
    books.take(minutes(0, 3))
    books.take([row(0, output_tokens=100_000)], interval=3600)
    assert (books.total()["hours"], books.total()["output_tokens"]) == (approx(1), 100_000)


def test_the_first_fault_is_named_whatever_its_column(books):
    rows = [*minutes(0, 5), row(300, requests=-1), row(360, time="soon"), row(420)[:30]]
    with pytest.raises(InputError, match="line 7: requests '-1' is negative"):
        books.take(rows)
