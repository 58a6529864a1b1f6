"""Stored episodes as a batch, with each reward on the token that earned it.

Each data-parallel rank reads only its share of a step's episodes, and keeps their tokens and experts to itself. The
ranks tell each other a few numbers for each target, since advantages and corrections are computed on the whole step.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import torch
from torch import Tensor

from longrein.trainer.algorithms.advantages import Rewards
from longrein.trainer.batch import Sample
from longrein.trainer.shares import StepShare, all_gather
from longrein.trainer.targets import LossBatch, LossInputs
from longrein.trajectories.reader import Trajectories
from longrein.trajectories.tree import TokenTree
from longrein.types.episodes import Group, Outcome, SampleRef
from longrein.types.errors import LongreinError
from longrein.types.turns import DEFAULT_POLICY, Turn
from longrein.weights.publisher import ObjectCollectives, SingleRank


@dataclass(frozen=True, kw_only=True)
class LoadedEpisode:
    """An episode's turns, and the rewards that count for the policy that is trained."""

    tree: TokenTree
    outcome: Outcome


LoadedEpisodes = Mapping[str, LoadedEpisode]
"""The episodes of a step that this rank has read, by their ids."""

_ALONE = SingleRank()


@dataclass(frozen=True, kw_only=True)
class Experience:
    """All that a step trains on, as tensors. Only the batch's samples differ between the ranks.

    Each `SampleRef` of a group counts as one episode here, though in online training it may be a single turn.
    """

    batch: LossBatch
    rewards: Rewards
    truncated: Tensor
    """[episodes]: whether a limit on tokens cut one of its replies short."""
    targets_by_version: dict[int, int]
    """How many targets each weight version sampled."""
    branch_count: int
    """The number of samples on all the ranks."""
    has_unrouted_turns: bool
    """Whether any trained turn has no record of its experts."""


class _EpisodeSummary(msgspec.Struct, frozen=True, kw_only=True):
    """What every rank needs to know of one episode of a group. Its turns are those that its reward is for."""

    index: int
    """The episode's place in the step."""
    reward: float
    token_rewards: dict[int, float]
    """The part of the reward on each target that has any."""
    tokens: bytes
    """The id of each target, as int32."""
    logprobs: bytes
    """The engine's logprob of each target, as float32."""
    turn_lengths: list[int]
    turn_temperatures: list[float]
    turn_expert_counts: list[int]
    """How many experts the engine recorded for each token of each turn, over all layers."""
    targets_by_version: dict[int, int]
    truncated: bool


def load_episodes(
    stored: Trajectories, groups: Sequence[Group], policy: str | None = None, ranks: ObjectCollectives = _ALONE
) -> LoadedEpisodes:
    """Read this rank's share of the episodes of a step's groups, each with the outcome that the policy sees."""
    records = {episode_id: stored.episode(episode_id) for episode_id in StepShare.of(ranks).episodes(groups)}
    episodes: dict[str, LoadedEpisode] = {}
    for group in groups:
        for ref in group:
            if ref.episode not in records:
                continue
            record = records[ref.episode]
            if record is None or ref.reward(record.outcome) is None or record.settings.evaluation:
                raise LongreinError(f"The episode {ref.episode} is not a scored training episode.")
            if record.id not in episodes:
                tree = stored.tree(record.id)
                outcome = tree.outcome_for(policy or DEFAULT_POLICY, record.outcome)
                episodes[record.id] = LoadedEpisode(tree=tree, outcome=outcome)
    return episodes


def groups_with(
    policy: str | None, episodes: LoadedEpisodes, groups: Sequence[Group], ranks: ObjectCollectives = _ALONE
) -> list[Group]:
    """Keep the episodes in which the policy has a turn to train, and the groups that still have two.

    Among several policies, an episode without such a turn says nothing about this one, and so is no part of its
    baseline. If `policy` is None there is only one, which has earned every reward, so all episodes are kept. One that
    ran out of time in its first reply has no turn to train, but the others of its group must still gain over it.
    """
    if policy is None:
        return list(groups)
    read_here = [ref for group in groups for ref in group if ref.episode in episodes]
    trained_here = [ref for ref in read_here if _trained_turns(ref, episodes[ref.episode], policy)]
    trained = {ref for refs in all_gather(ranks, trained_here, list[SampleRef]) for ref in refs}
    kept_groups = [tuple(ref for ref in group if ref in trained) for group in groups]
    return [group for group in kept_groups if len(group) > 1]


