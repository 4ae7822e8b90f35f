"""One engine that the agent watches, from its scrape to its workloads."""

import ipaddress
import time

import msgspec

from fleet_agent.engines.commands import Command
from fleet_agent.engines.counters import Counters, Work
from fleet_agent.engines.discovery import Server
from fleet_agent.engines.endpoint import Endpoint
from fleet_agent.fetch import FetchError
from fleet_agent.settings import EngineSettings
from fleet_agent.threads import Lane
from fleet_core.errors import InputError
from fleet_core.messages import Workload
from fleet_core.metrics.engines import KINDS, EngineName, Figure
from fleet_core.metrics.page import Page, PageError, Role
from fleet_core.settings import read_secret
from fleet_core.tls import client_context

_SIX_DIGITS = 10**6
_ERRATIC = (
    "its counters keep falling although it has not restarted, so counts are withheld; "
    "if several processes share its port, set PROMETHEUS_MULTIPROC_DIR for them"
)
_SPLIT = (
    "it looks like {} half of a split deployment, whose prompts would count twice; "
    'set `role` in the [[engines]] entries of both halves, or role = "unified" if it is not'
)
_STAGES = (
    "its models count no tokens and may be stages of one request, so requests are withheld; "
    "list those to count under `models` in its [[engines]] entry"
)


class Memory(msgspec.Struct):
    """What is known of an engine from earlier scrapes. Saved with each sample."""

    counters: Counters = msgspec.field(default_factory=Counters)
    kind: EngineName | None = None
    models: list[str] = []
    role: Role = ""
    precision: str = ""


class Engine:
    """An engine from the configuration, from discovery (`server`), or from both."""

    def __init__(self, config: EngineSettings | None, memory: Memory) -> None:
        self.config = config
        self.memory = memory
        self.server: Server | None = None
        self.page: Page | None = None  # of the last scrape, if that was good
        self.problem = ""
        self.limits = ""  # the figures that this engine cannot give
        self._endpoint = _configured_endpoint(config) if config else None
        self._lane = Lane("engine")

    @property
    def command(self) -> Command | None:
        """What its command line says."""
        return self.server.command if self.server else None

    @property
    def kind(self) -> EngineName | None:
        """Which engine it is, as far as is known."""
        known = (self.command and self.command.kind) or (self._endpoint and self._endpoint.kind)
        return self.memory.kind or known or None

    @property
    def role(self) -> Role:
        """Its part in a split deployment."""
        if self.config and self.config.role:
            return "" if self.config.role == "unified" else self.config.role
        return self.memory.role or (self.command.role if self.command else "")

    def _shown_role(self, page: Page) -> Role:
        """Return the role that a page states, or that its counts show of a split deployment."""
        if page.role or not (self.command and self.command.split):
            return page.role
        return "decode" if page.handed_over else "prefill" if page.only_prefills else ""

    @property
    def label(self) -> str:
        """How to name it to an operator."""
        if address := self.config.address if self.config else self.server and self.server.address:
            return _authority(*address)
        return f"{self.kind} pid {self.server.process.pid if self.server else '?'}"

    def close(self) -> None:
        """Release its thread."""
        self._lane.close()

    async def scrape(self, seconds: float) -> None:
        """Set `page`, or `problem`."""
        self.page, self.problem = None, ""
        if (endpoint := self._choose_endpoint()) is None:
            return
        try:
            self.page = await self._lane.call_within(seconds + 0.5, endpoint.scrape, seconds)
        except PageError as error:
            self.problem = str(error)
        except TimeoutError:
            self.problem = "it does not answer"
        except FetchError as error:
            self.problem = f"{error}; counts resume, with what was missed, when it answers"
            self.memory.counters.interrupted = True
            if isinstance(error.__cause__, ConnectionRefusedError) and is_loopback(self.label):
                self.memory.counters.absent_at = time.time()
        except Exception as error:  # one engine's surprise must not stop the others
            self.problem = f"cannot read it ({type(error).__name__}); please report this"

    def workloads(self) -> list[Workload]:
        """Return what it did since the last call. There is always one, to keep its devices."""
        memory, work = self.memory, None
        if page := self.page:
            process = self.server.process.mark if self.server else ""
            work = memory.counters.advance(page, process, time.time())
            memory.kind, memory.precision = page.engine, page.precision
            memory.role = self._shown_role(page)
            self.limits = _limits(page)
            unsure = not (self.role or (self.config and self.config.role))
            if memory.counters.erratic:
                self.problem = _ERRATIC
            elif unsure and (half := _half(page, self.command)):
                self.problem = _SPLIT.format(half)
            models = self._choose_models(page)
            if models:
                names = [model or self._unlabelled_model() for model in models]
                memory.models = names
                return [
                    self._workload(
                        name, (work or {}).get(model, Work()), page.gauges.get(model, {})
                    )
                    for model, name in zip(models, names, strict=True)
                ]
        return [
            self._workload(name, Work(), {}) for name in memory.models or [self._unlabelled_model()]
        ]

    def _choose_endpoint(self) -> Endpoint | None:
        if (kind := self.kind) and KINDS[kind].path is None:
            self.limits = f"{kind} publishes no metrics, so its tokens are unknown"
            return None
        if self.config:
            return self._endpoint if self.config.scrape else None
        if not (self.server and self.command) or self.command.headless:
            return None
        self.problem = self.command.unread or self.server.unread
        if self.problem or self.server.address is None:
            return None
        url = f"http://{_authority(*self.server.address)}{self.command.path}"
        if self._endpoint is None or self._endpoint.url != url:
            self._endpoint = Endpoint(url, self.command.kind)
        return self._endpoint

    def _choose_models(self, page: Page) -> list[str]:
        if self.config and self.config.models:
            wanted = {name.casefold() for name in self.config.models}
            chosen = [model for model in page.models if model.casefold() in wanted]
            if page.models and not chosen:
                self.problem = f"`models` names none of its models: {', '.join(page.models)}"
            return chosen
        with_tokens = sorted({s.model for s in page.series if s.figure in ("input", "output")})
        if page.engine == "triton" and not with_tokens and len(page.models) > 1:
            self.problem = _STAGES
            return []
        return with_tokens or page.models

    def _unlabelled_model(self) -> str:
        asked = self._endpoint.model if self._endpoint else ""
        return (
            asked
            or next(iter(self.memory.models), "")
            or (self.command.model if self.command else "")
        )

    def _workload(self, model: str, work: Work, gauges: dict[Figure, float]) -> Workload:
        config, kind, counts = self.config, self.kind, work.counts
        prompt = counts.get("input")
        if prompt is not None and kind and KINDS[kind].input_excludes_cached:
            prompt += counts.get("cached", 0)
        unit = config.unit if config else ""
        return Workload(
            name=config.workload if config else "",
            model=(config and config.model) or model,
            team=config.team if config else "",
            labels=dict(config.labels) if config else {},
            purpose="inference",
            role=self.role,
            engine=kind or "",
            precision=(config and config.precision)
            or self.memory.precision
            or (self.command.precision if self.command else ""),
            input_tokens=prompt,
            cached_tokens=counts.get("cached"),
            output_tokens=counts.get("output"),
            requests=counts.get("requests"),
            failed_requests=counts.get("failed"),
            units=counts.get("units") if unit else None,
            unit=unit,
            ttft_seconds=work.histograms.get("ttft"),
            itl_seconds=work.histograms.get("itl"),
            tpot_seconds=work.histograms.get(
                "itl" if kind and KINDS[kind].itl_by_request else "tpot"
            ),
            queue_depth=gauges.get("queue"),
            kv_cache_fraction=gauges.get("kv"),
        )


