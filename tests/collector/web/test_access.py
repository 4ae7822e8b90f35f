"""Who is answered."""

import base64
import socket
from urllib.parse import urlsplit

import pytest
import trustme
from pydantic import SecretStr

from fleet_collector.settings.http import HttpSettings
from fleet_collector.web.questions import AskHosts
from fleet_core.errors import InputError
from fleetctl.remote import connect
from tests.support.web import request, server

TOKEN = "s3cret-token"
SILENCE = '{"match": {"rule": ["*"]}}'


@pytest.fixture(scope="module")
def guarded(fleet):
    with server(fleet, token=SecretStr(TOKEN)) as address:
        yield address


def basic(password):
    return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()


@pytest.mark.parametrize("host", ["evil.example", "127.0.0.1.evil.example:9470", "[", ""])
def test_a_name_that_was_pointed_at_loopback_is_refused(url, host):
    assert request(url, "/api/v1/hosts", Host=host).status == 403


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:9470"])
def test_a_tunnel_may_use_any_port(url, host):
    assert request(url, "/api/v1/hosts", Host=host).status == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "same-site"}, 403),
        ({"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "document"}, 403),
        ({"Content_Type": "text/plain"}, 415),
    ],
)
def test_another_site_cannot_make_a_silence(url, headers, status):
    headers = {"Content_Type": "application/json"} | headers
    assert request(url, "/api/v1/silences", "POST", SILENCE, **headers).status == status
    assert request(url, "/api/v1/silences").json() == {"silences": []}


def test_another_site_may_link_here_but_not_load_from_here(url):
    def status(use):
        return request(url, "/api/v1/hosts", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest=use).status

    assert (status("document"), status("image"), status("iframe")) == (200, 403, 403)


@pytest.mark.parametrize("path", ["/", "/metrics", "/api/v1/report", "/nothing"])
@pytest.mark.parametrize("given", ["", "Bearer ", "Bearer wrong", basic("wrong"), "Basic é", TOKEN])
def test_with_a_token_set_nothing_is_shown_without_it(guarded, path, given):
    reply = request(guarded, path, Authorization=given)
    assert reply.status == 401
    assert reply.headers["WWW-Authenticate"].startswith("Basic ")


@pytest.mark.parametrize("given", [f"Bearer {TOKEN}", basic(TOKEN)])
def test_the_token_opens_it_under_any_name(guarded, given):
    assert request(guarded, "/api/v1/hosts", Authorization=given, Host="fleet.corp").status == 200


def test_probes_need_no_token(guarded):
    assert [request(guarded, path).text for path in ("/healthz", "/readyz")] == ["ok\n", "ok\n"]


def test_a_malformed_request_does_not_put_the_token_in_a_log(guarded, capfd, caplog):
    with socket.create_connection(("127.0.0.1", urlsplit(guarded).port)) as link:
        link.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\0\r\n\r\n".encode())
        assert b" 400 " in link.makefile("rb").read()
    assert TOKEN not in capfd.readouterr().err + caplog.text


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"listen": "0.0.0.0:9470"}, "needs a token"),
        ({"listen": "[::]:9470", "token": SecretStr("")}, "needs a token"),
        ({"token": SecretStr("two words")}, "one word"),
        ({"http": HttpSettings(cert_file="/no/such.pem")}, "cannot load http.cert_file"),
    ],
)
def test_unsafe_settings_stop_it_before_it_listens(fleet, changes, said):
    with pytest.raises(InputError, match=said), server(fleet, **changes):
        pass


def test_a_port_in_use_is_named(fleet, url):
    taken = urlsplit(url).netloc
    with pytest.raises(InputError, match=f"listen: {taken} is in use"), server(fleet, listen=taken):
        pass


def test_tls_is_served_and_verified(fleet, tmp_path, monkeypatch):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with server(fleet, http=HttpSettings(cert_file=pem)) as address:
        with pytest.raises(InputError, match=r"certificate verify failed.*set SSL_CERT_FILE"):
            connect(None, address, None).ask(AskHosts())
        with pytest.raises(InputError, match="use https://"):
            connect(None, urlsplit(address).netloc, None).ask(AskHosts())
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert len(connect(None, address, None).ask(AskHosts()).hosts) == 3


def test_https_to_a_server_without_tls_is_explained(url):
    with pytest.raises(InputError, match="use http://"):
        connect(None, url.replace("http:", "https:"), None).ask(AskHosts())
