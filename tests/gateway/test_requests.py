"""A request is understood or refused, and nothing in it is lost on the way to the prompt."""

import json

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from google.genai import errors as google

from longrein.gateway.protocols.gemini_schema import json_schema
from tests.support.clients import Anthropic, Gemini
from tests.support.gateway import gateway_rig, user

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
GEMINI = "/v1beta/models/m:generateContent"
TEXTS = ["Count to 1", "2 is too far"]
SMALLEST = {
    CHAT: {"messages": [user("Go.")]},
    "/v1/completions": {"prompt": "Go."},
    RESPONSES: {"input": [user("Go.")]},
    MESSAGES: {"messages": [user("Go.")]},
    GEMINI: {"contents": [{"parts": [{"text": "Go."}]}]},
}


async def prompt_of(rig, route, body):
    status, answer = await rig.request("POST", route, body, key="any")
    assert status == 200, answer
    return rig.decode(rig.engine.log[-1].prompt)


async def refusal_of(rig, route, body):
    status, answer = await rig.request("POST", route, body, key="any")
    assert status == 400 and not rig.engine.log, answer
    return answer["error"]["message"]


def blocks(kind):
    return [{"type": kind, "text": text} for text in TEXTS]


def answered(route, content):
    """A conversation in which a tool gave this."""
    if route == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]}
        return {"messages": [user("Go."), call, {"role": "tool", "tool_call_id": "c", "content": content}]}
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "f"}
        return {"input": [user("Go."), call, {"type": "function_call_output", "call_id": "c", "output": content}]}
    if route == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}
        return {
            "messages": [user("Go."), call, user([{"type": "tool_result", "tool_use_id": "c", "content": content}])]
        }
    call = {"role": "model", "parts": [{"functionCall": {"name": "f"}}]}
    return {"contents": [*SMALLEST[GEMINI]["contents"], call, {"parts": content}]}


async def test_text_blocks_are_joined_with_a_newline(qwen_rig):
    parts = {"parts": [{"text": text} for text in TEXTS]}
    echoed = {"role": "assistant", "content": blocks("text")}
    for route, body in (
        (CHAT, {"messages": [user(blocks("text"))]}),
        (CHAT, {"messages": [user("Go."), echoed, user("So?")]}),
        (CHAT, answered(CHAT, blocks("text"))),
        (RESPONSES, {"input": [user(blocks("input_text"))]}),
        (RESPONSES, answered(RESPONSES, blocks("input_text"))),
        (MESSAGES, {"messages": [user(blocks("text"))]}),
        (MESSAGES, {"messages": [user("Go."), echoed, user("So?")]}),
        (MESSAGES, SMALLEST[MESSAGES] | {"system": blocks("text")}),
        (MESSAGES, answered(MESSAGES, blocks("text"))),
        (GEMINI, {"contents": [parts]}),
        (GEMINI, SMALLEST[GEMINI] | {"systemInstruction": parts}),
    ):
        assert "Count to 1\n2 is too far" in await prompt_of(qwen_rig, route, body), body


async def test_a_line_stands_in_the_place_of_an_image_in_a_result(qwen_rig):
    text = {"type": "text", "text": "Seen:"}
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
    result = {"name": "f", "response": {"output": "Seen:"}}
    for route, content in (
        (CHAT, [text, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
        (RESPONSES, [text | {"type": "input_text"}, {"type": "input_image", "image_url": "data:,AAAA"}]),
        (MESSAGES, [text, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]),
        (GEMINI, [{"functionResponse": result | {"parts": [image]}}]),
        (GEMINI, [{"functionResponse": result}, image]),
    ):
        line = "[An image is left out here, because this model takes only text.]"
        assert f"<tool_response>\nSeen:\n{line}\n</tool" in await prompt_of(qwen_rig, route, answered(route, content))


@pytest.mark.parametrize(
    ("route", "listed", "message"),
    [
        (CHAT, "messages", user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])),
        (RESPONSES, "input", user([{"type": "input_image", "image_url": "data:,AAAA"}])),
        (MESSAGES, "messages", user([{"type": "image", "source": {"type": "url", "url": "data:,AAAA"}}])),
        (GEMINI, "contents", {"parts": [{"inlineData": {"mimeType": "image/png", "data": "AAAA"}}]}),
    ],
)
async def test_an_image_straight_after_a_result_is_a_part_of_it(qwen_rig, route, listed, message):
    history = answered(route, [{"functionResponse": {"name": "f"}}] if route == GEMINI else "Seen:")[listed]
    assert "[An image is left out here" in await prompt_of(qwen_rig, route, {listed: [*history, message]})
    qwen_rig.engine.log.clear()
    assert "only text" in await refusal_of(qwen_rig, route, {listed: [*history, history[0], message]})


