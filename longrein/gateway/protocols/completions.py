"""OpenAI's text completions: a prompt as text or ids, with no template and no parsing."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from longrein.engines.generation import Generation
from longrein.gateway.protocols import openai, parsing
from longrein.gateway.protocols.fields import from_json
from longrein.gateway.protocols.protocol import Recall, ReplyContext
from longrein.gateway.requests import CompletionRequest, CompletionResult
from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.types.errors import RequestError
from longrein.types.messages import Message, Part

error_body = openai.error_body
_DEFAULT_MAX_TOKENS = 16  # OpenAI's.


class _TextRequest(openai.CompletionFields, kw_only=True):
    refused = ("echo", "suffix")
    prompt: str | list[int | str | list[int]]
    logprobs: openai.Alternatives | None = None
    best_of: int | None = None

    def to_request(self) -> CompletionRequest:
        parsing.refuse(best_of=self.best_of not in (None, self.n or 1))
        prompt: Any = self.prompt
        if isinstance(prompt, list) and not all(isinstance(item, int) for item in prompt):
            if len(prompt) > 1:
                raise RequestError("Send one prompt in each request.", param="prompt")
            prompt = prompt[0]
        sampling = self.sampling(self.max_tokens or _DEFAULT_MAX_TOKENS)
        return CompletionRequest(prompt=prompt, sampling=sampling, replies=self.n or 1, alternatives=self.logprobs or 0)

    def writer(self, context: ReplyContext) -> "_TextWriter":
        return _TextWriter(context, self)


def read(body: bytes, url_parameters: Mapping[str, str], recall: Recall) -> _TextRequest:
    """Parse a request for a text completion."""
    return from_json(body, _TextRequest)


class _TextWriter(openai.ChoicesWriter):
    def __init__(self, context: ReplyContext, request: _TextRequest) -> None:
        super().__init__(context, request, "cmpl", "text_completion")
        self._vocabulary = None if request.logprobs is None else context.vocabulary
        self._tokens_sent = Counter[int]()
        self._characters_sent = Counter[int]()

    def choice(self, index: int, result: CompletionResult) -> dict[str, Any]:
        return self._chunk(index, result.reply.text, result.generation, openai.finish_reason(result))

    def opening(self, prompt_tokens: int) -> bytes:
        return b""

    def pieces(self, index: int, parts: list[Part], generation: Generation) -> bytes:
        text = Message("assistant", tuple(parts)).text
        return self.chunks(self._chunk(index, text, generation, None)) if text else b""

    def keep_alive(self) -> bytes:
        return self.chunks({"index": 0, "text": "", "logprobs": None, "finish_reason": None})

    def last_chunk(self, index: int, result: CompletionResult) -> dict[str, Any]:
        return self._chunk(index, "", result.generation, openai.finish_reason(result))

    def _chunk(self, index: int, text: str, generation: Generation, reason: str | None) -> dict[str, Any]:
        logprobs = self._new_logprobs(self._vocabulary, index, generation) if self._vocabulary else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _new_logprobs(self, vocabulary: Vocabulary, index: int, generation: Generation) -> dict[str, Any]:
        """Describe the tokens of one choice that have not been sent yet."""
        unsent = slice(self._tokens_sent[index], openai.visible_length(generation))
        tokens = [vocabulary.token_text(token) for token in generation.ids[unsent]]
        self._tokens_sent[index] += len(tokens)
        offsets = []
        for token in tokens:
            offsets.append(self._characters_sent[index])
            self._characters_sent[index] += len(token)
        top_logprobs = [
            {vocabulary.token_text(token): logprob for logprob, token in alternatives}
            for alternatives in generation.alternatives[unsent]
        ]
        return {
            "tokens": tokens,
            "token_logprobs": generation.logprobs[unsent],
            "text_offset": offsets,
            "top_logprobs": top_logprobs or None,
        }
