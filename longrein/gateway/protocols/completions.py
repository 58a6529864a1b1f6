"""OpenAI's text completions: a prompt as text or ids, with no template and no parsing."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from longrein.engines.generation import Generation
from longrein.gateway.protocols import openai, parsing
from longrein.gateway.protocols.fields import from_json
from longrein.gateway.protocols.protocol import Head, Recall
from longrein.gateway.requests import CompletionRequest, CompletionResult
from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Part

error_body = openai.error_body
_DEFAULT_MAX_TOKENS = 16  # OpenAI's.


class _Request(openai.CompletionFields, kw_only=True):
    refused = ("echo", "suffix")
    prompt: str | list[int | str | list[int]]
    logprobs: openai.Alternatives | None = None
    best_of: int | None = None

    def ask(self) -> CompletionRequest:
        parsing.refuse(best_of=self.best_of not in (None, self.n or 1))
        prompt: Any = self.prompt
        if isinstance(prompt, list) and not all(isinstance(item, int) for item in prompt):
            if len(prompt) > 1:
                raise RequestError("Send one prompt in each request.", param="prompt")
            prompt = prompt[0]
        sampling = self.sampling(self.max_tokens or _DEFAULT_MAX_TOKENS)
        return CompletionRequest(prompt, sampling, replies=self.n or 1, alternatives=self.logprobs or 0)

    def writer(self, head: Head) -> "_Writer":
        return _Writer(head, self)


def read(body: bytes, address: Mapping[str, str], recall: Recall) -> _Request:
    return from_json(body, _Request)


class _Writer(openai.ChoicesWriter):
    def __init__(self, head: Head, request: _Request) -> None:
        super().__init__(head, request, "cmpl", "text_completion")
        self._vocabulary = None if request.logprobs is None else head.vocabulary
        self._sent, self._offsets = Counter[int](), Counter[int]()

    def choice(self, index: int, answer: CompletionResult) -> dict[str, Any]:
        return self._chunk(index, answer.reply.text, answer.generation, openai.finish_reason(answer))

    def opening(self, prompt_tokens: int) -> bytes:
        return b""

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes:
        text = Message("assistant", tuple(parts)).text
        return self.chunks(self._chunk(index, text, generation, None)) if text else b""

    def keep_alive(self) -> bytes:
        return self.chunks({"index": 0, "text": "", "logprobs": None, "finish_reason": None})

    def last_chunk(self, index: int, answer: CompletionResult) -> dict[str, Any]:
        return self._chunk(index, "", answer.generation, openai.finish_reason(answer))

    def _chunk(self, index: int, text: str, generation: Generation, reason: str | None) -> dict[str, Any]:
        logprobs = None
        if self._vocabulary:
            logprobs, self._offsets[index] = _logprobs(
                self._vocabulary, generation, self._sent[index], self._offsets[index]
            )
            self._sent[index] += len(logprobs["tokens"])
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}


def _logprobs(vocabulary: Vocabulary, generation: Generation, start: int, offset: int) -> tuple[dict[str, Any], int]:
    def spelled(token: int) -> str:
        return vocabulary.token_bytes(token).decode(errors="replace")

    end, offsets = openai.visible_length(generation), []
    tokens = list(map(spelled, generation.ids[start:end]))
    for token in tokens:
        offsets.append(offset)
        offset += len(token)
    top = [{spelled(token): logprob for logprob, token in each} for each in generation.alternatives[start:end]]
    found = {"tokens": tokens, "token_logprobs": generation.logprobs[start:end], "text_offset": offsets}
    return found | {"top_logprobs": top or None}, offset
