"""Labels from the tables, the mapping table, and how names match."""

import pytest

from fleet_core.errors import InputError
from fleet_cost.pricing import price_silence
from fleet_cost.tables.doubts import doubts
from fleet_cost.tariffs import Tariffs
from fleet_cost.usage import Series

MARCH = 1772323200
MAPPINGS = """if_label,if_value,set_label,set_value,from
team,search,Cost Centre,cc-1,
team,search,cost_centre,cc-2,2026-03-01
team,*,cost_centre,cc-0,
namespace,Search-Prod,team,search,
user,ann,team,ads,
team,unassigned,cost_centre,overhead,
"""


def gpu(host="gpu-01", own=None, labels=None, **fields):
    own, labels = (tuple(sorted((each or {}).items())) for each in (own, labels))
    return Series(host, accelerator="H100-SXM", labels=labels, workload_labels=own, **fields)


def account(tables, series, time=MARCH):
    return Tariffs(tables.terms).of(series, time).account


def test_a_workloads_label_beats_the_hosts_table_which_beats_the_agent(load):
    tables = load(hosts="host;Label Project;label_customer;label_env\ngpu-01;table;table;\n")
    agent = dict.fromkeys(("project", "customer", "env"), "agent")
    found = account(tables, gpu(own={"project": "own"}, labels=agent))
    assert dict(found.labels) == {"project": "own", "customer": "table", "env": "agent"}
    assert tables.label_keys == ("customer", "env", "project")
    assert not tables.warnings


@pytest.mark.parametrize(
    ("series", "team", "centre"),
    [
        (gpu(own={"namespace": "search-prod"}), "search", "cc-2"),
        (gpu(team="infra"), "infra", "cc-0"),
        (gpu(), "", "overhead"),
        # What follows from the workload beats what the host states, down the whole chain.
        (
            gpu(team="infra", own={"namespace": "search-prod"}, labels={"cost_centre": "x"}),
            "search",
            "cc-2",
        ),
        (gpu(team="infra", labels={"namespace": "search-prod"}), "search", "cc-2"),
        # Otherwise a stated value stands.
        (gpu(workload_team="ads", own={"namespace": "search-prod"}), "ads", "cc-0"),
        (gpu(team="search", labels={"cost_centre": "x"}), "search", "x"),
        # Of two sources, the first in the table.
        (gpu(own={"namespace": "search-prod", "user": "ann"}), "search", "cc-2"),
    ],
)
def test_the_mapping_table_derives_in_chains(load, series, team, centre):
    found = account(load(mappings=MAPPINGS), series)
    assert (found.team, found.value("cost_centre")) == (team, centre)


def test_a_mapping_holds_from_its_date(load):
    found = account(load(mappings=MAPPINGS), gpu(team="search"), MARCH - 1)
    assert found.labels == (("cost_centre", "cc-1"),)


def test_a_mapping_takes_a_family_of_accelerators(load):
    tables = load(mappings="if_label,if_value,set_label,set_value\naccelerator,h100,tier,top")
    assert account(tables, gpu()).labels == (("tier", "top"),)
    assert doubts(tables, [gpu()], MARCH) == []


def test_unused_capacity_has_labels_of_its_own_and_derived_ones(load):
    tables = load(
        capacity="accelerator,count,from,term,price,team,label_project\n"
        "L4,1,2026-01-01,1y,1,search,p",
        mappings=MAPPINGS,
    )
    books = price_silence(Tariffs(tables.terms), MARCH - 3600, MARCH + 7200)
    assert {(a.value("project"), a.value("cost_centre")): books[a].cost for a in books} == {
        ("p", "cc-1"): 1,
        ("p", "cc-2"): 2,
    }


@pytest.mark.parametrize(
    ("table", "text", "message"),
    [
        ("mappings", MAPPINGS + "cost_centre,a,namespace,b", "line .* in a cycle"),
        ("mappings", MAPPINGS + "team,a,team,b", r"line 8: .* \(team to team\)"),
        ("mappings", MAPPINGS + "team,a,site,b", "line 8: set_label 'site' is built in"),
        ("mappings", MAPPINGS + "plan,spot,project,b", "line 8: if_label 'plan' is known only"),
        ("mappings", MAPPINGS + "user,ANN,team,b", "line 8: conflicts with line 6"),
        ("mappings", MAPPINGS + "user,a*,team,b", r"line 8: if_value 'a\*' is a pattern"),
        ("hosts", "host,label_a,Label A\na,b,c", "line 1: columns 2 and 3 are both label_a"),
        ("budgets", "project,monthly_budget\na,1", "line 2: team has no value.* label_project"),
    ],
)
def test_a_fault_is_refused(load, table, text, message):
    with pytest.raises(InputError, match=f"{table}.csv: {message}"):
        load(**{table: text})


