"""What is asked of an engine, and what comes back. The same records pass from the gateway to the engine's client."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from longrein.types.inputs import ModelInput
from longrein.types.turns import FinishReason, Sampling


class GenerateRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A request for one reply."""

    prompt: ModelInput
    sampling: Sampling
    stop_ids: Sequence[int] = ()
    """Tokens that end the reply. The one that does is part of it."""
    alternatives: int = 0
    """How many of the likeliest tokens to return at each position, with their logprobs."""
    routed_experts_from: int | None = None
    """The first position whose experts the engine should return, or None for no experts."""
    adapter: str | None = None
    """The name under which the engine holds the LoRA adapter to sample with. The router sets it."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached keys and values. The router sets it."""

    def continued_after(self, sampled: Sequence[int]) -> "GenerateRequest":
        """Return the request for the rest of a reply that has begun with these tokens."""
        if not sampled:
            return self
        sampling = self.sampling
        if sampling.max_tokens is not None:
            sampling = replace(sampling, max_tokens=sampling.max_tokens - len(sampled))
        return replace(self, prompt=self.prompt.followed_by(sampled), sampling=sampling)


@dataclass(kw_only=True)
class Generation:
    """A reply as an engine gave it, whole or so far. Adding two joins a reply that was sampled in parts."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[list[tuple[float, int]]] = field(default_factory=list)
    """For each token, the likeliest (logprob, id) pairs, if they were asked for."""
    versions: list[int] = field(default_factory=list)
    """The weight version that sampled each token."""
    finish_reason: FinishReason | None = None
    """Why the reply ended, or None while it goes on."""
    cached_tokens: int = 0
    """How many tokens of the prompt the engine had in its cache."""
    routed_experts: NDArray[np.int16] | None = None
    """The experts chosen at each position from `routed_experts_from` on, in one flat array."""
    proposed_drafts: int = 0
    """How many tokens the engine guessed, if it decodes speculatively."""
    accepted_drafts: int = 0
    """How many of those guesses were right."""

    def __add__(self, later: "Generation") -> "Generation":
        if not self.ids:
            return later
        return Generation(
            ids=self.ids + later.ids,
            logprobs=self.logprobs + later.logprobs,
            alternatives=self.alternatives + later.alternatives,
            versions=self.versions + later.versions,
            finish_reason=later.finish_reason,
            cached_tokens=self.cached_tokens,
            routed_experts=later.routed_experts,  # The later request's prompt held the earlier tokens.
            proposed_drafts=self.proposed_drafts + later.proposed_drafts,
            accepted_drafts=self.accepted_drafts + later.accepted_drafts,
        )


OnTokens = Callable[[Generation], Awaitable[None]] | None
"""A callback that gets the reply so far whenever it has grown. With None, the reply is not streamed."""
