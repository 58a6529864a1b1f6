"""Rewards that come from outside: which are trained, with which others, and on which tokens."""

import asyncio
from functools import partial

import pytest

from longrein.rollout.config import OnlineConfig, RolloutConfig
from longrein.rollout.online import OnlineGroupSource, with_run_settings
from longrein.rollout.task_order import SamplerState
from longrein.trainer.config import TrainerConfig
from longrein.trainer.objectives.experience import experience_of, load_episodes
from longrein.trajectories.reader import Trajectories
from longrein.types.episodes import SampleRef
from longrein.types.versions import Version
from longrein.weights.store import WeightStore
from tests.support.gateway import assistant, gateway_rig, until, user

START = SamplerState()
CONFIG = RolloutConfig(group_size=2, groups_per_step=2, temperature=0.7, max_tokens=50)


@pytest.fixture
async def rig(chatml, tmp_path):
    async with gateway_rig(chatml, tmp_path / "run", adjust_settings=partial(with_run_settings, CONFIG)) as rig:
        yield rig


async def start(rig, parents=(None,), expire_after=60, position=START):
    (store := WeightStore(rig.run.weights)).folder.mkdir(parents=True, exist_ok=True)
    for number, parent in enumerate(parents):
        store.add(Version("policy", number, parent, "", 0 if parent is None else store.version(parent).step + 1))
    stream = OnlineGroupSource(rig.gateway.episodes, [store], CONFIG, OnlineConfig(expire_after=expire_after), position)
    await stream.batch_ended(store.version(len(parents) - 1))
    return stream


async def scored(rig, reward, **settings):
    episode = await rig.open(**settings)
    await rig.chat(episode, [user("Go.")], temperature=0, top_k=3)
    assert (await rig.request("POST", f"/episodes/{episode['id']}/finish", {"reward": reward}))[0] == 200
    return episode


def rewards(batch):
    return [[sample.reward for sample in group] for group in batch]


async def test_a_group_is_compared_within_itself_and_the_rest_with_each_other(rig):
    stream = await start(rig)
    for reward, group in ((1, "a"), (2, None), (3, "short"), (4, "a"), (5, None), (6, None)):
        await scored(rig, reward, group=group)
    await scored(rig, 7, evaluation=True)
    assert rewards(await stream.next_batch()) == [[1, 4], [2, 5]]
    assert {exchange.params["temperature"] for exchange in rig.engine.log[:6]} == {0.7}
    for reward in (8, 9, 10):
        await scored(rig, reward)
    assert rewards(await stream.next_batch()) == [[6, 8, 9, 10]]


async def test_a_group_that_stays_short_is_trained_in_the_end(rig):
    stream = await start(rig, expire_after=0.3)
    for reward in range(4):
        await scored(rig, reward, group=f"g{reward}")
    assert rewards(await stream.next_batch()) == [[0, 1, 2, 3]]


async def test_tokens_that_are_too_old_or_rolled_back_are_left_out_and_counted(rig):
    stream = await start(rig, parents=(None, 0, 1, 1))  # A resume has rolled version 2 back.
    for version in (0, 1, 1, 2, 3, 3):
        rig.engine.version = version
        await scored(rig, version)
    assert rewards(await stream.next_batch()) == [[1, 1, 3, 3]]
    assert stream.take_metrics() == {"train/dropped_stale": 2, "train/dropped_untrainable": 0}


