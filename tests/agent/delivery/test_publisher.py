import asyncio
import contextlib
import random

import pytest

from fleet_agent.delivery.publisher import Publisher
from fleet_agent.delivery.spool import Spool
from fleet_agent.delivery.store import Entry, Key
from fleet_core import topics
from fleet_core.messages import Refusal, Sample, encode
from fleet_core.transport import LocalBus
from tests.agent.support import Listener, until

ORIGIN = topics.Origin("ams1", "gpu-01")


class Rig:
    def __init__(self, folder, resend_seconds):
        self.bus = LocalBus()
        self.spool = Spool(folder, 1e9, 10**9)
        self.collector = Listener(self.bus.link(), window=2)
        self.collector.answering = False
        self.publisher = Publisher(self.bus.link(), self.spool, ORIGIN, "new", resend_seconds)

    async def take(self, epoch, *seqs):
        for seq in seqs:
            sample = Sample(v=1, epoch=epoch, seq=seq, oldest=seq, boot="", start_ms=0, end_ms=1)
            self.spool.add(Entry(Key(epoch, seq), 10, encode(sample)), b"state")
        for key in await self.spool.flush():
            self.publisher.offer(key)

    async def expect(self, *wanted):
        """Check what is sent next, as 'epoch seq/oldest', and that no more follows."""
        samples = self.collector.samples
        await until(lambda: len(samples) >= len(wanted))
        await asyncio.sleep(0.05)
        assert tuple(f"{s.epoch} {s.seq}/{s.oldest}" for s in samples) == wanted
        samples.clear()


@contextlib.asynccontextmanager
async def running(folder, backlog=0, resend_seconds=600):
    rig = Rig(folder, resend_seconds)
    await rig.take("old", *range(1, backlog + 1))
    async with rig.collector, asyncio.TaskGroup() as group:
        task = group.create_task(rig.publisher.run())
        await until(lambda: rig.collector.presence == ["online"])
        yield rig
        task.cancel()


async def test_replay_waits_for_an_ack_keeps_to_the_window_and_yields_to_live_samples(tmp_path):
    async with running(tmp_path, backlog=6) as rig:
        await rig.expect("old 6/1")
        rig.collector.ack("old", [(6, 6)])
        await rig.expect("old 1/1", "old 2/1")
        await rig.take("new", 1)
        await rig.expect("new 1/1")
        rig.collector.ack("old", [(1, 1), (6, 6)])
        await rig.expect("old 3/2")
        rig.collector.ack("old", [(1, 3), (6, 6)])
        await rig.expect("old 4/4", "old 5/4")


async def test_only_the_collectors_ack_deletes_a_sample(tmp_path):
    """https://github.com/influxdata/telegraf/pull/13350"""
    async with running(tmp_path, backlog=2) as rig:
        await rig.expect("old 2/1")
        rig.collector.ack("another agent's", [(1, 9)])
        await rig.collector.link.publish(topics.topic(ORIGIN, topics.ACKS), b"\xff{")
        await rig.expect()
        assert (len(rig.spool), rig.spool.dropped) == (2, {"unreadable_acks": 1})


async def test_a_sample_that_a_later_one_overtook_is_sent_again(tmp_path):
    async with running(tmp_path) as rig:
        await rig.take("new", 1, 2, 3)
        await rig.expect("new 1/1", "new 2/1", "new 3/1")
        rig.collector.ack("new", [(2, 2)])
        await rig.expect("new 1/1")


async def test_a_reconnection_sends_again_what_was_unanswered(tmp_path):
    async with running(tmp_path) as rig:
        await rig.take("new", 1, 2)
        await rig.expect("new 1/1", "new 2/1")
        rig.collector.answering = True
        rig.publisher.on_connect()
        await rig.expect("new 2/1", "new 1/1")
        assert rig.collector.presence == ["online", "online"]


async def test_silence_is_reported_and_stops_the_replay_until_the_next_ack(tmp_path):
    async with running(tmp_path, backlog=3, resend_seconds=0.1) as rig:
        await until(lambda: rig.publisher.problem)
        assert "write fleet/ams1/gpu-01/samples and read" in rig.publisher.problem
        await rig.expect("old 3/1")
        rig.collector.answering = True
        await rig.take("new", 1)
        await until(lambda: not len(rig.spool))
        assert rig.publisher.problem is None


async def test_a_final_refusal_is_counted_and_a_retryable_one_comes_again(tmp_path, capsys):
    async with running(tmp_path) as rig:
        await rig.take("new", 1, 2)
        await rig.expect("new 1/1", "new 2/1")
        refusals = [Refusal(1, "future", "check the clock"), Refusal(2, "version", "upgrade", True)]
        rig.collector.ack("new", [(1, 1)], refusals)
        await until(lambda: rig.publisher.problem)
        assert "upgrade" in rig.publisher.problem
        assert (rig.spool.dropped, rig.collector.samples) == ({"refused_future": 1}, [])
        await rig.expect("new 2/2")
    assert "check the clock" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(3))
async def test_every_sample_arrives_over_a_link_that_loses_a_third_both_ways(tmp_path, seed):
    chance = random.Random(seed)

    class Lossy:
        def __init__(self, listener):
            self.listener = listener

        def on_message(self, topic, payload):
            if chance.random() > 1 / 3:
                self.listener.on_message(topic, payload)

    async with running(tmp_path, backlog=20, resend_seconds=0.05) as rig:
        rig.bus.subscribers[:] = [(f, Lossy(listener)) for f, listener in rig.bus.subscribers]
        rig.collector.answering, seq = True, 0
        while seq < 20 or len(rig.spool):
            await rig.take("new", seq := seq + 1)
            await asyncio.sleep(0.02)
        rig.bus.subscribers[:] = [(f, lossy.listener) for f, lossy in rig.bus.subscribers]
    assert len(rig.collector.booked) == 20 + seq
