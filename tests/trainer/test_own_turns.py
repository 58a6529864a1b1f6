from dataclasses import replace

import pytest

from longrein.trainer.objectives.experience import experience_of, groups_with
from longrein.types.episodes import Outcome
from longrein.types.errors import LongreinError
from tests.trainer.episodes import Call, as_loaded

TALK = [Call([0], [1, 2], policy="a"), Call([0, 1, 2], [3], policy="b"), Call([0, 1, 2, 3], [4], policy="a")]
ALONE = [Call([0], [5], policy="a")]
OUT_OF_TIME = [Call([0], [6], policy="a", delivered=False)]


def experience(policy, groups):
    played, members = as_loaded(groups)
    for name, episode in played.items():
        played[name] = replace(episode, outcome=episode.tree.outcome_for(policy, episode.outcome))
    return experience_of(played, groups_with(policy, played, members), policy=policy)


def test_a_policy_is_trained_on_its_own_turns_with_its_own_reward_or_else_the_episodes():
    outcome = Outcome(8, turn_rewards={0: 1, 1: 2}, policy_rewards={"b": 2.5})
    a, b = (experience(name, [[(TALK, outcome), (TALK, 0.0)]]) for name in "ab")
    assert (a.batch.targets.tokens.tolist(), a.rewards.tokens.tolist()) == ([1, 2, 4] * 2, [0, 3, 5, 0, 0, 0])
    assert (b.batch.targets.tokens.tolist(), b.rewards.tokens.tolist()) == ([3, 3], [2.5, 0])
    assert (a.rewards.totals.tolist(), b.rewards.totals.tolist()) == ([8, 0], [2.5, 0])


def test_an_episode_without_a_policy_is_no_part_of_its_baseline():
    groups = [[(TALK, 1.0), (ALONE, 100.0), (TALK, 2.0)], [(TALK, 3.0), (ALONE, 4.0)]]
    assert experience("b", groups).rewards.totals.tolist() == [1, 2]
    assert experience("a", groups).rewards.totals.tolist() == [1, 100, 2, 3, 4]


def test_with_one_policy_an_episode_that_has_no_turn_to_train_stays_in_the_baseline():
    trained = experience(None, [[(ALONE, 1.0), (OUT_OF_TIME, 0.0)]])
    assert trained.rewards.totals.tolist() == [1, 0]
    assert trained.batch.targets.tokens.tolist() == [5]


def test_a_step_that_has_no_turn_to_train_is_refused():
    with pytest.raises(LongreinError, match="check the harness's time-outs"):
        experience(None, [[(OUT_OF_TIME, 1.0), (OUT_OF_TIME, 0.0)]])