async def test_a_completions_reward_trains_that_turn_and_the_episodes_trains_the_others(rig):
    stream = await start(rig)
    episode = await rig.open()
    messages = []
    ids = []
    rig.replies += ["a", "bb", "ccc", "dddd"]
    for _ in range(4):
        messages.append(user("Go."))
        _, reply = await rig.chat(episode, messages)
        messages.append(assistant(reply["choices"][0]["message"]["content"]))
        ids.append(reply["id"])
    for turn, reward in ((1, 1), (1, 1), (3, 2)):
        assert (await rig.request("POST", f"/completions/{ids[turn]}/reward", {"reward": reward}))[0] == 200
    assert (await rig.request("POST", f"/completions/{ids[1]}/reward", {"reward": 5}))[0] == 409
    assert (await rig.request("POST", f"/completions/{ids[0]}/reward", {"reward": 5}, episode["api_key"]))[0] == 401
    assert (await rig.request("POST", "/completions/chatcmpl-0/reward", {"reward": 5}))[0] == 404
    await rig.request("POST", f"/episodes/{episode['id']}/finish", {"reward": 9, "turn_rewards": {"2": 4}})
    [group] = await stream.next_batch()
    assert [sample.ref for sample in group] == [SampleRef(episode["id"], turn) for turn in (1, 3, 2, "rest")]
    with Trajectories.in_folder(rig.run.trajectories) as stored:
        groups = [tuple(sample.ref for sample in group)]
        advantages = TrainerConfig.model_validate({}).advantage.per_token(
            experience_of(load_episodes(stored, groups), groups).rewards
        )
    lengths = [len(exchange.output) for exchange in rig.engine.log]
    by_turn = (5, -3, 0, -2)  # The targets are in the order of the members.
    assert advantages.tolist() == [by_turn[turn] for turn in (1, 3, 2, 0) for _ in range(lengths[turn])]


@pytest.mark.parametrize("closed", [False, True])
async def test_an_episode_that_is_never_scored_expires_and_one_that_waits_for_the_model_does_not(rig, closed):
    idle = await rig.open()
    busy = await rig.open()
    await rig.request("POST", f"/episodes/{idle['id']}/close") if closed else None
    rig.engine.before_token = lambda _: asyncio.Future()
    calling = asyncio.create_task(rig.chat(busy, [user("Go.")]))
    await until(lambda: rig.engine.running)
    expiring = asyncio.create_task(rig.gateway.episodes.expire(0.2))
    await until(lambda: idle["id"] not in {*rig.gateway.episodes.live, *rig.gateway.episodes.closed})
    await asyncio.sleep(0.4)
    assert [(await rig.read(episode))["status"] for episode in (idle, busy)] == ["expired", "open"]
    assert (await rig.chat(idle, [user("Go.")]))[0] == 401
    assert (await rig.request("POST", f"/episodes/{idle['id']}/finish", {"reward": 1}))[0] == 409
    for task in (calling, expiring):
        task.cancel()


async def test_a_completions_reward_leaves_the_next_call_alone_and_a_group_waits_for_its_episodes(rig):
    stream = await start(rig)
    release = asyncio.Event()
    for episode in (await rig.open(group="g"), await rig.open(group="g")):
        ids = [(await rig.chat(episode, [user(text)]))[1]["id"] for text in "ab"]
        release.clear()
        rig.engine.before_token = lambda _: release.wait()
        calling = asyncio.create_task(rig.chat(episode, [user("c")]))
        await until(lambda: rig.engine.running)
        for name in ids:
            await rig.request("POST", f"/completions/{name}/reward", {"reward": 1})
        release.set()
        assert (await calling)[0] == 200
    [group] = await stream.next_batch()
    assert len({sample.ref.episode for sample in group}) == 2


async def test_a_restart_trains_each_reward_that_the_checkpoint_had_not(chatml, tmp_path):
    async with gateway_rig(chatml, tmp_path, adjust_settings=partial(with_run_settings, CONFIG)) as rig:
        stream = await start(rig)
        for reward, group in ((1, None), (2, "late"), (3, None), (4, None), (5, None), (6, None)):
            await scored(rig, reward, group=group)
        assert rewards(await stream.next_batch()) == [[1, 3, 4, 5]]
        checkpoint = stream.position
        for reward in (7, 8, 9):
            await scored(rig, reward)
        assert rewards(await stream.next_batch()) == [[6, 7, 8, 9]]  # This step is rolled back.
        reply = (await rig.chat(await rig.open(), [user("Go.")]))[1]
        await rig.request("POST", f"/completions/{reply['id']}/reward", {"reward": 10})
    async with gateway_rig(chatml, tmp_path, adjust_settings=partial(with_run_settings, CONFIG)) as rig:
        stream = await start(rig, position=checkpoint)
        assert stream.position == checkpoint and stream.needed_since() == 0
        assert rewards(await stream.next_batch()) == [[6, 7, 8, 9]]
        for reward, group in ((11, "late"), (12, None)):
            await scored(rig, reward, group=group)
        assert rewards(await stream.next_batch()) == [[2, 11], [10, 12]]
