"""The faults, and a seeded plan of them. All but `set_clock` heal what they broke."""

import contextlib
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from benchmarks.parts.release import first_release
from tests.soak.commands import archive, close_or_reopen, import_file, import_over_agent, undo
from tests.soak.daemon import PATIENCE
from tests.soak.fleet import HOSTS
from tests.soak.history import Batch
from tests.soak.hosts import Host
from tests.support.processes import wait_for

# No half of one is within a minute of one, even with a short step added.
LONG_STEPS = (-5 * 3600, -20 * 86400, 3 * 3600, 400 * 86400)


def kill(fleet, target, seconds, _):
    fleet.processes[target].kill()
    time.sleep(seconds / 2)
    fleet.processes[target].start()
    if target == "collector":  # or on a busy machine it would never be up for long enough to book
        fleet.wait_until_booking()


def freeze(fleet, target, seconds, _):
    child = fleet.processes[target].child
    if target in ("damaged", "twinned"):
        # A scrape that times out leaves its tokens to the next sample. If only one of the two is
        # booked, the audit cannot tell what was lost, so these freeze between scrapes.
        control = fleet.processes[target].control
        writes = control.writes
        wait_for(lambda: control.writes > writes, f"a sample of {target}", PATIENCE)
    child.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    child.send_signal(signal.SIGCONT)


def cut(fleet, target, seconds, chance):
    """Lose what is on its way in one direction or both, and then close the connections."""
    cable = fleet.cables[target]
    cable.lose = chance.choice([("up",), ("down",), ("up", "down")])
    time.sleep(seconds * 0.7)
    cable.unplug()
    time.sleep(seconds * 0.3)
    cable.plug()


def fill_disk(fleet, target, seconds, _):
    control = fleet.processes[target].control
    control.full = True
    time.sleep(seconds)
    control.full = False


def limit_files(fleet, target, seconds, _):
    """Fail InfluxDB's writes, which bypass libc. It needs a restart to write again."""
    process = fleet.processes[target]
    resource.prlimit(process.child.pid, resource.RLIMIT_FSIZE, (0, 0))
    time.sleep(seconds)
    process.kill()
    process.start()


def _step_clock(control, seconds, offset):
    control.offset_seconds += offset
    time.sleep(seconds)
    control.offset_seconds -= offset


def clock_forward(fleet, target, seconds, chance):
    _step_clock(fleet.processes[target].control, seconds, chance.choice([5, 90, 3600]))


def clock_back(fleet, target, seconds, chance):
    _step_clock(fleet.processes[target].control, seconds, -chance.choice([5, 90, 3600]))


def long_step(fleet, target, seconds, chance):
    """Step by half of what `set_clock` does: two clocks that agree on a wrong time are believed."""
    _step_clock(fleet.processes[target].control, 3 * seconds, chance.choice(LONG_STEPS) // 2)


def set_clock(fleet, target, _, chance):
    """Leave a clock wrong. After five minutes of that, an agent's samples jump with it."""
    fleet.processes[target].control.offset_seconds = chance.choice(LONG_STEPS)


def corrupt_spool(fleet, target, seconds, chance):
    """Let a backlog build, kill the agent, and damage its spool."""
    agent, cable = fleet.processes[target], fleet.cables[target]
    cable.unplug()
    time.sleep(seconds)
    agent.kill()
    fleet.hosts[target].damage += 1
    how = chance.choice(["overwrite", "truncate", "scatter"])
    for path in sorted(agent.state_dir.glob("spool.db*")):
        data = bytearray(path.read_bytes())
        if how == "overwrite":
            data = chance.randbytes(len(data))
        elif how == "truncate":
            del data[len(data) // 3 :]
        elif data:
            for _ in range(40):
                data[chance.randrange(len(data))] ^= 0xFF
        path.write_bytes(data)
    cable.plug()
    agent.start()


def second_agent(fleet, target, seconds, chance):
    host = fleet.hosts[target]
    host.twins += 1
    twin = host.new_agent(f"{target}-twin-{host.twins}").start()
    time.sleep(1 + seconds)
    chance.choice([twin.kill, twin.stop])()


def clone(fleet, target, seconds, _):
    """Copy a disk that holds a backlog, and boot it under a new name on other GPUs."""
    host = fleet.hosts[target]
    copy = Host(fleet, f"{target}-clone-{len(host.clones) + 1}", original=host)
    with fleet.locks[target, "process"]:
        host.cable.unplug()
        time.sleep(seconds)
        host.agent.child.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, host.agent.child.pid, os.WSTOPPED)
        for path in filter(Path.is_file, host.agent.state_dir.iterdir()):
            shutil.copy(path, copy.agent.state_dir)
        host.agent.child.send_signal(signal.SIGCONT)
    copy.agent.start()
    host.clones.append(copy)
    host.cable.plug()
    fleet.wait_until_booked([copy.name])
    copy.agent.stop_when_empty()


def swap_release(fleet, target, _, chance):
    """Upgrade an agent or roll it back, with whatever its spool holds."""
    agent = fleet.processes[target]
    chance.choice([agent.kill, agent.stop])()
    agent.python = first_release() if agent.python == sys.executable else sys.executable
    agent.start()


def upgrade(fleet, _target, _seconds, chance):
    """Upgrade a ledger that holds an import, with kills at ever later writes until it is done."""
    collector, history = fleet.collector, fleet.history
    # That release keeps only sums, so replacing part of them is exact only if its rows are alike.
    path, rows = history.draw_rows(chance, [600])
    old_import = [collector.python, "-m", "fleetctl", "import", path, "--config", collector.config]
    subprocess.run(old_import, check=True, capture_output=True)
    history.batches[1] = Batch(False, rows)
    assert collector.stop() == 0, f"see {collector.log}"
    collector.python, fleet.old = sys.executable, False
    fleet.use_new_features()
    control, writes = collector.control, 15
    while True:
        writes = round(writes * chance.uniform(2, 3))
        control.kill_at = control.writes + writes
        if collector.try_to_start():
            break
        assert collector.child.returncode == -signal.SIGKILL, f"see {collector.log}"
        history.endings["upgrade", "killed"] += 1
    collector.kill()
    control.kill_at = 0
    collector.start()
    history.check()
    running = [name for name, host in fleet.hosts.items() if host.agent.running]
    seeds = [random.Random(chance.random()) for _ in running]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name, own: swap_release(fleet, name, 0, own), running, seeds))
    for host in fleet.hosts.values():
        host.agent.python = sys.executable


