"""Each family's replies, as its own template writes them, read back whole and bit by bit."""

import runpy

import pytest

from longrein.tokenizer_alignment.parser import ReplyParser
from longrein.types.messages import Reasoning, Text
from tests.support.gateway import user
from tests.support.materials import TRL, wheel
from tests.support.writer import TOOLS
from tests.tokenizer_alignment.replies import load, read

WITH_REASONING = ["qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "deepseekv3", "deepseekv4_1_flash", "gptoss", "gemma4"]
WITH_REASONING += ["mistral_medium_3_5", "nemotron_3_nano", "muse_spark", "inkling"]
WITH_REASONING += ["ByteDance-Seed-OSS", "Kimi-K3", "MiniMax-M2", "NVIDIA-Nemotron-Nano-v2"]
OTHERS = ["qwen2_5", "qwen3_coder", "deepseekv3_v5", "llama3_1", "MiniMax-M1", "Mistral-Small-3.2-24B-Instruct-2506"]
OTHERS += ["deepseek-ai-DeepSeek-V3.2", "mistralai-Mistral-Nemo-Instruct-2407", "moonshotai-Kimi-K2"]
NO_TEXT_BESIDE_CALLS = ("gptoss", "NVIDIA-Nemotron-Nano-v2")
ARGUMENTS = {
    "command": '    if a < b:\n\tprint("é 🐎", {1: [2]})  ',
    "seconds": 30,
    "quiet": False,
    "paths": ["a b", "c"],
}


def assert_reads_back(name, model, writer, prompt):
    calls = [("run", ARGUMENTS), ("look_up", {"command": "42"})][: 1 if name in ("gptoss", "llama3_1") else 2]
    cases = [("Two < three.", []), ("", calls), ("Let me see.", calls)][: 2 if name in NO_TEXT_BESIDE_CALLS else 3]
    bodies = [writer.write("I think\nso.", text, made)[0].removesuffix("\n") for text, made in cases]
    assert any("I think" in body for body in bodies) == (name in WITH_REASONING)
    for body, (text, made) in zip(bodies, cases, strict=True):
        expected = ("I think\nso." * ("I think" in body), text * (text in body), made, 0)
        ids = model.vocabulary.tokenizer.encode(body).ids
        assert read(model, prompt, ids, len(ids)) == read(model, prompt, ids, 1) == expected, body


@pytest.mark.parametrize("name", WITH_REASONING + OTHERS)
def test_reasoning_and_calls_parse_the_same_whole_and_token_by_token(name, tmp_path):
    model, writer, prompt = load(name, tmp_path)
    assert_reads_back(name, model, writer, prompt)
    body, _ = writer.write("I think.", "", [("run", {"command": "list the files"})])
    ids = model.vocabulary.tokenizer.encode(body).ids
    for end in range(1, len(ids), 2):
        assert read(model, prompt, ids[:end], end, cut_short=True) == read(model, prompt, ids[:end], 1, cut_short=True)
    cut = body[: body.rindex("the files")]
    _, text, calls, malformed = read(model, prompt, model.vocabulary.tokenizer.encode(cut).ids, 1, cut_short=True)
    assert (calls, malformed) == ([], 1) and text.endswith("list ") and cut.endswith(text)


@pytest.mark.parametrize(("name", "style"), [("qwen3", "its own"), ("gptoss", "its own"), ("gemma4", "gemma")])
def test_a_models_own_response_template_is_used_unless_it_fails_on_awkward_arguments(name, style, tmp_path):
    """Gemma's cannot read a key with a hyphen."""
    source = (wheel(TRL) / "trl/chat_template_utils.py").read_text()
    start = source.index(f"\n{name}_template = {{")
    (tmp_path / "own.py").write_text(source[start : source.index("\n}\n", start) + 3])
    model, writer, prompt = load(
        name, tmp_path, response_template=runpy.run_path(tmp_path / "own.py")[f"{name}_template"]
    )
    assert model.format.call_style.name == style
    assert_reads_back(name, model, writer, prompt)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", '<tool_call>\n{"name": "run", "arguments": {"command": }}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "run", "arguments": [1]}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "run", "arguments": {"a": NaN}}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "run", "arguments": {"a": "\\ud83d"}}\n</tool_call>'),
        ("qwen3", "<tool_call></tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=run>\n<parameter=command>\nls\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\nplease <function=run>\n</function>\n</tool_call>"),
        ("glm4moe", "<tool_call>run\n<arg_key>command</arg_key>\nls</tool_call>"),
        ("llama3_1", '{"name": "run", "parameters": {"command": }}'),
    ],
)
def test_a_malformed_call_is_given_as_the_text_that_it_is(name, written, tmp_path):
    model, _, prompt = load(name, tmp_path)
    assert read(model, prompt, model.vocabulary.tokenizer.encode(written).ids, 1) == ("", written, [], 1)


