"""None of llama.cpp's templates is silently broken: each is refused by name, or its replies reach the harness whole.

The judge is not the start-up trial. transformers writes each reply, a scripted engine samples it until one of the
gateway's stop ids, and the test reads what a harness gets over HTTP.
"""

import json

import pytest

from longrein.models.files import ModelFiles
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.types.errors import LongreinError
from tests.support.gateway import gateway_rig, user
from tests.support.materials import Family, by_tier, llama_cpp_templates
from tests.support.writer import TOOLS, Writer

THOUGHT = "Six times seven."
ANSWER = "It is 42."
ARGUMENTS = {"command": "ls -l", "seconds": 3}
THINKING = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
REFUSED = {
    "CohereForAI-c4ai-command-r-plus-tool_use": "cannot render a plain conversation",
    "IFM-K2-Horizon": "cannot render a plain conversation",
    "MiniMaxAI-MiniMax-Music3-tts": "cannot render a plain conversation",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": "cannot render a plain conversation",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "cannot render a plain conversation",
    "Qwen3-ASR": "cannot be served for chat.*<asr_text>",
    "Zyphra-ZONOS3-Mini-tts": "cannot render a plain conversation",
    "fireworks-ai-llama-3-firefunction-v2": "cannot render a plain conversation",
    "google-translategemma-4b-it": "cannot render a plain conversation",
    "hexgrad-Kokoro-82M-tts": "cannot render a plain conversation",
    "n4ze3m-tiny-voca-tts": "cannot render a plain conversation",
}
WITHOUT_CALLS = ["HuggingFaceTB-SmolLM3-3B", "LFM2-8B-A1B", "LFM2.5-Instruct", "google-gemma-2-2b-it"]
WITHOUT_CALLS += ["ibm-granite-granite-3.3-2B-Instruct", "llama-cpp-rwkv-world", "microsoft-Phi-3.5-mini-instruct"]
TOOLS_REFUSED = dict.fromkeys(WITHOUT_CALLS, "has no tool calls") | {
    # It writes a call as a second message, after the token that ends its first.
    "GigaChat3-10B-A1.8B": "cannot read, such as",
    # These fail in transformers too.
    "Kimi-K2-Instruct": "fails on a tool call (access to attribute 'append'",
    "Kimi-K2-Thinking": "fails on a tool call (access to attribute 'append'",
    "llama-cpp-deepseek-r1": "fails on a tool call (Object of type generator",
}
SAMPLE = ["llm-jp-llm-jp-4.1-8b-thinking", "Apriel-1.6-15b-Thinker-fixed", "Qwen3-ASR", "Kimi-K2-Instruct"]
SAMPLE += ["Apertus-8B-Instruct", "Cohere2MoE", "CohereForAI-c4ai-command-r7b-12-2024-tool_use", "MiniMax-M3"]
SAMPLE += ["GigaChat3-10B-A1.8B", "GigaChat3.1-10B-A1.8B", "olmo3_instruct", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"]
SAMPLE += ["meetkai-functionary-medium-v3.2", "openbmb-MiniCPM5-1B", "tencent-Hy3", "upstage-Solar-Open-100B"]


async def check_template(name, folder):
    family = Family.named(name)
    files = ModelFiles(family.write(folder / "model"))
    if name in REFUSED:
        with pytest.raises(LongreinError, match=REFUSED[name]):
            ChatModel.load(files).require_readable_replies()
        return
    async with gateway_rig(files.folder, folder / "run") as rig:
        writer = Writer(family, files.folder, rig.policy.model.require_readable_replies().traits)
        for variables in ({}, {key: value for key, value in THINKING.items() if key in family.source}):
            await check_reply(rig, writer, ANSWER, [], variables)
            if name not in TOOLS_REFUSED:
                await check_reply(rig, writer, "", [("run", ARGUMENTS)], variables)
        if name in TOOLS_REFUSED:
            status, answer = await rig.chat(await rig.open(), [user("Q")], tools=TOOLS)
            assert status == 400 and TOOLS_REFUSED[name] in answer["error"]["message"]


async def check_reply(rig, writer, text, calls, variables):
    body, end_token = writer.write(THOUGHT, text, calls, **variables)
    rig.replies.append(rig.encode(body + end_token))
    fields = {"tools": TOOLS if calls else None, "chat_template_kwargs": variables}
    status, answer = await rig.chat(await rig.open(), [user("Q")], **fields)
    assert status == 200, answer
    [choice] = answer["choices"]
    message = choice["message"]
    assert (message["content"] or "").strip() == text, body
    assert (message.get("reasoning_content") or "") == (THOUGHT if THOUGHT in body else ""), body
    functions = [call["function"] for call in message.get("tool_calls", ())]
    assert [(function["name"], json.loads(function["arguments"])) for function in functions] == calls, body
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    "name", by_tier(SAMPLE, default=["Qwen3-ASR", "Kimi-K2-Instruct", "Apertus-8B-Instruct", "MiniMax-M3"])
)
async def test_a_template_is_served_whole_or_refused_by_name(name, tmp_path):
    await check_template(name, tmp_path)


@pytest.mark.real(area="templates")
async def test_each_of_llama_cpps_templates_is_served_whole_or_refused_by_name(tmp_path, subtests):
    assert len(llama_cpp_templates()) == 82
    for name in llama_cpp_templates():
        with subtests.test(name):
            await check_template(name, tmp_path / name)
