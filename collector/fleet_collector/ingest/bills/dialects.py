"""What each cloud's columns mean, as DuckDB expressions over one file's columns."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple


def column_key(name: str) -> str:
    """Return what 'lineItem/UsageType' and 'line_item_usage_type' have in common."""
    return re.sub(r"[\W_]+", "", name.casefold())


class Columns:
    """A file's columns by key, each with its expression and whether it is nested."""

    def __init__(self, found: Mapping[str, tuple[str, bool]]) -> None:
        self._found = found

    def has(self, *keys: str) -> bool:
        """Tell whether the file has all of some columns."""
        return all(key in self._found for key in keys)

    def text(self, *keys: str) -> str:
        """Return the first of some columns that has a value. A nested one reads as JSON."""
        found = (self._found[key] for key in keys if key in self._found)
        cells = (f"nullif({f'to_json({s})' if nested else s}::VARCHAR, '')" for s, nested in found)
        return f"coalesce({', '.join((*cells, 'NULL::VARCHAR'))})"

    def word(self, *keys: str) -> str:
        """Return such a text in lower case, and never null."""
        return f"lower(ifnull({self.text(*keys)}, ''))"

    def words(self, *keys: str) -> str:
        """Return several columns as one text."""
        return f"concat_ws(' ', {', '.join(map(self.text, keys))})"

    def period(self, stated: str, start: str) -> str:
        """Return the billing period's start, else that of the month in which the line starts."""
        return f"ifnull({self.text(stated)}, {self.text(start)}[:7] || '-01')"

    def number(self, *keys: str) -> str:
        """Return the first that has a value, else 0. What is no number stops the reading."""
        return f"ifnull(checked_number({self.text(*keys)}, filename, '{keys[-1]}'), 0)"


class LineExpressions(NamedTuple):
    """One line of a bill, whatever its format."""

    period: str  # the billing period's start
    since: str
    until: str
    kind: str  # one of a BillLine's, or 'fee' for a commitment that is yet to be amortized
    resource: str
    name: str
    tags: str
    description: str
    unit: str
    quantity: str
    amount: str  # amortized
    billed: str
    currency: str
    plan: str
    compute: str  # whether it is a virtual machine's
    commitment: str = "NULL::VARCHAR"
    credit: str = "0.0"  # beside the amount, on the same line
    covered: str = "0.0"  # the price of what a 'fee' paid for on this line


def _focus(c: Columns) -> LineExpressions:
    category, pricing = c.word("chargecategory"), c.word("pricingcategory")
    status, commitment = c.word("commitmentdiscountstatus"), c.text("commitmentdiscountid")
    billed, quantity = c.number("billedcost"), c.number("consumedquantity", "pricingquantity")
    prepaid = f"({commitment} IS NOT NULL OR {status} != '' OR {pricing} = 'committed')"
    return LineExpressions(
        period=c.period("billingperiodstart", "chargeperiodstart"),
        since=c.text("chargeperiodstart"),
        until=c.text("chargeperiodend"),
        kind=f"""CASE WHEN {c.word("chargeclass")} = 'correction' THEN 'corrections'
            WHEN {category} = 'tax' THEN 'tax' WHEN {category} = 'credit' THEN 'credits'
            WHEN {category} = 'adjustment' THEN 'corrections'
            WHEN 'unused' IN ({status}, {c.word("capacityreservationstatus")})
                OR contains({c.word("chargedescription")}, 'per unused reservation')
            THEN 'unused_commitment' ELSE 'usage' END""",
        resource=c.text("resourceid"),
        name=c.text("resourcename"),
        tags=c.text("tags"),
        description=c.words("chargedescription", "xskudescription", "xusagetype", "skumeter"),
        unit=f"if({category} = 'purchase', '', {c.word('consumedunit', 'pricingunit')})",
        quantity=f"if({category} = 'purchase', 0, {quantity})",
        # Elsewhere the two should be equal, and only the billed one is bound to the invoice.
        amount=f"""if({prepaid} OR {category} = 'purchase' OR {billed} = 0,
            {c.number("effectivecost", "billedcost")}, {billed})""",
        billed=billed,
        currency=c.text("billingcurrency"),
        plan=f"""CASE WHEN {prepaid} THEN 'committed' WHEN {pricing} = 'dynamic' THEN 'spot'
            WHEN {pricing} = 'standard' THEN 'on-demand' ELSE '' END""",
        compute=f"{c.word('servicecategory')} IN ('compute', 'ai and machine learning', '')",
        commitment=commitment,
    )


