"""A setting means the same on every model: thinking, effort, sparse tools, stop strings, tool_choice and schemas."""

import asyncio
import json
import re

import pytest

from longrein.diagnostics.audit import audit
from longrein.diagnostics.export import ExportFormat, export
from longrein.diagnostics.prompt_check import wrong_prompts
from longrein.models.files import ModelFiles
from longrein.orchestrator.sources.examples import DataSource, Reader
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.trajectories.reader import Trajectories
from longrein.types.episodes import Outcome, SampleRef
from longrein.types.errors import LongreinError
from tests.support.gateway import assert_trained_is_sampled, gateway_rig, user
from tests.support.materials import MORE_TEMPLATES, Family, by_tier, trl_templates
from tests.support.models import write_model
from tests.support.writer import TOOLS, Writer, tool

SAMPLE = ["qwen2_5", "qwen3", "qwen3_8", "glm4_7", "gptoss", "gemma4", "llama3_1", "deepseekv3_v5"]
EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"type": "object"}}}
BOUND = '{"name": "run", "parameters": {}}'
"""An answer that Llama's format would read as a call."""
CALL = '<tool_call>\n{"name": "run", "arguments": {"command": "ls"}}\n</tool_call>'
SPARSE = [
    {"name": "bare"},
    {"name": "nulls", "description": None, "parameters": None},
    {"name": "blank", "parameters": {}},
    {"name": "unexplained", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}},
]


def will_say(rig, text, end_token="<|im_end|>"):
    """The model writes this, over as many requests as it takes. Under a schema it writes BOUND."""
    ids = rig.encode(text + end_token)
    rig.engine.log.clear()

    def script(exchange):
        if "json_schema" in exchange.params:
            return rig.encode(BOUND + end_token)
        written = exchange.prompt[len(rig.engine.log[0].prompt) :]
        assert written == ids[: len(written)]
        return ids[len(written) :]

    rig.engine.script = script
    return ids


async def ask(rig, **fields):
    """The message, the finish reason and the episode's one sequence."""
    episode = await rig.open()
    status, answer = await rig.chat(episode, [user("Q")], **fields)
    assert status == 200, answer
    [sequence] = (await rig.read(episode))["sequences"]
    return answer["choices"][0]["message"], answer["choices"][0]["finish_reason"], sequence


def trained(sequence):
    return [token for token, on in zip(sequence["token_ids"], sequence["loss_mask"], strict=True) if on]


async def prompt_for(rig, route="/v1/chat/completions", **body):
    if "contents" not in body:
        body = {"model": "policy", "input" if "responses" in route else "messages": [user("Q")], **body}
    rig.engine.script = lambda _: rig.policy.model.stop_ids[:1]
    status, answer = await rig.request("POST", route, body, (await rig.open())["api_key"])
    assert status == 200, answer
    return rig.decode(rig.engine.log[-1].prompt)


def false_prompts(rig):
    with Trajectories.in_folder(rig.run.trajectories) as stored:
        return [text for e in stored.episodes() for _, text in wrong_prompts(rig.policy.model, e, stored.tree(e.id))]


