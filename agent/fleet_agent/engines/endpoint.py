"""Fetching one engine's metrics without the requests that have side effects.

Reading trtllm-serve's /metrics drains a queue, SGLang's /health generates a token, and scraping
a sleeping llama.cpp loads its model. Every method blocks.
"""

import ssl
import time
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import msgspec

from fleet_agent.fetch import FetchError, Reply, get_reply
from fleet_core.messages import DECODE_ERRORS
from fleet_core.metrics.engines import KINDS, EngineName
from fleet_core.metrics.page import Page, PageError, read_page

_PATHS = ("/prometheus/metrics", "/v1/metrics", "/metrics")
_MAKERS: Mapping[object, EngineName] = {
    "vllm": "vllm",
    "sglang": "sglang",
    "tensorrt_llm": "trtllm",
}


class Endpoint:
    """One server. `kind` and `model` hold what has been learnt about it."""

    def __init__(
        self,
        url: str,
        kind: EngineName | None,
        headers: Mapping[str, str] | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.url = url
        self.kind = self._given_kind = kind
        self.model = ""
        path = urlsplit(url).path
        known = next(filter(path.endswith, _PATHS), None)
        self._given_path = known or (path if path.endswith("metrics") else None)
        self._base = url.removesuffix(self._given_path or "/v1")
        self._path: str | None = None
        self._identified = self._drains = False
        self._headers = headers
        self._tls = tls
        self._deadline = 0.0

    def scrape(self, seconds: float) -> Page | None:
        """Return the page, or None while the engine sleeps. Raise PageError or FetchError."""
        self._deadline = time.monotonic() + seconds
        try:
            if not self._identified:
                self.kind = self._given_kind or self._identify()
                # Dynamo's TensorRT-LLM worker has its metrics at the path that trtllm-serve drains.
                self._drains = self.kind == "trtllm" and self._given_path == "/metrics"
                self._drains = self._drains and self._maker() == "trtllm"
                self._identified = True
            if self.kind == "llamacpp" and self._is_asleep():
                return None
            page = self._read_metrics()
            if "" in page.models and not self.model:
                self.model = self._ask_model()
        except FetchError as error:
            if error.status in (401, 403):
                raise PageError(f"{error}; set api_key_file in its [[engines]] entry") from None
            # Another engine, or another model, may be the next to answer at this address.
            self._identified, self._path, self.model = False, None, ""
            raise
        return page

    def _identify(self) -> EngineName | None:
        if "model_path" in self._json("/props"):
            return "llamacpp"
        return self._maker() or ("tgi" if "model_id" in self._json("/info") else None)

    def _maker(self) -> EngineName | None:
        return _MAKERS.get(str(self._first_model().get("owned_by")))

    def _is_asleep(self) -> bool:
        props = self._json("/props", optional=False)
        if props.get("role") == "router":
            raise PageError("this is a router; each model that it loads is an engine of its own")
        path = PurePosixPath(str(props.get("model_path") or ""))
        self.model = str(props.get("model_alias") or path.name)
        return props.get("is_sleeping") is True

    def _ask_model(self) -> str:
        if self.kind == "tgi":
            return str(self._json("/info").get("model_id") or "")
        return str(self._first_model().get("id") or "") if self.kind != "jetstream" else ""

    def _read_metrics(self) -> Page:
        reply = self._find_metrics()
        if reply and reply.body.startswith(b"[") and self.kind in (None, "trtllm"):
            self.kind, self._drains, self._path, reply = "trtllm", True, None, None
        page = read_page(reply.body.decode(errors="replace")) if reply else None
        kind = KINDS[self.kind] if self.kind else None
        if not (reply and page and (page.engine or (kind and kind.lazy and _is_bare(reply)))):
            fix = kind.switch if kind else "check its url, and that its metrics are on"
            raise PageError("it serves no engine metrics" + (f"; {fix}" if fix else ""))
        page.instance = reply.headers.get("Process-Start-Time-Unix", "")
        self.kind = self.kind or page.engine
        return page

    def _find_metrics(self) -> Reply | None:
        usual = KINDS[self.kind].path if self.kind else None
        if path := self._path or (usual if self._drains else self._given_path):
            paths = [path]
        else:
            others = () if self._given_kind or self.kind == "trtllm" else _PATHS
            paths = list(dict.fromkeys(filter(None, (usual, *others))))
        for path in paths:
            try:
                reply = self._get(path)
            except FetchError as error:
                if error.status not in (400, 404, 405, 501):
                    raise
            else:
                self._path = path
                return reply
        self._path = None
        return None

    def _first_model(self) -> Mapping[str, Any]:
        match self._json("/v1/models"):
            case {"data": [dict(first), *_]}:
                return first
        return {}

    def _json(self, path: str, *, optional: bool = True) -> Mapping[str, Any]:
        try:
            found = msgspec.json.decode(self._get(path).body)
        except DECODE_ERRORS:
            return {}
        except FetchError as error:
            # 503 is a server that is still loading, and will know the answer later.
            if error.status in (None, 503) or not (optional or error.status == 404):
                raise
            return {}
        return found if isinstance(found, dict) else {}

    def _get(self, path: str) -> Reply:
        left = self._deadline - time.monotonic()
        return get_reply(self._base + path, timeout=left, headers=self._headers, tls=self._tls)


def _is_bare(reply: Reply) -> bool:
    """Tell whether a page is Prometheus text, though with nothing in it that is wanted."""
    return not reply.body.strip() or b"# TYPE " in reply.body
