"""What is past a limit is refused early and leaves nothing behind. `benchmarks.limits` measures what that costs."""

import asyncio
import gc
import io
import json
import random
import tracemalloc
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest

from longrein.gateway import limits
from longrein.gateway.request_body import decode
from longrein.runtime import connections
from longrein.types.errors import RequestError
from tests.support.gateway import assistant, gateway_rig, until, user

CHAT = "/v1/chat/completions"


@asynccontextmanager
async def connected(rig):
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    try:
        yield reader, writer
    finally:
        writer.close()


def head(episode, length):
    headers = f"host: localhost\r\nauthorization: Bearer {episode['api_key']}\r\ncontent-length: {length}"
    return f"POST {CHAT} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


async def post(rig, episode, body, route=CHAT):
    return await rig.request("POST", route, data=io.BytesIO(body.encode()), key=episode["api_key"])


async def test_a_body_over_the_limit_is_refused_before_it_is_sent(rig):
    async with connected(rig) as (reader, writer):
        writer.write(head(await rig.open(), 64 * 2**20 + 1))
        assert b" 413 " in await reader.readline()


async def test_a_body_of_unstated_length_is_refused_at_the_limit(rig):
    async def blocks():
        for _ in range(65):
            yield b" " * 2**20

    status, problem = await rig.request("POST", CHAT, data=blocks(), key=(await rig.open())["api_key"])
    assert status == 413 and "64 MiB" in problem["error"]["message"]


async def test_a_million_token_conversation_is_within_the_limits(chatml, tmp_path):
    async with gateway_rig(chatml, tmp_path, context_length=2**21) as rig:
        messages = [message for i in range(5000) for message in (user(f"{i} {'z' * 200}"), assistant("ok"))]
        assert (await rig.chat(await rig.open(), [*messages, user("so")]))[0] == 200
        assert len(rig.engine.log[0].prompt) > 10**6


async def test_a_client_that_sends_a_huge_header_can_read_its_refusal(rig):
    async with connected(rig) as (reader, writer):
        writer.write(b"GET /health HTTP/1.1\r\nx-large: " + b"a" * 32 * 2**20 + b"\r\n\r\n")
        await writer.drain()
        answer = await reader.read()
    assert answer.startswith(b"HTTP/1.1 431 ") and b"256 KiB" in answer

    client = rig.client(await rig.open())
    ask = {"model": "policy", "messages": [user("Hi")]}
    with pytest.raises(openai.APIStatusError, match="headers are over the limit"):
        await client.chat.completions.create(**ask, extra_headers={f"x-{i}": "a" * 1000 for i in range(1000)})
    for _ in range(3):  # The count starts anew with each request of a connection.
        await client.chat.completions.create(**ask, extra_headers={"cookie": "a" * 250_000})


async def test_the_trailers_of_a_chunked_body_are_bounded_as_headers_are(rig):
    start = head(await rig.open(), 0).replace(b"content-length: 0", b"transfer-encoding: chunked")
    async with connected(rig) as (reader, writer):
        writer.write(start + b"2\r\n{}\r\n0\r\nx-large: " + b"a" * 2**21)
        assert (await reader.read()).startswith(b"HTTP/1.1 431 ")


@pytest.mark.parametrize("stops_in", ["headers", "body", "a trickle"])
async def test_a_request_that_stops_half_way_is_refused(rig, monkeypatch, stops_in):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.3)
    episode = await rig.open()
    async with connected(rig) as (reader, writer), asyncio.timeout(30):
        writer.write(head(episode, 10_000)[:40] if stops_in == "headers" else head(episode, 10_000) + b"{")
        answer = asyncio.create_task(reader.read())
        while stops_in == "a trickle" and not answer.done():
            writer.write(b" ")
            await asyncio.sleep(0.01)
        assert (await answer).startswith(b"HTTP/1.1 408 ")
    assert (await rig.read(episode))["status"] == "open"


async def test_a_steady_upload_and_a_slow_reply_may_outlast_the_patience(rig, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 0.6)
    rig.engine.before_token = lambda _: asyncio.sleep(0.2)

    async def blocks():
        for _ in range(20):
            yield b" " * 2**14
            await asyncio.sleep(0.05)
        yield json.dumps({"messages": [user("Hi")]}).encode()

    assert (await rig.request("POST", CHAT, data=blocks(), key=(await rig.open())["api_key"]))[0] == 200


async def test_a_flood_of_connections_ends_the_oldest_idle_ones_and_no_call(chatml, tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 10)
    release = asyncio.Event()
    async with gateway_rig(chatml, tmp_path, before_token=lambda _: release.wait()) as rig:
        call = asyncio.create_task(rig.chat(await rig.open(), [user("Hi")]))
        await until(lambda: rig.engine.running)
        flood = [await asyncio.open_connection(*rig.url.removeprefix("http://").split(":")) for _ in range(50)]
        await until(lambda: sum(not reader.at_eof() for reader, _ in flood) == 9)
        assert not flood[-1][0].at_eof()
        release.set()
        assert (await call)[0] == 200
        for _, writer in flood:
            writer.close()


