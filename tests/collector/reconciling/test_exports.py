"""Clouds' exports against a month whose every figure is worked out by hand."""

import gzip
import json

import duckdb
import pytest
from pytest import approx

from fleet_collector.web.questions import AskExport
from fleet_core.errors import InputError
from tests.collector.reconciling.bills import causes, cur, focus, google, sheet
from tests.support.books import DAY, T0, Host, gpu
from tests.support.processes import shared

STORAGE = {"ChargeDescription": "gp3 volume", "ConsumedUnit": "GB-Months"}
NO_HOURS = {"ConsumedUnit": "", "ConsumedQuantity": ""}
FEBRUARY = {"ChargePeriodStart": "2026-02-10T00:00Z", "ChargePeriodEnd": "2026-02-11T00:00Z"}


def test_each_cause_gets_its_amount_and_its_hosts(march):
    plan = {"CommitmentDiscountId": "ri-1", "BilledCost": 0}
    rows = [
        focus("arn:aws:ec2:us-east-1:1:instance/i-0AAA", 240),
        focus("i-0bbb", 192, Tags='{"Name": "B.example.com"}'),
        focus("i-0bbb", 48, 6, day=3, Tags='{"Name": "B.example.com"}'),
        focus("i-0spare", 100),
        focus("ri-1", 70, CommitmentDiscountStatus="Unused", **plan),
        focus(
            "ri-1", 9000, ChargeCategory="Purchase", EffectiveCost=0, CommitmentDiscountId="ri-1"
        ),
        focus("i-0aaa", -30, ChargeCategory="Credit", ChargeDescription="Goodwill", **NO_HOURS),
        focus("i-0bbb", 12, ChargeCategory="Tax", ChargeDescription="VAT", **NO_HOURS),
        focus("i-0aaa", -8, ChargeClass="Correction", **FEBRUARY),
        focus("", 5, ChargeDescription="GPU support", **NO_HOURS),
        focus("i-0aaa", 0, ChargeDescription="$0.00 for 80000 Mbps per p5.48xlarge instance-hour"),
        focus("i-0aaa", 33, **STORAGE),
        focus("i-0cpu", 44, ChargeDescription="$2 per On Demand Linux c6g.xlarge Instance Hour"),
        focus("", -7, ChargeCategory="Credit", ChargeDescription="Promotion", **NO_HOURS),
        focus("i-0aaa", 1000, BillingPeriodStart="2026-04-01T00:00:00Z"),
    ]
    result = march.reconcile(sheet(rows))
    assert (result.invoice_total, result.ledger_total) == (629, 576)
    assert (result.billed_total, result.other_total) == (629 - 70 + 9000, 70)
    assert causes(result) == {
        "rate": 48,
        "hours": 48,
        "not_monitored": 100,
        "not_invoiced": -192,
        "unused_commitment": 70,
        "credits": -30,
        "tax": 12,
        "corrections": -8,
        "unexplained": 5,
    }
    assert [each.hosts[0].host for each in result.causes[:4]] == ["a", "b", "spare", "c"]
    assert [(each.name, each.matched_by) for each in result.machines[:2]] == [
        ("a", "resource_id"),
        ("b", "tag"),
    ]
    assert "Credits and tax of -7.00 USD name no machine" in result.notes[0]
    assert "Bills from 2026-04 on have lines for this month" in result.notes[1]


def test_general_tax_counts_by_share_or_whole_where_there_is_nothing_else(march):
    tax = focus("", 40, ChargeCategory="Tax", ChargeDescription="VAT", **NO_HOURS)
    rows = [focus("i-0aaa", 300), tax]
    assert causes(march.reconcile(sheet(rows)))["tax"] == 40
    rows.append(focus("vol-1", 100, **STORAGE))
    assert causes(march.reconcile(sheet(rows), prorate=True))["tax"] == 30


