"""The shipped Mosquitto configuration and ACL, on the real broker."""

import asyncio
import contextlib
import re
import subprocess

import pytest
import trustme

from fleet_core.mqtt import MqttLink
from tests.collector.notify.support import until
from tests.security.site import COLLECTOR, EXPIRED, wait_for_log
from tests.support.processes import REPO, library_env, program, wait_for


class Client(contextlib.AbstractAsyncContextManager):
    """The daemons' own link, subscribed to everything. Entering waits for its first outcome."""

    def __init__(self, site, name):
        self.link = MqttLink(site.login(name), f"client-{name}")
        self.heard = []

    def on_connect(self):
        pass

    def on_message(self, topic, payload):
        self.heard.append((topic, payload.decode()))

    async def __aenter__(self):
        self._task = asyncio.create_task(self.link.run(["#"], self))
        await until(lambda: self.link.connected or self.link.last_error)
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        await asyncio.wait([self._task])


async def test_a_host_publishes_only_as_itself_and_reads_only_its_own_acks(site):
    for name in ("broker", COLLECTOR, "a", "b"):
        site.issue(name)
    site.start_broker()
    kinds = ("samples", "presence", "acks")
    everything = [f"fleet/ams1/{host}/{kind}" for host in "ab" for kind in kinds] + ["other"]
    async with Client(site, "a") as a, Client(site, "b") as b, Client(site, COLLECTOR) as collector:
        for name, client in (("a", a), ("b", b), ("collector", collector)):
            for topic in everything:
                assert await client.link.publish(topic, name.encode())
        # Messages keep their order, so once these arrive nothing else is on its way.
        await a.link.publish("fleet/ams1/a/samples", b"end")
        for host in "ab":
            await collector.link.publish(f"fleet/ams1/{host}/acks", b"end")
        await until(lambda: all(c.heard and c.heard[-1][1] == "end" for c in (a, b, collector)))
    assert a.heard[:-1] == [("fleet/ams1/a/acks", "collector")]
    assert b.heard[:-1] == [("fleet/ams1/b/acks", "collector")]
    assert collector.heard[:-1] == [
        (f"fleet/ams1/{host}/{kind}", host) for host in "ab" for kind in kinds[:2]
    ]


async def test_a_certificate_that_names_a_site_is_held_to_it(site):
    for name in ("broker", COLLECTOR):
        site.issue(name)
    site.issue("a", common_name="ams1/a")
    site.start_broker()
    others = ["fleet/sin1/a", "fleet/_/a", "fleet/ams1/b"]
    async with Client(site, "a") as a, Client(site, COLLECTOR) as collector:
        for origin in (*others, "fleet/ams1/a"):
            for kind in ("presence", "samples"):
                assert await a.link.publish(f"{origin}/{kind}", b"")
            assert await collector.link.publish(f"{origin}/acks", b"")
        await until(lambda: a.heard and len(collector.heard) > 1)
    assert a.heard == [("fleet/ams1/a/acks", "")]
    assert collector.heard == [("fleet/ams1/a/presence", ""), ("fleet/ams1/a/samples", "")]


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        (EXPIRED, "certificate has expired"),
        ({"authority": trustme.CA()}, "unable to get local issuer"),
        ({"address": "elsewhere.example"}, "mismatch"),
    ],
    ids=["expired", "other authority", "other name"],
)
async def test_a_daemon_refuses_a_broker_with_a_bad_certificate(site, flaw, reason):
    site.issue("broker", **flaw)
    site.issue("a")
    site.start_broker()
    async with Client(site, "a") as client:
        assert not client.link.connected
        assert reason in client.link.last_error


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        (EXPIRED, "certificate verify failed"),
        ({"authority": trustme.CA()}, "certificate verify failed"),
        (None, "peer did not return a certificate"),
    ],
    ids=["expired", "other authority", "none"],
)
async def test_the_broker_refuses_a_client_with_a_bad_certificate(site, flaw, reason):
    site.issue("broker")
    site.issue("a", **flaw or {})
    site.start_broker()
    async with Client(site, flaw and "a") as client:
        assert not client.link.connected
        assert "certificate" in client.link.last_error
    wait_for_log(site.broker, reason)


def test_daemons_set_up_as_the_guide_says_book_only_a_host_under_its_own_name(site):
    steps = re.search(r"```sh\n(.*?)```", (REPO / "docs/security.md").read_text(), re.DOTALL)[1]
    steps = steps.replace("DNS:mqtt.example.com", "IP:127.0.0.1")
    subprocess.run(["sh", "-ec", steps], cwd=site.folder, check=True, capture_output=True)
    site.start_broker()
    site.start_collector(site.certified(COLLECTOR))
    config = 'labels.site = "ams1"\n' + site.certified("gpu-01")
    impostor = site.start_agent("gpu-02", config)
    wait_for_log(impostor, "broker connected")
    agent = site.start_agent("gpu-01", config)
    wait_for(site.hosts, "a sample")
    assert agent.stop() == impostor.stop() == 0
    assert site.hosts() == ["gpu-01"]
    assert "backlog=0" not in impostor.output().rpartition("agent stopped")[2]


def test_a_renewed_certificate_is_used_without_a_restart(site):
    site.issue("broker")
    site.issue(COLLECTOR)
    site.issue("gpu-01", **EXPIRED)
    site.start_broker()
    site.start_collector(site.certified(COLLECTOR))
    agent = site.start_agent("gpu-01", site.certified("gpu-01"))
    wait_for_log(agent, "broker unreachable")
    assert site.hosts() == []
    site.issue("gpu-01")
    wait_for(site.hosts, "a sample")


def test_passwords_come_from_files_and_reach_no_log(site):
    passwords = site.folder / "passwords"
    passwords.touch(0o600)
    for user in (COLLECTOR, "gpu-01", "gpu-02"):
        command = [program("mosquitto_passwd"), "-b", passwords, user, f"hush-{user}"]
        subprocess.run(command, check=True, env=library_env())
        (site.folder / f"{user}.password").write_text(f"hush-{user}\n")
    site.issue("broker")
    certificates = "require_certificate true\nuse_identity_as_username true"
    site.start_broker(lambda text: text.replace(certificates, f"password_file {passwords}"))

    def login(user, owner):
        return site.mqtt(f'username = "{user}"\npassword_file = "{owner}.password"')

    collector = site.start_collector(login(COLLECTOR, COLLECTOR))
    agent = site.start_agent("gpu-01", login("gpu-01", "gpu-01"))
    wrong = site.start_agent("gpu-02", login("gpu-02", "gpu-01"))
    wait_for_log(wrong, "Not authorized")
    assert wait_for(site.hosts, "a sample") == ["gpu-01"]
    for daemon in (collector, agent, wrong):
        assert "hush" not in daemon.output()
