"""Tool calls and reasoning through the official client."""

import json

import pytest

from tests.support.gateway import assert_trained_is_sampled, assistant, user
from tests.support.materials import Family, by_tier
from tests.support.writer import TOOLS, Writer

CALL = '<tool_call>\n{"name": "run", "arguments": {"command":   "ls"}}\n</tool_call>'
NAMED = {"type": "function", "function": {"name": "look_up"}}


def results_for(message):
    return [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in message["tool_calls"]]


async def test_parallel_calls_stream_as_they_come_whole_and_continue_one_sequence(rig_for):
    rig = await rig_for("qwen3")
    episode = await rig.open()
    messages = [user("go")]
    rig.replies += [f"<think>\nHm.\n</think>\n\nLooking.\n{CALL}\n{CALL}"] * 2
    async with rig.client(episode).chat.completions.stream(model="x", messages=messages, tools=TOOLS) as stream:
        first = (await stream.get_final_completion()).choices[0]
    messages += [first.message.model_dump(), *results_for(first.message.model_dump())]
    second = (await rig.client(episode).chat.completions.create(model="x", messages=messages, tools=TOOLS)).choices[0]
    for choice in (first, second):
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Looking.")
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"command": "ls"}] * 2
        assert choice.finish_reason == "tool_calls"
    assert len({call.id for choice in (first, second) for call in choice.message.tool_calls}) == 4
    [sequence] = (await rig.read(episode))["sequences"]
    assert_trained_is_sampled([sequence], rig.engine.log)


