"""Groups for the trainer from the episodes that an earlier run has stored."""

from collections.abc import Iterator

from msgspec.structs import replace

from longrein.rollout.groups import GroupBuilder, ScoredSample
from longrein.trajectories.reader import Trajectories
from longrein.types.episodes import EpisodeRecord, SampleRef
from longrein.types.turns import DEFAULT_POLICY


def stored_groups(
    stored: Trajectories, *, group_size: int, policy: str | None, per_turn: bool
) -> list[list[ScoredSample]]:
    """Form a store's scored training episodes into groups, oldest first, with the rewards that count for `policy`.

    `policy` is None for a run with one policy. With `per_turn`, a turn's reward is a sample of its own, as it is in
    online training. Episodes that were opened with no group are grouped by task, `group_size` at a time.
    """
    builder = GroupBuilder(group_size)
    for episode in stored.episodes():
        settings = episode.settings
        if settings.evaluation or episode.status == "failed":
            continue
        for sample in _samples_of(episode, stored, policy, per_turn=per_turn):
            builder.add(sample, group=settings.group or None, task=settings.task)
    return builder.take_all()


def _samples_of(
    episode: EpisodeRecord, stored: Trajectories, policy: str | None, *, per_turn: bool
) -> Iterator[ScoredSample]:
    outcome = episode.outcome
    refs = [SampleRef(episode.id)]
    if per_turn:
        refs = [SampleRef(episode.id, turn) for turn in outcome.turn_rewards]
        refs.append(SampleRef(episode.id, "rest"))
    if per_turn or policy or outcome.policy_rewards:  # Otherwise the turns need not be read.
        tree = stored.tree(episode.id)
        outcome = tree.outcome_for(policy or DEFAULT_POLICY, outcome)
        outcome = replace(outcome, policy_rewards={})  # The other policies' rewards play no part.
        trainable = [turn.number for turn in tree.turns_of(policy) if turn.trainable]
        refs = [ref for ref in refs if any(ref.covers(number, outcome) for number in trainable)]
    for ref in refs:
        if ref.reward(outcome) is not None:
            yield ScoredSample.of(ref, outcome)
