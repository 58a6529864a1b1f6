"""Whole runs with `trainer.quantization`, on a tiny model."""

import shutil
import subprocess
import sys

import pytest
import torch

from longrein.models.quantization.formats import format_of
from longrein.models.tree_attention import load_model
from longrein.orchestrator.policy_config import PolicyConfig
from longrein.orchestrator.resolved_policy import ResolvedPolicy
from tests.support import toy
from tests.support.commands import longrein, longrein_here, read_lines
from tests.support.engines import read_weights
from tests.support.models import write_model
from tests.support.quantized import as_release, assert_same_bytes

pytestmark = pytest.mark.slow

PLAIN_TRANSFORMERS = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
torch.save(model(torch.arange(3, 20)[None]).logits.float().detach(), sys.argv[2])
assert "longrein" not in sys.modules
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGREIN_CACHE", str(tmp_path / "cache"))


def train(tmp_path, model, *settings):
    longrein("train", toy.write_config(tmp_path, model), "rollout.max_staleness=0", *settings)
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert max(line["train/logprob_gap_max"] for line in lines[1:]) < 1e-4
    return lines


def layout_of(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in read_weights(folder).items()}


@pytest.mark.parametrize(("quantization", "is_release"), [("int4", True), ("fp8", False)])
def test_a_run_learns_resumes_passes_its_audit_and_exports_its_format(quantization, is_release, tmp_path):
    model = write_model(tmp_path / "model")
    if is_release:
        as_release(model, quantization, [1, 32])
    run = tmp_path / "run"
    setting = f"trainer.quantization={quantization}"
    train(tmp_path, model, setting, "steps=2")
    shutil.rmtree(tmp_path / "cache")
    lines = train(tmp_path, model, setting, "steps=20")
    assert lines[-1]["eval/reward"] > lines[0]["eval/reward"] + 0.3
    longrein_here("audit", run)
    assert "trainer.quantization" in longrein_here("train", tmp_path / "toy.toml", "steps=21", code=1).stderr

    export = tmp_path / "export"
    longrein_here("export", run, "--format", "model", "--output", export)
    if is_release:
        assert layout_of(export) == layout_of(model)
    else:
        assert read_weights(export)["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    subprocess.run([sys.executable, "-c", PLAIN_TRANSFORMERS, export, tmp_path / "logits"], check=True)
    ours = load_model(export, torch.bfloat16)(torch.arange(3, 20)[None]).logits.float()
    torch.testing.assert_close(torch.load(tmp_path / "logits"), ours, atol=0.1, rtol=0.02)

    shutil.rmtree(run / "model")
    next(run.glob("weights/**/000001.delta")).unlink()
    longrein_here("export", run, "--format", "model", "--output", tmp_path / "from-checkpoint")
    assert_same_bytes(read_weights(tmp_path / "from-checkpoint"), read_weights(export))


def test_an_adapter_trains_on_the_quantized_model_and_is_merged_into_its_values(tmp_path):
    model = write_model(tmp_path / "model")
    train(tmp_path, model, "trainer.quantization=int4", "trainer.lora.modules=['v_proj']", "steps=3")
    longrein_here("audit", tmp_path / "run")
    longrein_here("export", tmp_path / "run", "--format", "model", "--output", tmp_path / "export")
    assert "quantization_config" not in (tmp_path / "export/config.json").read_text()
    weights = read_weights(tmp_path / "export")
    assert len(weights["model.layers.0.self_attn.q_proj.weight"][0, :32].unique()) <= 16
    assert len(weights["model.layers.0.self_attn.v_proj.weight"][0, :32].unique()) > 16

    given = PolicyConfig(model=str(model), adapter=tmp_path / "run/adapter", frozen=True, engine={})
    served = ResolvedPolicy.check("given", given, training=False, local=True).with_weights()
    assert format_of(served.files) == "int4"
