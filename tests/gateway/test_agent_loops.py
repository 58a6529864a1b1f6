"""The SDKs' own agent loops and helpers, with their defaults, and the tools that their clients run."""

import json

import openai
import pydantic
import pytest
from anthropic import beta_async_tool
from anthropic.lib.tools._beta_builtin_memory_tool import BetaAsyncLocalFilesystemMemoryTool
from google.genai import types

from longrein.gateway.conversation_state import ConversationState
from tests.support.clients import Anthropic, Gemini, Responses
from tests.support.gateway import assert_trained_is_sampled, user

BOTH = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
KEYS = pytest.mark.parametrize("keyless", [False, True], ids=["key", "keyless"])
GREET = {"type": "function", "name": "greet", "strict": False, "parameters": {"type": "object", "properties": {}}}


def call(name, **arguments):
    return f"<think>\nSo.\n</think>\n\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def prompts(rig):
    return [rig.decode(exchange.prompt) for exchange in rig.engine.log]


def shown_tools(prompt):
    listed = prompt.partition("<tools>\n")[2].partition("\n</tools>")[0]
    return {tool["function"]["name"]: tool["function"] for tool in map(json.loads, listed.splitlines())}


async def opened(rig, keyless=False):
    return {"base_url": f"{rig.url}/v1", "api_key": "any"} if keyless else await rig.open()


async def assert_one_sequence(rig):
    [episode_id] = rig.gateway.episodes.live
    [sequence] = (await rig.read({"id": episode_id}))["sequences"]
    assert_trained_is_sampled([sequence], rig.engine.log)


def restart(rig):
    """What a restart loses."""
    for episode in rig.gateway.episodes.live.values():
        episode.conversation_state = ConversationState()


@beta_async_tool
async def add(left: int, right: int) -> str:
    """Adds two numbers."""
    return f"The sum is {left + right}."


def runner_of(episode, **options):
    request = {"model": "x", "max_tokens": 900, "system": "Be exact.", "messages": [user("Add them.")], "tools": [add]}
    return Anthropic(episode, False).client().beta.messages.tool_runner(**request | options)


@BOTH
@KEYS
async def test_anthropics_tool_runner_keeps_its_thread(qwen_rig, stream, keyless):
    qwen_rig.replies += [call("add", left=1, right=2), call("add", left=3, right=4), "Ten."]
    runner = runner_of(await opened(qwen_rig, keyless), stream=stream)
    assert (await runner.until_done()).content[-1].text == "Ten."
    last = prompts(qwen_rig)[-1]
    assert all(text in last for text in ("Be exact.", "Add them.", "Adds two", "The sum is 3.", "The sum is 7."))
    await assert_one_sequence(qwen_rig)


async def test_a_thread_gives_the_prompts_that_whole_histories_give_even_if_it_is_lost(qwen_rig):
    for options, loses in (({"thread": False}, False), ({}, False), ({}, True)):
        qwen_rig.replies += [call("add", left=1, right=2), call("add", left=3, right=4), "Ten."]
        async for _ in runner_of(await qwen_rig.open(), **options):
            if loses:
                restart(qwen_rig)
    assert prompts(qwen_rig) == prompts(qwen_rig)[:3] * 3


async def test_a_thread_is_only_its_own_episodes(qwen_rig):
    body = {"messages": [user("Secret.")], "thread": {"type": "create"}}
    _, first = await qwen_rig.request("POST", "/v1/messages", body, (await qwen_rig.open())["api_key"])
    body = {"messages": [user("Go.")], "thread": {"type": "continue", "previous_message_id": first["id"]}}
    for key in ((await qwen_rig.open())["api_key"], "any"):
        status, answer = await qwen_rig.request("POST", "/v1/messages", body, key)
        assert (status, answer["error"]["details"]) == (404, {"error_code": "thread_not_found"})


async def test_the_runner_changes_its_tools_within_a_thread(qwen_rig):
    @beta_async_tool
    async def halve(number: int) -> str:
        """Halves a number."""
        return str(number / 2)

    qwen_rig.replies += [call("add", left=1, right=2), call("halve", number=3), "Done."]
    runner = runner_of(await qwen_rig.open())
    async for _ in runner:
        if len(qwen_rig.engine.log) == 1:
            runner.add_tools(halve)
        elif len(qwen_rig.engine.log) == 2:
            runner.remove_tools(add)
    assert [list(shown_tools(prompt)) for prompt in prompts(qwen_rig)] == [["add"], ["add", "halve"], ["halve"]]
    assert "<tool_response>\n1.5\n" in prompts(qwen_rig)[-1]


