"""The HTTP client, against servers on loopback."""

import asyncio
import contextlib
import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fleet_core.http import HttpClient, HttpError, basic, bearer
from tests.support.processes import free_port


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.seen.append((self.path, self.headers, body, self.client_address))
        with contextlib.suppress(OSError):
            for part in self.server.parts:
                self.wfile.write(part)
                time.sleep(self.server.pause)
        self.close_connection = self.server.hangs_up

    do_POST = do_GET  # noqa: N815


def reply(body=b"", status=200, headers=""):
    return f"HTTP/1.1 {status} X\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.parts, server.pause, server.hangs_up = [], [reply(b"hello")], 0, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def ask(url, method="GET", client=None, **options):
    settings = {"timeout": 30, "max_bytes": 100} | (client or {})
    with contextlib.closing(HttpClient(**settings)) as http:
        return http.request(method, url, **options)


def test_a_form_is_posted_under_a_prefix_with_headers_and_the_login_of_the_url(server):
    server.parts = [reply(gzip.compress(b"a" * 100), headers="Content-Encoding: gzip\r\n")]
    url = server.url.replace("://", "://me:p%40ss@") + "/prefix/query"
    answer = ask(url, "POST", {"headers": {"X-Scope": "a"}}, form={"q": "a&b", "m": ["x", "y"]})
    assert (answer.ok, answer.body) == (True, b"a" * 100)
    ((path, headers, body, _),) = server.seen
    assert (path, body, headers["X-Scope"]) == ("/prefix/query", b"q=a%26b&m=x&m=y", "a")
    assert (headers["Authorization"], headers["Accept-Encoding"]) == ("Basic bWU6cEBzcw==", "gzip")


def test_connections_are_reused_and_threads_share_a_client(server):
    with contextlib.closing(HttpClient(timeout=30, max_bytes=100)) as http:
        for _ in range(3):
            http.request("GET", server.url)
        assert len({peer for *_, peer in server.seen}) == 1
        with ThreadPoolExecutor(4) as threads:
            replies = threads.map(lambda _: http.request("GET", server.url).body, range(20))
            assert list(replies) == [b"hello"] * 20


@pytest.mark.parametrize("whole_headers", [True, False])
def test_the_deadline_holds_against_a_server_that_drips(server, whole_headers):
    whole = reply(b"x" * 90)
    at = len(whole) - 90 if whole_headers else 0
    server.parts, server.pause = [whole[:at], *(bytes([b]) for b in whole[at:])], 0.05
    with pytest.raises(HttpError, match=r"^no answer in 0.3s$"):
        ask(server.url, client={"timeout": 0.3})


async def test_a_cancelled_request_ends_at_once(server):
    server.parts = []
    with (
        contextlib.closing(HttpClient(timeout=3, max_bytes=0)) as http,
        pytest.raises(TimeoutError),
    ):
        await asyncio.wait_for(http.request_async("GET", server.url), 0.1)


def test_the_limit_counts_decompressed_bytes_and_only_cuts_a_refusal(server):
    packed = gzip.compress(b"a" * 10_000)
    server.parts = [reply(packed, headers="Content-Encoding: gzip\r\n")]
    with pytest.raises(HttpError, match="larger than 100 bytes"):
        ask(server.url)
    assert ask(server.url, client={"max_bytes": 0}).body == b""
    server.parts = [reply(packed, 429, "Content-Encoding: gzip\r\nretry-after: 7\r\n")]
    refusal = ask(server.url)
    assert (refusal.status, refusal.retry_after, refusal.body) == (429, 7, b"a" * 4096)


def test_a_reply_that_breaks_off_is_an_error(server):
    server.parts, server.hangs_up = [reply(b"12345")[:-2]], True
    with pytest.raises(HttpError, match="not valid HTTP"):
        ask(server.url)


def test_a_redirect_is_not_followed(server):
    server.parts = [reply(status=307, headers=f"Location: {server.url}/other\r\n")]
    assert (ask(server.url).status, len(server.seen)) == (307, 1)


def test_errors_name_the_cause_and_no_secret(server):
    with pytest.raises(HttpError, match=r"^Connection refused$"):
        ask(f"http://me:hush@127.0.0.1:{free_port()}/hush?key=hush")
    with pytest.raises(HttpError, match=r"^not valid HTTP \(ValueError\)$"):
        ask(server.url, headers=bearer("hush\nhush"))


def test_a_proxy_is_used_only_if_asked_for_and_never_for_loopback(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.replace("://", "://me:hush@"))
    monkeypatch.setenv("no_proxy", "127.0.0.3")
    port, proxied = free_port(), {"use_proxy": True}
    assert ask(f"http://127.0.0.2:{port}/a", client=proxied).body == b"hello"
    for host, client in (("127.0.0.2", {}), ("127.0.0.3", proxied), ("127.0.0.1", proxied)):
        with pytest.raises(HttpError, match="refused"):
            ask(f"http://{host}:{port}/a", client=client)
    ((path, headers, *_),) = server.seen
    assert path == f"http://127.0.0.2:{port}/a"
    assert headers["Proxy-Authorization"] == basic("me", "hush")["Authorization"]
