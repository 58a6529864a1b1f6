"""The episodes that a gateway holds open, and the keys to them."""

import asyncio
import hashlib
import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from longrein.gateway.policies import ServedPolicy
from longrein.gateway.requests import CompletionRequest
from longrein.gateway.sessions import LiveEpisode, episode_of
from longrein.redaction.masking import masked_record
from longrein.tokenizer_alignment.history import HistoryMode
from longrein.trajectories.tree import TokenTree
from longrein.trajectories.writer import TrajectoryWriter
from longrein.types.episodes import EpisodeRecord, EpisodeSettings, Outcome, SampleRef
from longrein.types.errors import RequestError
from longrein.types.messages import Conversation

KEY_PREFIX = "lr-episode-"
KEYLESS_EPISODES = 256
"""How many episodes without a key can still be continued. Older ones stay in the store, and can be finished."""
AdjustSettings = Callable[[EpisodeSettings], EpisodeSettings]
"""A function that lays a run's own settings over those that an episode is opened with."""


class EpisodeRegistry:
    def __init__(
        self, shard: TrajectoryWriter, mode: HistoryMode, adjust_settings: AdjustSettings | None = None
    ) -> None:
        self.shard = shard
        self.live: dict[str, LiveEpisode] = {}
        self.closed: dict[str, float] = {}
        """The episodes that only wait for their reward, and since when. They are in the store alone."""
        self._changing = asyncio.Lock()
        self._expiring = False
        self._adjust_settings = adjust_settings
        self._reward_listeners: list[Callable[[EpisodeRecord], None]] = []
        self._end_listeners: list[Callable[[str], None]] = []
        self._mode: HistoryMode = mode
        self._by_key: dict[str, LiveEpisode] = {}
        self._keyless: dict[str, LiveEpisode] = {}
        for record, key_hash in shard.unfinished():
            if record.status == "open":
                self._hold(record, key_hash).unread = True
            else:
                self.closed[record.id] = time.monotonic()

    def add_reward_listener(self, listener: Callable[[EpisodeRecord], None]) -> None:
        """Call the listener whenever a reward for an episode, or for one of its turns, has been stored."""
        self._reward_listeners.append(listener)

    def add_end_listener(self, listener: Callable[[str], None]) -> None:
        """Call the listener with an episode's id whenever one has been stored with its outcome."""
        self._end_listeners.append(listener)

    async def import_ended(self, episode_ids: Sequence[str], packed: bytes) -> None:
        """Store episodes that have ended at another gateway, as its `TrajectoryWriter.pack` gave them."""
        await self.shard.unpack(packed)
        for episode_id in episode_ids:
            for listener in self._end_listeners:
                listener(episode_id)

    def needed(self) -> set[str]:
        """What may not be deleted. Without expiry, closed episodes would pile up for ever."""
        return self.live.keys() | (self.closed.keys() if self._expiring else set())

    async def open(self, settings: EpisodeSettings) -> tuple[LiveEpisode, str]:
        key = KEY_PREFIX + secrets.token_urlsafe(24)
        if self._adjust_settings is not None:
            settings = self._adjust_settings(settings)
        return await self._open(settings, _hash(key)), key

    async def with_key(self, key: str) -> LiveEpisode | None:
        episode = self._by_key.get(_hash(key))
        if episode is None or episode.record.status != "open":
            return None
        await self._catch_up(episode)
        return episode

    def unstored(self) -> LiveEpisode:
        """An episode to build a prompt in, when nothing is to be sampled."""
        return LiveEpisode(EpisodeRecord("", time.time()), None, self._mode)

    async def continued(self, policy: ServedPolicy, ask: CompletionRequest) -> LiveEpisode | None:
        """The keyless episode that a request continues best."""
        best, best_score = None, 0
        prompt = policy.model.settings.applied_to(ask.prompt) if isinstance(ask.prompt, Conversation) else ask.prompt
        for episode in list(self._keyless.values()):
            await self._catch_up(episode)
            follows = ask.follows
            score = episode_of(follows.call) == episode.record.id if follows else episode.continued_by(policy, prompt)
            if score and score >= best_score and episode.record.status == "open":
                best, best_score = episode, score
        return best

    async def join(self, policy: ServedPolicy, ask: CompletionRequest) -> LiveEpisode:
        """For a call without an episode's key: the keyless episode that it continues, or else a new one."""
        if (best := await self.continued(policy, ask)) is None:
            self.unstored().completed(ask)  # Raises if it names a response that is gone.
            return await self.open_keyless()
        self.keyless(best.record.id)
        return best

    async def open_keyless(self) -> LiveEpisode:
        return await self._open(EpisodeSettings(), None)

    def keyless(self, episode_id: str) -> LiveEpisode | None:
        """The keyless episode with this id, if it can still be continued. It becomes the last to be let go."""
        if episode := self._keyless.pop(episode_id, None):
            self._keyless[episode_id] = episode
        return episode

    async def get(self, episode_id: str) -> EpisodeRecord:
        if episode := self.live.get(episode_id):
            return episode.record
        if record := await self.shard.read(lambda stored: stored.episode(episode_id)):
            return record
        raise RequestError(f"There is no episode {episode_id!r}.", status=404)

    async def close(self, episode_id: str) -> EpisodeRecord:
        """Revokes the key and ends the calls under way. The reward can come later."""
        async with self._changing:
            record = await self.get(episode_id)
            return await self._update(replace(record, status="closed")) if record.status == "open" else record

    async def tree(self, episode_id: str) -> TokenTree:
        if (episode := self.live.get(episode_id)) and not episode.unread:
            return episode.tree
        return await self.shard.read(lambda stored: stored.tree(episode_id))

    async def finish(self, episode_id: str, outcome: Outcome) -> EpisodeRecord:
        outcome = masked_record(outcome)
        if placed := outcome.turn_rewards.keys() | outcome.token_rewards.keys():
            turns = (await self.tree(episode_id)).turns
            if unknown := placed - set(range(len(turns))):
                raise RequestError(f"There is no turn {min(unknown)}: this episode has {len(turns)}, counted from 0.")
            for number, values in outcome.token_rewards.items():
                if len(values) != (count := len(turns[number].sampled)):
                    raise RequestError(f"Turn {number} has {count} tokens, and got {len(values)} token rewards.")
        async with self._changing:
            record = await self.get(episode_id)
            outcome = replace(outcome, turn_rewards=_with_rewards(record, outcome.turn_rewards))
            if record.status == "finished" and record.outcome == outcome:
                return record
            _check_takes_rewards(record)
            status = "finished" if outcome.fault is None else "failed"
            return await self._score(record, replace(record, status=status, outcome=outcome, ended=time.time()))

    async def reward_call(self, call_id: str, choice: int, reward: float) -> EpisodeRecord:
        """Scores one reply. Its episode stays open."""
        turns = (await self.tree(episode_of(call_id))).turns
        if not (found := [turn.number for turn in turns if (turn.call, turn.choice) == (call_id, choice)]):
            raise RequestError(f"There is no such completion, or it has no choice {choice}.", status=404)
        async with self._changing:
            record = await self.get(episode_of(call_id))
            rewards = _with_rewards(record, {found[0]: reward})
            if rewards == record.outcome.turn_rewards:
                return record
            _check_takes_rewards(record)
            return await self._score(record, replace(record, outcome=replace(record.outcome, turn_rewards=rewards)))

    async def expire(self, seconds: float | None) -> None:
        """Until it is cancelled, ends each episode that has had neither a call nor its reward for so long."""
        self._expiring = seconds is not None
        while seconds is not None:
            await asyncio.sleep(min(seconds / 4, 10))
            idle = [name for name, episode in self.live.items() if episode.idle_seconds > seconds]
            for name in idle + [name for name, since in self.closed.items() if time.monotonic() - since > seconds]:
                async with self._changing:
                    if (record := await self.get(name)).ended is None:
                        await self._update(replace(record, status="expired", ended=time.time()))

    async def _score(self, before: EpisodeRecord, record: EpisodeRecord) -> EpisodeRecord:
        turns = record.outcome.turn_rewards.keys() - before.outcome.turn_rewards.keys()
        rewarded = [SampleRef(record.id, turn) for turn in sorted(turns)]
        if record.status == "finished":
            rewarded.append(SampleRef(record.id, "rest"))
        await self._update(record, rewarded)
        if rewarded:
            for listener in self._reward_listeners:
                listener(record)
        return record

    async def _open(self, settings: EpisodeSettings, key_hash: str | None) -> LiveEpisode:
        record = EpisodeRecord(secrets.token_hex(8), time.time(), settings)
        await self.shard.add_episode(record, key_hash)
        return self._hold(record, key_hash)

    def _hold(self, record: EpisodeRecord, key_hash: str | None) -> LiveEpisode:
        episode = LiveEpisode(record, key_hash, self._mode)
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

    async def _update(self, record: EpisodeRecord, rewarded: Sequence[SampleRef] = ()) -> EpisodeRecord:
        if episode := self.live.get(record.id):
            episode.record = record
            if record.status != "open":
                episode.cut_calls()
                self._release(episode)
        if record.status == "closed":
            self.closed.setdefault(record.id, time.monotonic())
        else:
            self.closed.pop(record.id, None)
        await self.shard.update_episode(record, rewarded)
        if record.ended is not None:
            for listener in self._end_listeners:
                listener(record.id)
        return record

    async def _catch_up(self, episode: LiveEpisode) -> None:
        if not episode.unread:
            return
        async with episode.lock:
            if episode.unread:
                tree = await self.shard.read(lambda stored: stored.tree(episode.record.id))
                for turn in tree.turns:
                    episode.tree.add(turn)
                episode.unread = False


