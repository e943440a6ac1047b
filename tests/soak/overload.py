"""Overloads a server, kills its engine three times, and checks that nothing is lost."""

import asyncio
import sys
import time
from dataclasses import dataclass, field
from statistics import mean, median

import aiohttp
import psutil

from tests.soak.traffic import QUESTIONS, Traffic

KILLS = 3
LOAD = 2.0  # times capacity
HANG_UPS, BAD_BODIES = 0.15, 0.1  # on top of that, as shares of it
SEQUENCES, QUEUE = 8, 16
PATIENCE_S = 300  # for one answer or one restart, so that the soak always ends
LEAST_GOODPUT = 0.8
MOST_GROWTH = 0.05
GAUGES = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting")


@dataclass
class Life:
    """From an engine being ready to its kill, or to the end."""

    start: float
    end: float = 0.0
    server_mb: list[float] = field(default_factory=list)
    engine_mb: list[float] = field(default_factory=list)


async def measure_capacity(traffic: Traffic, seconds: float) -> float:
    """Tokens a second, with every slot busy and nothing refused."""
    unasked = list(range(len(QUESTIONS)))

    async def learn_answers():
        while unasked:
            await traffic.ask(unasked.pop())

    async def keep_asking():
        while time.monotonic() < end:
            await traffic.ask()

    await asyncio.gather(*(learn_answers() for _ in range(SEQUENCES)))
    start = time.monotonic() + seconds / 5  # until then the batch is filling
    end = start + seconds
    await asyncio.gather(*(keep_asking() for _ in range(SEQUENCES + 4)))
    return traffic.goodput(start, end)


async def arrive(traffic: Traffic, requests_per_s: float, until: asyncio.Event) -> None:
    wait_s = (SEQUENCES + QUEUE) * LOAD / requests_per_s  # about what an admitted request takes
    kinds = {traffic.ask: 1, lambda: traffic.hang_up(wait_s): HANG_UPS, traffic.send_bad_body: BAD_BODIES}
    due = time.monotonic()
    async with asyncio.TaskGroup() as clients:
        while not until.is_set():
            due += traffic.rng.expovariate(requests_per_s * sum(kinds.values()))
            await asyncio.sleep(due - time.monotonic())
            clients.create_task(traffic.rng.choices(list(kinds), list(kinds.values()))[0]())


async def watch(engine: psutil.Process, traffic: Traffic, until: float) -> Life:
    """Even in a short soak, an engine outlives the requests that it inherits: one that saw three deaths is blamed."""
    life, server = Life(time.monotonic()), engine.parent()
    enough = len(traffic.finished) + 2 * (SEQUENCES + QUEUE)
    while len(life.server_mb) < 4 or time.monotonic() < until + PATIENCE_S * (len(traffic.finished) < enough):
        await asyncio.sleep(1)
        life.server_mb.append(server.memory_info().rss / 1e6)
        life.engine_mb.append(engine.memory_info().rss / 1e6)
    life.end = time.monotonic()
    return life


async def recover(traffic: Traffic) -> None:
    """Wait until the server has noticed a kill, and then until it is ready again."""
    async with asyncio.timeout(PATIENCE_S):
        for awaited in (503, 200):
            while True:
                async with traffic.session.get("/health") as response:
                    if response.status == awaited:
                        break
                await asyncio.sleep(0.05)


async def under_overload(server, seconds: float) -> dict[str, bool]:
    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=PATIENCE_S)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=patience) as session:
        traffic = Traffic(session, "soak")
        capacity = await measure_capacity(traffic, max(10, seconds / 10))
        if not capacity:
            sys.exit(f"nothing was answered: {dict(traffic.faults)}")
        requests_per_s = LOAD * capacity / mean(tokens for *_, tokens in traffic.answers.values())
        print(f"capacity is {capacity:.1f} tokens/s; offering {requests_per_s:.2f} requests/s for {seconds:g} s")
        traffic.outcomes.clear()

        lives, recoveries_s, start, over = [], [], time.monotonic(), asyncio.Event()
        arrivals = asyncio.create_task(arrive(traffic, requests_per_s, over))
        for number in range(1, KILLS + 2):
            engine = psutil.Process(server.engine_pid())
            lives.append(await watch(engine, traffic, start + seconds * number / (KILLS + 1)))
            if number <= KILLS:
                engine.kill()
                await recover(traffic)
                recoveries_s.append(time.monotonic() - lives[-1].end)
        over.set()
        await arrivals
    await asyncio.sleep(3)  # the last hang-ups reach the engine
    return report(traffic, capacity, lives, recoveries_s, {name: server.metric(name) for name in GAUGES})


def report(traffic: Traffic, capacity: float, lives: list[Life], recoveries_s: list[float], gauges: dict) -> dict:
    def late(samples):
        return median(samples[len(samples) * 3 // 4 :])

    def early(samples):
        return median(samples[len(samples) // 4 : len(samples) // 2])

    goodputs = [traffic.goodput(life.start, life.end) / capacity for life in lives]
    memory_mb = [("server", late(lives[0].server_mb), late(lives[-1].server_mb))]
    memory_mb += [(f"engine {n}", early(life.engine_mb), late(life.engine_mb)) for n, life in enumerate(lives, 1)]
    checks = {
        f"every admitted request got its whole answer; faults: {dict(traffic.faults) or 'none'}": not traffic.faults,
        "the server was overloaded": traffic.outcomes["refused with 429"] > 0,
        f"goodput between kills: {', '.join(f'{g:.0%}' for g in goodputs)} of capacity": min(goodputs) > LEAST_GOODPUT,
        f"nothing is held at the end: {gauges}": not any(gauges.values()),
        **{f"{who} memory: {a:.0f} MB, then {b:.0f} MB": b < a * (1 + MOST_GROWTH) for who, a, b in memory_mb},
    }
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(traffic.outcomes.items())))
    print("ready again after", ", ".join(f"{seconds:.1f} s" for seconds in recoveries_s))
    return checks
