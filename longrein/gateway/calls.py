"""One model call, in no particular wire protocol: align, generate, record."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from longrein.core.episodes import EpisodeSettings, Outcome
from longrein.core.errors import Fault, RequestError
from longrein.core.messages import Conversation, Message, Part, Text
from longrein.core.turns import DEFAULT_POLICY, Ids, Sampling, Turn, as_ids, hash_arrays
from longrein.engines.client import EngineClient, Generation
from longrein.gateway.episodes import Episodes, LiveEpisode
from longrein.gateway.metrics import GatewayMetrics
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.detokenizer import Detokenizer
from longrein.tokenizer_alignment.history import Node

OnPart = Callable[[Part], Awaitable[None]]


@dataclass(frozen=True)
class Call:
    """A request that has been checked and aligned, and the turns that have answered it so far."""

    episode: LiveEpisode
    node: Node
    prompt: Ids
    sampling: Sampling
    turns: list[Turn] = field(default_factory=list)


@dataclass(frozen=True)
class Gateway:
    name: str
    model: ChatModel
    engines: Sequence[EngineClient]
    context_length: int
    episodes: Episodes
    metrics: GatewayMetrics

    @asynccontextmanager
    async def call(self, episode: LiveEpisode, conversation: Conversation, asked: Sampling) -> AsyncIterator[Call]:
        """Spans a call until its reply has been sent. If the block is cut short, its turns were not delivered."""
        call, result = None, "abandoned"
        try:
            async with episode.calling():
                call = self._prepare(episode, conversation, asked)
                yield call
            result = "delivered"
        except RequestError:
            result = "refused"
            raise
        except Fault as fault:
            result = "fault"
            if episode.record.ended is None:
                await self.episodes.finish(episode.record.id, Outcome(fault=str(fault)))
            raise
        finally:
            self.metrics.calls.labels(result).inc()
            if call is not None and result != "delivered":
                await asyncio.gather(*map(self.episodes.shard.mark_undelivered, call.turns))

    async def answer(self, call: Call, on_part: OnPart | None = None) -> Turn:
        """Samples one reply and commits it. `on_part` gets the reply's parts as they come."""
        started, parts = time.time(), []
        detokenizer = Detokenizer(self.model.vocabulary, call.sampling.stop)

        async def emit(text: str) -> None:
            parts.append(text)
            if text and on_part is not None:
                await on_part(Text(text))

        async def on_tokens(so_far: Generation) -> None:
            await emit(detokenizer.feed(so_far.ids))

        # An episode stays on one engine, which has its prefix cached.
        engine = self.engines[int(call.episode.record.id, 16) % len(self.engines)]
        generation = await engine.generate(
            call.prompt, call.sampling, self.model.stop_ids, on_tokens=on_part and on_tokens
        )
        await emit(detokenizer.finish(generation.ids[:-1] if generation.finish_reason == "end" else generation.ids))
        turn = self._record(call, generation, Message("assistant", (Text("".join(parts)),)), started)
        await self.episodes.shard.add_turn(turn)
        return turn

    def _prepare(self, episode: LiveEpisode, conversation: Conversation, asked: Sampling) -> Call:
        settings = episode.record.settings
        if settings.max_turns and len(episode.tree.turns) + episode.calls_under_way > settings.max_turns:
            raise RequestError(f"This episode has used its {settings.max_turns} model calls.", code="turn_limit")
        node = episode.aligner.history.find(conversation)
        prompt = episode.aligner.prompt(node).whole_ids()
        if len(prompt) >= self.context_length:
            # Worded as both Anthropic and OpenAI word it, since that is what makes harnesses compact.
            raise RequestError(
                f"prompt is too long: {len(prompt)} tokens > {self.context_length - 1} maximum. "
                f"This model's maximum context length is {self.context_length} tokens.",
                code="context_length_exceeded",
                param="messages",
            )
        if not len(prompt) or prompt.max() >= self.model.size:
            raise RequestError("The prompt is empty, or has a token that the model has no embedding for.")
        return Call(episode, node, prompt, _sampling(asked, settings, self.context_length - len(prompt)))

    def _record(self, call: Call, generation: Generation, reply: Message, started: float) -> Turn:
        episode, tree = call.episode, call.episode.tree
        sampled, versions = as_ids(generation.ids), as_ids(generation.versions)
        logprobs = np.asarray(generation.logprobs, "<f8")
        _check_versions(episode, versions, started)
        parent, shared = tree.locate(call.prompt)
        assert generation.finish_reason is not None
        turn = Turn(
            episode=episode.record.id,
            number=len(tree.turns),
            policy=DEFAULT_POLICY,
            parent=parent,
            shared=shared,
            prompt_tail=call.prompt[shared:].copy(),
            prompt_hash=hash_arrays(call.prompt),
            sampled=sampled,
            logprobs=logprobs,
            versions=versions,
            sampled_hash=hash_arrays(sampled, logprobs, versions),
            request=episode.aligner.history.request_at(call.node),
            reply=reply,
            sampling=call.sampling,
            finish_reason=generation.finish_reason,
            started=started,
            ended=time.time(),
        )
        episode.add(call.node, turn)
        call.turns.append(turn)
        for kind, count in (
            ("prompt", len(call.prompt)),
            ("cached", generation.cached_tokens),
            ("sampled", len(sampled)),
        ):
            self.metrics.tokens.labels(kind).inc(count)
        return turn


def _sampling(asked: Sampling, settings: EpisodeSettings, room: int) -> Sampling:
    """Harnesses ask for tens of thousands of tokens as a matter of course, so the limit is clamped."""
    max_tokens = min(limit for limit in (asked.max_tokens, settings.max_tokens, room) if limit is not None)
    if settings.temperature is None:
        return replace(asked, max_tokens=max_tokens)
    return Sampling(max_tokens, settings.temperature, stop=asked.stop, json_schema=asked.json_schema)


def _check_versions(episode: LiveEpisode, versions: Ids, started: float) -> None:
    # Calls that overlap can end in any order, so only those that ended before this one began set a floor.
    earlier = next((turn for turn in reversed(episode.tree.turns) if turn.ended <= started), None)
    seen = versions if earlier is None else np.concatenate([earlier.versions[-1:], versions])
    if (seen[1:] < seen[:-1]).any():
        raise Fault(f"The engine's weight version went down, from {seen.max()} to {seen[-1]}.")
    if episode.record.settings.evaluation and seen[0] != seen[-1]:
        raise Fault(f"The weights changed from version {seen[0]} to {seen[-1]} during an evaluation episode.")
