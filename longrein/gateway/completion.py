"""One model call, in no particular wire protocol: prepare the prompt, sample the replies, and store them as turns."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from longrein.engines.generation import Generation
from longrein.gateway.episodes import EpisodeRegistry
from longrein.gateway.hosted_policy import HostedPolicy
from longrein.gateway.limits import check_request
from longrein.gateway.metrics import GatewayMetrics
from longrein.gateway.policies import Policies, PolicySession, ServedPolicy
from longrein.gateway.prompting import Prompt, sampling_for
from longrein.gateway.recording import new_turn, with_routed_experts
from longrein.gateway.requests import CompletionRequest, CompletionResult
from longrein.gateway.sessions import LiveEpisode
from longrein.telemetry.logs import log, warn_once
from longrein.types.episodes import Outcome
from longrein.types.errors import Fault, RequestError, first_cause
from longrein.types.messages import Part
from longrein.types.turns import Sampling, Turn

OnChoiceParts = Callable[[int, list[Part], Generation], Awaitable[None]]
"""A function that gets a reply's index, the pieces of it that are new, and its tokens so far."""


@dataclass(frozen=True, kw_only=True)
class ModelCall:
    """A request whose prompt is ready, and the turns that have answered it so far."""

    id: str
    episode: LiveEpisode
    session: PolicySession
    request: CompletionRequest
    prompt: Prompt
    sampling: Sampling
    turns: list[Turn] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Gateway:
    """The model behind the routes. A route opens a `call`, and sends what `complete` gives before it leaves that."""

    url: str
    policies: Policies
    episodes: EpisodeRegistry
    metrics: GatewayMetrics

    @property
    def context_length(self) -> int:
        """The context length of the first policy, which is the one that a harness is told of."""
        return self.policies.listed[0].context_length

    async def choose_policy(self, episode: LiveEpisode, model_name: str, *, side: bool) -> ServedPolicy:
        """Choose who answers a call: the episode's side model, its own model, or the one that the request names."""
        settings = episode.record.settings
        episode.unknown_model_error = None
        try:
            policy = await self.policies.find(settings.model or model_name)
        except RequestError as error:
            if not side:  # A harness may swallow the error, and be scored all the same.
                episode.unknown_model_error = str(error)
                warn_once(f"A call was refused. {error}")
                raise
            policy = self.policies.listed[0]  # A rule may know a side call by the very name that it asks for.
        if side and settings.side_model:
            return HostedPolicy(
                id=settings.side_model,
                name=policy.name,
                litellm_model=settings.side_model,
                context_length=policy.context_length,
            )
        return policy

    @asynccontextmanager
    async def call(
        self, call_id: str, episode: LiveEpisode, policy: ServedPolicy, request: CompletionRequest
    ) -> AsyncIterator[ModelCall]:
        """Prepare a call, and span it until its reply has been sent.

        If the block is cut short, the call's turns are marked as not delivered, and are never trained.
        """
        call = None
        ending = "abandoned"
        began = episode.call_began()
        try:
            async with episode.calling():
                call = await self._prepare(call_id, episode, policy, request)
                yield call
            ending = "delivered"
            episode.refusal = None
        except RequestError as error:
            ending = "refused"
            if error.code in ("turn_limit", "context_length_exceeded") and not request.side:
                episode.refusal = str(error)
            raise
        except Exception as error:  # noqa: BLE001  # A bug of ours must not become the agent's low reward.
            ending = "fault"
            raise await self._fail_episode(episode, error) from None
        finally:
            self.metrics.calls.labels(ending).inc()
            if not request.side:  # A refusal is an answer, unless it is the episode's end that cuts the call short.
                answered = ending == "delivered" or (ending == "refused" and episode.record.status == "open")
                episode.call_ended(began, answered=answered)
            if call is not None and ending != "delivered":
                await asyncio.gather(*map(self.episodes.writer.mark_undelivered, call.turns))

    async def complete(self, call: ModelCall, on_parts: OnChoiceParts | None = None) -> list[CompletionResult]:
        """Sample and store all the replies that a call asks for. With `on_parts`, they are streamed."""
        if call.request.replies == 1:
            return [await self._complete_choice(call, 0, on_parts)]
        try:
            async with asyncio.TaskGroup() as group:
                choices = range(call.request.replies)
                tasks = [group.create_task(self._complete_choice(call, choice, on_parts)) for choice in choices]
        except ExceptionGroup as errors:
            raise first_cause(errors) from None
        return [task.result() for task in tasks]

    async def _prepare(
        self, call_id: str, episode: LiveEpisode, policy: ServedPolicy, request: CompletionRequest
    ) -> ModelCall:
        check_request(request)
        episode.check_turn_limit(request)
        session = episode.session(policy)
        prompt = await session.prepare(request)
        sampling = sampling_for(request.sampling, episode.record.settings, prompt.room)
        return ModelCall(
            id=call_id, episode=episode, session=session, request=request, prompt=prompt, sampling=sampling
        )

    async def _complete_choice(self, call: ModelCall, choice: int, on_parts: OnChoiceParts | None) -> CompletionResult:
        """Sample one reply. Its turn is stored before the end of the reply is sent, so no delivered turn is lost."""

        async def stream(parts: list[Part], generation: Generation) -> None:
            assert on_parts is not None
            call.episode.silent_since = time.monotonic()
            await on_parts(choice, parts, generation)

        started = time.time()
        sampling = call.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + choice)
        reply = await call.session.complete(call.request, call.prompt, sampling, stream if on_parts else None)
        turn = new_turn(
            episode=call.episode,
            history=call.session.history,
            prompt=call.prompt,
            reply=reply,
            call_id=call.id,
            choice=choice,
            side=call.request.side,
            started=started,
        )
        call.episode.tree.add(turn)
        call.session.record(call.request, call.prompt, turn)
        call.turns.append(turn)
        call.episode.proposed_drafts += reply.result.generation.proposed_drafts
        call.episode.accepted_drafts += reply.result.generation.accepted_drafts
        self.metrics.count_turn(turn, reply)
        await self.episodes.writer.add_turn(with_routed_experts(turn, reply))
        if on_parts is not None:
            await on_parts(choice, reply.unsent, reply.result.generation)
        return reply.result

    async def _fail_episode(self, episode: LiveEpisode, error: Exception) -> Fault:
        """End an episode with a fault, so that it is retried or left out, and return that fault."""
        if isinstance(error, Fault):
            fault = error
        else:
            log.exception("A call failed in the gateway")
            fault = Fault(f"The gateway failed: {error!r}")
        with suppress(RequestError):  # Another call has ended it already.
            await self.episodes.finish(episode.record.id, Outcome(fault=str(fault)))
        return fault
