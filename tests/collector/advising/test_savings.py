"""`fleetctl savings`: its states, and the savings measured. A device costs $1 an hour."""

import pytest
from pytest import approx

from fleet_collector.alerting.silences import list_silences
from fleet_collector.ledger import savings
from fleet_collector.web.questions import AskAdvice
from fleet_collector.web.saving_questions import AskSavings, ChangeSaving
from fleet_core.errors import InputError
from fleet_core.units import format_time
from fleet_cost.savings import MoveResult, Saving, SavingScope, Spending, measure
from fleet_cost.usage import Account, Amounts
from fleetctl.savings_view import print_savings
from tests.support.books import DAY, T0, Books, price_list

PRICES = price_list("H100-SXM,1,device-hour", "H200,1,device-hour")
CHAT = SavingScope(workload="chat", accelerator="H100-SXM")


def rows(days, host, devices, workload="chat", percent=50, tokens=1000, chip="H100-SXM"):
    """Return rows of six hours, for hosts of one device. They share `tokens` in each row."""
    return "".join(
        f"{format_time(T0 + day * DAY + quarter * DAY // 4)},{host}{device},0,{chip},{percent},"
        + (f"{workload},llama,{tokens // len(devices)}\n" if workload else ",,\n")
        for day in days
        for quarter in range(4)
        for device in devices
    )


def filled(folder, days, *parts, **tables):
    books = Books(folder, now=T0 + days * DAY, prices=PRICES, **tables)
    header = "time,host,device,accelerator,utilization_pct,workload,model,output_tokens\n"
    books.take(header + "".join(parts))
    return books


def ask(books, question):
    return question.answer(books.settings, books.now)


def measured(books, *days, **fields):
    with books.ledger.writing():
        for day in days:
            done = {"state": "done", "done_at": T0 + day * DAY, "predicted_monthly_saving": 2000}
            done |= {"kind": "move", **fields}
            saving = Saving(id=str(day), subject="chat", summary="", scope=CHAT, **done)
            savings.save(books.ledger, saving)
    found = ask(books, AskSavings())
    return found, [each for each in found.savings if each.state == "done"]


def test_a_finding_goes_from_open_to_dismissed_and_back_and_then_to_done(tmp_path, capsys):
    with filled(tmp_path, 3, rows(range(3), "a", range(8), percent=1)) as books:
        (first,) = ask(books, AskSavings()).savings
        assert (first.state, first.subject) == ("open", "chat")
        with pytest.raises(InputError, match="give --reason and a date"):
            ask(books, ChangeSaving(name="chat", state="dismissed", until="1d"))
        ask(books, ChangeSaving(name="Chat", state="dismissed", until="1h", reason="a launch"))
        assert [each.state for each in ask(books, AskSavings()).savings] == ["dismissed"]
        (silence,) = list_silences(books.settings.state_dir, books.now)
        assert (silence.match["workload"], silence.ends_at) == (("chat",), books.now + 3600)

        books.now += 3600
        (back,) = ask(books, AskSavings()).savings
        assert (back.id, back.state, back.history[0].reason) == (first.id, "open", "a launch")
        ask(books, ChangeSaving(name=first.id, state="accepted"))
        ask(books, ChangeSaving(name=first.id, state="done"))
        (done,) = ask(books, AskSavings()).savings
        assert (done.measured, "no whole day after" in done.unmeasured) == (None, True)

        books.now += 3 * DAY
        header = "time,host,device,accelerator,utilization_pct,workload,model,output_tokens\n"
        books.take(header + rows(range(3, 6), "a", [0], percent=8))
        found = ask(books, AskSavings())
        assert [(each.state, len(each.history)) for each in found.savings] == [("done", 3)]
        assert found.measured_monthly_saving == approx(7 * 730)
        assert found.predicted_for_measured == first.predicted_monthly_saving
        print_savings(found)
        assert "it cost $730.00 a month against $5,840 before" in capsys.readouterr().out
        with pytest.raises(InputError, match="no saving is named 'caht'"):
            ask(books, ChangeSaving(name="caht", state="done"))


