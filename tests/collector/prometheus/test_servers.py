"""Servers that limit, fail or want a login, and imports that are stopped, repeated or undone."""

import base64
import json
import re
import ssl

import pytest
import trustme
from pytest import approx

from fleet_collector.ingest.prometheus.client import PrometheusClient
from fleet_collector.settings.prometheus import PrometheusSettings
from fleet_core.units import HOUR
from tests.collector.prometheus.support import H100, Gateway, dcgm, hours, scrapes, uuid, vllm
from tests.support.books import Host, gpu, serving
from tests.support.processes import free_port
from tests.support.servers import Prometheus, VictoriaMetrics

TIMES = scrapes(0, 6 * HOUR)
SPAN = {"until": 6 * HOUR}
WHOLE = ((12, 12, 0), int(TIMES[-1]))


def fleet(case):
    case.has(*(dcgm(TIMES, host=f"h{n}") for n in range(1, 5)), vllm(TIMES, TIMES))
    return case


def totals(case):
    total = case.total()
    return hours(total), total["output_tokens"]


@pytest.mark.parametrize(
    ("kind", "limit"),
    [
        (Prometheus, "--query.max-samples=300"),
        (
            VictoriaMetrics,
            "-search.maxExportSeries=2 -search.maxUniqueTimeseries=2",
        ),
    ],
)
def test_a_servers_limits_split_the_query_and_lose_nothing(tmp_path, new_case, kind, limit):
    with kind(tmp_path / "server", *limit.split()) as server:
        case, refused = fleet(new_case(server)), []

        def watch(request):
            answer = request.forward()
            refused.extend([request.query] * (answer[0] != 200))
            return answer

        with Gateway(server.url, watch) as gateway:
            case.url = gateway.url
            case.imports(**SPAN)
    assert totals(case) == WHOLE
    assert 0 < len(refused) < 40


def test_a_sample_on_the_edge_of_two_queries_is_in_the_first_only(either):
    client = PrometheusClient(PrometheusSettings(url=fleet(either).url), tries=1)
    for start, values in ((60, [90, 120]), (120, [150, 180])):
        start_ms = (either.start + start) * 1000
        (series,) = client.read("vllm:generation_tokens_total", [], start_ms, start_ms + 60_000)
        assert series.values.tolist() == values


def seconds_of(query):
    return int(match[1]) if (match := re.search(r"\[(\d+)s\]", query)) else 0


def test_a_busy_or_slow_server_is_waited_for_and_asked_for_less(case):
    answers = [(429, b"slow down", ("Retry-After", "0.01")), (502, b"bad gateway")]

    def interfere(request):
        if request.query and answers:
            return answers.pop()
        if "GPU_UTIL" in request.query and seconds_of(request.query) > 3 * HOUR:
            return 503, {"status": "error", "errorType": "timeout", "error": "query timed out"}
        return None

    with Gateway(fleet(case).url, interfere) as gateway:
        case.url = gateway.url
        case.imports(**SPAN)
    assert (totals(case), answers) == (WHOLE, [])


@pytest.mark.parametrize("mark", [{"warnings": ["store 2 is unreachable"]}, {"isPartial": True}])
def test_a_partial_answer_is_never_booked_and_the_import_resumes(case, monkeypatch, mark):
    monkeypatch.setattr("random.uniform", lambda *_: 0.001)
    broken, asked = [True], []

    def interfere(request):
        asked.extend([float(request.form["time"]) - case.start] if request.query else [])
        if broken and "GPU_UTIL" in request.query and asked[-1] > 2 * HOUR:
            _, answer = request.forward()
            del answer["data"]["result"][1:]
            return 200, answer | mark
        return None

    with Gateway(fleet(case).url, interfere) as gateway:
        case.url = gateway.url
        refusal = case.refuses(**SPAN)
        assert "partial answer" in refusal
        assert "Run the same command again" in refusal
        assert case.total()["device_hours"] == 0
        broken.clear()
        asked.clear()
        summary = case.imports(**SPAN)
    assert (summary["batch"], summary["resumed"], summary["booked_device_hours"]) == (1, True, 24)
    assert min(asked) >= HOUR
    assert totals(case) == WHOLE


def test_an_import_counts_once_and_can_be_tried_replaced_and_undone(case):
    assert fleet(case).imports("--dry-run", **SPAN)["report"]["total"]["device_hours"] == 24
    assert case.total()["device_hours"] == 0
    case.imports(until=2 * HOUR)
    again = case.imports(**SPAN)
    assert (again["booked_device_hours"], again["already_booked_device_hours"]) == (16, 8)
    assert totals(case) == WHOLE
    corrected = case.imports("--replace", "--team", "ml", **SPAN)
    assert (case.by("team"), totals(case)) == ({"ml": 24}, WHOLE)
    for batch in (corrected["batch"], again["batch"]):
        case.run("imports", "undo", batch)
    assert case.by("team") == {"unassigned": 8}


