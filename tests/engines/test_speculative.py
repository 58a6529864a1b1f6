"""Speculative decoding changes how fast the built-in engine replies, and nothing in the replies."""

import itertools
import random
from collections import Counter

import pytest
import safetensors.torch
import torch

from longrein.engines.builtin.scheduler import Scheduler
from longrein.models.files import ModelFiles
from longrein.types.errors import LongreinError
from tests.engines.test_scheduler import assert_exact, finish, submit
from tests.support.commands import longrein, longrein_here, read_lines
from tests.support.drafts import WITH_HEAD, ReferenceHead, two_versions, with_three_tokens
from tests.support.engines import read_weights
from tests.support.models import reference_model
from tests.support.tiny_run import write_config
from tests.trainer import published
from tests.trainer.families import TRAINED
from tests.trainer.ranks import slow_unless

SERVED = [slow_unless(name in ("GLM-4.5", "Qwen3.5"), name) for name in WITH_HEAD if TRAINED[name].engine]
PROMPT = [0, 1, 2, 1]


class Lenient(Scheduler):
    """A planted fault: it favors each guess a little, as an acceptance threshold below 1 does."""

    def _sample_along_drafts(self, job, logits):
        favored = {node: logits[node].clone() for node in job.nodes_to_sample_at}
        for node, draft in itertools.pairwise(favored):
            favored[node][draft.token] += 0.4
        super()._sample_along_drafts(job, favored)


class OffByOne(Scheduler):
    """A planted fault: after a right guess, it samples from the logits of the token before."""

    def _sample_along_drafts(self, job, logits):
        nodes = job.nodes_to_sample_at
        super()._sample_along_drafts(job, dict(zip(nodes, map(logits.get, [nodes[0], *nodes]), strict=False)))


def chance_of_such_counts(scheduler, folder, temperature):
    """Sample 2,000 replies of four tokens. Returns the p-value of Pearson's test against transformers' distribution."""
    jobs = [submit(scheduler, PROMPT, 4, temperature=temperature)[0] for _ in range(2000)]
    finish(scheduler)
    assert sum(job.accepted_drafts == 2 for job in jobs) > 50
    counts = Counter(tuple(job.output) for job in jobs)

    replies = list(itertools.product(range(3), repeat=4))
    ids = torch.tensor([PROMPT + list(reply) for reply in replies])
    with torch.no_grad():
        logprobs = (reference_model(folder)(ids).logits[:, -5:-1] / temperature).log_softmax(-1)
    expected = len(jobs) * logprobs.gather(2, ids[:, -4:, None]).sum((1, 2)).exp()
    observed = torch.tensor([counts[reply] for reply in replies])
    cells = torch.arange(len(replies)).where(expected >= 5, expected.argmin())  # The rare replies count as one.
    expected, observed = (cells.bincount(values.double())[cells.unique()] for values in (expected, observed))
    statistic = ((observed - expected).square() / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2))


@pytest.mark.parametrize("temperature", [1.0, pytest.param(0.6, marks=pytest.mark.slow)])
def test_replies_have_the_models_distribution(tmp_path, temperature):
    folder = with_three_tokens("GLM-4.5", tmp_path)
    assert chance_of_such_counts(Scheduler(folder, 20000, 0, draft_tokens=2), folder, temperature) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("fault", [Lenient, OffByOne])
def test_that_test_fails_on_a_planted_fault(tmp_path, fault):
    folder = with_three_tokens("GLM-4.5", tmp_path)
    assert chance_of_such_counts(fault(folder, 20000, 0, draft_tokens=2), folder, 1.0) < 1e-6


@pytest.mark.parametrize("family", SERVED)
def test_seeded_replies_are_the_same_with_drafts_in_a_cache_that_overflows(tmp_path, monkeypatch, family):
    monkeypatch.setattr("longrein.engines.builtin.scheduler.CACHED_STATES", 21)
    monkeypatch.setattr("longrein.engines.builtin.scheduler.PREFILL_TOKENS", 7)
    folder = with_three_tokens(family, tmp_path)

    def replies(draft_tokens):
        scheduler = Scheduler(folder, 70, 0, draft_tokens=draft_tokens)
        rng = random.Random(0)
        stem = rng.choices(range(3), k=20)
        requests = []
        for seed in range(12):
            prompt = stem[: rng.choice([1, 2, 9, 20])]
            params = rng.choice([{}, {"top_k": 1}, {"top_k": 2}, {"stop_token_ids": [1]}])
            requests.append((prompt, submit(scheduler, prompt, rng.randint(1, 16), sampling_seed=seed, **params)[1]))
            for _ in range(rng.randint(0, 2)):
                scheduler.step()
        finish(scheduler)
        return scheduler, requests

    scheduler, drafted = replies(3)
    model = reference_model(folder)
    for (prompt, reply), (_, plain) in zip(drafted, replies(0)[1], strict=True):
        assert [(sampled.token, sampled.finish_reason) for sampled in reply] == [
            (sampled.token, sampled.finish_reason) for sampled in plain
        ]
        assert_exact(scheduler, model, prompt, reply)
    assert sum(reply[-1].accepted_drafts for _, reply in drafted) > 0


