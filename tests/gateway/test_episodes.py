import asyncio

import numpy as np
import openai
import pytest

from tests.support.gateway import assert_trained_is_sampled, assistant, gateway_rig, until, user


async def test_an_episode_takes_one_reward_and_then_its_key_is_dead(rig):
    episode = await rig.open()
    await rig.chat(episode, [user("hi")])
    finish = f"/episodes/{episode['id']}/finish"
    outcome = {"reward": 0.5, "turn_rewards": {"0": 1}, "metrics": {"tests": 3}}
    assert (await rig.request("POST", finish, outcome))[0] == 200
    assert (await rig.request("POST", finish, outcome))[0] == 200
    assert (await rig.request("POST", finish, {"reward": 1}))[0] == 409
    assert (await rig.chat(episode, [user("hi")]))[0] == 401
    record = await rig.read(episode)
    assert (record["status"], record["reward"], record["metrics"]) == ("finished", 0.5, {"tests": 3})
    assert not rig.gateway.episodes.live


@pytest.mark.parametrize("body", [{}, {"reward": "high"}, {"reward": 1, "turn_rewards": {"4": 1}}, {"rewrad": 1}])
async def test_a_bad_outcome_leaves_the_episode_open(rig, body):
    episode = await rig.open()
    assert (await rig.request("POST", f"/episodes/{episode['id']}/finish", body))[0] == 400
    assert (await rig.read(episode))["status"] == "open"


async def test_an_episodes_key_can_only_call_the_model(rig):
    episode = await rig.open()
    episode_route = f"/episodes/{episode['id']}"
    for method, route in [
        ("POST", "/episodes"),
        ("GET", episode_route),
        ("POST", f"{episode_route}/finish"),
        ("POST", f"{episode_route}/close"),
    ]:
        assert (await rig.request(method, route, {"reward": 1}, episode["api_key"]))[0] == 401
    assert (await rig.chat({"api_key": "any"}, [user("hi")]))[0] == 401
    assert [model.id async for model in rig.client(episode).models.list()] == [rig.policy.name]


async def test_the_key_can_be_in_the_url(rig):
    episode = await rig.open()
    client = openai.AsyncOpenAI(base_url=f"{rig.url}/e/{episode['api_key']}/v1", api_key="unused")
    await client.chat.completions.create(model="x", messages=[user("hi")])
    assert len((await rig.read(episode))["turns"]) == 1


async def test_calls_with_any_key_join_the_conversation_that_they_continue(chatml, tmp_path):
    async with gateway_rig(chatml, tmp_path, any_key=True) as rig:
        create = rig.client({"base_url": f"{rig.url}/v1", "api_key": "x"}).chat.completions.with_raw_response.create
        rig.replies += ["one", "two"]
        conversations = [[user("hi")], [user("hi")], *([user("hi"), assistant(r), user("so")] for r in rig.replies)]
        ids = [(await create(model="x", messages=m)).headers["x-longrein-episode"] for m in conversations]
        assert ids[0] == ids[2] != ids[1] == ids[3]


async def test_the_runs_temperature_replaces_the_harnesss_sampling(rig):
    episode = await rig.open(temperature=0.7, max_tokens=9)
    await rig.chat(episode, [user("hi")], temperature=0, top_p=0.5, max_tokens=64_000)
    params = rig.engine.log[0].params
    assert (params["temperature"], params["top_p"], params["top_k"], params["max_new_tokens"]) == (0.7, 1, -1, 9)


@pytest.mark.parametrize(("settings", "fields"), [({}, {"temperature": 0}), ({"evaluation": True}, {})])
async def test_greedy_turns_and_evaluations_are_not_trained(rig, settings, fields):
    episode = await rig.open(**settings)
    await rig.chat(episode, [user("hi")], **fields)
    [sequence] = (await rig.read(episode))["sequences"]
    assert not any(sequence["loss_mask"])


async def test_each_token_keeps_the_version_that_sampled_it(rig):
    async def update(exchange):
        rig.engine.version += len(exchange.output) == 2

    rig.engine.before_token, episode = update, await rig.open()
    rig.replies.append("zzzz")
    await rig.chat(episode, [user("hi")])
    [sequence] = (await rig.read(episode))["sequences"]
    assert sequence["versions"][-5:] == [0, 0, 1, 1, 1]
    assert_trained_is_sampled([sequence], rig.engine.log)


async def test_a_version_that_goes_down_fails_the_episode(rig):
    episode = await rig.open()
    rig.engine.version = 3
    await rig.chat(episode, [user("hi")])
    rig.engine.version = 2
    assert (await rig.chat(episode, [user("again")]))[0] == 502
    record = await rig.read(episode)
    assert record["status"] == "failed" and "went down" in record["fault"]
    assert (await rig.request("POST", f"/episodes/{episode['id']}/finish", {"reward": 0}))[0] == 409


async def test_closing_an_episode_aborts_its_generation(rig):
    rig.engine.before_token, episode = lambda _: asyncio.sleep(600), await rig.open()
    call = asyncio.create_task(rig.chat(episode, [user("hi")]))
    await until(lambda: rig.engine.running)
    await rig.request("POST", f"/episodes/{episode['id']}/close")
    assert (await call)[0] == 401
    await until(lambda: not rig.engine.running)


async def test_a_turn_is_committed_before_its_reply_ends(rig):
    add_turn = rig.gateway.episodes.writer.add_turn
    committed = []

    async def slow_disk(turn):
        await asyncio.sleep(0.2)
        await add_turn(turn)
        committed.append(turn)

    rig.gateway.episodes.writer.add_turn = slow_disk
    create = rig.client(await rig.open()).chat.completions.create
    await create(model="x", messages=[user("hi")])
    assert len(committed) == 1
    async for chunk in await create(model="x", messages=[user("hi")], stream=True):
        assert len(committed) == 2 or chunk.choices[0].finish_reason is None


async def test_a_restarted_gateway_continues_its_open_episodes(chatml, tmp_path):
    async with gateway_rig(chatml, tmp_path) as first:
        episode = await first.open()
        first.replies.append([*first.encode("hel"), *first.encode("lo"), *first.encode("<|im_end|>")])
        await first.chat(episode, [user("hi")])
    async with gateway_rig(chatml, tmp_path) as second:
        await second.chat(episode, [user("hi"), assistant("hello"), user("more")])
        [sequence] = (await second.read(episode))["sequences"]
    assert_trained_is_sampled([sequence], first.engine.log + second.engine.log)


async def test_a_long_conversation_is_stored_as_it_was_sent_and_its_ids_are_held_once(rig):
    episode = await rig.open()
    messages = []
    for _ in range(3):
        messages.append(user("1 2 3 4 5 6 7 8 9 " * 1000))
        await rig.chat(episode, messages)
        messages.append(assistant("hello"))
    assert len(rig.engine.log[-1].prompt) > 2**14
    assert_trained_is_sampled((await rig.read(episode))["sequences"], rig.engine.log)
    live = rig.gateway.episodes.live[episode["id"]]
    asked = live.session(rig.policy).history.find(live.tree.conversation(live.tree.turns[-1]))
    for piece in asked.prompt.pieces():
        assert any(np.shares_memory(piece.ids, turn.run) for turn in live.tree.turns)
