"""The API's OpenAPI description, made from the table of routes."""

import functools
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from fleet_collector.web.access import COOKIE
from fleet_collector.web.questions import API, Document, Question
from fleet_core import __version__

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_LIMITS = {
    "refused": " A login that is limited to teams is refused.",
    "applied": " A login that is limited to teams gets its own teams' part.",
    "needless": "",
}
_PROBES = {
    "/healthz": {"200": "The collector's loop runs."},
    "/readyz": {"200": "It books samples.", "503": "It has lost its broker, or cannot write."},
}


class ErrorReply(Struct):
    """Why there is no answer."""

    error: str


class AskDescription(Question[Json]):
    """This description."""

    path = API + "openapi.json"
    returns = Json
    team_limit = "needless"  # the server answers it, since it has the table


@functools.cache
def describe(questions: Iterable[type[Question[Any]]]) -> Json:
    """Return the description of the probes and of some questions, less the app's pages."""
    kinds = [kind for kind in questions if kind.path.startswith((API, "/metrics"))]
    types = list(dict.fromkeys([ErrorReply, *kinds, *(kind.returns for kind in kinds)]))
    types.remove(Document)
    found, schemas = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    references = dict(zip(types, found, strict=True))
    paths: dict[str, Json] = {}
    for kind in kinds:
        asked = schemas.pop(references[kind]["$ref"].rpartition("/")[2])
        paths.setdefault(kind.path, {})[kind.method.lower()] = _operation(kind, asked, references)
    for path, meanings in _PROBES.items():
        responses = {status: _reply(text, {"text/plain": {}}) for status, text in meanings.items()}
        paths[path] = {"get": {"operationId": path[1:], "security": [], "responses": responses}}
    logins = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "basic": {"type": "http", "scheme": "basic", "description": "The token is the password."},
        "session": {"type": "apiKey", "in": "cookie", "name": COOKIE},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "fleetctl", "version": __version__},
        "security": [{name: []} for name in logins],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": logins},
    }


def _operation(kind: type[Question[Any]], asked: Json, references: dict[Any, Json]) -> Json:
    files: Json = {media_type: {} for media_type in kind.media_types}
    content = files if kind.returns is Document else _json(references[kind.returns])
    operation = {
        "operationId": kind.__name__,
        "summary": asked["description"],
        "description": f"It needs the {kind.role} role.{_LIMITS[kind.team_limit]}",
        "x-role": kind.role,
        "x-team-limit": kind.team_limit,
        "responses": {
            "200": _reply("The answer.", content),
            "default": _reply("Why there is no answer.", _json(references[ErrorReply])),
        },
    }
    if kind.method == "POST":
        body = _json(asked | {"additionalProperties": False})
        return operation | {"requestBody": {"required": True, "content": body}}
    parameters = [
        {
            "name": name,
            "in": "path" if f"{{{name}}}" in kind.path else "query",
            "required": name in asked["required"],
            "schema": schema,
        }
        for name, schema in asked["properties"].items()
    ]
    return operation | {"parameters": parameters}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _reply(meaning: str, content: Json) -> Json:
    return {"description": meaning, "content": content}