def is_loopback(authority: str) -> bool:
    """Tell whether 'host:port' names this host's loopback interface."""
    try:
        return ipaddress.ip_address(authority.rpartition(":")[0].strip("[]")).is_loopback
    except ValueError:
        return False


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _configured_endpoint(config: EngineSettings) -> Endpoint:
    key = read_secret(config.api_key, config.api_key_file, "engines.api_key_file")
    try:
        tls = client_context(config.ca_file) if config.url.startswith("https") else None
    except OSError as error:
        raise InputError(f"cannot load engines.ca_file ({config.ca_file}): {error}") from None
    return Endpoint(
        config.url, config.engine, {"Authorization": f"Bearer {key}"} if key else None, tls
    )


def _half(page: Page, command: Command | None) -> str:
    """Return which half of a split deployment an engine without a role seems to be, if any."""
    if page.handed_over:
        return "the decode"
    if page.only_prefills and page.engine == "trtllm":
        return "the prefill"
    served = any(series.value for series in page.series if series.figure == "requests")
    return "one" if command and command.split and served else ""


def _limits(page: Page) -> str:
    figures = {series.figure for series in page.series}
    if page.engine == "llamacpp":
        notes = ["llama.cpp counts no requests"]
        if "cached" not in figures:
            notes.append("this build leaves cached tokens out of the input count")
        if any(series.value >= _SIX_DIGITS for series in page.series):
            notes.append("it rounds its counters to six digits, so the last few tokens are inexact")
        return "; ".join(notes)
    kind = KINDS[page.engine] if page.engine else None
    if kind is None or kind.lazy or figures & {"output", "units"}:
        return ""
    return "it publishes no token counters" + (f"; {kind.switch}" if kind.switch else "")
