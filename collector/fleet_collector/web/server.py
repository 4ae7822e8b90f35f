"""The collector's HTTP server. It only routes: the workers do the reading."""

import contextlib
import errno
import json
import logging
import os
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from fleet_collector.app.pipeline import Pipeline
from fleet_collector.callers import UNNAMED, Caller
from fleet_collector.settings import CollectorSettings, split_address
from fleet_collector.settings.http import check_token
from fleet_collector.web import (
    access,
    alert_questions,
    finance_questions,
    job_questions,
    parameters,
    questions,
    saving_questions,
)
from fleet_collector.web.metrics import MEDIA_TYPE, AskMetrics, own_metrics
from fleet_collector.web.pages import overview
from fleet_collector.web.pages.frame import AppPage, AskAsset
from fleet_collector.web.questions import WARNINGS_HEADER, Document, Question
from fleet_collector.web.workers import Failure, Worker
from fleet_core.errors import InputError
from fleet_core.logs import Throttle, get_logger
from fleet_core.settings import read_secret

log = get_logger(__name__)

QUESTIONS: tuple[type[Question[Any]], ...] = (
    overview.AskOverview,
    AskAsset,
    questions.AskReport,
    questions.AskExport,
    questions.AskStatements,
    questions.AskAdvice,
    finance_questions.AskExplanation,
    finance_questions.AskCommitments,
    questions.AskHosts,
    questions.AskStatus,
    questions.AskTop,
    job_questions.AskJobs,
    job_questions.AskJob,
    job_questions.AskJobText,
    alert_questions.AskAlerts,
    alert_questions.AskAlertHistory,
    alert_questions.AskRacks,
    alert_questions.AskSilences,
    alert_questions.AddSilence,
    alert_questions.ExpireSilence,
    saving_questions.AskSavings,
    saving_questions.ChangeSaving,
)

_CALLER = web.RequestKey("caller", Caller)
_PROBES = ("/healthz", "/readyz")
_MAX_BODY_BYTES = 2**18
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Server": "fleetctl",
    "X-Content-Type-Options": "nosniff",
}


class _Site:
    def __init__(self, pipeline: Pipeline, token: str | None, linked: Callable[[], bool]) -> None:
        self._pipeline = pipeline
        self._token = token
        self._linked = linked
        self._quick = Worker(pipeline.settings, pipeline.clock)
        self._slow = Worker(pipeline.settings, pipeline.clock)
        self._responses: Counter[str] = Counter()
        self._complaints = Throttle()

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY_BYTES)
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/readyz", self._readyz)
        app.router.add_get(AskMetrics.path, self._metrics)
        for kind in QUESTIONS:
            app.add_routes([web.route(kind.method, kind.path, partial(self._answer, kind))])
        return app

    async def close(self) -> None:
        await self._quick.close()
        await self._slow.close()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        refusal = None
        if request.path not in _PROBES:
            refusal = access.refusal(request.method, request.headers, self._token)
        request[_CALLER] = UNNAMED
        try:
            response = self._failed(refusal) if refusal else await handler(request)
        except InputError as error:
            response = self._failed(Failure(400, str(error)))
        except web.HTTPException as error:
            response = self._failed(Failure(error.status, error.reason.lower()))
            response.headers.update({n: v for n, v in error.headers.items() if n == "Allow"})
        response.headers.update({n: v for n, v in _HEADERS.items() if n not in response.headers})
        self._responses[str(response.status)] += 1
        return response

    async def _healthz(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, _: web.Request) -> web.Response:
        reason = self._unready()
        return web.Response(text=f"{reason or 'ok'}\n", status=503 if reason else 200)

    def _unready(self) -> str:
        if not self._linked():
            return "not connected to the broker"
        return "cannot write the ledger" if self._pipeline.ledger_error else ""

    async def _metrics(self, request: web.Request) -> web.Response:
        if reason := request[_CALLER].refusal(AskMetrics):
            return self._failed(Failure(403, reason))
        stored = await self._quick.ask(AskMetrics(), request[_CALLER])
        if isinstance(stored, Failure):
            self._complain(stored)
        body = stored.body if isinstance(stored, Document) else b""
        counters, ready = self._pipeline.alerting.counters, not self._unready()
        reloaded = not self._pipeline.reload_error
        body += own_metrics(
            counters, self._responses, ready=ready, readable=bool(body), reloaded=reloaded
        )
        return web.Response(body=body, headers={"Content-Type": f"{MEDIA_TYPE}; charset=utf-8"})

    async def _answer(self, kind: type[Question[Any]], request: web.Request) -> web.Response:
        if reason := request[_CALLER].refusal(kind):
            return self._failed(Failure(403, reason))
        if kind.method != "POST":
            pairs = [*request.query.items(), *request.match_info.items()]
            question = parameters.from_query(kind, pairs)
        elif request.content_type == "application/json":
            question = parameters.from_body(kind, await request.read())
        else:
            # A form on another site can post any other type without the browser asking first.
            return self._failed(Failure(415, "send Content-Type: application/json"))
        reply = await (self._slow if kind.slow else self._quick).ask(question, request[_CALLER])
        if isinstance(reply, Failure):
            return self._failed(reply)
        response = web.Response(body=reply.body, content_type=reply.media_type, charset="utf-8")
        if issubclass(kind, AppPage):
            response.set_status(400 if reply.warnings else 200)
        elif kind is AskAsset:
            response.headers["Cache-Control"] = "private, max-age=31536000, immutable"
        elif kind.returns is Document:
            response.headers[WARNINGS_HEADER] = json.dumps([w[:1000] for w in reply.warnings])
        return response

    def _failed(self, failure: Failure) -> web.Response:
        if failure.status >= 500:
            self._complain(failure)
        response = web.json_response({"error": failure.message}, status=failure.status)
        if failure.status == 401:
            response.headers["WWW-Authenticate"] = (
                'Basic realm="fleetctl: the password is the token"'
            )
        if failure.status == 503:
            response.headers["Retry-After"] = "5"
        return response

    def _complain(self, failure: Failure) -> None:
        if self._complaints.allows(failure.message):
            log.error("request failed", error=f"{failure.message}\n{failure.trace}".strip())


