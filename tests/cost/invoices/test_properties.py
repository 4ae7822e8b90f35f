"""Whatever the bill and the ledger hold, the causes add up, and so does an adopted month."""

from decimal import Decimal
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from fleet_cost.catalogue import load_catalogue
from fleet_cost.invoices.adoption import adopt, invoiced_books
from fleet_cost.invoices.causes import differences
from fleet_cost.invoices.lines import BillLine, Metered, Payer
from fleet_cost.invoices.matching import match, settle_hours
from fleet_cost.tariffs import Tariffs
from fleet_cost.terms import Terms
from fleet_cost.usage import Account, Amounts

DAY = 86400
EDGES = [DAY, 2 * DAY, 3 * DAY]
IDS = {"i-1": ["a"], "i-2": ["a", "b"], "i-3": ["b", "c"], "i-4": ["gone"]}
POOL = "unused H100-SXM capacity"


def thousandths(low, high):
    return st.integers(low * 1000, high * 1000).map(lambda number: number / 1000)


LINES = st.builds(
    BillLine,
    kind=st.sampled_from([*["usage"] * 4, "unused_commitment", "credits", "tax", "corrections"]),
    amount=thousandths(-1000, 100_000),
    resource=st.sampled_from(["", "i-1", "i-2", "i-3", "i-4", "i-5"]),
    name=st.sampled_from(["", "", "A", "d"]),
    description=st.sampled_from(["", "H100"]),
    since=st.sampled_from([None, 0, DAY, 2.5 * DAY, 9 * DAY]),
    until=st.sampled_from([None, 2 * DAY, 9 * DAY]),
    hours=thousandths(-2, 100),
    per=st.sampled_from(["", "host", "device"]),
)
HOSTS = st.dictionaries(
    st.sampled_from([*"abcde", POOL]),
    st.tuples(st.lists(thousandths(0, 200), min_size=2, max_size=2), thousandths(0, 9000)),
)


@settings(max_examples=100)
@given(st.lists(LINES, max_size=8), HOSTS)
def test_causes_add_up_exactly_and_adoption_gives_the_bill(lines, hosts):
    metered = {
        name: Metered(Payer("" if name == POOL else name, accelerator="H100-SXM"), *each, devices=4)
        for name, each in hosts.items()
    }
    matches = match(lines, metered, IDS, load_catalogue())
    settle_hours(matches)
    bill = sum(Decimal(str(line.amount)) for line in lines)
    ledger = sum(Decimal(str(cost)) for _, cost in hosts.values())
    assert sum(each.amount for each in differences(matches)) == bill - ledger

    if bill > 0:
        adoption, tariffs, costs = adopt(matches, EDGES, "UTC", complete=True), Tariffs(Terms()), []
        for day, span in enumerate(pairwise(EDGES)):
            books = {
                Account(host=m.payer.host, accelerator="H100-SXM"): Amounts(
                    busy_s=m.hours[day] * 3600
                )
                for m in metered.values()
            }
            costs += [a.cost for a in invoiced_books(adoption, tariffs, *span, books).values()]
        assert min(costs) >= 0
        assert sum(costs) == approx(float(bill), abs=1e-6)
