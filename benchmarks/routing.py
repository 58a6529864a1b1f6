"""A simulation of prefix-cache hits and engine load, under our routing rule and three others.

Only `choose` is the product's code. The engines, the episodes and the other routers are models.
"""

import heapq
import itertools
import random
import statistics
from collections import Counter, OrderedDict
from dataclasses import dataclass

import xxhash

from benchmarks.support.report import Report
from longrein.engines.routing import choose

ENGINES = [f"http://10.0.0.{number}:30000" for number in range(8)]
GATEWAYS = 4
TASKS = 600
GROUP_SIZE = 8
SLOTS = 512
PROMPT_TOKENS = 4000
"""The rollouts of a task share their prompt."""
TURN_TOKENS = 600
"""Each turn adds a reply and a tool's output."""
CACHE_TOKENS = 1_500_000


class SimulatedEngine:
    """A prefix cache that evicts the least recently used block, and leaves before their roots."""

    def __init__(self):
        self.blocks = OrderedDict()
        self.cached_tokens = 0
        self.calls = 0

    def prefill(self, blocks):
        """Cache a prompt, given as (key, tokens) blocks, and return how many of its tokens were cached already."""
        hits = sum(size for _, size in itertools.takewhile(lambda block: block[0] in self.blocks, blocks))
        for key, size in reversed(blocks):
            self.cached_tokens += size - self.blocks.pop(key, 0)
            self.blocks[key] = size
        while self.cached_tokens > CACHE_TOKENS:
            self.cached_tokens -= self.blocks.popitem(last=False)[1]
        self.calls += 1
        return hits


@dataclass(frozen=True, kw_only=True)
class RoutedCall:
    """What a router may know when it places one call."""

    task: str
    last_engine: str | None
    gateway_loads: Counter
    """The calls under way on each engine that this call's own gateway has sent."""
    global_loads: Counter
    """The calls under way on each engine, which only a central router knows."""


def longrein_router():
    return lambda call: choose(call.gateway_loads, call.task, call.last_engine)


def round_robin():
    engines = itertools.cycle(ENGINES)
    return lambda call: next(engines)


def sticky_hashing():
    """Send every call of a task to the engine that its id hashes to."""
    return lambda call: ENGINES[xxhash.xxh3_64_intdigest(call.task.encode()) % len(ENGINES)]


def sglang_cache_aware():
    """Model the `cache_aware` policy of SGLang's router with its default thresholds, as one central router.

    It takes the shortest queue when the longest exceeds that by 64 calls and by half. Otherwise it takes the engine
    with the longest matching prefix, if that covers 30% of the prompt, which here any match does.
    """
    engine_of_task = {}

    def route(call):
        loads = call.global_loads
        least_loaded = min(ENGINES, key=loads.get)
        longest_queue = max(loads.values())
        if longest_queue - loads[least_loaded] > 64 and longest_queue > 1.5 * loads[least_loaded]:
            engine = least_loaded
        else:
            engine = call.last_engine or engine_of_task.get(call.task, least_loaded)
        engine_of_task[call.task] = engine
        return engine

    return route


@dataclass(frozen=True, kw_only=True)
class RoutingResult:
    hit_share: float
    """Cached tokens, over those that one cache of endless size would have held."""
    total_imbalance: float
    """The busiest engine's calls over the mean, for the whole simulation."""
    median_imbalance: float
    """The busiest engine's running calls over the mean, at the median moment."""


class Simulation:
    def __init__(self, route):
        self.route = route
        self.rng = random.Random(0)
        self.engines = {url: SimulatedEngine() for url in ENGINES}
        self.global_loads = Counter(dict.fromkeys(ENGINES, 0))
        self.gateway_loads = [Counter(dict.fromkeys(ENGINES, 0)) for _ in range(GATEWAYS)]
        self.tasks_seen = set()
        self.hits = 0
        self.possible_hits = 0

    def episode(self, task, rollout, turns):
        """Yield the seconds that each of an episode's calls and tools takes."""
        loads = self.gateway_loads[rollout % GATEWAYS]
        blocks = [(task, PROMPT_TOKENS)]
        url = None
        for turn in range(turns):
            url = self.route(
                RoutedCall(task=task, last_engine=url, gateway_loads=loads, global_loads=self.global_loads)
            )
            length = PROMPT_TOKENS + turn * TURN_TOKENS
            hits = self.engines[url].prefill(blocks)
            self.hits += hits
            if turn > 0:
                self.possible_hits += length - TURN_TOKENS
            elif task in self.tasks_seen:
                self.possible_hits += PROMPT_TOKENS
            self.tasks_seen.add(task)

            loads[url] += 1
            self.global_loads[url] += 1
            prefill_seconds = (length - hits) / 20_000
            yield prefill_seconds + self.rng.lognormvariate(1, 0.7) * (1 + self.global_loads[url] / 64)
            loads[url] -= 1
            self.global_loads[url] -= 1

            blocks = [*blocks, ((task, rollout, turn), TURN_TOKENS)]
            yield self.rng.lognormvariate(0, 1)  # A tool runs.

    def episodes(self):
        for task in range(TASKS):
            typical_turns = self.rng.lognormvariate(2.7, 0.6)
            for rollout in range(GROUP_SIZE):
                turns = min(80, 1 + int(typical_turns * self.rng.lognormvariate(0, 0.4)))
                yield self.episode(f"task-{task}", rollout, turns)

    def run(self):
        waiting = list(self.episodes())[::-1]
        events = [(0.0, slot, waiting.pop()) for slot in range(SLOTS)]
        imbalances = []
        while waiting:  # The slots are full throughout.
            now, slot, episode = heapq.heappop(events)
            seconds = next(episode, None)
            if seconds is None:
                episode = waiting.pop()
                seconds = 0
                imbalances.append(imbalance(self.global_loads.values()))
            heapq.heappush(events, (now + seconds, slot, episode))
        return RoutingResult(
            hit_share=self.hits / self.possible_hits,
            total_imbalance=imbalance([engine.calls for engine in self.engines.values()]),
            median_imbalance=statistics.median(imbalances),
        )


def imbalance(loads):
    return max(loads) / statistics.mean(loads)


def main():
    report = Report(__doc__)
    routers = {
        "Longrein": longrein_router(),
        "SGLang's cache-aware rule": sglang_cache_aware(),
        "sticky hashing": sticky_hashing(),
        "round-robin": round_robin(),
    }
    results = {name: Simulation(route).run() for name, route in routers.items()}
    for name, result in results.items():
        report.note(
            f"{name}: {result.hit_share:.1%} of the possible hits. The busiest engine has "
            f"{result.total_imbalance:.2f} of the mean in all, and {result.median_imbalance:.2f} at the median moment."
        )
    longrein = results["Longrein"]
    report.at_least("cache hits, as a share of the best possible", longrein.hit_share, 0.9)
    report.at_most("the busiest engine's calls over the mean, in all", longrein.total_imbalance, 1.25)
    report.at_most("the busiest engine's calls over the mean, at the median moment", longrein.median_imbalance, 1.25)
    report.finish()


if __name__ == "__main__":
    main()