def experience_of(
    episodes: LoadedEpisodes,
    groups: Sequence[Group],
    *,
    policy: str | None = None,
    routed: bool = False,
    ranks: ObjectCollectives = _ALONE,
) -> Experience:
    """Make one target of each token that the policy sampled freely, or that any did if `policy` is None.

    With `routed`, the samples carry the experts that the engine chose. Every one of the `ranks` calls this, with the
    episodes that it has read.
    """
    refs = [ref for group in groups for ref in group]
    turns_here: dict[int, list[Turn]] = {}
    summaries_here = []
    for index, ref in enumerate(refs):
        if ref.episode in episodes:
            turns_here[index] = _trained_turns(ref, episodes[ref.episode], policy)
            summaries_here.append(_summarize(index, ref, episodes[ref.episode].outcome, turns_here[index]))
    gathered = all_gather(ranks, summaries_here, list[_EpisodeSummary])
    summaries = sorted((summary for share in gathered for summary in share), key=lambda summary: summary.index)

    first_targets = np.cumsum([0, *(sum(summary.turn_lengths) for summary in summaries)]).tolist()
    if first_targets[-1] == 0:
        raise LongreinError(
            "No turn of this step's episodes can be trained. A reply that the harness hung up on, or that a "
            "response_format constrained, is context only: check the harness's time-outs and settings."
        )
    expert_counts = [count for summary in summaries for count in summary.turn_expert_counts]
    if routed and not any(expert_counts):
        raise LongreinError(
            "trainer.experts.replay is on, and these episodes have no record of their experts. They need an SGLang "
            "that was started with --enable-return-routed-experts."
        )

    target_index: dict[Turn, Tensor] = {}
    for index, turns in turns_here.items():
        of_episode = torch.arange(first_targets[index], first_targets[index + 1])
        target_index |= zip(turns, of_episode.split(summaries[index].turn_lengths), strict=True)
    samples = []
    for episode in episodes.values():
        samples += _samples(episode.tree, target_index, max(expert_counts) if routed else None)

    targets = _targets_of(summaries)
    targets_by_version = Counter[int]()
    for summary in summaries:
        targets_by_version.update(summary.targets_by_version)
    return Experience(
        batch=LossBatch(samples, targets, is_divided=ranks.size > 1),
        rewards=_rewards_of(summaries, groups, targets),
        truncated=torch.tensor([summary.truncated for summary in summaries]),
        targets_by_version=dict(targets_by_version),
        branch_count=sum(all_gather(ranks, len(samples), int)),
        has_unrouted_turns=not all(expert_counts),
    )


def _trained_turns(ref: SampleRef, episode: LoadedEpisode, policy: str | None) -> list[Turn]:
    turns = episode.tree.turns_of(policy)
    return [turn for turn in turns if turn.trainable and turn.free_length and ref.covers(turn.number, episode.outcome)]


def _summarize(index: int, ref: SampleRef, outcome: Outcome, turns: list[Turn]) -> _EpisodeSummary:
    token_rewards = _token_rewards(ref, outcome, turns)
    rewarded = token_rewards.nonzero().flatten()
    targets_by_version = Counter[int]()
    for turn in turns:
        targets_by_version.update(turn.versions[: turn.free_length].tolist())
    return _EpisodeSummary(
        index=index,
        reward=float(ref.reward(outcome) or 0),
        token_rewards=dict(zip(rewarded.tolist(), token_rewards[rewarded].tolist(), strict=True)),
        tokens=b"".join(turn.sampled[: turn.free_length].astype("<i4").tobytes() for turn in turns),
        logprobs=b"".join(turn.logprobs[: turn.free_length].astype("<f4").tobytes() for turn in turns),
        turn_lengths=[turn.free_length for turn in turns],
        turn_temperatures=[float(turn.sampling.temperature) for turn in turns],
        turn_expert_counts=[turn.routed_experts.shape[1] for turn in turns],
        targets_by_version=dict(targets_by_version),
        truncated=any(turn.finish_reason == "length" for turn in turns),
    )


