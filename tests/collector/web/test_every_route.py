"""Every route, asked by every kind of caller.

A new route fails here until it has a row in ROUTES. A caller who is limited to `search` must get
none of the other team's names, and the same answer from two fleets that differ only in that team.
"""

import html
import json
import re
from typing import NamedTuple, get_args
from urllib.parse import parse_qsl, urljoin, urlsplit

import jsonschema
import msgspec
import pytest
from openapi_spec_validator import validate
from pydantic import SecretStr

from fleet_collector.callers import ROLES, Caller
from fleet_collector.ledger import closings
from fleet_collector.sites.messages import Kind
from fleet_collector.web import parameters
from fleet_collector.web.access_questions import CreateToken
from fleet_collector.web.alert_questions import AddSilence, AskAlerts, AskRacks
from fleet_collector.web.pages.frame import AppPage
from fleet_collector.web.questions import API, AskReport, AskStatements, Document, Question
from fleet_collector.web.server import QUESTIONS, Site
from fleet_core.errors import InputError
from tests.collector.web.two_teams import START, ask, two_teams
from tests.support.web import request, server

MARK = "zzq"
SEARCH = Caller("ann", "admin", ("Search",))
OPEN = {"GET /healthz", "GET /readyz", "GET /login", "POST /login", "POST /logout"}


class Row(NamedTuple):
    """Who may use a route, and what to ask it. An example is a query, a path's end, or a body."""

    examples: tuple = ("",)
    foreign: tuple = ()  # examples that ask about the other team, or for hints of its names
    role: str = "viewer"
    limited: bool = True  # whether a caller who is limited to teams may use it


GROUPED = ("", "?by=workload&by=host&by=day", "?by=project&by=rack", "?host=mixed")
PROBING = ("?team=zzqteam", "?where=team=zzqteam", "?team=unassigned", "?workload=zzqcanary")
PROBING += ("?by=zzqlabel", "?by=label", "?where=project=zzqproject&spread_unassigned=true")
FORMATS = tuple(f"?format={name}&by=workload" for name in ("csv", "markdown", "focus", "html"))
EXPLAINED = "?since=2026-03-01&until=2026-03-01T04:00Z"
PAYERS = tuple(f"?month=2026-02&{x}" for x in ("only=zzqteam", "only=team", "by=project"))
CHANGE = "?view=change&month=2026-03"
WORKLOADS = ("?workload=zzqcanary", "?workload=canary", "?workload=chat&team=zzqteam")
RANGE = f"?since={START}&until={START + 172800}"
READS = [
    {"kind": kind, "ranges": [[START, START + 172800]], "by": by}
    for kind in get_args(Kind)
    for by in (["team", "workload", "project"], ["host", "rack", "zzqlabel"])
]

