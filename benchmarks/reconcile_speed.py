"""How long `fleetctl reconcile` takes over ten million simulated FOCUS lines, and in what memory.

python -m benchmarks.reconcile_speed [LINES]

The bill is hourly, in gzip parts of 44 columns. One line in seven is a GPU machine's.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

LINES, PARTS, HOURS = 10_000_000, 10, 744
GPU_EVERY, GPU_PRICE = 7, 98.32
TARGET_SECONDS, TARGET_MIB = 60, 1024

_FIXED = {
    "BillingAccountId": "1234567890123",
    "BillingAccountName": "Simulated",
    "BillingCurrency": "USD",
    "BillingPeriodStart": "2026-03-01T00:00:00Z",
    "BillingPeriodEnd": "2026-04-01T00:00:00Z",
    "ChargeCategory": "Usage",
    "ChargeFrequency": "Usage-Based",
    "PricingCategory": "Standard",
    "ServiceCategory": "Compute",
    "ServiceName": "Amazon Elastic Compute Cloud",
    "AvailabilityZone": "us-east-1b",
    "RegionId": "us-east-1",
    "RegionName": "US East (N. Virginia)",
    "ResourceType": "instance",
    "SkuId": "4GQWNPC9K2PZAY97",
    "SkuPriceId": "4GQWNPC9K2PZAY97.JRTCKXETXF.6YS6EN2CT7",
    "SubAccountId": "11353890204",
    "SubAccountName": "Simulated",
    **dict.fromkeys(("InvoiceIssuerName", "ProviderName", "PublisherName"), "Amazon Web Services"),
    **dict.fromkeys(("ChargeClass", "ResourceName", "InvoiceId"), ""),
    **{f"CommitmentDiscount{part}": "" for part in ("Category", "Id", "Name", "Status", "Type")},
}
_PRICED = ("BilledCost", "EffectiveCost", "ListCost", "ContractedCost", "ListUnitPrice")


def write_part(path: Path, first: int, last: int) -> None:
    """Write some lines. Each resource has one for every hour, but for the many short-lived ones."""
    stamp = "strftime(TIMESTAMP '2026-03-01' + to_hours(n % {} + {}), '%Y-%m-%dT%H:%M:%SZ')"
    columns = {name: f"nullif('{text}', '')" for name, text in _FIXED.items()} | {
        **dict.fromkeys(_PRICED, f"if(sort = 0, {GPU_PRICE}, hash(n) % 100000 / 1e6)"),
        **dict.fromkeys(("ConsumedQuantity", "PricingQuantity"), "1.0"),
        **dict.fromkeys(("ConsumedUnit", "PricingUnit"), "if(sort < 4, 'Hours', 'GB')"),
        "ChargePeriodStart": stamp.format(HOURS, 0),
        "ChargePeriodEnd": stamp.format(HOURS, 1),
        "ChargeDescription": f"""CASE WHEN sort = 0
            THEN '${GPU_PRICE} per On Demand Linux p5.48xlarge Instance Hour'
            WHEN sort < 4 THEN '$0.34 per On Demand Linux c5.2xlarge Instance Hour'
            ELSE '$0.01 per GB - regional data transfer - in/out/between EC2 AZs' END""",
        "ResourceId": f"printf('i-%017x', hash(if(sort IN (3, 6), n, n // {HOURS})))",
        "Tags": f"""printf('{{"Name": "node-%d", "environment": "prod"}}', n // {HOURS})""",
    }
    duckdb.sql(
        f"SELECT {', '.join(f'{sql} AS {name}' for name, sql in columns.items())} FROM ("
        f"SELECT n, n // {HOURS} % {GPU_EVERY} AS sort FROM range({first}, {last}) AS lines(n))"
    ).write_csv(str(path), compression="gzip")


def main() -> None:
    """Print the figures, and fail if they miss the targets or the total is wrong."""
    lines = int(sys.argv[1]) if sys.argv[1:] else LINES
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "bill").mkdir()
        for part in range(PARTS):
            edges = (lines * each // PARTS for each in (part, part + 1))
            write_part(folder / f"part-{part}.csv.gz", *edges)
        (config := Path(scratch) / "collector.toml").write_text('state_dir = "state"\n')
        command = ["reconcile", folder, "--month", "2026-03", "-c", config, "--format", "json"]
        began = time.monotonic()
        child = subprocess.Popen(
            [sys.executable, "-m", "fleetctl", *command], stdout=subprocess.PIPE
        )
        output = child.stdout.read()
        _, _, used = os.wait4(child.pid, 0)
        seconds, mib = time.monotonic() - began, used.ru_maxrss / 1024
    result = json.loads(output)
    expected = sum(n // HOURS % GPU_EVERY == 0 for n in range(lines))
    assert result["accelerator_lines"] == expected
    assert abs(result["invoice_total"] - expected * GPU_PRICE) < 0.005
    print(
        f"{lines:,} lines, {expected:,} of them for {len(result['machines']):,} GPU machines: "
        f"{seconds:.1f} s, {used.ru_utime + used.ru_stime:.1f} s of CPU on {os.cpu_count()} cores, "
        f"{mib:.0f} MiB"
    )
    if seconds > TARGET_SECONDS or mib > TARGET_MIB:
        sys.exit(f"over {TARGET_SECONDS} s or {TARGET_MIB} MiB")


if __name__ == "__main__":
    main()
