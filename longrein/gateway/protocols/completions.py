"""OpenAI's text completions: a prompt as text or ids, with no template and no parsing."""

from collections import Counter
from typing import Any

from msgspec.structs import replace

from longrein.core.errors import RequestError
from longrein.core.messages import Message, Part
from longrein.engines.client import Generation
from longrein.gateway.asks import Ask
from longrein.gateway.calls import Call, Gateway
from longrein.gateway.protocols import openai
from longrein.gateway.wire import Reply
from longrein.tokenizer_alignment.vocabulary import Vocabulary

_DEFAULT_MAX_TOKENS = 16  # OpenAI's.


class CompletionRequest(openai.CompletionFields, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: openai.Alternatives | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def ask(self) -> Ask:
        openai.refuse(echo=self.echo, suffix=self.suffix, best_of=self.best_of not in (None, self.n or 1))
        prompt: Any = self.prompt
        if isinstance(prompt, list) and not all(isinstance(item, int) for item in prompt):
            if len(prompt) > 1:
                raise RequestError("Send one prompt in each request.", param="prompt")
            prompt = prompt[0]
        sampling = replace(self.sampling(), max_tokens=self.max_tokens or _DEFAULT_MAX_TOKENS)
        return Ask(prompt, sampling, replies=self.n or 1, alternatives=self.logprobs or 0)

    async def respond(self, gateway: Gateway, call: Call, reply: Reply) -> None:
        head, sent, offsets = openai.envelope("cmpl", "text_completion", gateway.name), Counter[int](), Counter[int]()

        def choice(index: int, text: str, generation: Generation, reason: str | None) -> dict[str, Any]:
            logprobs = None
            if self.logprobs is not None:
                logprobs, offsets[index] = _logprobs(gateway.model.vocabulary, generation, sent[index], offsets[index])
                sent[index] += len(logprobs["tokens"])
            return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

        async def send(index: int, parts: list[Part], generation: Generation) -> None:
            if parts:
                text = Message("assistant", tuple(parts)).text
                await reply.events({**head, "choices": [choice(index, text, generation, None)]})

        if self.stream:
            await reply.start_events()
        answers = await gateway.answer(call, send if self.stream else None)
        choices = [
            choice(
                index,
                "" if self.stream else answer.turn.reply.text,
                answer.generation,
                openai.finish_reason(answer.turn),
            )
            for index, answer in enumerate(answers)
        ]
        if not self.stream:
            return await reply.json({**head, "choices": choices, "usage": openai.usage(answers)})
        usage = [{**head, "choices": [], "usage": openai.usage(answers)}] if self.wants_usage else []
        return await reply.events(*({**head, "choices": [each]} for each in choices), *usage, end=openai.DONE)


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
