"""One model call, in no particular wire protocol: align, generate, parse, record."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from longrein.engines.clients.hosted import ask_hosted
from longrein.engines.generation import GenerateRequest, Generation, OnTokens
from longrein.gateway.episodes import EpisodeRegistry
from longrein.gateway.limits import check_ask
from longrein.gateway.metrics import GatewayMetrics
from longrein.gateway.policies import Policies, ServedPolicy
from longrein.gateway.prompting import Prompted, build_prompt, sampling_for, too_long
from longrein.gateway.reply_sampler import ReplySampler
from longrein.gateway.requests import CompletionRequest, CompletionResult
from longrein.gateway.sessions import LiveEpisode
from longrein.telemetry.logs import log
from longrein.tokenizer_alignment.lengths import PromptTooLong
from longrein.types.episodes import Outcome
from longrein.types.errors import Fault, RequestError, first_cause
from longrein.types.inputs import ModelInput
from longrein.types.messages import Conversation, Message, Part
from longrein.types.turns import DEFAULT_POLICY, Ids, RecordedRequest, Sampling, Turn, as_ids, hash_arrays

OnParts = Callable[[int, list[Part], Generation], Awaitable[None]]
"""Gets a reply's index, the pieces of it that are new, and its tokens so far."""


@dataclass(frozen=True)
class Call:
    """A request that has been checked and aligned, and the turns that have answered it so far."""

    id: str
    episode: LiveEpisode
    policy: ServedPolicy
    ask: CompletionRequest
    prompt: Prompted
    sampling: Sampling
    turns: list[Turn] = field(default_factory=list)


