"""Whatever another collector answers, the report counts it soundly or names it as missing."""

import json
import math
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_collector.web import parameters
from fleet_collector.web.site_questions import AskOutline, AskSums
from fleet_core.errors import InputError
from tests.collector.sites.support import Fleet, ask, impostor
from tests.collector.web import two_teams
from tests.fuzz.damage import damaged_json, slow_fuzz


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A stand-in that gives a real ledger's answers, or those in `replies` if it has them."""
    made = SimpleNamespace(replies={})

    def answer(method, path, body):
        if (key := f"{path} {body}") not in made.replies:
            question = (
                parameters.from_body(AskSums, body)
                if method == "POST"
                else parameters.from_query(AskOutline, parse_qsl(urlsplit(path).query))
            )
            made.replies[key] = json.loads(msgspec.json.encode(two_teams.ask(books, question)))
        return 200, json.dumps(made.replies[key]).encode()

    with Fleet(tmp_path_factory.mktemp("sites"), []) as fleet, impostor(answer) as url:
        books = fleet.site("fra")
        made.hub = fleet.hub(f'[[collectors]]\nname = "fra"\nurl = "{url}"\n')
        assert ask(made.hub).total["cost"] == 2
        made.whole = dict(made.replies)
        yield made


@slow_fuzz
@given(data=st.data())
def test_replies(site, data):
    key = data.draw(st.sampled_from(list(site.whole)))
    site.replies = site.whole | {key: data.draw(damaged_json(site.whole[key]))}
    try:
        report = ask(site.hub)
    except InputError as error:
        assert "fra" in str(error)  # noqa: PT017
    else:
        assert 0 <= (report.total["cost"] or 0) < math.inf
        assert msgspec.json.encode(report)