ROUTES = {
    "GET /": Row(GROUPED, PROBING),
    "GET /explore": Row((*GROUPED, "?format=csv", "?chart=utilization&figures=units"), PROBING),
    "GET /team": Row(("?team=search",), PROBING[:3]),
    "GET /workload": Row(("?workload=chat",), WORKLOADS),
    "GET /rack": Row(("?rack=r-own", "?rack=r-mixed")),
    "GET /host": Row(("?host=mixed",), ("?host=zzqhost",)),
    "GET /fleet": Row(("", "?level=watts"), ("?team=zzqteam", "?workload=zzqcanary")),
    "GET /device": Row(
        ("?host=mixed&device=0", "?host=own&device=0"),
        [f"?host=mixed&device={n}" for n in (1, 2, 3)],
    ),
    "GET /jobs": Row(("", "?format=csv"), ("?where=team=zzqteam", "?where=label=x")),
    "GET /job": Row(("?id=7",), ("?id=8",)),
    "GET /alerts": Row(("", "?show=past", "?show=silenced"), ("?q=zzq",)),
    "GET /alert": Row(("?id={alert}", "?id={rack_alert}"), ("?id={their_alert}",)),
    "GET /advice": Row(
        ("", "?state=accepted", "?workload=chat", "?workload=chat&format=json"), WORKLOADS
    ),
    "GET /memo": Row(("?workload=chat",), WORKLOADS),
    "GET /what-if": Row(("?model=Llama-3.1-8B&concurrency=8&chips=1",)),
    "GET /commitments": Row(limited=False),
    "GET /power-plan": Row(("?rack=r-own",), limited=False),
    "GET /month-end": Row(
        ("", "?month=2026-03", CHANGE, f"{CHANGE}&format=json"), ("?by=project",)
    ),
    "GET /statement": Row(("?month=2026-02", "?month=2026-03&format=csv"), PAYERS),
    "GET /health": Row(),
    "GET /runbook": Row(),
    "GET /static/{name}": Row(("app.css",)),
    "GET /metrics": Row(),
    "GET /api/v1/report": Row((*GROUPED, "?since=2026-02&until=2026-03", EXPLAINED), PROBING),
    "GET /api/v1/export": Row(FORMATS, PROBING),
    "GET /api/v1/ledger": Row((RANGE,), (f"{RANGE}&teams=zzqteam",)),
    "POST /api/v1/sums": Row(
        ({"reads": READS},),
        tuple(
            {"reads": READS} | each
            for each in (
                {"teams": ["zzqteam"]},
                {"unfiltered": True},
                {"where": {"team": ["zzqteam"]}},
            )
        ),
    ),
    "GET /api/v1/statements": Row(
        ("?month=2026-02", "?month=2026-03"),
        PAYERS,
    ),
    "GET /api/v1/advice": Row(),
    "GET /api/v1/explain": Row((EXPLAINED, f"{EXPLAINED}&by=workload"), PROBING[1::3]),
    "GET /api/v1/commitments": Row(("?discount=30%25",), limited=False),
    "POST /api/v1/months": Row(({"month": "2026-02", "state": "{state}"},), (), "admin", False),
    "GET /api/v1/hosts": Row(),
    "GET /api/v1/status": Row(limited=False),
    "GET /api/v1/top": Row(),
    "GET /api/v1/jobs": Row(("", "?where=host=mixed"), ("?where=team=zzqteam", "?where=label=x")),
    "GET /api/v1/jobs/{id}": Row(("7",), ("8",)),
    "GET /api/v1/jobs/{id}/text": Row(("7",), ("8",)),
    "GET /api/v1/alerts": Row(("", "?all=true")),
    "GET /api/v1/alerts/history": Row(),
    "GET /api/v1/racks": Row(foreign=("?plan=true", "?rack=r-mixed", "?rack=rack")),
    "GET /api/v1/silences": Row(),
    "POST /api/v1/silences": Row(
        ({"match": {"rule": ["None"]}},),
        ({"match": {"team": ["zzq*"]}}, {"match": {"Team": ["*"]}}, {"match": {"label": ["x"]}}),
        "operator",
    ),
    "DELETE /api/v1/silences/{id}": Row(("{silence}",), ("nothing",), "operator"),
    "GET /api/v1/savings": Row(),
    "POST /api/v1/savings": Row(
        ({"name": "notebook", "state": "open"},),
        ({"name": "zzqjob", "state": "open"}, {"name": "job", "state": "open"}),
        "operator",
    ),
    "GET /api/v1/me": Row(),
    "GET /api/v1/tokens": Row(("?all=true",), role="admin"),
    "POST /api/v1/tokens": Row(
        ({"name": "{name}"},), ({"name": "x", "teams": ["zzqteam"]},), "admin"
    ),
    "DELETE /api/v1/tokens/{id}": Row(("{token}",), ("zzqtoken", "token"), "admin"),
    "GET /api/v1/changes": Row(role="admin", limited=False),
    "GET /api/v1/openapi.json": Row(),
}
# A page's download is asked for with its first example, and with all that probe the other team.
DOWNLOADS = dict.fromkeys(("team", "workload", "rack", "host", "fleet", "device", "job"), "csv")
DOWNLOADS |= dict.fromkeys(("alerts", "alert", "advice", "month-end", "health"), "csv")
DOWNLOADS |= dict.fromkeys(("what-if", "commitments", "power-plan"), "json")
for page, form in DOWNLOADS.items():
    row = ROUTES[f"GET /{page}"]
    first, *probes = (f"{each or '?'}&format={form}" for each in (row.examples[0], *row.foreign))
    ROUTES[f"GET /{page}"] = row._replace(
        examples=(*row.examples, first), foreign=(*row.foreign, *probes)
    )
KINDS = {f"{kind.method} {kind.path}": kind for kind in QUESTIONS}


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    with two_teams(tmp_path_factory.mktemp("one"), MARK, 2) as books:
        yield books


@pytest.fixture(scope="module")
def fleets(one, tmp_path_factory):
    """Two fleets that only the other team tells apart."""
    with two_teams(tmp_path_factory.mktemp("other"), "yyk", 3) as other:
        yield one, other