@dataclass(frozen=True)
class Gateway:
    url: str
    policies: Policies
    episodes: EpisodeRegistry
    metrics: GatewayMetrics

    @property
    def context_length(self) -> int:
        """Of the first policy, which is the one that a harness is told of."""
        return self.policies.listed[0].context_length

    @asynccontextmanager
    async def call(
        self, episode: LiveEpisode, policy: ServedPolicy, call_id: str, ask: CompletionRequest
    ) -> AsyncIterator[Call]:
        """Spans a call until its reply has been sent. If the block is cut short, its turns were not delivered."""
        call, result = None, "abandoned"
        began = episode.silent_since = time.monotonic()
        try:
            async with episode.calling():
                call = await self._prepare(episode, policy, call_id, ask)
                yield call
            result, episode.refusal = "delivered", None
        except RequestError as error:
            result = "refused"
            if error.code in ("turn_limit", "context_length_exceeded") and not ask.side:
                episode.refusal = str(error)
            raise
        except Exception as error:  # noqa: BLE001  # A bug of ours must not become the agent's low reward.
            result, fault = "fault", error
            if not isinstance(error, Fault):
                log.exception("A call failed in the gateway")
                fault = Fault(f"The gateway failed: {error!r}")
            with suppress(RequestError):  # Another call has ended it already.
                await self.episodes.finish(episode.record.id, Outcome(fault=str(fault)))
            raise fault from None
        finally:
            self.metrics.calls.labels(result).inc()
            if not ask.side:  # A refusal is an answer, unless it is the episode's end that cuts the call short.
                answered = result == "delivered" or (result == "refused" and episode.record.status == "open")
                episode.call_ended(began, answered=answered)
            if call is not None and result != "delivered":
                await asyncio.gather(*map(self.episodes.shard.mark_undelivered, call.turns))

    async def answer(self, call: Call, on_parts: OnParts | None = None) -> list[CompletionResult]:
        """Samples the replies and commits them. With `on_parts`, the engine streams."""
        if call.ask.replies == 1:
            return [await self._answer(call, 0, on_parts)]
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._answer(call, i, on_parts)) for i in range(call.ask.replies)]
        except ExceptionGroup as errors:
            raise first_cause(errors) from None
        return [task.result() for task in tasks]

    async def count_tokens(self, episode: LiveEpisode, policy: ServedPolicy, ask: CompletionRequest) -> int:
        """Counting is how a harness learns that it has too much. Beyond twice the context, it is an estimate."""
        # A hosted model's tokenizer is not known. `policy.model` then counts bytes, of which a token has about four.
        scale = 4 if policy.hosted else 1
        track = episode.track(policy)
        try:
            prompt = await build_prompt(policy.model, track, ask, 2 * scale * policy.context_length)
        except PromptTooLong as far_over:
            return far_over.tokens // scale
        track.aligner.release(prompt.node)
        return len(prompt.ids) // scale

    async def _answer(self, call: Call, index: int, on_parts: OnParts | None) -> CompletionResult:
        if hosted := _hosted_for(call.episode, call.policy, call.ask):
            return await self._answer_elsewhere(hosted, call, index, on_parts)
        started, prompt, sampling = time.time(), call.prompt, call.sampling
        policy, model, seat = call.policy, call.policy.model, call.episode.track(call.policy).seat
        if index and sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + index)
        routes_from = None
        if policy.engines.returns_routed_experts:  # Earlier turns have those of the shared part.
            routes_from = max(call.episode.tree.locate(ModelInput(prompt.ids), policy.id)[1] - 1, 0)

        async def generate(given: ModelInput, how: Sampling, on_tokens: OnTokens) -> Generation:
            request = GenerateRequest(
                prompt=given,
                sampling=how,
                stop_ids=model.stop_ids,
                alternatives=call.ask.alternatives,
                routed_experts_from=routes_from,
            )
            generation = await policy.engines.generate(request, seat, on_tokens)
            if not 0 <= min(generation.ids, default=0) <= max(generation.ids, default=0) < model.vocab_size:
                raise Fault(
                    f"The engine at {seat.last_engine} gave a token id that this model lacks. Is it the same model?"
                )
            return generation

        async def pass_on(parts: list[Part], so_far: Generation) -> None:
            assert on_parts is not None
            call.episode.silent_since = time.monotonic()
            await on_parts(index, parts, so_far)

        max_calls = None if call.ask.parallel_calls else 1
        reply = await ReplySampler(model, prompt, sampling, max_calls, generate, on_parts and pass_on).sample()
        generation = reply.generation
        turn = self._record(call, index, policy.id, reply.sampling, generation, reply.message, reply.trimmed, started)
        self.metrics.count_turn(turn, generation.cached_tokens, reply.malformed)
        await self.episodes.shard.add_turn(_with_routes(turn, generation, routes_from))
        if on_parts is not None:
            await on_parts(index, reply.unsent, generation)
        return CompletionResult(
            turn.reply, turn.finish_reason, turn.prompt_length, len(turn.sampled), generation, reply.stop_string
        )

    async def _answer_elsewhere(self, model: str, call: Call, index: int, on_parts: OnParts | None) -> CompletionResult:
        ask, started = call.ask, time.time()
        assert isinstance(ask.prompt, Conversation)
        choice = {"type": "function", "function": {"name": ask.forced_tool}} if ask.forced_tool else ask.calls
        hosted = await ask_hosted(model, ask.prompt, call.sampling, choice)
        nothing = Generation(finish_reason="length" if hosted.cut_short else "end")
        whose = model if ask.side or call.policy.id == DEFAULT_POLICY else call.policy.id
        turn = self._record(call, index, whose, call.sampling, nothing, hosted.message, True, started)
        self.metrics.hosted_calls.inc()
        await self.episodes.shard.add_turn(turn)
        if on_parts is not None:
            await on_parts(index, list(turn.reply.parts), Generation())
        return CompletionResult(
            turn.reply, turn.finish_reason, hosted.prompt_tokens, hosted.completion_tokens, Generation()
        )

    async def _prepare(self, episode: LiveEpisode, policy: ServedPolicy, call_id: str, ask: CompletionRequest) -> Call:
        check_ask(ask)
        settings, track = episode.record.settings, episode.track(policy)
        if settings.max_turns:  # Side calls have as many again, and use up none of the agent's.
            used = sum(turn.side == ask.side for turn in episode.tree.turns) + episode.calls_under_way - 1
            if used + ask.replies > settings.max_turns:
                raise RequestError(f"This episode has used its {settings.max_turns} model calls.", code="turn_limit")
        if _hosted_for(episode, policy, ask):
            if not isinstance(ask.prompt, Conversation):
                raise RequestError("A hosted model takes only messages.", param="prompt")
            prompt = Prompted(as_ids([]), track.aligner.history.hold(ask.prompt))
            return Call(call_id, episode, policy, ask, prompt, sampling_for(ask.sampling, settings, None))
        try:
            prompt = await build_prompt(policy.model, track, ask, policy.context_length)
        except PromptTooLong as far_over:
            raise too_long(far_over.tokens, policy.context_length) from None
        if len(prompt.ids) >= policy.context_length:
            track.aligner.release(prompt.node)
            raise too_long(len(prompt.ids), policy.context_length)
        sampling = sampling_for(ask.sampling, settings, policy.context_length - len(prompt.ids))
        return Call(call_id, episode, policy, ask, prompt, sampling)

    def _record(
        self,
        call: Call,
        index: int,
        policy: str,
        sampling: Sampling,
        generation: Generation,
        reply: Message,
        trimmed: bool,
        started: float,
    ) -> Turn:
        episode, tree, prompt, node = call.episode, call.episode.tree, call.prompt.ids, call.prompt.node
        sampled, versions = as_ids(generation.ids), as_ids(generation.versions)
        logprobs = np.asarray(generation.logprobs, "<f8")
        _check_versions(episode, policy, versions, started)
        track, (parent, shared) = episode.track(call.policy), tree.locate(ModelInput(prompt), policy)
        assert generation.finish_reason is not None
        turn = Turn(
            episode=episode.record.id,
            number=len(tree.turns),
            call=call.id,
            choice=index,
            policy=policy,
            side=call.ask.side,
            parent=parent,
            shared=shared,
            run=call.prompt.run(shared, sampled),
            prompt_hash=ModelInput(prompt).digest(),
            prefill=prompt[len(prompt) - call.prompt.prefill_length :].copy(),
            logprobs=logprobs,
            versions=versions,
            sampled_hash=hash_arrays(sampled, logprobs, versions),
            request=track.aligner.history.request_at(node) if node else RecordedRequest((), raw=True),
            reply=reply,
            trimmed=trimmed,
            sampling=sampling,
            finish_reason=generation.finish_reason,
            started=started,
            ended=time.time(),
        )
        tree.add(turn)
        if node is not None:
            track.aligner.history.record(node, turn)
        if isinstance(call.ask.prompt, str):
            track.raw_texts.record(call.ask.prompt, turn)
        call.turns.append(turn)
        return turn


