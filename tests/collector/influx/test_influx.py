"""Writing real servers, and each version's documented answers to a bad batch."""

import csv
import json
import re
import sqlite3
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from fleet_collector.influx import lines
from fleet_collector.influx.delivery import deliver
from fleet_collector.influx.reversal import reversing_entries
from fleet_collector.influx.server import InfluxError, InfluxServer
from fleet_collector.ledger import lineage, outbox
from fleet_collector.ledger.outbox import Queue
from fleet_collector.settings import InfluxSettings, load_collector_settings
from fleet_collector.web.questions import AskExport, AskReport
from tests.support.books import DAY, HOUR, ONE_DOLLAR, Host, gpu, influx_toml, serving
from tests.support.processes import fleetctl_json, free_port, wait_for
from tests.support.servers import open_url

NOW = int(time.time()) // HOUR * HOUR


def feed(books, name="h1", site="ams", samples=3):
    host = Host(name, site=site, start=NOW - 3 * HOUR, team="ads")
    devices = [gpu(0, owner=0, power_watts=300.5, memory_used_bytes=2**36), gpu(1, None)]
    books.send(*(host.sample(HOUR // 2, devices, [serving()]) for _ in range(samples)))


def total(influx, database, measurement="cost"):
    return influx.query(database, f"SELECT sum(cost) FROM {measurement}")[0]["sum"]


@pytest.fixture
def database(influx):
    return influx.new_database()


@pytest.fixture
def books(open_books, influx, database):
    return open_books(prices=ONE_DOLLAR, now=NOW, toml=influx_toml(influx.url, database))


def test_it_creates_its_database_and_keeps_raw_samples_for_less_time(books, influx, database):
    feed(books)
    assert books.ship()
    policies = influx.query(database, "SHOW RETENTION POLICIES")
    assert {p["name"]: (p["duration"], p["default"]) for p in policies} == {
        "autogen": ("0s", True),
        "raw": ("168h0m0s", False),
    }
    first, second = influx.query(database, 'SELECT * FROM "raw".device LIMIT 2')
    assert (first["workload"], first["power_watts"], first["memory_used_bytes"]) == (
        "chat",
        300.5,
        2**36,
    )
    assert (second["workload"], second["utilization"]) == ("unassigned", None)
    assert total(influx, database) == total(influx, database, "cost_hourly") == approx(3)


def test_an_hour_is_written_once_it_is_closed(books, influx, database):
    books.now = NOW - 2 * HOUR + 1800
    feed(books)
    books.ship()
    assert (total(influx, database), total(influx, database, "cost_hourly")) == approx((3, 2))
    books.now = NOW
    books.ship()
    assert total(influx, database, "cost_hourly") == approx(3)


def test_replaying_the_outbox_writes_identical_points(books, influx, database):
    feed(books)
    db = books.ledger.db
    db.execute(
        "CREATE TEMP TRIGGER crash BEFORE DELETE ON outbox BEGIN SELECT raise(FAIL, ''); END"
    )
    with pytest.raises(sqlite3.IntegrityError):
        books.ship()
    assert total(influx, database) == approx(3)
    db.execute("DROP TRIGGER crash")
    assert books.ship()
    assert total(influx, database) == approx(3)


def test_an_outage_loses_no_cost_and_drops_only_counted_raw_points(open_books, influx, database):
    down = influx_toml(f"http://127.0.0.1:{free_port()}", database, "outbox_size = 10")
    books = open_books(prices=ONE_DOLLAR, now=NOW, toml=down)
    feed(books)
    assert not books.ship()
    assert books.total()["cost"] == approx(3)
    assert books.counters()["influx_points_dropped"] >= 12
    back = open_books(prices=ONE_DOLLAR, now=NOW, toml=influx_toml(influx.url, database))
    assert back.ship()
    assert total(influx, database) == approx(3)


def test_history_from_before_influxdb_was_set_up_is_sent(open_books, influx, database):
    alone = open_books(prices=ONE_DOLLAR, now=NOW)
    alone.send(Host(start=NOW - 2 * DAY).sample(DAY))
    alone.settle()
    assert open_books(now=NOW, toml=influx_toml(influx.url, database)).ship()
    assert total(influx, database) == approx(24)


def test_thinning_raw_points_changes_no_cost(open_books, influx, database):
    toml = influx_toml(influx.url, database, 'raw_interval = "1h"')
    books = open_books(prices=ONE_DOLLAR, now=NOW, toml=toml)
    feed(books, samples=6)
    books.ship()
    assert influx.query(database, 'SELECT count(ok) FROM "raw".device')[0]["count"] == 2 * 3
    assert total(influx, database) == approx(6)


def test_two_collectors_share_one_influxdb_and_one_report(open_books, influx, database):
    for name, site, samples in [("one", "ams", 2), ("two", "fra", 3), ("three", "fra", 1)]:
        books = open_books(name, prices=ONE_DOLLAR, now=NOW, toml=influx_toml(influx.url, database))
        feed(books, name, site, samples)
        books.ship()
    report = fleetctl_json("report", "-c", books.config, "--source", "influxdb", "--by", "site")
    assert [(row["site"], row["cost"], row["output_tokens"]) for row in report["rows"]] == [
        ("fra", approx(4), 4000),
        ("ams", approx(2), 2000),
    ]


def test_an_export_from_influxdb_finds_a_respelt_label_and_invents_no_plan(
    open_books, influx, database
):
    books = open_books(prices=ONE_DOLLAR, now=NOW, toml=influx_toml(influx.url, database))
    feed(books, "one", "ams\\", 2)
    books.ship()
    question = AskExport(source="influxdb", site=("ams\\",), format="focus")
    export = question.answer(load_collector_settings(books.config), NOW).body.decode()
    rows = list(csv.DictReader(export.splitlines()))
    assert sum(float(row["BilledCost"]) for row in rows) == approx(2)
    assert {row["PricingCategory"] for row in rows} == {"Other"}


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ('m v="text" {now}', "field type conflict"),
        ("m v=1 1", "beyond retention policy"),
        ("m,broken v=1 {now}", "unable to parse"),
    ],
)
def test_a_bad_point_is_set_aside_and_the_rest_are_kept(books, influx, database, bad, words):
    """https://github.com/influxdata/telegraf/issues/2245
    https://github.com/influxdata/telegraf/issues/8571"""
    now = NOW * 10**9
    for batch in (
        [f"m v=1 {now + 1}"],
        [f"m v=2 {now + 2}", bad.format(now=now), f"m v=4 {now + 3}"],
    ):
        outbox.put_lines(books.ledger, Queue.RAW, [point + "\n" for point in batch])
        assert books.ship()
    assert influx.query(database, 'SELECT sum(v) FROM "raw".m')[0]["sum"] == 7
    assert books.counters()["influx_raw_points_rejected"] == 1
    assert words in books.ledger.db.execute("SELECT error FROM set_aside").fetchone()[0]


awkward = st.text(st.sampled_from([*"\\ ,=\"'\n\r\t#a/é😀\x00"]), max_size=6)


@settings(max_examples=25)
@given(label=awkward, text=awkward)
def test_any_text_stays_text(influx, label, text):
    server = InfluxServer(InfluxSettings(url=influx.url, database="text", raw=False))
    server.provision()
    name = influx.new_database()
    fields = {"text": text, "nan": float("nan"), "v": 1}
    server.write(lines.line(name, {"a": label, "b": "next"}, fields, 1).encode() * 2, raw=False)
    (point,) = server.query(f"SELECT * FROM {name}")
    assert (point["a"], point["b"], point["v"]) == (lines.tag_value(label), "next", 1)
    assert point["text"] == lines.printable(text)


def test_the_v2_write_api_reaches_a_real_server(open_books, victoria):
    books = open_books(prices=ONE_DOLLAR, now=NOW, toml=influx_toml(victoria.url, "fleet"))
    feed(books)
    assert books.ship()

    def stored():
        open_url(f"{victoria.url}/internal/force_flush").close()
        with open_url(f"{victoria.url}/api/v1/export?match=cost_cost") as reply:
            return sum(sum(json.loads(line)["values"]) for line in reply)

    wait_for(lambda: stored() == approx(3), "the cost entries")


class StandIn(BaseHTTPRequestHandler):
    """Answers as a version is documented to. No such server has been run against."""

    def do_GET(self):
        if self.path.startswith("/api/v2/orgs"):
            known = parse_qs(urlsplit(self.path).query) == {"org": ["r&d"]}
            return self.answer(200, json.dumps({"orgs": [{"id": "00000000000000aa"}] * known}))
        return self.answer(204, "")

    def do_POST(self):
        url, server = urlsplit(self.path), self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        server.requests.append((url.path, parse_qs(url.query), self.headers["Authorization"], body))
        if url.path == "/query":
            return self.query(parse_qs(body.decode()))
        if not url.path.endswith("write"):
            return self.answer(200, "{}")
        points = set(body.splitlines())
        status, text, keeps_rest = server.answer
        refused = len(points) > 2 if status == 413 else b"bad" in points or "HTTPS" in text
        if keeps_rest or not refused:
            server.stored |= points - {b"bad", b""}
        return self.answer(status, text) if refused else self.answer(204, "")

    def query(self, form):
        """Pass a query on to a real server, unless it spans more than three days of data."""
        first, last, real = self.server.held
        bounds = re.search(r"time >= (\d+)s(?: AND time < (\d+)s)?", form["q"][0])
        since, until = (int(each or last) for each in bounds.groups()) if bounds else (first, last)
        if min(until, last) - max(since, first) > 3 * DAY:
            return self.answer(500, "Query would scan 432 Parquet files, exceeding the file limit.")
        with open_url(f"{real}/query?{urlencode(form, doseq=True)}") as reply:
            return self.answer(200, reply.read().decode())

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("X-Influxdb-Version", self.server.version)
        self.send_header("Retry-After", "7")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in():
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    server.requests, server.stored = [], set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    server.client = InfluxServer(InfluxSettings(url=url, token="s3cret", org="0123456789abcdef"))
    yield server
    server.client.close()
    server.shutdown()
    server.server_close()


def message(text):
    return json.dumps({"code": "invalid", "message": text})


PARTIAL = "failure writing points to database: partial write: "
BATCH = b"a\nb\nbad\nc\nd\n"


@pytest.mark.parametrize(
    ("version", "status", "text", "keeps_rest"),
    [
        ("1.8.10", 400, '{"error":"partial write: unable to parse \'bad\' dropped=0"}', True),
        ("v2.7.1", 400, message("unable to parse 'bad': missing fields"), False),
        ("v2.7.1", 422, message(PARTIAL + "field type conflict: input field dropped=1"), True),
        ("v2.7.1", 422, message(PARTIAL + "points beyond retention policy dropped=1"), True),
        ("v2.0.4", 500, message(PARTIAL + "field type conflict: input field dropped=1"), True),
        ("3.1.0", 400, '{"error":"parsing failed for write_lp endpoint"}', False),
        ("3.4.2", 400, '{"error":"parsing for line protocol failed"}', False),
        ("3.8.1", 400, '{"error":"line protocol parse failed"}', False),
        ("3.99.0", 422, "words that no version has used yet", False),
        ("3.1.0", 400, '{"error":"invalid column type for column \'v\'"}', False),
    ],
)
def test_each_versions_refusal_costs_only_the_bad_point(
    stand_in, version, status, text, keeps_rest
):
    stand_in.version, stand_in.answer = version, (status, text, keeps_rest)
    rejections = deliver(lambda body: stand_in.client.write(body, raw=True), BATCH)
    assert [rejection.points for rejection in rejections] == [1]
    assert stand_in.stored == {b"a", b"b", b"c", b"d"}
    path, query, authorization, _ = stand_in.requests[0]
    assert (path, query["bucket"], authorization) == (
        "/api/v2/write",
        ["fleet/raw"],
        "Token s3cret",
    )


def test_a_server_that_reads_three_days_at_once_is_asked_in_windows(
    books, influx, database, stand_in
):
    host = Host(start=NOW - 10 * DAY)
    books.send(*(host.sample(DAY) for _ in range(10)))
    books.ship()
    stand_in.version, stand_in.held = "3.10.1", (NOW - 10 * DAY, NOW, influx.url)
    url = f"http://127.0.0.1:{stand_in.server_port}"
    limited = InfluxSettings(url=url, database=database)
    settings = books.settings.model_copy(update={"influxdb": limited})
    (row,) = AskReport(source="influxdb", by=("site",)).answer(settings, NOW).rows
    assert row["cost"] == approx(240)
    family = lineage.family(books.ledger)
    points = reversing_entries(InfluxServer(limited), family, "restored", {}, "new")
    costs = [float(re.search(r"[ ,]cost=([^,]+)", point)[1]) for point in points]
    assert sum(costs) == approx(-240 - 239)  # `cost_hourly` lacks the last hour, which is open


def test_a_name_that_version_3_refuses_is_named_before_anything_is_sent(stand_in):
    stand_in.version = "3.10.1"
    url = f"http://127.0.0.1:{stand_in.server_port}"
    with pytest.raises(InfluxError, match=r"set influxdb\.database"):
        InfluxServer(InfluxSettings(url=url, database="fleet.prod")).provision()
    assert stand_in.requests == []


def test_a_batch_that_is_too_large_is_split(stand_in):
    stand_in.version, stand_in.answer = "3.1.0", (413, "too large", False)
    assert deliver(lambda body: stand_in.client.write(body, raw=False), b"a\nb\nc\nd\ne\n") == []
    assert len(stand_in.stored) == 5


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (429, "slow down"),
        (503, "busy"),
        (401, "unauthorized"),
        (404, message("bucket not found")),
        (500, message("retention policy not found: raw")),
        (400, "partial write: max-values-per-tag limit exceeded (100000/100000): dropped=1"),
        (422, "Adding a new database would exceed limit of 5 databases"),
        (400, "The plain HTTP request was sent to HTTPS port"),
    ],
)
@pytest.mark.parametrize("version", ["1.6.7", "v2.7.1"])
def test_any_other_failure_keeps_the_batch(stand_in, version, status, text):
    stand_in.version, stand_in.answer = version, (status, text, False)
    with pytest.raises(InfluxError) as caught:
        deliver(lambda body: stand_in.client.write(body, raw=False), BATCH)
    assert (caught.value.status, caught.value.retry_after) == (status, 7)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("version", "path", "wanted"),
    [
        ("v2.7.1", "/api/v2/buckets", {"name": "fleet/raw", "orgID": "0123456789abcdef"}),
        ("3.1.0", "/api/v3/configure/database", {"db": "fleet/raw", "retention_period": "604800s"}),
    ],
)
def test_later_versions_are_provisioned_through_their_own_api(stand_in, version, path, wanted):
    stand_in.version = version
    stand_in.client.provision()
    assert [request[0] for request in stand_in.requests] == [path, path]
    assert json.loads(stand_in.requests[1][3]).items() >= wanted.items()


@pytest.mark.parametrize(("org", "created"), [("r&d", 2), ("unknown", 0)])
def test_buckets_are_created_under_the_id_of_a_named_organization(stand_in, capfd, org, created):
    stand_in.version = "v2.7.1"
    url = f"http://127.0.0.1:{stand_in.server_port}"
    InfluxServer(InfluxSettings(url=url, token="s3cret", org=org)).provision()
    week = [{"type": "expire", "everySeconds": 604800}]
    assert [json.loads(request[3]) for request in stand_in.requests] == [
        {"name": "fleet", "orgID": "00000000000000aa", "retentionRules": []},
        {"name": "fleet/raw", "orgID": "00000000000000aa", "retentionRules": week},
    ][:created]
    assert ("check influxdb.org" in capfd.readouterr().err) == (not created)
