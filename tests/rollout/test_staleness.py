import itertools
import random

import msgspec
import pytest

from longrein import Sampler, Task
from longrein.rollout.staleness import StalenessWindow
from longrein.rollout.task_order import SamplerState, TaskOrder
from longrein.tasks.samplers import Shuffle


@pytest.mark.parametrize("bound", [0, 1, 3])
@pytest.mark.parametrize("seed", range(20))
def test_no_group_is_trained_late_or_lost_whatever_the_timing(bound, seed):
    rng = random.Random(seed)
    group_ids = itertools.count()
    window = StalenessWindow(batch=3, max_staleness=bound, step=0, last_step=12)
    born = {}
    running = []
    staleness = []
    taken = 0
    for _ in range(20_000):
        event = rng.choice(["admit", "admit", "end", "train", "update"])
        if event == "admit" and window.has_room:
            running.append(group_id := next(group_ids))
            born[group_id] = window.sampling_step
            window.admit(group_id)
        elif event == "end" and running:
            group_id = running.pop(rng.randrange(len(running)))
            window.discard(group_id) if rng.random() < 0.1 else window.complete(group_id, group_id + 1)
        elif event == "update":
            window.sampling_step = taken
        elif event == "train" and window.sampling_step == taken and (batch := window.take()):
            staleness += [taken - born[group_id] for group_id in batch]
            taken += 1
    assert (taken, len(staleness), running) == (12, 36, [])
    assert min(bound, 1) <= max(staleness) <= bound


@pytest.mark.parametrize("seed", range(20))
def test_dropping_never_holds_a_step_and_never_trains_a_late_group(seed):
    rng = random.Random(seed)
    group_ids = itertools.count()
    window = StalenessWindow(batch=3, max_staleness=2, step=0, last_step=30, waits=False)
    born = {}
    running = set()
    ready = set()
    dropped = 0
    for taken in range(30):
        while len(ready) < 3:
            while window.has_room:
                running.add(group_id := next(group_ids))
                born[group_id] = window.sampling_step
                window.admit(group_id)
            ready.add(group_id := rng.choice(sorted(running)))
            running.remove(group_id)
            window.complete(group_id, group_id + 1)
        assert window.take().keys() == ready and max(taken - born[group_id] for group_id in ready) <= 2
        late = {group_id for group_id in running if taken + 1 - born[group_id] > 2}
        assert set(window.overdue()) == late
        for group_id in late:
            window.discard(group_id)
        running = running - late
        ready = set()
        dropped = dropped + len(late)
        window.sampling_step = taken + 1
    assert dropped and not window.has_room


def test_a_resumed_order_issues_what_was_not_trained_and_then_goes_on():
    tasks = [Task(name, name) for name in "abcdefg"]
    order = TaskOrder(tasks, Shuffle(), 0, SamplerState())
    issued = [order.issue()[1] for _ in range(5)]
    for group_id in (0, 1, 3):
        order.settle(group_id)
    resumed = TaskOrder(tasks, Shuffle(), 0, order.position)
    again = [resumed.issue()[1] for _ in range(4)]
    assert again[:2] == [issued[2], issued[4]]
    assert sorted(task.id for task in issued + again[2:]) == list("abcdefg")


def test_a_curriculum_is_one_class_and_its_state_survives_a_resume():
    class EasyFirst(Sampler):
        def next(self, tasks, state):
            return tasks[state.get("level", 0)]

        def observe(self, task, rewards, state):
            state["level"] = state.get("level", 0) + (min(rewards) == 1)

    order = TaskOrder(tasks := [Task(name, name) for name in "abc"], EasyFirst(), 0, SamplerState())
    for rewards in ([0, 1], [1, 1]):
        order.settle(order.issue()[0], rewards)
    stored = msgspec.json.decode(msgspec.json.encode(order.position), type=SamplerState)
    assert TaskOrder(tasks, EasyFirst(), 0, stored).issue()[1].id == "b"
