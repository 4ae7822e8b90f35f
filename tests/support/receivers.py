"""Receivers of alerts: a real Alertmanager, and stand-ins that enforce each service's limits."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import URLError

from tests.support.processes import Process, free_port, program
from tests.support.servers import open_url

ROUTING_KEY = "0123456789abcdef0123456789abcdef"


class Alertmanager(Process):
    """With `forward_to`, it posts each change to that webhook at once."""

    def __init__(self, folder, forward_to=None):
        folder.mkdir(parents=True, exist_ok=True)
        port = free_port()
        route = {"receiver": "all", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
        hooks = [{"url": forward_to}] if forward_to else []
        config = folder / "alertmanager.yml"
        config.write_text(
            json.dumps({"route": route, "receivers": [{"name": "all", "webhook_configs": hooks}]})
        )
        command = [
            program("prometheus-alertmanager", "alertmanager"),
            f"--config.file={config}",
            f"--storage.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{port}",
            "--cluster.listen-address=",
        ]
        super().__init__(command, folder / "log", port=port)
        self.url = f"http://127.0.0.1:{port}"

    def ready(self):
        try:
            self.alerts()
        except (URLError, OSError):
            return False
        return True

    def alerts(self):
        """Return the alerts that are firing."""
        with open_url(f"{self.url}/api/v2/alerts", timeout=30) as reply:
            return json.load(reply)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, text, headers = self.server.owner.receive(self, raw)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(text.encode())}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST  # noqa: N815

    def log_message(self, *_):
        pass


class Webhook:
    """Accepts any JSON. `script` holds (status, text, headers) answers to give first."""

    accepted_status = 200

    def __init__(self, clock=time.time, tls=None):
        self.clock = clock
        self.script = []
        self.requests = []  # (time, headers, path) of every request
        self.accepted = []  # bodies
        self.accepted_at = []
        self.refused = []  # (status, reason)
        self.hang = threading.Event()
        self._closing = threading.Event()
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self._server.handle_error = lambda *_: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def receive(self, request, raw):
        now = self.clock()
        self.requests.append((now, request.headers, request.path))
        if self.hang.is_set():
            self._closing.wait()
        with self._lock:
            if self.script:
                return self.script.pop(0)
            if request.headers["Content-Type"] != "application/json":
                refusal = 400, "not JSON", {}
            else:
                refusal = self.check(json.loads(raw), len(raw), now)
            if refusal:
                self.refused.append(refusal[:2])
                return refusal
            self.accepted_at.append(now)
            self.accepted.append(json.loads(raw))
            return self.accepted_status, "ok", {}

    def check(self, body, size, now):
        return None

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


class PagerDuty(Webhook):
    """Events API v2: its required fields, its sizes and 120 events a minute."""

    accepted_status = 202

    def check(self, body, size, now):
        if sum(now - then < 60 for then in self.accepted_at[-120:]) >= 120:
            return 429, "rate limited", {}
        payload = body.get("payload", {})
        valid = (
            size <= 512 * 1000
            and len(body.get("routing_key", "")) == 32
            and 0 < len(body.get("dedup_key", "")) <= 255
            and body.get("event_action") in ("trigger", "acknowledge", "resolve")
        )
        if valid and body["event_action"] == "trigger":
            valid = (
                0 < len(payload.get("summary", "")) <= 1024
                and payload.get("source")
                and payload.get("severity") in ("critical", "error", "warning", "info")
                and all(link.get("href") for link in body.get("links", ()))
            )
        return None if valid else (400, "Event object is invalid", {})

    def incidents(self):
        """Return the summary of each open incident, by key.

        A resolve under another routing key than the last trigger's is dropped.
        """
        opened = {}
        for event in list(self.accepted):
            if event["event_action"] == "trigger":
                opened[event["dedup_key"]] = event
            elif opened.get(event["dedup_key"], event)["routing_key"] == event["routing_key"]:
                opened.pop(event["dedup_key"], None)
        return {key: event["payload"]["summary"] for key, event in opened.items()}


class Slack(Webhook):
    """An incoming webhook: one message a second, and Block Kit's sizes."""

    def check(self, body, size, now):
        if self.accepted_at and now - self.accepted_at[-1] < 1:
            return 429, "rate_limited", {"Retry-After": 1}
        if not 0 < len(body.get("text", "")) <= 4000:
            return 400, "no_text", {}
        blocks = body.get("blocks", [])
        longest = {"section": 3000, "header": 150}
        if len(blocks) > 50 or not all(
            0 < len(block["text"]["text"]) <= longest[block["type"]] for block in blocks
        ):
            return 400, "invalid_blocks", {}
        if re.search(r"&(?!amp;|lt;|gt;)", self._text(body)):
            return 400, "invalid_payload", {}
        return None

    @staticmethod
    def _text(body):
        return "\n".join(block["text"]["text"] for block in body.get("blocks", []))

    def text(self):
        """Return what the channel shows."""
        return "\n".join(map(self._text, list(self.accepted)))
