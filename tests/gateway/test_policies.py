import pytest

import longrein
from tests.support.gateway import assert_trained_is_sampled, gateway_rig, user


@pytest.fixture
async def pair(chatml, tmp_path):
    policies = {"writer": chatml, "critic": chatml, "guest": "openai/other"}
    async with gateway_rig(chatml, tmp_path / "run", policies=policies) as running:
        yield running


async def test_one_policys_reply_is_only_text_to_the_other(pair):
    episode = await pair.open()
    messages = [user("Go.")]
    letters = [token for letter in "hello" for token in pair.encode(letter)]  # Not how the tokenizer splits it.
    pair.replies += [[*letters, *pair.policy.model.stop_ids[:1]], "no", "yes"]
    for name in ("writer", "critic", "policy"):
        status, answer = await pair.chat(episode, messages, model=name)
        assert (status, answer["model"]) == (200, name.replace("policy", "writer"))
        messages += [answer["choices"][0]["message"], user("And?")]
    first, criticised, last = pair.engine.log
    assert last.prompt[len(first.prompt) :][:5] == letters
    assert criticised.prompt == pair.encode(pair.decode(criticised.prompt))
    sequences = (await pair.read(episode))["sequences"]
    for name, exchanges in {"writer": [first, last], "critic": [criticised]}.items():
        assert_trained_is_sampled([sequence for sequence in sequences if sequence["policy"] == name], exchanges)


async def test_an_unknown_model_is_refused_unless_a_rule_makes_it_a_side_call(pair):
    episode = await pair.open(side_calls=[{"model": "^small$"}])
    status, answer = await pair.chat(episode, [user("Go.")], model="critik")
    assert (status, answer["error"]["code"]) == (404, "model_not_found")
    assert "Did you mean 'critic'?" in answer["error"]["message"]
    assert (await pair.chat(episode, [user("Go.")], model="small"))[0] == 200
    assert [(turn["policy"], turn["side"]) for turn in await pair.turns(episode)] == [("writer", True)]
    assert [model.id async for model in pair.client(episode).models.list()] == ["writer", "critic", "guest"]


async def test_a_hosted_policys_turns_carry_its_name(pair, hosted):
    episode = await pair.open()
    hosted.replies.append("From afar.")
    answer = (await pair.chat(episode, [user("Go.")], model="guest"))[1]["choices"][0]["message"]
    await pair.chat(episode, [user("Go."), answer, user("And?")], model="critic")
    assert [turn["policy"] for turn in await pair.turns(episode)] == ["guest", "critic"]
    assert "From afar." in pair.decode(pair.engine.log[0].prompt)


async def test_a_policys_reward_is_stored_and_a_misspelt_name_loses_nothing(pair):
    with pytest.raises(longrein.LongreinError, match="Did you mean 'critic'"):
        async with longrein.Episode(pair.url, admin_key=pair.run.admin_key()) as episode:
            episode.reward = 1
            episode.policy_rewards = {"critik": 0.5}
    route = f"/episodes/{episode.id}/finish"
    outcome = {"reward": 1.0, "policy_rewards": {"critic": 0.5}}
    assert (await pair.request("POST", route, outcome | {"policy_rewards": {"policy": 1}}))[0] == 400
    assert (await pair.request("POST", route, outcome))[0] == 200
    assert (await pair.read({"id": episode.id})).items() >= outcome.items()


async def test_a_hosted_policy_estimates_tokens_and_has_no_logprobs(pair, hosted):
    episode = await pair.open()
    request = {"model": "guest", "messages": [user("word " * 800)]}
    _, counted = await pair.request("POST", "/v1/messages/count_tokens", request, episode["api_key"])
    assert 1000 <= counted["input_tokens"] <= 1020  # A quarter of its 4,000 bytes, and a little for the markup.
    _, answer = await pair.chat(episode, [user("Go.")], model="guest", logprobs=True)
    assert answer["choices"][0]["logprobs"] == {"content": []}
    request = {"model": "guest", "prompt": "Go."}
    status, answer = await pair.request("POST", "/v1/completions", request, episode["api_key"])
    assert (status, answer["error"]["message"]) == (400, "A hosted model takes only messages.")