@pytest.mark.parametrize("route", SMALLEST)
async def test_an_unknown_field_is_refused_if_it_could_carry_history(qwen_rig, route):
    for fields in (
        {"earlier": [user("Go.")]},
        {"ids": [1, 2]},
        {"state": {"id": "abc"}},
        {"preamble": "Be brief."},
        {"preamble": "请简短"},
        {"previous": "abc"},
        {"after": "msg_" + "0a" * 14},
    ):
        assert f"`{next(iter(fields))}`" in await refusal_of(qwen_rig, route, SMALLEST[route] | fields)
    harmless = {"session_id": "0a" * 16, "return_token_ids": True, "top_a": 1, "usage": {"include": True}}
    empty = {"extra_body": {}, "images": [], "previous": None}
    plain = await prompt_of(qwen_rig, route, SMALLEST[route])
    assert await prompt_of(qwen_rig, route, SMALLEST[route] | harmless | empty) == plain


@pytest.mark.parametrize(
    ("route", "body", "place"),
    [
        (CHAT, {"messages": [user("Go.") | {"notes": "Be brief."}]}, "messages[0].notes"),
        (RESPONSES, {"input": [user([{"type": "input_text", "more": ["x"]}])]}, "input[0].content[0].more"),
        (RESPONSES, {"input": "Go.", "reasoning": {"plan": "Be brief."}}, "reasoning.plan"),
        (MESSAGES, {"messages": [user("Go."), user("So?") | {"more": ["x"]}]}, "messages[1].more"),
        (MESSAGES, SMALLEST[MESSAGES] | {"tools": [{"type": "bash_20991231", "name": "bash"}]}, "tools[0]"),
        (GEMINI, {"contents": [{"parts": [{"more": {"text": "x"}}]}]}, "contents[0].parts[0].more"),
    ],
)
async def test_what_is_unknown_inside_a_request_is_refused_by_its_place(qwen_rig, route, body, place):
    assert f"`{place}`" in await refusal_of(qwen_rig, route, body)


async def test_what_harnesses_add_to_the_sdks_types_is_accepted(qwen_rig):
    from_claude_code = {
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": '{"device_id": "a"}'},
        "safeguards": [{"type": "dangerous_tool_use"}],
    }
    from_codex = {
        "input": [user("Go.") | {"id": "msg_1", "internal_chat_message_metadata_passthrough": {"turn_id": "a"}}],
        "tools": [{"type": "web_search", "external_web_access": False}],
        "include": ["reasoning.encrypted_content"],
        "client_metadata": {"x-codex-turn-metadata": '{"request_kind": "turn"}'},
        "text": {"verbosity": "low"},
    }
    from_litellm = {"messages": [user("Go.") | {"provider_specific_fields": {"refusal": None}, "function_call": None}]}
    plain = await prompt_of(qwen_rig, CHAT, SMALLEST[CHAT])
    for route, fields in ((MESSAGES, from_claude_code), (RESPONSES, from_codex), (CHAT, from_litellm)):
        assert await prompt_of(qwen_rig, route, SMALLEST[route] | fields) == plain