async def test_wide_json_is_refused_in_the_body_and_in_a_calls_arguments(qwen_rig):
    episode = await qwen_rig.open()
    wide = "[" + "[]," * 1_100_000 + "[]]"
    tool = f'{{"type": "function", "function": {{"name": "run", "parameters": {{"enum": {wide}}}}}}}'
    call = {"id": "c", "type": "function", "function": {"name": "run", "arguments": f'{{"a": {wide}}}'}}
    bodies = [
        f'{{"messages": [{{"role": "user", "content": "Hi"}}], "tools": [{tool}]}}',
        json.dumps({"messages": [user("Hi"), {"role": "assistant", "tool_calls": [call]}, user("So")]}),
    ]
    for body in bodies:
        status, problem = await post(qwen_rig, episode, body)
        assert status == 413 and "2,000,000 JSON keys and values" in problem["error"]["message"]


def test_values_are_counted_as_a_parser_finds_them_and_never_inside_strings(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(limits, "_BLOCK", 7)

    def text():
        return "".join(rng.choices('"\\[]{},:é\n', k=rng.randrange(8)))

    def build(depth):
        """A value with no empty list or object, and how many keys and values are inside it."""
        if depth == 0:
            return rng.choice([text(), 1.5, None]), 0
        items, inside = zip(*(build(rng.randrange(depth)) for _ in range(rng.randint(1, 4))), strict=True)
        if rng.random() < 0.5:
            return list(items), len(items) + sum(inside)
        return {f"{text()}{i}": item for i, item in enumerate(items)}, 2 * len(items) + sum(inside)

    for _ in range(300):
        value, count = build(4)
        body = json.dumps(value).encode()
        monkeypatch.setattr(limits, "MAX_VALUES", count)
        limits.check_width(body)
        monkeypatch.setattr(limits, "MAX_VALUES", count - 1)
        with pytest.raises(RequestError):
            limits.check_width(body)


@pytest.mark.parametrize("characters", [900_000, 5_000_000, 20_000_000])
async def test_a_prompt_far_over_the_context_is_refused_with_little_of_it_tokenized(
    chatml, tmp_path, monkeypatch, characters
):
    async with gateway_rig(chatml, tmp_path, context_length=4096) as rig:
        vocabulary = rig.policy.model.vocabulary
        tokenized = []
        encode = vocabulary.encode
        monkeypatch.setattr(vocabulary, "encode", lambda text: tokenized.append(len(text)) or encode(text))
        episode = await rig.open()
        text = "é" * characters
        for route, body in {CHAT: {"messages": [user(text)]}, "/v1/completions": {"prompt": text}}.items():
            status, problem = await post(rig, episode, json.dumps(body, ensure_ascii=False), route)
            assert (status, problem["error"]["code"]) == (400, "context_length_exceeded")
        assert sum(tokenized) < characters / 7
        assert (await rig.chat(episode, [user("Hi")]))[0] == 200


async def test_a_count_is_exact_up_to_twice_the_context_and_close_beyond(chatml, tmp_path):
    async with gateway_rig(chatml, tmp_path, context_length=50_000) as rig:
        client = anthropic.AsyncAnthropic(base_url=rig.url, api_key=(await rig.open())["api_key"])

        async def count(text):
            return (await client.messages.count_tokens(model="policy", messages=[user(text)])).input_tokens

        around = await count("é") - len(rig.encode("é"))
        assert await count("é" * 45_000) == around + len(rig.encode("é" * 45_000))
        assert await count("é" * 500_000) == pytest.approx(len(rig.encode("é")) * 500_000, rel=0.01)


async def test_refused_requests_leave_nothing_in_memory(qwen3, tmp_path):
    async with gateway_rig(qwen3, tmp_path, context_length=4096) as rig:
        episode = await rig.open()
        await rig.chat(episode, [user("Hi")])
        tracemalloc.start()
        try:
            for number in range(10):
                text = f"{number} {'z' * 2_000_000}"
                tools = [{"type": "function", "function": {"name": "run", "description": text}}]
                for body in ({"messages": [user("Hi"), assistant("hello"), user(text)]}, {"tools": tools}):
                    assert (await post(rig, episode, json.dumps({"messages": [user("Hi")]} | body)))[0] == 400
            del text, tools, body
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 8_000_000
        finally:
            tracemalloc.stop()
        await rig.chat(episode, [user("Hi"), assistant("hello"), user("More")])
        assert len((await rig.read(episode))["turns"]) == 2


async def test_prompts_that_are_only_counted_or_just_too_long_are_not_kept(chatml, tmp_path):
    async with gateway_rig(chatml, tmp_path, context_length=1000) as rig:
        episode = await rig.open()
        await rig.chat(episode, [user("Hi")])
        for number in range(3):
            body = json.dumps({"model": "policy", "messages": [user(f"{number} {'z' * 1000}")]})
            assert (await post(rig, episode, body, "/v1/messages/count_tokens"))[0] == 200
            assert (await post(rig, episode, body))[0] == 400
        session = rig.gateway.episodes.live[episode["id"]].session(rig.policy)
        [root] = session.history._roots.values()
        assert [message.text for message in root.children] == ["Hi"]


LONG = "z" * 100_000
REFERENCES = [{"type": "tool_reference", "tool_name": "run"}] * 200
FUNCTIONS = [{"type": "function", "name": f"f{number}"} for number in range(20)]
MULTIPLIED = {
    "references": (
        "/v1/messages",
        {
            "tools": [{"name": "run", "description": LONG, "input_schema": {"type": "object"}}],
            "messages": [user([{"type": "tool_result", "tool_use_id": "a", "content": REFERENCES}])],
        },
        "written out",
    ),
    "namespaces": (
        "/v1/responses",
        {
            "input": "Hi",
            "tools": [
                {"type": "namespace", "name": f"n{i}", "description": LONG, "tools": FUNCTIONS} for i in range(9)
            ],
        },
        "written out",
    ),
    "edits": (
        "/v1/messages",
        {"messages": [user("Hi")], "context_management": {"edits": [{"type": "clear_thinking_20251015"}] * 9}},
        "length <= 8",
    ),
    "logprobs": (CHAT, {"messages": [user("Hi")], "n": 9, "logprobs": True, "top_logprobs": 20}, "at most 160"),
    "a schema": (
        CHAT,
        {
            "messages": [user("Hi")],
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"title": LONG * 11}}},
        },
        "schema has more",
    ),
}