def test_a_column_that_can_name_no_label_is_left_out_with_a_warning(load):
    tables = load(hosts="host,label_team,label_2,label_project\ngpu-01,a,b,c")
    assert account(tables, gpu()).labels == (("project", "c"),)
    assert tables.warnings[0].endswith("columns not used: label_team, label_2")


@pytest.mark.parametrize(
    ("rows", "reported", "matches"),
    [
        (["GPU-01"], "gpu-01", True),
        (["gpu-01.example.net"], "GPU-01", True),
        (["gpu-01"], "gpu-01.example.net", True),
        (["gpu-01.example.net"], "gpu-01.example.org", False),
        (["gpu-01.example.net", "gpu-01.example.org"], "gpu-01", False),
        (["10"], "10.0.0.1", False),
    ],
)
def test_hosts_match_alike_in_every_table(load, rows, reported, matches):
    def table(header, row):
        return "\n".join([header, *map(row.format, rows)])

    tables = load(
        hosts=table("host,team", "{},x"),
        prices=table("accelerator,price,per,host", ",1,device-hour,{}"),
        capacity=table("accelerator,count,from,term,price,host", "H100-SXM,1,2026-01-01,1y,2,{}"),
        mappings=table("if_label,if_value,set_label,set_value", "host,{},project,p"),
    )
    tariff = Tariffs(tables.terms).of(gpu(reported), MARCH)
    found = (tariff.account.team, tariff.price, tariff.pools, tariff.account.labels)
    assert list(map(bool, found)) == [matches] * 4
    assert tariff.account.host == reported
    assert (not doubts(tables, [gpu(reported)], MARCH)) is matches


def test_sites_racks_and_teams_match_in_any_case(load):
    tables = load(
        hosts="host,site,rack,team\ngpu-02,ams1,r1,search\n",
        prices="accelerator,price,per,site\nH100-SXM,2,device-hour,Ams1\n",
        sites="site,pue\nAMS1,1.3\n",
        racks="rack,budget_watts,site\nR1,450,aMs1\n",
    )
    series = gpu(site="AMS1", rack="R1", team="Search")
    tariff = Tariffs(tables.terms).of(series, MARCH)
    assert (tariff.rate, tariff.site.pue, tables.rack_budget("ams1", "r1")) == (2, 1.3, 450)
    assert tariff.account[:4] == ("ams1", "r1", "gpu-01", "search")


def test_the_chips_that_only_a_price_list_has_are_named_together(load):
    tables = load(prices="accelerator,price,chips\nH100,32,8\nT4,1,1\nL4,1,1")
    assert doubts(tables, [gpu()], MARCH) == [
        "the prices table has rows for L4, T4, which match no known device"
    ]


def test_rows_that_match_nothing_and_doubtful_names_are_named(load):
    tables = load(
        hosts="host,rack\ngpu-01,r1\ngpu-03,r1\n",
        prices="accelerator,price,per,site,plan,from\nH100-SXM,1,device-hour,,spot\n"
        "H100-SXM,2,device-hour,asm1\nH100-SXM,3,device-hour,asm1,,2026-01-01\n",
        capacity="accelerator,count,from,term,price\nH100-SXM,1,2026-01-01,1y,2\n",
        racks="rack,budget_watts\nr9,9000\n",
        sites="site,pue\nfra1,1.3\n",
        budgets="label_project,monthly_budget\napollo,5\n",
    )
    fleet = [
        gpu("gpu-01.a", site="ams1", team="search"),
        gpu("gpu-01.b", site="ams1", team="Search"),
    ]
    assert [each.partition("; did you")[0] for each in doubts(tables, fleet, MARCH)] == [
        "prices.csv line 4 (H100-SXM at asm1) matches no known device",
        "capacity.csv line 2 (H100-SXM) is billed, but its devices are priced under another plan",
        "the hosts table has gpu-03, which matches no known host",
        "the racks table has r9, which matches no known rack",
        "the sites table has fra1, which matches no known site",
        "the budgets table has apollo, which matches no known project",
        "the tables' host gpu-01 matches gpu-01.a, gpu-01.b; write their full names",
        "Search and search differ only in letter case, and each is a team of its own",
    ]
