"""A request that hangs, dies or crowds in harms nothing else.

A named pipe in place of the price list stops a report for as long as a test likes.
"""

import asyncio
import os
import signal
import time
from pathlib import Path

import pytest

from fleet_collector.daemon import Daemon
from fleet_collector.settings.http import HttpSettings
from fleet_collector.web.access import ANYONE
from fleet_collector.web.questions import AskExport, AskHosts, AskReport
from fleet_collector.web.workers import MAX_WAITING, Worker
from fleet_core import topics
from fleet_core.transport import LocalBus
from tests.support.books import ONE_DOLLAR, Books, Host
from tests.support.processes import FLEETCTL, Process, fleetctl, free_port, wait_for
from tests.support.web import reconfigure, request, server


@pytest.fixture
def books(tmp_path):
    with Books(tmp_path, now=time.time(), prices=ONE_DOLLAR) as opened:
        yield opened


def stall(books):
    books.settings.prices.unlink()
    os.mkfifo(books.settings.prices)


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.02)
    return value


def open_if_read(pipe):
    try:
        return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return None


def children():
    return set(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())


async def test_samples_are_acknowledged_while_a_report_hangs(books):
    bus, acks = LocalBus(), []

    class Agent:
        def on_message(self, topic, payload):
            acks.append(payload)

    host = Host(start=books.now - 10)
    bus.subscribers.append(([topics.topic(host.origin, topics.ACKS)], Agent()))
    daemon = Daemon(reconfigure(books), bus.link())
    running = asyncio.create_task(daemon.run())
    await daemon.started.wait()

    def get(path):
        return asyncio.create_task(asyncio.to_thread(request, daemon.url, path))

    stall(books)
    report = get("/api/v1/report")
    pipe = await until(lambda: open_if_read(books.settings.prices))
    await bus.link().publish(*host.sample(10))
    await until(lambda: acks)
    assert (await get("/readyz")).status == 200
    assert (await get("/api/v1/status")).json()["hosts"]["reporting"] == 1
    assert not report.done()
    books.settings.prices.unlink()
    books.write_tables()
    os.write(pipe, ONE_DOLLAR.encode())
    os.close(pipe)
    assert (await report).json()["total"]["cost"] == pytest.approx(10 / 3600)
    running.cancel()
    await asyncio.wait([running])


async def test_no_page_waits_behind_commitments(books):
    with server(books) as url:
        stall(books)
        plan = asyncio.create_task(asyncio.to_thread(request, url, "/commitments"))
        pipe = await until(lambda: open_if_read(books.settings.prices))
        assert request(url, "/runbook").status == 200
        assert not plan.done()
        books.settings.prices.unlink()
        books.write_tables()
        os.write(pipe, ONE_DOLLAR.encode())
        os.close(pipe)
        assert (await plan).status == 200


async def test_a_late_answer_is_given_up_and_its_process_ended(books):
    before = children()
    stall(books)
    worker = Worker(books.settings.model_copy(update={"http": HttpSettings(deadline=1)}), time.time)
    replies = await asyncio.gather(
        *(worker.ask(AskReport(), ANYONE) for _ in range(MAX_WAITING + 2))
    )
    assert [reply.status for reply in replies] == [504] * MAX_WAITING + [503] * 2
    await until(lambda: children() <= before)


async def test_a_worker_that_dies_is_replaced(books):
    before = children()
    stall(books)
    worker = Worker(books.settings, time.time)
    asking = asyncio.create_task(worker.ask(AskReport(), ANYONE))
    (child,) = await until(lambda: children() - before)
    os.kill(int(child), signal.SIGKILL)
    assert (await asking).status == 500
    assert b'"hosts":[]' in (await worker.ask(AskHosts(), ANYONE)).body
    await worker.close()
    assert children() <= before


async def test_an_answer_too_big_for_its_memory_is_refused(books):
    # A line that is within a table's limits, and whose cells take over 100 MiB.
    books.settings.prices.write_text(ONE_DOLLAR + "\u0100," * 1_390_000, "utf-8")
    settings = books.settings.model_copy(update={"http": HttpSettings(memory="128MiB")})
    worker = Worker(settings, time.time)
    reply = await worker.ask(AskExport(), ANYONE)
    await worker.close()
    assert reply.status == 400
    assert "http.memory" in reply.message


def test_trouble_shows_in_readiness_and_metrics(books):
    books.settings.prices.unlink()
    books.pipeline.failures["book samples"] = "disk is full"
    with server(books) as url:
        assert request(url, "/healthz").status == 200
        assert request(url, "/readyz")[::2] == (503, "cannot write the ledger\n")
        metrics = request(url, "/metrics").text
    assert "fleetctl_ready 0.0" in metrics
    assert "fleetctl_state_readable 0.0" in metrics


def test_a_collector_is_ready_while_it_has_its_broker_and_stops_cleanly(tmp_path, mosquitto):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    env = {"FLEET_LISTEN": f"127.0.0.1:{port}", "FLEET_MQTT__URL": mosquitto.url}
    with Process([*FLEETCTL, "collector", "run"], tmp_path / "log", env=env, port=port) as first:
        wait_for(lambda: request(url, "/readyz").status == 200)
        assert "Nothing has been booked yet" in request(url, "/").text
        second = fleetctl(
            "collector", "run", status=2, env=env | {"FLEET_STATE_DIR": str(tmp_path)}
        )
        assert f"listen: 127.0.0.1:{port} is in use" in second.stderr
        mosquitto.stop()
        wait_for(lambda: request(url, "/readyz").text == "not connected to the broker\n")
        assert first.stop() == 0
    assert "Traceback" not in first.output()
