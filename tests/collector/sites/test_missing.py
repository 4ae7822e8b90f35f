"""A collector that gives no usable figures is named, and the total is marked as partial."""

import asyncio
import csv
import functools
import io
import json
import os
import random
import threading

import pytest

from fleet_collector.sites.links import MAX_REPLY_BYTES
from fleet_collector.web.questions import AskExport
from fleet_core.errors import InputError
from fleet_core.messages import Histogram
from fleetctl.doctor.sites import check_sites
from tests.collector.closing.months import close, reprice
from tests.collector.sites.support import DAYS, START, TOKEN, ask, impostor, run, states
from tests.support.books import HOUR, Host, gpu, price_list
from tests.support.processes import fleetctl, free_port
from tests.support.web import request, server

RANGE = ("--since", DAYS["since"], "--until", DAYS["until"])


def without(fleet, url, login=None):
    """Return the report of ams, which costs $2, and of what is at an address."""
    listed = fleet.served(fleet.site("ams")) + fleet.listed("fra", url, login)
    report = ask(fleet.hub(listed))
    assert (report.partial, report.total["cost"]) == (True, 2)
    assert TOKEN not in repr(report)
    return report.collectors[1]


@pytest.mark.parametrize(
    ("status", "reply", "state", "cause"),
    [
        (404, b'{"error": "not found"}', "too_old", "upgrade it"),
        (404, b"<h1>nginx</h1>", "bad_reply", "HTTP 404"),
        (200, b"<form>Sign in", "bad_reply", "not a collector's"),
        (200, b'{"version": 1, "x": ' + b"[" * 10**5, "bad_reply", "not a collector's"),
        (200, b'{"version": 2}', "too_new", "version 2"),
        (200, MAX_REPLY_BYTES + 1, "bad_reply", "larger than"),
        (500, b'{"error": "no \\u001b%s"}' % TOKEN.encode(), "failed", r"no \x1b(the token)"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_reply_that_is_no_answer_is_named(fleet, status, reply, state, cause):
    with impostor(lambda *_: (status, bytes(reply))) as url:
        part = without(fleet, url)
    assert (part.state, part.counted, cause in part.cause) == (state, False, True), part


@pytest.mark.parametrize(
    "spoil",
    [
        lambda readings: readings.pop(),
        lambda readings: readings[0]["sums"]["fields"].pop(),
        lambda readings: readings[0]["sums"]["rows"][0][2].__setitem__(0, -1),
        lambda readings: readings[0]["sums"]["rows"][0][2].__setitem__(0, 1e308),
        None,
    ],
)
def test_a_site_whose_sums_make_no_sense_is_in_no_figure(fleet, spoil):
    station = fleet.stations[1]
    station.serve(fleet.site("fra"))

    def relay(method, path, body):
        headers = {"Authorization": f"Bearer {TOKEN}", "Content_Type": "application/json"}
        reply = request(station.url, path, method, body, **headers).json()
        if spoil and method == "POST":
            spoil(reply["readings"])
        elif b"latency" in body:  # the last round, when its sums are in already
            reply["readings"][0]["latency"] = [[[], [[[1], [1]]], []]]
        return 200, json.dumps(reply).encode()

    with impostor(relay) as url:
        assert without(fleet, url).state == "bad_reply"


@pytest.mark.parametrize(
    ("login", "state", "cause"),
    [
        ("", "refused", "it needs a token"),
        ('token_env = "SITE_TOKEN"', "refused", "it refused the token"),
        ('token_env = "NOT_SET"', "misconfigured", "is not set"),
    ],
)
def test_a_fault_of_the_token_is_named(fleet, monkeypatch, login, state, cause):
    monkeypatch.setenv("SITE_TOKEN", f"{TOKEN}-old")
    part = without(fleet, fleet.stations[1].url, login)
    assert (part.state, cause in part.cause) == (state, True), part


def test_a_certificate_is_checked_against_the_listed_authority(fleet):
    listed = fleet.served(fleet.site("ams"))
    assert ask(fleet.hub(listed)).total["cost"] == 2
    with pytest.raises(InputError, match="ams: its certificate is not trusted"):
        ask(fleet.hub(listed.replace(*(str(each.ca_file) for each in fleet.stations))))


def test_sites_are_asked_at_once_and_a_hung_one_is_not_waited_for_twice(fleet):
    both, release, asked = threading.Barrier(2), threading.Event(), []

    def hang(*_):
        asked.append(both.wait(30))
        release.wait(30)
        return 200, b""

    with impostor(hang) as url:
        hung = "".join(fleet.listed(name, f"{url}/{name}", 'timeout = "0.5s"') for name in "xy")
        hub = fleet.hub(hung + fleet.served(fleet.site("ams")))
        reports = [ask(hub), ask(hub)]
        release.set()
    assert [states(each) for each in reports] == [{"x": "timeout", "y": "timeout", "ams": "ok"}] * 2
    assert sorted(asked) == [0, 1]


def test_every_format_marks_a_partial_total(fleet):
    closed = f"http://127.0.0.1:{free_port()}"
    hub = fleet.hub(fleet.served(fleet.site("ams")) + fleet.listed("fra", closed))
    said = "PARTIAL: the total lacks fra: cannot be reached (Connection refused)."
    shown = {}
    for kind in ("table", "json", "csv"):
        result = fleetctl("report", "-c", hub.config, *RANGE, "--format", kind, status=3)
        assert said in result.stderr
        shown[kind] = result.stdout
    for kind in ("focus", "markdown", "html"):
        document = ask(hub, AskExport, format=kind)
        assert document.warnings[0] == said
        shown[kind] = document.body.decode()
    assert all(said in shown[kind] for kind in ("table", "json", "markdown", "html"))
    assert all("partial total" in shown[kind].lower() for kind in ("table", "markdown", "html"))
    assert json.loads(shown["json"])["partial"] is True
    rows = {kind: next(csv.DictReader(io.StringIO(shown[kind]))) for kind in ("csv", "focus")}
    assert (rows["csv"]["partial"], rows["csv"]["missing_collectors"]) == ("true", "fra")
    assert (rows["focus"]["x_Partial"], rows["focus"]["x_MissingCollectors"]) == ("true", "fra")
    assert not ask(hub, where=("collector=AMS",)).partial


def test_with_no_answer_there_is_no_report(fleet):
    hub = fleet.hub(fleet.listed("fra", fleet.stations[0].url, ""))
    with pytest.raises(InputError, match=r"no collector gave its figures\. fra: it needs a token"):
        ask(hub)


def test_with_no_answer_the_fault_is_not_the_callers(fleet):
    with server(fleet.books("hub", fleet.listed("fra", fleet.stations[0].url, ""))) as url:
        for route in ("/api/v1/report?", "/explore?format=csv&", "/explore?"):
            reply = request(url, f"{route}source=sites")
            assert (reply.status, "no collector gave" in reply.text) == (500, True), route
            assert request(url, f"{route}source=sites&where=collector=nowhere").status == 400


def test_a_partial_total_is_never_called_under_budget(fleet):
    ams = fleet.site("ams", hours=48)
    budgets = "team,monthly_budget\nsearch,5000\n"
    listed = fleet.served(ams)
    (team,) = ask(fleet.books("hub", listed, budgets=budgets)).forecast.teams
    assert team.over_budget == pytest.approx(31 * 24 - 5000)
    listed += fleet.listed("fra", fleet.stations[1].url, "")
    (team,) = ask(fleet.books("other", listed, budgets=budgets)).forecast.teams
    assert (team.budget, team.over_budget) == (5000, None)


def test_flags_name_collectors_and_each_has_its_own_token(fleet, monkeypatch):
    fleet.served(fleet.site("ams"), fleet.site("fra", hours=3))
    ams, fra = (each.url for each in fleet.stations)
    monkeypatch.setenv("SSL_CERT_FILE", str(fleet.stations[0].ca_file))
    monkeypatch.setenv("FLEETCTL_TOKEN_AMS_1", TOKEN)
    flags = ("--collector", f"ams-1={ams}", "--collector", fra, "--by", "collector", *RANGE)
    flags += ("--config", fleet.site("own").config, "--format", "json")
    assert "it needs a token" in fleetctl("report", *flags, status=3).stderr
    report = json.loads(fleetctl("report", *flags, "--token-file", fleet.token_file).stdout)
    costs = {row["collector"]: row["cost"] for row in report["rows"]}
    assert costs == {"ams-1": 2, fra.removeprefix("http://"): 3}
    refused = fleetctl("report", "--collector", f"http://me:{TOKEN}@127.0.0.1:1", status=2).stderr
    assert "no login" in refused
    assert TOKEN not in refused


@pytest.mark.parametrize(
    ("name", "url", "login", "said"),
    [
        ("AMS", "http://127.0.0.1:1", "", "2 collectors are named ams"),
        ("local", "http://127.0.0.1:1", "", "own ledger"),
        ("fra", f"http://127.0.0.1:1?token={TOKEN}", "", "no login or query"),
        ("fra", "http://127.0.0.1:1", f'token_env = "{TOKEN}"', "token_env"),
        ("fra", "http://127.0.0.1:1", 'ca_file = "ca.pem"', "TLS is off"),
    ],
)
def test_a_bad_list_is_refused_without_its_secrets(fleet, name, url, login, said):
    with pytest.raises(InputError, match=said) as raised:
        fleet.hub(fleet.listed("ams", "http://127.0.0.1:1") + fleet.listed(name, url, login))
    assert TOKEN not in str(raised.value)


def test_the_doctor_asks_each_listed_collector(fleet):
    listed = fleet.served(fleet.site("ams")) + fleet.listed("fra", fleet.stations[1].url, "")
    ams, fra = asyncio.run(check_sites(fleet.hub(listed).settings, 60))
    assert (ams.status, fra.status, fra.detail) == ("ok", "failed", "it needs a token")


def places(value):
    """Yield each list or object inside a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_no_damage_to_a_reply_stops_the_report(fleet):
    rng, station, fra = random.Random(0), fleet.stations[1], fleet.books("fra")
    latency = Histogram((0.5,), (3, 1))
    run(
        fra,
        Host(start=START - HOUR),
        2,
        ttft_seconds=latency,
        devices=[gpu(owner=0, energy_joules=9)],
    )
    close(fra, "2026-02")
    reprice(fra, prices=price_list("H100-SXM,3,device-hour"))
    fra.settle()
    station.serve(fra)
    odd = [None, 0, 1, -1, 1e-300, 10**11, 1e23, "", "x", "simulated", [], [[]], {}, True]

    @functools.cache
    def sound(method, path, body):
        headers = {"Authorization": f"Bearer {TOKEN}", "Content_Type": "application/json"}
        return request(station.url, path, method, body, **headers).text

    def relay(*asked):
        reply = json.loads(sound(*asked))
        if rng.random() < chance:
            holder, key = rng.choice(list(places(reply)))
            holder[key] = rng.choice(odd)
        return 200, json.dumps(reply).encode()

    with impostor(relay) as url:
        hub = fleet.hub(fleet.served(fleet.site("ams")) + fleet.listed("fra", url))
        chance = 0.0
        assert not ask(hub, until=None).partial
        chance = 0.5
        for _ in range(int(os.environ.get("FUZZ_EXAMPLES", "3"))):
            kind = rng.choice(["markdown", "focus"])
            assert b"search" in ask(hub, AskExport, until=None, format=kind).body
