"""What only one of the protocols has."""

import json

import pytest
from google.genai import types

from tests.support.clients import Anthropic, Gemini, Responses
from tests.support.gateway import assert_trained_is_sampled, user

SCHEMA = {"type": "object", "properties": {"who": {"type": "string"}}}


def call(name, **arguments):
    return f"<think>\nSo.\n</think>\n\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def prompt(rig):
    return rig.decode(rig.engine.log[-1].prompt)


async def assert_one_sequence(rig, episode):
    [sequence] = (await rig.read(episode))["sequences"]
    assert_trained_is_sampled([sequence], rig.engine.log)


@pytest.mark.parametrize("stream", [False, True])
async def test_namespaced_custom_and_searched_tools_go_there_and_back(qwen_rig, stream):
    episode = await qwen_rig.open()
    spawn = {"type": "function", "name": "spawn", "parameters": SCHEMA}
    tools = [
        {"type": "namespace", "name": "agents", "description": "Helpers.", "tools": [spawn]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}},
        {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA},
        {"type": "web_search"},
    ]
    searched_tools = {"type": "namespace", "name": "mail", "description": "Post.", "tools": [{**spawn, "name": "send"}]}
    qwen_rig.replies += [call("agents__spawn", who="a"), call("patch", input='*** "x"\n'), call("tool_search", who="b")]
    qwen_rig.replies += [call("mail__send", who="c"), "Done."]
    client = Responses(episode, stream).openai().responses
    items = [user("Go.")]
    for expected, result in (
        (
            {"type": "function_call", "namespace": "agents", "name": "spawn"},
            {"type": "function_call_output", "output": "1"},
        ),
        ({"type": "custom_tool_call", "input": '*** "x"\n'}, {"type": "custom_tool_call_output", "output": "2"}),
        (
            {"type": "tool_search_call", "arguments": {"who": "b"}},
            {"type": "tool_search_output", "tools": [searched_tools]},
        ),
        (
            {"type": "function_call", "namespace": "mail", "name": "send"},
            {"type": "function_call_output", "output": "4"},
        ),
        ({"type": "message"}, {}),
    ):
        reply = await client.create(model="x", input=items, tools=tools, stream=stream, reasoning={"summary": "auto"})
        output = ([event async for event in reply][-1].response if stream else reply).model_dump(exclude_none=True)[
            "output"
        ]
        assert output[-1].items() >= expected.items()
        items += [*output, {**result, "call_id": output[-1].get("call_id")}]
    assert items[1]["summary"] == [{"type": "summary_text", "text": "So."}]
    assert all(
        text in prompt(qwen_rig) for text in ("Helpers.", "The input follows this lark grammar:", "start: X", "Post.")
    ) and "web_" not in prompt(qwen_rig)
    await assert_one_sequence(qwen_rig, episode)


@pytest.mark.parametrize("keyless", [False, True])
async def test_a_previous_response_is_continued_under_the_new_instructions(qwen_rig, keyless):
    episode = {"base_url": f"{qwen_rig.url}/v1", "api_key": "any"} if keyless else await qwen_rig.open()
    client = Responses(episode, False).openai().responses
    tools = [{"type": "function", "name": "greet", "strict": False, "parameters": SCHEMA}]
    qwen_rig.replies += [call("greet", who="a"), "Greeted."]
    first = await client.create(model="x", instructions="Rule one.", input="Go.", tools=tools)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "ok"}
    second = await client.create(
        model="x", instructions="Rule one.", input=[result], tools=tools, previous_response_id=first.id
    )
    [episode_id] = qwen_rig.gateway.episodes.live
    await assert_one_sequence(qwen_rig, {"id": episode_id})
    await client.create(model="x", instructions="Rule two.", input="More.", previous_response_id=second.id)
    assert all(text in prompt(qwen_rig) for text in ("Rule two.", "Go.", "Greeted.")) and "Rule one." not in prompt(
        qwen_rig
    )


