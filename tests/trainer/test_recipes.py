"""What verl does not have, against values that are worked out here. The policy is a table of logprobs."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from longrein.trainer.algorithms.corrections import Correction
from longrein.trainer.algorithms.losses import ClipCov, Loss
from longrein.trainer.batch import BatchOutput
from longrein.trainer.config import TrainerConfig
from longrein.trainer.objectives.experience import experience_of
from longrein.trainer.objectives.policy_gradient import PolicyGradient
from longrein.trainer.targets import LossInputs
from longrein.types.episodes import Outcome, SampleRef
from longrein.types.errors import LongreinError
from tests.trainer.episodes import Call, as_loaded


class Table:
    """Token N has the logprob and the entropy in row N, whatever came before."""

    def __init__(self, logprob=-1.0):
        self.rows = torch.full([20, 2], logprob).requires_grad_()
        self.slopes = []

    def forward(self, batch):
        scores, entropies = self.rows.detach().numpy()[batch.tokens].T
        return BatchOutput(scores=scores, entropies=entropies, computed_tokens=0, tree_tokens=0)

    def forward_backward(self, batch, loss_gradient):
        output = self.forward(batch)
        cotangents = loss_gradient(np.arange(len(batch.tokens)), output.scores, output.entropies)
        by_entropy = np.zeros_like(output.scores) if cotangents.entropies is None else cotangents.entropies
        self.rows[batch.tokens].backward(torch.tensor(np.stack([cotangents.scores, by_entropy], 1)))
        return output

    def optim_step(self, learning_rate):
        self.slopes.append(self.rows.grad)
        self.rows.grad = None
        return 1.0


def step(groups, table, **parts):
    """The gradient by each token's logprob and entropy, and the metrics."""
    config = TrainerConfig.model_validate(table)
    objective = PolicyGradient(
        config=config, policy=Table(), kl_coefficient=config.kl.coefficient if config.kl else 0, **parts
    )
    metrics = objective.step(experience_of(*as_loaded(groups)), 1.0).metrics
    return sum(objective.policy.slopes).T, metrics


def says(*turns, **more):
    return [Call([0] * (1 + number), list(tokens), **more) for number, tokens in enumerate(turns)]


PAIR = [[(says([1, 2, 3]), 1.0), (says([4]), 0.0)]]


@pytest.mark.parametrize("reduction", ["token-mean", "sequence-mean", "constant-length", "task-mean"])
def test_an_episodes_weight_does_not_change_when_it_branches(reduction):
    straight = [Call([0], [1]), Call([0, 1, 0], [2]), Call([0, 1, 0, 2, 0], [3])]
    branched = says([1], [2], [3])
    assert [len(as_loaded([[(calls, 1)]])[0]["0.0"].tree.branches()) for calls in (straight, branched)] == [1, 3]
    table = {"reduction": reduction, "advantage": {"kind": "grpo"}}
    one, three = (step([[(calls, 1.0), (says([4]), 0.0)]], table)[0] for calls in (straight, branched))
    assert torch.equal(one, three) and one[0, 1] < 0


def test_task_mean_gives_each_task_the_same_weight():
    groups = [*PAIR, [(says([5]), 1.0), (says([6]), 0.0)]]
    slopes = step(groups, {"reduction": "task-mean"})[0][0, 1:7]
    assert slopes.tolist() == pytest.approx([-1 / 16, -1 / 16, -1 / 16, 1 / 16, -1 / 8, 1 / 8])


def test_rewards_land_on_the_tokens_that_earned_them():
    calls = [*says([1, 2]), Call([0, 5], [3], delivered=False), Call([0, 6], [4, 5]), Call([0, 7], [6])]
    outcome = Outcome(11.75, turn_rewards={0: 1, 1: 0.5, 2: 2}, token_rewards={2: [0.25, 0]})
    played, groups = as_loaded([[(calls, outcome), (says([7]), 0.0)]])
    assert experience_of(played, groups).rewards.tokens.tolist() == [0, 1.5, 0.25, 2, 8, 0]
    online = experience_of(played, [(SampleRef("0.0", 0), SampleRef("0.0", "rest"))])
    assert (online.batch.targets.tokens.tolist(), online.rewards.tokens.tolist()) == ([1, 2, 6], [0, 1, 11.75])


def test_turn_mean_credits_a_turn_only_with_what_follows_it():
    early = Outcome(1, turn_rewards={0: 1})
    late = Outcome(1, turn_rewards={1: 1})
    slopes, _ = step([[(says([1], [2]), early), (says([3], [4]), late)]], {"advantage": {"kind": "turn-mean"}})
    assert (slopes[0, 1:5] * -4).tolist() == [0, -0.5, 0, 0.5]


