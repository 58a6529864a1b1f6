"""Groups for the trainer from agents that run elsewhere, as their rewards arrive."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from longrein.gateway.episodes import EpisodeRegistry
from longrein.rollout.config import OnlineConfig, RolloutConfig
from longrein.rollout.runner import ScoredSample
from longrein.rollout.task_order import SamplerState
from longrein.telemetry.logs import warn_once
from longrein.telemetry.metrics import Metrics
from longrein.trajectories.writer import Reward
from longrein.types.episodes import EpisodeRecord, EpisodeSettings
from longrein.types.turns import Turn
from longrein.types.versions import Version
from longrein.weights.store import WeightStore


@dataclass(frozen=True)
class _Waiting:
    number: int
    """The reward's, in the store."""
    scored: ScoredSample
    group: str | None
    versions: frozenset[tuple[str, int]]
    """Each with its policy."""
    opened: float
    rewarded: float


class OnlineStream:
    """No one here starts the episodes, so the staleness bound is kept by leaving out what has become too old."""

    def __init__(
        self,
        episodes: EpisodeRegistry,
        stores: Sequence[WeightStore],
        config: RolloutConfig,
        online: OnlineConfig,
        position: SamplerState,
    ) -> None:
        """`stores` are those of the policies that are trained. Rewards that `position` had not trained come first."""
        self._episodes, self._config, self._online = episodes, config, online
        self._stores = {store.policy: store for store in stores}
        self._read_up_to: int = min(position.sampler.get("read_up_to", 0), episodes.shard.rewards_ever)
        """The number of the last reward that was taken from the store. A store that was replaced has fewer."""
        self._to_read_again: set[int] = set(position.sampler.get("waiting", ()))
        self._unread_since: list[float] = [0]
        """When the episodes opened whose rewards may not have been read yet."""
        self._changed = asyncio.Event()
        self._waiting: list[_Waiting] = []
        self._in_training: list[_Waiting] = []
        self._fresh: set[tuple[str, int]] = set()
        self._stale = self._untrainable = 0
        episodes.adjust, episodes.on_reward = self._adjust, self._note

    @property
    def position(self) -> SamplerState:
        waiting = self._to_read_again | {each.number for each in self._waiting}
        return SamplerState({"read_up_to": self._read_up_to, "waiting": sorted(waiting)})

    @property
    def running(self) -> int:
        return len(self._episodes.live)

    @property
    def activity(self) -> str:
        ready, size = sum(map(len, self._ready())), self._config.group_size
        short = f" ({count} more are in groups short of {size})" if (count := len(self._waiting) - ready) > 1 else ""
        return f"waiting for rewards, {ready} of {size * self._config.groups_per_step}{short}"

    def needed_since(self) -> float:
        opened = [each.opened for each in self._waiting + self._in_training] + self._unread_since
        return min(opened, default=time.time())

    def take_metrics(self) -> Metrics:
        metrics: Metrics = {"train/dropped_stale": self._stale, "train/dropped_untrainable": self._untrainable}
        self._stale = self._untrainable = 0
        return metrics

    async def engines_reached(self, version: Version) -> None:
        pass

    async def batch_ended(self, *versions: Version) -> None:
        """Going by parents also leaves out the versions that a resume has rolled back."""
        if versions:
            self._fresh = {(version.policy, version.number) for version in versions}
        for version in versions:
            store, oldest = self._stores[version.policy], version.step - self._config.max_staleness
            while version.parent is not None and (version := store.version(version.parent)).step >= oldest:
                self._fresh.add((version.policy, version.number))

    async def next_batch(self) -> list[list[ScoredSample]]:
        while True:
            self._changed.clear()
            await self._read_rewards()
            self._drop_stale()
            if batch := self._take():
                self._in_training = [each for group in batch for each in group]
                self._waiting = [each for each in self._waiting if each not in self._in_training]
                return [[each.scored for each in group] for group in batch]
            # Time alone can make a short group ready.
            timer = asyncio.get_running_loop().call_later(min(self._online.expire_after, 10), self._changed.set)
            await self._changed.wait()
            timer.cancel()

    def _adjust(self, settings: EpisodeSettings) -> EpisodeSettings:
        if settings.evaluation:  # It is never trained, so its own sampling and limits stand.
            limit = settings.max_tokens or self._config.max_tokens
            return replace(settings, max_tokens=limit, max_turns=settings.max_turns or self._config.max_turns)
        limit = min(filter(None, [settings.max_tokens, self._config.max_tokens]), default=None)
        turns = min(settings.max_turns or self._config.max_turns, self._config.max_turns)
        return replace(settings, temperature=self._config.temperature, max_tokens=limit, max_turns=turns)

    def _note(self, episode: EpisodeRecord) -> None:
        if not episode.settings.evaluation:
            self._unread_since.append(episode.opened)
            self._changed.set()

    async def _read_rewards(self) -> None:
        """Take the rewards that have come from the store. An order may cancel this at any wait, and none is lost."""
        noted = len(self._unread_since)
        for reward in await self._episodes.shard.rewards(self._read_up_to, self._to_read_again):
            if not reward.episode.settings.evaluation:
                self._admit(reward, (await self._episodes.tree(reward.episode.id)).turns)
            self._to_read_again.discard(reward.number)
            self._read_up_to = max(self._read_up_to, reward.number)
        self._to_read_again.clear()
        del self._unread_since[:noted]

    def _admit(self, reward: Reward, turns: Sequence[Turn]) -> None:
        episode, member = reward.episode, reward.member
        covered = [turn for turn in turns if member.covers(turn.number, episode.outcome)]
        trained = [turn for turn in covered if turn.trainable and turn.policy in self._stores]
        if versions := frozenset((turn.policy, version) for turn in trained for version in turn.versions.tolist()):
            scored, group = ScoredSample.of(member, episode.outcome), episode.settings.group
            self._waiting.append(_Waiting(reward.number, scored, group, versions, episode.opened, reward.received))
        elif covered:
            self._untrainable += 1
            warn_once(
                "A reward is not trained on, as its turns were side calls, a frozen policy's, not delivered, or "
                "constrained by a response format. train/dropped_untrainable counts these."
            )

    def _drop_stale(self) -> None:
        fresh = [each for each in self._waiting if each.versions <= self._fresh]
        if stale := len(self._waiting) - len(fresh):
            warn_once(
                "A reward is not trained on, as its tokens are more than rollout.max_staleness steps old, or are "
                "from a step that a resume has rolled back. train/dropped_stale counts these."
            )
        self._waiting, self._stale = fresh, self._stale + stale

    def _ready(self) -> list[list[_Waiting]]:
        """The named groups that are whole or have waited long enough, and last all that have no group."""
        groups: dict[str | None, list[_Waiting]] = defaultdict(list)
        for each in self._waiting:
            groups[each.group].append(each)
        loose, overdue = groups.pop(None, []), time.time() - self._online.expire_after
        ready = [
            g
            for g in groups.values()
            if len({e.scored.member.episode for e in g}) >= self._config.group_size or g[-1].rewarded < overdue
        ]
        loose += [group[0] for group in ready if len(group) == 1]
        return [group for group in (*ready, loose) if len(group) > 1]

    def _take(self) -> list[list[_Waiting]] | None:
        batch, room = [], self._config.group_size * self._config.groups_per_step
        for group in self._ready():
            named = group[0].group is not None and group[0].group == group[-1].group
            batch.append(group if named else group[: max(room, 2)])
            if (room := room - len(batch[-1])) <= 0:
                return batch
        return None
