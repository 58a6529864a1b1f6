"""What holds for all four protocols, through their official clients."""

import asyncio

import anthropic
import openai
import pytest
from google.genai import errors as google

from tests.support import clients
from tests.support.clients import FOUR, Anthropic, Chat, Gemini, Responses
from tests.support.gateway import assert_trained_is_sampled, gateway_rig, until

CALL = '<tool_call>\n{"name": "%s", "arguments": {"seconds":   2, "command": "caf\\u00e9"}}\n</tool_call>'
REPLIES = [
    f"<think>\nFirst look.\n</think>\n\nLooking.\n{CALL % 'run'}\n{CALL % 'look_up'}",
    f"<think>\nOnce more.\n</think>\n\n{CALL % 'run'}",
    "<think>\nEnough.\n</think>\n\nIt is a café.",
]
ERRORS = (openai.APIError, anthropic.APIError, google.APIError)
BOTH = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


async def converse(rig, kind, stream, episode=None):
    rig.replies += REPLIES
    client = kind(episode or await rig.open(), stream)
    received = []
    client.user("What is here?")
    for _ in REPLIES:
        received.append(await client.ask())
        if received[-1].calls:
            client.results(received[-1].calls, 'a "result"\n')
    arguments = {"seconds": 2, "command": "café"}
    assert [(reply.reasoning, reply.text, [call[1:] for call in reply.calls]) for reply in received] == [
        ("First look.", "Looking.", [("run", arguments), ("look_up", arguments)]),
        ("Once more.", "", [("run", arguments)]),
        ("Enough.", "It is a café.", []),
    ]
    assert [reply.prompt_tokens for reply in received] == [len(exchange.prompt) for exchange in rig.engine.log[-3:]]
    return received


async def test_the_same_conversation_gives_the_same_ids_in_every_protocol(qwen_rig):
    qwen_rig.engine.before_token = lambda _: asyncio.sleep(0.001)  # So that a stream has many chunks.
    sequences = []
    ids = []
    for kind in FOUR:
        for stream in (False, True):
            episode = await qwen_rig.open()
            received = await converse(qwen_rig, kind, stream, episode)
            ids += [name for reply in received for name in (reply.id, *(call[0] for call in reply.calls))]
            sequences.append((await qwen_rig.read(episode))["sequences"])
            assert_trained_is_sampled(sequences[-1], qwen_rig.engine.log[-3:])
    assert len(sequences[0]) == 1 and all(other == sequences[0] for other in sequences)
    assert len(set(ids)) == len(ids)


@BOTH
@pytest.mark.parametrize(
    "kind", [clients.LiteLLM, clients.LiteLLMResponses, clients.LiteLLMAnthropic, clients.LiteLLMGemini]
)
async def test_litellm_reads_every_protocol(qwen_rig, kind, stream):
    await converse(qwen_rig, kind, stream)


@pytest.mark.parametrize("kind", FOUR)
async def test_a_key_in_the_url_or_none_at_all_will_do(qwen_rig, kind):
    episode = await qwen_rig.open()
    await converse(qwen_rig, kind, True, {"base_url": f"{qwen_rig.url}/e/{episode['api_key']}/v1", "api_key": "x"})
    assert len(await qwen_rig.turns(episode)) == 3
    await converse(qwen_rig, kind, True, {"base_url": f"{qwen_rig.url}/v1", "api_key": "x"})
    assert len(qwen_rig.gateway.episodes.live) == 2


@pytest.mark.parametrize("kind", [Responses, Anthropic])
async def test_a_count_is_the_prompts_length_and_records_nothing(qwen_rig, kind):
    client = kind(episode := await qwen_rig.open(), False)
    client.user("Count me.")
    count = await client.count()
    assert not await qwen_rig.turns(episode) and count == (await client.ask()).prompt_tokens


async def test_geminis_count_and_each_list_of_models(qwen_rig):
    episode = await qwen_rig.open()
    gemini = Gemini(episode, False)
    models = gemini.client().models
    count = await models.count_tokens(model="Qwen/Qwen3-8B", contents="Count me.")
    await models.generate_content(model="Qwen/Qwen3-8B", contents="Count me.")
    assert count.total_tokens == len(qwen_rig.engine.log[0].prompt)
    assert [model.input_token_limit async for model in await models.list()] == [2**20]
    listed = await anthropic.AsyncAnthropic(base_url=qwen_rig.url, api_key="x").models.list()
    assert [model.id for model in listed.data] == [qwen_rig.policy.name]


