"""Decisions from a week in the ledger. An H100 costs $4 an hour, or 35% less for a year."""

import re

import pytest
from pytest import approx
from typer.testing import CliRunner

from fleet_collector.analysis.advising.points import saving_points
from fleet_collector.analysis.advising.service import fleet_advice, subjects
from fleet_collector.analysis.commitments import plan_commitments
from fleet_collector.views.memo import render_memo
from fleet_core.messages import Histogram
from fleet_core.units import format_time
from fleet_cost.advice.verdicts import only
from fleet_rules.kinds.cheaper_accelerator import CheaperAccelerator
from fleetctl.commands.advise import app
from tests.collector.planning.fleets import book, run
from tests.support.books import DAY, HOUR, T0, Books, Host, gpu, price_list, serving
from tests.support.web import chromium

WEEK = range(168)
DAYS, NIGHTS = ([hour for hour in WEEK if hour // 12 % 2 == half] for half in (0, 1))
PRICES = price_list("H100-SXM,4,device-hour", "H200,4.4,device-hour")
SETUP = {"prices": PRICES, "now": T0 + 7 * DAY, "toml": '[advisor]\ncommitment_discount = "35%"\n'}
HEADER = "time,host,device,accelerator,utilization_pct,workload,model,input_tokens,output_tokens\n"
CHAT = "chat <b>"


def advice_of(books):
    return fleet_advice(books.ledger, books.settings.tables(), books.settings.advisor)


def told(books, *arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--config", str(books.config)])
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def test_one_commitment_covers_workloads_that_take_turns(open_books):
    shared = run("day", 8, DAYS, host="shared") + run("night", 8, NIGHTS, host="shared")
    books = book(open_books(**SETUP), run("train", 8, WEEK), run("serve", 8, WEEK), shared)
    advice = advice_of(books)
    (commitment,) = advice.commitments
    assert (commitment.sizing.devices, advice.total.annual_saving) == (24, approx(294_336))
    assert advice.total.monthly_cost == approx(70_080)
    sizes = {each.workload: (each.devices, each.advised.devices) for each in advice.workloads}
    assert sizes == {"train": (8, 8), "serve": (8, 8), "day": (4, 4), "night": (4, 4)}
    assert advice.total.monthly_saving_low < advice.total.monthly_saving / 2
    assert {each.advised.standing for each in advice.workloads} == {"promising"}
    assert advice.workloads[0].advised.label == "commit to 8 x H100-SXM (its part of 24)"
    assert "rests on 7d of history" in advice.workloads[0].summary
    plan = plan_commitments(books.ledger, books.settings.tables(), books.settings.advisor)
    assert plan.monthly_saving == approx(advice.total.monthly_saving)


def test_a_partly_committed_workload_commits_the_rest(open_books):
    capacity = "accelerator,count,price,from,term\nH100-SXM,16,2.6,2026-01-01,1y\n"
    books = book(open_books(**SETUP, capacity=capacity), run("a", 32, WEEK))
    (advice,) = advice_of(books).workloads
    assert (advice.verdict, advice.advised.label) == ("commit", "commit to 16 more H100-SXM")
    assert advice.advised.monthly_saving == approx(16_352)


def terms(*rows):
    """Return capacity.csv, from each term's devices and its first and last day after T0."""
    return "accelerator,count,price,from,until\n" + "".join(
        f"H100-SXM,{count},2.6,{format_time(T0 + first * DAY)},{format_time(T0 + last * DAY)}\n"
        for count, first, last in rows
    )


@pytest.mark.parametrize(
    ("capacity", "devices"),
    [
        (terms((2, -300, 30), (5, 30, 395)), 3),
        (terms((5, -300, 30), (2, 30, 395)), 3),
        (terms((8, 5, 370)), 0),
        (terms((6, -300, 6)), 8),
    ],
    ids=["larger renewal", "smaller renewal", "just begun", "just ended"],
)
def test_advise_and_commit_count_the_same_terms(open_books, capacity, devices):
    books = book(open_books(**SETUP, capacity=capacity), run("a", 8, WEEK))
    (pool,) = plan_commitments(books.ledger, books.settings.tables(), books.settings.advisor).pools
    advised = sum(each.sizing.devices for each in advice_of(books).commitments)
    assert (advised, pool.sizing.devices) == (devices, devices)


def test_idle_devices_of_unknown_need_are_not_committed_to(open_books):
    books = book(open_books(**SETUP), run("a", 8, range(48), busy=1))
    assert advice_of(books).commitments == ()


@pytest.mark.parametrize(
    ("work", "missing"),
    [(("", "", ""), "under an hour of its work"), ((9000, 9000, 9), "measured its model")],
)
def test_without_data_it_cannot_tell_and_says_what_is_missing(open_books, work, missing):
    books = book(open_books(prices=PRICES), run("a", 8, range(24), work=work))
    (advice,) = advice_of(books).workloads
    assert advice.verdict == "cannot-tell"
    assert re.search(f"Cannot tell.*{missing}", told(books))


def test_each_requests_mean_sets_the_target_and_stays_out_of_the_reports_gaps(open_books):
    books, host = open_books(prices=PRICES), Host()
    gaps, means = (Histogram((0.02, 0.04, 0.08), n) for n in ((0, 0, 900, 0), (0, 9, 0, 0)))
    work = [serving(itl_seconds=gaps, tpot_seconds=means)]
    books.send(*(host.sample(900, [gpu(owner=0)], work) for _ in range(8)))
    for _ in range(2):
        (advice,) = advice_of(books).workloads
        assert (advice.tpot_measure, advice.tpot_today_seconds) == ("tpot", approx(0.039))
        row = books.rows("workload")["chat"]
        assert (row["ttft_p95_seconds"], row["itl_p95_seconds"]) == (None, approx(0.078))
        books.settle()


@pytest.fixture(scope="module")
def canary(tmp_path_factory):
    """32 H100s for a week, and for two hours an H200 that does 1.8 times the work of one."""

    def rows(name, chip, devices, hours, rate):
        made = rate * 2 * HOUR
        return "".join(
            f"{format_time(T0 + hour * HOUR)},{chip}-{n // 8},{n % 8},{chip},80,{name},"
            f"Llama-3.1-70B-FP8,{4 * made},{made}\n"
            for hour in hours[::2]
            for n in range(devices)
        )

    with Books(tmp_path_factory.mktemp("canary"), **SETUP) as books:
        text = rows(CHAT, "H100-SXM", 32, WEEK, 500) + rows("canary", "H200", 2, WEEK[-2:], 900)
        books.take(HEADER + text, interval=2 * HOUR)
        yield books


def test_moving_and_then_committing_is_one_verdict_with_its_caveat(canary):
    settings = canary.settings
    found = subjects(canary.ledger, settings.tables(), settings.advisor, T0, canary.now)
    subject = next(each for each in found if each.value.workload == CHAT)
    advice, rule = subject.value, CheaperAccelerator(name="Cheaper")
    assert (advice.verdict, advice.move.label) == ("migrate", "18 x H200")
    assert advice.advised.label == "18 x H200, then commit to 18"
    assert (advice.move.standing, advice.advised.standing) == ("proven", "promising")
    assert advice.advised.monthly_cost == approx(18 * 4.4 * 0.65 * 730)
    assert next(o for o in advice.options if o.kind == "commit").monthly_cost == approx(60_736)
    assert rule.judge(subject, None)
    (_, _, fields), _ = saving_points([advice])
    assert "latency was not measured" in fields["caveats"]
    for text in (advice.summary, rule.describe(subject, "USD").summary):
        assert all(part in text for part in ("18 x H200", "$37,580", "latency was not measured"))


def test_a_list_price_against_a_contract_price_is_said_beside_each_figure(canary):
    (advice,) = (each for each in advice_of(canary).workloads if each.workload == CHAT)
    listed = [each for each in advice.options if "list price" in "".join(each.notes)]
    assert listed
    assert all("a list price against your contract price" in each.caveats for each in listed)
    assert "today (a list price against your contract price)" in re.sub(
        r"\S+, ", "", told(canary, CHAT)
    )


def test_the_memo_has_the_decision_on_one_printed_page(canary, tmp_path):
    told(canary, CHAT, "--memo", tmp_path / "memo.html")
    with chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "memo.html").as_uri())
        text, printed = page.inner_text("body"), page.pdf(format="Letter")
    assert len(re.findall(rb"/Type /Page\b", printed)) == 1
    for part in (
        *(f"Decision memo: {CHAT}", "$93,440", "100ms for each further one", "$37,580", "$60,736"),
        *("Pays back in", "latency was not measured", "no longer advised above", "2026-03-03"),
        "sweep H200 1",
    ):
        assert part in text


def test_a_memo_needs_a_workload_and_can_say_that_it_cannot_tell(open_books, tmp_path):
    books = book(open_books(prices=PRICES), run("a", 8, range(12)))
    told(books, "--memo", tmp_path / "memo.html", status=1)
    assert not (tmp_path / "memo.html").exists()
    advice = advice_of(books)
    assert "Cannot tell: under an hour" in render_memo(only(advice, advice.workloads))
