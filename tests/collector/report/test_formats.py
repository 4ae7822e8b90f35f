"""CSV, Markdown, FOCUS and the timeline agree with the report."""

import csv
import io
import json
import re
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet_collector.analysis.slices import timeline
from fleet_collector.views.charts import money_axis
from fleet_collector.views.opened import open_report
from fleet_collector.views.spreadsheet import cell
from fleet_collector.web.questions import AskExport, AskReport
from fleet_core.units import format_time
from tests.support.books import (
    DAY,
    HOUR,
    ONE_DOLLAR,
    Books,
    Host,
    at,
    gpu,
    influx_toml,
    price_list,
    serving,
)
from tests.support.web import FORMULA, SCRIPT

# It spans a month's end, and the day of 23 hours in Amsterdam.
START = at("2026-03-28T00:00")
DAYS = 5
MANDATORY = """
    BilledCost EffectiveCost ListCost ContractedCost BillingAccountId BillingAccountName
    BillingCurrency BillingPeriodStart BillingPeriodEnd ChargeCategory ChargeClass
    ChargeDescription ChargePeriodStart ChargePeriodEnd InvoiceIssuerName PricingQuantity
    PricingUnit ProviderName PublisherName ServiceCategory ServiceName
"""


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    with Books(
        tmp_path_factory.mktemp("books"),
        now=START + DAYS * DAY,
        prices=price_list("H100-SXM,2,device-hour", "H100-SXM,0.000001,device-hour,,,,b,spot"),
        capacity="accelerator,count,from,until,price\nL4,1,2026-03-27,2026-04-01,0.5\n",
        sites="site,provider\nams,aws\n",
    ) as opened:
        a, b, c = (Host(name, start=START) for name in "abc")
        for hour in range(DAYS * 24):
            busy = None if hour % 7 == 0 else hour % 10 / 10
            opened.send(
                a.sample(HOUR, [gpu(0, busy, owner=0), gpu(1)], [serving(SCRIPT, team="search")]),
                b.sample(HOUR, [gpu(owner=0)], [serving("chat_v2", team="@ads")]),
                c.sample(HOUR, [gpu(name="Mystery", owner=0)], [serving(FORMULA, team="lab")]),
            )
        opened.settle()
        yield opened


def export(books, kind, **options):
    return AskExport(format=kind, **options).answer(books.settings, books.now).body.decode()


def rows_of(books, kind, **options):
    return list(csv.DictReader(io.StringIO(export(books, kind, **options), newline="")))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *((start + "1+1", f"'{start}1+1") for start in ("=", "+", "-", "@", "\t", "\r", " =")),
        ("a=b", "a=b"),
        (-0.25, "-0.25"),
        (1e-7, "0.0000001"),
        (None, ""),
    ],
)
def test_only_text_that_would_run_is_marked_as_text(value, text):
    assert cell(value) == text


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_reads_back_exactly(number):
    assert float(cell(number)) == number
    assert re.fullmatch(r"-?\d+(\.\d+)?", cell(number))


def test_csv_holds_the_figures_of_the_json(books):
    options = {"by": ("workload", "team"), "since": "1d"}
    report = AskReport(**options).answer(books.settings, books.now)
    rows = rows_of(books, "csv", **options)
    assert {row["workload"] for row in rows} == {SCRIPT, "chat_v2", f"'{FORMULA}", "unassigned"}
    for row, expected in zip(rows, report.rows, strict=True):
        figures = {name: float(row[name]) if row[name] else None for name in report.total}
        assert figures == {name: expected[name] for name in report.total}
    assert any(row["cost_change"].startswith("-") for row in rows)
    # Where the first release had them.
    assert [list(rows[0])[at] for at in (8, 61)] == ["inference_cost", "simulated"]
    assert [row["cost"] for row in rows if row["team"] == "lab"] == [""]


def test_markdown_keeps_names_as_text_and_its_tables_whole(books):
    text = export(books, "markdown", by=("workload",))
    assert r"| \<script\>window.hacked=1\</script\> | $240.00 |" in text
    assert r'| =HYPERLINK("x")\|\*y\* | unpriced |' in text
    assert "| chat_v2 |" in text
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in table.splitlines()}) == 1


def test_focus_follows_the_column_rules(books):
    rows = rows_of(books, "focus", tz="Asia/Kolkata")
    header = list(rows[0])
    assert len(MANDATORY.split()) == 21
    assert {*MANDATORY.split(), "ServiceProviderName", "HostProviderName"} <= {*header}
    assert (header.index("Tags"), header.index("x_Simulated")) == (34, 46)  # as released
    assert len({(row["ChargePeriodStart"], row["ResourceId"]) for row in rows}) == len(rows)
    for row in rows:
        assert [name for name in MANDATORY.split() if not row[name]] == ["ChargeClass"]
        times = [
            datetime.strptime(row[name], "%Y-%m-%dT%H:%M:%S%z")
            for name in ("BillingPeriodStart", "ChargePeriodStart", "ChargePeriodEnd")
        ]
        assert row["ChargePeriodStart"].endswith("T00:00:00Z")
        assert times[0] == times[1].replace(day=1)
        assert (times[2] - times[1]).days == 1
        assert row["ChargePeriodEnd"] <= row["BillingPeriodEnd"]
        assert re.fullmatch(r"\d+\.\d+", row["BilledCost"])
        assert bool(row["RegionId"]) == bool(row["RegionName"]) == (row["ProviderName"] == "aws")
    plans = {json.loads(row["Tags"])["plan"]: row["PricingCategory"] for row in rows}
    assert plans == {
        "on-demand": "Standard",
        "spot": "Dynamic",
        "committed": "Committed",
        "unpriced": "Other",
    }