def _targets_of(summaries: Sequence[_EpisodeSummary]) -> LossInputs:
    return LossInputs(
        tokens=torch.tensor(np.frombuffer(b"".join(summary.tokens for summary in summaries), "<i4"), dtype=torch.int64),
        temperatures=_per_target(summaries, [value for summary in summaries for value in summary.turn_temperatures]),
        episodes=_per_target(summaries, [summary.index for summary in summaries for _ in summary.turn_lengths]),
        logprobs=torch.tensor(np.frombuffer(b"".join(summary.logprobs for summary in summaries), "<f4")),
    )


def _rewards_of(summaries: Sequence[_EpisodeSummary], groups: Sequence[Group], targets: LossInputs) -> Rewards:
    token_rewards = torch.zeros(len(targets), dtype=torch.float64)
    of_episodes = token_rewards.split([sum(summary.turn_lengths) for summary in summaries])
    for summary, of_episode in zip(summaries, of_episodes, strict=True):
        rewarded = torch.tensor(list(summary.token_rewards), dtype=torch.int64)
        of_episode[rewarded] = torch.tensor(list(summary.token_rewards.values()), dtype=torch.float64)
    return Rewards(
        tokens=token_rewards,
        totals=torch.tensor([summary.reward for summary in summaries], dtype=torch.float64),
        groups=torch.tensor([index for index, group in enumerate(groups) for _ in group]),
        episodes=targets.episodes,
        turns=_per_target(summaries, [index for summary in summaries for index in range(len(summary.turn_lengths))]),
    )


def _per_target(summaries: Sequence[_EpisodeSummary], per_turn: Sequence[float]) -> Tensor:
    """Repeat a value of each of the step's turns for each of that turn's targets."""
    lengths = [length for summary in summaries for length in summary.turn_lengths]
    return torch.tensor(per_turn).repeat_interleave(torch.tensor(lengths))


def _samples(tree: TokenTree, target_index: Mapping[Turn, Tensor], experts_width: int | None) -> list[Sample]:
    """Make a sample of each branch that has a trained turn. `target_index` says where a turn's targets are."""
    samples = []
    for branch in tree.branches():
        turns = [turn for turn in branch if turn in target_index]
        if not turns:
            continue
        # A turn's first target is predicted by the last token of its prompt.
        positions = torch.cat([torch.arange(turn.free_length) + turn.prompt_length - 1 for turn in turns])
        context = tree.model_input(turns[-1]).between(0, int(positions[-1]) + 1)
        routed_experts = tree.routed_experts(turns, experts_width) if experts_width else None
        index = torch.cat([target_index[turn] for turn in turns])
        samples.append(
            Sample(
                ids=context.ids,
                positions=positions.numpy(),
                target_index=index.numpy(),
                routed_experts=routed_experts,
                media=context.media,
            )
        )
    return samples


def _token_rewards(ref: SampleRef, outcome: Outcome, turns: list[Turn]) -> Tensor:
    """Spread an episode's reward over its targets. What was not placed on a turn or a token comes at the end."""
    turn_of_target = torch.tensor([turn.number for turn in turns for _ in range(turn.free_length)])
    rewards = torch.zeros(len(turn_of_target), dtype=torch.float64)
    if not turns:
        return rewards
    if ref.turn == "all":
        for turn_number, reward in outcome.turn_rewards.items():
            # On a turn that is not trained, it goes to the last token that was sampled before.
            targets_so_far = int((turn_of_target <= turn_number).sum())
            rewards[max(0, targets_so_far - 1)] += reward
    for turn_number, values in outcome.token_rewards.items():
        in_turn = turn_of_target == turn_number
        if in_turn.any():
            # What is on tokens that a schema bound goes to the last one before them.
            last = int(in_turn.sum()) - 1
            rewards[in_turn] += torch.tensor([*values[:last], sum(values[last:])], dtype=torch.float64)
    rewards[-1] += (ref.reward(outcome) or 0) - rewards.sum()
    return rewards