def test_a_teachers_lead_is_the_advantage():
    teacher = Table()
    teacher.rows.data[1:3, 0] = torch.tensor([-0.5, -3])
    table = {"preset": "distill", "teacher": {"model": "any", "coefficient": 2}}
    slopes, metrics = step(PAIR, table, teacher=teacher.forward)
    assert (slopes[0, 1:5] * -4).tolist() == [1, -4, 0, 0]
    assert metrics["train/teacher_kl"] == 1.5 / 4


def test_kl_is_charged_in_the_reward_or_in_the_loss():
    reference = Table(-1.5).forward
    equal = [[(says([1, 2, 3]), 0.0), (says([4]), 0.0)]]
    in_reward, metrics = step(
        equal, {"kl": {"coefficient": 2, "estimator": "k1", "place": "reward"}}, reference=reference
    )
    assert (in_reward[0, 1:5] * -4).tolist() == [-1, -1, -1, 1]  # The rewards become -3 and -1.
    assert metrics["train/kl"] == 1
    in_loss, _ = step(equal, {"kl": {"coefficient": 2}}, reference=reference)
    assert (in_loss[0, 1:5] * 4).tolist() == pytest.approx([2 * (1 - math.exp(-0.5))] * 4)


def test_an_entropy_bonus_reaches_tokens_with_no_advantage():
    slopes, _ = step([[(says([1]), 1.0), (says([2]), 1.0)]], {"entropy_bonus": 0.5})
    assert slopes[:, 1:3].tolist() == [[0, 0], [-0.25, -0.25]]


def test_overlong_episodes_pay_and_truncated_ones_can_be_left_out():
    groups = [[(says([1]), 0.0), (says([2, 2], [2]), 0.0), (says([3] * 6, finish_reason="length"), 0.0)]]
    table = {"max_length": 4, "overlong": {"buffer": 2, "penalty": 2}}
    assert (step(groups, table)[0][0, 1:4] * -10).tolist() == pytest.approx([1, 0, -6])  # Rewards 0, -1 and -2.
    table["overlong"]["drop_truncated"] = True
    assert (step(groups, table)[0][0, 1:4] * -4).tolist() == pytest.approx([1, 0, 0])


def test_decoupled_ppo_clips_around_the_trainer_and_weighs_for_the_sampler():
    stale = [Call([0], [1, 2], logprobs=[-1 - math.log(3), -1 - math.log(6)])]
    groups = [[(stale, 2.0), (says([3, 4]), 0.0)]]
    table = {"preset": "decoupled-ppo", "minibatches": 1, "advantage": {"kind": "group-mean"}}
    slopes, metrics = step(groups, table)
    assert (slopes[0, 1:5] * -4).tolist() == pytest.approx([3, 0, -1, -1])
    assert metrics["train/masked_share"] == 0.25
    assert step(groups, {"loss": {"kind": "ppo"}})[0][0, 1] == 0  # Against the sampler, it is clipped.


def test_each_token_counts_once_in_each_pass():
    groups = [[(says([n, n + 1]), n % 4) for n in (first, first + 2)] for first in (1, 5, 9)]
    objective = PolicyGradient(config=TrainerConfig(minibatches=3, passes=2), policy=Table())
    assert objective.step(experience_of(*as_loaded(groups)), 1.0).updates == 6
    for slopes in (objective.policy.slopes[:3], objective.policy.slopes[3:]):
        assert sorted(n for each in slopes for n in each[:, 0].nonzero()[:, 0].tolist()) == list(range(1, 13))


def test_clip_cov_takes_a_random_share_of_the_eligible():
    logprobs = torch.tensor([-0.0, -4] * 50)
    advantages = torch.tensor([1.0, -1] * 40 + [0] * 20)
    targets = replace(LossInputs(logprobs, logprobs, logprobs), anchors=logprobs, advantages=advantages)
    torch.manual_seed(0)
    first, second = (ClipCov(share=0.1).survey(logprobs, targets) for _ in range(2))
    assert first.sum() == first[:80].sum() == 10 and not torch.equal(first, second)


class Mean(Loss):
    def __call__(self, logprobs, targets):
        return -(logprobs * targets.advantages).mean()


def test_a_loss_that_reduces_by_itself_is_refused():
    with pytest.raises(LongreinError, match="one value for each of 4 tokens"):
        step(PAIR, {"loss": Mean()})


class OfTheEngines(Loss):
    def __call__(self, logprobs, targets):
        return -targets.logprobs * targets.advantages


@pytest.mark.parametrize("entropy_bonus", [0, 0.1])
def test_a_loss_with_no_gradient_is_refused_even_if_another_term_has_one(entropy_bonus):
    with pytest.raises(LongreinError, match=r"no gradient\. Compute them from the argument `logprobs`"):
        step(PAIR, {"loss": OfTheEngines(), "entropy_bonus": entropy_bonus})


