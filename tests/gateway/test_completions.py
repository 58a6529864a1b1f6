import pytest

from tests.support.gateway import assert_trained_is_sampled

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of this whole route.


async def test_a_text_prompt_that_continues_a_reply_keeps_its_sampled_ids(rig):
    episode = await rig.open()
    prompt = "<|im_start|>the"
    create = rig.client(episode).completions.create
    for stream in (False, True, False):
        rig.replies.append([i for letter in " world" for i in rig.encode(letter)])
        answer = await create(model="x", prompt=prompt, max_tokens=6, logprobs=1, stream=stream)
        choices = [chunk.choices[0] async for chunk in answer] if stream else answer.choices
        assert "".join(choice.text for choice in choices) == " world" and choices[-1].finish_reason == "length"
        logprobs = [logprob for choice in choices for logprob in choice.logprobs.token_logprobs]
        assert logprobs == [sampled.logprob for sampled in rig.engine.log[-1].output]
        assert rig.decode(rig.engine.log[-1].prompt) == prompt
        prompt += " world, then"
    [sequence] = (await rig.read(episode))["sequences"]
    assert sequence["token_ids"][0] == rig.encode("<|im_start|>")[0]
    assert_trained_is_sampled([sequence], rig.engine.log)


@pytest.mark.parametrize("prompt", [[5, 6, 7], [[5, 6, 7]]])
async def test_ids_go_to_the_engine_as_they_are(rig, prompt):
    await rig.client(await rig.open()).completions.create(model="x", prompt=prompt)
    assert rig.engine.log[0].prompt == [5, 6, 7]


@pytest.mark.parametrize(
    "fields", [{"prompt": p} for p in ([5, 10**6], [-1], [2**40], [], "", ["a", "b"])] + [{"prompt": "a", "echo": True}]
)
async def test_a_bad_prompt_never_reaches_the_engine(rig, fields):
    status, _ = await rig.request("POST", "/v1/completions", fields, (await rig.open())["api_key"])
    assert status == 400 and not rig.engine.log
