"""Who is charged what, with figures worked out by hand."""

import csv
import io
from decimal import Decimal

import pytest
from pytest import approx
from typer.testing import CliRunner

from fleet_collector.views import statements as views
from fleet_core.errors import InputError
from fleetctl.commands.statements import app
from tests.collector.closing.months import (
    APRIL_3,
    LATE_IS_FINE,
    MARCH,
    close,
    reprice,
    statements,
)
from tests.support.books import Host, at, gpu, price_list, serving

START = at("2026-03-10T00:00")
POOLS = "accelerator,count,from,until,site,price,team\n"
RULES = "site,provider,accelerator,rule,team,weight\n"
CENTRES = "if_label,if_value,set_label,set_value\nteam,x,centre,c1\nteam,z,centre,c2\n"


def pool(count, site="", team=""):
    return f"A100-SXM-80GB,{count},2026-03-10,2026-03-10T01:00Z,{site},1,{team}\n"


def run(books, host, site, team, workload, devices=1, name="H100-SXM", busy=0.5):
    cards = [gpu(n, busy, name=name, owner=0 if workload else None) for n in range(devices)]
    agent = Host(host, start=START, site=site, epoch=host, team=team)
    books.send(agent.sample(devices=cards, workloads=[serving(workload)] if workload else ()))


@pytest.fixture
def fleet(open_books):
    """On AWS, x spends $4 for one hour and y $2 for two, and $12 is unused. On GCP, z spends $4."""
    books = open_books(
        now=APRIL_3,
        toml=LATE_IS_FINE,
        prices=price_list("H100-SXM,4,device-hour", "L4,1,device-hour"),
        sites="site,provider\niad,Amazon\nams,gcp\n",
        capacity=POOLS + pool(12, "iad"),
        mappings=CENTRES,
    )
    run(books, "a", "iad", "x", "chat")
    run(books, "b", "iad", "y", "embed", 2, "L4")
    run(books, "c", "ams", "z", "train")
    return books


def owed(result):
    return {each.payer: (each.direct, each.idle_share) for each in result.statements}


@pytest.mark.parametrize(
    ("rules", "shares"),
    [
        ("", {"x": 8, "y": 4}),
        (",,,spend", {"x": 4.8, "y": 2.4, "z": 4.8}),
        (",AWS,,GPU-hours", {"x": 4, "y": 8}),
        ("each,,,gpu hours\n,,,central", {"x": 4, "y": 8}),
        ("each,,,spend\n,,A100,weights,Z,3\n,,A100,weights,new,1", {"z": 9, "new": 3}),
        ("iad,,,central\n,aws,,spend", {"kept central": 12}),
        (",,each,spend", {"kept central": 12}),
    ],
)
def test_idle_capacity_is_shared_by_its_pools_rule(fleet, rules, shares):
    fleet.write_tables(sharing=f"{RULES}{rules}\n")
    result = statements(fleet)
    assert {payer: share for payer, (_, share) in owed(result).items() if share} == shares
    assert {payer: own for payer, (own, _) in owed(result).items() if own} == {
        "x": 4,
        "y": 2,
        "z": 4,
    }
    assert (result.total.total, [each.amount for each in result.pools]) == (22, [12])


def test_only_what_nobody_held_or_owns_is_shared(fleet):
    reprice(fleet, capacity=POOLS + pool(5, "iad", "y") + pool(10))
    fleet.restart()
    run(fleet, "d", "ams", "", "", busy=0.25)
    result = statements(fleet)
    # The commitment without a site is for all three, and the spare GPU's idle time is GCP's.
    assert owed(result) == {"z": (4, 4 + 3), "y": (2 + 5, 2), "x": (4, 4), "unassigned": (1, 0)}


def test_a_split_follows_each_team_to_its_cost_centre(fleet):
    fleet.write_tables(splits="workload,team,percent\nChat,x,25%\nchat,y,25%\nchat,Z,50%\n")
    assert owed(statements(fleet)) == {"x": (1, 2), "y": (3, 6), "z": (6, 4)}
    by_centre = {"c1": (1, 2), "c2": (6, 4), "unassigned": (3, 6)}
    assert owed(statements(fleet, by="Centre")) == by_centre
    with pytest.raises(InputError, match="unknown dimension 'center'"):
        statements(fleet, by="center")


