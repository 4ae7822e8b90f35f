import msgspec
from hypothesis import given
from hypothesis import strategies as st

from fleet_agent.engines.counters import SUSPICION, WAIT, Counters
from fleet_core.metrics.page import read_page
from tests.agent.support import vllm_page

NOW = 1_800_000_000
OLD = NOW - 86400


def outputs(*pages, counters=None, processes=None):
    """Return each scrape's output tokens, with the baselines saved and loaded in between."""
    counters, found = counters or Counters(), []
    for number, page in enumerate(pages):
        work = counters.advance(
            read_page(page), processes[number] if processes else "", NOW + number
        )
        found.append(work and sum(each.counts.get("output", 0) for each in work.values()))
        counters = msgspec.json.decode(msgspec.json.encode(counters), type=Counters)
    return found


def made(*totals, started=None):
    return [vllm_page(output=total, started=started) for total in totals]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 10**6)), max_size=20))
def test_restarts_at_any_moment_change_no_total(steps):
    pages, total, started = made(500, started=OLD), 500, OLD
    for number, (restart, tokens) in enumerate(steps, 1):
        total, started = (tokens, NOW + number) if restart else (total + tokens, started)
        pages += made(total, started=started)
    assert outputs(*pages) == [None, *(tokens for _, tokens in steps)]


def test_a_fall_is_a_restart_where_nothing_identifies_the_process():
    assert outputs(*made(1000, 1010, 30, 35)) == [None, 10, 30, 5]


def test_only_the_replica_that_fell_starts_again():
    def page(first, second):
        return vllm_page(output=first) + vllm_page(output=second).replace('"0"', '"1"')

    assert outputs(page(1000, 1000), page(1010, 7)) == [None, 17]


def test_a_later_series_starts_at_zero_and_one_that_returns_does_not():
    a, b = (lambda n, m=model: vllm_page(output=n, model=m) for model in "ab")
    assert outputs(a(100), a(100) + b(5), a(101), a(101) + b(8)) == [None, 5, 1, 3]


def test_an_engine_that_started_under_watch_counts_from_zero():
    assert outputs(*made(70, started=NOW), counters=Counters(absent_at=NOW - 9)) == [70]
    assert outputs(*made(70, started=OLD), counters=Counters(absent_at=NOW - 9)) == [None]


def test_counts_that_a_shared_folder_kept_over_a_restart_are_not_counted_again():
    assert outputs(*made(9000, 9010, 4), processes=["a", "b", "c"]) == [None, 10, 4]
    assert outputs(*made(9000), counters=Counters(absent_at=NOW)) == [None]


def test_another_process_id_is_no_restart_while_the_page_shows_the_same_start():
    assert outputs(*made(9000, 9010, started=OLD), processes=["a", "b"]) == [None, 10]


def test_the_first_name_of_a_figure_stands():
    """https://github.com/vllm-project/vllm/issues/55634"""
    counters, old = Counters(), 'vllm:e2e_request_latency_seconds_count{model_name="m"}'
    counters.advance(read_page(f"{old} 50"), "", NOW)
    counters.advance(read_page(f"{old} 51"), "", NOW)
    both = read_page(vllm_page(requests=52, extra=f"{old} 52"))
    assert counters.advance(both, "", NOW)["m"].counts["requests"] == 1


def test_processes_that_share_a_port_invent_no_tokens():
    """https://github.com/vllm-project/vllm/pull/18053"""
    totals = (1000, 400, 1010, 1020, 410, 420, 1030, 430)
    assert outputs(*made(*totals, started=OLD)) == [None] * 8
    siblings = [vllm_page(output=n, started=OLD + (n < 1000)) for n in totals]
    assert outputs(*siblings) == [None] * 8

    counters = Counters()
    for page in siblings:
        counters.advance(read_page(page), "", NOW)
    assert counters.erratic
    steady = outputs(*made(*range(431, 433 + SUSPICION), started=OLD + 1), counters=counters)
    assert set(steady) == {None, 1}


def test_one_reset_within_a_process_loses_only_its_own_interval():
    found = outputs(*made(1000, *range(10, 70, 10), started=OLD))
    assert found == [None, *[None] * WAIT, 30, 10, 10]
