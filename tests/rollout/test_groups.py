"""Which samples are compared with each other, when their episodes were run elsewhere or earlier."""

from longrein.rollout.groups import GroupBuilder, ScoredSample
from longrein.types.episodes import Outcome, SampleRef


def builder_with(*samples):
    """Each sample is (group, task). Its reward, its episode and the time of its reward are its place in the list."""
    builder = GroupBuilder(group_size=3)
    for number, (group, task) in enumerate(samples):
        sample = ScoredSample(ref=SampleRef(str(number)), outcome=Outcome(reward=number))
        builder.add(sample, group=group, task=task, rewarded_at=number)
    return builder


def rewards(groups):
    return [[sample.reward for sample in group] for group in groups]


def test_replay_keeps_named_groups_whole_and_cuts_the_rest_by_task():
    builder = builder_with(*[("a", "t")] * 4, *[(None, "t")] * 5, (None, "a"), ("alone", "t"), (None, "u"), (None, "u"))
    assert rewards(builder.take_all()) == [[0, 1, 2, 3], [4, 5, 6], [7, 8], [11, 12]]
    assert builder.take_all() == []


def test_a_batch_waits_for_a_short_group_until_it_is_overdue():
    builder = builder_with(("short", None), ("short", None), ("alone", None), (None, None))
    assert builder.count_ready(overdue_before=0) == 0
    assert builder.take_batch(4, overdue_before=2) is None
    assert rewards(builder.take_batch(4, overdue_before=3)) == [[0, 1], [3, 2]]


def test_a_batch_takes_no_more_groups_than_it_needs_and_never_one_sample_alone():
    builder = builder_with(*[("a", None)] * 3, *[("b", None)] * 3, *[(None, None)] * 3)
    assert rewards(builder.take_batch(2, overdue_before=0)) == [[0, 1, 2]]
    assert rewards(builder.take_batch(4, overdue_before=0)) == [[3, 4, 5], [6, 7]]