@pytest.mark.parametrize("agent_first", [True, False])
def test_agents_beat_the_same_time_in_prometheus(case, open_books, agent_first):
    fleet(case)
    if not agent_first:
        case.imports(**SPAN)
    books = open_books(
        "case", now=case.start + 7 * HOUR, prices=(case.folder / "prices.csv").read_text()
    )
    device = gpu(0, 1.0, name=H100, owner=0)
    device.id = uuid("h1", 0)
    agent = Host("h1", start=case.start + HOUR)
    books.send(agent.sample(HOUR, [device], [serving("llama", 5000)]))
    books.settle()
    if agent_first:
        assert case.imports(**SPAN)["already_booked_device_hours"] == approx(1)
    assert totals(case) == ((12.5, 11.5, 0), WHOLE[1] - HOUR + 5000)


SECRET = "s3cr3t-value"
LOGINS = {
    f"Bearer {SECRET}": ("--token-file",),
    f"Basic {base64.b64encode(f'me:{SECRET}'.encode()).decode()}": (
        "--username",
        "me",
        "--password-file",
    ),
}


@pytest.mark.parametrize("header", LOGINS, ids=["bearer", "basic"])
def test_a_login_a_private_ca_a_prefix_and_a_tenant(case, tmp_path, header):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "secret").write_text(f"{SECRET}\n")
    login, trust = (*LOGINS[header], tmp_path / "secret"), ("--ca-file", tmp_path / "ca.pem")

    def check(request):
        if request.headers["Authorization"] != header:
            return 401, b"who are you?"
        return (
            None
            if request.headers["X-Scope-OrgID"] == "ml"
            else (400, str(request.headers).encode())
        )

    with Gateway(fleet(case).url, check, "/prometheus", tls) as gateway:
        case.url = gateway.url
        said = [case.refuses(*login), case.refuses(*trust), case.refuses(*login, *trust)]
        said += case.run(*case.command(*login, *trust, "--tenant", "ml", **SPAN))
    assert "CA file" in said[0]
    assert "401; give a token file" in said[1]
    assert "answered 400" in said[2]
    assert totals(case) == WHOLE
    said += [path.read_text("latin-1") for path in (case.folder / "state").iterdir()]
    assert not any(SECRET in text or header.split()[1] in text for text in said)


def test_a_configured_login_goes_to_its_own_server_only(case):
    (case.folder / "token").write_text(SECRET)
    logins = []
    with Gateway(fleet(case).url, lambda r: logins.append(r.headers["Authorization"])) as gateway:
        for configured, expected in ((case.url, None), (gateway.url, f"Bearer {SECRET}")):
            case.configure(f'[prometheus]\nurl = "{configured}"\ntoken_file = "token"\n')
            case.run("import", "--prometheus", gateway.url, *case.range(until=HOUR))
            assert set(logins) == {expected}
            logins.clear()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--selector", "cluster=prod"), "--selector: write label matchers"),
        (("--selector", 'a="b"} or up{c="d"'), "--selector: write label matchers"),
        (("--selector", '{cluster="none"}'), 'that match {cluster="none"}'),
        (("--map", "host=not a label"), "--map: 'not a label' is not the name"),
        (("--username", "me"), "both a username and a password file"),
        (("--token-file", "absent"), "the token file: "),
        (("--interval", "1m"), "--interval is for files only"),
        (("rows.csv",), "either a FILE or --prometheus"),
    ],
)
def test_a_bad_option_is_named_and_leaves_no_batch(case, options, message):
    assert message in fleet(case).refuses(*options)
    assert json.loads(case.run("imports", "list", "--format", "json").out) == {"imports": []}


def test_a_wrong_address_is_named_without_its_password(case):
    right, case.url = case.url, f"http://me:{SECRET}@127.0.0.1:{free_port()}"
    assert re.fullmatch(
        r"fleetctl: cannot read http://127.0.0.1:\d+: Connection refused\n", case.refuses()
    )
    case.url = f"{right}/graph"
    assert "404; give the address up to /api/v1" in case.refuses()


def test_a_secret_in_the_address_is_not_repeated(case):
    with Gateway(case.url, lambda request: (400, str(request.headers).encode())) as gateway:
        case.url = gateway.url.replace("//", f"//me:{SECRET}@")
        assert "Authorization: Basic ..." in case.refuses()
        case.url = f"{gateway.url}?token={SECRET}"
        assert "end the address before ?" in (refusal := case.refuses())
    assert SECRET not in refusal
