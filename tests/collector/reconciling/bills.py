"""Bills in each format, and a month to compare them with."""

import csv
import io

from fleet_collector.app.invoices import Reconciling, reconcile_month, undo_bill

P5 = "$98.32 per On Demand Linux p5.48xlarge Instance Hour"


class March:
    def __init__(self, books):
        self.books = books

    def write(self, text, name="bill.csv"):
        (path := self.books.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def reconcile(self, bill, month="2026-03", **options):
        """Take a bill's text or its path."""
        path = self.write(bill) if isinstance(bill, str) else bill
        books = self.books
        result, self.applied = reconcile_month(
            books.settings, [path], month, Reconciling(**options), lambda: books.now
        )
        return result

    def undo(self):
        return undo_bill(self.books.settings, "2026-03", lambda: self.books.now)

    def costs(self, by="host", since="2026-03-01", until="2026-04-01"):
        rows = self.books.rows(by, since=since, until=until)
        return {name: round(row["cost"], 6) for name, row in rows.items()}


def causes(result):
    return {each.kind: round(each.amount, 6) for each in result.causes if each.amount}


def sheet(rows):
    out = io.StringIO()
    writer = csv.DictWriter(out, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def focus(resource, cost, hours=24, day=2, **more):
    return {
        "BilledCost": cost,
        "EffectiveCost": cost,
        "BillingCurrency": "USD",
        "BillingPeriodStart": "2026-03-01T00:00:00Z",
        "ChargePeriodStart": f"2026-03-{day:02}T00:00:00Z",
        "ChargePeriodEnd": f"2026-03-{day + 1:02}T00:00:00Z",
        "ChargeCategory": "Usage",
        "ChargeDescription": P5,
        "ConsumedQuantity": hours,
        "ConsumedUnit": "Hours",
        "ResourceId": resource,
        "ServiceCategory": "Compute",
    } | more


def cur(kind, resource, cost, hours=24, usage="BoxUsage:p5.48xlarge", **more):
    return {
        "bill_billing_period_start_date": "2026-03-01T00:00:00.000Z",
        "line_item_usage_start_date": "2026-03-02T00:00:00.000Z",
        "line_item_usage_end_date": "2026-03-03T00:00:00.000Z",
        "line_item_line_item_type": kind,
        "line_item_resource_id": resource,
        "line_item_usage_type": usage,
        "line_item_usage_amount": hours,
        "line_item_unblended_cost": cost,
        "line_item_currency_code": "USD",
        "pricing_unit": "Hrs",
    } | more


def google(name, sku, cost, quantity, off=(), unit="hour", kind="regular"):
    return {
        "sku": {"description": sku},
        "invoice": {"month": "202603"},
        "usage_start_time": "2026-03-02 00:00:00 UTC",
        "usage_end_time": "2026-03-03 00:00:00 UTC",
        "resource": {
            "name": name and f"projects/1/instances/{name}",
            "global_name": name and f"//compute.googleapis.com/projects/1/instances/77{name}",
        },
        "cost": cost,
        "currency": "USD",
        "cost_type": kind,
        "usage": {"amount_in_pricing_units": quantity, "pricing_unit": unit},
        "credits": [{"type": key, "amount": amount} for key, amount in dict(off).items()],
    }
