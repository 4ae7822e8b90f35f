"""Plain invoices, as GPU clouds and people write them."""

import pytest

from fleet_core.errors import InputError
from tests.collector.reconciling.bills import causes
from tests.support.books import DAY, Host, gpu


@pytest.mark.parametrize(
    "bill",
    [
        "host,hours,amount\na,24,240\nb,30,240\nc,24,192\n",
        "instance_id,gpu_hours,cost\ni-0aaa,48,240\nB.example.com,60,240\nc,48,192\n",
        "Name,Quantity,Total\na,48,$240.00\nb,60,$240.00\nc,48,$192.00\nTotal due,,$672.00\n",
        "\ufeffInvoice\nItem;Hours;Amount (USD)\na (2x H100);24;240,00\nb;30;240,00\nc;24;192\n",
        "description,gpu_hours,amount\nH100 SXM,156,672\nObject storage,,50\n",
        "host,hours,amount\nH100,156,672\n",
        "host,hours,amount,date\na,24,240,2026-03\nb,30,240,2026-03\nc,24,192,2026-03\nc,1,8,2026-04",
        "host,hours,amount,period\na,24,240,March 2026\nb,30,240,Mar 2026\nc,24,192,March 2026\n",
        "host,item,hours,amount\na,Reserved (20% discount),24,240\nb,H100 incl. VAT,30,240\n"
        "c,Instance with local storage,24,192\nc,Storage for H100 node,744,50\n",
        "item,gpu_hours,amount\nPrevious balance,,900\nH100,156,672\nFilesystem,9,5\nIPv4,1,3",
    ],
    ids=range(10),
)
def test_each_way_of_writing_it_gives_the_same_causes(march, bill):
    assert causes(march.reconcile(bill)) == {"rate": 48, "hours": 48}


def test_credits_tax_and_negative_amounts_in_their_usual_spellings(march):
    bill = (
        "host,hours,amount\na,24,192\nb,24,192\nc,30,240\nc,-6,-48\nh100-07,1,9\n"
        "a,,(10.00)\nPromotional credit,,-$5\nRefund for February,,2.00 CR\nVAT 20%,,100\n"
    )
    result = march.reconcile(bill)
    assert causes(result) == {"not_monitored": 9, "credits": -15, "tax": 100, "corrections": -2}


def test_without_hours_the_difference_is_unexplained(march):
    result = march.reconcile("host,description,amount\na,H100,200\nb,H100,192\nc,H100,192\n")
    assert causes(result) == {"unexplained": 8}
    assert "states no hours for 3 machines" in result.notes[-1]


def test_each_variant_of_a_chip_gets_its_own_line(march):
    march.books.send(Host("d").sample(DAY, [gpu(name="NVIDIA H100 PCIe")]))
    march.reconcile("item,gpu_hours,amount\nH100 SXM5,144,600\nH100 PCIe,24,10\n", apply=True)
    assert march.costs("accelerator") == {"H100-SXM": 600, "H100-PCIe": 10}


def test_a_currency_sign_needs_a_rate(march):
    bill = "host,hours,amount\na,24,€160\n"
    with pytest.raises(InputError, match="line 2: the bill is in EUR"):
        march.reconcile(bill)
    assert march.reconcile(bill, exchange=("EUR", 1.25)).invoice_total == 200


@pytest.mark.parametrize(
    ("bill", "message"),
    [
        ("host,hours,amount\na,24,\n", "line 2: amount has no value"),
        ("host,hours,amount\na,many,1\n", "line 2: hours 'many' is not a number"),
        ("Box,hours,amount\na,24,1\n", "--column Box=host"),
        ("host,amount,period\na,1,1 to 31 March\n", "leave that column out with --column"),
        ("host,amount,date\na,1,2026-04-01\n", "its dates are in 2026-04"),
    ],
)
def test_bad_input_names_the_line_and_the_fix(march, bill, message):
    with pytest.raises(InputError, match=message):
        march.reconcile(bill)