def test_a_closed_month_and_its_adjustments_keep_the_rules_that_it_closed_with(fleet):
    assert "DRAFT" in views.as_html(statements(fleet))
    close(fleet)
    before = views.as_html(statements(fleet)), views.as_csv(statements(fleet, by="centre"))
    reprice(
        fleet,
        sharing=f"{RULES},,,central\n",
        splits="workload,team,percent\nchat,y,100\n",
        mappings=CENTRES.replace("c1", "c9"),
        capacity=POOLS + pool(15, "iad"),
    )
    assert (
        views.as_html(statements(fleet)),
        views.as_csv(statements(fleet, by="centre")),
    ) == before
    april = statements(fleet, "2026-04")
    assert {each.payer: each.adjustments for each in april.statements} == {"x": 2, "y": 1}


@pytest.mark.parametrize(("currency", "total"), [("USD", "10.33"), ("JPY", "10")])
def test_the_smallest_coins_add_up(open_books, currency, total):
    books = open_books(
        now=APRIL_3,
        toml=f'currency = "{currency}"\n{LATE_IS_FINE}',
        prices=price_list("H100-SXM,1.333333,device-hour"),
        capacity=POOLS + pool(1),
    )
    for number in range(7):
        run(books, f"h{number}", "iad", f"t{number}", "chat")
    result = statements(books)
    rows = list(csv.DictReader(io.StringIO(views.as_csv(result))))
    assert sum(Decimal(row["amount"]) for row in rows) == Decimal(total)
    assert result.total.total == float(total)
    for each in result.statements:
        own = sum(Decimal(row["amount"]) for row in rows if row["payer"] == each.payer)
        assert float(own) == each.total == approx(10.333331 / 7, abs=10**-result.decimals)


def test_a_folder_gets_each_payers_files_and_names_stay_text(fleet, tmp_path):
    for host, team in enumerate(["../<b>=1", "=b=1", "All"]):
        run(fleet, f"odd{host}", "ams", team, "<i>")
    options = ["2026-03", "--config", str(fleet.config)]
    done = CliRunner().invoke(app, [*options, "--folder", str(out := tmp_path / "out")])
    assert "Wrote 14 files" in done.output
    assert len(files := {path.name: path.read_text() for path in out.iterdir()}) == 14
    assert "&lt;b&gt;" in files["2026-03-all.html"]
    assert "<i>" not in files["2026-03-all.html"]
    assert "'=b=1" in files["2026-03-all.csv"]
    assert "by spend: $4.00 of $6.00" in files["2026-03-x.html"]
    assert "embed" not in files["2026-03-x.html"] + files["2026-03-x.csv"]
    assert "$12.00" in CliRunner().invoke(app, [*options, "--only", "X"]).output


def test_a_report_spreads_within_pools_and_knows_providers(fleet):
    def costs(by="team", **options):
        rows = fleet.rows(by, **MARCH, **options).items()
        return {name: row["cost"] for name, row in rows if row["cost"]}

    assert costs("provider") == approx({"aws": 18, "gcp": 4})
    assert costs(spread=True) == approx({"x": 8.8, "y": 4.4, "z": 8.8})
    assert costs(spread=True, pools=["provider"]) == approx({"x": 12, "y": 6, "z": 4})
    assert costs(spread=True, pools=["site,accelerator"])["unassigned"] == approx(12)
    with pytest.raises(InputError, match="needs --spread-unassigned"):
        costs(pools=["site"])


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize(
    ("chip", "rules"),
    [
        ("H200-NVL", ",,H200,weights,wrong,1\n,,,weights,right,1"),
        ("H100-SXM", ",,H100,weights,wrong,1\n,,H100-SXM,weights,right,1"),
        ("A100-SXM-80GB", ",,A100,weights,wrong,1\n,,A100-80GB,weights,right,1"),
    ],
)
def test_a_rule_names_chips_as_a_price_does(open_books, chip, rules, closed):
    capacity = f"{POOLS}{chip},12,2026-03-10,2026-03-10T01:00Z,,1,\n"
    books = open_books(now=APRIL_3, toml=LATE_IS_FINE, capacity=capacity, sharing=RULES + rules)
    run(books, "a", "iad", "x", "chat", name=chip)
    if closed:
        close(books)
    assert owed(statements(books)) == {"x": (1, 0), "right": (0, 11)}
