"""A made-up fleet in a real server, and the command line that imports it."""

import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.parse import parse_qs
from urllib.request import Request

import numpy
import pytest

from fleet_core.units import DAY, HOUR, format_time
from fleetctl.main import main
from tests.support.remote_write import write
from tests.support.servers import VictoriaMetrics, open_url

H100 = "NVIDIA H100 80GB HBM3"
PRICE = 2.0


def uuid(host, gpu):
    return f"GPU-{zlib.crc32(host.encode()):08x}-0000-4000-8000-{gpu:012x}"


def scrapes(start=0, end=HOUR, step=30, without=()):
    """Return seconds from a case's start, less those in some ranges."""
    times = numpy.arange(start, end, step)
    for low, high in without:
        times = times[(times < low) | (times >= high)]
    return times


def dcgm(times, util=50, *, host="h1", gpu=0, watts=400, more={}, **labels):  # noqa: B006
    """Return dcgm-exporter's series for one GPU. A reading of None is not published."""
    own = {"job": "dcgm", "instance": f"{host}:9400", "Hostname": host, "modelName": H100}
    labels = own | {"gpu": gpu, "UUID": uuid(host, gpu)} | labels
    readings = {"DEV_GPU_UTIL": util, "DEV_POWER_USAGE": watts, **more}
    return [(f"DCGM_FI_{k}", labels, times, v) for k, v in readings.items() if v is not None]


def held_by(pod, namespace="ml"):
    """Return the labels of a GPU that a pod holds, as a ServiceMonitor leaves them."""
    own = {"pod": "gpu-watch-x7k2p", "namespace": "monitoring"}
    return own | {"exported_pod": pod, "exported_namespace": pod and namespace}


def vllm(times, output, *, model="llama", **labels):
    """Return vLLM's counters, with three prompt tokens for each that it generated."""
    labels = {"job": "vllm", "instance": "h1:8000", "model_name": model, "engine": 0} | labels
    return [
        ("vllm:generation_tokens_total", labels, times, output),
        ("vllm:prompt_tokens_total", labels, times, 3 * numpy.asarray(output)),
    ]


class Case:
    """Some days of a server, and a ledger. Commands run in this process."""

    def __init__(self, server, start, folder, capsys, monkeypatch):
        self.server, self.url, self.start, self.folder = server, server.url, start, folder
        self._capsys, self._monkeypatch = capsys, monkeypatch
        folder.mkdir()
        (folder / "prices.csv").write_text(f"accelerator,price,per\nH100-SXM,{PRICE},device-hour\n")
        self.config = folder / "collector.toml"
        self.configure()

    def configure(self, toml=""):
        self.config.write_text(f'state_dir = "state"\nprices = "prices.csv"\n{toml}')

    def has(self, *groups):
        series = [each for group in groups for each in group]
        write(self.server.url, [(n, ls, self.start + times, v) for n, ls, times, v in series])
        if isinstance(self.server, VictoriaMetrics):
            open_url(f"{self.server.url}/internal/force_flush").close()

    def run(self, *arguments, status=0):
        words = ["fleetctl", *map(str, arguments), "--config", str(self.config)]
        self._monkeypatch.setattr("sys.argv", words)
        with pytest.raises(SystemExit) as ended:
            main()
        printed = self._capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    def range(self, since=0, until=2 * DAY):
        return (
            "--since",
            format_time(self.start + since),
            "--until",
            format_time(self.start + until),
        )

    def command(self, *options, **span):
        return "import", "--prometheus", self.url, *self.range(**span), *options

    def imports(self, *options, **span):
        return json.loads(self.run(*self.command(*options, **span), "--format", "json").out)

    def refuses(self, *options, **span):
        return self.run(*self.command(*options, **span), status=2).err

    def report(self, *options, **span):
        return json.loads(self.run("report", *self.range(**span), *options, "--format", "json").out)

    def total(self, **span):
        return self.report(**span)["total"]

    def by(self, dimension, figure="device_hours"):
        return {row[dimension]: row[figure] for row in self.report("--by", dimension)["rows"]}


def hours(total):
    """Return the busy, idle and unobserved hours of H100s."""
    return tuple(round(total[f"{k}_cost"] / PRICE, 6) for k in ("busy", "idle", "unobserved"))


class Gateway(ThreadingHTTPServer):
    """A proxy before a real server. `interfere(request)` may return a status and a body."""

    def __init__(self, target, interfere=lambda request: None, prefix="", tls=None):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.interfere, self.prefix, self.queries = target, interfere, prefix, []
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}{prefix}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.form = {key: value for key, (value,) in parse_qs(self.body.decode()).items()}
        self.query = self.form.get("query", "")
        self.server.queries.append(self.query)
        status, body, *headers = self.server.interfere(self) or self.forward()
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(body))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET  # noqa: N815

    def forward(self):
        if not self.path.startswith(f"{self.server.prefix}/api/"):
            return 404, b"not found"
        url = self.server.target + self.path.removeprefix(self.server.prefix)
        try:
            with open_url(Request(url, self.body or None), timeout=60) as reply:
                return 200, json.load(reply)
        except HTTPError as refusal:
            return refusal.code, refusal.read()

    def log_message(self, *_):
        pass
