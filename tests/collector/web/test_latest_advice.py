"""Pages show the latest advice, and do not wait for the next."""

import json

import pytest

from fleet_collector.app.savings import list_savings
from fleet_collector.callers import Caller, answering
from fleet_collector.web.latest_advice import latest_advice
from fleet_collector.web.questions import AskAdvice
from fleet_collector.web.saving_questions import ChangeSaving
from fleet_core.errors import InputError
from tests.support.processes import wait_for
from tests.support.web import SCRIPT, small_fleet


def as_if_it_took(books, seconds):
    (path,) = books.settings.state_dir.glob("latest-advice/*")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"took": seconds}))


def test_slow_advice_is_shown_with_its_time_while_it_is_renewed(tmp_path):
    with small_fleet(tmp_path) as books:
        settings, now = books.settings, books.now
        first = latest_advice(settings, now)
        assert first.advice == AskAdvice().answer(settings, now)
        assert first.savings == list_savings(settings, now)

        as_if_it_took(books, 5)
        (saving,) = first.savings.savings
        ChangeSaving(name=saving.id, state="accepted").answer(settings, now)
        soon = latest_advice(settings, now + 60)
        assert (soon.time, soon.renewing, soon.savings.savings[0].state) == (now, False, "accepted")
        assert latest_advice(settings, now + 600)[:2] == (now, True)
        wait_for(lambda: latest_advice(settings, now + 600).time == now + 600)

        as_if_it_took(books, 0.01)
        assert latest_advice(settings, now + 660)[:2] == (now + 660, False)

        with answering(Caller("ann", "viewer", ("ads",))):
            theirs = latest_advice(settings, now + 660).advice
        assert {each.workload for each in theirs.workloads} == {SCRIPT}

        (tmp_path / "prices.csv").write_text("accelerator,price\nH100-SXM,dear\n")
        with pytest.raises(InputError, match=r"prices\.csv"):
            latest_advice(settings, now + 7200)
