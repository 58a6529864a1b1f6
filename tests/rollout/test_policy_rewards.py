from contextlib import suppress

import openai
import pytest

from longrein import LongreinError, Score
from longrein.rollout.agents import FunctionAgent
from longrein.rollout.config import RolloutConfig
from longrein.rollout.groups import ScoredSample, rewards_differ
from longrein.rollout.worker import LocalEpisodeWorker
from longrein.tasks.task import Task
from longrein.tasks.verifiers import FunctionVerifier, Rubric, RubricItem
from longrein.types.episodes import EpisodeSettings, Outcome, SampleRef
from tests.support.gateway import gateway_rig, user


@pytest.fixture
async def run_episode(chatml, tmp_path):
    async with gateway_rig(chatml, tmp_path / "run", policies={"a": chatml, "b": chatml}) as rig:

        async def run(models, result=None, verifier=None, ignored=()):
            async def agent(task, base_url):
                client = openai.AsyncOpenAI(base_url=base_url, api_key="any")
                for model in models:
                    with suppress(*ignored):
                        await client.chat.completions.create(model=model, messages=[user("Go.")])
                return result

            client = rig.admin
            worker = LocalEpisodeWorker(RolloutConfig(), FunctionAgent(agent), client)
            async with worker.attempt(Task("t", "Go.", verifier), EpisodeSettings()) as attempt:
                assert await attempt.prepare()
                await attempt.run()
                return (await attempt.grade()).outcome

        yield run


async def test_a_policys_reward_takes_in_what_is_placed_on_its_own_turns(run_episode):
    outcome = await run_episode("aba", Score(1, turn_rewards={0: 2, 1: 4, 2: 8}, policy_rewards={"a": 16}))
    assert (outcome.reward, outcome.policy_rewards) == (15, {"a": 26})


async def test_a_rubrics_item_counts_for_a_policy_with_its_common_reward_if_it_has_no_other(run_episode):
    per_policy = FunctionVerifier(
        "own", lambda attempt: Score(0, policy_rewards={"b": attempt.policies.count("b")}), 30
    )
    outcome = await run_episode(
        "abb",
        verifier=Rubric(
            [
                RubricItem(name="own", weight=3, verifier=per_policy),
                RubricItem(name="common", weight=1, verifier=FunctionVerifier("", lambda _: 1, 30)),
            ]
        ),
    )
    assert (outcome.reward, outcome.policy_rewards) == (1 / 4, {"b": (3 * 2 + 1) / 4})


async def test_a_misspelt_name_is_never_a_reward(run_episode):
    outcome = await run_episode(["a", "bb"], 1)
    assert outcome.reward is None and "'bb' is none of this run's policies" in outcome.fault
    assert (await run_episode(["a", "bb"], 1, ignored=[openai.NotFoundError])).reward == 1
    with pytest.raises(LongreinError, match="policy_rewards has 'bb'"):
        await run_episode("ab", Score(policy_rewards={"bb": 1}))


def test_a_group_has_a_signal_if_any_policys_rewards_differ():
    def group(*policy_rewards):
        outcomes = [Outcome(reward=1.0, policy_rewards=rewards) for rewards in policy_rewards]
        return [ScoredSample(ref=SampleRef(""), outcome=outcome) for outcome in outcomes]

    assert rewards_differ(group({"a": 0}, {})) and not rewards_differ(group({"a": 1}, {}))
