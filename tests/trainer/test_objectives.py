"""The contract of an objective, on one that is defined here, outside the package, and run by a real rank."""

from pathlib import Path

import msgspec
import numpy as np
import pytest

from longrein.trainer.client import start_trainer
from longrein.trainer.config import TrainerConfig
from longrein.trainer.objectives.base import Objective, find_objective
from longrein.trainer.objectives.examples import batch_of_examples
from longrein.trainer.objectives.tally import StepTally
from longrein.trainer.protocol import ExampleBranch, TrainJob
from longrein.trainer.torch_loss import accumulate_gradient, scores_of
from longrein.types.errors import LongreinError
from tests.support.models import reference_logprobs, reference_model


class Phrase(msgspec.Struct):
    ids: list[int]


def batch_of_phrases(phrases):
    branches = [ExampleBranch(ids=np.array(row.ids, "<i4").tobytes(), spans=[(1, len(row.ids))]) for row in phrases]
    return batch_of_examples([[branch] for branch in branches])


class Unlearn(Objective[list[Phrase]]):
    """Makes phrases less likely. It has its own kind of data, and state besides its weights."""

    data_type = list[Phrase]

    def __init__(self, context):
        self.policy = context.load_model(Path(context.job.model))
        self.learning_rate = context.config.learning_rate
        self.phrases_seen = 0.0

    def step(self, data, lr_scale):
        self.phrases_seen += len(data)
        tally = StepTally()
        tally.record_pass(accumulate_gradient(self.policy, batch_of_phrases(data), lambda logprobs, *_: logprobs.sum()))
        tally.update_policy(self.policy, self.learning_rate * lr_scale)
        return tally.report(episodes=len(data))

    def evaluate(self, data):
        logprobs = scores_of(self.policy.forward, batch_of_phrases(data))
        return {"logprob": float(logprobs.sum()), "phrases_seen": self.phrases_seen}

    def state(self):
        return {"phrases_seen": self.phrases_seen}

    def restore(self, state):
        self.phrases_seen = state["phrases_seen"]


PHRASES = [Phrase([5, 6, 7, 8]), Phrase([5, 6, 9])]
CONFIG = TrainerConfig(learning_rate=1e-2, warmup_steps=2, env={"CUDA_VISIBLE_DEVICES": ""})


def job_for(model, run_dir, **fields):
    return TrainJob(run_dir=str(run_dir), model=str(model), objective=f"{__file__}:Unlearn", steps=4, **fields)


async def test_an_outside_objective_is_evaluated_trained_published_and_resumed(tiny_model, tmp_path):
    model = reference_model(tiny_model)
    expected = sum(reference_logprobs(model, phrase.ids, 1).sum().item() for phrase in PHRASES)

    async with start_trainer(CONFIG, job_for(tiny_model, tmp_path), {}) as trainer:
        initial = trainer.version
        assert await trainer.evaluate(PHRASES) == {"logprob": pytest.approx(expected, abs=1e-3), "phrases_seen": 0}
        report = await trainer.step(1, PHRASES)
        assert (report.updates, report.episodes, report.skip_reason) == (1, 2, None)
        assert report.metrics["train/learning_rate"] == 5e-3  # It is halfway through the warm-up.
        published = await trainer.publish(1)
        assert published.number == 1
        assert published.checksum != initial.checksum
        await trainer.save(tmp_path / "checkpoint")
        await trainer.step(2, PHRASES)
        uninterrupted = await trainer.evaluate(PHRASES)
        assert uninterrupted["logprob"] < expected - 1
        assert uninterrupted["phrases_seen"] == 4

    resumed = job_for(tiny_model, tmp_path, checkpoint=str(tmp_path / "checkpoint"), version=1)
    async with start_trainer(CONFIG, resumed, {}) as trainer:
        assert trainer.version == published
        await trainer.step(2, PHRASES)
        assert await trainer.evaluate(PHRASES) == uninterrupted


@pytest.mark.parametrize("name", ["rl", "sft", "reward-model"])
def test_a_built_in_objective_is_found_by_name_and_its_data_can_be_decoded(name):
    assert msgspec.convert([], find_objective(name).data_type) == []


def test_what_is_not_an_objective_is_refused():
    with pytest.raises(LongreinError, match="must be a subclass"):
        find_objective(f"{__file__}:Phrase")
    with pytest.raises(LongreinError, match="Did you mean 'sft'"):
        find_objective("sftt")