@pytest.mark.parametrize("name", MULTIPLIED)
async def test_what_would_multiply_a_requests_cost_is_refused(qwen_rig, name):
    route, body, words = MULTIPLIED[name]
    status, problem = await post(qwen_rig, await qwen_rig.open(), json.dumps({"model": "policy"} | body), route)
    assert status in (400, 413) and words in problem["error"]["message"]


async def test_a_few_pipelined_requests_are_answered_and_a_flood_ends_the_connection(rig):
    request = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"
    episode = await rig.open()
    async with connected(rig) as (reader, writer):
        writer.write(request * 17)
        for _ in range(17):
            await reader.readuntil(b" 200 ")
        rig.engine.before_token = lambda _: asyncio.Event().wait()
        body = json.dumps({"messages": [user("Hi")]}).encode()
        writer.write(head(episode, len(body)) + body)
        await until(lambda: rig.engine.running == 1)
        writer.write(request * 100)
        assert b" 400 " in await reader.read()
    await until(lambda: rig.engine.running == 0)
    assert (await rig.read(episode))["status"] == "open"


@pytest.mark.parametrize(("limit", "value"), [("MAX_EPISODE_REQUESTS", 2), ("MAX_EPISODE_BYTES", 2500)])
async def test_an_episode_with_too_much_under_way_holds_up_only_itself(rig, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    release = asyncio.Event()
    messages = [user("z" * 1000)]
    rig.engine.before_token = lambda _: release.wait()
    greedy = await rig.open()
    other = await rig.open()
    calls = [asyncio.create_task(rig.chat(episode, messages)) for episode in (greedy, greedy, other)]
    await until(lambda: rig.engine.running == 3)
    assert (await rig.chat(greedy, messages))[0] == 429
    release.set()
    assert [status for status, _ in await asyncio.gather(*calls)] == [200] * 3
    assert (await rig.chat(greedy, messages))[0] == 200


@pytest.mark.parametrize(
    ("headers", "keyless_status"),
    [
        ({"host": "site.example:8000"}, 403),
        ({"host": "127.0.0.1.example"}, 403),
        ({"origin": "https://site.example", "content-type": "text/plain"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "LocalHost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "host.docker.internal:8000"}, 200),
    ],
)
async def test_a_keyless_gateway_refuses_what_a_web_page_can_send(qwen_rig, headers, keyless_status):
    body = json.dumps({"messages": [user("Hi")]})
    async with qwen_rig.session.post(qwen_rig.url + CHAT, data=body, headers=headers) as answer:
        assert answer.status == keyless_status
    assert len(qwen_rig.gateway.episodes.live) == (keyless_status == 200)
    with_key = headers | {"authorization": f"Bearer {(await qwen_rig.open())['api_key']}"}
    async with qwen_rig.session.post(qwen_rig.url + CHAT, data=body, headers=with_key) as answer:
        assert answer.status == 200


def test_lone_surrogates_are_replaced_as_a_utf_16_decoder_replaces_them():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["\ud83d", "\udc0e", "🐎", "\\", "ud83d", "udc0e", '"', "a"], k=rng.randrange(8)))
        expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert decode(json.dumps(text).encode(), str) == expected
