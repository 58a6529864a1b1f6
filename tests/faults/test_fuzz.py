"""Seeded mutations of good input. Each parser takes it or refuses it with a message, in bounded memory."""

import copy
import json
import random
import tracemalloc
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy
import zstandard

from longrein.models.files import ModelFiles
from longrein.tasks.suite import TaskSuite
from longrein.testing.single_rank import single_rank_publisher
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.parser import PROMPT_END, ReplyParser
from longrein.types.errors import LongreinError
from longrein.weights.local_checkpoint import NamedTensor
from longrein.weights.store import WeightStore
from tests.support.materials import Family
from tests.support.writer import TOOLS, Writer

ODD = [
    None,
    True,
    0,
    -1,
    1,
    2**31,
    2**63,
    -(2**70),
    1e308,
    1e-320,
    0.5,
    "",
    " ",
    "\0",
    "\ud800",
    "é🐎",
    "<|im_end|>",
    "{",
]
ODD += [
    "{{ 1 }}",
    "null",
    "../x",
    "a" * 5000,
    [],
    [[]],
    [None],
    [1],
    [""],
    [{}],
    {},
    {"": None},
    {"type": "text"},
    {"0": 1},
]
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
FUNCTION = {"name": "run", "description": "Runs it.", "parameters": SCHEMA}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "stream": False, "model": "policy"}
OPENAI = {"max_tokens": 9, "n": 1, "seed": 1, "stop": ["x"], "logit_bias": {"5": 1}, "presence_penalty": 0, "top_k": 5}
REQUESTS = {
    "/v1/chat/completions": SAMPLING | OPENAI | {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "S"}]},
            {"role": "user", "content": "Q"},
            {"role": "assistant", "content": "A", "reasoning_content": "R", "tool_calls": [
                {"id": "c", "type": "function", "function": {"name": "run", "arguments": '{"command": "ls"}'}}]},
            {"role": "tool", "tool_call_id": "c", "content": "out"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "run"}},
        "logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"enable_thinking": False}, "response_format": {"type": "text"},
    },
    "/v1/completions": SAMPLING | OPENAI | {"prompt": [5, 6], "logprobs": 1, "echo": False},
    "/v1/responses": SAMPLING | {
        "instructions": "S", "max_output_tokens": 9, "reasoning": {"effort": "low"},
        "text": {"format": {"type": "text"}},
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Q"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}]},
            {"type": "function_call", "call_id": "c", "name": "run", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "out"},
            {"type": "custom_tool_call", "call_id": "d", "name": "patch", "input": "text"},
            {"type": "custom_tool_call_output", "call_id": "d", "output": "out"},
        ],
        "tools": [{"type": "function", **FUNCTION}, {"type": "custom", "name": "patch", "format": {"type": "text"}},
                  {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
        "tool_choice": "auto", "previous_response_id": None,
    },
    "/v1/messages": SAMPLING | {
        "system": [{"type": "text", "text": "S"}], "max_tokens": 9, "stop_sequences": ["x"],
        "thinking": {"type": "disabled"},
        "messages": [
            {"role": "user", "content": "Q"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "R", "signature": ""},
                {"type": "tool_use", "id": "c", "name": "run", "input": {"command": "ls"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [
                {"type": "text", "text": "out"}, {"type": "tool_reference", "tool_name": "run"}]}]},
        ],
        "tools": [{"name": "run", "description": "Runs it.", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "run"},
    },
    "/v1beta/models/policy:generateContent": {
        "systemInstruction": {"parts": [{"text": "S"}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Q"}]},
            {"role": "model", "parts": [{"text": "R", "thought": True},
                {"functionCall": {"name": "run", "args": {"a": 1}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "run", "response": {"output": "out"}}}]},
        ],
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["run"]}},
        "generationConfig": {"maxOutputTokens": 9, "candidateCount": 1, "topK": 5, "stopSequences": ["x"], "seed": 1,
                             "thinkingConfig": {"thinkingBudget": 0}, "responseMimeType": "text/plain"},
    },
}  # fmt: skip


@pytest.fixture(params=[100, pytest.param(4000, marks=pytest.mark.slow)])
def rounds(request):
    return request.param


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def reshaped(rng, value):
    """With a part or two removed, replaced by something odd, or replaced by another part."""
    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 2])):
        (holder, key), (other, other_key) = rng.choices(list(places(value)), k=2)
        if (roll := rng.random()) < 0.15:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(other[other_key] if roll < 0.35 else rng.choice(ODD))
    return value