@pytest.mark.parametrize("family", SERVED)
def test_the_guesses_are_those_of_transformers_head_before_and_after_an_update(tmp_path, family):
    first, second = two_versions(family, tmp_path)
    scheduler = Scheduler(first, 200, 0, draft_tokens=2)
    propose = scheduler.drafter.propose
    proposals = []

    def recording(counts):
        nodes = propose(counts)
        proposals.extend((sequence.tokens.copy(), count) for sequence, count in counts.items())
        return nodes

    scheduler.drafter.propose = recording
    prompt = list(range(3, 12))
    _, reply = submit(scheduler, prompt, 20, logit_bias={2: -100.0})
    for version, folder in (("default", first), ("1", second)):
        if folder is second:
            scheduler.load(second, version, flush_cache=True)
        sampled_before = len(reply)
        for _ in range(4):
            scheduler.step()
        reference = ReferenceHead(folder)
        assert len(proposals) == 3
        for tokens, count in proposals:
            assert tokens[-count:] == reference.guesses(tokens[:-count], count)
        assert {sampled.version for sampled in reply[sampled_before:]} == {version}
        proposals.clear()


def test_a_right_guess_saves_a_pass_and_is_counted(tmp_path):
    folder = with_three_tokens("GLM-4.5", tmp_path)
    scheduler = Scheduler(folder, 200, 0, draft_tokens=1)
    job, reply = submit(scheduler, PROMPT, 40)
    passes = 0
    while not job.done:
        scheduler.step()
        passes += 1
    assert passes == 40 - reply[-1].accepted_drafts < 36
    assert reply[-1].proposed_drafts in (
        passes - 1,
        passes - 2,
    )  # The first has none, and a lone last token needs none.


def test_files_whose_head_lacks_a_tensor_are_refused_and_the_engine_keeps_its_version(tmp_path):
    scheduler = Scheduler(published.glm4_5(tmp_path / "whole"), 200, 0, draft_tokens=1)
    folder = published.glm4_5(tmp_path / "lacking")
    weights = read_weights(folder)
    del weights["model.layers.3.mlp.experts.5.up_proj.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(LongreinError, match=r"lack model\.layers\.3\.mlp\.experts\.5\.up_proj\.weight"):
        scheduler.load(folder, "1", flush_cache=True)
    assert scheduler.version == "default"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "trainer"), [("GLM-4.5", ["ranks=2", "quantization=int4"]), ("Qwen3.5", ["backend=megatron"])]
)
def test_a_whole_run_passes_the_audit_and_its_drafts_get_better(tmp_path, family, trainer):
    model = TRAINED[family].write(tmp_path / "model")
    settings = ["engine.draft_tokens=2", "trainer.draft_head=true", "trainer.draft_learning_rate=3e-2"]
    settings += ["trainer.learning_rate=1e-4", "trainer.passes=4"]
    settings += [f"trainer.{setting}" for setting in trainer]
    settings += ["rollout.temperature=0.1"]  # So that a random model has tokens that can be guessed.
    config = write_config(tmp_path, model)
    longrein("train", config, "steps=4", *settings, timeout=400)
    log = longrein("train", config, "steps=8", *settings, timeout=400).stderr
    lines = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    print([[round(line[key], 3) for line in lines] for key in ("train/draft_acceptance", "train/draft_agreement")])
    for key in ("train/draft_acceptance", "train/draft_agreement"):
        assert sum(line[key] for line in lines[-2:]) > 2 * sum(line[key] for line in lines[:2])
    assert "cannot be patched" not in log
    print(longrein("audit", tmp_path / "run").stdout)

    longrein("export", tmp_path / "run", "--format", "model", "--output", tmp_path / "export")
    [name] = [name for name in read_weights(model) if name.endswith(("eh_proj.weight", "mtp.fc.weight"))]
    assert not torch.equal(read_weights(model)[name], read_weights(tmp_path / "export")[name])


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["trainer.ranks=1", "trainer.lora.rank=2"])
def test_an_export_keeps_a_head_that_was_not_trained(tmp_path, setting):
    model = TRAINED["GLM-4.5"].write(tmp_path / "model")
    longrein_here("train", write_config(tmp_path, model), "steps=1", "trainer.learning_rate=1e-2", setting)
    longrein_here("export", tmp_path / "run", "--format", "model", "--output", tmp_path / "export")
    base = read_weights(model)
    exported = {}
    for path in ModelFiles(tmp_path / "export").weight_files():
        exported |= safetensors.torch.load_file(path)
    assert exported.keys() == base.keys()
    assert torch.equal(exported["model.layers.3.eh_proj.weight"], base["model.layers.3.eh_proj.weight"])
    assert torch.equal(exported["model.layers.3.shared_head.head.weight"], exported["lm_head.weight"])
    trained = "model.layers.0.self_attn.o_proj.weight"
    assert not torch.equal(exported[trained], base[trained])
    loaded = ReferenceHead(tmp_path / "export")
    assert torch.equal(loaded.model.state_dict()[trained], exported[trained].float())
    Scheduler(tmp_path / "export", 200, 0, draft_tokens=1)