def _aws(c: Columns) -> LineExpressions:
    def net(prefix: str, name: str) -> str:
        return c.number(f"{prefix}net{name}", f"{prefix}{name}")

    kind, usage = c.text("lineitemlineitemtype"), c.word("lineitemusagetype")
    reservation = c.text("reservationreservationarn")
    billed = net("lineitem", "unblendedcost")
    return LineExpressions(
        period=c.period("billbillingperiodstartdate", "lineitemusagestartdate"),
        since=c.text("lineitemusagestartdate"),
        until=c.text("lineitemusageenddate"),
        kind=f"""CASE WHEN {kind} = 'Tax' THEN 'tax' WHEN {kind} = 'Refund' THEN 'corrections'
            WHEN {kind} = 'Credit' OR ends_with({kind}, 'Discount') THEN 'credits'
            WHEN {kind} IN ('RIFee', 'SavingsPlanRecurringFee', 'SavingsPlanUpfrontFee')
                OR contains({usage}, 'unusedbox') OR contains({usage}, 'unusedded')
            THEN 'unused_commitment' ELSE 'usage' END""",
        resource=c.text("lineitemresourceid"),
        name=c.text("resourcetagsusername"),
        tags=c.text("resourcetags"),
        description=c.words("lineitemusagetype", "lineitemlineitemdescription"),
        unit=c.word("pricingunit"),
        quantity=f"if(ends_with({kind}, 'Usage'), {c.number('lineitemusageamount')}, 0)",
        amount=f"""CASE {kind}
            WHEN 'SavingsPlanCoveredUsage' THEN {net("savingsplan", "savingsplaneffectivecost")}
            WHEN 'DiscountedUsage' THEN {net("reservation", "effectivecost")}
            WHEN 'SavingsPlanRecurringFee' THEN {c.number("savingsplantotalcommitmenttodate")}
                - {c.number("savingsplanusedcommitment")}
            WHEN 'RIFee' THEN {net("reservation", "unusedrecurringfee")}
                + {net("reservation", "unusedamortizedupfrontfeeforbillingperiod")}
            WHEN 'SavingsPlanNegation' THEN 0 WHEN 'SavingsPlanUpfrontFee' THEN 0
            WHEN 'Fee' THEN if({reservation} IS NULL, {billed}, 0) ELSE {billed} END""",
        billed=billed,
        currency=c.text("lineitemcurrencycode"),
        plan=f"""CASE WHEN {kind} IN ('SavingsPlanCoveredUsage', 'DiscountedUsage') THEN 'committed'
            WHEN contains({usage}, 'spotusage') THEN 'spot' ELSE 'on-demand' END""",
        compute=f"regexp_matches({usage}, '(box|spot|dedicated|host)usage')",
        commitment=c.text("savingsplansavingsplanarn", "reservationreservationarn"),
    )


