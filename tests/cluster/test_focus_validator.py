"""The FOCUS export, through the FinOps Foundation's validator."""

import csv
import re
import subprocess

import pytest

from fleet_collector.web.questions import AskExport
from tests.collector.closing.months import close, reprice
from tests.support.books import HOUR, Host, at, gpu, price_list, serving
from tests.support.processes import cluster_folder

SUPPORTED = """
    ACCOUNT_NAMING COMMITMENT_DISCOUNT MULTIPLE_PRICING_CATEGORIES USAGE_MEASUREMENT SUB_ACCOUNT
    BILLING_BASED_ON_PROVISIONED_RESOURCES RESOURCE_TYPE_ASSIGNMENT REGION TAGGING
"""
# docs/exports.md says why these do not apply.
ON_AN_INVOICE = {"InvoiceId-C-005-C"}
INVERTED = {f"CommitmentDiscountStatus-C-00{number}-C" for number in (0, 2, 4)}


def validate(path, *options):
    """Return the rules that pass and those that fail."""
    folder = cluster_folder("focus")
    command = [folder / "bin/focus-validator", "--data-file", path, "--validate-version", "1.2"]
    # It finds its list of currencies only from the folder that it is installed in.
    (packages,) = folder.glob("lib/python3.12/site-packages")
    done = subprocess.run(
        [*command, "--block-download", *options], cwd=packages, capture_output=True, text=True
    )
    assert "Validation Results" in done.stdout, done.stderr
    return (set(re.findall(rf"(\S+): {verdict} ", done.stdout)) for verdict in ("PASS", "FAIL"))


@pytest.mark.parametrize("strict", [False, True])
def test_only_the_rules_that_do_not_apply_fail(open_books, tmp_path, strict):
    books = open_books(
        prices=price_list("H100-SXM,2,device-hour", "H100-SXM,1,device-hour,,,,b,spot"),
        capacity="accelerator,count,from,until,price\nL4,2,2026-03-01,2026-04-01,0.5\n",
        sites="site,provider\nams,aws\n",
        toml=f"[report]\nfocus_strict = {str(strict).lower()}\n",
    )
    a, b, c, d = map(Host, "abcd")
    for _ in range(30):
        books.send(
            a.sample(HOUR, [gpu(0, owner=0), gpu(1)], [serving(team="search")]),
            b.sample(),
            c.sample(HOUR, [gpu(name="Mystery")]),
            d.sample(HOUR, [gpu(name="NVIDIA L4")]),
        )
    books.now = at("2026-04-02T00:00")
    close(books)
    reprice(books, prices=price_list("H100-SXM,1.5,device-hour"))
    export = AskExport(format="focus", since="2026-03-01").answer(books.settings, books.now)
    assert b"Correction" in export.body
    (path := tmp_path / "focus.csv").write_bytes(export.body)

    criteria = ",".join(f"{name}_SUPPORTED" for name in SUPPORTED.split())
    passed, failed = validate(path, *(("--applicability-criteria", criteria) if strict else ()))
    assert failed == ON_AN_INVOICE | (INVERTED if strict else set())
    assert {"InvoiceId-C-003-C", "BilledCost-C-000-M", "ServiceSubcategory-C-001-M"} <= passed
    # What the inverted rule means to check.
    rows = csv.DictReader(export.body.decode().splitlines())
    states = {(bool(row["CommitmentDiscountId"]), row["CommitmentDiscountStatus"]) for row in rows}
    assert states == {(False, ""), (True, "Used"), (True, "Unused")}