def test_aws_commitments_are_amortized_and_an_unused_plan_is_shared_by_use(march):
    plan = {"savings_plan_savings_plan_a_r_n": "sp-1"}
    reserved = {"reservation_reservation_a_r_n": "ri-1"}
    effective = "savings_plan_savings_plan_effective_cost"
    rows = [
        cur("SavingsPlanCoveredUsage", "i-0aaa", 200, **plan, **{effective: 120}),
        cur("SavingsPlanNegation", "", -200, **plan),
        cur(
            "SavingsPlanCoveredUsage",
            "i-1",
            60,
            usage="BoxUsage:m5.large",
            **plan,
            **{effective: 40},
        ),
        cur("SavingsPlanNegation", "", -60, usage="BoxUsage:m5.large", **plan),
        cur("SavingsPlanRecurringFee", "", 200, usage="ComputeSP:1yrNoUpfront", **plan)
        | {"savings_plan_total_commitment_to_date": 200, "savings_plan_used_commitment": 160},
        cur("DiscountedUsage", "i-0bbb", 0, reservation_effective_cost=96, **reserved)
        | {"resource_tags": '{"user_node": "b"}'},
        cur("RIFee", "", 100, usage="HeavyUsage:p5.48xlarge", reservation_unused_recurring_fee=4)
        | {"reservation_unused_amortized_upfront_fee_for_billing_period": 1, **reserved},
        cur("Fee", "", 5000, usage="", line_item_line_item_description="p5.48xlarge", **reserved),
        cur("Usage", "c", 80, usage="SpotUsage:p5.48xlarge", line_item_net_unblended_cost=72),
        cur("Usage", "cr-1", 11, usage="UnusedBox:p5.48xlarge"),
    ]
    march.books.now = T0 + DAY
    result = march.reconcile(sheet(rows), tags=("Node",), apply=True)
    assert causes(result) == {"rate": 120 + 96 + 72 - 576, "unused_commitment": 30 + 5 + 11}
    assert result.billed_total == 150 + 100 + 5000 + 72 + 11
    assert march.costs("plan") == {"committed": 120 + 96 + 46, "spot": 72}


def test_google_joins_a_machines_lines_and_amortizes_its_commitment(march):
    h100, covered = "Nvidia H100 80GB GPU running in Americas", "COMMITTED_USAGE_DISCOUNT"
    rows = [
        google("a", h100, 400, 48, {covered: -400}),
        google("a", "A3 Instance Core running in Americas", 20, 1248),
        google("a", "A3 Instance Ram running in Americas", 10, 11232, unit="gibibyte hour"),
        google("a", "Balanced PD Capacity", 9, 3, unit="gibibyte month"),
        google(None, f"Commitment v1: {h100} for 1 Year", 300, 72),
        google("b", h100, 250, 50, {"SUSTAINED_USAGE_DISCOUNT": -25, "PROMOTION": -15}),
        google("b", "N1 Predefined Instance Core running in Americas", 5, 96),
        google("web", "N1 Predefined Instance Core running in Americas", 6, 96),
    ]
    nested = march.write("".join(json.dumps(row) + "\n" for row in rows), "bill.json")
    duckdb.read_json(str(nested)).write_parquet(str(parquet := nested.with_name("b[1].parquet")))
    flat = [
        {
            f"{key}.{name}": x
            for key, each in row.items()
            if type(each) is dict
            for name, x in each.items()
        }
        | {key: each for key, each in row.items() if type(each) is not dict}
        | {"credits": json.dumps(row["credits"])}
        for row in rows
    ]
    for bill in (parquet, sheet(flat)):
        result = march.reconcile(bill)
        assert (result.invoice_total, result.billed_total, result.other_total) == (545, 545, 15)
        assert causes(result) == {
            "rate": (230 - 192) + (230 - 200),
            "hours": 8,
            "not_invoiced": -192,
            "unused_commitment": 100,
            "credits": -15,
        }


def test_a_google_commitment_is_amortized_when_usage_is_in_seconds(march):
    h100 = "Nvidia H100 80GB GPU running in Americas"
    rows = [
        google("a", h100, 400, 48, {"COMMITTED_USAGE_DISCOUNT": -400}),
        google(None, f"Commitment v1: {h100} for 1 Year", 300, 72),
    ]
    for row in rows:
        row["usage"] = {"amount": row["usage"]["amount_in_pricing_units"] * 3600, "unit": "seconds"}
    nested = march.write("".join(json.dumps(row) + "\n" for row in rows), "bill.json")
    duckdb.read_json(str(nested)).write_parquet(str(parquet := nested.with_name("bill.parquet")))
    found = causes(march.reconcile(parquet))
    assert found == {"rate": 200 - 192, "unused_commitment": 100, "not_invoiced": -2 * 192}