def test_a_dismissal_that_is_refused_leaves_the_earlier_one_muted(tmp_path):
    with filled(tmp_path, 3, rows(range(3), "a", range(8), percent=1)) as books:
        ask(books, ChangeSaving(name="chat", state="dismissed", until="1h", reason="a launch"))
        with pytest.raises(InputError, match="within a year"):
            ask(books, ChangeSaving(name="chat", state="dismissed", until="400d", reason="more"))
        silences = list_silences(books.settings.state_dir, books.now)
        assert [each.ends_at for each in silences] == [books.now + 3600]

        ask(books, ChangeSaving(name="chat", state="dismissed", until="1d", reason="more"))
        silences = list_silences(books.settings.state_dir, books.now)
        assert [each.ends_at for each in silences] == [books.now + DAY]


def test_a_move_is_adjusted_for_traffic_and_becomes_evidence(tmp_path):
    before = rows(range(2), "a", range(8))
    after = rows(range(2, 5), "b", range(4), "chat-v2", 60, 1200, "H200")
    with filled(tmp_path, 5, before, after) as books:
        _, (saving,) = measured(books, 2, renamed_to="chat-v2")
    result = saving.measured
    # A fifth more traffic would have cost a fifth of the 4 busy devices, or at most of all 8.
    figures = (result.monthly_saving_low, result.monthly_saving, result.monthly_saving_high)
    assert figures == approx((4 * 730, 4.8 * 730, 5.6 * 730))
    assert result.move == MoveResult("llama", "H100-SXM", "H200", approx(2.4), approx(2))


def test_a_fall_in_traffic_is_no_saving(tmp_path):
    before, after = (
        rows(range(2), "a", range(8), percent=100),
        rows(range(2, 5), "a", range(4), percent=100, tokens=500),
    )
    with filled(tmp_path, 5, before, after) as books:
        assert measured(books, 2)[0].measured_monthly_saving == approx(0, abs=1e-6)


@pytest.mark.parametrize("prepaid", [False, True])
def test_devices_that_are_freed_but_still_paid_for_save_nothing(tmp_path, prepaid):
    parts = [rows(range(2), "a", range(8)), rows(range(2, 5), "a", range(2))]
    parts += [] if prepaid else [rows(range(2, 5), "a", range(2, 6), "", 0)]
    capacity = {"capacity": "accelerator,count,from,term,price\nH100-SXM,6,2026-01-01,1y,1\n"}
    with filled(tmp_path, 5, *parts, **capacity if prepaid else {}) as books:
        _, (saving,) = measured(books, 2)
    assert (saving.measured.monthly_saving, saving.measured.still_paid_for) == approx((1460, 2920))


def test_two_changes_to_one_workload_add_up_to_the_whole_fall(tmp_path):
    sizes = {8: range(2), 4: range(2, 5), 1: range(5, 8)}
    with filled(tmp_path, 8, *(rows(days, "a", range(n)) for n, days in sizes.items())) as books:
        found, done = measured(books, 2, 5)
    assert [each.measured.monthly_saving for each in done] == approx([4 * 730, 3 * 730])
    assert found.measured_monthly_saving == approx(7 * 730)


def test_days_without_data_are_no_saving(tmp_path):
    with filled(tmp_path, 6, rows([0, 1, 2, 5], "a", range(8))) as books:
        _, (saving,) = measured(books, 2)
    assert (saving.measured.hours_after, saving.measured.monthly_saving) == approx((24, 0))


