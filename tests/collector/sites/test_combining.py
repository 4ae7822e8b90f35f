"""What may be added up, what must be counted once, and who may see it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from fleet_collector.callers import ON_THIS_HOST, Caller
from fleet_collector.ledger import logins
from fleet_collector.web.access_questions import CreateToken, answer_as
from fleet_collector.web.pages.explore import AskExplore
from fleet_collector.web.questions import AskExport
from fleet_core.errors import InputError
from tests.collector.closing.months import close, reprice
from tests.collector.sites.support import (
    CAPACITY,
    DAYS,
    NOW,
    START,
    TOKEN,
    ask,
    impostor,
    run,
    states,
)
from tests.collector.web.two_teams import two_teams
from tests.support.books import DAY, HOUR, Host, gpu, price_list
from tests.support.processes import fleetctl, free_port
from tests.support.web import request, server

UUID = "GPU-00000000-0000-0000-0000-00000000000"


def costs(report):
    return {tuple(row[name] for name in report.by): row["cost"] for row in report.rows}


def test_currencies_are_never_added(fleet):
    euros = fleet.site("fra", hours=3, toml='currency = "EUR"\n')
    hub = fleet.hub(fleet.served(euros, fleet.site("ams")))
    report = ask(hub)
    assert (report.currency, report.total["cost"], report.partial) == ("USD", 2, True)
    assert states(report) == {"fra": "currency", "ams": "ok"}
    alone = ask(hub, where=("collector=fra",))
    assert (alone.currency, alone.total["cost"], alone.partial) == ("EUR", 3, False)


def test_a_ledger_that_is_listed_twice_counts_once(fleet):
    ams = fleet.site("ams")
    report = ask(fleet.hub(fleet.served(ams) + fleet.listed("again", fleet.stations[0].url)))
    assert (report.total["cost"], report.partial) == (2, False)
    assert report.notes[0] == "again: it is the same ledger as ams, which is counted once."


def test_a_copied_ledger_that_serves_other_hosts_is_counted(fleet):
    ams, fra = fleet.site("ams"), fleet.site("fra")
    fra.ledger.put("id", ams.ledger.get("id"))
    assert ask(fleet.hub(fleet.served(ams, fra))).total["cost"] == 4


def test_time_that_two_collectors_bill_counts_once(fleet):
    ams, second = fleet.site("ams", "both", hours=4), fleet.books("second")
    run(second, Host("both", start=START + 2 * HOUR, site="ams"), 5)
    run(second, Host("own", start=START, site="ams"), 3)
    hub = fleet.hub(fleet.served(ams, second))
    report = ask(hub, by=("host",))
    assert costs(report) == {("both",): 7, ("own",): 3}
    assert report.partial
    assert "lacks part of second: ams also bills 1 host of it (both)" in report.notes[0]
    assert costs(ask(hub)) == {("search",): 10}
    assert not ask(hub, since="2026-03-01T04:00").partial
    assert "both" not in ask(hub, caller=Caller("", "viewer", ("ads",))).notes[0]


def test_a_handover_of_seconds_is_told_and_leaves_the_total_whole(fleet):
    ams, second = fleet.site("ams", "moved"), fleet.books("second")
    run(second, Host("moved", start=START + 2 * HOUR - 10, site="ams"), 1)
    report = ask(fleet.hub(fleet.served(ams, second)))
    assert (report.total["cost"], report.partial) == (pytest.approx(3), False)
    assert "for up to 10s, which is counted at both" in report.notes[0]


@pytest.mark.parametrize(
    ("one", "other", "cost"),
    [
        (("gpu-01", "ams", "gpu0"), ("gpu-01", "fra", "gpu0"), 2),
        (("gpu-01", "", f"{UUID}1"), ("gpu-01", "", f"{UUID}2"), 2),
        (("gpu-01", "ams", f"{UUID}1"), ("renamed", "fra", f"{UUID}1"), 1),
        (("gpu-01", "", "gpu0"), ("GPU-01", "", "gpu0"), 1),
    ],
)
def test_a_machine_is_known_by_its_cards_or_else_its_site_and_name(fleet, one, other, cost):
    ledgers = [fleet.books(name) for name in ("a", "b")]
    for books, (host, site, card) in zip(ledgers, (one, other), strict=True):
        run(books, Host(host, start=START, site=site), 1, devices=[gpu(owner=0, id=card)])
    hub = fleet.hub(fleet.served(*ledgers))
    report = ask(hub, by=("host",))
    assert (report.total["cost"], report.partial) == (cost, cost == 1)
    assert ("Several sites have a host named gpu-01" in str(report.notes)) == (cost == 2)
    assert len(ask(hub, by=("host", "collector")).rows) == cost


def test_one_commitment_in_two_tables_is_not_billed_twice(fleet):
    capacity = CAPACITY + "H100-SXM,10,1,,2026-03-01,1y\n"
    report = ask(fleet.hub(fleet.served(*(fleet.site(n, capacity=capacity) for n in "ab"))))
    assert (report.total["cost"], states(report)) == (
        pytest.approx(480),
        {"a": "ok", "b": "overlap"},
    )


def test_a_month_is_closed_only_when_every_site_has_closed_it(fleet):
    ams, fra = fleet.books("ams"), fleet.books("fra")
    for books in (ams, fra):
        run(books, Host(books.folder.name, start=START - DAY), 2)
    close(ams, "2026-02")
    for books in (ams, fra):
        reprice(books, prices=price_list("H100-SXM,3,device-hour"))
    hub = fleet.hub(fleet.served(ams, fra))
    february = ask(hub, since="2026-02", until="2026-03")
    assert (february.total["cost"], february.closed) == (2 + 6, [])
    assert "2026-02 is closed at ams, but at fra it is open" in str(february.notes)
    (adjustment,) = ask(hub, until=None).adjustments
    assert (adjustment.month, adjustment.amount) == ("2026-02", pytest.approx(4))


def test_one_simulated_site_marks_its_share_and_models_keep_one_spelling(fleet):
    ams, fra = fleet.site("ams", hours=3), fleet.books("fra")
    run(fra, Host("made-up", start=START, simulated=True), 1, model="LLaMA")
    report = ask(fleet.hub(fleet.served(ams, fra)), by=("model",))
    assert (report.simulated, report.simulated_fraction) == (True, 0.25)
    assert costs(report) == {("llama",): 4}


def test_a_caller_who_is_limited_to_a_team_gets_nothing_of_another(fleet):
    search = Caller("ann", "viewer", ("search",))
    with two_teams(fleet.folder / "shared", "zzq", 2) as shared:
        (shared.folder / "capacity.csv").write_text(CAPACITY)
        (shared.folder / "sites.csv").write_text("site,pue\n")
        hub = fleet.hub(fleet.served(shared, fleet.site("fra")))
        whole = ask(hub, since="2026-02-28", by=("team",))
        assert {each["collector"] for each in whole.findings} == {"shared"}
        assert all("zzq" in str(part) for part in (whole.rows, whole.findings, whole.notes))
        for spread in (False, True):
            options = {"since": "2026-02-28", "spread_unassigned": spread}
            own = ask(hub, caller=search, by=("workload", "host", "project"), **options)
            assert "zzq" not in repr(own)
            assert own.findings
            assert own.total["cost"] == pytest.approx(costs(ask(hub, **options))["search",])
        for kind, options in ((AskExport, {"format": "focus"}), (AskExplore, {"by": ("host",)})):
            shown = ask(hub, kind, search, **options).body
            assert (b"mixed" in shown, b"zzq" in shown) == (True, False)
        with pytest.raises(InputError, match="unknown dimension") as raised:
            ask(hub, caller=search, by=("label",))
        assert "zzq" not in str(raised.value)


def test_a_token_for_one_team_does_not_pass_for_the_whole_site(fleet, monkeypatch):
    ams, fra = fleet.site("ams"), fleet.site("fra")
    run(fra, Host("theirs", start=START), 5, team="ads")
    made = answer_as(ON_THIS_HOST, CreateToken(name="t", teams=("search",)), fra.settings, NOW)
    monkeypatch.setenv("FRA_TOKEN", made.token)
    fleet.stations[1].serve(fra)
    listed = fleet.listed("fra", fleet.stations[1].url, 'token_env = "FRA_TOKEN"')
    hub = fleet.hub(fleet.served(ams) + listed)
    assert "its token sees only search" in ask(hub).notes[0]
    assert "search" not in ask(hub, caller=Caller("", "viewer", ("ads",))).notes[0]
    own = ask(hub, team=("Search",))
    assert (own.total["cost"], own.partial) == (4, False)
    assert states(ask(hub, team=("search",), spread_unassigned=True))["fra"] == "refused"
    assert [each.route for each in logins.changes(fra.settings.state_dir, 10)] == [
        "POST /api/v1/tokens"
    ]


def test_a_hub_that_lists_itself_answers_others_while_a_site_hangs(fleet, capfd):
    port, waiting, release = free_port(), threading.Event(), threading.Event()

    def hang(*_):
        waiting.set()
        release.wait(60)
        return 503, b""

    with impostor(hang) as slow, ThreadPoolExecutor(1) as pool:
        listed = fleet.served(fleet.site("ams")) + fleet.listed("slow", slow)
        hub = fleet.site(
            "hub", hours=3, toml=listed + fleet.listed("hub", f"http://127.0.0.1:{port}")
        )
        with server(hub, listen=f"127.0.0.1:{port}") as url:
            flags = ("--source", "sites", "--since", DAYS["since"], "--format", "json")
            many = pool.submit(fleetctl, "report", "--url", url, *flags, status=3)
            assert waiting.wait(60)
            own = request(url, f"/api/v1/report?{urlencode(DAYS)}").json()
            assert (own["total"]["cost"], many.done()) == (3, False)
            release.set()
            report = json.loads(many.result().stdout)
    assert report["total"]["cost"] == 5
    assert [each["state"] for each in report["collectors"]] == ["ok", "bad_reply", "ok"]
    assert TOKEN not in capfd.readouterr().err
