"""The faults, and a seeded plan of them. All but `set_clock` heal what they broke."""

import random
import resource
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

LONG_STEPS = (-2 * 3600, -20 * 86400, 3 * 3600, 400 * 86400)


def kill(fleet, target, seconds, _):
    fleet.processes[target].kill()
    time.sleep(seconds / 2)
    _restart(fleet.processes[target])


def _restart(process):
    """Start a process as systemd would: again and again, if its disk is full."""
    control = getattr(process, "control", None)
    while True:
        refused = control and control.refused_writes
        try:
            return process.start()
        except AssertionError:
            if not control or control.refused_writes == refused:
                raise
            time.sleep(1)


def freeze(fleet, target, seconds, _):
    child = fleet.processes[target].child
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
    _restart(agent)


def second_agent(fleet, target, seconds, chance):
    host = fleet.hosts[target]
    host.twins += 1
    twin = host.new_agent(f"{target}-twin-{host.twins}").start()
    time.sleep(1 + seconds)
    chance.choice([twin.kill, twin.stop])()


_AT_ONCE = 6
_AGENTS = ("steady", "cramped", "twinned", "damaged")
# What each fault takes hold of, and whom it strikes. Only `damaged` meets those that may lose
# data: a corrupt or tiny spool, and a kill while its disk is full.
FAULTS = {
    kill: ("process", ("steady", "twinned", "damaged", "collector", "broker", "influxdb")),
    freeze: ("process", (*_AGENTS, "collector", "broker", "influxdb")),
    cut: ("cable", (*_AGENTS, "collector", "influxdb")),
    fill_disk: ("disk", ("cramped", "damaged", "collector")),
    limit_files: ("process", ("influxdb",)),
    clock_forward: ("clock", ("steady", "cramped", "damaged", "collector")),
    clock_back: ("clock", ("steady", "cramped", "damaged", "collector")),
    set_clock: ("clock", ("steady", "cramped")),
    corrupt_spool: ("process", ("damaged",)),
    second_agent: ("twin", ("twinned",)),
}
DECK = [(action, target) for action, (_, targets) in FAULTS.items() for target in targets]


class Fault(NamedTuple):
    action: Callable
    target: str
    seconds: float
    pause: float  # before the next begins, so that faults overlap
    seed: int


def plan(seed, count, pace):
    """Deal faults from shuffled decks of every pairing, about `pace` seconds apart."""
    chance = random.Random(seed)
    pairs = []
    while len(pairs) < count:
        pairs += chance.sample(DECK, len(DECK))
    return [
        Fault(*pair, chance.uniform(1.5, 4), chance.uniform(0, 2 * pace), chance.getrandbits(32))
        for pair in pairs[:count]
    ]


def inflict(fleet, faults, say):
    """Run the faults, and return once all are healed."""
    locks = defaultdict(threading.Lock)

    def run(fault, lock):
        with lock:
            say(f"{fault.action.__name__} {fault.target} for {fault.seconds:.1f}s")
            if FAULTS[fault.action][0] == "process":
                process = fleet.processes[fault.target]
                assert process.running, f"{fault.target} ended by itself; see {process.log}"
            fault.action(fleet, fault.target, fault.seconds, random.Random(fault.seed))

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        running = []
        for fault in faults:
            while sum(not each.done() for each in running) >= _AT_ONCE:
                time.sleep(0.1)
            running.append(pool.submit(run, fault, locks[fault.target, FAULTS[fault.action][0]]))
            time.sleep(fault.pause)
            if any(each.done() and each.exception() for each in running):
                break
    for each in running:
        each.result()
