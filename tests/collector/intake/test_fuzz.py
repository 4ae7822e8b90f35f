"""No message, however odd, stops the collector or unbalances its books."""

import math
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect

from fleet_core.messages import Sample
from tests.support.books import DAY, T0, Books, Host, influx_toml

LABELS = ["", "a", "A", "H100-SXM", "TPU v6e", "x\\", "\n", "\x00", "é ,=", "xid", "images"]


def extremes(kind):
    """Values of a wire type, mostly at the ends of its range."""
    match kind:
        case inspect.UnionType():
            return st.one_of(*map(extremes, kind.types))
        case inspect.NoneType():
            return st.none()
        case inspect.BoolType():
            return st.booleans()
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.StrType():
            return st.sampled_from(LABELS)
        case inspect.IntType():
            return st.sampled_from([0, 0, 0, 1, 48, kind.le or 1])
        case inspect.FloatType():
            return st.sampled_from([0.0, 5e-324, 1e-9, 0.5, 1.0, kind.le])
        case inspect.DictType():
            return st.dictionaries(extremes(kind.key_type), extremes(kind.value_type), max_size=2)
        case inspect.VarTupleType():
            return st.lists(extremes(kind.item_type), max_size=2).map(tuple)
    fields = {field.name: extremes(field.type) for field in kind.fields}
    if kind.cls.__name__ == "Histogram":
        fields["bounds"] = st.sampled_from([(0.0, 0.0), (0.5, 1.0), (1.0, 1e15)])
        fields["counts"] = st.tuples(*[extremes(kind.fields[1].type.item_type)] * 3)
    return st.builds(kind.cls, **fields)


FIELDS = {field.name: extremes(field.type) for field in inspect.type_info(Sample).fields}
PARTS = ("devices", "workloads", "meters", "events", "problems", "dropped", "rack", "team")


@st.composite
def messages(draw):
    start = T0 + draw(st.sampled_from([0, 0.001, 10, 899.5, 3600]))
    host = Host(draw(st.sampled_from("ab")), start=start, epoch=draw(st.sampled_from("12")))
    host.seq = draw(st.integers(0, 3))
    fields = {name: draw(FIELDS[name]) for name in (*PARTS, "uptime_seconds", "backlog")}
    for number, device in enumerate(fields["devices"]):
        device.id += str(number)
        device.owners = tuple(o for o in device.owners if o.workload < len(fields["workloads"]))
    return host.sample(draw(st.sampled_from([0.001, 10, 1000])), **fields)


def check(batch, now):
    toml = influx_toml("http://127.0.0.1:1", "never_contacted")
    racks = "rack,budget_watts\na,1000\n"
    with (
        tempfile.TemporaryDirectory() as folder,
        Books(Path(folder), now=now, toml=toml, racks=racks) as books,
    ):
        books.send(*batch, Host("good").sample(10))
        assert books.pipeline.ledger_error == ""
        books.now += 600
        books.pipeline.finish()
        assert books.pipeline.ledger_error == ""
        report = books.report(by=["host"])
    assert "good" in {row["host"] for row in report.rows}
    for row in report.rows:
        assert all(0 <= value < math.inf for value in row.values() if isinstance(value, float))
        assert (row["utilization"] or 0) <= 1


@settings(max_examples=30)
@given(st.lists(messages(), min_size=1, max_size=4), st.sampled_from([T0 + 3000, T0 + DAY]))
def test_valid_but_extreme_samples(batch, now):
    check(batch, now)


@settings(max_examples=15)
@given(messages(), st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=4)), max_size=30))
def test_damaged_payloads(message, edits):
    topic, payload = message
    damaged = [
        payload[: at % len(payload)] + junk + payload[at % len(payload) + 1 :] for at, junk in edits
    ]
    check([(topic, each) for each in damaged], T0 + DAY)
