"""Named tokens, signing in, single sign-on, and who changed what."""

import contextlib
import json
import re
from urllib.parse import urlencode

import pytest
from pydantic import SecretStr

from fleet_collector.app import backups
from fleet_collector.callers import ON_THIS_HOST
from fleet_collector.ledger import logins
from fleet_collector.settings import load_collector_settings
from fleet_collector.web.access_questions import CreateToken, RevokeToken, answer_as
from fleet_core.errors import InputError
from tests.support.books import DAY, Books
from tests.support.processes import fleetctl, fleetctl_json
from tests.support.web import request, server

SHARED = "the-shared-token"
PROXY = """
[http.proxy]
addresses = ["127.0.0.0/30"]
groups = [
  {name = "sre", role = "admin"},
  {name = "finance"},
  {name = "search-oncall", role = "operator", teams = ["search"]},
  {name = "ads", teams = ["ads"]},
]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        Books(tmp_path_factory.mktemp("logins"), toml=PROXY) as books,
        server(books, token=SecretStr(SHARED)) as books.url,
    ):
        yield books


def ask(books, question):
    return answer_as(ON_THIS_HOST, question, books.settings, books.now)


def make(books, name, role="viewer", **options):
    return ask(books, CreateToken(name=name, grants=role, **options)).token


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def post(url, path, values, **headers):
    return request(
        url, path, "POST", json.dumps(values), Content_Type="application/json", **headers
    )


def me(url, **headers):
    reply = request(url, "/api/v1/me", **headers)
    return tuple(reply.json().values())[:3] if reply.status == 200 else reply.status


def sign_in(url, token, target="/", **headers):
    body = urlencode({"token": token, "next": target})
    kind = "application/x-www-form-urlencoded"
    return request(url, "/login", "POST", body, Content_Type=kind, **headers)


def test_the_command_makes_and_revokes_a_token_while_the_collector_runs(site, capfd):
    config = ("--config", site.config)
    words = ("create", "ann", "--role", "operator", "--team", "search", "--team", "ads")
    token = fleetctl("tokens", *words, *config).stdout.strip()
    assert me(site.url, **bearer(token)) == ("ann", "operator", ["search", "ads"])
    assert re.search(r"ann +operator +search, ads", fleetctl("tokens", *config).stdout)
    assert (
        post(site.url, "/api/v1/silences", {"match": {"rule": ["x"]}}, **bearer(token)).status
        == 200
    )

    mistake = fleetctl("tokens", "revoke", token, *config, status=2).stderr
    fleetctl("tokens", "revoke", "ann", *config)
    assert me(site.url, **bearer(token)) == 401
    changes = fleetctl_json("tokens", "changes", "--limit", 3, *config)["changes"]
    assert [(each["route"], each["via"]) for each in changes] == [
        ("DELETE /api/v1/tokens/{id}", "command line"),
        ("POST /api/v1/silences", "token"),
        ("POST /api/v1/tokens", "command line"),
    ]
    stored = b"".join(file.read_bytes() for file in site.settings.state_dir.iterdir())
    logged = capfd.readouterr().err
    assert 'event=changed route="POST /api/v1/silences" by=ann' in logged
    assert token[9:] not in mistake + logged + stored.decode("latin-1")


def test_a_token_expires(site, monkeypatch):
    token = make(site, "brief", expires="1d")
    assert me(site.url, **bearer(token)) == ("brief", "viewer", None)
    monkeypatch.setattr(site, "now", site.now + DAY)
    assert me(site.url, **bearer(token)) == 401
    assert me(site.url, **bearer(make(site, "brief"))) == ("brief", "viewer", None)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"name": "two words"}, "letters, digits"),
        ({"name": "TWICE"}, "a token is named"),
        ({"teams": ("",)}, "not a team"),
        ({"teams": ("s*",)}, "not a team"),
        ({"teams": ("Unassigned",)}, "not a team"),
        ({"expires": "2020-01-01"}, "next 100 years"),
        ({"expires": "99999d"}, "next 100 years"),
    ],
)
def test_a_token_that_makes_no_sense_is_refused(site, options, said):
    with contextlib.suppress(InputError):
        make(site, "twice")
    with pytest.raises(InputError, match=said):
        make(site, **{"name": "fine"} | options)


def test_an_admin_of_a_team_manages_only_tokens_within_it(site):
    lead = bearer(make(site, "lead", "admin", teams=("vision",)))
    make(site, "wider", teams=("vision", "ads"))
    made = post(site.url, "/api/v1/tokens", {"name": "intern"}, **lead).json()
    assert (made["teams"], made["created_by"]) == (["vision"], "lead")
    assert post(site.url, "/api/v1/tokens", {"name": "x", "teams": ["ads"]}, **lead).status == 403
    listed = request(site.url, "/api/v1/tokens", **lead).json()["tokens"]
    assert [each["name"] for each in listed] == ["intern", "lead"]
    assert request(site.url, "/api/v1/tokens/wider", "DELETE", **lead).status == 400


def test_the_first_token_closes_an_open_collector_for_good(tmp_path):
    with Books(tmp_path) as books, server(books) as url:
        assert request(url, "/nothing").status == 404
        assert request(url, "/api/v1/tokens").status == 403
        token = make(books, "first")
        assert [request(url, "/nothing", **h).status for h in ({}, bearer(token))] == [401, 404]
        ask(books, RevokeToken(id="first"))
        assert request(url, "/nothing").status == 401
        (books.settings.state_dir / logins.FILE).write_bytes(b"not a database" * 100)
        assert [request(url, "/nothing").status, sign_in(url, token).status] == [503, 503]


def test_a_change_is_recorded_under_the_login_and_not_the_bodys_author(site):
    silence = {"match": {"rule": ["y"]}, "author": "someone else"}
    named = bearer(make(site, "bo", "operator"))
    proxied = {"X_WEBAUTH_USER": "cy@example.com", "X_WEBAUTH_GROUPS": "sre"}
    made = [post(site.url, "/api/v1/silences", silence, **h).json() for h in (named, proxied)]
    assert [each["author"] for each in made] == ["bo", "cy@example.com"]
    # The shared token names nobody, so its author stands, as it always has.
    assert (
        post(site.url, "/api/v1/silences", silence, **bearer(SHARED)).json()["author"]
        == "someone else"
    )
    request(site.url, f"/api/v1/silences/{made[1]['id']}", "DELETE", **named)
    ended, shared = logins.changes(site.settings.state_dir, 2)
    assert (ended.by, ended.subject) == ("bo", made[1]["id"])
    assert (shared.by, shared.via) == ("", "shared token")


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("sre", ("dee", "admin", None)),
        ("staff, ads", ("dee", "viewer", ["ads"])),
        ("ads,search-oncall", ("dee", "operator", ["ads", "search"])),
        ("finance,search-oncall", ("dee", "operator", None)),
        ("staff", 403),
        ("", 403),
    ],
)
def test_a_proxys_groups_give_the_role_and_the_teams(site, groups, expected):
    assert me(site.url, X_WEBAUTH_USER="dee", X_WEBAUTH_GROUPS=groups) == expected


def test_viewing_the_fleet_and_operating_a_team_is_not_operating_the_fleet(site):
    headers = {"X_WEBAUTH_USER": "dee", "X_WEBAUTH_GROUPS": "finance,search-oncall"}
    made = post(site.url, "/api/v1/silences", {"match": {"rule": ["*"]}}, **headers).json()
    assert made["match"] == {"team": ["search"], "rule": ["*"]}
    assert post(site.url, "/api/v1/silences", {"match": {"team": ["ads"]}}, **headers).status == 403


def test_a_header_that_the_proxy_added_to_the_clients_own_is_refused(site):
    assert me(site.url, X_WEBAUTH_USER="e", X_WEBAUTH_GROUPS="sre", x_webauth_groups="ads") == 403


def test_only_a_listed_address_is_believed(tmp_path):
    toml = PROXY.replace("127.0.0.0/30", "127.0.0.2")
    with Books(tmp_path, toml=toml) as books, server(books) as url:
        claim = {"X_WEBAUTH_USER": "e", "X_WEBAUTH_GROUPS": "sre", "X_Forwarded_For": "127.0.0.2"}
        assert me(url, **claim) == 401


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("127.0.0.0/30", "0.0.0.0/0", "lets anyone name any user"),
        ('["ads"]', "[]", "teams"),
        ('"admin"', '"root"', "role"),
    ],
)
def test_a_proxy_setting_that_would_let_too_much_in_is_refused(tmp_path, old, new, said):
    (config := tmp_path / "collector.toml").write_text(PROXY.replace(old, new))
    with pytest.raises(InputError, match=said):
        load_collector_settings(config)


@pytest.mark.parametrize("ending", ["sign out", "revoke", "wait"])
def test_a_session_ends(site, ending, monkeypatch):
    token = make(site, name := ending.replace(" ", "-"))
    cookie = sign_in(site.url, token, X_Forwarded_Proto="https").headers["Set-Cookie"]
    assert {"HttpOnly", "SameSite=Lax", "Secure"} <= {*cookie.split("; ")}
    assert token not in cookie
    cookie = cookie.partition(";")[0]
    assert me(site.url, Cookie=cookie) == (name, "viewer", None)
    if ending == "sign out":
        request(site.url, "/logout", "POST", Cookie=cookie)
    elif ending == "revoke":
        ask(site, RevokeToken(id=name))
    else:
        monkeypatch.setattr(site, "now", site.now + 7 * DAY)
    assert me(site.url, Cookie=cookie) == 401


@pytest.mark.parametrize("target", ["//other.example", "/\\other.example", "https://a.b", "/\t/a"])
def test_signing_in_leads_only_to_this_site(site, target):
    assert sign_in(site.url, SHARED, target).headers["Location"] == "./"


def test_another_site_cannot_sign_anyone_in(site):
    assert sign_in(site.url, SHARED, Sec_Fetch_Site="cross-site").status == 403
    assert sign_in(site.url, "").status == 401


def test_tokens_are_in_a_backup_and_a_restore_revives_none(tmp_path):
    with Books(tmp_path / "old") as books:
        digest, state = logins.hashed(make(books, "gil")), books.settings.state_dir
        backups.back_up(state, tmp_path / "copy")
        ask(books, RevokeToken(id="gil"))
    backups.restore(tmp_path / "copy", tmp_path / "new")
    backups.restore(tmp_path / "copy", state, replace=True)
    works = [logins.token(each, digest).works(books.now) for each in (tmp_path / "new", state)]
    assert works == [True, False]
