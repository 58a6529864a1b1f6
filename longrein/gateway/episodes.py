"""The episodes that a gateway holds open, and the keys to them."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from msgspec.structs import replace

from longrein.core.episodes import Episode, EpisodeSettings, Outcome
from longrein.core.errors import RequestError
from longrein.core.messages import Conversation
from longrein.core.turns import Turn
from longrein.tokenizer_alignment.aligner import Aligner
from longrein.tokenizer_alignment.chat_model import ChatModel
from longrein.tokenizer_alignment.history import HistoryMode, Node
from longrein.tokenizer_alignment.raw_text import RawTexts
from longrein.trajectories.shard import Shard
from longrein.trajectories.tree import TokenTree

KEY_PREFIX = "lr-episode-"
KEYLESS_EPISODES = 256
"""How many episodes without a key can still be continued. Older ones stay in the store, and can be finished."""


class LiveEpisode:
    """An episode in memory."""

    def __init__(self, record: Episode, key_hash: str | None, model: ChatModel, mode: HistoryMode) -> None:
        self.record = record
        self.key_hash = key_hash
        self.tree = TokenTree()
        self.aligner = Aligner(model, mode, record.opened)
        self.raw_texts = RawTexts(model.vocabulary, self.tree)
        self.unread = False
        """Whether the store has turns of it, from before a restart, that are not in memory yet."""
        self.lock = asyncio.Lock()
        self._calls: set[asyncio.Timeout] = set()
        self._waited = self._waiting_since = 0.0

    @property
    def model_seconds(self) -> float:
        """How long at least one model call has been under way. An agent's clock stops for this time."""
        return self._waited + (time.monotonic() - self._waiting_since if self._calls else 0)

    @property
    def calls_under_way(self) -> int:
        return len(self._calls)

    def add(self, node: Node | None, turn: Turn) -> None:
        self.tree.add(turn)
        if node is not None:
            self.aligner.history.record(node, turn)

    def continued_by(self, prompt: Conversation | str | list[int]) -> int:
        """0 if the prompt does not continue this episode, and otherwise more for a better match."""
        if isinstance(prompt, Conversation):
            return self.aligner.history.continued_by(prompt)
        if isinstance(prompt, str):
            return found[0] if (found := self.raw_texts.continued(prompt)) else 0
        shared = self.tree.shared_with(np.array(prompt).clip(-1, 2**31 - 1).astype("<i4"))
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
                    if not self._calls:
                        self._waited += time.monotonic() - self._waiting_since
        except TimeoutError:
            raise closed from None

    def cut_calls(self) -> None:
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)


class Episodes:
    def __init__(self, shard: Shard, model: ChatModel, mode: HistoryMode) -> None:
        self.shard = shard
        self.live: dict[str, LiveEpisode] = {}
        self._model = model
        self._mode: HistoryMode = mode
        self._by_key: dict[str, LiveEpisode] = {}
        self._keyless: dict[str, LiveEpisode] = {}
        for record, key_hash in shard.unfinished():
            self._hold(record, key_hash).unread = True

    async def open(self, settings: EpisodeSettings) -> tuple[LiveEpisode, str]:
        key = KEY_PREFIX + secrets.token_urlsafe(24)
        return await self._open(settings, _hash(key)), key

    async def with_key(self, key: str) -> LiveEpisode | None:
        episode = self._by_key.get(_hash(key))
        if episode is None or episode.record.status != "open":
            return None
        await self._catch_up(episode)
        return episode

    async def join(self, prompt: Conversation | str | list[int]) -> LiveEpisode:
        """For a call without an episode's key: the keyless episode that it continues, or else a new one."""
        best, best_score = None, 0
        for episode in list(self._keyless.values()):
            await self._catch_up(episode)
            score = episode.continued_by(prompt)
            if score and score >= best_score and episode.record.status == "open":
                best, best_score = episode, score
        if best is None:
            return await self._open(EpisodeSettings(), None)
        self._keyless.pop(best.record.id, None)
        self._keyless[best.record.id] = best
        return best

    async def get(self, episode_id: str) -> Episode:
        if episode := self.live.get(episode_id):
            return episode.record
        if record := await self.shard.read(lambda stored: stored.episode(episode_id)):
            return record
        raise RequestError(f"There is no episode {episode_id!r}.", status=404)

    async def close(self, episode_id: str) -> Episode:
        """Revokes the key and ends the calls under way. The reward can come later."""
        record = await self.get(episode_id)
        return await self._update(replace(record, status="closed")) if record.status == "open" else record

    async def finish(self, episode_id: str, outcome: Outcome) -> Episode:
        record = await self.get(episode_id)
        if record.status == "failed":
            raise RequestError(f"This episode failed, so it takes no reward: {record.outcome.fault}", status=409)
        if record.status == "finished":
            if record.outcome == outcome:
                return record
            raise RequestError(f"This episode already has the reward {record.outcome.reward}.", status=409)
        status = "finished" if outcome.fault is None else "failed"
        return await self._update(replace(record, status=status, outcome=outcome, ended=time.time()))

    async def _open(self, settings: EpisodeSettings, key_hash: str | None) -> LiveEpisode:
        record = Episode(secrets.token_hex(8), time.time(), settings)
        await self.shard.add_episode(record, key_hash)
        return self._hold(record, key_hash)

    def _hold(self, record: Episode, key_hash: str | None) -> LiveEpisode:
        episode = LiveEpisode(record, key_hash, self._model, self._mode)
        self.live[record.id] = episode
        if key_hash is not None:
            self._by_key[key_hash] = episode
            return episode
        self._keyless[record.id] = episode
        idle = (other for other in self._keyless.values() if not other.calls_under_way)
        if len(self._keyless) > KEYLESS_EPISODES and (oldest := next(idle)) is not episode:
            self._release(oldest)
        return episode

    def _release(self, episode: LiveEpisode) -> None:
        self.live.pop(episode.record.id, None)
        self._keyless.pop(episode.record.id, None)
        self._by_key.pop(episode.key_hash or "", None)

    async def _update(self, record: Episode) -> Episode:
        if episode := self.live.get(record.id):
            episode.record = record
            episode.cut_calls()
            if record.ended is not None:
                self._release(episode)
        await self.shard.update_episode(record)
        return record

    async def _catch_up(self, episode: LiveEpisode) -> None:
        if not episode.unread:
            return
        async with episode.lock:
            if episode.unread:
                tree = await self.shard.read(lambda stored: stored.tree(episode.record.id))
                for turn in tree.turns:
                    episode.add(
                        None if turn.request.raw else episode.aligner.history.find(tree.conversation(turn)), turn
                    )
                episode.unread = False


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