class Zero(Loss):
    def __call__(self, logprobs, targets):
        return torch.zeros_like(logprobs)


@pytest.mark.parametrize("entropy_bonus", [0, 0.1])
def test_a_loss_of_zeros_leaves_only_the_other_terms(entropy_bonus):
    (by_logprob, by_entropy), _ = step(PAIR, {"loss": Zero(), "entropy_bonus": entropy_bonus})
    assert not by_logprob.any()
    assert float(by_entropy.sum()) == pytest.approx(-entropy_bonus)


class MeanSurvey(Zero):
    def survey(self, logprobs, targets):
        return logprobs.mean()


def test_a_survey_that_gives_one_number_is_named_and_told_how_to_repeat_it():
    with pytest.raises(LongreinError, match=r"The survey of .*`expand_as`"):
        step(PAIR, {"loss": MeanSurvey()})


class ColumnToTheLoss(Table):
    def forward_backward(self, batch, loss_gradient):
        return super().forward_backward(batch, lambda index, scores, rest: loss_gradient(index, scores[:, None], rest))


class TensorsOut(Table):
    def forward_backward(self, batch, loss_gradient):
        output = super().forward_backward(batch, loss_gradient)
        return replace(output, entropies=torch.tensor(output.entropies))


class ColumnOut(Table):
    def forward(self, batch):
        output = super().forward(batch)
        return replace(output, scores=output.scores[:, None])


class CountsFromZeroInEachSample(Table):
    def forward_backward(self, batch, loss_gradient):
        output = self.forward(batch)
        for sample in batch.samples:
            index = sample.target_index
            loss_gradient(np.arange(len(index)), output.scores[index], output.entropies[index])
        return output


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ColumnToTheLoss, r"`scores` to loss_gradient .* not the shape \[4, 1\]"),
        (TensorsOut, "`entropies` from forward_backward .* not a Tensor"),
        (ColumnOut, r"`scores` from forward .* not the shape \[4, 1\]"),
        (CountsFromZeroInEachSample, "more than once.*`target_index`"),
    ],
)
def test_a_backends_mistake_is_blamed_on_the_backend(model, message):
    objective = PolicyGradient(config=TrainerConfig(anchor="trainer"), policy=model())
    with pytest.raises(LongreinError, match=f"^The backend .*{message}"):
        objective.step(experience_of(*as_loaded(PAIR)), 1.0)


class MeanWeight(Correction):
    def __call__(self, gaps, targets):
        return gaps.exp().mean()


def test_a_correction_that_reduces_by_itself_is_refused():
    with pytest.raises(LongreinError, match="one value for each of 4 tokens"):
        step(PAIR, {"anchor": "trainer", "corrections": [MeanWeight()]})


def test_ones_own_keys_add_to_a_preset_and_a_preset_can_be_ones_own(tmp_path):
    config = TrainerConfig.model_validate({"preset": "dapo", "loss": {"clip_low": 0.1}})
    assert (config.loss.clip_low, config.loss.clip_high, config.dynamic_sampling) == (0.1, 0.28, 30)
    assert TrainerConfig.model_validate({"preset": "dapo", "loss": {"kind": "sapo"}}).loss.kind == "sapo"
    (tmp_path / "mine.py").write_text('MINE = {"reduction": "task-mean"}')
    assert (
        TrainerConfig.model_validate({"preset": "mine.py:MINE"}, context={"folder": tmp_path}).reduction == "task-mean"
    )


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"preset": "dr_grpo"}, "Did you mean 'dr-grpo'"),
        ({"preset": "distill"}, "teacher.model"),
        ({"corrections": [{}]}, 'anchor = "trainer"'),
        ({"critic": {"clip": 0.2}}, "used only by"),
        ({"max_length": 100}, "used only by"),
        ({"preset": "dapo", "max_length": 100}, "no more than max_length"),
        ({"ranks": 2, "pipeline_parallel": 2}, 'needs trainer.backend = "megatron"'),
        ({"backend": "megatron", "cpu_offload": True}, 'needs trainer.backend = "fsdp"'),
    ],
)
def test_a_setting_that_could_not_work_is_refused(table, words):
    with pytest.raises(ValidationError, match=words):
        TrainerConfig.model_validate(table)


def test_schedules_warm_up_and_then_decay():
    def shares(schedule):
        return [TrainerConfig(schedule=schedule, warmup_steps=2).lr_scale(step, 6) for step in range(1, 7)]

    assert shares("constant") == [0.5, 1, 1, 1, 1, 1]
    assert shares("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert shares("cosine")[2:] == pytest.approx([1, 0.8536, 0.5, 0.1464], abs=1e-4)
