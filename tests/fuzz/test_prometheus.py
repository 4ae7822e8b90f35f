"""Whatever a Prometheus-compatible server answers, the facts are sound or the import is refused."""

import contextlib
import json
import math
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_collector.ingest.booking import Booking
from fleet_collector.ingest.prometheus.source import PrometheusSource, book_host
from fleet_collector.ledger import batches, queries
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings.prometheus import PrometheusSettings
from fleet_core.errors import InputError
from fleet_cost.tables import load_tables
from fleet_cost.usage import total
from tests.collector.prometheus.support import Gateway, dcgm, held_by, scrapes, vllm
from tests.fuzz.damage import damaged_json, damaged_text, slow_fuzz
from tests.support.books import T0

TIMES = scrapes(0, 180)
POD = {"pod": "chat-0", "namespace": "ml"}
FLEET = [
    *dcgm(TIMES, more={"DEV_FB_USED": 100, "DEV_FB_FREE": 900}, **held_by("chat-0")),
    *dcgm(
        TIMES, None, gpu=1, GPU_I_PROFILE="3g.40gb", GPU_I_ID=1, more={"PROF_GR_ENGINE_ACTIVE": 1}
    ),
    *vllm(TIMES, TIMES * 10, **POD),
    ("kube_pod_info", POD | {"node": "h1", "pod_ip": "10.0.0.1"}, TIMES, 1),
    ("kube_pod_labels", POD | {"label_team": "ads"}, TIMES, 1),
]


def replies():
    """Return the answer to a query for each metric, and to one for the metrics' names."""
    found = {}
    for name, labels, times, values in FLEET:
        points = [[T0 + int(t), str(v)] for t, v in zip(times, values + 0 * times, strict=True)]
        series = {"metric": {k: str(v) for k, v in labels.items()}, "values": points}
        empty = {"status": "success", "data": {"result": []}}
        found.setdefault(name, empty)["data"]["result"].append(series)
    return found | {"": {"status": "success", "data": list(found)}}


REPLIES = replies()
TEXTS = {name: json.dumps(reply) for name, reply in REPLIES.items()}


@pytest.fixture(scope="module")
def server():
    def reply(request):
        name = re.search(r"([\w:]*)(\{|$)", request.query)[1]
        return 200, stand_in.texts.get(name, TEXTS["kube_pod_info"]).encode(errors="replace")

    with Gateway("", reply) as stand_in:
        stand_in.tables = load_tables()
        yield stand_in


def imported(server, texts):
    server.texts, tables = texts, server.tables
    source = PrometheusSource(PrometheusSettings(url=server.url), tables.catalogue, tries=1)
    with (
        contextlib.closing(source.client),
        tempfile.TemporaryDirectory() as folder,
        Ledger.open(Path(folder)) as ledger,
    ):
        batch = batches.begin(ledger, "server", "", tables.terms)
        for window in source.read(T0 * 1000, T0 * 1000, (T0 + 900) * 1000):
            with ledger.writing():
                booking = Booking(ledger, batch)
                for host, found in window.by_host(fine=True).items():
                    book_host(ledger, booking, host, found)
                booking.flush()
        batches.finish(ledger, batch)
        return total(queries.totals(ledger, 0, 2**32, []).values())


def test_the_undamaged_replies_are_read(server):
    amounts = imported(server, TEXTS)
    assert (amounts.billed_s, amounts.output_tokens) == (pytest.approx(360), 1500)


def damaged(name):
    texts = damaged_json(REPLIES[name]).map(json.dumps) | damaged_text(TEXTS[name])
    return texts.map(lambda text: {name: text})


@slow_fuzz
@given(changed=st.sampled_from(list(REPLIES)).flatmap(damaged))
def test_replies(server, changed):
    with contextlib.suppress(InputError):
        amounts = imported(server, TEXTS | changed)
        assert all(0 <= amount < math.inf for amount in amounts)
        assert amounts.billed_s <= 5 * 900  # a damaged label can make one device look like two
