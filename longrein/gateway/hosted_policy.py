"""A policy that someone else hosts: messages go in and come out, so its turns have no tokens and are never trained."""

from dataclasses import dataclass
from typing import Any

import msgspec

from longrein.engines.clients.hosted import ask_hosted
from longrein.engines.generation import Generation
from longrein.gateway.policies import OnParts, PolicyReply
from longrein.gateway.prompting import Prompt
from longrein.gateway.requests import CompletionRequest, CompletionResult, RequestPrompt
from longrein.tokenizer_alignment.history import History, HistoryMode
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import RequestError
from longrein.types.messages import Conversation
from longrein.types.turns import DEFAULT_POLICY, Sampling, Turn, as_ids

_BYTES_PER_TOKEN = 4


@dataclass(frozen=True, kw_only=True)
class HostedPolicy:
    """A `ServedPolicy` that is reached through litellm. An episode's side model is one too."""

    id: str
    name: str
    litellm_model: str
    context_length: int
    """The length that a harness is told. It is the provider that enforces one."""
    vocabulary: None = None

    def new_session(self, episode: EpisodeRecord, tree: TokenTree, mode: HistoryMode) -> "HostedSession":
        """Start its session of an episode."""
        return HostedSession(self, tree, mode)


class HostedSession:
    """The `PolicySession` of a `HostedPolicy`. Its history lets a turn store only the messages that are new."""

    def __init__(self, policy: HostedPolicy, tree: TokenTree, mode: HistoryMode) -> None:
        self.history = History(mode)
        self._policy = policy
        for turn in tree.turns:
            if turn.policy in (policy.id, policy.litellm_model):
                self.history.record(self.history.find(tree.conversation(turn)), turn)

    async def prepare(self, request: CompletionRequest) -> Prompt:
        """Find a request's place in the history. There is nothing to render or tokenize."""
        return Prompt(ids=as_ids([]), node=self.history.hold(_conversation_of(request)))

    async def complete(
        self, request: CompletionRequest, prompt: Prompt, sampling: Sampling, on_parts: OnParts | None
    ) -> PolicyReply:
        """Get one reply from the provider. It comes whole, so nothing is streamed before its turn is stored."""
        policy = self._policy
        tool_choice: Any = request.tool_choice
        if request.forced_tool:
            tool_choice = {"type": "function", "function": {"name": request.forced_tool}}
        hosted = await ask_hosted(policy.litellm_model, _conversation_of(request), sampling, tool_choice)
        result = CompletionResult(
            reply=hosted.message,
            finish_reason="length" if hosted.cut_short else "end",
            prompt_tokens=hosted.prompt_tokens,
            completion_tokens=hosted.completion_tokens,
            generation=Generation(),
        )
        # Only a policy that the config has named is recorded under that name.
        policy_id = policy.litellm_model if request.side or policy.id == DEFAULT_POLICY else policy.id
        unsent = list(hosted.message.parts)
        return PolicyReply(result=result, policy_id=policy_id, sampling=sampling, unsent=unsent, trimmed=True)

    def record(self, request: CompletionRequest, prompt: Prompt, turn: Turn) -> None:
        """Note that a turn has answered a request."""
        assert prompt.node is not None
        self.history.record(prompt.node, turn)

    async def count_tokens(self, request: CompletionRequest) -> int:
        """Estimate a prompt's tokens from the size of its messages and tools, since the tokenizer is not known."""
        conversation = _conversation_of(request)
        messages = msgspec.json.encode([message.as_chat() for message in conversation.messages])
        return (len(messages) + len(conversation.template_args.tools.encode())) // _BYTES_PER_TOKEN

    def continuation_score(self, prompt: RequestPrompt) -> int:
        """Score how well a prompt continues this session: 0 if it does not, and more for a better match."""
        if isinstance(prompt, Conversation):
            return self.history.continuation_score(prompt)
        return 0


def _conversation_of(request: CompletionRequest) -> Conversation:
    if not isinstance(request.prompt, Conversation):
        raise RequestError("A hosted model takes only messages.", param="prompt")
    return request.prompt
