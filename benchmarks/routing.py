"""Prefix-cache hits and load across simulated engines, with our routing and with round-robin."""

import heapq
import itertools
import random
import statistics
from collections import Counter, OrderedDict

from benchmarks.support.report import Report
from longrein.engines.routing import choose

ENGINES, GATEWAYS = [f"http://10.0.0.{n}:30000" for n in range(8)], 4
TASKS, GROUP, SLOTS = 600, 8, 512
PROMPT, TURN = 4000, 600
"""Tokens. A task's rollouts share the prompt, and each turn adds a reply and a tool's output."""
CACHE = 1_500_000
"""Tokens on each engine."""


class Engine:
    def __init__(self):
        self.blocks, self.size, self.running, self.calls = OrderedDict(), 0, 0, 0

    def prefill(self, blocks):
        """The tokens that were cached. The least recently used go first, and leaves before their roots."""
        hits = sum(size for _, size in itertools.takewhile(lambda block: block[0] in self.blocks, blocks))
        for key, size in reversed(blocks):
            self.size += size - self.blocks.pop(key, 0)
            self.blocks[key] = size
        while self.size > CACHE:
            self.size -= self.blocks.popitem(last=False)[1]
        return hits


def round_robin():
    engines = itertools.cycle(ENGINES)
    return lambda loads, task, home: next(engines)


def simulate(route):
    """Hits over those of one endless cache; the busiest engine over the mean, in all and at a typical moment."""
    rng, engines = random.Random(0), {url: Engine() for url in ENGINES}
    loads = [Counter(dict.fromkeys(ENGINES, 0)) for _ in range(GATEWAYS)]  # Each gateway knows only its own calls.
    totals, moments, tasks_seen = Counter(), [], set()

    def episode(task, member, turns, gateway):
        blocks, home = [(task, PROMPT)], None
        for turn in range(turns):
            home = route(loads[gateway], task, home)
            engine, length = engines[home], PROMPT + turn * TURN
            hits = engine.prefill(blocks)
            totals["hits"] += hits
            totals["best"] += length - TURN if turn else PROMPT * (task in tasks_seen)
            tasks_seen.add(task)
            loads[gateway][home] += 1
            engine.running, engine.calls = engine.running + 1, engine.calls + 1
            yield (length - hits) / 20_000 + rng.lognormvariate(1, 0.7) * (1 + engine.running / 64)
            loads[gateway][home] -= 1
            engine.running -= 1
            blocks = [*blocks, ((task, member, turn), TURN)]
            yield rng.lognormvariate(0, 1)  # A tool runs.

    def episodes():
        for task in range(TASKS):
            typical = rng.lognormvariate(2.7, 0.6)
            for member in range(GROUP):
                turns = min(80, 1 + int(typical * rng.lognormvariate(0, 0.4)))
                yield episode(f"task-{task}", member, turns, member % GATEWAYS)

    waiting = list(episodes())[::-1]
    events = [(0.0, slot, waiting.pop()) for slot in range(SLOTS)]
    while waiting:  # The slots are full throughout.
        now, slot, playing = heapq.heappop(events)
        if (seconds := next(playing, None)) is None:
            playing, seconds = waiting.pop(), 0
            running = [engine.running for engine in engines.values()]
            moments.append(max(running) / statistics.mean(running))
        heapq.heappush(events, (now + seconds, slot, playing))
    calls = [engine.calls for engine in engines.values()]
    return totals["hits"] / totals["best"], max(calls) / statistics.mean(calls), statistics.median(moments)


def main():
    report = Report(__doc__)
    hits, calls, moment = simulate(round_robin())
    report.note(f"Round-robin: {hits:.1%} of the hits; the busiest has {calls:.2f} in all, {moment:.2f} at a moment.")
    hits, calls, moment = simulate(choose)
    report.at_least("cache hits, as a share of the best possible", hits, 0.9)
    report.at_most("the busiest engine's calls over the mean, in all", calls, 1.25)
    report.at_most("the busiest engine's calls over the mean, at the median moment", moment, 1.25)
    report.finish()


if __name__ == "__main__":
    main()