async def check_thinking(rig, writer):
    gemini = {"contents": [{"parts": [{"text": "Q"}]}], "generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}}
    without = {
        await prompt_for(rig, reasoning_effort="none"),
        await prompt_for(rig, chat_template_kwargs={"enable_thinking": False}),
        await prompt_for(rig, enable_thinking=False),
        await prompt_for(rig, reasoning={"enabled": False}),
        await prompt_for(rig, "/v1/responses", reasoning={"effort": "none"}),
        await prompt_for(
            rig, "/v1/messages", max_tokens=9, thinking={"type": "disabled"}, output_config={"effort": "high"}
        ),
        await prompt_for(rig, "/v1beta/models/policy:generateContent", **gemini),
    }
    assert len(without) == 1
    efforts = [await prompt_for(rig, reasoning_effort=effort) for effort in EFFORTS[1:]]
    enabled = {
        await prompt_for(rig, enable_thinking=True),
        await prompt_for(rig, reasoning={"enabled": True}),
        await prompt_for(rig, thinking={"type": "enabled"}),
        await prompt_for(rig, "/v1/messages", max_tokens=9, thinking={"type": "adaptive"}),
        await prompt_for(rig, "/v1/messages", max_tokens=9, thinking={"type": "enabled", "budget_tokens": 1024}),
    }
    for switch in ("enable_thinking", "thinking"):
        on, off = (writer.render([user("Q")], **{switch: value}) for value in (True, False))
        if on != off:
            assert (without, enabled) == ({off}, {on}) and off not in efforts
            break


async def check_sparse_tools(rig, _):
    usual = await prompt_for(rig, tools=[tool(function["name"]) for function in SPARSE])
    prompt = await prompt_for(rig, tools=[{"type": "function", "function": function} for function in SPARSE])
    assert len(re.findall("None|null\\b", prompt)) == len(re.findall("None|null\\b", usual))
    assert all((function["name"] in prompt) == ("unexplained" in usual) for function in SPARSE)


async def check_stop_strings(rig, writer):
    body, end_token = writer.write("First STOP,\nthen STOP.", "Yes STOP no", [])
    will_say(rig, body, end_token)
    whole = (await ask(rig))[0]["content"]  # Some templates begin a reply with white space.
    assert whole.strip() == "Yes STOP no"
    ids = will_say(rig, body, end_token)
    message, reason, sequence = await ask(rig, stop=["STOP"])
    assert (message["content"], reason) == (whole.partition("STOP")[0], "stop")
    assert message.get("reasoning_content") == ("First STOP,\nthen STOP." if "First" in body else None)
    assert rig.decode(trained(sequence)).endswith("Yes STOP") and trained(sequence) == ids[: len(trained(sequence))]
    assert len(rig.engine.log) <= 3
    assert_trained_is_sampled([sequence], rig.engine.log)


async def check_stop_strings_in_calls(rig, writer):
    ids = will_say(rig, *writer.write("Hm STOP.", "", [("run", {"command": "echo STOP STOP"})]))
    message, _, sequence = await ask(rig, stop=["STOP"], tools=TOOLS)
    assert [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]] == [
        {"command": "echo STOP STOP"}
    ]
    assert trained(sequence) == ids


async def check_schema(rig, writer, **fields):
    body, end_token = writer.write("Um.", "In prose.", [], **fields)
    will_say(rig, body, end_token)
    message, reason, sequence = await ask(rig, response_format=SCHEMA, **fields)
    assert (message["content"], message.get("tool_calls"), reason) == (BOUND, None, "stop")
    assert message.get("reasoning_content") == ("Um." if "Um." in body else None)
    bound = rig.engine.log[-1]
    assert sequence["token_ids"] == bound.prompt + rig.encode(BOUND + end_token)
    assert rig.decode(trained(sequence)).strip() == body.partition("In prose.")[0].strip()


async def check_schema_beside_tools(rig, writer):
    await check_schema(rig, writer, tools=TOOLS)
    ids = will_say(rig, *writer.write("Hm.", "", [("run", {"command": "ls"})]))
    message, reason, sequence = await ask(rig, response_format=SCHEMA, tools=TOOLS)
    assert ([call["function"]["name"] for call in message["tool_calls"]], reason) == (["run"], "tool_calls")
    assert trained(sequence) == ids


async def check_named_tool(rig, writer):
    body, end_token = writer.write("", "", [("act", {"command": "ls"})])
    optional = tool("act")
    optional["function"]["parameters"]["required"] = []

    def carry_on(exchange):
        """The model writes the rest of the call. If the prompt leaves the name open, it makes that longer."""
        prompt = re.sub(r"(?<=\[CALL_ID\])\w+", "sampled00", rig.decode(exchange.prompt))  # The gateway drew one.
        name_end = body.rindex("act", 0, body.index("command")) + 3
        after_name = prompt[prompt.rindex("act") + 3 :]
        rest = body[name_end:].removeprefix(after_name) if after_name else "_all" + body[name_end:]
        return rig.encode(rest + end_token)

    rig.engine.script = carry_on
    for act in (tool("act"), optional):
        choice = {"type": "function", "function": {"name": "act"}}
        message, _, _ = await ask(rig, tools=[act, tool("act_all")], tool_choice=choice)
        assert [call["function"] for call in message["tool_calls"]] == [
            {"name": "act", "arguments": '{"command": "ls"}'}
        ]


