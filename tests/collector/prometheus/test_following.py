"""A collector that follows a server, on a clock that the test moves."""

import asyncio

import numpy
import pytest
from pytest import approx

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.app.following import Follower
from fleet_collector.ledger import hosts
from fleet_collector.views.status import read_fleet_status
from fleet_core.units import HOUR, MINUTE
from tests.collector.prometheus.support import Gateway, dcgm, held_by, hours, scrapes, vllm
from tests.support.books import influx_toml

CHAT = {"pod": "chat-0", "namespace": "ml"}
DELAY = 30


class Following:
    def __init__(self, case, open_books, gateway, toml=""):
        self.case, self.time = case, HOUR + DELAY
        toml = f'[prometheus]\nurl = "{gateway.url}"\ninterval = "1m"\n{toml}'
        prices = (case.folder / "prices.csv").read_text()
        self.books = open_books("case", now=case.start + self.time, toml=toml, prices=prices)
        self.restart()

    def restart(self):
        self.books.restart()
        self.follower = Follower(self.books.pipeline, self.books.settings.prometheus)

    async def run(self, minutes):
        """Poll once a minute. Return the rules that fired meanwhile, each with its subject."""
        pipeline, fired = self.books.pipeline, set()
        for _ in range(minutes):
            await self.follower.poll()
            pipeline.check_health(None, None, self.follower.failure)
            pipeline.commit()
            fired |= {(a.rule, a.subject) for a in current_alerts(self.books.settings.state_dir)}
            self.skip(MINUTE)
        self.books.settle()
        return {each for each in fired if each[0] != "Heartbeat"}

    def skip(self, seconds):
        self.time += seconds
        self.books.now += seconds

    def status(self):
        return read_fleet_status(self.books.settings, self.books.ledger)


@pytest.fixture
def gateway(case):
    with Gateway(case.url) as gateway:
        yield gateway


async def test_following_gives_what_an_import_does_through_an_outage_and_a_restart(
    case, new_case, open_books, gateway
):
    times, chance = scrapes(7, 5 * HOUR, without=[(4000, 4200)]), numpy.random.default_rng(1)
    made = chance.integers(0, 999, len(times)).cumsum()
    used = {"DEV_FB_USED": chance.integers(0, 80_000, len(times))}
    load = chance.integers(40, 100, len(times))
    case.has(dcgm(times, load, more=used, **held_by("chat-0")), vllm(times + 5, made, **CHAT))
    following = Following(case, open_books, gateway)
    await following.run(17)

    gateway.interfere = lambda request: (503, b"no healthy upstream")
    assert await following.run(12) == {("CollectorBlind", "prometheus")}
    status = following.status()
    assert (status.hosts["behind"], status.hosts["silent"]) == (1, 0)
    following.books.pipeline.check_health(None, None, following.follower.failure)
    assert "no healthy upstream" in following.status().problems[0]
    assert case.total()["device_hours"] == approx((76 * MINUTE - 7) / HOUR)

    following.skip(2 * HOUR)
    following.restart()
    gateway.interfere = lambda request: None
    await following.run(2)
    assert following.status().hosts["reporting"] == 1
    assert await following.run(1) == set()

    imported = new_case(case.server, "imported", case.start)
    imported.imports(until=following.time - MINUTE - DELAY)
    ours, theirs = (each.report("--by", "workload")["rows"] for each in (case, imported))
    assert hours(ours[0])[2] > 0
    assert ours == [approx(row) for row in theirs]
    # A closed quarter hour is stored in one row, however many polls it took.
    query = "SELECT count(*) FROM facts WHERE NOT gap AND period = ?"
    assert following.books.ledger.db.execute(query, (case.start + HOUR,)).fetchone() == (1,)


