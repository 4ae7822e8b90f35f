"""The routes, their parameters and the metrics."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fleet_collector.web.metrics import MAX_LABEL_VALUES, AskMetrics
from tests.support.books import ONE_DOLLAR, T0, Books, Host, gpu, serving
from tests.support.web import SCRIPT, request, server

JSON = {"Content_Type": "application/json"}


def samples(text):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_the_report_takes_the_options_of_the_command(url):
    report = request(url, "/api/v1/report?by=workload&team=search&team=ads&until=").json()
    assert {row["workload"]: row["cost"] for row in report["rows"]} == pytest.approx(
        {"chat": 16, SCRIPT: 8}
    )


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/api/v1/report?by=teem", 400, "did you mean team?"),
        ("/api/v1/report?sinse=1d", 400, "unknown parameter 'sinse'; did you mean since"),
        ("/api/v1/report?since=1d&since=2d", 400, "since: give it once"),
        ("/api/v1/report?since=%00%ff", 400, "is not a time"),
        ("/api/v1/report?tz=../../x", 400, "unknown time zone"),
        ("/api/v1/report?source=influxdb", 400, "needs an [influxdb] table"),
        ("/api/v1/export?format=pdf", 400, "format: use one of csv, markdown, focus, html"),
        ("/api/v1/alerts?all=yes", 400, "all: use true or false"),
        ("/api/v1/export?limit=-1", 400, "limit: "),
        ("/api/v1/racks?host_watts=nan", 400, "host_watts: "),
        ("/api/v1/advice?since=1h&until=2h", 400, "must be before"),
        ("/api/v1/hosts?x=1", 400, "this takes none"),
        ("/api/v2/report", 404, "not found"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(url, path, status, said):
    reply = request(url, path)
    assert reply.status == status
    assert said in reply.json()["error"]


@pytest.mark.parametrize("kind", ["csv", "focus", "markdown", "html"])
@pytest.mark.parametrize("span", ["since=2020-01&until=2020-02", "since=1h&until=9999-01-01"])
def test_a_range_outside_the_data_is_no_error(url, kind, span):
    assert request(url, f"/api/v1/export?format={kind}&{span}").status == 200


def test_the_plus_of_an_offset_need_not_be_escaped(url):
    report = request(url, "/api/v1/report?since=2020-01-01T12:00:00+05:30&until=2020-02").json()
    assert report["since"] == "2020-01-01T06:30:00+00:00"


def test_a_matcher_that_is_not_a_list_is_shown_an_example(url):
    reply = request(url, "/api/v1/silences", "POST", '{"match": {"rack": "r1"}}', **JSON)
    assert '{"rack": ["r12"]}' in reply.json()["error"]


def test_a_silence_is_made_listed_and_ended(url):
    body = json.dumps({"match": {"rack": ["r9"]}, "for": "1h", "comment": "new PDU"})
    made = request(url, "/api/v1/silences", "POST", body, **JSON).json()
    assert made["ends_at"] - made["starts_at"] == 3600
    assert made in request(url, "/api/v1/silences").json()["silences"]
    assert request(url, f"/api/v1/silences/{made['id']}", "DELETE").status == 200
    assert made not in request(url, "/api/v1/silences").json()["silences"]
    assert request(url, f"/api/v1/silences/{made['id']}", "DELETE").status == 400


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("[]", 400),
        (b"{\xff", 400),
        ("{}", 400),
        ('{"match": {"rak": ["r1"]}}', 400),
        ('{"match": {"rack": "r1"}}', 400),
        ('{"match": {"rack": ["r1"]}, "for": "9999d"}', 400),
        pytest.param('{"match":' + "[" * 100_000, 400, id="deep"),
        pytest.param(" " * 2**19, 413, id="large"),
    ],
)
def test_a_bad_silence_is_not_stored(url, body, status):
    assert request(url, "/api/v1/silences", "POST", body, **JSON).status == status
    assert request(url, "/api/v1/silences").json() == {"silences": []}


def test_metrics_give_the_pipeline_and_the_fleet(url):
    request(url, "/healthz")
    found = samples(request(url, "/metrics").text)
    expected = {
        ("fleetctl_samples_total",): 360,
        ("fleetctl_hosts", "reporting"): 3,
        ("fleetctl_alerts_firing", "critical"): 1,
        ("fleetctl_accelerator_cost_per_hour", "H100-SXM"): 14,
        ("fleetctl_team_idle_cost_per_hour", "ads"): 4,
        ("fleetctl_team_unpriced_devices", "-lab"): 1,
        ("fleetctl_rack_load_max_ratio",): 0.95,
        ("fleetctl_state_readable",): 1,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["fleetctl_http_responses_total", "200"] >= 1
    assert ("fleetctl_team_cost_per_hour", "-lab") not in found


def test_many_teams_make_few_series_with_the_same_sum(tmp_path):
    with Books(tmp_path, now=T0, prices=ONE_DOLLAR) as books:
        host, teams = Host(), range(120)
        for _ in range(3):
            books.now += 60
            jobs = [serving(f"w{n}", team=f'"t\\{n}') for n in teams]
            books.send(host.sample(60, [gpu(n, owner=n) for n in teams], jobs))
        books.pipeline.finish()
        found = samples(AskMetrics().answer(books.settings, books.now).body.decode())
    rates = [value for key, value in found.items() if key[0] == "fleetctl_team_cost_per_hour"]
    assert len(rates) == MAX_LABEL_VALUES + 1
    assert sum(rates) == pytest.approx(120)


def test_a_damaged_ledger_is_not_the_fault_of_whoever_asks(open_books, tmp_path):
    (state := tmp_path / "damaged").mkdir()
    (state / "ledger.db").write_text("no database " * 100)
    with server(open_books(), state_dir=state) as url:
        for route in ("/api/v1/report", "/api/v1/hosts", "/explore?format=csv", "/explore", "/"):
            reply = request(url, route)
            assert (reply.status, "move it aside" in reply.text) == (500, True), route