def test_focus_names_the_commitment_of_each_committed_row(books):
    for row in rows_of(books, "focus"):
        named = [row[f"CommitmentDiscount{part}"] for part in ("Id", "Status", "Quantity")]
        if row["PricingCategory"] == "Committed":
            assert named == ["unassigned/L4", "Unused", row["ConsumedQuantity"]]
        else:
            assert named == ["", "", ""]


def test_strict_focus_has_no_later_columns_and_its_own_last(open_books):
    strict = open_books(prices=ONE_DOLLAR, toml="[report]\nfocus_strict = true\n")
    strict.send(Host().sample())
    header = list(rows_of(strict, "focus")[0])
    assert header == sorted(header, key=lambda name: name.startswith("x_"))
    assert {*MANDATORY.split(), "InvoiceId", "ServiceSubcategory"} <= {*header}
    assert not {"ServiceProviderName", "HostProviderName"} & {*header}


def test_focus_does_not_pass_unpriced_hours_off_as_free(books):
    row = rows_of(books, "focus", team=("lab",))[0]
    assert row["ChargeDescription"].startswith("UNPRICED: the cost of 24 device-hours is unknown")
    assert float(row["PricingQuantity"]) == 0
    assert float(row["ConsumedQuantity"]) == float(row["x_UnpricedDeviceHours"]) == 24
    assert row["x_IdleCost"] == ""
    assert json.loads(row["Tags"])["workload"] == FORMULA


@settings(max_examples=40)
@given(
    start=st.integers(START - 2 * DAY, START + DAYS * DAY - 1),
    length=st.sampled_from([1000, 5 * HOUR, 2 * DAY, 6 * DAY, 40 * DAY]),
    tz=st.sampled_from(["UTC", "Europe/Amsterdam", "Asia/Kathmandu"]),
    team=st.sampled_from([(), ("search",), ("unassigned",)]),
    spread_unassigned=st.booleans(),
)
def test_focus_and_the_timeline_add_up_to_the_report(books, start, length, **options):
    options |= {"since": format_time(start), "until": format_time(start + length)}
    with open_report(
        books.settings, AskReport(**options).request(books.now), "ledger", books.now
    ) as o:
        total, bars = o.report().total, timeline(o.source, o.request).bars
    rows = rows_of(books, "focus", **options)
    for column, figure in [
        ("BilledCost", "cost"),
        ("EffectiveCost", "cost"),
        ("ListCost", "list_cost"),
        ("ConsumedQuantity", "device_hours"),
        ("x_OutputTokens", "output_tokens"),
    ]:
        summed = sum(float(row[column] or 0) for row in rows)
        assert summed == pytest.approx(total[figure] or 0, abs=1e-6)
    for kind in ("busy", "idle", "unobserved"):
        summed = sum(getattr(bar, kind) for bar in bars)
        assert summed == pytest.approx(total[f"{kind}_cost"] or 0, abs=1e-6)


def test_the_timeline_follows_local_days(books):
    request = AskReport(since="2026-03-15", tz="Europe/Amsterdam", until="2026-03-30")
    with open_report(books.settings, request.request(books.now), "ledger", books.now) as opened:
        step, bars = timeline(opened.source, opened.request)
    assert step == "day"
    assert [(bar.until - bar.since) // HOUR for bar in bars[-2:]] == [24, 23]


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [
        (0, 0.007, "$0.00 $0.0020 $0.0040 $0.0060 $0.0080"),
        (0, 9, "$0.00 $2.50 $5.00 $7.50 $10.00"),
        (-3000, 14_000, "-$5k $0 $5k $10k $15k"),
        (0, 3.1e6, "$0 $1M $2M $3M $4M"),
    ],
)
def test_an_axis_has_round_steps(low, high, labels):
    assert " ".join(tick.label for tick in money_axis(low, high, "USD").ticks) == labels


@pytest.mark.parametrize("kind", ["csv", "focus", "markdown", "html"])
def test_an_empty_ledger_says_so(tmp_path, kind):
    with Books(tmp_path) as empty:
        document = AskExport(format=kind).answer(empty.settings, empty.now)
    assert "Nothing has been booked yet" in document.body.decode() + "".join(document.warnings)


def test_exports_can_be_read_from_influxdb(tmp_path, influx):
    toml = influx_toml(influx.url, influx.new_database(), "raw = false")
    with Books(tmp_path, now=START + DAY, toml=toml, prices=ONE_DOLLAR) as shipped:
        shipped.send(Host(start=START).sample(3 * HOUR, [gpu(owner=0)], [serving()]))
        assert shipped.ship()
        options = {"source": "influxdb", "since": "2026-03-28", "until": "2026-03-29"}
        (row,) = rows_of(shipped, "focus", **options)
        page = export(shipped, "html", **options)
    assert (row["ResourceId"], row["BilledCost"]) == ("ams/unassigned/H100-SXM/chat", "3.0")
    assert page.count(": $0.25 = ") == 12
