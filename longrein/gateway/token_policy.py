"""A policy that runs on our engines: token ids go in and come out, so its turns can be trained."""

import dataclasses
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from longrein.engines.generation import GenerateRequest, Generation, OnTokens
from longrein.engines.router import SessionAffinity
from longrein.gateway.policies import OnParts, PolicyReply
from longrein.gateway.prompting import Prompt, build_prompt, too_long
from longrein.gateway.reply_sampler import ReplySampler
from longrein.gateway.requests import CompletionRequest, CompletionResult, RequestPrompt
from longrein.tokenizer_alignment.aligner import Aligner
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import History, HistoryMode
from longrein.tokenizer_alignment.lengths import PromptTooLong
from longrein.tokenizer_alignment.raw_text import RawTextHistory
from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import Fault
from longrein.types.inputs import ModelInput
from longrein.types.messages import Conversation
from longrein.types.turns import Sampling, Turn


class Engines(Protocol):
    """What samples a policy's tokens, such as a `Router`."""

    @property
    def returns_routed_experts(self) -> bool:
        """Whether a generation can say which experts each position went to."""

    async def generate(
        self, request: GenerateRequest, affinity: SessionAffinity, on_tokens: OnTokens = None
    ) -> Generation:
        """Sample one reply, and stream it if `on_tokens` is given."""


@dataclass(frozen=True, kw_only=True)
class TokenPolicy:
    """A `ServedPolicy` whose tokenizer and chat template we hold."""

    id: str
    name: str
    model: ChatModel
    context_length: int
    engines: Engines

    @property
    def vocabulary(self) -> Vocabulary:
        """The vocabulary of its sampled tokens."""
        return self.model.vocabulary

    def new_session(self, episode: EpisodeRecord, tree: TokenTree, mode: HistoryMode) -> "TokenSession":
        """Start its session of an episode."""
        return TokenSession(self, episode, tree, mode)


class TokenSession:
    """The `PolicySession` of a `TokenPolicy`. Each prompt reuses the ids of the turns that it continues."""

    def __init__(self, policy: TokenPolicy, episode: EpisodeRecord, tree: TokenTree, mode: HistoryMode) -> None:
        self.history = History(mode)
        self._policy = policy
        self._tree = tree
        self._aligner = Aligner(policy.model, self.history, episode.opened)
        self._raw_texts = RawTextHistory(policy.vocabulary, tree)
        group = episode.settings.group or episode.id
        self._affinity = SessionAffinity(task=episode.settings.task or group, cache_salt=group)
        for turn in tree.turns:
            if turn.policy == policy.id and not turn.request.raw:
                self.history.record(self.history.find(tree.conversation(turn)), turn)

    async def prepare(self, request: CompletionRequest) -> Prompt:
        """Render and tokenize what is new in a request, and refuse it if that leaves no room for a reply."""
        context_length = self._policy.context_length
        try:
            prompt = await self._build_prompt(request, context_length)
        except PromptTooLong as error:
            raise too_long(error.tokens, context_length) from None
        if len(prompt.ids) >= context_length:
            self._aligner.release(prompt.node)
            raise too_long(len(prompt.ids), context_length)
        return dataclasses.replace(prompt, room=context_length - len(prompt.ids))

    async def complete(
        self, request: CompletionRequest, prompt: Prompt, sampling: Sampling, on_parts: OnParts | None
    ) -> PolicyReply:
        """Sample one reply on the engines, and parse it into reasoning, text and tool calls."""
        policy = self._policy
        routed_experts_from = self._routed_experts_from(prompt)

        async def generate(model_input: ModelInput, sampling: Sampling, on_tokens: OnTokens) -> Generation:
            engine_request = GenerateRequest(
                prompt=model_input,
                sampling=sampling,
                stop_ids=policy.model.stop_ids,
                alternatives=request.alternatives,
                routed_experts_from=routed_experts_from,
            )
            generation = await policy.engines.generate(engine_request, self._affinity, on_tokens)
            self._check_sampled_ids(generation.ids)
            return generation

        sampler = ReplySampler(
            model=policy.model,
            prompt=prompt,
            sampling=sampling,
            max_calls=None if request.parallel_calls else 1,
            generate=generate,
            on_parts=on_parts,
        )
        sampled = await sampler.sample()
        assert sampled.generation.finish_reason is not None
        result = CompletionResult(
            reply=sampled.message,
            finish_reason=sampled.generation.finish_reason,
            prompt_tokens=len(prompt.ids),
            completion_tokens=len(sampled.generation.ids),
            generation=sampled.generation,
            stop_string=sampled.stop_string,
        )
        return PolicyReply(
            result=result,
            policy_id=policy.id,
            sampling=sampled.sampling,
            unsent=sampled.unsent,
            trimmed=sampled.trimmed,
            malformed_calls=sampled.malformed_calls,
            routed_experts_from=routed_experts_from,
        )

    def record(self, request: CompletionRequest, prompt: Prompt, turn: Turn) -> None:
        """Note that a turn has answered a request, so that a prompt which continues it keeps its sampled ids."""
        if prompt.node is not None:
            self.history.record(prompt.node, turn)
        if isinstance(request.prompt, str):
            self._raw_texts.record(request.prompt, turn)

    async def count_tokens(self, request: CompletionRequest) -> int:
        """Count a prompt's tokens, which is how a harness learns that it has too many.

        Beyond twice the context, the count is an estimate.
        """
        try:
            prompt = await self._build_prompt(request, 2 * self._policy.context_length)
        except PromptTooLong as error:
            return error.tokens
        self._aligner.release(prompt.node)
        return len(prompt.ids)

    def continuation_score(self, prompt: RequestPrompt) -> int:
        """Score how well a prompt continues this session: 0 if it does not, and more for a better match."""
        if isinstance(prompt, Conversation):
            return self.history.continuation_score(self._policy.model.settings.applied_to(prompt))
        if isinstance(prompt, str):
            return self._raw_texts.continuation_score(prompt)
        ids = np.array(prompt).clip(-1, 2**31 - 1).astype("<i4")
        shared_lengths = self._tree.shared_with(ModelInput(ids), self._policy.id)
        pairs = zip(self._tree.turns, shared_lengths, strict=True)
        return max((shared for turn, shared in pairs if shared == turn.length), default=0)

    async def _build_prompt(self, request: CompletionRequest, max_tokens: int) -> Prompt:
        return await build_prompt(self._policy.model, self._aligner, self._raw_texts, request, max_tokens)

    def _routed_experts_from(self, prompt: Prompt) -> int | None:
        """Find the first position whose routed experts no earlier turn has, if the engines report them."""
        if not self._policy.engines.returns_routed_experts:
            return None
        _, shared = self._tree.locate(ModelInput(prompt.ids), self._policy.id)
        return max(shared - 1, 0)

    def _check_sampled_ids(self, ids: list[int]) -> None:
        if ids and (min(ids) < 0 or max(ids) >= self._policy.model.vocab_size):
            engine = self._affinity.last_engine
            raise Fault(f"The engine at {engine} gave a token id that this model lacks. Is it the same model?")