def test_an_agents_ids_match_each_machine_that_had_its_name(march):
    host = Host("d", start=T0 + DAY)
    for resource in ("i-0d1", "i-0d2"):
        march.books.send(host.sample(DAY, [gpu()], resource_id=resource))
    march.books.send(Host("e", labels={"resource_id": "vm-5"}).sample(DAY))
    unknown = {"ChargeDescription": "A type that is yet to come"}
    rows = [focus("i-0d1", 96, day=3), focus("i-0d2", 96, day=4), focus("vm-5", 96, **unknown)]
    whole = march.reconcile(sheet(rows))
    assert (causes(whole), whole.notes) == ({"not_invoiced": -576}, [])
    assert "The bill ends at 2026-03-04" in march.reconcile(sheet(rows[:1])).notes[0]


def test_a_folder_of_parts_reads_as_one_bill_and_a_copy_is_refused(march):
    march.write(sheet([focus("i-0aaa", 192)]), "parts/1/part-1.csv")
    march.write(gzip.compress(sheet([focus("b", 200, Id=1)]).encode()), "parts/1/part-2.csv.gz")
    folder = march.write("{}", "parts/manifest.json").parent
    assert march.reconcile(folder).invoice_total == 392
    march.write(sheet([focus("i-0aaa", 193)]), "parts/2/part-1.csv")
    with pytest.raises(InputError, match="two versions of one part"):
        march.reconcile(folder)


def test_another_currency_needs_a_rate(march):
    bill = sheet([focus("i-0aaa", 160, BillingCurrency="EUR")])
    with pytest.raises(InputError, match="in EUR and the ledger in USD; pass --exchange-rate EUR="):
        march.reconcile(bill)
    assert causes(march.reconcile(bill, exchange=("EUR", 1.25)))["rate"] == 8


GOOD = sheet([focus(f"i-{number}", number) for number in range(3000)]).encode()


@pytest.mark.parametrize(
    ("bill", "message"),
    [
        (sheet([focus("a", "12,5")]), r"bill.csv: billedcost '12,5' is not a number"),
        (sheet([focus("a", "nan")]), "is not a number"),
        (sheet([focus("a", 1, ChargePeriodStart="2/3/26")]), r"bill.csv: the time '2/3/26'"),
        (sheet([focus("a", 1)]) + "1,2\r\n", r"bill.csv: .*Line: 3"),
        (sheet([focus("a", 1, BillingPeriodStart="2026-05-01")]), "it has 2026-05"),
        (gzip.compress(GOOD)[:-200], "end of GZIP stream: .*bill.csv"),
        (b"PAR1 and no more", "bill.csv"),
    ],
    ids=range(7),
)
def test_a_damaged_bill_is_refused_by_name(march, bill, message):
    with pytest.raises(InputError, match=message):
        march.reconcile(march.write(bill))


def test_our_own_export_reconciles_to_nothing(march):
    books = march.books
    export = AskExport(format="focus", since="2026-03-01").answer(books.settings, books.now)
    result = march.reconcile(march.write(export.body))
    assert (result.invoice_total, causes(result)) == (576, {})


def test_the_real_bills_have_ten_gpu_lines(march):
    result = march.reconcile(shared("invoices/focus_1.0_sample.csv.gz"), "2024-09")
    assert result.accelerator_lines == 10
    assert result.invoice_total == approx(12.126483324, abs=1e-12)
    assert list(causes(result)) == ["not_monitored"]


def test_a_capacity_block_pays_for_the_machines_that_ran_free_in_it(march):
    reservation = "arn:aws:ec2:us-east-1:1:capacity-reservation/cr-"
    rows = [
        focus(f"{reservation}1", 500, ChargeCategory="Purchase"),
        focus(f"{reservation}2", 40, CapacityReservationStatus="Unused"),
        *(focus(host, cost) for host, cost in (("i-0aaa", 0), ("b", 0), ("c", 192))),
        focus("farm", 60, ChargeDescription="Device Farm", ConsumedUnit="Device Minutes"),
    ]
    result = march.reconcile(sheet(rows), apply=True)
    assert causes(result) == {"unexplained": 500 - 384, "unused_commitment": 40}
    assert march.costs() == {"a": 250, "b": 250, "c": 192, "unassigned": 40}