async def test_the_rules_see_a_followed_fleet_and_a_host_that_goes_silent(
    case, open_books, gateway
):
    (case.folder / "rules.yaml").write_text(
        "rules:\n- {name: Idle, kind: low_utilization, below: 5%, window: 10m}\n"
        "- {name: Silent, kind: agent_silent}\n- {name: Lost, kind: device_lost}\n"
    )
    times = scrapes(0, 2 * HOUR)
    case.has(
        dcgm(times, 0, watts=70, **held_by("notebook-0")),
        dcgm(scrapes(0, HOUR + 5 * MINUTE), 90, host="h2"),
        dcgm(scrapes(0, HOUR + 5 * MINUTE), 90, gpu=1),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLEET_RULES", str(case.folder / "rules.yaml"))
        following = Following(case, open_books, gateway)
    fired = dict(await following.run(15))
    assert (fired.keys(), fired["Silent"]) == ({"Idle", "Silent", "Lost"}, "h2")
    assert "notebook" in fired["Idle"]
    assert [host.host for host in following.status().late_hosts] == ["h2"]


async def test_samples_that_reach_the_server_late_are_waited_for(case, open_books, gateway):
    early, late = scrapes(0, HOUR + MINUTE), scrapes(HOUR + MINUTE, 2 * HOUR)
    case.has(dcgm(early), vllm(early, early))
    following = Following(case, open_books, gateway)
    assert await following.run(10) == {("CollectorBlind", "prometheus")}
    assert "no sample of a device or an engine" in following.follower.failure[1]
    case.has(dcgm(late), vllm(late, late))
    await following.run(1)
    assert following.follower.failure is None
    assert hours(case.total()) == approx((35 / 60, 35 / 60, 0), abs=1e-5)
    assert case.total()["output_tokens"] == 70 * MINUTE


async def test_following_goes_on_where_an_import_ended_and_after_an_undo(case, open_books, gateway):
    case.has(dcgm(scrapes(0, 5 * HOUR)))
    case.url = gateway.url
    case.imports(until=HOUR / 2)
    following = Following(case, open_books, gateway)
    following.skip(2 * HOUR)
    await following.run(1)
    assert case.total()["device_hours"] == approx(3)
    case.run("imports", "undo", 2)
    await following.run(1)
    assert case.total()["device_hours"] == approx(3 + 1 / 60)


def test_the_dashboards_get_cost_and_raw_points(case, open_books, gateway, influx):
    times = scrapes(0, 2 * HOUR)
    memory = {"DEV_FB_USED": 1024, "DEV_FB_FREE": 3072}
    case.has(dcgm(times, 80, more=memory, **held_by("chat-0")), vllm(times, times, **CHAT))
    database = influx.new_database()
    toml = influx_toml(influx.url, database, 'raw_retention = "1000d"')
    following = Following(case, open_books, gateway, toml)
    asyncio.run(following.run(3))
    assert following.books.ship()
    (cost,) = influx.query(database, "SELECT sum(cost), sum(output_tokens) AS made FROM cost")
    assert (cost["sum"], cost["made"]) == (approx(case.total()["cost"]), 62 * MINUTE)
    (device,) = influx.query(database, 'SELECT * FROM "raw".device ORDER BY time DESC LIMIT 1')
    wanted = {"host": "h1", "device": "0", "workload": "chat", "utilization": 0.8}
    wanted |= {"power_watts": 400, "memory_used_bytes": 2**30, "memory_total_bytes": 2**32}
    assert {key: device[key] for key in wanted} == approx(wanted)
    (raw,) = influx.query(database, 'SELECT sum(output_tokens) FROM "raw".workload')
    assert raw["sum"] == 62 * MINUTE


async def test_a_slowly_scraped_device_is_followed_without_holes(case, open_books, gateway):
    fast = scrapes(0, 2 * HOUR)
    case.has(dcgm(scrapes(0, 2 * HOUR, 300), cc="cc-7"), dcgm(fast, host="h2"))
    following = Following(case, open_books, gateway, 'labels = {cost_centre = "cc"}')
    await following.run(16)
    assert hours(case.total()) == approx((1.25, 1.25, 0))
    assert hosts.details(following.books.ledger, "h1").labels == {"cost_centre": "cc-7"}


async def test_processes_behind_one_address_are_not_multiplied_a_poll_at_a_time(
    case, open_books, gateway
):
    times = scrapes(0, 2 * HOUR)
    case.has(dcgm(times), vllm(times, times + 10**8 * (times % 420 < 210)))
    await Following(case, open_books, gateway).run(8)
    assert case.total()["output_tokens"] is None


async def test_a_gap_that_was_open_when_an_import_ended_is_billed_whole(case, open_books, gateway):
    times = scrapes(0, 2 * HOUR)
    case.has(dcgm(times), dcgm(scrapes(0, 2 * HOUR, without=[(600, 3000)]), host="h2"))
    case.url = gateway.url
    case.imports(until=HOUR / 2)
    await Following(case, open_books, gateway).run(1)
    assert case.by("host") == approx({"h1": 1, "h2": 1})


async def test_a_collectors_clock_that_was_far_ahead_skips_no_time(case, open_books, gateway):
    """The server's clock says 90 minutes into the case, and it has samples up to then."""
    case.has(dcgm(scrapes(0, 90 * MINUTE)))
    told = [{"metric": {}, "value": [case.start + 90 * MINUTE, "0"]}]
    reply = 200, {"status": "success", "data": {"result": told}}
    gateway.interfere = lambda request: reply if "time()" in request.query else None
    following = Following(case, open_books, gateway)
    await following.run(1)
    following.skip(20 * HOUR)
    await following.run(1)
    following.skip(-19 * HOUR)
    case.has(dcgm(scrapes(90 * MINUTE, 2 * HOUR)))
    gateway.interfere = lambda request: None
    await following.run(1)
    assert case.total()["device_hours"] == approx(2 - 30 / HOUR)


@pytest.mark.parametrize(
    ("last_steps", "missed", "known"), [([40] * 6, 200, False), ([40] * 9 + [30] * 3, 55, True)]
)
async def test_windows_that_infer_different_intervals_leave_no_time_unbilled(
    case, open_books, gateway, last_steps, missed, known
):
    """The first poll ends 45 s after a scrape. The next scrape may be `known` to it."""
    last = HOUR - 45
    slower = last - numpy.cumsum([0, *reversed(last_steps)])[::-1]
    later = scrapes(last + missed, 2 * HOUR, 40)
    early = numpy.concatenate([scrapes(0, slower[0] - 15), slower, later[: int(known)]])
    case.has(dcgm(early), dcgm(scrapes(0, 2 * HOUR), host="h2"))
    following = Following(case, open_books, gateway)
    await following.run(1)
    case.has(dcgm(later[int(known) :]))
    following.skip(2 * MINUTE)
    await following.run(2)
    billed = case.by("host")
    assert billed["h1"] == approx(billed["h2"])
