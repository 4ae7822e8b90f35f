"""Real servers on free loopback ports."""

import getpass
import json
import uuid
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from tests.support.processes import Process, free_port, library_env, program

open_url = build_opener(ProxyHandler({})).open


class Mosquitto(Process):
    def __init__(self, folder, settings="allow_anonymous true"):
        folder.mkdir(parents=True, exist_ok=True)
        port = free_port()
        config = folder / "mosquitto.conf"
        config.write_text(f"user {getpass.getuser()}\nlistener {port} 127.0.0.1\n{settings}\n")
        command = [program("mosquitto"), "-c", config]
        super().__init__(command, folder / "log", env=library_env(), port=port)
        self.url = f"mqtt://127.0.0.1:{port}"


class Influx(Process):
    def __init__(self, folder, http_settings=""):
        folder.mkdir(parents=True, exist_ok=True)
        port = free_port()
        config = folder / "influxdb.conf"
        config.write_text(f"""
            reporting-disabled = true
            bind-address = "127.0.0.1:{free_port()}"
            [meta]
            dir = "{folder}/meta"
            [data]
            dir = "{folder}/data"
            wal-dir = "{folder}/wal"
            query-log-enabled = false
            [monitor]
            store-enabled = false
            [http]
            bind-address = "127.0.0.1:{port}"
            log-enabled = false
            {http_settings}
        """)
        super().__init__([program("influxd"), "-config", config], folder / "log", port=port)
        self.url = f"http://127.0.0.1:{port}"

    def new_database(self):
        """Return a name that no other test uses. The database is not created."""
        return f"test_{uuid.uuid4().hex[:12]}"

    def query(self, database, statement):
        """Return one dict per row, tags included, with times in nanoseconds."""
        form = urlencode({"db": database, "q": statement, "epoch": "ns"}).encode()
        with open_url(f"{self.url}/query", form, timeout=120) as reply:
            (result,) = json.load(reply)["results"]
        error = result.get("error", "")
        assert not error or "database not found" in error, f"{statement}: {error}"
        return [
            series.get("tags", {}) | dict(zip(series["columns"], row, strict=True))
            for series in result.get("series", [])
            for row in series.get("values", [])
        ]


class Prometheus(Process):
    """Takes remote writes. With `history`, they may come for any time of the last two years."""

    def __init__(self, folder, *flags, config="", history=True):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "prometheus.yml").write_text(config)
        port = free_port()
        command = [
            program("prometheus"),
            f"--config.file={folder}/prometheus.yml",
            f"--web.listen-address=127.0.0.1:{port}",
            f"--storage.tsdb.path={folder}/data",
            "--storage.tsdb.retention.time=20y",
            "--web.enable-remote-write-receiver",
            *[f"--storage.tsdb.{end}-block-duration=4y" for end in ("min", "max") if history],
            *flags,
        ]
        super().__init__(command, folder / "log", port=port)
        self.url = f"http://127.0.0.1:{port}"

    def ready(self):
        return (
            super().ready()
            and "Server is ready" in self.output().rpartition("Starting Prometheus")[2]
        )


class VictoriaMetrics(Process):
    def __init__(self, folder, *flags):
        port = free_port()
        command = [
            program("victoria-metrics"),
            f"-httpListenAddr=127.0.0.1:{port}",
            f"-storageDataPath={folder}/data",
            "-retentionPeriod=10y",
            *flags,
        ]
        super().__init__(command, folder / "log", port=port)
        self.url = f"http://127.0.0.1:{port}"
