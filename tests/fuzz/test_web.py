"""Whatever a request holds, the server answers it or says what is wrong with it."""

import contextlib
import json
import socket
from urllib.parse import parse_qsl, urlsplit

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import SecretStr

from fleet_collector.callers import ForbiddenError
from fleet_collector.settings.http import HttpSettings
from fleet_collector.web import parameters
from fleet_collector.web.questions import Document
from fleet_core.errors import InputError
from tests.collector.web.test_every_route import KINDS, ROUTES
from tests.collector.web.two_teams import ask
from tests.fuzz.damage import PIECES, damaged_json, damaged_text, fuzz
from tests.support.web import server, small_fleet

# Some of these suit each parameter, so that a request often gets past the first check.
WORDS = [
    *(
        "2026-03",
        "9999-12",
        "0001-01",
        "1970-01",
        "30d",
        "1s",
        "0s",
        "3650d",
        "100%",
        "0%",
        "1",
        "2",
    ),
    *("team", "day", "chat", "search", "r1", "team=search", "=", "true", "H100-SXM", "TPU-v6e"),
    *("Llama-3.1-8B", "fp8", "Pacific/Kiritimati", "Asia/Kathmandu", "../x", "csv", "html", "12"),
]
VALUES = (
    st.sampled_from(WORDS) | st.sampled_from(PIECES) | st.sampled_from(WORDS).flatmap(damaged_text)
)
PROXY = {"addresses": ["127.0.0.1"], "groups": [{"name": "ops", "role": "operator"}]}
HEAD = "HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
ENCODED = "application/x-www-form-urlencoded"
FORM = "next=%2Falerts%3Fq%3Da&token=right"
PARTS = (
    '--b\r\nContent-Disposition: form-data; name="token"; filename="t"\r\n\r\nright\r\n--b--\r\n'
)
REQUESTS = [
    f"GET /api/v1/me?x= {HEAD}Authorization: Basic OnJpZ2h0\r\nOrigin: http://localhost\r\n\r\n",
    f"GET /api/v1/me {HEAD}X-WEBAUTH-USER: ann\r\nX-WEBAUTH-GROUPS: dev, ops\r\n\r\n",
    f"GET /alerts?q=a {HEAD}Cookie: fleetctl_session=x; a=b\r\nSec-Fetch-Dest: document\r\n\r\n",
    f"POST /login {HEAD}Content-Type: {ENCODED}; charset=utf-8\r\n\r\n{FORM}",
    f"POST /login {HEAD}Content-Type: multipart/form-data; boundary=b\r\n\r\n{PARTS}",
    f"POST /login {HEAD}Content-Type: {ENCODED}\r\nContent-Encoding: gzip\r\n\r\n{FORM}",
]


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    with small_fleet(tmp_path_factory.mktemp("web")) as made:
        yield made


@pytest.fixture(scope="module")
def address(books):
    with server(books, token=SecretStr("right"), http=HttpSettings(proxy=PROXY)) as url:
        yield "127.0.0.1", urlsplit(url).port


@st.composite
def requests(draw):
    """Return a kind of question, and the query or the body of one of its examples, changed."""
    route = draw(st.sampled_from(sorted(KINDS)))
    kind, usual = KINDS[route], draw(st.sampled_from(ROUTES[route].examples))
    names = st.sampled_from(kind.__struct_encode_fields__ or ("x",))
    more = draw(st.lists(st.tuples(names, VALUES), min_size=1, max_size=2))
    if isinstance(usual, dict):
        body = draw(damaged_json(usual) | st.just(usual | dict(more)))
        return kind, json.dumps(body).encode()
    kept = [pair for pair in parse_qsl(usual[1:]) if pair[0] not in dict(more)]
    return kind, [*kept, *more]


@fuzz
@given(request=requests())
def test_parameters(books, request):
    kind, given = request
    read = parameters.from_body if isinstance(given, bytes) else parameters.from_query
    with contextlib.suppress(InputError, ForbiddenError):
        answer = ask(books, read(kind, given))
        assert isinstance(answer, Document) or msgspec.json.encode(answer)


def status(address, text):
    """Send a request whose body, if it has one, is of the stated length."""
    head, _, body = text.encode(errors="surrogatepass").partition(b"\r\n\r\n")
    with socket.create_connection(address, 60) as channel, channel.makefile("rb") as reply:
        channel.sendall(head + b"\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
        return int(reply.readline().split()[1])


def test_the_undamaged_requests_are_answered(address):
    assert [status(address, text) for text in REQUESTS] == [200, 200, 401, 303, 400, 400]


@fuzz
@example(text=REQUESTS[4].replace("--b", "--b\r\n--b", 1))
@given(
    text=st.sampled_from(REQUESTS).flatmap(
        lambda text: damaged_text(text, ["%ff", "%00", "\udc80"])
    )
)
def test_headers_and_forms(address, text):
    answer = status(address, text)
    assert answer < 500
    if answer in (200, 303) and "/login" not in text and "/logout" not in text:
        assert "ops" in text or "Basic" in text
