"""Order, repetition and overlap change nothing, and the books hold what the rows say."""

from contextlib import closing, contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet_collector.ingest.files import merge, staging, telemetry
from fleet_cost.sheets import sheet
from fleet_cost.usage import Usage
from tests.collector.importing.books import Books, row

READINGS = st.fixed_dictionaries(
    {
        "utilization_pct": st.none() | st.integers(0, 100),
        "power_watts": st.none() | st.integers(50, 700),
        "output_tokens": st.none() | st.integers(0, 10**6),
        "workload": st.sampled_from(["", "chat", "batch"]),
    }
)
# Readings by step, host and device. Steps that are absent are gaps.
FLEETS = st.dictionaries(
    st.tuples(st.integers(0, 14), st.sampled_from("ab"), st.integers(0, 2)),
    READINGS,
    min_size=4,
    max_size=50,
)
INTERVALS = st.sampled_from([60, 700, 3600])


def lines(fleet, interval):
    return [
        row(step * interval, device, host=host, host_watts=1000 + step, **cells)
        for (step, host, device), cells in fleet.items()
    ]


@contextmanager
def fresh(folders):
    books = Books(folders.mktemp("books"))
    with closing(books.ledger):
        yield books


def outcome(folders, files, **options):
    with fresh(folders) as books:
        for rows in filter(None, files):
            books.take(rows, **options)
        totals = books.by("host", "workload")
    names = (*Usage._fields, "busy_cost", "idle_cost", "unobserved_cost")
    return {(*key, name): totals[key][name] for key in totals for name in names}


@given(FLEETS, INTERVALS)
def test_the_books_hold_what_the_rows_say(tmp_path_factory, fleet, interval):
    with fresh(tmp_path_factory) as books:
        result = books.take(lines(fleet, interval), interval=interval)
        total = books.total()

    def summed(name):
        return sum(cells[name] or 0 for cells in fleet.values())

    host_steps = {key[:2] for key in fleet}
    assert total["output_tokens"] == summed("output_tokens")
    assert total["busy_s"] == pytest.approx(summed("utilization_pct") * interval / 100)
    assert total["measured_j"] == pytest.approx(summed("power_watts") * interval)
    assert total["host_j"] == pytest.approx(sum(1000 + step for step, _ in host_steps) * interval)
    assert total["hours"] * 3600 == pytest.approx(len(fleet) * interval + result.gaps_billed_s)
    assert total["hours"] * 3600 <= 3 * len(host_steps) * interval + 1e-6
    assert total["cost"] == pytest.approx(2 * total["hours"])


@settings(max_examples=15)
@given(FLEETS, INTERVALS, st.sampled_from([0, 7200]), st.randoms(use_true_random=False))
def test_order_repeats_and_batch_sizes_change_nothing(
    tmp_path_factory, fleet, interval, gaps, chance
):
    rows, options = lines(fleet, interval), {"interval": interval, "bill_gaps": gaps}
    expected = outcome(tmp_path_factory, [rows], **options)
    messy = rows + chance.choices(rows, k=5)
    chance.shuffle(messy)
    with pytest.MonkeyPatch.context() as sizes:
        sizes.setattr(sheet, "_BLOCK_CHARACTERS", 200)
        sizes.setattr(telemetry, "_ROWS_AT_ONCE", 3)
        sizes.setattr(staging, "_ROWS_IN_MEMORY", 7)
        sizes.setattr(merge, "_ROWS_PER_STRETCH", 2)
        sizes.setattr(merge, "_ROWS_PER_TRANSACTION", 5)
        assert outcome(tmp_path_factory, [messy, rows], **options) == pytest.approx(expected)


@settings(max_examples=15)
@given(FLEETS, INTERVALS, st.lists(st.tuples(st.integers(0, 14), st.integers(0, 14)), max_size=3))
def test_overlapping_files_count_nothing_twice(tmp_path_factory, fleet, interval, cuts):
    def between(low, high):
        return lines(
            {key: cells for key, cells in fleet.items() if low <= key[0] <= high}, interval
        )

    whole = lines(fleet, interval)
    parts = [between(*sorted(cut)) for cut in cuts]
    expected = outcome(tmp_path_factory, [whole], interval=interval)
    for files in ([*parts, whole], [whole, *parts]):
        assert outcome(tmp_path_factory, files, interval=interval) == pytest.approx(expected)
