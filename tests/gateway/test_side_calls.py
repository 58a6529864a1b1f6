import pytest

from tests.support.clients import FOUR
from tests.support.gateway import assert_trained_is_sampled, assistant, gateway_rig, user


@pytest.mark.parametrize(
    "rule", [{"system": "(?i)TITLE"}, {"last": "^Name it"}, {"model": "^small$", "header": "^x-kind: title$"}]
)
async def test_a_side_call_is_stored_and_not_trained(rig, rule):
    episode = await rig.open(side_calls=[rule])
    client = rig.client(episode).chat.completions
    messages = [{"role": "system", "content": "Write a title."}]
    await client.create(model="small", messages=[*messages, user("Name it.")], extra_headers={"X-Kind": "title"})
    await client.create(model="small", messages=[user("Do it.")])
    record = await rig.read(episode)
    assert [turn["side"] for turn in record["turns"]] == [True, False]
    assert_trained_is_sampled(record["sequences"], rig.engine.log[1:])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", FOUR)
async def test_a_side_model_answers_in_the_callers_protocol(qwen_rig, hosted, kind, stream):
    episode = await qwen_rig.open(side_calls=[{"last": "title"}], side_model="openai/other")
    hosted.replies.append('A title.\n<tool_call>\n{"name": "run", "arguments": {"command": "ls"}}\n</tool_call>')
    client = kind(episode, stream)
    client.user("Write a title.")
    reply = await client.ask()
    assert (reply.text, reply.calls[0][1:]) == ("A title.", ("run", {"command": "ls"}))
    assert "Write a title." in hosted.decode(hosted.engine.log[0].prompt) and not qwen_rig.engine.log
    record = await qwen_rig.read(episode)
    assert [(turn["policy"], turn["side"]) for turn in record["turns"]] == [("openai/other", True)] and not record[
        "sequences"
    ]


async def test_a_side_model_that_fails_is_a_fault(rig, hosted):
    episode = await rig.open(side_calls=[{"last": ""}], side_model="openai/other")
    hosted.engine.script = lambda _: []
    assert (await rig.chat(episode, [user("Go.")]))[0] == 502
    assert "The hosted model openai/other failed" in (await rig.read(episode))["fault"]


@pytest.mark.parametrize("settings", [{"side_calls": [{"last": "("}]}, {"side_calls": [{}]}, {"side_model": "x"}])
async def test_a_bad_rule_is_refused(rig, settings):
    assert (await rig.request("POST", "/episodes", settings))[0] == 400


@pytest.mark.parametrize("history", ["sent", "sampled"])
async def test_a_side_models_reply_is_only_text_to_the_policy(chatml, tmp_path, hosted, history):
    hosted.replies.append("From afar.")
    async with gateway_rig(chatml, tmp_path / "run", history=history) as rig:
        episode = await rig.open(side_calls=[{"last": "title"}], side_model="openai/other")
        await rig.chat(episode, [user("Go.")])
        messages = [user("Go."), assistant("hello"), user("Write a title.")]
        _, answer = await rig.chat(episode, messages)
        status, _ = await rig.chat(episode, [*messages, answer["choices"][0]["message"], user("And?")])
        assert status == 200 and "From afar." in rig.decode(rig.engine.log[-1].prompt)
        assert_trained_is_sampled((await rig.read(episode))["sequences"], rig.engine.log)
        _, side_turn = await rig.request("GET", f"/episodes/{episode['id']}/turns/1")
    assert side_turn == {"messages": [*messages, assistant("From afar.")], "tokens": []}
