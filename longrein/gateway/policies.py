"""What the gateway needs of a policy, and which policy a request's `model` selects."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from longrein.engines.generation import Generation
from longrein.gateway.prompting import Prompt
from longrein.gateway.requests import CompletionRequest, CompletionResult, RequestPrompt
from longrein.tokenizer_alignment.history import History, HistoryMode
from longrein.tokenizer_alignment.vocabulary import Vocabulary
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import RequestError, suggest
from longrein.types.messages import Part
from longrein.types.turns import DEFAULT_POLICY, Sampling, Turn

OnParts = Callable[[list[Part], Generation], Awaitable[None]]
"""A function that gets the pieces of a reply that are new, and its tokens so far."""


@dataclass(frozen=True, kw_only=True)
class PolicyReply:
    """One reply as a policy gives it: the result for the harness, and what else its turn records."""

    result: CompletionResult
    policy_id: str
    """The id that the turn is recorded under."""
    sampling: Sampling
    """The settings as they were applied. It has the schema only if that has bound some tokens."""
    unsent: list[Part]
    """The pieces that have not been streamed. They wait until the turn is stored."""
    trimmed: bool
    """Whether the tokens hold more than the harness gets."""
    malformed_calls: int = 0
    routed_experts_from: int | None = None
    """The first position whose routed experts the generation has, if it has any."""


class PolicySession(Protocol):
    """One episode as one policy sees it.

    A call is `prepare` once, and then `complete` and `record` for each of its replies. What another policy said is text
    to a session, like anything else that the harness sends.
    """

    history: History

    async def prepare(self, request: CompletionRequest) -> Prompt:
        """Build a request's prompt, or raise a `RequestError` if the policy cannot take it."""

    async def complete(
        self, request: CompletionRequest, prompt: Prompt, sampling: Sampling, on_parts: OnParts | None
    ) -> PolicyReply:
        """Get one reply. With `on_parts`, stream as much of it as the policy can."""

    def record(self, request: CompletionRequest, prompt: Prompt, turn: Turn) -> None:
        """Note that a turn has answered a request, so that later requests can continue it."""

    async def count_tokens(self, request: CompletionRequest) -> int:
        """Count or estimate the tokens of a request's prompt."""

    def continuation_score(self, prompt: RequestPrompt) -> int:
        """Score how well a prompt continues this session: 0 if it does not, and more for a better match."""


class ServedPolicy(Protocol):
    """A model that answers calls: a `TokenPolicy` on our engines, or a `HostedPolicy` at someone else's API.

    The gateway treats the two alike. All that differs between them is behind `PolicySession`.
    """

    @property
    def id(self) -> str:
        """The id that its turns record. Only turns with one id share tokens, sequences and an order of versions."""

    @property
    def name(self) -> str:
        """The name that its replies and `GET /v1/models` give."""

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its reply can have together."""

    @property
    def vocabulary(self) -> Vocabulary | None:
        """The vocabulary of its sampled tokens, or None if it gives only text."""

    def new_session(self, episode: EpisodeRecord, tree: TokenTree, mode: HistoryMode) -> PolicySession:
        """Start its session of an episode. After a restart, the tree has the episode's earlier turns."""


class Policies(Protocol):
    """The policies of one gateway. Some can be found by name and are not listed, such as Tinker's saved weights."""

    @property
    def listed(self) -> Sequence[ServedPolicy]:
        """The policies that `GET /v1/models` shows. There is at least one."""

    async def find(self, name: str) -> ServedPolicy:
        """Find a policy by its id or by a request's `model`, which may be empty, or raise a `RequestError`."""


class OnePolicy:
    """A single policy, which answers to every name."""

    def __init__(self, policy: ServedPolicy) -> None:
        self.listed = (policy,)

    async def find(self, name: str) -> ServedPolicy:
        """Return the policy, whatever the name."""
        return self.listed[0]


class NamedPolicies:
    """Several policies. Each answers to its id, and the first also to the name that every harness is told."""

    def __init__(self, policies: Sequence[ServedPolicy]) -> None:
        self.listed = policies
        self._by_name = {DEFAULT_POLICY: policies[0]} | {policy.id: policy for policy in policies}

    async def find(self, name: str) -> ServedPolicy:
        """Return the policy with a name, or raise a `RequestError` that suggests the nearest."""
        if name not in self._by_name:
            policy_ids = [policy.id for policy in self.listed]
            message = f"The model {name[:100]!r} is none of this run's policies. {suggest(name[:100], policy_ids)}"
            raise RequestError(message, status=404, code="model_not_found", param="model")
        return self._by_name[name]