def _hosted_for(episode: LiveEpisode, policy: ServedPolicy, ask: CompletionRequest) -> str | None:
    return (episode.record.settings.side_model if ask.side else None) or policy.hosted


def _with_routes(turn: Turn, generation: Generation, start: int | None) -> Turn:
    """For the store alone: they are many times the size of the ids, so an open episode does not hold them."""
    if generation.routed_experts is None or start is None:
        return turn
    if len(generation.routed_experts) % (positions := turn.length - 1 - start):
        raise Fault(f"The engine gave {len(generation.routed_experts)} experts for {positions} positions.")
    return replace(
        turn, routed_experts=generation.routed_experts.reshape(positions, -1)[max(turn.shared - 1, 0) - start :]
    )


def _check_versions(episode: LiveEpisode, policy: str, versions: Ids, started: float) -> None:
    # Calls that overlap can end in any order, so only those that ended before this one began set a floor.
    earlier = next((t for t in reversed(episode.tree.turns) if t.ended <= started and t.policy == policy), None)
    seen = versions if earlier is None else np.concatenate([earlier.versions[-1:], versions])
    if (seen[1:] < seen[:-1]).any():
        raise Fault(f"The engine's weight version went down, from {seen.max()} to {seen[-1]}.")
    if episode.record.settings.evaluation and len(seen) and seen[0] != seen[-1]:
        raise Fault(f"The weights changed from version {seen[0]} to {seen[-1]} during an evaluation episode.")