async def test_a_malformed_call_is_text_is_recorded_and_is_counted(rig_for):
    rig = await rig_for("qwen3")
    episode = await rig.open()
    rig.replies.append(broken := CALL.replace("}}", "}"))
    [choice] = (await rig.chat(episode, [user("go")], tools=TOOLS))[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (broken, "stop")
    await rig.chat(episode, [user("go"), choice["message"], user("again")], tools=TOOLS)
    assert len((await rig.read(episode))["sequences"]) == 1
    assert "longrein_malformed_tool_calls_total 1.0" in (await rig.request("GET", "/metrics"))[1]


FORCED = ["qwen2_5", "qwen3", "qwen3_5_think", "glm4_7", "gptoss", "gemma4", "gemma4_v10", "llama3_1", "deepseekv3"]
FORCED += ["mistral_medium_3_5", "nemotron_3_nano", "moonshotai-Kimi-K2", "MiniMax-M2", "ByteDance-Seed-OSS"]


@pytest.mark.parametrize("name", by_tier(FORCED, default=["qwen3", "qwen3_5_think", "gptoss", "llama3_1"]))
async def test_a_demanded_call_is_opened_for_the_model_and_that_opening_is_not_trained(rig_for, name, tmp_path):
    rig = await rig_for(name)
    writer = Writer(Family.named(name), tmp_path / name, rig.policy.model.traits)
    body, end_token = writer.write("", "", [("look_up", {"command": "ls"})])

    def carry_on(exchange):
        """The model writes the rest of the call, from wherever the prompt stops."""
        prompt = rig.decode(exchange.prompt)
        spans = ((start, end) for end in range(len(body)) for start in range(end) if prompt.endswith(body[start:end]))
        _, done = max(spans, key=lambda span: span[1] - span[0])
        return rig.encode(body[done:] + end_token)

    rig.engine.script = carry_on
    for choice in ("required", NAMED):
        episode = await rig.open()
        message = (await rig.chat(episode, [user("go")], tools=TOOLS, tool_choice=choice))[1]["choices"][0]["message"]
        assert [call["function"] for call in message["tool_calls"]] == [
            {"name": "look_up", "arguments": '{"command": "ls"}'}
        ]
        assert ("look_up" in rig.decode(sampled.token for sampled in rig.engine.log[-1].output)) == (
            choice == "required"
        )
        await rig.chat(episode, [user("go"), message, *results_for(message)], tools=TOOLS, tool_choice=choice)
        sequences = (await rig.read(episode))["sequences"]
        assert_trained_is_sampled(sequences, rig.engine.log[-2:])
        # These templates leave the generation prompt's reasoning tag out of a turn that has no reasoning.
        assert (len(sequences) > 1) == (name in ("gemma4_v10", "deepseekv3", "nemotron_3_nano", "MiniMax-M2", "glm4_7"))


async def test_tool_choice_none_shows_the_tools_and_reads_no_call(rig_for):
    rig = await rig_for("qwen3")
    rig.replies.append(CALL)
    _, answer = await rig.chat(await rig.open(), [user("go")], tools=TOOLS, tool_choice="none")
    assert answer["choices"][0]["message"] == assistant(CALL) and "look_up" in rig.decode(rig.engine.log[0].prompt)


async def test_a_second_call_is_withheld_when_parallel_calls_are_off_and_the_model_never_sees_it_again(rig_for):
    rig = await rig_for("qwen3")
    episode = await rig.open()
    rig.replies.append(f"{CALL}\n{CALL.replace('ls', 'surplus')}")
    message = (await rig.chat(episode, [user("go")], tools=TOOLS, parallel_tool_calls=False))[1]["choices"][0][
        "message"
    ]
    await rig.chat(episode, [user("go"), message, *results_for(message)], tools=TOOLS)
    assert len(message["tool_calls"]) == 1 and "surplus" not in rig.decode(rig.engine.log[1].prompt)


async def test_kimi_sees_its_own_call_id_whatever_the_harness_calls_it(rig_for):
    rig = await rig_for("moonshotai-Kimi-K2")
    episode = await rig.open()
    call = "<|tool_call_begin|>functions.run:7<|tool_call_argument_begin|>{}<|tool_call_end|>"
    rig.replies.append(f"<|tool_calls_section_begin|>{call}<|tool_calls_section_end|>")
    message = (await rig.chat(episode, [user("go")], tools=TOOLS))[1]["choices"][0]["message"]
    message["tool_calls"][0]["id"] = "renamed"
    await rig.chat(episode, [user("go"), message, *results_for(message)], tools=TOOLS)
    prompt = rig.decode(rig.engine.log[1].prompt)
    assert "Return of functions.run:7" in prompt and "renamed" not in prompt


async def test_template_settings_reach_the_template(rig_for):
    qwen = await rig_for("qwen3")
    oss = await rig_for("gptoss")
    await qwen.chat(await qwen.open(), [user("go")], chat_template_kwargs={"enable_thinking": False})
    await oss.chat(await oss.open(), [user("go")], reasoning_effort="high")
    assert qwen.decode(qwen.engine.log[0].prompt).endswith("<think>\n\n</think>\n\n")
    assert "Reasoning: high" in oss.decode(oss.engine.log[0].prompt)


@pytest.mark.parametrize(
    ("name", "role", "shown"),
    [
        ("qwen3", "system", "<|im_start|>system\nrule"),
        ("qwen3", "developer", "<|im_start|>system\nrule"),
        ("qwen3_5_think", "system", "<|im_start|>user\nrule"),
        ("gptoss", "system", "<|start|>user<|message|>rule"),
        ("gemma3", "developer", "<start_of_turn>user\nmore\n\nrule"),
    ],
)
async def test_a_late_instruction_is_shown_under_a_role_that_the_template_has(rig_for, name, role, shown):
    rig = await rig_for(name)
    await rig.chat(await rig.open(), [user("go"), assistant("ok"), user("more"), {"role": role, "content": "rule"}])
    assert shown in rig.decode(rig.engine.log[0].prompt)


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("smollm2", {"tools": TOOLS}, "has no tool calls"),
        (
            "phi3",
            {"messages": [user("go"), assistant(""), {"role": "tool", "content": "x"}]},
            "leave out the tool results",
        ),
        ("qwen3", {"tools": TOOLS[:1], "tool_choice": NAMED}, "not in tools"),
        ("qwen3", {"tools": [{"type": "web_search"}]}, "tools[0]"),
        ("qwen3", {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
    ],
)
async def test_what_the_template_cannot_honour_is_named(rig_for, name, fields, words):
    rig = await rig_for(name)
    status, problem = await rig.chat(await rig.open(), **{"messages": [user("go")]} | fields)
    assert status == 400 and words in problem["error"]["message"] and not rig.engine.log