async def test_a_response_of_another_episode_cannot_be_read(qwen_rig):
    first = await Responses(await qwen_rig.open(), False).openai().responses.create(model="x", input="Secret.")
    body = {"input": "Go.", "previous_response_id": first.id}
    other = await qwen_rig.open()
    status, answer = await qwen_rig.request("POST", "/v1/responses", body, other["api_key"])
    assert (status, answer["error"]["code"]) == (400, "previous_response_not_found")


async def test_claude_codes_habits_do_not_branch(qwen_rig):
    episode = await qwen_rig.open()
    marker = {"cache_control": {"type": "ephemeral"}}
    client = Anthropic(episode, False).client().messages
    tools = [{"name": "ToolSearch", "input_schema": SCHEMA}]
    qwen_rig.replies += [call("ToolSearch", who="mail"), call("Mail", who="a")]

    async def ask(billing, messages):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {billing}"}, {"type": "text", "text": "Rule."}]
        if billing == "two":  # As a proxy that joins blocks sends it.
            system = "\n".join(block["text"] for block in system)
        return await client.create(model="x", max_tokens=9000, system=system, messages=messages, tools=tools)

    first = await ask(
        "one", [user("Go."), {"role": "system", "content": [{"type": "text", "text": "Late.", **marker}]}]
    )
    tools.append({"name": "Mail", "description": "Sends post.", "input_schema": SCHEMA, "defer_loading": True})
    reference = [{"type": "tool_reference", "tool_name": "Mail"}]
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": reference, **marker}
    earlier = [user("Go."), {"role": "system", "content": "Late."}, {"role": "assistant", "content": first.content}]
    assert (await ask("two", [*earlier, user([result])])).content[-1].name == "Mail"
    assert "billing" not in prompt(qwen_rig) and "Late." in prompt(qwen_rig) and "Sends post." in prompt(qwen_rig)
    await assert_one_sequence(qwen_rig, episode)


async def test_each_protocol_says_why_a_reply_stopped(qwen_rig):
    episode = await qwen_rig.open()
    qwen_rig.replies += ["one two three"] * 4
    claude = Anthropic(episode, False).client().messages
    gemini = Gemini(episode, False)
    stopped = await claude.create(model="x", max_tokens=99, messages=[user("Go.")], stop_sequences=["zz", "two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one ", "stop_sequence", "two")
    assert (await claude.create(model="x", max_tokens=2, messages=[user("Go.")])).stop_reason == "max_tokens"
    cut = await Responses(episode, False).openai().responses.create(model="x", input="Go.", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    cut = await gemini.client().models.generate_content(model="x", contents="Go.", config={"max_output_tokens": 2})
    assert cut.candidates[0].finish_reason == "MAX_TOKENS"


async def test_thinking_can_be_turned_off_and_a_call_forced(qwen_rig):
    qwen_rig.replies.append('{"who": "a"}}\n</tool_call>')
    reply = (
        await Anthropic(await qwen_rig.open(), False)
        .client()
        .messages.create(
            model="x",
            max_tokens=99,
            messages=[user("Go.")],
            thinking={"type": "disabled"},
            tools=[{"name": "greet", "input_schema": SCHEMA}],
            tool_choice={"type": "tool", "name": "greet"},
        )
    )
    assert (reply.content[0].name, reply.content[0].input) == ("greet", {"who": "a"})
    assert "<think>\n\n</think>\n\n<tool_call>" in prompt(qwen_rig)


async def test_googles_client_calls_a_python_function_by_itself(qwen_rig):
    def greet(first_name: str) -> dict:
        """Greets someone."""
        return {"said_to": first_name}

    episode = await qwen_rig.open()
    qwen_rig.replies += [call("greet", first_name="Ada"), "Greeted."]
    config = types.GenerateContentConfig(tools=[greet], top_k=5, temperature=0.5)
    gemini = Gemini(episode, False)
    assert (await gemini.client().models.generate_content(model="x", contents="Go.", config=config)).text == "Greeted."
    assert (
        '"first_name": {' in prompt(qwen_rig)
        and '"type": "string"' in prompt(qwen_rig)
        and '"said_to": "Ada"' in prompt(qwen_rig)
    )
    assert qwen_rig.engine.log[0].params.items() >= {"top_k": 5, "temperature": 0.5}.items()
    await assert_one_sequence(qwen_rig, episode)
