"""An episode in a gateway's memory."""

import asyncio
import dataclasses
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np

from longrein.engines.router import SessionAffinity
from longrein.gateway.conversation_state import Kept
from longrein.gateway.limits import Load
from longrein.gateway.policies import ServedPolicy
from longrein.gateway.requests import CompletionRequest
from longrein.tokenizer_alignment.aligner import Aligner
from longrein.tokenizer_alignment.history import History, HistoryMode
from longrein.tokenizer_alignment.raw_text import RawTextHistory
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import EpisodeRecord
from longrein.types.errors import RequestError
from longrein.types.inputs import ModelInput
from longrein.types.messages import Conversation

_CALL_DIGITS = 12


def episode_of(call_id: str) -> str:
    return call_id[:-_CALL_DIGITS]


class PolicySession:
    """An episode as one policy sees it. What another policy said is text to it, like anything the harness sends."""

    def __init__(self, policy: ServedPolicy, record: EpisodeRecord, tree: TokenTree, mode: HistoryMode) -> None:
        self.aligner = Aligner(policy.model, History(mode), record.opened)
        self.raw_texts = RawTextHistory(policy.model.vocabulary, tree)
        settings = record.settings
        self.seat = SessionAffinity(
            task=settings.task or settings.group or record.id, cache_salt=settings.group or record.id
        )
        for turn in tree.turns:  # Those from before a restart.
            if turn.policy in (policy.id, policy.hosted) and not turn.request.raw:
                self.aligner.history.record(self.aligner.history.find(tree.conversation(turn)), turn)


class LiveEpisode:
    def __init__(self, record: EpisodeRecord, key_hash: str | None, mode: HistoryMode) -> None:
        self.record = record
        self.key_hash = key_hash
        self.tree = TokenTree()
        self.kept = Kept()
        self._mode: HistoryMode = mode
        self._tracks: dict[str, PolicySession] = {}
        self.unread = False
        """Whether the store has turns of it, from before a restart, that are not in memory yet."""
        self.refusal: str | None = None
        """The limit on turns or context that its last call met."""
        self.unknown_model_error: str | None = None
        """The error of its last call, if that named no policy."""
        self.silent_since = 0.0
        """When a call last began, or had tokens to pass on."""
        self.unanswered_seconds = 0.0
        """If its last call was given up, for how long that had been silent."""
        self.other_call_answered = False
        """Whether another call was answered while that one waited, so that the harness may have done without it."""
        self.lock = asyncio.Lock()
        self.load = Load()
        self._calls: set[asyncio.Timeout] = set()
        self._waited = self._waiting_since = self._last_answer = 0.0
        self._last_used = time.monotonic()

    @property
    def model_seconds(self) -> float:
        """How long at least one model call has been under way. An agent's clock stops for this time."""
        return self._waited + (time.monotonic() - self._waiting_since if self._calls else 0)

    @property
    def calls_under_way(self) -> int:
        return len(self._calls)

    @property
    def idle_seconds(self) -> float:
        return 0 if self._calls else time.monotonic() - self._last_used

    def new_call_id(self) -> str:
        """It starts with the episode's, so that a reply's id is enough to find its turn."""
        return self.record.id + secrets.token_hex(_CALL_DIGITS // 2)

    def completed(self, ask: CompletionRequest) -> CompletionRequest:
        """With the part of its conversation that it left to us."""
        if (follows := ask.follows) is None:
            return ask
        assert isinstance(ask.prompt, Conversation)
        turn = next((turn for turn in reversed(self.tree.turns) if turn.call == follows.call), None)
        if turn is None or turn.request.raw:
            raise RequestError(
                "previous_response_id names no response of this episode.", code="previous_response_not_found"
            )
        earlier, new = (*self.tree.conversation(turn).messages[follows.dropped :], turn.reply), ask.prompt.messages
        whole = Conversation((*new[: follows.at], *earlier, *new[follows.at :]), ask.prompt.template_args)
        return dataclasses.replace(ask, prompt=whole, follows=None)

    def track(self, policy: ServedPolicy) -> PolicySession:
        if policy.id not in self._tracks:
            self._tracks[policy.id] = PolicySession(policy, self.record, self.tree, self._mode)
        return self._tracks[policy.id]

    def continued_by(self, policy: ServedPolicy, prompt: Conversation | str | list[int]) -> int:
        """0 if the prompt does not continue this episode, and otherwise more for a better match."""
        if isinstance(prompt, Conversation):
            return self.track(policy).aligner.history.continuation_score(prompt)
        if isinstance(prompt, str):
            return self.track(policy).raw_texts.continuation_score(prompt)
        shared = self.tree.shared_with(ModelInput(np.array(prompt).clip(-1, 2**31 - 1).astype("<i4")), policy.id)
        return max((n for turn, n in zip(self.tree.turns, shared, strict=True) if n == turn.length), default=0)

    @asynccontextmanager
    async def calling(self) -> AsyncIterator[None]:
        """Spans one model call, which is cut short if the episode closes."""
        closed = RequestError("This episode has ended, and its key is revoked.", status=401)
        if self.record.status != "open":
            raise closed
        try:
            async with asyncio.timeout(None) as call:
                if not self._calls:
                    self._waiting_since = time.monotonic()
                self._calls.add(call)
                try:
                    yield
                finally:
                    self._calls.remove(call)
                    self._last_used = time.monotonic()
                    if not self._calls:
                        self._waited += time.monotonic() - self._waiting_since
        except TimeoutError:
            raise closed from None

    def call_ended(self, began: float, *, answered: bool) -> None:
        now = time.monotonic()
        self.unanswered_seconds = 0 if answered else now - self.silent_since
        self.other_call_answered = self._last_answer > began
        if answered:
            self._last_answer = now

    def cut_calls(self) -> None:
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)
