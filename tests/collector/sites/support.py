"""Real collectors on loopback, and a machine that lists them."""

import contextlib
import http.server
import threading
from types import SimpleNamespace

import trustme
from pydantic import SecretStr

from fleet_collector.callers import ON_THIS_HOST
from fleet_collector.settings import load_collector_settings
from fleet_collector.settings.http import HttpSettings
from fleet_collector.web.access_questions import answer_as
from fleet_collector.web.questions import AskReport
from tests.support.books import HOUR, ONE_DOLLAR, Books, Host, at, gpu, serving
from tests.support.web import server

NOW = at("2026-03-03T00:07")
START = at("2026-03-01T00:00")
TOKEN = "s3cret-of-the-sites"
CAPACITY = "accelerator,count,price,site,from,term\n"
TABLES = {"prices": ONE_DOLLAR, "capacity": CAPACITY, "sites": "site,pue,price_per_kwh\n"}
DAYS = {"since": "2026-03-01", "until": "2026-03-03"}


class Station(contextlib.ExitStack):
    """A collector's server, whose files lie behind a link."""

    def __init__(self, folder, *, tls):
        super().__init__()
        self.link = folder / "served"
        books = self.enter_context(Books(folder / "empty", now=NOW, **TABLES))
        self.serve(books)
        paths = {name: self.link / f"{name}.csv" for name in TABLES}
        self.ca_file, authority, pem = folder / "ca.pem", trustme.CA(), folder / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.cert_pem.write_to_path(self.ca_file)
        http = HttpSettings(cert_file=pem if tls else None)
        served = server(
            books, state_dir=self.link / "state", token=SecretStr(TOKEN), http=http, **paths
        )
        self.url = self.enter_context(served)

    def serve(self, books):
        self.link.unlink(missing_ok=True)
        self.link.symlink_to(books.folder)


class Fleet(contextlib.ExitStack):
    """Makes ledgers, and a hub whose configuration lists them."""

    def __init__(self, folder, stations):
        super().__init__()
        self.folder, self.stations = folder, stations
        self.token_file = folder / "token"
        self.token_file.write_text(TOKEN)

    def books(self, name, toml="", **tables):
        return self.enter_context(Books(self.folder / name, now=NOW, toml=toml, **TABLES | tables))

    def site(self, name, *hosts, hours=2, **options):
        """Return a ledger in which each host costs a dollar an hour from START."""
        books = self.books(name, **options)
        for host in hosts or (f"{name}-1",):
            run(books, Host(host, start=START, site=name), hours)
        return books

    def served(self, *ledgers):
        """Return the `[[collectors]]` of some ledgers, each at a station."""
        for station, books in zip(self.stations, ledgers, strict=False):
            station.serve(books)
        pairs = zip(ledgers, self.stations, strict=False)
        return "".join(self.listed(books.folder.name, station.url) for books, station in pairs)

    def listed(self, name, url, login=None):
        login = f'token_file = "{self.token_file}"' if login is None else login
        login += f'\nca_file = "{self.stations[0].ca_file}"' * url.startswith("https")
        return f'[[collectors]]\nname = "{name}"\nurl = "{url}"\n{login}\n'

    def hub(self, toml):
        """Return a machine with no ledger."""
        config = self.folder / "hub.toml"
        config.write_text(f'state_dir = "nowhere"\n{toml}')
        return SimpleNamespace(config=config, settings=load_collector_settings(config))


def run(books, host, hours, team="search", devices=None, **fields):
    devices = devices or [gpu(owner=0)]
    books.send(*(host.sample(HOUR, devices, [serving(team=team, **fields)]) for _ in range(hours)))


def ask(hub, kind=AskReport, caller=ON_THIS_HOST, **options):
    return answer_as(caller, kind(**{"source": "sites"} | DAYS | options), hub.settings, NOW)


def states(report):
    return {each.name: each.state for each in report.collectors}


@contextlib.contextmanager
def impostor(answer):
    """Serve what `answer` makes of a request's method, path and body: a status and bytes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = answer(self.command, self.path, body)
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(reply)

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}"
        finally:
            listening.shutdown()