async def check_next_prompt(rig, writer):
    """A reply that was sampled in stages goes back as history, in a prompt that `false_prompts` checks."""
    for fields, text in (({"stop": ["STOP"]}, "Yes "), ({"response_format": SCHEMA}, BOUND)):
        episode = await rig.open()
        will_say(rig, *writer.write("Hm STOP.", "Yes STOP no", []))
        message = (await rig.chat(episode, [user("Q")], **fields))[1]["choices"][0]["message"]
        rig.engine.script = lambda _: rig.policy.model.stop_ids[:1]
        assert (await rig.chat(episode, [user("Q"), message, user("More")]))[0] == 200
        prompt = rig.decode(rig.engine.log[-1].prompt)
        assert text.strip() in prompt and "Yes STOP" not in prompt


async def check_template(name, folder, subtests):
    family = Family.named(name)
    async with gateway_rig(family.write(folder / "model"), folder / "run") as rig:
        model = rig.policy.model
        writer = Writer(family, folder / "model", model.traits)
        checks = [check_thinking, check_stop_strings, check_schema, check_next_prompt]
        if model.format.call_style:
            checks += [check_sparse_tools, check_stop_strings_in_calls, check_schema_beside_tools, check_named_tool]
        for check in checks:
            with subtests.test(f"{name}: {check.__name__}"):
                await check(rig, writer)
        assert not false_prompts(rig)


@pytest.mark.parametrize("name", by_tier(SAMPLE, default=["qwen3", "gptoss"]))
async def test_settings_mean_the_same_on_a_sample_of_templates(name, tmp_path, subtests):
    await check_template(name, tmp_path, subtests)


@pytest.mark.real(area="templates")
async def test_settings_mean_the_same_on_every_template(tmp_path, subtests):
    for name in [*trl_templates(), *MORE_TEMPLATES]:
        if not re.match("idefics|llava|smolvlm$", name):  # They take no plain text.
            await check_template(name, tmp_path / name, subtests)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        # For none, minimal, low, medium, high, xhigh and max.
        ("gptoss", ["low", "low", "low", "medium", "high", "high", "high"]),
        ("qwen3_8", [{"enable_thinking": False}, "low", "low", "medium", "xhigh", "xhigh", "xhigh"]),
        ("mistral_medium_3_5", ["none", "high", "high", "high", "high", "high", "high"]),
        ("muse_spark", ["low", "low", "low", "medium", "high", "xhigh", "xhigh"]),
        ("glm5_3", ["low", "low", "low", "high", "high", "max", "max"]),
        ("nemotron_3_super", [{"enable_thinking": False}, *[{"low_effort": True}] * 2, {}, {}, {}, {}]),
        ("ByteDance-Seed-OSS", [{"thinking_budget": 0}, {}, {}, {}, {}, {}, {}]),
        ("qwen3_thinking_2507", [{}] * 7),
    ],
)
async def test_an_effort_becomes_the_nearest_that_the_template_has(rig_for, tmp_path, name, arguments):
    rig = await rig_for(name)
    writer = Writer(Family.named(name), tmp_path / name, rig.policy.model.traits)
    for effort, expected_argument in zip(EFFORTS, arguments, strict=True):
        expected = writer.render(
            [user("Q")],
            **({"reasoning_effort": expected_argument} if isinstance(expected_argument, str) else expected_argument),
        )
        assert await prompt_for(rig, reasoning_effort=effort) == expected, effort
    status, problem = await rig.chat(await rig.open(), [user("Q")], reasoning_effort="hihg")
    assert status == 400 and "'hihg'" in problem["error"]["message"]