@contextlib.asynccontextmanager
async def serving(
    pipeline: Pipeline, linked: Callable[[], bool] = lambda: True
) -> AsyncIterator[str | None]:
    """Serve on `listen` for the length of the block. Yield the page's address, or None if off."""
    settings = pipeline.settings
    if settings.listen == "off":
        yield None
        return
    host, port = split_address(settings.listen)
    site, tls = _Site(pipeline, _token(settings, host), linked), _tls(settings)
    # aiohttp logs the lines of a malformed request, and one of them may hold the token.
    quiet = logging.Logger("http", logging.CRITICAL)
    runner = web.AppRunner(
        site.application(),
        access_log=None,
        logger=quiet,
        shutdown_timeout=1,
        keepalive_timeout=75,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except OSError as error:
            raise _cannot_listen(settings.listen, error) from None
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        authority = f"[{name}]" if ":" in name else name
        url = f"{'https' if tls else 'http'}://{authority}:{runner.addresses[0][1]}"
        log.info("serving the page and API", url=url)
        yield url
    finally:
        await runner.cleanup()
        await site.close()


def _token(settings: CollectorSettings, host: str) -> str | None:
    token = read_secret(settings.token, settings.token_file, "token_file")
    if not token and not access.is_loopback(host):
        raise InputError(
            f"listen: {settings.listen} can be reached from other machines, so it needs a token; "
            "set token_file, or listen on 127.0.0.1"
        )
    return check_token(token, "token_file" if settings.token_file else "token")


def _tls(settings: CollectorSettings) -> ssl.SSLContext | None:
    cert, key = settings.http.cert_file, settings.http.key_file
    if cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would wait for one on the terminal.
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        files = f"http.cert_file ({cert})" + (f" and http.key_file ({key})" if key else "")
        raise InputError(f"cannot load {files}: {error.strerror}") from None
    return context


def _cannot_listen(address: str, error: OSError) -> InputError:
    if error.errno == errno.EADDRINUSE:
        return InputError(
            f'listen: {address} is in use; stop what holds it, or choose another port or "off"'
        )
    number = error.errno or 0  # negative for a name that does not resolve
    cause = os.strerror(number) if number > 0 else error.strerror or error
    return InputError(f"listen: cannot use {address}: {cause}; give an address of this machine")
