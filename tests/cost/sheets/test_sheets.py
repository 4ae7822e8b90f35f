"""A table reads the same however it was saved, or its ambiguity is named."""

import gzip
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_core.errors import InputError
from fleet_cost.sheets import Column, Layout, read_rows
from fleet_cost.sheets.numbers import PER_HOUR, WATTS

COLUMNS = (
    Column("name", required=True),
    Column("price", "money", required=True, units=PER_HOUR),
    Column("from", "date", aliases=("start",)),
    Column("budget_watts", "number", aliases=("budget",), units=WATTS),
    Column("count", "number"),
    Column("site"),
)


def read(folder, content, warnings=None, currency="USD", **layout):
    path = folder / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(
        read_rows(path, COLUMNS, [] if warnings is None else warnings, currency, Layout(**layout))
    )


def values(rows):
    return [(row.text("name"), row.number("price"), row.time("from")) for row in rows]


def at(*fields):
    return int(datetime(*fields, tzinfo=UTC).timestamp())


CLEAN = "name,price,from\nZürich,2.50,2026-01-02\nb,1234.5,2026-03-14\n"
SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "decomposed": CLEAN.replace("ü", "u\u0308"),
    "german": "sep=;\nname;price;from\nZürich;2,50 $;02.01.2026\nb;1.234,5;14.03.2026\n;;\n",
    "french": "name;price;from\nZürich;2,5;02/01/2026\nb;1\u202f234,5;14/03/2026\n",
    "american": 'name,price,from\nZürich,$2.50/hr,1/2/2026\nb,"$1,234.50",3/14/2026 12:00 AM\n',
    "month names": 'name,price,from\nZürich,USD 2.5,2-Jan-2026\nb,1.2345E3,"March 14, 2026"\n',
    "title rows": "Price,,\nExported by finance,,\n,,\n" + CLEAN + "\n  \nTotal,1237,\n",
    "header style": CLEAN.replace("name,price,from", " NAME , Price (USD) ,Start,"),
    "other columns": "note,from,price,name\nx,2026/01/02,2.5, Zürich\n,2026-03-14,1234.5,b\n",
    "joined files": CLEAN.replace("\nb", "\n# second file\n\ufeffName,price,from\nb"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_saved_table_reads_like_the_clean_one(tmp_path, content):
    expected = [("Zürich", 2.5, at(2026, 1, 2)), ("b", 1234.5, at(2026, 3, 14))]
    assert values(read(tmp_path, content)) == expected


REFUSED = [
    ("", "is empty"),
    ("a,b\n1,2\n", "has no header"),
    (b"PK\x03\x04rest", "save the sheet as CSV"),
    (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
    pytest.param("name,price" + ",x" * 5000, "over 5,000 columns", id="wide"),
    ("name,from\na,\n", "line 1: there is no price column"),
    ("name,price,form\n", "line 1: unknown column 'form'; did you mean from"),
    ("name,price,sites\n", "did you mean site"),
    ("name,price,Price\n", "columns 2 and 3 are both price"),
    ("name,price\na,2,50\n", "line 2: 3 cells under 2 column names"),
    ('name,price,note\na,1,"open\nb,2,\n', "line 2: a quote is unclosed"),
    ("name;price\n\na;1.234\n", "line 3: price '1.234' is ambiguous.*write 1234 or 1.2340"),
    ('name,price\na,"1,234"\n', "line 2: price '1,234' is ambiguous"),
    ("name;price\na;2.50\nb;2,50\nc;1,234\n", "line 4: price '1,234' is ambiguous"),
    ("name,price,from\na,1,01/02/2026\n", "line 2: from .* write 2026-02-01 or 2026-01-02"),
    ("name,price,from\na,1,13/1/2026\nb,1,1/13/2026\nc,1,1/2/2026\n", "line 4: .* is ambiguous"),
    ("name,price,from\na,1,14/03/26\n", "year of two digits"),
    ("name,price,from\na,1,46024\n", "day number"),
    ("name,price,from\na,1,2026-02-30\n", "is not a date"),
    ("name,price\na,€2.50\n", "is in €, but amounts here are in USD"),
    (b"name,price\na,\x802.50\n", "line 2 is not UTF-8"),
    ("name,price_eur\na,2.50\n", "is in eur"),
    ("name,price,currency\na,2.50,GBP\n", "line 2: the row is in GBP"),
    ("name,price\na,-1\n", "is negative"),
    ("name,price\na,(1.50)\n", "is negative"),
    ("name,price\na,inf\n", "is not a number"),
    ("name,price\na,1.2.3\n", "is not a number"),
    ("name,price\na,2k\n", "has the unit 'k'"),
    ("name,price\na,$900/month\n", "is not a number|has the unit"),
    ("name,price\nДщжд,1\n".encode("cp1251"), "line 2 is not UTF-8"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED)
def test_a_refusal_names_the_file_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"table.csv: .*({message})"):
        values(read(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "price"),
    [
        ("name,price\na,1.375\n", 1.375),
        ("name;price\na;1,375\nb;2,5\n", 1.375),
        ("name;price\na;1.375\nb;2,5\n", 1375),
        ('name,price\na,1.375\nb,"2,5"\n', 1375),
        ('name,price\na,"1,375"\nb,2.5\n', 1375),
        ("name;price\na;0,375\n", 0.375),
        ('name,price\na,"12,34,567"\n', 1234567),
    ],
)
def test_the_rest_of_the_file_settles_three_digits_after_a_mark(tmp_path, content, price):
    assert read(tmp_path, content)[0].number("price") == price


def test_a_count_has_no_fraction(tmp_path):
    grouped, fraction = read(tmp_path, 'name,price,count\na,1,"12,000"\nb,1,12.5\n')
    assert grouped.count("count") == 12_000
    assert read(tmp_path, "name;price;count\na;1;1.234\n")[0].count("count") == 1234
    with pytest.raises(InputError, match="not a whole number"):
        fraction.count("count")


@pytest.mark.parametrize(
    ("header", "cell"),
    [("budget_watts", "12.5 kW"), ("Budget (kW)", "12.5"), ("budget_kw", "12500 W")],
)
def test_units_are_converted(tmp_path, header, cell):
    assert read(tmp_path, f"name,price,{header}\na,1,{cell}\n")[0].number("budget_watts") == 12_500


def test_what_is_passed_over_is_said(tmp_path):
    warnings = []
    rows = read(tmp_path, "name,price,ties\na,1,x\n#b,2,x\nTotal,3,\n", warnings)
    assert len(rows) == 1
    assert [warning.partition(".csv: ")[2] for warning in warnings] == [
        "columns not used: ties",
        "line 3: skipped, as it starts with #",
        "line 4: skipped, as it is a total",
    ]


@given(
    st.lists(st.integers(0, 10**11), min_size=1, max_size=4),
    st.integers(0, 4),
    st.sampled_from([("", "."), (",", "."), ("'", "."), ("", ","), (".", ","), (" ", ",")]),
)
def test_a_number_is_read_rightly_or_refused(tmp_path_factory, digits, places, marks):
    numbers = [each / 10**places for each in digits]
    cells = [f"{n:,.{places}f}".translate({44: marks[0], 46: marks[1]}) for n in numbers]
    content = "name;price\n" + "".join(f"a;{cell}\n" for cell in cells)
    rows = read(tmp_path_factory.mktemp("numbers"), content)
    try:
        result = [row.number("price") for row in rows]
    except InputError as error:
        result = "ambiguous" in str(error) and all(len(cell) <= 7 for cell in cells) and numbers
    assert result == numbers


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("encoding", "line"), [("cp1250", 3002), ("utf-16", 1)])
def test_another_encoding_is_read_only_when_it_is_named(tmp_path, encoding, line, pack):
    content = pack(("name,price\n" + f"{'a' * 99},1\n" * 3000 + "Łódź,1\n").encode(encoding))
    with pytest.raises(InputError, match=f'line {line} is not UTF-8.*encoding = "NAME"'):
        read(tmp_path, content)
    assert read(tmp_path, content, encoding=encoding)[-1].text("name") == "Łódź"


def test_a_named_encoding_must_fit(tmp_path):
    assert read(tmp_path, '\ufeff"name",price\né,1', encoding="UTF8")[0].text("name") == "é"
    with pytest.raises(InputError, match="line 1 is not utf-16"):
        read(tmp_path, CLEAN, encoding="utf-16")


def test_the_order_of_day_and_month_can_be_stated(tmp_path):
    content = "name,price,from\na,1,05-06-2026\n"
    with pytest.raises(InputError, match='date_order = "dmy"'):
        values(read(tmp_path, content))
    assert read(tmp_path, content, date_order="dmy")[0].time("from") == at(2026, 6, 5)
    assert read(tmp_path, content, date_order="mdy")[0].time("from") == at(2026, 5, 6)
    with pytest.raises(InputError, match=r"line 3: .* is not in the order mdy"):
        values(read(tmp_path, content + "b,1,25-06-2026\n", date_order="mdy"))


def test_a_mapping_outranks_names_and_keeps_units(tmp_path):
    columns = {"sku": "name", "Cap": "budget_watts", "Rate (list)": "price", "sites": ""}
    content = "name,SKU,Cap (kW),Rate (list),sites\nx,a,2,3,9\n"
    (row,) = read(tmp_path, content, columns=columns)
    assert (row.text("name"), row.number("budget_watts"), row.number("price")) == ("a", 2000, 3)


def test_a_heading_with_braces_makes_a_row_of_each_filled_cell(tmp_path):
    content = "name;ams1 rate;fra1 rate;note\na;1,375;2,5\nb;;3;x\n"
    rows = read(tmp_path, content, columns={"{site} rate": "price"})
    found = [(row.line, row.text("name"), row.text("site"), row.number("price")) for row in rows]
    assert found == [(2, "a", "ams1", 1.375), (2, "a", "fra1", 2.5), (3, "b", "fra1", 3)]


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("name,list price", {}, 'columns = { "list price" = "price" }'),
        ("name,rate", {"rate": "prise"}, "no column of this kind of file; did you mean price"),
        ("name,rate", {"rte": "price"}, "no column 'rte' to map; did you mean rate"),
        ("name,Rate (EUR)\na,1", {"Rate (EUR)": "price"}, "is in EUR"),
        ("name,a rate,a rate", {"{site} rate": "price"}, "columns 2 and 3 have one heading"),
        ("a x,b y", {"{site} x": "price", "{name} y": "count"}, "differ in their braces"),
    ],
)
def test_a_mapping_that_does_not_fit_is_refused(tmp_path, header, columns, message):
    with pytest.raises(InputError, match=message):
        values(read(tmp_path, header, columns=columns))
