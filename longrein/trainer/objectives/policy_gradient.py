"""One step of policy gradient: from a step's `Experience` to optimizer updates, as the `[trainer]` recipe says."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import msgspec
import torch
from torch import Tensor

from longrein.trainer.algorithms.advantages import GAE, Rewards
from longrein.trainer.algorithms.losses import value_loss
from longrein.trainer.algorithms.penalties import KL
from longrein.trainer.algorithms.reductions import loss_weights
from longrein.trainer.backends.base import TrainModel
from longrein.trainer.batch import Batch, BatchOutput
from longrein.trainer.config import TrainerConfig
from longrein.trainer.objectives.base import ModelLoader
from longrein.trainer.objectives.experience import Experience
from longrein.trainer.objectives.tally import StepTally
from longrein.trainer.protocol import SkipReason, StepReport
from longrein.trainer.targets import LossBatch, LossInputs, sums_by
from longrein.trainer.torch_loss import accumulate_gradient, loss_value, scores_of
from longrein.types.errors import LongreinError

_Forward = Callable[[Batch], BatchOutput]


@dataclass(kw_only=True)
class PolicyGradient:
    """The models of a recipe, and the step that trains them.

    A step has two phases. `_prepare` works out all that needs the whole step, such as advantages, before anything cuts
    it up. Then each minibatch gives one optimizer update. Its loss is a weighted sum over targets, so the backend may
    cut it into micro-batches in any way.
    """

    config: TrainerConfig
    policy: TrainModel
    critic: TrainModel | None = None
    reference: _Forward | None = None
    """Scores a batch under the weights that the run started from, for the KL penalty."""
    teacher: _Forward | None = None
    kl_coefficient: float = 0.0
    """The KL penalty's present coefficient, which moves if `kl.target` is set."""

    @classmethod
    def load(cls, config: TrainerConfig, load_model: ModelLoader, model: Path, teacher: Path | None) -> Self:
        """Load the policy, and each other model that the recipe needs."""
        policy = load_model(model)
        critic = load_model(model, head="scalar") if config.has_critic else None
        kl = config.active_kl
        reference: _Forward | None
        if kl is None:
            reference = None
        elif config.lora is not None:
            reference = policy.forward_base
        else:
            reference = load_model(model, frozen=True).forward
        return cls(
            config=config,
            policy=policy,
            critic=critic,
            reference=reference,
            teacher=load_model(teacher, frozen=True).forward if teacher else None,
            kl_coefficient=kl.coefficient if kl else 0.0,
        )

    def step(self, experience: Experience, lr_scale: float) -> StepReport:
        """Make one optimizer update for each minibatch of each pass."""
        tally = StepTally()
        episode_count = len(experience.rewards.totals)
        batch, measured_kl = self._prepare(experience, tally)
        for index, minibatch in enumerate(self._minibatches(batch, experience.rewards.groups)):
            self._accumulate_gradient(minibatch, tally, weights_moved=index > 0)
            tally.update_policy(self.policy, self.config.learning_rate * lr_scale)
            if self.critic is not None:
                self._update_critic(self.critic, minibatch.unrouted(), lr_scale, tally)

        kl = self.config.active_kl
        if kl is not None and tally.updates and math.isfinite(measured_kl):
            self.kl_coefficient = kl.adapted(self.kl_coefficient, measured_kl, episode_count)

        tally.add("train/episodes", episode_count)
        tally.add("train/sampled_tokens", len(batch.targets))
        tally.average("train/reward", float(experience.rewards.totals.mean()))
        tally.average("train/episode_tokens", len(experience.batch.targets) / episode_count)
        tally.average("train/truncated", float(experience.truncated.float().mean()))
        tally.average("train/branches", experience.branch_count / episode_count)
        report = tally.report(episodes=episode_count)
        if len(batch.targets) == 0:
            return msgspec.structs.replace(report, skip_reason=SkipReason.ALL_TRUNCATED)
        return report

    def _prepare(self, experience: Experience, tally: StepTally) -> tuple[LossBatch, float]:
        """Fill in the loss's inputs for the whole step. Also return the mean KL of an episode from the reference."""
        config = self.config
        batch = experience.batch
        anchors = scores_of(self.policy.forward, batch) if config.anchor == "trainer" else batch.targets.logprobs
        targets = replace(batch.targets, anchors=anchors)

        if config.corrections:
            gaps = targets.anchors - targets.logprobs
            multipliers = []
            for correction in config.corrections:
                multipliers.append(_checked(correction(gaps, targets), targets, correction.kind).float())
            targets = replace(targets, corrections=torch.stack(multipliers).prod(0))
            tally.average("train/masked_share", float((targets.corrections == 0).float().mean()))

        penalties = torch.zeros_like(experience.rewards.tokens)
        measured_kl = 0.0
        kl = config.active_kl
        if kl is not None and self.reference is not None:
            targets = replace(targets, references=scores_of(self.reference, batch.unrouted()))
            estimates = kl(targets.anchors, targets.references).double()
            measured_kl = float(estimates.sum()) / len(targets.episodes.unique())
            tally.average("train/kl", measured_kl)
            tally.average("train/kl_coefficient", self.kl_coefficient)
            if kl.place == "reward":
                penalties += self.kl_coefficient * estimates
        if config.overlong.buffer:
            _, lengths = targets.episodes.unique_consecutive(return_counts=True)
            last_targets = lengths.cumsum(0) - 1
            penalties[last_targets] += config.overlong(lengths, config.max_length)
        rewards = _less_penalties(experience.rewards, penalties)

        if self.critic is not None and isinstance(config.advantage, GAE):
            values = scores_of(self.critic.forward, batch.unrouted())
            rewards = replace(rewards, values=values.double())
            targets = replace(targets, values=values, returns=config.advantage.returns(rewards).float())
        advantages = _checked(config.advantage.per_token(rewards), targets, config.advantage.kind).float()

        if self.teacher is not None and config.teacher is not None:
            teacher_lead = scores_of(self.teacher, batch.unrouted()) - targets.anchors
            advantages = advantages + config.teacher.coefficient * teacher_lead
            tally.average("train/teacher_kl", -float(teacher_lead.mean()))

        batch = replace(batch, targets=replace(targets, advantages=advantages))
        if config.overlong.drop_truncated:
            batch = batch.select(~experience.truncated[targets.episodes])
        return batch, measured_kl

    def _minibatches(self, batch: LossBatch, group_of_episode: Tensor) -> Iterator[LossBatch]:
        """Cut the step into updates, each with its loss weights.

        An episode is never divided. Groups are shuffled, and a group's episodes stay side by side so that they share
        their prompt.
        """
        if len(batch.targets) == 0:
            return
        config = self.config
        episodes = batch.targets.episodes.unique()
        for _ in range(config.passes):
            group_order = torch.randperm(int(group_of_episode.max()) + 1)
            shuffled = episodes[group_order[group_of_episode[episodes]].argsort(stable=True)]
            for chosen in shuffled.tensor_split(min(config.minibatches, len(shuffled))):
                minibatch = batch.select(torch.isin(batch.targets.episodes, chosen))
                targets = minibatch.targets
                groups = group_of_episode[targets.episodes]
                weights = loss_weights(config.reduction, targets.episodes, groups, config.max_length)
                yield replace(minibatch, targets=replace(targets, weights=weights))

    def _accumulate_gradient(self, batch: LossBatch, tally: StepTally, *, weights_moved: bool) -> None:
        """Add one update's gradient. `weights_moved` says whether there has been an update since `_prepare`."""
        config = self.config
        if config.loss.surveys:
            batch = self._with_marks(batch, weights_moved=weights_moved)
        if config.experts.balance:
            batch = self._with_balancing_loss(batch)
        elif config.loss.needs_advantage and not config.entropy_bonus and self._kl_in_loss() is None:
            batch = _with_an_advantage(batch)

        output = accumulate_gradient(self.policy, batch, self._loss)

        if (config.experts.replay or config.experts.balance) and not output.expert_loads.any():
            raise LongreinError("The backend cannot replay or balance this model's routers. Remove [trainer.experts].")
        tally.record_pass(output)
        tally.average("train/loss", loss_value(self._loss, output, batch))
        tally.average("train/entropy", float(output.entropies.mean()))
        if config.experts.replay:
            tally.average("experts/rerouted_share", output.rerouted_share)
        if not weights_moved:
            gaps = (torch.from_numpy(output.scores) - batch.targets.logprobs).abs()
            tally.average("train/logprob_gap", float(gaps.mean()))
            tally.average("train/logprob_gap_max", float(gaps.max()))

    def _with_marks(self, batch: LossBatch, *, weights_moved: bool) -> LossBatch:
        """Let the loss survey the whole update under the present weights."""
        loss = self.config.loss
        if self.config.anchor == "trainer" and not weights_moved:
            logprobs = batch.targets.anchors
        else:
            logprobs = scores_of(self.policy.forward, batch)
        marks = _checked(loss.survey(logprobs, batch.targets), batch.targets, f"The survey of {loss.kind}")
        return replace(batch, targets=replace(batch.targets, marks=marks))

    def _with_balancing_loss(self, batch: LossBatch) -> LossBatch:
        """Charge each expert by its load. The loads are those of the whole update, so they take a pass of their own."""
        loads = torch.from_numpy(self.policy.forward(batch.for_backend()).expert_loads)
        expert_count = loads.shape[1]
        sparse_layer_count = loads.any(1).sum()
        return replace(batch, aux_loss_weights=self.config.experts.balance * loads * expert_count / sparse_layer_count)

    def _loss(self, logprobs: Tensor, entropies: Tensor, targets: LossInputs) -> Tensor:
        """Return the weighted sum of the losses of any part of an update."""
        config = self.config
        losses = _checked(config.loss(logprobs, targets), targets, config.loss.kind)
        if logprobs.requires_grad and not losses.requires_grad and losses.any():
            raise LongreinError(
                f"{config.loss.kind} gives losses with no gradient. Compute them from the argument `logprobs`, without "
                "detaching it. `targets.logprobs` holds the engine's, which are constants."
            )
        if config.corrections:
            losses = losses * targets.corrections
        kl = self._kl_in_loss()
        if kl is not None:
            losses = losses + self.kl_coefficient * kl(logprobs, targets.references)
        if config.entropy_bonus:
            losses = losses - config.entropy_bonus * entropies
        return (losses * targets.weights).sum()

    def _kl_in_loss(self) -> KL | None:
        kl = self.config.active_kl
        return kl if kl is not None and kl.place == "loss" else None

    def _update_critic(self, critic: TrainModel, batch: LossBatch, lr_scale: float, tally: StepTally) -> None:
        settings = self.config.critic

        def loss(values: Tensor, _: Tensor, targets: LossInputs) -> Tensor:
            return (value_loss(values, targets, settings.clip) * targets.weights).sum()

        output = accumulate_gradient(critic, batch, loss)
        grad_norm = critic.optim_step((settings.learning_rate or self.config.learning_rate) * lr_scale)
        tally.average("critic/loss", loss_value(loss, output, batch))
        tally.average("critic/grad_norm", grad_norm)
        tally.add("critic/skipped_updates", 0 if math.isfinite(grad_norm) else 1)


def _less_penalties(rewards: Rewards, penalties: Tensor) -> Rewards:
    """Take [targets] penalties from the tokens' rewards, and their sums from the episodes' totals."""
    totals = rewards.totals - sums_by(rewards.episodes, penalties, len(rewards.totals))
    return replace(rewards, tokens=rewards.tokens - penalties, totals=totals)


def _with_an_advantage(batch: LossBatch) -> LossBatch:
    """Leave out the targets with no advantage, which have no gradient.

    If that is all of them, one episode is kept, so that the logprob gap is still measured.
    """
    targets = batch.targets
    has_advantage = targets.advantages != 0
    if has_advantage.any():
        return batch.select(has_advantage)
    return batch.select(targets.episodes == targets.episodes[0])


def _checked(values: Tensor, targets: LossInputs, source: str) -> Tensor:
    """Refuse a plugin's result that has not one value for each target. A single number would broadcast silently."""
    if isinstance(values, Tensor) and values.shape == (len(targets),):
        return values
    given = f"the shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
    raise LongreinError(
        f"{source} must give a tensor with one value for each of {len(targets)} tokens, not {given}. Do not average "
        "or sum over tokens, and repeat a value that they share with `expand_as`."
    )
