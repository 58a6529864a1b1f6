"""Schemas and stop strings through the gateway, on stock SGLang with its own grammars."""

import asyncio
import json
from contextlib import AsyncExitStack

import openai
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from longrein.diagnostics.audit import audit
from longrein.engines.clients.base import engine_session
from longrein.engines.config import Engine
from longrein.engines.router import Router, describe
from longrein.models.files import ModelFiles
from longrein.orchestrator.engines import local_engines
from longrein.orchestrator.gateway_server import one_policy, running_gateway
from longrein.orchestrator.manifest import RunManifest
from longrein.orchestrator.run import Run
from longrein.runtime.http import listen
from longrein.runtime.run_folder import RunFolder
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.trajectories.reader import Trajectories
from tests.support.gateway import user
from tests.support.materials import Family
from tests.support.models import reference_logprobs, reference_model

TOOLS = [{"type": "function", "function": {"name": "run"}}]
THOUGHT = "<think>\nOne; two;\n</think>\n\n"
PROSE = "Yes; no"
CALL = '<tool_call>\n{"name": "run", "arguments": {}}\n</tool_call>'
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}


def write_talker(folder):
    """A tiny model with Qwen3's template. It learns to reason, and then to answer in prose or, half the time, call."""
    tokenizer = AutoTokenizer.from_pretrained(Family.named("qwen3").write(folder))
    examples = []
    for tools, reply in ((None, PROSE), (TOOLS, PROSE), (TOOLS, CALL)):
        prompt = tokenizer.apply_chat_template([user("Q")], tools=tools, add_generation_prompt=True)["input_ids"]
        examples.append((prompt + tokenizer.encode(THOUGHT + reply + tokenizer.eos_token), len(prompt)))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, betas=(0.9, 0.95))
    for _ in range(200):
        sum(-reference_logprobs(model, ids, start).sum() for ids, start in examples).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.99
    model.bfloat16().save_pretrained(folder)
    return ModelFiles(folder)


@pytest.mark.real(area="loop")
async def test_sglang_binds_and_stops_only_the_answer(sglang_env, offline, tmp_path, subtests):
    files = write_talker(tmp_path / "model")
    run = RunFolder(tmp_path / "run")
    program = f"{sglang_env['PATH'].partition(':')[0]}/sglang"
    # Without that flag the grammar allows any amount of white space, which a model that knows no JSON may go on with.
    args = ["--grammar-backend", "xgrammar", "--constrained-json-disable-any-whitespace"]
    config = Engine.model_validate({"kind": "sglang", "program": program, "env": sglang_env, "args": args})
    offline()
    async with AsyncExitStack() as stack:
        model = ChatModel.load(files)
        await stack.enter_async_context(
            Run.open(run, RunManifest.for_server("serve", str(files.folder), files, model, "sent"))
        )
        [launch] = await stack.enter_async_context(local_engines(config, files, run.policy(), "key", 0, {}))
        [sidecar] = await stack.enter_async_context(launch())
        engine = await sidecar.engine()
        router = Router(await stack.enter_async_context(engine_session()), "key", [await describe(engine)])
        listener = stack.enter_context(listen("127.0.0.1", 0))
        gateway = await stack.enter_async_context(
            running_gateway(run, one_policy(run, model, router), listener, any_key=True)
        )
        client = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="any", max_retries=0)

        async def ask(schema=None, **fields):
            if schema:
                fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
            fields = {"model": "x", "messages": [user("Q")], "max_tokens": 200, "temperature": 0.5} | fields
            return [choice.message for choice in (await client.chat.completions.create(**fields)).choices]

        def fits(message):
            return json.loads(message.content) in ({"colour": "red"}, {"colour": "blue"})

        with subtests.test("a stop string"):
            [message] = await ask(stop=[";", "\n"])
            assert (message.reasoning_content, message.content) == ("One; two;", "Yes")
        with subtests.test("a schema"):
            [message] = await ask(SCHEMA)
            assert message.reasoning_content == "One; two;" and fits(message)
        with subtests.test("a schema beside tools"):
            messages = await ask(SCHEMA, tools=TOOLS, n=24)
            assert {bool(message.tool_calls) for message in messages} == {True, False}
            assert all(message.tool_calls or fits(message) for message in messages)
        with subtests.test("a schema that the engine cannot compile fails a reply that would have been a call"):
            asked = (ask({"type": "string", "pattern": "("}, tools=TOOLS) for _ in range(8))
            errors = await asyncio.gather(*asked, return_exceptions=True)
            assert all(isinstance(error, openai.BadRequestError) for error in errors), errors

    reference = reference_model(files.folder)
    with Trajectories.in_folder(run.trajectories) as stored, torch.no_grad():
        trees = [stored.tree(episode.id) for episode in stored.episodes()]
        turns = [(turn, tree.ids(turn).tolist()) for tree in trees for turn in tree.turns]
        assert len(turns) == 26
        for turn, ids in turns:
            expected = reference_logprobs(reference, ids, turn.prompt_length, 0.5).numpy()
            gaps = abs(expected - turn.logprobs)
            assert turn.trainable and gaps[: turn.free_length].max() < 1e-3
            if turn.sampling.json_schema:  # The grammar has changed the logprobs of what it bound.
                assert model.vocabulary.decode(turn.sampled[: turn.free_length]) == THOUGHT and gaps.max() > 1
    report = audit(run.policy(), sample=26)
    assert not report.problems and report.rescored_tokens == sum(turn.free_length for turn, _ in turns)
