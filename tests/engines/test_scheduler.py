import random

import pytest
import torch

from longrein.engines.builtin.sampling import SamplingParams, draw
from longrein.engines.builtin.scheduler import GenerationJob, Scheduler
from longrein.types.inputs import ModelInput
from longrein.types.turns import as_ids
from tests.support.models import HYBRIDS, reference_logprobs, reference_model, write_model

MODELS = {"llama": {}, "mistral": {"sliding_window": 8}, **HYBRIDS}


def submit(scheduler, prompt, new_tokens, **params):
    """Return the new job, and the list that gets its tokens."""
    reply = []
    params = SamplingParams(max_new_tokens=new_tokens, **params)
    scheduler.jobs.append(GenerationJob(prompt=ModelInput(as_ids(prompt)), params=params, emit=reply.append))
    return scheduler.jobs[-1], reply


def finish(scheduler):
    while scheduler.jobs:
        scheduler.step()


def assert_exact(scheduler, model, prompt, reply):
    expected = reference_logprobs(model, prompt + [sampled.token for sampled in reply], len(prompt))
    tolerance = 1e-4 if scheduler.dtype == torch.float32 else 0.25
    assert reply and [sampled.logprob for sampled in reply] == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize("kind", MODELS)
def test_requests_that_overflow_the_cache_take_turns_and_stay_exact(tmp_path, kind):
    folder = write_model(tmp_path, kind, **MODELS[kind])
    rng = random.Random(0)
    scheduler = Scheduler(folder, 120, 0)
    model = reference_model(folder)
    stem = rng.choices(range(3, 300), k=30)
    prompts = [stem[: rng.randint(1, 30)] + rng.choices(range(3, 300), k=rng.randint(0, 20)) for _ in range(12)]
    replies = []
    for prompt in prompts:
        replies.append(submit(scheduler, prompt, rng.randint(1, 25))[1])
        scheduler.step()
    finish(scheduler)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_exact(scheduler, model, prompt, reply)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_a_hybrid_stays_exact_when_it_loses_states_and_prompts_take_many_steps(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("longrein.engines.builtin.scheduler.CACHED_STATES", 12)
    monkeypatch.setattr("longrein.engines.builtin.scheduler.PREFILL_TOKENS", 7)
    kind = ["qwen3_5_text", "nemotron_h"][seed % 2]
    folder = write_model(tmp_path, kind, **HYBRIDS[kind])
    scheduler = Scheduler(folder, [2000, 150][seed // 4], seed)
    rng = random.Random(seed)
    requests = [([5, 6, 7], [])]
    for _ in range(25):
        prompt, reply = rng.choice(requests[-6:])
        earlier = prompt + [sampled.token for sampled in reply]
        kept = rng.choice([len(prompt), len(earlier), rng.randint(1, len(earlier))])
        prompt = earlier[: min(kept, 60)] + rng.choices(range(3, 6), k=rng.choice([0, 0, 1, 12]))
        # Greedy replies follow each other through the same nodes.
        requests.append((prompt, submit(scheduler, prompt, rng.randint(1, 8), top_k=rng.choice([1, -1]))[1]))
        for _ in range(rng.randint(0, 5)):
            scheduler.step()
    finish(scheduler)
    model = reference_model(folder)
    for prompt, reply in requests[1:]:
        assert_exact(scheduler, model, prompt, reply)


def test_a_hybrid_goes_on_from_the_same_prompt_the_last_turn_and_a_known_fork(tmp_path):
    folder = write_model(tmp_path / "first", "qwen3_5_text", **HYBRIDS["qwen3_5_text"])
    scheduler = Scheduler(folder, 2000, 0)
    model = reference_model(folder)

    def generate(prompt):
        job, reply = submit(scheduler, prompt, 6)
        finish(scheduler)
        assert_exact(scheduler, model, prompt, reply)
        return job

    prompt = list(range(3, 43))
    first = generate(prompt)
    assert first.cached_tokens == 0
    assert generate(prompt).cached_tokens == 39
    assert generate([*prompt, *first.output, 7, 8]).cached_tokens == 45
    assert generate([*prompt[:20], 50, 51]).cached_tokens == 0  # It is the first to leave there.
    assert generate([*prompt[:20], 60, 61]).cached_tokens == 20

    folder = write_model(tmp_path / "second", "qwen3_5_text", seed=1, **HYBRIDS["qwen3_5_text"])
    model = reference_model(folder)
    scheduler.load(folder, "1", flush_cache=True)
    assert generate(prompt).cached_tokens == 0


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
