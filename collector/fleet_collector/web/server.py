"""The collector's HTTP server. It only routes: the workers do the reading."""

import asyncio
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

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from fleet_collector.app.pipeline import Pipeline
from fleet_collector.callers import Caller
from fleet_collector.ledger import periods
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings, split_address
from fleet_collector.web import (
    access,
    access_questions,
    alert_questions,
    finance_questions,
    job_questions,
    openapi,
    parameters,
    questions,
    saving_questions,
    sign_in,
    site_questions,
)
from fleet_collector.web.metrics import MEDIA_TYPE, AskMetrics, own_metrics
from fleet_collector.web.pages import (
    advice,
    alerts,
    explore,
    hardware,
    health,
    jobs,
    month_end,
    overview,
    subjects,
)
from fleet_collector.web.pages.frame import AppPage, AskAsset
from fleet_collector.web.questions import WARNINGS_HEADER, Document, Question, ReportQuestion
from fleet_collector.web.workers import Failure, Worker
from fleet_core.errors import InputError, ServiceError
from fleet_core.logs import Throttle, get_logger

log = get_logger(__name__)

QUESTIONS: tuple[type[Question[Any]], ...] = (
    overview.AskOverview,
    alerts.AskAlertsPage,
    alerts.AskAlertPage,
    advice.AskAdvicePage,
    advice.AskMemo,
    advice.AskWhatIfPage,
    advice.AskCommitmentsPage,
    advice.AskPowerPlanPage,
    month_end.AskMonthEndPage,
    month_end.AskStatementFile,
    health.AskHealthPage,
    health.AskRunbookPage,
    explore.AskExplore,
    subjects.AskTeam,
    subjects.AskWorkload,
    subjects.AskRack,
    subjects.AskHost,
    hardware.AskFleet,
    hardware.AskDevice,
    jobs.AskJobsPage,
    jobs.AskJobPage,
    AskAsset,
    questions.AskReport,
    questions.AskExport,
    site_questions.AskOutline,
    site_questions.AskSums,
    questions.AskStatements,
    questions.AskAdvice,
    finance_questions.AskExplanation,
    finance_questions.AskCommitments,
    finance_questions.ChangeMonth,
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
    access_questions.AskLogin,
    access_questions.AskTokens,
    access_questions.CreateToken,
    access_questions.RevokeToken,
    access_questions.AskChanges,
    openapi.AskDescription,
    AskMetrics,
)

_OF_MANY_SITES = (overview.AskOverview, explore.AskExplore)
_CALLER = web.RequestKey("caller", Caller)
_PROBES = ("/healthz", "/readyz")
_MAX_BODY_BYTES = 2**18
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",  # with no-referrer, our own forms' Origin would be null
    "Server": "fleetctl",
    "X-Content-Type-Options": "nosniff",
}