@pytest.fixture(scope="module")
def served(one, tmp_path_factory):
    with (
        one.copy(tmp_path_factory.mktemp("served")) as books,
        server(books, token=SecretStr("shared")) as books.url,
    ):
        books.callers = {"shared": Caller("", "operator")}
        for role in ROLES:
            for teams in ((), SEARCH.teams):
                made = ask(books, CreateToken(name=f"{role}{len(teams)}", grants=role, teams=teams))
                books.callers[made.token] = Caller(made.name, role, made.teams)
        books.made = 0
        books.description = send(books, "GET /api/v1/openapi.json", "", "shared").json()
        yield books


def address(route, example):
    path = route.split()[1]
    return re.sub(r"{\w+}", example, path) if "{" in path else path + example


def send(books, route, example, token):
    """Send an example, having made what it names in braces."""
    books.made += 1
    name = f"made{books.made}"
    if example == "{silence}":
        example = ask(books, AddSilence(match={"rule": ["None"]}), SEARCH).id
    elif example == "{token}":
        example = ask(books, CreateToken(name=name), SEARCH).name
    elif isinstance(example, str):
        example = example.format(**books.alerts)
    elif example.get("state") == "{state}":
        example = example | {"state": "open" if closings.in_force(books.ledger) else "closed"}
    body = json.dumps(example).replace("{name}", name) if isinstance(example, dict) else None
    headers = {"Authorization": f"Bearer {token}", "Content_Type": "application/json"}
    path = address(route, "" if body else example)
    return request(books.url, path, route.split()[0], body, **headers)


def unasked_names(reply, example):
    """Return the other team's names in a reply, but for those that the request gave."""
    asked = re.findall(rf"{MARK}\w*", str(example))
    return {*re.findall(rf"{MARK}\w*", f"{reply.headers}{reply.text}".casefold())} - {*asked}


def test_every_route_of_the_server_has_a_row(served):
    routes = Site(served.pipeline, lambda: True).application().router.routes()
    found = {f"{each.method.replace('HEAD', 'GET')} {each.resource.canonical}" for each in routes}
    assert found == ROUTES.keys() | OPEN


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_answers_each_caller_as_its_row_says(served, route):
    row = ROUTES[route]
    assert send(served, route, row.examples[0], "wrong").status == 401
    for token, caller in served.callers.items():
        enough = ROLES.index(caller.role) >= ROLES.index(row.role)
        allowed = enough and (row.limited or not caller.limited)
        thorough = caller.limited and caller.role == row.role
        for example in row.examples if thorough else row.examples[:1]:
            reply = send(served, route, example, token)
            assert reply.status == (200 if allowed else 403), (caller, example, reply.text[-300:])
            assert not (caller.limited and unasked_names(reply, example)), (caller, example)
            check_described(served.description, route, example, reply)
        for example in row.foreign if thorough else ():
            reply = send(served, route, example, token)
            assert reply.status in ((200, 400, 403) if "GET" in route else (400, 403)), example
            assert not unasked_names(reply, example), example


def test_every_page_but_the_runbook_has_a_download():
    pages = [kind for kind in QUESTIONS if issubclass(kind, AppPage)]
    assert [kind.path for kind in pages if "format" not in kind.__struct_fields__] == ["/runbook"]


def test_a_limited_caller_can_follow_every_link_that_they_are_shown(served):
    token = next(token for token, caller in served.callers.items() if caller.limited)
    waiting, kinds = ["/"], set()
    for path in waiting:
        reply = request(served.url, path, Authorization=f"Bearer {token}")
        assert (reply.status, unasked_names(reply, "")) == (200, set()), path
        for link in map(html.unescape, re.findall(r'<a [^>]*href="([^"#]+)', reply.text)):
            to = urlsplit(urljoin(path, link))
            # One link with each parameter of each page, and again to what the teams share.
            own = {(to.path, name, "mixed" in link) for name in ("", *dict(parse_qsl(to.query)))}
            if not to.scheme and "format=" not in link and not own <= kinds:
                kinds |= own
                waiting.append(to.geturl())
    assert len(waiting) > 10


