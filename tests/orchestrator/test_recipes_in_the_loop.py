"""What a recipe or an adapter does to a whole run, on the toy task."""

import json
import shutil

import peft
import pytest
import torch

from longrein.weights.store import WeightStore
from tests.support import toy
from tests.support.commands import in_background, longrein, read_lines
from tests.support.engines import read_weights
from tests.support.models import reference_model, write_model

pytestmark = pytest.mark.slow
PLUGINS = """
import longrein

class Sometimes(longrein.Loss):
    calls: list = []
    broken: list[int]

    def __call__(self, logprobs, targets):
        self.calls.extend([0] * logprobs.requires_grad)
        return -logprobs * (targets.advantages + 0.1) * (float("nan") if len(self.calls) in self.broken else 1)
"""


@pytest.fixture
def config(tiny_model, tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    return toy.write_config(tmp_path, tiny_model)


def test_lora_publishes_only_its_adapter_resumes_and_exports_both_forms(config, tiny_model, tmp_path):
    settings = ["trainer.lora.rank=2", "trainer.preset=ppo", "trainer.kl.target=1e-9"]
    run = tmp_path / "run"
    longrein("train", config, *settings, "steps=3", "trainer.kl.horizon=32")
    assert "its trainer.lora.rank is 2" in longrein("train", config, "trainer.lora.rank=4", code=1).stderr
    assert "--format model" in longrein("train", run / "config.toml", "steps=5", "trainer.ranks=2").stdout
    lines = read_lines(run / "metrics.jsonl")[1:]
    # The reference is the base, and the coefficient goes on from where the checkpoint had it.
    assert abs(lines[0]["train/kl"]) < 1e-5 < abs(lines[-1]["train/kl"])
    assert lines[3]["train/kl_coefficient"] != 1e-3
    assert lines[3]["train/kl_coefficient"] / lines[2]["train/kl_coefficient"] in (
        pytest.approx(1.2),
        pytest.approx(0.8),
    )
    assert (
        WeightStore(run / "weights").snapshot(0).stat().st_size < (tiny_model / "model.safetensors").stat().st_size / 10
    )
    longrein("audit", run)

    tokens = torch.arange(20)[None]
    base = reference_model(tiny_model)
    before = base(tokens).logits
    longrein("export", run, "--format", "model")
    adapted = peft.PeftModel.from_pretrained(base, run / "adapter")
    merged = reference_model(run / "exports/model-5")
    moved = (adapted(tokens).logits - before).norm()
    assert (adapted(tokens).logits - merged(tokens).logits).norm() < moved / 10
    longrein("export", run, "--format", "adapter", "--step", 2)
    assert json.loads((run / "exports/adapter-2/adapter_config.json").read_text())["r"] == 2


def test_a_step_with_no_finite_gradient_is_skipped_reported_and_never_published(config, tmp_path):
    loss = f'trainer.loss={{kind="{tmp_path}/plugins.py:Sometimes", broken=[2, 3, 5, 6, 7, 8, 9]}}'
    failed = longrein("train", config, "steps=4", loss, code=1)
    assert "step 2 is skipped, as its gradient is not finite" in failed.stderr
    assert "Step 3 was tried on 5 batches" in failed.stderr
    lines = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [(line["weights/version"], line["train/skipped_updates"]) for line in lines] == [(1, 0), (2, 2)]
    assert WeightStore(tmp_path / "run/weights").numbers() == [0, 1, 2]
    longrein("export", tmp_path / "run", "--format", "model")
    assert all(tensor.isfinite().all() for tensor in read_weights(tmp_path / "run/exports/model-2").values())


def test_an_adapter_is_refused_by_an_engine_with_another_base(config, tmp_path):
    other = write_model(tmp_path / "other", seed=1)
    with in_background("engine", "--model", other, "--port", 0, "--log", tmp_path / "e", log=tmp_path / "log") as host:
        url = host.wait_for(r"engine.url=(.*)")[1]
        failed = longrein("train", config, "trainer.lora.rank=2", f"engine.url={url}", code=1)
    assert "is not the one that this run's adapter is for" in failed.stderr


def test_dynamic_sampling_trains_only_groups_with_signal(config, tmp_path):
    longrein("train", config, "steps=3", "trainer.dynamic_sampling=30", "rollout.group_size=4")
    lines = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [line["train/groups_with_signal"] for line in lines] == [4] * 3
    assert sum(line["train/dropped_equal"] for line in lines) > 0


def test_a_replay_that_is_killed_and_resumed_ends_with_the_same_weights(config, tmp_path):
    longrein("train", config, "steps=4")
    (replay := tmp_path / "replay.toml").write_text("""
run_dir = "unused"
source = "run"
steps = 30
groups_per_step = 3

[trainer]
preset = "ppo"
loss = {kind = "clip-cov", share = 0.05, low = 0.0}
kl = {coefficient = 0.05, target = 0.1, horizon = 100}
minibatches = 2
learning_rate = 1e-3
schedule = "cosine"
warmup_steps = 2
checkpoint_every = 4
""")
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"
    longrein("replay", replay, f"run_dir={whole}")
    with in_background("replay", replay, f"run_dir={broken}", log=tmp_path / "log") as training:
        training.wait_for("step 10/30")
        training.process.kill()
    assert 8 <= max(int(path.name) for path in (broken / "checkpoints").glob("0*")) < 30
    assert "Resuming from step" in longrein("replay", replay, f"run_dir={broken}").stderr
    torch.testing.assert_close(read_weights(broken / "model"), read_weights(whole / "model"), rtol=0, atol=0)

    def history(run):
        keys = ("step", "train/reward", "train/loss", "critic/loss", "train/kl_coefficient", "train/learning_rate")
        return [[line[key] for key in keys] for line in read_lines(run / "metrics.jsonl")]

    assert history(broken) == history(whole) and len({line[2] for line in history(whole)}) == 30

    damaged = next((broken / "checkpoints/000030/trainer/policy").glob("*.safetensors"))
    shutil.copyfile(replay, damaged)
    assert "Move that checkpoint away" in longrein("replay", replay, f"run_dir={broken}", "steps=31", code=1).stderr