def spliced(rng, data, pieces):
    """Text or bytes, with a stretch or two cut, repeated or replaced."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 1, 8, rng.randrange(len(data) + 1)])
        data = data[:start] + rng.choice([data[:0], data[start:end] * 2, rng.choice(pieces)]) + data[end:]
    return data


def bytes_of(rng, data):
    return spliced(rng, data, [rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, b"\0", b'"', b"\n", b"[" * 3000])


@contextmanager
def within_megabytes(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit * 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("route", REQUESTS)
async def test_no_request_gets_a_500(qwen_rig, route, rounds):
    rng = random.Random(route)
    statuses = []
    failures = {}
    with within_megabytes(200):
        for number in range(rounds):
            if number % 4 == 0:
                episode = await qwen_rig.open()
            body = json.dumps(reshaped(rng, REQUESTS[route]) if number else REQUESTS[route]).encode()
            body = bytes_of(rng, body) if number % 8 == 7 else body
            status, answer = await qwen_rig.request("POST", route, key=episode["api_key"], data=body)
            statuses.append(status)
            if status >= 500 or (await qwen_rig.read(episode))["status"] != "open":
                failures[str(answer)[:200]], episode = body[:3000], await qwen_rig.open()
            qwen_rig.engine.log.clear()
    assert not failures
    assert statuses[0] == 200 and min(statuses.count(200), statuses.count(400)) > rounds / 10


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "glm4moe", "gptoss", "deepseekv3", "llama3_1", "gemma4"])
def test_any_reply_is_read_and_each_call_in_it_is_json(family, rounds, tmp_path):
    rng = random.Random(family)
    model = ChatModel.load(ModelFiles(Family.named(family).write(tmp_path)))
    writer = Writer(Family.named(family), tmp_path, model.traits)
    prompt = writer.render([{"role": "user", "content": "Q"}], tools=TOOLS)
    good = writer.write("I think.", "", [("run", {"command": "ls", "seconds": 3, "paths": ["a"]})])[0]
    pieces = [*'{}[]":,<>\\\n', "[" * 3000, "1e999", "NaN", "9" * 5000, "\\ud800", "-" * 3000 + "1", good]
    calls = 0
    with within_megabytes(50):
        for _ in range(rounds):
            parser = ReplyParser(model.format, prompt[-PROMPT_END:], TOOLS)
            text = spliced(rng, good, pieces)
            parser.feed(text[: (cut := rng.randrange(len(text) + 1))])
            parser.feed(text[cut:])
            parser.finish(cut_short=rng.random() < 0.2)
            calls += len(found := parser.message().calls)
            assert all(call.name and isinstance(json.loads(call.arguments), dict) for call in found), text
    assert rounds / 20 < calls


def test_a_delta_is_applied_exactly_or_not_at_all(rounds, tmp_path):
    rng = random.Random(0)
    bits = np.arange(2000, dtype=np.uint16)
    store = WeightStore(tmp_path / "weights")
    publisher = single_rank_publisher(store, tmp_path, 9, lambda: [NamedTensor("a", "F16", bits.shape, bits.copy())])
    publisher.start(0)
    bits[::7] += 1
    publisher.publish(1)
    good = store.delta(1)
    bad = tmp_path / "bad"
    after = store.materialize(1, tmp_path / "after").path.read_bytes()
    with safetensors.safe_open(good, "numpy") as file:
        header = file.metadata()
        planes = zstandard.decompress(file.get_tensor("a#0").tobytes())
    bomb = zstandard.compress(bytes(2**28))
    size = int.from_bytes(good.read_bytes()[:8], "little")
    layout = json.loads(good.read_bytes()[8 : 8 + size])
    data = good.read_bytes()[8 + size :]
    with within_megabytes(20):
        for number in range(rounds):
            if number % 3 == 0:
                packed = zstandard.compress(bytes_of(rng, planes)) if number else bomb
                safetensors.numpy.save_file({"a#0": np.frombuffer(packed, np.uint8)}, bad, header)
            elif number % 3 == 1:
                text = json.dumps(reshaped(rng, layout)).replace("U8", rng.choice(["U8", "F8_E4M3", "BOOL"])).encode()
                bad.write_bytes(len(text).to_bytes(8, "little") + text + data)
            else:
                bad.write_bytes(bytes_of(rng, good.read_bytes()))
            expected = (replica := store.materialize(0, tmp_path / "copy")).path.read_bytes()
            with suppress(LongreinError):
                replica.apply(bad, store.version(1).checksum)
                expected = after
            assert replica.path.read_bytes() == expected


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_task_file_loads_or_is_refused_with_its_name(suffix, rounds, tmp_path):
    rng = random.Random(suffix)
    path = tmp_path / f"tasks.{suffix}"
    loaded = 0
    row = {"id": "a", "prompt": "Do it.", "files": {"x/y": "z"}, "solution": "true", "metadata": {"level": [1]}}
    row["verifier"] = {"command": "true", "timeout": 5, "files": {"t": "u"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "good")

    def as_csv(row):
        cells = (value if isinstance(value, str) else json.dumps(value) for value in row.values())
        return ",".join(row) + "\n" + ",".join('"' + cell.replace('"', '""') + '"' for cell in cells) + "\n"

    suite = TaskSuite.model_validate({"source": str(path)})
    write = {"jsonl": json.dumps, "json": lambda row: json.dumps([row]), "csv": as_csv}.get(suffix)
    with within_megabytes(50):
        for number in range(rounds):
            data = write(reshaped(rng, row) if number % 2 else row).encode(errors="surrogatepass") if write else b""
            data = data or (tmp_path / "good").read_bytes()
            path.write_bytes(data if not number or (write and number % 2) else bytes_of(rng, data))
            try:
                tasks = suite.chosen()
                json.dumps([(task.id, task.prompt, dict(task.files)) for task in tasks], ensure_ascii=False).encode()
                loaded += 1
            except LongreinError as error:
                assert path.name in str(error)
    assert 0 < loaded < rounds