async def test_anthropics_memory_tool_takes_every_command_as_our_schema_spells_it(qwen_rig, tmp_path):
    commands = [
        {"command": "create", "path": "/memories/a", "file_text": "one\ntwo\n"},
        {"command": "str_replace", "path": "/memories/a", "old_str": "two", "new_str": "three"},
        {"command": "insert", "path": "/memories/a", "insert_line": 1, "insert_text": "two\n"},
        {"command": "rename", "old_path": "/memories/a", "new_path": "/memories/b"},
        {"command": "view", "path": "/memories/b", "view_range": [1, 3]},
        {"command": "delete", "path": "/memories/b"},
    ]
    qwen_rig.replies += [*(call("memory", **command) for command in commands), "Done."]
    await runner_of(await qwen_rig.open(), tools=[BetaAsyncLocalFilesystemMemoryTool(str(tmp_path))]).until_done()
    last = prompts(qwen_rig)[-1]
    shown = shown_tools(last)["memory"]["parameters"]["properties"]
    assert shown.keys() == {key for command in commands for key in command}
    assert set(shown["command"]["enum"]) == {command["command"] for command in commands}
    assert "2\ttwo" in last and "3\tthree" in last and "failed" not in last
    await assert_one_sequence(qwen_rig)


@pytest.mark.parametrize(
    ("kind", "name", "has", "lacks"),
    [
        ("bash_20241022", "bash", "restart", "path"),
        ("bash_20250124", "bash", "restart", "path"),
        ("text_editor_20241022", "str_replace_editor", "undo_edit", "insert_text"),
        ("text_editor_20250124", "str_replace_editor", "undo_edit", "insert_text"),
        ("text_editor_20250429", "str_replace_based_edit_tool", "old_str", "undo_edit"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text", "undo_edit"),
    ],
)
async def test_anthropics_bash_and_editor_are_shown_as_each_version_has_them(qwen_rig, kind, name, has, lacks):
    qwen_rig.replies.append(call(name, command="view"))
    client = Anthropic(await qwen_rig.open(), False).client().beta.messages
    tools = [{"type": kind, "name": name}]
    reply = await client.create(model="x", max_tokens=900, messages=[user("Go.")], tools=tools)
    schema = json.dumps(shown_tools(prompts(qwen_rig)[0])[name]["parameters"])
    assert f'"{has}"' in schema and f'"{lacks}"' not in schema
    assert (reply.content[-1].name, reply.content[-1].input) == (name, {"command": "view"})


async def respond(client, stream, **request):
    if not stream:
        return await client.responses.create(model="x", **request)
    async with client.responses.stream(model="x", **request) as events:
        return await events.get_final_response()


@BOTH
async def test_the_shells_and_apply_patch_go_there_and_back_as_their_own_items(qwen_rig, stream):
    client = Responses(await qwen_rig.open(), stream).openai()
    items = [user("Go.")]
    skill = {"name": "tidy", "description": "Tidies up.", "path": "/skills/tidy"}
    tools = [{"type": "local_shell"}, {"type": "apply_patch"}]
    tools.append({"type": "shell", "environment": {"type": "local", "skills": [skill]}})
    ran = [
        {"stdout": "out", "stderr": "err", "outcome": {"type": "exit", "exit_code": 2}},
        {"stdout": "", "stderr": "", "outcome": {"type": "timeout"}},
    ]
    for written, held, result in (
        (
            call("local_shell", command=["ls", "-l"], timeout_ms=5),
            {"action": {"type": "exec", "command": ["ls", "-l"], "env": {}, "timeout_ms": 5}},
            {"type": "local_shell_call_output", "output": "listed"},
        ),
        (
            call("shell", commands=["a", "b"]),
            {"action": {"commands": ["a", "b"]}},
            {"type": "shell_call_output", "output": ran},
        ),
        (
            call("apply_patch", operation="update_file", path="a", diff="@@\n-x\n+y\n"),
            {"operation": {"type": "update_file", "path": "a", "diff": "@@\n-x\n+y\n"}},
            {"type": "apply_patch_call_output", "status": "failed", "output": "No such line."},
        ),
        (
            call("apply_patch", operation="delete_file", path="a"),
            {"operation": {"type": "delete_file", "path": "a"}},
            {"type": "apply_patch_call_output", "status": "completed"},
        ),
        (
            call("shell", commands="not a list"),
            {"name": "shell", "arguments": '{"commands": "not a list"}'},
            {"type": "function_call_output", "output": "No."},
        ),
    ):
        qwen_rig.replies.append(written)
        output = (await respond(client, stream, input=items, tools=tools)).output
        item = output[-1].model_dump(exclude_none=True)
        assert item.items() >= {**held, "type": result["type"].removesuffix("_output")}.items()
        items += [*output, {**result, "id" if "local" in result["type"] else "call_id": item["call_id"]}]
    await respond(client, stream, input=items, tools=tools)
    last = prompts(qwen_rig)[-1]
    assert "tidy, in /skills/tidy: Tidies up." in shown_tools(last)["shell"]["description"]
    assert [part.partition("\n</tool_response>")[0] for part in last.split("<tool_response>\n")[1:]] == [
        "listed",
        "out\n[stderr]\nerr\n[Exit code 2]\n[The time ran out.]",
        "[The call failed.]\nNo such line.",
        "[The patch was applied.]",
        "No.",
    ]
    await assert_one_sequence(qwen_rig)


@BOTH
async def test_a_custom_tool_of_chat_completions_goes_there_and_back(qwen_rig, stream):
    client = qwen_rig.client(await qwen_rig.open())
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    qwen_rig.replies += [call("patch", input='*** "x"\n'), "Done."]
    reply = await client.chat.completions.create(model="x", messages=[user("Go.")], tools=tools, stream=stream)
    if stream:
        [made] = [tool_call async for chunk in reply for tool_call in chunk.choices[0].delta.tool_calls or ()]
    else:
        [made] = reply.choices[0].message.tool_calls
    made = made.model_dump(exclude_none=True, warnings=False)
    assert (made["type"], made["custom"]) == ("custom", {"name": "patch", "input": '*** "x"\n'})
    echo = {"role": "assistant", "reasoning_content": "So.", "tool_calls": [made]}
    result = {"role": "tool", "tool_call_id": made["id"], "content": "ok"}
    await client.chat.completions.create(model="x", messages=[user("Go."), echo, result], tools=tools)
    await assert_one_sequence(qwen_rig)


@BOTH
@KEYS
async def test_a_conversation_holds_its_items_and_each_response(qwen_rig, stream, keyless):
    client = Responses(await opened(qwen_rig, keyless), stream).openai()
    conversation = await client.conversations.create(items=[user("First."), user("Forget this.")], metadata={"a": "b"})
    [forgotten, _] = [item async for item in client.conversations.items.list(conversation.id, limit=1)]
    await client.conversations.items.delete(forgotten.id, conversation_id=conversation.id)
    qwen_rig.replies += [call("greet"), "Greeted."]
    request = {"conversation": conversation.id, "instructions": "Rule.", "tools": [GREET]}
    first = await respond(client, stream, input="Second.", **request)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Hello."}
    await client.conversations.items.create(conversation.id, items=[result])
    assert (await respond(client, stream, input=[], **request)).conversation.id == conversation.id
    last = prompts(qwen_rig)[-1]
    assert last.count("Rule.") == 1 and last.index("First.") < last.index("Second.") < last.index("Hello.")
    assert "Forget" not in last
    kinds = [item.type async for item in client.conversations.items.list(conversation.id, order="asc")]
    assert kinds == ["message", "message", "reasoning", "function_call", "function_call_output", "message"]
    await assert_one_sequence(qwen_rig)
    assert (await client.conversations.retrieve(conversation.id)).metadata == {"a": "b"}
    assert (await client.conversations.delete(conversation.id)).deleted
    with pytest.raises(openai.NotFoundError, match="no conversation"):
        await respond(client, stream, input="More.", **request)


async def test_a_conversation_is_bounded_and_only_its_own_episodes(qwen_rig, monkeypatch):
    monkeypatch.setattr("longrein.gateway.conversation_state.MAX_STATE_BYTES", 5000)
    client, other = [qwen_rig.client(await qwen_rig.open()) for _ in range(2)]
    conversation = await client.conversations.create(items=[user("z" * 3000)])
    with pytest.raises(openai.APIStatusError, match="may hold") as raised:
        await client.conversations.items.create(conversation.id, items=[user("z" * 3000)])
    assert raised.value.status_code == 413
    with pytest.raises(openai.BadRequestError, match=r"items\[0\]"):
        await client.conversations.items.create(conversation.id, items=[{"type": "compaction"}])
    assert len((await client.conversations.items.list(conversation.id)).data) == 1
    with pytest.raises(openai.NotFoundError):
        await other.conversations.items.list(conversation.id)


@KEYS
async def test_a_previous_response_carries_over_the_tools_that_were_found(qwen_rig, keyless):
    client = Responses(await opened(qwen_rig, keyless), False).openai()
    mail = {"type": "namespace", "name": "mail", "description": "Post.", "tools": [GREET | {"defer_loading": True}]}
    tools = [{"type": "tool_search", "execution": "client", "parameters": GREET["parameters"]}, mail]
    qwen_rig.replies += [call("tool_search"), call("mail__greet"), call("mail__greet")]
    reply = await respond(client, False, input="Go.", tools=tools)
    assert list(shown_tools(prompts(qwen_rig)[0])) == ["tool_search"]
    for result in ({"type": "tool_search_output", "tools": [mail]}, {"type": "function_call_output", "output": "ok"}):
        items = [{**result, "call_id": reply.output[-1].call_id}]
        reply = await respond(client, False, input=items, tools=tools[:1], previous_response_id=reply.id)
        assert (reply.output[-1].namespace, reply.output[-1].name) == ("mail", "greet")
    await assert_one_sequence(qwen_rig)
    restart(qwen_rig)
    with pytest.raises(openai.BadRequestError, match="does not hold"):
        await respond(client, False, input="More.", previous_response_id=reply.id)


class Greeting(pydantic.BaseModel):
    who: str


async def test_openais_parsed_replies_can_be_sent_back_as_they_are(qwen_rig):
    client = qwen_rig.client(await qwen_rig.open())
    tools = [openai.pydantic_function_tool(Greeting)]
    qwen_rig.replies += [call("Greeting", who="a"), "Done."] * 2
    message = (await client.chat.completions.parse(model="x", messages=[user("Go.")], tools=tools)).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    await client.chat.completions.parse(model="x", messages=[user("Go."), message.model_dump(), result], tools=tools)
    output = (await client.responses.parse(model="x", input="Go.", tools=tools)).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "ok"}
    echo = [item.model_dump(warnings=False) for item in output]
    await client.responses.parse(model="x", input=[user("Go."), *echo, result], tools=tools)
    assert output[-1].parsed_arguments == message.tool_calls[0].function.parsed_arguments == Greeting(who="a")
    for first, second in (prompts(qwen_rig)[:2], prompts(qwen_rig)[2:]):
        assert second.startswith(first + call("Greeting", who="a"))


@BOTH
async def test_googles_chat_calls_python_functions_and_keeps_its_history(qwen_rig, stream):
    def greet(first_name: str, times: int | None = None) -> str:
        """Greets someone."""
        return f"Hello, {first_name}."

    gemini = Gemini(await qwen_rig.open(), stream)
    qwen_rig.replies += [call("greet", first_name="Ada"), "I greeted her.", "Yes."]
    chat = gemini.client().chats.create(model="x", config=types.GenerateContentConfig(tools=[greet]))
    for text in ("Greet Ada.", "Really?"):
        if stream:
            assert [chunk async for chunk in await chat.send_message_stream(text)]
        else:
            assert await chat.send_message(text)
    _, second, last = prompts(qwen_rig)
    assert second.count("Greet Ada.") == 1 and second.count("<tool_response>\nHello, Ada.\n") == 1
    assert last.count("Hello, Ada.") == 1 and "I greeted her.<|im_end|>\n<|im_start|>user\nReally?" in last
    assert "nullable" not in last
