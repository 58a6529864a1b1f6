"""Supervised fine-tuning: imitating the assistant's turns in example chats."""

from pathlib import Path

from typing_extensions import override

from longrein.telemetry.metrics import Metrics
from longrein.trainer.objectives.base import Objective, ObjectiveContext
from longrein.trainer.objectives.examples import batch_of_examples
from longrein.trainer.objectives.tally import StepTally
from longrein.trainer.protocol import Example, StepReport
from longrein.trainer.torch_loss import accumulate_gradient, scores_of


class SFTObjective(Objective[list[Example]]):
    """The mean negative logprob of all the examples' targets."""

    data_type = list[Example]

    def __init__(self, context: ObjectiveContext) -> None:
        self.policy = context.load_model(Path(context.job.model))
        self._learning_rate = context.config.learning_rate

    @override
    def step(self, data: list[Example], lr_scale: float) -> StepReport:
        """Make one update on the mean loss of all the targets."""
        batch = batch_of_examples(data)
        target_count = len(batch.targets)
        output = accumulate_gradient(self.policy, batch, lambda logprobs, _, __: -logprobs.sum() / target_count)

        tally = StepTally()
        tally.record_pass(output)
        tally.average("train/loss", -float(output.scores.mean()))
        tally.add("train/target_tokens", target_count)
        tally.update_policy(self.policy, self._learning_rate * lr_scale)
        return tally.report(episodes=len(data))

    @override
    def evaluate(self, data: list[Example]) -> Metrics:
        """Return the mean loss of all the targets."""
        logprobs = scores_of(self.policy.forward, batch_of_examples(data))
        return {"eval/loss": -float(logprobs.mean())}