_AT_ONCE = 16
_SERVERS = ("collector", "broker", "influxdb", "prometheus")
_STEPPED = ("steady", "late", "cramped", "cloned", "mixed", "damaged", "collector")
# What each fault takes hold of, and whom it strikes. Only `damaged` meets those that may lose
# data: a corrupt or tiny spool, and a kill while its disk is full.
FAULTS = {
    kill: ("process", ("steady", "late", "cloned", "mixed", "twinned", "damaged", *_SERVERS)),
    freeze: ("process", (*HOSTS, *_SERVERS)),
    cut: ("cable", (*HOSTS, "collector", "influxdb", "prometheus")),
    fill_disk: ("disk", ("cramped", "damaged", "collector")),
    limit_files: ("process", ("influxdb",)),
    clock_forward: ("clock", _STEPPED),
    clock_back: ("clock", _STEPPED),
    long_step: ("clock", ("cloned", "damaged", "collector")),
    set_clock: ("clock", ("steady", "late", "cramped", "mixed")),
    corrupt_spool: ("process", ("damaged",)),
    second_agent: ("twin", ("twinned",)),
    clone: ("clone", ("cloned",)),
    swap_release: ("process", ("mixed",)),
    import_file: ("command", ("books",) * 2),
    import_over_agent: ("command", ("books",)),
    undo: ("command", ("books",) * 2),
    close_or_reopen: ("command", ("books",) * 2),
    archive: ("command", ("books",)),
    upgrade: ("process", ()),
}
DECK = [(action, target) for action, (_, targets) in FAULTS.items() for target in targets]
# A fault of a server stops every host, so those of the hosts come twice as often.
DECK += [(action, target) for action, target in DECK if target in HOSTS]
# What the first release is known to survive. `late` joins after the upgrade.
_FIRST_DECK = [
    (action, target)
    for action, target in DECK
    if action in (kill, freeze, cut, fill_disk, limit_files) and target != "late"
]
_BEFORE_UPGRADE = 0.03


class Fault(NamedTuple):
    action: Callable
    target: str
    seconds: float
    pause: float  # before the next begins, so that faults overlap
    seed: int


def plan(seed, count, pace):
    """Deal faults from shuffled decks, about `pace` seconds apart, with one upgrade early on."""
    chance = random.Random(seed)

    def deal(deck, cards):
        decks = (chance.sample(deck, len(deck)) for _ in range(0, cards, len(deck)))
        return [pair for each in decks for pair in each][:cards]

    early = int(count * _BEFORE_UPGRADE)
    pairs = [*deal(_FIRST_DECK, early), (upgrade, "collector"), *deal(DECK, count - early - 1)]
    return [
        Fault(*pair, chance.uniform(1.5, 4), chance.uniform(0, 2 * pace), chance.getrandbits(32))
        for pair in pairs
    ]


def inflict(fleet, faults, note):
    """Run the faults, and return once all are healed. `note` is called as each begins."""

    def run(fault, lock):
        with lock:
            if ended.is_set():
                return
            note(fault)
            if FAULTS[fault.action][0] == "process":
                process = fleet.processes[fault.target]
                assert process.running, f"{fault.target} ended by itself; see {process.log}"
            fault.action(fleet, fault.target, fault.seconds, random.Random(fault.seed))

    ended = threading.Event()  # after a failure or Ctrl-C, faults that wait their turn are dropped
    with ThreadPoolExecutor(_AT_ONCE) as pool, contextlib.ExitStack() as stack:
        stack.callback(ended.set)
        running = set()
        for fault in faults:
            full = len(running) >= _AT_ONCE
            healed, running = wait(running, None if full else 0, FIRST_COMPLETED)
            for each in healed:
                each.result()
            lock = fleet.locks[fault.target, FAULTS[fault.action][0]]
            running.add(pool.submit(run, fault, lock))
            time.sleep(fault.pause)
        for each in running:
            each.result()
