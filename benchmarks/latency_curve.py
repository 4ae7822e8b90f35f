"""Whether a curve fitted to a real llama.cpp server at some loads predicts it at others.

Requests arrive at random, at nine rates in shuffled order. The agent's sampler reads the server,
and the ledger books each reading as a quarter hour, so that a day's worth takes minutes. The
advisor sees five of the rates, and the other four are booked under another name to be predicted.
"""

import asyncio
import math
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from fleet_agent.host import HostSampler
from fleet_collector.analysis.advising.history import read_profiles
from fleet_collector.ledger.schema import PERIOD
from fleet_cost.advice.capacity import learn_curve
from tests.agent.support import agent_settings
from tests.support.books import T0, Books, Host, gpu
from tests.support.llama import Llama

SLOTS, TOKENS, INNER = 8, 12, 49_152
# As parts of the most that the server manages.
RATES = (0.15, 0.225, 0.3, 0.375, 0.45, 0.525, 0.6, 0.675, 0.75)
HELD_OUT = RATES[1::2]
ROUNDS, SECONDS = 9, 1.6
# Of 36 readings, an 80% range holds fewer than this part less than once in 50 runs.
LEAST_HELD = 0.66
# A range that spans more than this factor would hold anything.
WIDEST = 3


def most_requests_a_second(llama, pool):
    began = time.monotonic()
    done = list(pool.map(lambda _: llama.complete(TOKENS, "a"), range(20 * SLOTS)))
    return len(done) / (time.monotonic() - began)


async def offer(llama, pool, requests, chance):
    """Send some requests at random moments of one reading, and wait for the replies."""
    began, replies = time.monotonic(), []
    for moment in sorted(chance.uniform(0, SECONDS) for _ in range(requests)):
        await asyncio.sleep(began + moment - time.monotonic())
        replies.append(asyncio.wrap_future(pool.submit(llama.complete, TOKENS, "a")))
    await asyncio.gather(*replies)


async def measure(folder, books):
    """Book every reading, and return the server's most tokens a second."""
    chance, hosts = random.Random(1), {name: Host(name) for name in ("seen", "held-out")}
    with (
        Llama(folder / "llama", "-np", SLOTS, inner=INNER) as llama,
        ThreadPoolExecutor(SLOTS) as pool,
    ):
        most = most_requests_a_second(llama, pool)
        async with HostSampler(agent_settings(folder, engines=[{"url": llama.url}])) as agent:
            rates = [rate for _ in range(ROUNDS) for rate in chance.sample(RATES, len(RATES))]
            for seq, rate in enumerate(rates, 1):
                await offer(llama, pool, round(rate * most * SECONDS), chance)
                (work,) = (await agent.sample("e", seq)).workloads
                name = "held-out" if rate in HELD_OUT else "seen"
                device = gpu(utilization=None, owner=0)  # the ledger needs one to bill
                books.send(hosts[name].sample(PERIOD, [device], [replace(work, name=name)]))
    return most * TOKENS


def main():
    with tempfile.TemporaryDirectory() as scratch, Books(Path(scratch) / "books") as books:
        most = asyncio.run(measure(Path(scratch), books))
        held_out, seen = read_profiles(books.ledger, T0, books.now)
        if (fit := learn_curve(seen).fit("tpot")) is None:
            raise SystemExit("no curve was fitted")
        measured = {}
        for step in held_out.steps:
            measured.setdefault(step.load, []).append(held_out.latency_at(step.start)[1])
    print(f"llama.cpp on one thread, {SLOTS} slots, at most {most:,.0f} tokens a second")
    print("load held out   predicted ms (80% range)   measured median   error   in range")
    inside = 0
    for rate, (load, times) in zip(HELD_OUT, sorted(measured.items()), strict=True):
        predicted, median = fit.at(load), statistics.median(times)
        held = sum(predicted.low <= each <= predicted.high for each in times)
        ends = f"({1000 * predicted.low:.2f} to {1000 * predicted.high:.2f})"
        print(
            f"{rate:13.0%} {1000 * predicted.middle:9.2f} {ends:16} {1000 * median:17.2f} "
            f"{predicted.middle / median - 1:+7.0%} {held:5} of {len(times)}"
        )
        inside += held
    span = math.exp(fit.above - fit.below)
    print(f"{inside} of {len(held_out.steps)} readings were within a range that spans x{span:.2f}")
    if inside < LEAST_HELD * len(held_out.steps):
        raise SystemExit("the range held too few")
    if span > WIDEST:
        raise SystemExit("the range is too wide to show anything; run this on an idle machine")


if __name__ == "__main__":
    main()
