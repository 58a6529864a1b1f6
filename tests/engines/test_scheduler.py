import random

import pytest
import torch

from longrein.engines.builtin.sampling import SamplingParams, draw
from longrein.engines.builtin.scheduler import GenerationJob, Scheduler
from longrein.types.inputs import ModelInput
from longrein.types.turns import as_ids
from tests.support.models import reference_logprobs, reference_model, write_model


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 8})])
def test_requests_that_overflow_the_cache_take_turns_and_stay_exact(tmp_path, kind, settings):
    folder = write_model(tmp_path, kind, **settings)
    rng = random.Random(0)
    scheduler = Scheduler(folder, 120, 0)
    model = reference_model(folder)
    stem = rng.choices(range(3, 300), k=30)
    replies = [[] for _ in range(12)]
    prompts = [stem[: rng.randint(1, 30)] + rng.choices(range(3, 300), k=rng.randint(0, 20)) for _ in replies]
    for prompt, reply in zip(prompts, replies, strict=True):
        params = SamplingParams(max_new_tokens=rng.randint(1, 25))
        scheduler.jobs.append(GenerationJob(prompt=ModelInput(as_ids(prompt)), params=params, emit=reply.append))
        scheduler.step()
    while scheduler.jobs:
        scheduler.step()
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = reference_logprobs(model, prompt + [s.token for s in reply], len(prompt))
        tolerance = 1e-4 if scheduler.dtype == torch.float32 else 0.25
        assert [s.logprob for s in reply] == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (SamplingParams(), [0.5, 0.3, 0.2]),
        (SamplingParams(temperature=0.5), [25 / 38, 9 / 38, 4 / 38]),
        (SamplingParams(top_k=2), [0.625, 0.375, 0]),
        (SamplingParams(top_p=0.4), [1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_their_probability(params, expected):
    logits = torch.tensor([0.5, 0.3, 0.2]).log()
    generator = torch.Generator().manual_seed(0)
    tokens = [draw(logits, params, [], generator)[0] for _ in range(3000)]
    assert [tokens.count(token) / 3000 for token in range(3)] == pytest.approx(expected, abs=0.03)
