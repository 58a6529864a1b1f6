"""A template's own replies must survive the stop ids and the parser, or the model is refused for that use."""

import json

import pytest

from longrein.models.files import ModelFiles
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.types.errors import LongreinError
from tests.support.commands import longrein
from tests.support.gateway import gateway_rig, user
from tests.support.materials import Family
from tests.support.models import CHATML
from tests.support.writer import TOOLS, Writer


def add_stop_token(folder, control_text):
    token = ChatModel.load(ModelFiles(folder)).vocabulary.controls[control_text]
    stops = {"eos_token_id": [*ModelFiles(folder).eos_ids, token]}
    (folder / "generation_config.json").write_text(json.dumps(stops))
    return folder


def test_a_model_that_would_stop_after_its_reasoning_is_not_served(tmp_path):
    folder = add_stop_token(Family.named("llm-jp-llm-jp-4.1-8b-thinking").write(tmp_path / "model"), "<|end|>")
    (folder / "model.safetensors").touch()
    refusal = longrein("serve", "--model", folder, "--port", 0, "--run-dir", tmp_path / "run", code=1).stderr
    assert "would end early, at the stop token <|end|>" in " ".join(refusal.split()) and "eos_token_id" in refusal
    assert not (tmp_path / "run").exists()


def test_a_model_whose_reasoning_would_reach_the_harness_as_text_is_not_served(tmp_path):
    source = Family.named("qwen3").source.replace("think>", "ponder>")
    folder = Family("unknown", source, ["<|im_end|>"]).write(tmp_path)
    with pytest.raises(LongreinError, match=r"cannot be served for chat.*would be read as the text '<ponder>"):
        ChatModel.load(ModelFiles(folder)).require_readable_replies()


async def test_a_model_that_would_stop_inside_a_call_is_served_without_tools(tmp_path):
    folder = add_stop_token(Family.named("qwen3").write(tmp_path / "model"), "<tool_call>")
    async with gateway_rig(folder, tmp_path / "run") as rig:
        rig.policy.model.require_readable_replies()
        assert (await rig.chat(await rig.open(), [user("Q")]))[0] == 200
        status, answer = await rig.chat(await rig.open(), [user("Q")], tools=TOOLS)
    assert status == 400 and "would end early, at the stop token <tool_call>" in answer["error"]["message"]


@pytest.mark.parametrize("layout", ["files", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("name", "default"),
    [
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", None),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "cohere2"),
    ],
)
async def test_the_tool_use_template_serves_requests_with_tools_as_in_transformers(name, default, layout, tmp_path):
    family = Family.named(name)
    sources = {"default": Family.named(default).source if default else CHATML, "tool_use": family.source}
    folder = family.write(tmp_path / "model")
    if layout == "files":
        (folder / "chat_template.jinja").write_text(sources["default"])
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(sources["tool_use"])
    else:
        (folder / "chat_template.jinja").unlink()
        named = {"chat_template": [{"name": key, "template": source} for key, source in sources.items()]}
        (folder / layout).write_text(json.dumps(ModelFiles(folder).read_json(layout) | named))
    async with gateway_rig(folder, tmp_path / "run") as rig:
        writer = Writer(family, folder, rig.policy.model.require_readable_replies().traits)
        rig.replies += ["Hello.", rig.encode("".join(writer.write("", "", [("run", {"command": "ls"})])))]
        for tools in (None, TOOLS):
            _, answer = await rig.chat(await rig.open(), [user("Q")], tools=tools)
            prompt = rig.decode(rig.engine.log[-1].prompt)
            assert prompt == writer.render([user("Q")], tools=tools) and ("look_up" in prompt) == bool(tools)
    [call] = answer["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "run", "arguments": '{"command": "ls"}'}
