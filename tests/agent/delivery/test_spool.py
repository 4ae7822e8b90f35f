import asyncio
import contextlib
import random
import resource
import sqlite3

import pytest

from fleet_agent.delivery.spool import MEMORY_BYTES, Spool
from fleet_agent.delivery.store import Entry, Key
from fleet_core.errors import InputError
from tests.agent.support import until


def payload(seq, size=1000):
    return random.Random(seq).randbytes(size)


async def opened(folder, max_seconds=1e9, max_bytes=10**9):
    spool = Spool(folder, max_seconds, max_bytes)
    return spool, await spool.open()


async def fill(spool, seqs, epoch="a", size=1000):
    for seq in seqs:
        spool.add(Entry(Key(epoch, seq), 10, payload(seq, size)), f"after {seq}".encode())
    return await spool.flush()


def held(spool):
    return [f"{epoch}{seq}" for epoch, seq in spool.keys_after(None)]


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@contextlib.contextmanager
def full_disk():
    """Make the kernel refuse every write to a file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def test_a_restart_finds_what_was_not_released_and_the_last_state(tmp_path):
    spool, _ = await opened(tmp_path)
    await fill(spool, range(1, 6), "z")
    await fill(spool, [1, 2], "a")
    spool.release("z", 2, 3)
    await spool.close()
    spool, contents = await opened(tmp_path)
    assert held(spool) == ["z1", "z4", "z5", "a1", "a2"]
    assert (contents.state, contents.current) == (b"after 2", True)
    assert await spool.read(Key("z", 4)) == payload(4)


async def test_the_oldest_go_first_past_the_age_limit(tmp_path):
    spool, _ = await opened(tmp_path, max_seconds=30)
    await fill(spool, range(1, 11))
    assert (held(spool), spool.dropped) == (["a8", "a9", "a10"], {"spool_overflow": 7})


async def test_the_file_keeps_to_its_size_and_shrinks_once_answered(tmp_path):
    """https://github.com/influxdata/telegraf/issues/16696"""
    spool, _ = await opened(tmp_path, max_bytes=10**6)
    for start in range(0, 2000, 100):
        await fill(spool, range(start + 1, start + 101))
    assert 500 < len(spool) == 2000 - spool.dropped["spool_overflow"] < 1000
    assert disk_bytes(tmp_path) < 1.8e6
    spool.release("a", 1, 2000)
    await spool.flush()
    assert disk_bytes(tmp_path) < 100_000


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"x" * len(data),
        lambda data: data[: len(data) // 2],
        lambda data: data[:8192] + bytes(len(data) - 8192),
        lambda data: b"",
    ],
)
async def test_a_corrupt_file_is_moved_aside_and_reported(tmp_path, damage):
    """https://github.com/influxdata/telegraf/issues/18528"""
    spool, _ = await opened(tmp_path)
    await fill(spool, range(1, 50))
    await spool.close()
    path = tmp_path / "spool.db"
    path.write_bytes(damage(path.read_bytes()))
    spool, contents = await opened(tmp_path)
    assert (contents.state, spool.dropped) == (None, {"spool_files_corrupt": 1})
    assert (tmp_path / "spool.db.corrupt").exists()
    await fill(spool, [1], "b")
    await spool.close()
    assert held((await opened(tmp_path))[0]) == ["b1"]


async def test_corruption_while_running_counts_the_samples_lost(tmp_path):
    spool, _ = await opened(tmp_path)
    await fill(spool, range(1, 501))
    with (tmp_path / "spool.db").open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 600_000)
    assert await spool.read(Key("a", 1)) is None
    assert spool.dropped == {"spool_files_corrupt": 1, "spool_corrupt": 500}
    assert await fill(spool, [501]) == [("a", 501)]
    assert await spool.read(Key("a", 501)) == payload(501)


async def test_a_flipped_bit_loses_one_sample_and_never_sends_it(tmp_path):
    spool, _ = await opened(tmp_path)
    await fill(spool, [1, 2])
    await spool.close()
    path, part = tmp_path / "spool.db", payload(1)[500:510]
    path.write_bytes(path.read_bytes().replace(part, bytes([part[0] ^ 1]) + part[1:]))
    spool, _ = await opened(tmp_path)
    assert await spool.read(Key("a", 1)) is None
    assert (held(spool), spool.dropped) == (["a2"], {"spool_corrupt": 1})


async def test_a_full_disk_holds_samples_in_memory_and_disowns_the_saved_state(tmp_path):
    spool, _ = await opened(tmp_path)
    await fill(spool, [1])
    with full_disk():
        ready, problem = await fill(spool, [2, 3]), spool.problem
        readable = [await spool.read(Key("a", seq)) for seq in (1, 3)]
        spool.release("a", 1, 2)
        await spool.flush()
    assert (ready, held(spool)) == ([("a", 2), ("a", 3)], ["a3"])
    assert readable == [payload(1), payload(3)]
    assert "check the disk" in problem
    # An agent that started from that state would count samples 2 and 3 again.
    assert not (await opened(tmp_path))[1].current

    await fill(spool, [4])
    assert spool.problem is None
    spool, contents = await opened(tmp_path)
    assert (held(spool), contents.state, contents.current) == (["a3", "a4"], b"after 4", True)


async def test_memory_is_bounded_while_the_disk_is_unusable(tmp_path):
    (tmp_path / "spool.db").mkdir()
    spool, _ = await opened(tmp_path)
    for seq in range(1, 11):
        await fill(spool, [seq], size=MEMORY_BYTES // 4)
    assert (held(spool), spool.dropped) == (["a7", "a8", "a9", "a10"], {"spool_unwritable": 6})


async def test_a_slow_disk_delays_only_the_sending(tmp_path):
    """https://github.com/influxdata/telegraf/issues/18085"""
    spool, _ = await opened(tmp_path)
    ready = []
    writing = asyncio.create_task(spool.keep_writing(ready.append))
    blocker = sqlite3.connect(tmp_path / "spool.db", isolation_level=None)
    blocker.execute("BEGIN IMMEDIATE")
    for seq in range(1, 6):
        spool.add(Entry(Key("a", seq), 10, payload(seq)), b"state")
        await asyncio.sleep(0.02)
    assert ready == []
    blocker.close()
    await until(lambda: len(ready) == 5)
    assert [key.seq for key in ready] == [1, 2, 3, 4, 5]
    writing.cancel()


async def test_a_stop_in_the_middle_of_a_write_still_counts_its_sample(tmp_path):
    spool, _ = await opened(tmp_path)
    spool.add(Entry(Key("a", 1), 10, payload(1)), b"state")
    writing = asyncio.create_task(spool.flush())
    await asyncio.sleep(0)
    writing.cancel()
    await asyncio.wait([writing])
    await spool.close()
    assert held(spool) == ["a1"]


async def test_a_spool_from_a_newer_version_is_left_untouched(tmp_path):
    spool, _ = await opened(tmp_path)
    await fill(spool, [1])
    await spool.close()
    with sqlite3.connect(tmp_path / "spool.db") as db:
        db.execute("UPDATE formats SET version = 99")
    with pytest.raises(InputError, match="upgrade fleetctl"):
        await opened(tmp_path)
    assert not (tmp_path / "spool.db.corrupt").exists()
