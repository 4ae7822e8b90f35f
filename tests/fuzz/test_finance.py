"""Whatever is wrong with a bill or with Slurm's accounting, it is read soundly or refused."""

import json
import math

import duckdb
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fleet_collector.app.imports import Importer
from fleet_collector.app.sacct_import import import_sacct
from fleet_collector.ingest.files.records import Options
from fleet_collector.ingest.sacct import Accounting
from fleet_core.errors import InputError
from fleet_core.units import DAY
from tests.collector.jobs.test_sacct import PARSABLE, as_json
from tests.collector.reconciling.bills import March, cur, focus, google, sheet
from tests.fuzz.damage import damaged_cells, damaged_json, damaged_text, fuzz, slow_fuzz
from tests.fuzz.test_files import saved
from tests.support.books import T0, Books, Host, at, gpu, price_list

PLAIN = [
    {
        "host": "a",
        "description": "2x H100",
        "hours": "24",
        "amount": "$240.50",
        "date": "2026-03-02",
    },
    {"host": "b", "description": "2x H100", "hours": "12", "amount": "96", "date": "2026-03-03"},
    {"host": "", "description": "Discount", "hours": "", "amount": "(10.00)", "date": "2026-03-03"},
]
FOCUS = [
    focus("i-0aaa", 240, Tags='{"Name": "a"}', CommitmentDiscountId="ri-1"),
    focus("ri-1", 70, CommitmentDiscountStatus="Unused", CommitmentDiscountId="ri-1"),
    focus("", -7, ChargeCategory="Credit", ChargeDescription="Promotion"),
]
CUR = [
    cur("Usage", "i-0aaa", 240, resource_tags='{"user_name": "a"}'),
    cur("SavingsPlanCoveredUsage", "i-0b", 99, savings_plan_savings_plan_effective_cost=60),
    cur("Tax", "", 9),
]
GOOGLE = [
    google(
        "a", "Nvidia H100 80GB GPU running in Americas", 200, 48, {"COMMITTED_USAGE_DISCOUNT": -9}
    ),
    google("a", "A3 Instance Core running in Americas", 30, 4992),
]
SACCT_PIECES = ["n[1-3]", "[", "[9-1]", "gres/gpu=0", "gres/gpu:1g.5gb=7", "Unknown", "1-00:00:00"]


@pytest.fixture(scope="module")
def march(tmp_path_factory):
    with Books(
        tmp_path_factory.mktemp("march"),
        now=at("2026-04-03T00:00"),
        toml='[ledger]\nmax_age = "60d"\n',
        prices=price_list("H100-SXM,4,device-hour"),
        hosts="host,team,resource_id\na,search,i-0aaa\nb,ads,\n",
    ) as books:
        books.send(*(Host(name).sample(DAY, [gpu(0), gpu(1)]) for name in "ab"))
        books.pipeline.finish()
        yield March(books)


def reconciled(march, bill):
    """Return the result of a dry run of --apply, whose causes must add up, or None if refused."""
    try:
        result = march.reconcile(bill, apply=True, dry_run=True)
    except InputError:
        return None
    amounts = [each.amount for each in result.causes]
    scale = max(map(abs, [1, *amounts]))
    assert math.isfinite(march.applied.ledger_total)
    assert abs(math.fsum(amounts) - result.invoice_total + result.ledger_total) < 1e-6 * scale
    return result


def as_parquet(march, rows):
    source = march.write(json.dumps(rows), "bill.json")
    duckdb.read_json(str(source)).write_parquet(str(path := source.with_suffix(".parquet")))
    return path


def test_the_undamaged_bills_are_read(march):
    bills = [*map(sheet, (PLAIN, FOCUS, CUR)), as_parquet(march, GOOGLE)]
    assert [reconciled(march, bill).invoice_total for bill in bills] == [326.5, 303, 309, 221]


def test_a_line_dated_at_the_calendars_end_is_left_out(march):
    rows = [PLAIN[0], PLAIN[1] | {"date": "9999-12-31T23:59:59-23:59"}]
    assert reconciled(march, sheet(rows)).invoice_total == 240.5


def test_a_parquet_file_with_a_damaged_column_name_is_refused(march):
    path = as_parquet(march, GOOGLE)
    path.write_bytes(path.read_bytes().replace(b"cost_type", b"cost\xfftype"))
    with pytest.raises(InputError, match="export the bill again"):
        march.reconcile(path)


@fuzz
@given(bill=damaged_text(sheet(PLAIN)) | damaged_cells(PLAIN).map(sheet))
def test_plain_invoices(march, bill):
    reconciled(march, bill)


@slow_fuzz
@given(
    bill=st.sampled_from([FOCUS, CUR]).flatmap(
        lambda rows: damaged_cells(rows).map(sheet) | damaged_text(sheet(rows))
    )
)
def test_cloud_exports(march, bill):
    reconciled(march, bill)


@slow_fuzz
@given(rows=damaged_json(GOOGLE), cut=st.none() | st.none() | st.integers(4, 3000))
def test_parquet_exports(march, rows, cut):
    try:
        path = as_parquet(march, rows)
    except duckdb.Error:  # no table holds such values
        return
    if cut:
        data = path.read_bytes()
        path.write_bytes(data[:cut] + b"\xff\x00\xff" + data[cut + 3 :])
    reconciled(march, path)


SACCT = damaged_text(PARSABLE, SACCT_PIECES * 4) | damaged_json(
    json.loads(as_json(wrapped=True))
).map(json.dumps)


@fuzz
@example(
    as_json(wrapped=True).replace(f'"start": {T0}', '"start": -1').replace(str(T0 + 3600), "9")
)
@given(SACCT)
def test_sacct(text):
    with saved("jobs.txt", text) as path:
        for run in Accounting(path, path.name, Options(), T0 + 300 * DAY).runs:
            assert 0 <= run.start_ms < run.end_ms
            assert run.devices > 0
            assert all(0 < len(node) <= 253 for node in run.nodes)


@slow_fuzz
@example(PARSABLE)
@given(text=SACCT)
def test_sacct_is_booked_as_it_was_read(text):
    with saved("jobs.txt", text) as path, Books(path.parent) as books:
        runs = Accounting(path, path.name, Options(), T0 + 300 * DAY).runs
        if sum(len(run.nodes) * (run.end_ms - run.start_ms) for run in runs) < 9 * DAY * 1000:
            summary = import_sacct(Importer(books.settings), path, path.name, Options())
            assert 0 < summary.device_hours_change <= summary.allocated_device_hours + 1e-6