@dataclass
class Lookup:
    """Finds what an episode keeps under the name that a request gives, such as a thread's or a conversation's."""

    episodes: EpisodeRegistry
    episode: LiveEpisode | None
    """The key's. For a request with no key, it becomes the keyless episode that keeps what the request named."""

    def recall(self, name: str) -> Any:
        self.episode = self.episode or self.episodes.keyless(episode_of(name.rpartition("_")[2]))
        return self.episode.kept.get(name) if self.episode else None


def _with_rewards(record: EpisodeRecord, new: dict[int, float]) -> dict[int, float]:
    """A reward may have been trained on already, so it can be sent again and never changed."""
    held = record.outcome.turn_rewards
    for turn, reward in new.items():
        if not math.isfinite(reward):
            raise RequestError("A reward must be a finite number.")
        if held.get(turn, reward) != reward:
            raise RequestError(f"Turn {turn} already has the reward {held[turn]}.", status=409)
    return held | new


def _check_takes_rewards(record: EpisodeRecord) -> None:
    reasons = {
        "finished": f"already has the reward {record.outcome.reward}.",
        "failed": f"failed, so it takes no reward: {record.outcome.fault}",
        "expired": "has expired. Send rewards sooner, or raise expire_after.",
    }
    if record.status in reasons:
        raise RequestError(f"This episode {reasons[record.status]}", status=409)


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