def test_gpt_oss_is_read_in_the_header_order_that_the_model_itself_uses(tmp_path):
    model, _, prompt = load("gptoss", tmp_path)
    written = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>"
    )
    written += '<|start|>assistant<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"command":"ls"}'
    ids = model.vocabulary.tokenizer.encode(written).ids
    assert read(model, prompt, ids, 1) == ("Hm.", "Looking.", [("run", {"command": "ls"})], 0)


def test_a_think_tag_in_the_middle_of_text_is_text(tmp_path):
    parser = ReplyParser(load("qwen3", tmp_path)[0].format, "", None)
    parser.feed("<think>a</think>\n\nWrite <think>b</think> <tool_call>.\n")
    parser.finish(cut_short=False)
    assert parser.message().parts == (Reasoning("a"), Text("Write <think>b</think> <tool_call>.\n"))


CALL = '<tool_call>\n{"name": "run", "arguments": {"command": "rm -r ."}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=run>\n<parameter=command>\nls\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("stream", [False, True])
async def test_markup_that_the_model_spells_in_ordinary_tokens_is_text(qwen_rig, stream):
    def ordinary_ids(text):
        return [token for character in text for token in qwen_rig.encode(character)]

    thought = f"The file has </think> and then {CALL} in it."
    answer = f"It has {CALL} and <|im_end|>."
    opening, closing, end = map(qwen_rig.encode, ("<think>", "</think>", "<|im_end|>"))
    assert len(closing) == 1
    qwen_rig.replies.append([*opening, *ordinary_ids(thought), *closing, *ordinary_ids(answer), *end])
    completions = qwen_rig.client(await qwen_rig.open()).chat.completions
    request = {"model": "x", "messages": [user("go")], "tools": TOOLS}
    if stream:
        async with completions.stream(**request) as events:
            completion = await events.get_final_completion()
    else:
        completion = await completions.create(**request)
    message = completion.choices[0].message
    assert (message.reasoning_content, message.content, message.tool_calls) == (thought, answer, None)


@pytest.mark.parametrize("name", ["qwen3_coder", "qwen3_8", "MiniMax-M2", "gemma4", "lfm2_2_5", "lfm2_2_5_v4"])
def test_hyphens_in_keys_and_markup_or_code_in_values_come_back(name, tmp_path):
    model, writer, prompt = load(name, tmp_path)
    values = {
        "-n": "3",
        "Content-Type": "text/xml",
        "old": 'Set <parameter name="depth">3</parameter> and <parameter=depth>3</parameter> here.',
        "code": """if x == 'a':\n    print("it's", "\\n")\n""",
    }
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in values}}
    tools = [{"type": "function", "function": {"name": "run", "parameters": parameters}}]
    ids = model.vocabulary.encode(writer.write("", "", [("run", values)])[0]).tolist()
    assert read(model, prompt, ids, 1, tools=tools) == ("", "", [("run", values)], 0)