async def streamed(rig, **fields):
    rig.engine.before_token = lambda _: asyncio.sleep(0.004)
    create = rig.client(await rig.open()).chat.completions.create
    stream = await create(model="x", messages=[user("Q")], stream=True, logprobs=True, **fields)
    choices = [choice async for chunk in stream for choice in chunk.choices]
    reasoning = "".join(getattr(choice.delta, "reasoning_content", None) or "" for choice in choices)
    tokens = "".join(entry.token for choice in choices if choice.logprobs for entry in choice.logprobs.content)
    return reasoning, "".join(choice.delta.content or "" for choice in choices), tokens


async def test_a_stream_shows_nothing_that_is_taken_back_or_follows_a_stop_string(qwen_rig):
    thought = "<think>\nOne.\n\nTwo.\n</think>\n\n"
    will_say(qwen_rig, thought + "In prose, at some length.\n\nMore.")
    for fields in ({}, {"tools": TOOLS}):
        assert await streamed(qwen_rig, response_format=SCHEMA, **fields) == ("One.\n\nTwo.", BOUND, thought + BOUND)
        qwen_rig.engine.log.clear()
    assert (await streamed(qwen_rig, stop=["\n"]))[:2] == ("One.\n\nTwo.", "In prose, at some length.")


@pytest.mark.parametrize("fields", [{"stop": ["."]}, {"response_format": SCHEMA}], ids=["stop", "schema"])
async def test_the_limit_on_tokens_holds_over_all_the_requests_of_a_reply(qwen_rig, fields):
    thought = "<think>\nOne. Two.\n</think>"
    for limit in range(1, len(qwen_rig.encode(thought)) + 5):
        will_say(qwen_rig, thought + "\n\nIn prose, at some length")
        _, reason, sequence = await ask(qwen_rig, max_tokens=limit, **fields)
        assert (reason, len(sequence["token_ids"]) - len(qwen_rig.engine.log[0].prompt)) == ("length", limit)


async def test_sglangs_report_of_nan_is_a_fault_and_no_stop_string(qwen_rig, monkeypatch):
    will_say(qwen_rig, "Then NaN happened again")
    assert (await ask(qwen_rig, stop=["NaN happened"]))[0]["content"] == "Then "
    will_say(qwen_rig, "Yes")
    monkeypatch.setattr(qwen_rig.engine, "_finish_reason", lambda *_: {"type": "stop", "matched": "NaN happened"})
    episode = await qwen_rig.open()
    status, problem = await qwen_rig.chat(episode, [user("Q")], stop=["."])
    assert status >= 500 and "NaN" in problem["error"]["message"]
    assert (await qwen_rig.read(episode))["status"] == "failed"


async def test_text_may_come_before_a_call_and_a_demanded_call_needs_no_schema(qwen_rig):
    will_say(qwen_rig, f"Let me look.\n{CALL}")
    message, _, _ = await ask(qwen_rig, response_format=SCHEMA, tools=TOOLS)
    assert (message["content"], len(message["tool_calls"])) == ("Let me look.", 1)
    rest = will_say(qwen_rig, CALL.partition('"name": "')[2])
    message, _, sequence = await ask(qwen_rig, response_format=SCHEMA, tools=TOOLS, tool_choice="required")
    assert (len(message["tool_calls"]), trained(sequence)) == (1, rest)


async def test_the_trainer_gets_the_reasoning_of_a_reply_and_not_its_bound_answer(qwen_rig):
    from longrein.trainer.objectives.experience import LoadedEpisode, experience_of

    thought = qwen_rig.encode("<think>\nHm.\n</think>\n\n")
    will_say(qwen_rig, "<think>\nHm.\n</think>\n\nIn prose.")
    await ask(qwen_rig, response_format=SCHEMA)
    with Trajectories.in_folder(qwen_rig.run.trajectories) as stored:
        [episode] = stored.episodes()
        tree = stored.tree(episode.id)
    [turn] = tree.turns
    outcome = Outcome(len(turn.sampled), token_rewards={0: [1.0] * len(turn.sampled)})
    experience = experience_of({episode.id: LoadedEpisode(tree=tree, outcome=outcome)}, [(SampleRef(episode.id),)])
    [sample] = experience.batch.samples
    prompt = qwen_rig.engine.log[0].prompt
    assert experience.batch.targets.tokens.tolist() == thought
    assert sample.ids.tolist() == prompt + thought[:-1] and sample.positions[0] == len(prompt) - 1
    assert experience.rewards.tokens.tolist() == [1] * (len(thought) - 1) + [2 + len(qwen_rig.encode(BOUND))]