def check_described(description, route, example, reply):
    """Hold a request to the API, and its reply, against the OpenAPI description."""
    method, path = route.lower().split()
    if not path.startswith((API, "/metrics")):
        return
    operation = description["paths"][path][method]
    content = operation["responses"]["200" if reply.status == 200 else "default"]["content"]
    checks = [(content[reply.headers.get_content_type()].get("schema"), reply.json)]
    if isinstance(example, dict) and "{state}" not in example.values():
        checks += [
            (operation["requestBody"]["content"]["application/json"]["schema"], example.copy)
        ]
    elif isinstance(example, str):
        given = dict(parse_qsl(urlsplit(example).query))
        assert given.keys() <= {each["name"] for each in operation["parameters"]}
    for schema, value in checks:
        if schema:
            whole = schema | {"components": description["components"]}
            jsonschema.Draft202012Validator(whole).validate(value())


def test_the_description_is_valid_and_has_just_the_apis_routes(served):
    validate(served.description)
    described = {
        f"{method.upper()} {path}": operation.get("x-role")
        for path, operations in served.description["paths"].items()
        for method, operation in operations.items()
    }
    api = {name: row.role for name, row in ROUTES.items() if API in name or "/metrics" in name}
    assert described == api | {"GET /healthz": None, "GET /readyz": None}


def answered(books, route, example, caller):
    kind, example = KINDS[route], example.format(**books.alerts)
    named = [(name, example) for name in re.findall(r"{(\w+)}", kind.path)]
    try:
        answer = ask(books, parameters.from_query(kind, named or parse_qsl(example[1:])), caller)
    except InputError as error:
        return str(error)
    if isinstance(answer, Document):
        answer = [answer.body.decode(), answer.warnings]
    # The order in which sums were added shows in their last digits.
    return re.sub(r"\d+\.\d{7,}", lambda x: f"{float(x[0]):.9g}", str(msgspec.to_builtins(answer)))


@pytest.mark.parametrize(
    "route",
    [
        name
        for name, row in ROUTES.items()
        if "GET" in name and row.limited and "openapi" not in name
    ],
)
def test_no_figure_of_another_team_changes_a_limited_answer(fleets, route):
    for example in (*ROUTES[route].examples, *ROUTES[route].foreign):
        one, other = (answered(books, route, example, SEARCH) for books in fleets)
        assert one.split() == other.split(), example


def test_the_fleet_has_the_other_team_wherever_it_could_show(fleets):
    def shows(route):
        example = ROUTES[f"GET {API}{route}"].examples[0]
        return MARK in answered(fleets[0], f"GET {API}{route}", example, Caller("", "admin"))

    routes = "report export statements advice explain hosts top jobs alerts racks silences savings"
    assert [route for route in (*routes.split(), "tokens") if not shows(route)] == []


def test_a_limited_caller_gets_the_same_figures_for_their_own_team(fleets):
    books = fleets[0]
    for spread in (False, True):
        own = ask(books, AskReport(spread_unassigned=spread), SEARCH)
        whole = ask(books, AskReport(spread_unassigned=spread))
        assert own.rows == [pytest.approx(row) for row in whole.rows if row["team"] == "search"]
        assert [row.team for row in own.forecast.teams] == ["search"]
    (own,) = ask(books, AskStatements(month="2026-02"), SEARCH).statements
    (whole,) = ask(books, AskStatements(month="2026-02", only="search")).statements
    assert (own.total, own.idle_share) == (whole.total, whole.idle_share)
    assert {(line.fraction, line.basis_total) for line in own.lines} == {(None, None)}
    assert [each.rack for each in ask(books, AskRacks(), SEARCH).racks] == ["r-own"]


def test_a_limited_silence_mutes_nothing_that_another_team_has_a_part_in(served):
    made = ask(served, AddSilence(match={"rule": ["*"]}), SEARCH)
    muted = {
        each.subject for each in ask(served, AskAlerts()).alerts if made.mutes(each, served.now)
    }
    assert muted == {"search", "chat", "notebook", "absent"}


def test_a_fault_in_a_table_is_not_quoted_to_a_limited_caller(served):
    budgets = served.folder / "budgets.csv"
    sound = budgets.read_text()
    budgets.write_text(f"{sound}{MARK}team,{MARK}money\n")
    try:
        for token, caller in served.callers.items():
            for route in ("GET /", "GET /api/v1/report"):
                reply = send(served, route, "", token)
                assert (reply.status, MARK in reply.text) == (400, not caller.limited)
    finally:
        budgets.write_text(sound)


def test_a_question_that_declares_nothing_is_closed():
    class Inherits(AskReport):
        pass

    class Changes(Question):
        method = "POST"

    assert SEARCH.may(AskReport)
    assert not SEARCH.may(Inherits)
    assert not Caller("", "viewer").may(Changes)
