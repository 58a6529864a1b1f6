"""Reinforcement learning on the five verbs: a step's episodes in, optimizer steps out."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from longrein.telemetry.metrics import Metrics
from longrein.trainer.algorithms.advantages import GAE, Rewards
from longrein.trainer.algorithms.losses import value_loss
from longrein.trainer.algorithms.reductions import loss_weights
from longrein.trainer.backends.base import Output, TrainBackend
from longrein.trainer.config import TrainerConfig
from longrein.trainer.objectives.experience import Experience
from longrein.trainer.targets import Batch, LossInputs, sums_by
from longrein.types.errors import LongreinError

_Forward = Callable[[Batch], Output]


@dataclass
class RLObjective:
    config: TrainerConfig
    policy: TrainBackend
    critic: TrainBackend | None = None
    reference: _Forward | None = None
    teacher: _Forward | None = None
    kl_coefficient: float = 0.0

    def step(self, experience: Experience, rate_share: float) -> Metrics:
        batch, metrics = self.prepare(experience)
        updates = defaultdict(list)
        for number, part in enumerate(self.minibatches(batch, experience.rewards.groups)):
            found = self.accumulate(part, first=number == 0)
            found |= update(self.policy, self.config.learning_rate * rate_share)
            if self.critic is not None:
                found |= self._teach_critic(self.critic, part.unrouted(), rate_share)
            for key, value in found.items():
                updates[key].append(value)
        for key, values in updates.items():
            finite = list(filter(math.isfinite, values))
            if finite:
                metrics[key] = sum(finite) if key.endswith(("_tokens", "updates")) else fmean(finite)
        episodes = len(experience.truncated)
        return metrics | {
            "train/sampled_tokens": len(batch.targets),
            "train/episode_tokens": len(experience.batch.targets) / episodes,
            "train/truncated": float(experience.truncated.float().mean()),
            "train/branches": len(experience.batch.samples) / episodes,
        }

    def prepare(self, experience: Experience) -> tuple[Batch, Metrics]:
        """Works out all that needs the whole step, before anything cuts it up."""
        config, batch, metrics = self.config, experience.batch, dict[str, float]()
        targets = replace(batch.targets, anchors=batch.targets.logprobs)
        if config.anchor == "trainer":
            targets = replace(targets, anchors=self.policy.forward(batch).scores)
        if config.corrections:
            gaps = targets.anchors - targets.logprobs
            corrections = torch.stack([each(gaps, targets).float() for each in config.corrections]).prod(0)
            targets = replace(targets, corrections=corrections)
            metrics["train/masked_share"] = float((corrections == 0).float().mean())
        if self.reference is not None:
            targets = replace(targets, references=self.reference(batch.unrouted()).scores)
        rewards = self._shaped(experience.rewards, targets, metrics)
        if self.critic is not None and isinstance(config.advantage, GAE):
            values = self.critic.forward(batch.unrouted()).scores
            rewards = replace(rewards, values=values.double())
            targets = replace(targets, values=values, returns=config.advantage.returns(rewards).float())
        advantages = _checked(config.advantage.per_token(rewards), targets, config.advantage.kind).float()
        if self.teacher is not None and config.teacher is not None:
            lead = self.teacher(batch.unrouted()).scores - targets.anchors
            advantages = advantages + config.teacher.coefficient * lead
            metrics["train/teacher_kl"] = -float(lead.mean())
        batch = Batch(batch.samples, replace(targets, advantages=advantages))
        if config.overlong.drop_truncated:
            batch = batch.select(~experience.truncated[targets.episodes])
        return batch, metrics

    def minibatches(self, batch: Batch, groups: Tensor) -> Iterator[Batch]:
        """An episode is never divided, and a group's stay side by side so that they share their prompt."""
        episodes, config = batch.targets.episodes, self.config
        for _ in range(config.passes if len(episodes) else 0):
            present = episodes.unique()
            order = present[torch.randperm(int(groups.max()) + 1)[groups[present]].argsort(stable=True)]
            for chosen in order.tensor_split(min(config.minibatches, len(order))):
                part = batch.select(torch.isin(episodes, chosen))
                own = part.targets.episodes
                weights = loss_weights(config.reduction, own, groups[own], config.max_length)
                yield Batch(part.samples, replace(part.targets, weights=weights))

    def accumulate(self, batch: Batch, *, first: bool) -> Metrics:
        """Adds one update's gradient. `first` says that the weights have not moved since `prepare`."""
        config, targets = self.config, batch.targets
        if config.loss.surveys:
            now = targets.anchors if first and config.anchor == "trainer" else self.policy.forward(batch).scores
            targets = replace(targets, marks=_checked(config.loss.survey(now, targets), targets, config.loss.kind))
        batch = Batch(batch.samples, targets)
        if config.experts.balance:  # The loads are those of the whole update, so they take a pass of their own.
            loads = self.policy.forward(batch).loads
            batch = replace(batch, prices=config.experts.balance * loads * loads.shape[1] / loads.any(1).sum())
        elif config.loss.needs_advantage and not config.entropy_bonus and not self._kl_in("loss"):
            # The rest have no gradient. If that is all of them, one episode is scored, to measure the gap.
            useful = targets.advantages != 0
            batch = batch.select(useful if useful.any() else targets.episodes == targets.episodes[0])
        output = self.policy.forward_backward(batch, self._loss)
        metrics = summary(output) | {"train/loss": float(self._loss(output.scores, output.entropies, batch.targets))}
        if (config.experts.replay or config.experts.balance) and not output.loads.any():
            raise LongreinError(
                "This model's routers take no top-k that the trainer can steer. Remove [trainer.experts]."
            )
        if config.experts.replay:
            metrics["experts/rerouted_share"] = output.rerouted
        if first:
            gaps = (output.scores - batch.targets.logprobs).abs()
            metrics |= {"train/logprob_gap": float(gaps.mean()), "train/logprob_gap_max": float(gaps.max())}
        return metrics | {"train/entropy": float(output.entropies.mean())}

    def adapt(self, metrics: Metrics, episodes: int) -> None:
        if (kl := self.config.penalised) and math.isfinite(metrics["train/kl"]):
            self.kl_coefficient = kl.adapted(self.kl_coefficient, metrics["train/kl"], episodes)

    def _loss(self, logprobs: Tensor, entropies: Tensor, targets: LossInputs) -> Tensor:
        config = self.config
        losses = _checked(config.loss(logprobs, targets), targets, config.loss.kind)
        if config.corrections:
            losses = losses * targets.corrections
        if config.kl and self._kl_in("loss"):
            losses = losses + self.kl_coefficient * config.kl(logprobs, targets.references)
        if config.entropy_bonus:
            losses = losses - config.entropy_bonus * entropies
        return (losses * targets.weights).sum()

    def _shaped(self, rewards: Rewards, targets: LossInputs, metrics: dict[str, float]) -> Rewards:
        config, episodes = self.config, len(rewards.totals)
        charges = torch.zeros_like(rewards.tokens)
        if kl := config.penalised:
            estimates = kl(targets.anchors, targets.references).double()
            metrics["train/kl"] = float(estimates.sum()) / len(targets.episodes.unique())
            metrics["train/kl_coefficient"] = self.kl_coefficient
            charges += self.kl_coefficient * estimates * self._kl_in("reward")
        if config.overlong.buffer:
            lengths = targets.episodes.unique_consecutive(return_counts=True)[1]
            charges[lengths.cumsum(0) - 1] += config.overlong(lengths, config.max_length)
        totals = rewards.totals - sums_by(targets.episodes, charges, episodes)
        return replace(rewards, tokens=rewards.tokens - charges, totals=totals)

    def _kl_in(self, place: str) -> bool:
        return (kl := self.config.penalised) is not None and kl.place == place

    def _teach_critic(self, critic: TrainBackend, batch: Batch, rate_share: float) -> Metrics:
        settings = self.config.critic
        loss = functools.partial(critic_loss, clip=settings.clip)
        output = critic.forward_backward(batch, loss)
        norm = critic.optim_step((settings.learning_rate or self.config.learning_rate) * rate_share)
        return {
            "critic/loss": float(loss(output.scores, output.entropies, batch.targets)),
            "critic/grad_norm": norm,
            "critic/skipped_updates": int(not math.isfinite(norm)),
        }


def critic_loss(values: Tensor, _: Tensor, targets: LossInputs, clip: float) -> Tensor:
    return (value_loss(values, targets, clip) * targets.weights).sum()


def update(policy: TrainBackend, learning_rate: float) -> Metrics:
    norm = policy.optim_step(learning_rate)
    taken = int(math.isfinite(norm))
    metrics = {"train/updates": taken, "train/skipped_updates": 1 - taken}
    return metrics | {"train/grad_norm": norm, "train/learning_rate": learning_rate}


def summary(output: Output) -> Metrics:
    metrics: Metrics = {"train/computed_tokens": output.computed_tokens, "train/tree_tokens": output.tree_tokens}
    if len(loads := output.loads[output.loads.any(1)]):
        metrics["experts/load_max"] = float(loads.amax(1).mean()) * loads.shape[1]
        metrics["experts/idle_share"] = float((loads == 0).float().mean())
    return metrics


def _checked(values: Tensor, targets: LossInputs, kind: str) -> Tensor:
    """A user's function that gave one number for all would be broadcast without a word."""
    if not isinstance(values, Tensor) or values.shape != (len(targets),):
        found = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise LongreinError(f"{kind} must give a tensor with one value for each of {len(targets)} tokens, not {found}.")
    return values