async def test_audit_scores_the_reasoning_of_a_reply_and_not_its_bound_answer(tmp_path):
    folder = write_model(tmp_path / "model", vocab_size=512)
    config = (folder / "config.json").read_text()
    (Family.named("qwen3").write(folder) / "config.json").write_text(config)
    async with gateway_rig(folder, tmp_path / "run") as rig:
        for thought in ("<think>\nHm.\n</think>\n\n", ""):
            will_say(rig, thought + "In prose.")
            await ask(rig, response_format=SCHEMA)
        report = audit(rig.run.policy(), sample=8)
        assert (report.rescored_turns, report.rescored_tokens) == (1, len(rig.encode("<think>\nHm.\n</think>\n\n")))
    # The scripted engine makes its logprobs up.
    assert report.prompts_checked == 2 and len(report.problems) == 1 and "promise 1" in report.problems[0]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink"])
async def test_a_runs_arguments_win_and_audit_export_and_fine_tuning_render_the_same(rig_for, tmp_path, name):
    thinks = name != "qwen3"  # Not what the template does by default.
    rig = await rig_for(name, arguments={"enable_thinking": thinks}, any_key=True)
    writer = Writer(Family.named(name), tmp_path / name, rig.policy.model.traits)
    expected = writer.render([user("Q")], enable_thinking=thinks)
    assert expected != writer.render([user("Q")])
    assert await prompt_for(rig, reasoning_effort="none" if thinks else "high") == expected

    will_say(rig, *writer.write("Hm.", "Yes.", [], enable_thinking=thinks))
    keyless = {"api_key": "any"}
    message = (await rig.chat(keyless, [user("Q")]))[1]["choices"][0]["message"]
    assert rig.decode(rig.engine.log[0].prompt) == expected and not false_prompts(rig)

    export(rig.run, ExportFormat.SFT, tmp_path / "exported.jsonl")
    row = json.loads((tmp_path / "exported.jsonl").read_text().splitlines()[-1])
    files = ModelFiles(tmp_path / name)
    plain_row = {"messages": row["messages"]}
    # The row carries the arguments. A row without them gets them from the fine-tuning run's config.
    for given, model in ((row, ChatModel.load(files)), (plain_row, rig.policy.model)):
        (tmp_path / "row.jsonl").write_text(json.dumps(given))
        [[branch]] = Reader(model, files, "chats", 0).read(DataSource(source=str(tmp_path / "row.jsonl")))
        assert rig.decode(memoryview(branch.ids).cast("i")[: branch.spans[0][0]]) == expected

    rig.engine.script = lambda _: rig.policy.model.stop_ids[:1]
    await rig.chat(keyless, [user("Q"), message, user("More")])
    with Trajectories.in_folder(rig.run.trajectories) as stored:
        assert [len(stored.tree(episode.id).turns) for episode in stored.episodes()] == [1, 2]


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("qwen3", {"enable_thinkng": False}, "enable_thinkng: .* does not use it. Did you mean 'enable_thinking'"),
        ("qwen3", {"reasoning_effort": "low"}, "reasoning_effort: .* does not use it"),
        ("qwen3", {"messages": []}, "messages: .* does not use it"),
        ("qwen3", {"enable_thinking": "false"}, "must be true or false"),
        ("qwen3_thinking_2507", {"enable_thinking": False}, "enable_thinking: .* does not use it"),
        ("gptoss", {"reasoning_effort": "none"}, "no way to turn thinking off"),
        ("gptoss", {"reasoning_effort": "hihg"}, "cannot be 'hihg'"),
    ],
)
def test_an_argument_of_a_run_that_would_have_no_effect_is_refused_by_name(tmp_path, name, arguments, words):
    with pytest.raises(LongreinError, match=words):
        ChatModel.load(ModelFiles(Family.named(name).write(tmp_path)), arguments=arguments)