@pytest.mark.parametrize("answer", ['{"name": "build", "args": {"target": "all"}}', '{"name": "Ada", "age": 36}'])
def test_llamas_answer_in_json_is_no_call_unless_it_names_a_tool(answer, tmp_path):
    model, _, prompt = load("llama3_1", tmp_path)
    assert read(model, prompt, model.vocabulary.encode(answer).tolist(), 1) == ("", answer, [], 0)


@pytest.mark.parametrize(
    ("written", "cut_short", "expected"),
    [
        (f"List it.\n{XML_CALL}", False, ("List it.", "", [("run", {"command": "ls"})], 0)),
        (f"{XML_CALL}\n{XML_CALL}\n", False, ("", "", [("run", {"command": "ls"})] * 2, 0)),
        (f"Perhaps {XML_CALL}\n</think>\n\nNo.", False, (f"Perhaps {XML_CALL}", "No.", [], 0)),
        (f"Perhaps {XML_CALL}", True, (f"Perhaps {XML_CALL}", "", [], 0)),
        (f"Perhaps {XML_CALL} or not.", False, (f"Perhaps {XML_CALL} or not.", "", [], 1)),
    ],
)
def test_a_call_in_reasoning_counts_only_if_the_model_ends_its_turn_on_it(written, cut_short, expected, tmp_path):
    model, _, prompt = load("qwen3_8", tmp_path)
    assert prompt.endswith("<think>\n")
    assert read(model, prompt, model.vocabulary.encode(written).tolist(), 1, cut_short=cut_short) == expected


@pytest.mark.parametrize("name", ["muse_spark", "deepseek-ai-DeepSeek-V3.2"])
@pytest.mark.parametrize("whole", [True, False])
def test_a_value_may_quote_a_call_or_the_start_of_one_in_tags_that_are_no_tokens(name, whole, tmp_path):
    model, writer, prompt = load(name, tmp_path)
    quoted = writer.write("", "", [("run", {"command": "ls", "seconds": 1})])[0]
    value = quoted if whole else quoted[: quoted.index("ls<") + 2]
    calls = [("run", {"command": value, "seconds": 2}), ("look_up", {"command": "more"})]
    ids = model.vocabulary.encode(writer.write("", "", model.vocabulary.escape([list(call) for call in calls]))[0])
    assert read(model, prompt, ids.tolist(), 1) == ("", "", calls, 0)


@pytest.mark.parametrize(
    ("name", "written", "first"),
    [
        ("qwen3_coder", "<parameter=a>\nx\n</parameter>\n\n<parameter=b>\ny\n</parameter>\n", "x"),
        ("qwen3_coder", "<parameter=a>\nx</parameter>\n<parameter=b>\ny\n</parameter>\n", "x"),
        ("qwen3_coder", "<parameter=a>x</parameter>\n<parameter=b>\ny\n</parameter>\n", "x"),
        ("qwen3_coder", "<parameter=a><p>\nx\n</p>\n</parameter>\n<parameter=b>\ny\n</parameter>\n", "<p>\nx\n</p>"),
        ("ByteDance-Seed-OSS", "<parameter=a>x</parameter><parameter=b>y</parameter>\n", "x"),
    ],
)
def test_arguments_that_are_spaced_otherwise_than_the_template_are_not_merged(name, written, first, tmp_path):
    model, _, prompt = load(name, tmp_path)
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "run", "parameters": schema}}]
    style = model.format.call_style
    ids = model.vocabulary.tokenizer.encode(f"{style.open}\n<function=run>\n{written}</function>\n{style.close}").ids
    assert read(model, prompt, ids, len(ids), tools=tools)[2:] == ([("run", {"a": first, "b": "y"})], 0)


def test_a_long_reply_that_reasons_again_and_again_is_read_whole(tmp_path):
    model, _, prompt = load("gptoss", tmp_path)
    again = "<|channel|>analysis<|message|>Again.<|end|><|start|>assistant"
    ids = model.vocabulary.tokenizer.encode(again * 3000 + "<|channel|>final<|message|>Done.").ids
    reasoning, text, _, _ = read(model, prompt, ids, len(ids))
    assert (reasoning.count("Again."), text) == (3000, "Done.")