async def test_a_message_from_another_of_codexs_agents_is_shown_as_the_users(qwen_rig):
    content = [{"type": "input_text", "text": "Payload:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    item = {"type": "agent_message", "id": "amsg_1", "author": "/root", "recipient": "/root/helper", "content": content}
    assert "user\nPayload:\nCount.<|im_end|>" in await prompt_of(qwen_rig, RESPONSES, {"input": [item]})


async def test_other_servers_switches_turn_thinking_off(qwen_rig):
    for fields in ({"enable_thinking": False}, {"thinking": {"type": "disabled"}}, {"reasoning": {"enabled": False}}):
        assert (await prompt_of(qwen_rig, CHAT, SMALLEST[CHAT] | fields)).endswith("<think>\n\n</think>\n\n")


async def test_old_thinking_and_a_passing_system_message_are_cleared_when_that_is_asked(qwen_rig):
    def turn(thought):
        thinking = {"type": "thinking", "thinking": thought, "signature": "s"}
        return {"role": "assistant", "content": [thinking, {"type": "text", "text": "Ok."}]}

    old, new = ({"role": "system", "content": text, "clear_at": "next_user_message"} for text in ("Old.", "New."))
    body = {"messages": [user("A"), old, turn("One."), user("B"), turn("Two."), user("C"), new]}
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    prompt = await prompt_of(qwen_rig, MESSAGES, body | {"context_management": {"edits": [edit]}})
    [episode] = qwen_rig.gateway.episodes.live.values()
    stored = episode.tree.conversation(episode.tree.turns[0]).messages
    assert [message.reasoning for message in stored if message.role == "assistant"] == ["", "Two."]
    assert "New." in prompt and "Old." not in prompt


@pytest.mark.parametrize("mode", ["auto", "required"])
async def test_only_the_allowed_tools_are_offered(qwen_rig, mode):
    names = ["first_tool", "second_tool", "third_tool"]
    flat = [{"type": "function", "name": name} for name in names]
    nested = [{"type": "function", "function": {"name": name}} for name in names]
    calling = {"mode": "ANY" if mode == "required" else "VALIDATED", "allowedFunctionNames": names[1:]}
    declarations = [{"functionDeclarations": [{"name": name} for name in names]}]
    for route, tools, fields in (
        (
            CHAT,
            nested,
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": nested[1:]}}},
        ),
        (RESPONSES, flat, {"tool_choice": {"type": "allowed_tools", "mode": mode, "tools": flat[1:]}}),
        (GEMINI, declarations, {"toolConfig": {"functionCallingConfig": calling}}),
    ):
        prompt = await prompt_of(qwen_rig, route, SMALLEST[route] | fields | {"tools": tools})
        assert [name in prompt for name in names] == [False, True, True]
        assert ("<tool_call>" in prompt.rpartition("assistant")[2]) == (mode == "required")
        qwen_rig.engine.log.clear()
        assert "not in tools" in await refusal_of(qwen_rig, route, SMALLEST[route] | fields)


class Address(pydantic.BaseModel):
    zip_code: int | None = None


class Person(pydantic.BaseModel):
    nullable: str | None
    home: Address | None
    tags: list[str] = pydantic.Field(min_length=1)


async def test_geminis_schema_reaches_the_grammar_as_json_schema(qwen_rig):
    gemini = Gemini(await qwen_rig.open(), False)
    config = {"response_mime_type": "application/json", "response_schema": Person}
    await gemini.client().models.generate_content(model="x", contents="Go.", config=config)
    schema = json.loads(qwen_rig.engine.log[-1].params["json_schema"])
    jsonschema.Draft202012Validator.check_schema(schema)
    fits = jsonschema.Draft202012Validator(schema).is_valid
    assert fits({"nullable": None, "home": None, "tags": ["a"]})
    assert fits({"nullable": "a", "home": {"zip_code": None}, "tags": ["a"]})
    assert not fits({"nullable": "a", "home": None, "tags": []})
    assert not fits({"nullable": "a", "home": None, "tags": None})


def test_the_rest_of_geminis_dialect_becomes_json_schema():
    floor = {"type": "INTEGER", "format": "enum", "enum": ["1", "2"], "nullable": True}
    properties = {"floors": {"type": "ARRAY", "minItems": "1", "items": {"ref": "#/defs/floor"}}, "name": {}}
    schema = json_schema(
        {"type": "OBJECT", "properties": properties, "propertyOrdering": ["name"], "defs": {"floor": floor}}
    )
    fits = jsonschema.Draft202012Validator(schema).is_valid
    assert [fits({"floors": floors}) for floors in ([1, None], ["1"], [3], [])] == [True, False, False, False]
    assert list(schema["properties"]) == ["name", "floors"] and json_schema(schema) == schema


async def test_each_client_retrieves_a_model_with_its_context(qwen3, tmp_path):
    async with gateway_rig(qwen3, tmp_path, policies={"Qwen/solver": qwen3, "critic": qwen3}) as rig:
        episode = await rig.open()
        gemini = Gemini(episode, False)
        models = rig.client(episode).models
        claude = Anthropic(episode, False).client().models
        googles = gemini.client()
        assert (await models.retrieve("Qwen/solver")).id == "Qwen/solver"
        assert (await claude.retrieve("critic")).max_input_tokens == 2**20
        assert [model.max_input_tokens for model in (await claude.list()).data] == [2**20] * 2
        assert (await googles.models.get(model="critic")).input_token_limit == 2**20
        with pytest.raises(openai.NotFoundError, match="none of this run"):
            await models.retrieve("other")
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            await claude.retrieve("other")
        with pytest.raises(google.ClientError, match="NOT_FOUND"):
            await googles.models.get(model="other")
