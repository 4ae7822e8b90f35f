"""A broker with the shipped configuration and ACL, and daemons that connect to it."""

import contextlib
import re
from datetime import UTC, datetime

import trustme

from fleet_collector.ledger import hosts
from fleet_collector.ledger.store import Ledger
from fleet_core.mqtt import Broker
from tests.support.nvml import Nvml
from tests.support.processes import FLEETCTL, REPO, Process, wait_for
from tests.support.servers import Mosquitto

COLLECTOR = "fleetctl-collector"
EXPIRED = {
    "not_before": datetime(2020, 1, 1, tzinfo=UTC),
    "not_after": datetime(2021, 1, 1, tzinfo=UTC),
}


class Site(contextlib.ExitStack):
    """Everything lives in `folder`, and is stopped on leaving."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(folder / "ca.crt")

    def issue(self, name, address="127.0.0.1", authority=None, common_name=None, **dates):
        issuer = authority or self.authority
        leaf = issuer.issue_cert(address, common_name=common_name or name, **dates)
        leaf.cert_chain_pems[0].write_to_path(self.folder / f"{name}.crt")
        leaf.private_key_pem.write_to_path(self.folder / f"{name}.key")

    def start_broker(self, edit=lambda text: text):
        """Start it with only the listener and the paths changed, and whatever `edit` changes."""
        text = re.sub(r"(?m)^listener .*", "", (REPO / "systemd/mosquitto.conf").read_text())
        text = text.replace("/etc/mosquitto/certs", str(self.folder))
        text = text.replace("/etc/mosquitto/fleetctl.acl", str(REPO / "systemd/mosquitto.acl"))
        self.broker = self.enter_context(Mosquitto(self.folder / "mosquitto", edit(text)))

    def login(self, name):
        """Return how to connect with the certificate of `name`, or with none."""
        files = {"ca_file": "ca.crt"}
        if name:
            files |= {"cert_file": f"{name}.crt", "key_file": f"{name}.key"}
        paths = {key: str(self.folder / file) for key, file in files.items()}
        return Broker("127.0.0.1", self.broker.port, tls=True, **paths)

    def mqtt(self, login):
        return (
            f'[mqtt]\nurl = "mqtts://127.0.0.1:{self.broker.port}"\nca_file = "ca.crt"\n{login}\n'
        )

    def certified(self, name):
        return self.mqtt(f'cert_file = "{name}.crt"\nkey_file = "{name}.key"')

    def start_daemon(self, kind, name, config, env=None):
        path = self.folder / f"{name}.toml"
        path.write_text(f'state_dir = "{name}"\nlog.level = "debug"\n{config}')
        command = [*FLEETCTL, kind, "run", "--config", path]
        return self.enter_context(Process(command, self.folder / f"{name}.log", env=env))

    def start_collector(self, config):
        return self.start_daemon("collector", "collector", f'listen = "off"\n{config}')

    def start_agent(self, host, config):
        nvml = Nvml(self.folder / f"{host}-driver")
        own = f'host = "{host}"\ninterval = "1s"\ndiscovery.enabled = false\n'
        own += 'devices.sources = ["nvidia"]\n'
        return self.start_daemon("agent", host, own + config, nvml.env)

    def hosts(self):
        """Return the names of the hosts in the collector's ledger."""
        with Ledger.read(self.folder / "collector") as ledger:
            return [host.host for host in hosts.listing(ledger) if host.heard]


def wait_for_log(process, text):
    wait_for(lambda: text in process.output(), f"{text!r} in {process.log}")