@BOTH
@pytest.mark.parametrize("kind", FOUR)
async def test_errors_come_in_each_protocols_own_shape(qwen3, tmp_path, kind, stream):
    async with gateway_rig(qwen3, tmp_path, context_length=2000) as rig:

        async def refusal(client, text):
            client.user(text)
            with pytest.raises(ERRORS) as raised:
                await client.ask()
            return raised.value

        episode = await rig.open()
        overflow = await refusal(kind(episode, stream), "word " * 2000)
        assert "prompt is too long" in str(overflow) and "maximum context length is 2000" in str(overflow)
        stranger = await refusal(kind({**episode, "api_key": "wrong"}, stream), "Hello.")
        if kind is Gemini:
            assert (overflow.code, overflow.status, stranger.status) == (400, "INVALID_ARGUMENT", "UNAUTHENTICATED")
        elif kind is Anthropic:
            assert overflow.body["error"]["type"] == "invalid_request_error" and overflow.body["type"] == "error"
            assert isinstance(stranger, anthropic.AuthenticationError)
        else:
            assert overflow.code == "context_length_exceeded" and isinstance(stranger, openai.AuthenticationError)


@BOTH
@pytest.mark.parametrize("late", [False, True], ids=["at once", "after a keep-alive"])
@pytest.mark.parametrize("kind", FOUR)
async def test_an_engine_that_fails_never_looks_like_a_reply(qwen_rig, monkeypatch, kind, stream, late):
    async def fail(_):
        await asyncio.sleep(0.3 * late)
        return []

    monkeypatch.setattr("longrein.gateway.http_response.KEEP_ALIVE_SECONDS", 0.1 if late else 60)
    qwen_rig.engine.script = fail
    client = kind(episode := await qwen_rig.open(), stream)
    client.user("Hello.")
    with pytest.raises(Exception) as raised:
        await client.ask()
    assert not isinstance(raised.value, AssertionError | LookupError | AttributeError | TypeError)
    assert (await qwen_rig.read(episode))["status"] == "failed"


@BOTH
@pytest.mark.parametrize("kind", FOUR)
async def test_a_stall_is_filled_with_signs_of_life_that_change_nothing(qwen_rig, monkeypatch, kind, stream):
    monkeypatch.setattr("longrein.gateway.http_response.KEEP_ALIVE_SECONDS", 0.02)
    qwen_rig.engine.before_token = lambda exchange: asyncio.sleep(0.1 * (len(exchange.output) in (0, 6, 20)))
    await converse(qwen_rig, kind, stream)


@pytest.mark.parametrize(
    ("route", "body", "sign"),
    [
        ("/v1/chat/completions", {"stream": True, "messages": [{"role": "user"}]}, b'"delta":{}'),
        ("/v1/chat/completions", {"messages": [{"role": "user"}]}, b"\n\n\n"),
        ("/v1/responses", {"stream": True, "input": "x"}, b"event: response.in_progress"),
        ("/v1/messages", {"stream": True, "messages": [{"role": "user", "content": "x"}]}, b"event: ping"),
        ("/v1beta/models/m:streamGenerateContent?alt=sse", {"contents": [{"parts": [{"text": "x"}]}]}, b"\n\n\n"),
    ],
)
async def test_signs_of_life_arrive_while_the_engine_is_silent(qwen_rig, monkeypatch, route, body, sign):
    monkeypatch.setattr("longrein.gateway.http_response.KEEP_ALIVE_SECONDS", 0.02)
    qwen_rig.engine.before_token = lambda _: asyncio.Future()
    async with qwen_rig.session.post(qwen_rig.url + route, json=body) as reply, asyncio.timeout(30):
        received = b""
        while received.count(sign) < 3:
            received += await reply.content.readany()
    assert reply.status == 200 and not any(line.startswith(b":") for line in received.splitlines())
    await until(lambda: qwen_rig.engine.running == 0)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_full_engine_queue_is_waited_out(qwen_rig, stream):
    qwen_rig.engine.queue_full = 2
    await converse(qwen_rig, Chat, stream)
    assert qwen_rig.engine.queue_full == 0


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "x"}]}, "store: false"),
        ("/v1/responses", {"input": "x", "background": True}, "background"),
        ("/v1/responses", {"input": "x", "tools": [{"type": "function"}]}, "no name"),
        ("/v1/responses", {"input": "x", "previous_response_id": "resp_0_" + "a" * 28}, "previous_response_id"),
        ("/v1/responses", {}, "no messages"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ("/v1/messages", {"max_tokens": 5, "messages": [{"role": "assistant", "content": "So"}]}, "continue a reply"),
        ("/v1/messages", {"messages": "hello"}, "messages"),
        ("/v1beta/models/m:generateContent", {"contents": [{"parts": [{"inline_data": {}}]}]}, "inlineData"),
        ("/v1beta/models/m:generateContent", {"contents": 3}, "contents"),
        ("/v1beta/models/m:countTokens", {"generateContentRequest": []}, "object"),
        (
            "/v1beta/models/m:generateContent",
            {"contents": [{}], "tools": [{"functionDeclarations": 1}]},
            "Declarations",
        ),
    ],
)
async def test_what_cannot_be_honoured_is_named(qwen_rig, route, body, words):
    status, answer = await qwen_rig.request("POST", route, body, key="any")
    assert status == 400 and words in answer["error"]["message"] and not qwen_rig.gateway.episodes.live