class Site:
    """The routes, and the workers behind them."""

    def __init__(self, pipeline: Pipeline, linked: Callable[[], bool]) -> None:
        self._pipeline = pipeline
        self._logins = access.Logins(pipeline.settings, pipeline.clock)
        self._linked = linked
        self._kinds: dict[web.AbstractRoute, type[Question[Any]]] = {}
        self._quick = Worker(pipeline.settings, pipeline.clock)
        self._slow = Worker(pipeline.settings, pipeline.clock)
        self._lengthy = Worker(pipeline.settings, pipeline.clock)
        # It waits on other collectors, whose own questions must not wait behind it.
        self._sites = Worker(pipeline.settings, pipeline.clock)
        self._responses: Counter[str] = Counter()
        self._complaints = Throttle()

    def application(self) -> web.Application:
        """Return every route."""
        app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY_BYTES)
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/readyz", self._readyz)
        app.add_routes(sign_in.routes(self._logins))
        own: dict[object, Handler] = {
            AskMetrics: self._metrics,
            openapi.AskDescription: self._describe,
        }
        for kind in QUESTIONS:
            handler = own.get(kind, partial(self._answer, kind))
            added = app.add_routes([web.route(kind.method, kind.path, handler)])
            self._kinds |= dict.fromkeys(added, kind)
        return app

    async def close(self) -> None:
        """End the workers."""
        for worker in (self._quick, self._slow, self._lengthy, self._sites):
            await worker.close()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            refusal = await self._refusal(request)
            response = await handler(request) if refusal is None else refusal
        except access.TokenStoreError as error:
            said = "the collector cannot read its tokens; see its log"
            response = self._failed(Failure(503, said, str(error)))
        except ServiceError as error:
            response = self._failed(Failure(500, str(error)))
        except InputError as error:
            response = self._failed(Failure(400, str(error)))
        except web.RequestPayloadError:
            response = self._failed(Failure(400, "the body is not in the encoding that it states"))
        except web.HTTPException as error:
            response = self._failed(Failure(error.status, error.reason.lower()))
            response.headers.update({n: v for n, v in error.headers.items() if n == "Allow"})
        response.headers.update({n: v for n, v in _HEADERS.items() if n not in response.headers})
        self._responses[str(response.status)] += 1
        return response

    async def _refusal(self, request: web.Request) -> web.Response | None:
        """Find out who asks. Return why they may not, if they may not."""
        if request.path in _PROBES:
            return None
        if access.is_from_another_site(request.method, request.headers):
            return self._failed(Failure(403, "a page on another site cannot use this server"))
        if request.path in (sign_in.SIGN_IN, sign_in.SIGN_OUT):
            return None
        # A route that is no question has the defaults, which a limited login is refused.
        kind = self._kinds.get(request.match_info.route, Question)
        caller = await self._logins.identify(request, kind.role)
        if isinstance(caller, Failure):
            return sign_in.refuse(request, caller)
        request[_CALLER] = caller
        reason = None if request.match_info.http_exception else caller.refusal(kind)
        return sign_in.refuse(request, Failure(403, reason)) if reason else None

    async def _healthz(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, _: web.Request) -> web.Response:
        reason = self._unready()
        return web.Response(text=f"{reason or 'ok'}\n", status=503 if reason else 200)

    def _unready(self) -> str:
        if not self._linked():
            return "not connected to the broker"
        return "cannot write the ledger" if self._pipeline.ledger_error else ""

    async def _describe(self, _: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(openapi.describe, QUESTIONS))

    async def _metrics(self, request: web.Request) -> web.Response:
        stored = await self._quick.ask(AskMetrics(), request[_CALLER])
        if isinstance(stored, Failure):
            self._complain(stored)
        body = stored.body if isinstance(stored, Document) else b""
        counters, ready = self._pipeline.alerting.counters, not self._unready()
        reloaded = not self._pipeline.reload_error
        if not request[_CALLER].limited:
            body += own_metrics(
                counters, self._responses, ready=ready, readable=bool(body), reloaded=reloaded
            )
        elif isinstance(stored, Failure):
            return self._failed(stored)
        return web.Response(body=body, headers={"Content-Type": f"{MEDIA_TYPE}; charset=utf-8"})

    async def _answer(self, kind: type[Question[Any]], request: web.Request) -> web.Response:
        if kind.method != "POST":
            pairs = [*request.query.items(), *request.match_info.items()]
            question = parameters.from_query(kind, pairs)
        elif request.content_type == "application/json":
            question = parameters.from_body(kind, await request.read())
        else:
            # A form on another site can post any other type without the browser asking first.
            return self._failed(Failure(415, "send Content-Type: application/json"))
        if kind in _OF_MANY_SITES and "source" not in request.query and await self._is_only_a_hub():
            question = msgspec.structs.replace(question, source="sites")
        worker = self._lengthy if kind.lengthy else self._slow if kind.slow else self._quick
        if isinstance(question, ReportQuestion) and question.source == "sites":
            worker = self._sites
        reply = await worker.ask(question, request[_CALLER])
        if isinstance(reply, Failure):
            return self._failed(reply)
        if not kind.reads_only:
            caller = request[_CALLER]
            log.info("changed", route=f"{kind.method} {kind.path}", by=caller.name, via=caller.via)
        response = web.Response(body=reply.body, content_type=reply.media_type, charset="utf-8")
        if issubclass(kind, AppPage):
            response.set_status(reply.status)
            if reply.status >= 500:
                self._complain(Failure(reply.status, "; ".join(reply.warnings)))
        elif kind is AskAsset:
            response.headers["Cache-Control"] = "private, max-age=31536000, immutable"
        elif kind.returns is Document:
            response.headers[WARNINGS_HEADER] = json.dumps([w[:1000] for w in reply.warnings])
        return response

    async def _is_only_a_hub(self) -> bool:
        """Tell whether it lists other collectors, and has no data of its own."""
        settings = self._pipeline.settings

        def has_data() -> bool:
            with Ledger.read(settings.state_dir) as ledger:
                return periods.extent(ledger) is not None

        return bool(settings.collectors) and not await asyncio.to_thread(has_data)

    def _failed(self, failure: Failure) -> web.Response:
        if failure.status >= 500:
            self._complain(failure)
        response = web.json_response({"error": failure.message}, status=failure.status)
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
    site, tls = Site(pipeline, linked), _tls(settings)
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
