"""The reference workload: a tool loop under Qwen3's template, 600 tokens a turn, and an engine that plays it back."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from longrein.engines.chunks import SampledToken, chunk_of
from tests.support.writer import TOOLS

REASONING = 85
COMMAND = 30
RESULT = 440
OPENING = [{"role": "system", "content": "You are a careful engineer."}, {"role": "user", "content": "Fix the bug."}]


@dataclass
class Step:
    reasoning: str
    arguments: str
    ids: list
    logprobs: list
    prompt_length: int


class Corpus:
    """Prose and code from the standard library. Each tool result is a new draw, so no cache has seen it before."""

    def __init__(self, tokenizer):
        sources = [path.read_text() for path in sorted(Path(random.__file__).parent.glob("*.py"))]
        self._ids = [token for encoding in tokenizer.encode_batch_fast(sources) for token in encoding.ids]
        self._tokenizer, self._rng = tokenizer, random.Random(0)

    def text(self, tokens):
        start = self._rng.randrange(len(self._ids) - tokens)
        return self._tokenizer.decode(self._ids[start : start + tokens]).strip()


def make_steps(tokenizer, text, count):
    """Also gives the ids of one whole conversation."""
    rng = random.Random(0)
    steps = []
    whole = tokenizer.encode(json.dumps([TOOLS, OPENING])).ids
    for _ in range(count):
        reasoning = text(REASONING)
        result = text(RESULT)
        arguments = json.dumps({"command": " ".join(text(COMMAND).split())})
        call = f'<tool_call>\n{{"name": "run", "arguments": {arguments}}}\n</tool_call>'
        ids = tokenizer.encode(f"<think>\n{reasoning}\n</think>\n\n{call}<|im_end|>").ids
        steps.append(Step(reasoning, arguments, ids, [-rng.expovariate(3) for _ in ids], len(whole)))
        answer = f"\n<|im_start|>user\n<tool_response>\n{result}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
        whole += ids + tokenizer.encode(answer).ids
    return steps, whole


class PlaybackEngine:
    """An ASGI app with SGLang's route for us, and vLLM's two for the peers. Streams have an event for each token."""

    def __init__(self, folder, turns):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.corpus = Corpus(self.tokenizer)
        self.steps, self.whole = make_steps(self.tokenizer, self.corpus.text, turns)
        self.result_token = b",%d," % self.tokenizer.token_to_id("</tool_response>")
        self.before_reply = None
        self._replies = {}

    async def __call__(self, scope, receive, send):
        blocks = [await receive()]
        while blocks[-1].get("more_body"):
            blocks.append(await receive())
        body = b"".join(block.get("body", b"") for block in blocks).replace(b" ", b"")
        path = scope["path"]
        turn = body.count(self.result_token) or body.count(b'"role":"tool"')
        stream = b'"stream":true' in body
        del blocks, body
        if (path, turn, stream) not in self._replies:
            self._replies[path, turn, stream] = self._reply(path, self.steps[turn], turn, stream)
        kind = b"text/event-stream" if stream else b"application/json"
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
        *first, last = self._replies[path, turn, stream]
        for index, data in enumerate(first):
            await send({"type": "http.response.body", "body": data, "more_body": True})
            if index == 10 and self.before_reply:
                await self.before_reply(turn)
        await send({"type": "http.response.body", "body": last})

    def _reply(self, path, step, turn, stream):
        plain = {"max_req_input_len": 10**6, "dtype": "float32", "weight_version": "0", "data": []}
        make = {"/generate": self._sglang, "/v1/chat/completions": self._chat, "/inference/v1/generate": self._tokens}
        bodies = [msgspec.json.encode(body) for body in (make[path](step, turn, stream) if path in make else [plain])]
        return [b"data: %s\n\n" % body for body in (*bodies, b"[DONE]")] if stream else bodies

    def _sglang(self, step, turn, stream):
        reasons = [None] * (len(step.ids) - 1) + [{"type": "stop", "matched": step.ids[-1]}]
        tokens = [
            SampledToken(token=i, logprob=p, alternatives=[], version="0", finish_reason=r)
            for i, p, r in zip(step.ids, step.logprobs, reasons, strict=True)
        ]
        if not stream:
            return [chunk_of(step.prompt_length, 0, tokens, len(tokens))]
        return [chunk_of(step.prompt_length, 0, tokens[: end + 1], 1) for end in range(len(tokens))]

    def _tokens(self, step, turn, stream):
        content = [{"token": f"token_id:{i}", "logprob": p} for i, p in zip(step.ids, step.logprobs, strict=True)]
        choice = {"index": 0, "token_ids": step.ids, "logprobs": {"content": content}, "finish_reason": "stop"}
        return [{"request_id": f"r{turn}", "choices": [choice]}]

    def _chat(self, step, turn, stream):
        pieces = [self.tokenizer.decode([i]) for i in step.ids]
        content = [
            {"token": piece, "logprob": p, "bytes": list(piece.encode()), "top_logprobs": []}
            for piece, p in zip(pieces, step.logprobs, strict=True)
        ]
        call = {
            "index": 0,
            "id": f"call{turn}",
            "type": "function",
            "function": {"name": "run", "arguments": step.arguments},
        }
        head = {"id": f"r{turn}", "model": "policy"}
        prompt = {"prompt_token_ids": self.whole[: step.prompt_length]}
        if not stream:
            message = {"role": "assistant", "content": None, "reasoning_content": step.reasoning, "tool_calls": [call]}
            choice = {"message": message, "token_ids": step.ids, "logprobs": {"content": content}}
            return [{**head, **prompt, "choices": [{"index": 0, "finish_reason": "tool_calls", **choice}]}]
        closing = step.ids.index(self.tokenizer.token_to_id("</think>"))
        deltas = [{"reasoning_content": piece} if 1 < i < closing else {} for i, piece in enumerate(pieces)]
        deltas[-1] = {"tool_calls": [call]}
        choices = [
            {"index": 0, "delta": delta, "token_ids": [i], "logprobs": {"content": [entry]}}
            for delta, i, entry in zip(deltas, step.ids, content, strict=True)
        ]
        opening = {**head, **prompt, "choices": [{"index": 0, "delta": {"role": "assistant"}}]}
        return [opening, *({**head, "choices": [choice]} for choice in choices)]


class Agent:
    """A harness that only appends. It checks that each reply has the call which the engine wrote."""

    def __init__(self, session, base_url, key, engine, stream):
        self._session = session
        self._url = f"{base_url}/chat/completions"
        self._engine = engine
        self._stream = stream
        self._headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
        self._messages = list(OPENING)
        self.body_bytes = 0

    async def call(self):
        step = self._engine.steps[len(self._messages) // 2 - 1]
        body = msgspec.json.encode(
            {"model": "policy", "messages": self._messages, "tools": TOOLS, "stream": self._stream}
        )
        self.body_bytes = len(body)
        async with self._session.post(self._url, data=body, headers=self._headers) as reply:
            data = await reply.read()
        assert reply.status == 200, data
        message = _assembled(data) if self._stream else msgspec.json.decode(data)["choices"][0]["message"]
        [call] = message["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == json.loads(step.arguments)
        result = self._engine.corpus.text(RESULT)
        self._messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": result}]


def _assembled(data):
    events = [msgspec.json.decode(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: {")]
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    reasoning = "".join(delta.get("reasoning_content", "") for delta in deltas)
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    return {"role": "assistant", "content": None, "reasoning_content": reasoning, "tool_calls": calls}