def test_an_outage_of_one_workload_is_no_saving(tmp_path):
    parts = rows([0, 1, 2, 5], "a", range(8)), rows(range(6), "b", [0], "search")
    with filled(tmp_path, 6, *parts) as books:
        _, (saving,) = measured(books, 2)
    result = saving.measured
    assert (result.hours_after, result.monthly_saving_high) == approx((24, 0), abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "saved", "why"),
    [("move", None, "has not run since"), ("api", None, "API's bill"), ("held_idle", 5840, "")],
)
def test_a_workload_that_has_gone_saves_only_if_it_was_meant_to_go(tmp_path, kind, saved, why):
    parts = rows(range(2), "a", range(8)), rows(range(4), "b", [0], "search")
    with filled(tmp_path, 4, *parts) as books:
        found, (saving,) = measured(books, 2, kind=kind)
    assert (found.measured_monthly_saving, why in saving.unmeasured) == (approx(saved), True)


@pytest.mark.parametrize("tokens", [480, 1920])
def test_the_same_devices_at_other_traffic_save_nothing(tmp_path, tokens):
    parts = rows(range(2), "a", range(8)), rows(range(2, 4), "a", range(8), tokens=tokens)
    with filled(tmp_path, 4, *parts) as books:
        assert measured(books, 2)[0].measured_monthly_saving == approx(0, abs=1e-6)


def test_a_workload_that_is_named_for_its_model_is_measured(tmp_path):
    parts = rows(range(2), "a", range(8)), rows(range(2, 4), "a", range(2))
    with filled(tmp_path, 4, *(part.replace("chat,llama", ",chat") for part in parts)) as books:
        assert measured(books, 2)[0].measured_monthly_saving == approx(6 * 730)


@pytest.mark.parametrize(("prepaid", "predicted"), [(0, [7 * 730]), (8, [])])
def test_a_finding_predicts_only_what_can_go_and_is_not_prepaid(tmp_path, prepaid, predicted):
    capacity = {"capacity": "accelerator,count,from,term,price\nH100-SXM,8,2026-01-01,1y,1\n"}
    idle = rows(range(7), "a", range(8), percent=1)
    with filled(tmp_path, 7, idle, **capacity if prepaid else {}) as books:
        found = ask(books, AskSavings()).savings
    assert [each.predicted_monthly_saving for each in found] == approx(predicted)


def test_the_advice_for_each_of_a_workloads_models_counts(tmp_path):
    one, other = (rows(range(2), host, range(16), percent=10, tokens=10**8) for host in "ab")
    with filled(tmp_path, 2, one, other.replace("llama", "qwen")) as books:
        (saving,) = ask(books, AskSavings()).savings
        advised = ask(books, AskAdvice()).total.monthly_saving
    assert (saving.predicted_monthly_saving, advised) == approx((16 * 730, 16 * 730))


def test_a_finished_move_replaces_the_estimate_for_the_next_workload(tmp_path):
    parts = [rows(range(2), "a", range(8)), rows(range(2, 4), "b", range(4), chip="H200")]
    parts.append(rows(range(4, 6), "c", range(16), "search", 70, 10**8))
    parts = [part.replace("llama", "meta-llama/Llama-3.1-8B-Instruct") for part in parts]

    def evidence(books):
        (advice,) = ask(books, AskAdvice(since=format_time(T0 + 4 * DAY))).workloads
        return next(each for each in advice.options if each.accelerator == "H200")

    with filled(tmp_path, 6, *parts) as books:
        assert evidence(books).evidence_kind != "fleet"
        measured(books, 2)
        assert (evidence(books).evidence_kind, evidence(books).throughput_ratio) == (
            "fleet",
            approx(2),
        )


def test_more_cached_tokens_than_input_are_no_fall_in_traffic():
    def day(**tokens):
        amounts = Amounts(busy_cost=24, busy_s=DAY, output_tokens=1000, output_s=DAY, **tokens)
        return Spending({Account(workload="chat"): amounts}, DAY)

    saving = Saving(kind="move", subject="chat", summary="", scope=CHAT, predicted_monthly_saving=1)
    assert measure(saving, day(), day(cached_tokens=5000)).traffic_ratio == approx(1)