def _google(c: Columns) -> LineExpressions:
    stated = c.text("credits")

    def credited(test: str, flat: str = "0") -> str:
        """A CSV cannot nest, so there they are JSON, or else one sum."""
        listed = f"""from_json({stated}, '[{{"amount": "DOUBLE", "type": "VARCHAR"}}]')"""
        chosen = f"[each.amount FOR each IN {listed} IF {test}]"
        return (
            f"CASE WHEN {stated} IS NULL OR {stated} = '[]' THEN 0 "
            f"WHEN starts_with({stated}, '[') THEN ifnull(list_sum({chosen}), 0) ELSE {flat} END"
        )

    kind, sku, cost = c.word("costtype"), c.word("skudescription"), c.number("cost")
    promotion = "ifnull(each.type, 'PROMOTION') = 'PROMOTION'"
    covered = credited("each.type = 'COMMITTED_USAGE_DISCOUNT'")
    return LineExpressions(
        period=f"""regexp_replace({c.period("invoicemonth", "usagestarttime")},
            '^(\\d{{4}})(\\d\\d)$', '\\1-\\2-01')""",
        since=c.text("usagestarttime"),
        until=c.text("usageendtime"),
        kind=f"""CASE WHEN {kind} = 'tax' THEN 'tax'
            WHEN {kind} NOT IN ('', 'regular') OR {c.text("adjustmentinfoid")} IS NOT NULL
            THEN 'corrections' WHEN starts_with({sku}, 'commitment') THEN 'fee' ELSE 'usage' END""",
        resource=c.text("resourceglobalname"),
        name=c.text("resourcename"),
        tags=c.text("labels"),
        description=c.words("skudescription"),
        unit=c.word("usagepricingunit", "usageunit"),
        quantity=c.number("usageamountinpricingunits", "usageamount"),
        amount=f"{cost} + {credited(f'NOT {promotion}')}",
        billed=f"{cost} + {credited('true', c.number('credits'))}",
        currency=c.text("currency"),
        plan=f"""CASE WHEN {covered} < 0 THEN 'committed'
            WHEN contains({sku}, 'preemptible') THEN 'spot' ELSE 'on-demand' END""",
        compute="false",
        credit=credited(promotion, c.number("credits")),
        covered=f"-({covered})",
    )


class Dialect(NamedTuple):
    """A format, and the columns without which a file is not in it."""

    name: str
    needs: tuple[str, ...]
    meaning: Callable[[Columns], LineExpressions]


DIALECTS = (
    Dialect("FOCUS", ("billedcost", "chargeperiodstart"), _focus),
    Dialect(
        "AWS CUR", ("lineitemunblendedcost", "lineitemlineitemtype", "lineitemusagestartdate"), _aws
    ),
    Dialect("Google Cloud", ("skudescription", "cost", "usagestarttime"), _google),
)

# Instance types that have accelerators, at AWS and Azure.
INSTANCE = (
    r"\b(p[2-9]|gr?[2-9]|inf\d|trn\d|dl\d)[a-z0-9-]*\.(\d*x?large|metal)"
    r"|(\b|_)n[cdv]\d{1,3}[a-z]*\d*(v\d)?(\b|_)"
)
# Google bills each accelerator's hours on a line of their own.
PER_DEVICE = r"(gpu|tpu|nvidia|\bv\d[ep]\b).*( running in | attached to )|\btpu"
PER_DEVICE_UNIT = "gpu|device.?h"
# The cores and memory of those of Google's machine families that always have GPUs.
_FAMILY_PART = r"\b(a[234][a-z]*|g[24]) (custom )?(instance )?(core|cpu|ram)\b"
ACCELERATOR = (
    rf"{INSTANCE}|{PER_DEVICE}|{_FAMILY_PART}|\ba[234]x?-\w+gpu|\bg[24]-standard"
    r"|\bgpus?\b|nvidia|trainium|inferentia|\b(g?[ahbv][1-3]00|a10g|l40s|mi[23]\d\d[ax]?)\b"
)
# The rest of a machine, which counts if its accelerators are on the bill.
MACHINE_PART = r"\b(core|[ov]?cpu|ram|memory)\b"
# Lines that repeat a machine's hours.
SURCHARGE = rf"{_FAMILY_PART}|software|licens(e|ing) fee|mbps|ebsoptimized|workstation"
