"""What is unknown must not read as zero in a total, a budget or a comparison."""

from pytest import approx

from fleet_core.messages import Workload
from tests.support.books import DAY, HOUR, ONE_DOLLAR, T0, Host, gpu, price_list, serving
from tests.support.processes import fleetctl, fleetctl_json

MILLION = 10**6


def mystery():
    return [gpu(name="Mystery 9000")]


def test_a_deployment_that_counts_no_input_is_left_out_of_input_costs(open_books):
    books = open_books(
        prices=ONE_DOLLAR, api_prices="model,input_per_million,output_per_million\n*,0.25,1\n"
    )
    workloads = [serving("both", MILLION, input_tokens=4 * MILLION), serving("out", 9 * MILLION)]
    books.send(Host().sample(HOUR, [gpu(n, owner=n) for n in range(2)], workloads))
    expected = {
        "serving_cost_per_million_output_tokens": 0.2,
        "serving_cost_per_million_input_tokens": 0.25,
        "serving_cost_per_million_blended_tokens": 0.5,
        "no_idle_cost_per_million_input_tokens": 0.125,
        "api_cost": 2,
        "cost_over_api": 0.5,
    }
    assert {key: books.total()[key] for key in expected} == approx(expected)


def test_a_site_that_counts_no_tokens_does_not_make_another_sites_dearer(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(
        Host("a").sample(HOUR, [gpu(owner=0)], [serving("chat", MILLION)]),
        Host("b", site="fra").sample(HOUR, [gpu(owner=0)], [Workload("chat", model="llama")]),
    )
    assert books.total()["serving_cost_per_million_output_tokens"] == approx(1)


def test_unpriced_use_above_a_commitment_makes_no_token_cheaper(open_books):
    books = open_books(
        capacity="accelerator,count,from,term,price\nGaudi3,1,2026-03-02,1y,2\n", now=T0 + HOUR
    )
    devices = [gpu(n, name="Gaudi3", owner=0) for n in range(4)]
    books.send(Host().sample(HOUR, devices, [serving(output_tokens=4 * MILLION)]))
    total = books.total()
    assert (total["cost"], total["unpriced_device_hours"]) == approx((2, 3))
    assert total["serving_cost_per_million_output_tokens"] == approx(2)


def test_owned_time_without_electricity_is_pointed_out(open_books):
    books = open_books(
        prices=price_list("H100-SXM,1,device-hour,,,,,owned"), sites="site,price_per_kwh\nams,0.5\n"
    )
    metered = [gpu(power_watts=500.0)]
    books.send(
        Host("metered").sample(HOUR, metered),
        Host("unmetered").sample(2 * HOUR),
        Host("no-tariff", site="fra").sample(HOUR, metered),
    )
    report = books.report()
    assert report.total["cost"] == approx(4 + 0.5 * 0.5)
    assert "leaves out electricity for 3 owned device-hours" in report.notes[0]
    assert books.report(since="2026-03-02", where={"host": ["metered"]}).notes == []


def test_a_team_with_unpriced_hours_is_never_said_to_be_under_budget(open_books):
    books = open_books(
        prices=ONE_DOLLAR, budgets="team,monthly_budget\nlab,100\nads,1000\nops,20\n", now=T0 + DAY
    )
    books.send(
        *(Host(team, team=team).sample(DAY, mystery()) for team in ("lab", "ads", "ops")),
        *(Host(f"{team}-2", team=team).sample(DAY) for team in ("ads", "ops")),
    )
    teams = {row.team: (row.forecast, row.over_budget) for row in books.report().forecast.teams}
    assert teams == {"lab": (None, None), "ads": (approx(720), None), "ops": approx((720, 700))}


def test_data_that_stopped_gives_no_forecast(open_books):
    books = open_books(
        prices=ONE_DOLLAR, budgets="team,monthly_budget\nads,100\n", now=T0 + 5 * DAY
    )
    books.send(Host(start=T0 - DAY, team="ads").sample(2 * DAY))
    forecast = books.report().forecast
    (ads,) = forecast.teams
    assert (ads.spent, ads.forecast, ads.over_budget) == (approx(48), None, None)
    assert not forecast.complete


def test_hours_that_gained_a_price_are_not_a_change_in_spend(open_books):
    books = open_books(
        prices=price_list("H100-SXM,1,device-hour", "Mystery 9000,1,device-hour,2026-03-03")
    )
    books.send(Host("a").sample(2 * DAY, mystery()), Host("b").sample(2 * DAY))
    rows, total = books.rows("host", since="1d"), books.total(since="1d")
    assert (rows["a"]["previous_cost"], rows["b"]["cost_change"]) == (None, 0)
    assert (total["cost"], total["previous_cost"], total["cost_change"]) == (48, 24, None)


def test_an_alias_added_later_asks_for_a_reprice_which_says_what_gains_a_price(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(Host().sample(2 * HOUR, mystery()))
    books.write_tables(catalogue="name,aliases\nH100-SXM,Mystery 9000\n")
    assert "fleetctl reprice --since 2026-03-02" in books.report(since="2026-03-02").notes[0]
    said = fleetctl("reprice", "-c", books.config, "--since", "2026-03").stdout
    assert "\n2 device-hours gain a price.\nRepriced 2026-03-01" in said
    assert (books.total()["cost"], books.report(since="2026-03-02").notes) == (2, [])


def test_reprice_subtracts_no_dollars_from_euros(open_books):
    books = open_books(prices=ONE_DOLLAR)
    books.send(Host().sample())
    command = ("reprice", "-c", books.config, "--since", "2026-03", "--dry-run")
    result = fleetctl_json(*command, env={"FLEET_CURRENCY": "EUR"})
    assert (result["currency"], result["replaced_currencies"]) == ("EUR", ["USD"])
    (row,) = result["rows"]
    assert (row["cost_before"], row["cost_after"], row["change"]) == (None, 1, None)


def test_the_table_shows_a_row_that_served_nothing_as_its_spend_is_in_the_unit_cost(open_books):
    books = open_books(prices=ONE_DOLLAR)
    workloads = [serving("busy-one", MILLION), serving("quiet-one", 0)]
    books.send(Host().sample(HOUR, [gpu(n, owner=n) for n in range(2)], workloads))
    said = fleetctl("report", "-c", books.config, "--since", "2026-03", "--by", "workload").stdout
    assert "$2.00 per million out" in said
    assert said.count("\nquiet-one ") == 2
