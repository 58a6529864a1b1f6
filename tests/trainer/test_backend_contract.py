"""What every training backend must do, against plain transformers and torch's AdamW.

The NumPy backend is the example of docs/how-to/write-a-backend.md, which is loaded from a file outside the package.
"""

import math
import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import safetensors.torch
import tomli_w
import torch
from pydantic import ValidationError

import longrein
from longrein.config.loading import load_config
from longrein.types.errors import LongreinError
from tests.support import commands
from tests.support.engines import nudged, read_weights
from tests.support.models import reference_model, write_model
from tests.support.tiny_run import write_config
from tests.trainer import contract
from tests.trainer.ranks import on_ranks

PAGE = (commands.REPOSITORY / "docs/how-to/write-a-backend.md").read_text()
[EXAMPLE] = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE)
TABLE = tomllib.loads(re.findall(r"(?ms)^```toml\n(.*?)^```", PAGE)[0])["trainer"]
OPTIMIZER = {"betas": (0.8, 0.9), "weight_decay": 0.5, "max_grad_norm": 0.5}


@pytest.fixture(scope="module")
def numpy_kind(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "numpy_backend.py"
    path.write_text(EXAMPLE)
    return f"{path}:NumpyBackend"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    safetensors.torch.save_file(nudged(read_weights(folder), 0), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module", params=["fsdp", "megatron", "numpy"])
def trial(request, model, numpy_kind, tmp_path_factory):
    """What one backend did in `contract.exercise`."""
    kind = numpy_kind if request.param == "numpy" else request.param
    cases = [(contract.exercise, model, tmp_path_factory.mktemp("saved"))]
    if longrein.BackendConfig(backend=kind).backend.supports_colocation:
        cases.append((contract.take_turns, model, tmp_path_factory.mktemp("offloaded")))
    result, *colocated = on_ranks({"backend": kind} | OPTIMIZER, cases)
    return result | {"kind": request.param, "colocated": colocated}


def as_tensors(exported):
    return {tensor.name: torch.tensor(tensor.bits).view(torch.bfloat16).view(tensor.shape) for tensor in exported}


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(as_tensors(ours), as_tensors(theirs), rtol=0, atol=0)


def reference_scores(reference, batch):
    """Return each target's logprob and entropy, from one sample at a time."""
    scores = torch.zeros(2, len(batch.tokens))
    for sample in batch.samples:
        index = sample.target_index
        logits = reference(torch.tensor(sample.ids)[None].long()).logits[0, sample.positions]
        distribution = torch.distributions.Categorical(logits=logits / torch.tensor(batch.temperatures[index, None]))
        scores[:, index] = torch.stack(
            [distribution.log_prob(torch.tensor(batch.tokens[index])), distribution.entropy()]
        )
    return scores


def assert_scores_are_those_of(output, folder):
    expected = reference_scores(reference_model(folder), contract.BATCH).detach()
    np.testing.assert_allclose(np.stack([output.scores, output.entropies]), expected, atol=1e-4)


def test_scores_are_those_of_transformers_at_each_targets_temperature(trial, model):
    assert isinstance(trial["forward"].scores, np.ndarray)
    for output in (trial["forward"], trial["frozen"], trial["forward_backward"]):
        assert_scores_are_those_of(output, model)


def test_the_loss_is_given_each_target_once_with_its_scores(trial):
    index, scores, entropies = (np.concatenate(column) for column in zip(*trial["loss calls"], strict=True))
    assert sorted(index) == list(range(len(contract.BATCH.tokens)))
    np.testing.assert_allclose(scores, trial["forward"].scores[index], atol=1e-5)
    np.testing.assert_allclose(entropies, trial["forward"].entropies[index], atol=1e-5)


def test_the_first_export_is_the_models_file(trial, model):
    torch.testing.assert_close(as_tensors(trial["exports"][0]), read_weights(model), rtol=0, atol=0)
    assert len({tuple(tensor.name for tensor in exported) for exported in trial["exports"]}) == 1


def test_two_updates_are_those_of_adamw_on_the_summed_and_clipped_gradient(trial, model):
    exports = [as_tensors(exported) for exported in trial["exports"]]
    names = ["model.norm.weight"] if trial["kind"] == "numpy" else list(exports[0])
    masters = [exports[0][name].float() for name in names]
    adam = torch.optim.AdamW(
        masters, contract.LEARNING_RATE, OPTIMIZER["betas"], weight_decay=OPTIMIZER["weight_decay"]
    )
    reference = reference_model(model)
    for before, after, norm in zip(exports[:-1], exports[1:], trial["norms"], strict=True):
        reference.load_state_dict(before, strict=False)
        loss = (reference_scores(reference, contract.BATCH) * torch.tensor(contract.COTANGENTS)).sum()
        gradients = torch.autograd.grad(loss, [reference.get_parameter(name) for name in names])
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = gradient
        expected_norm = torch.nn.utils.clip_grad_norm_(masters, OPTIMIZER["max_grad_norm"])
        assert OPTIMIZER["max_grad_norm"] < norm == pytest.approx(expected_norm.item(), rel=1e-4)
        adam.step()
        differs = [(after[name] != master.bfloat16()).ravel() for name, master in zip(names, masters, strict=True)]
        assert torch.cat(differs).float().mean() < 0.02  # A master may lie on a rounding's edge.


def test_a_model_computes_with_what_it_exports(trial, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "exported")
    safetensors.torch.save_file(as_tensors(trial["exports"][-1]), folder / "model.safetensors", {"format": "pt"})
    assert_scores_are_those_of(trial["trained forward"], folder)
    assert np.abs(trial["trained forward"].scores - trial["forward"].scores).max() > 0.01


def test_a_loaded_checkpoint_goes_on_alike_though_a_gradient_that_is_not_finite_comes_between(trial):
    assert_same_bits(trial["loaded"], trial["exports"][1])
    assert not math.isfinite(trial["skipped norm"])
    assert_same_bits(trial["after the skipped step"], trial["exports"][1])
    assert_same_bits(trial["resumed"], trial["exports"][2])


def test_offloading_changes_no_bit_and_a_checkpoint_is_written_from_the_host(trial):
    assert len(trial["colocated"]) == (trial["kind"] != "numpy")
    for colocated in trial["colocated"]:
        for ours, theirs in zip(colocated["exports"], trial["exports"][1:], strict=True):
            assert_same_bits(ours, theirs)
        assert_same_bits(colocated["resumed"], trial["exports"][2])
        np.testing.assert_array_equal(colocated["frozen"].scores, trial["frozen"].scores)


def test_a_backend_that_cannot_offload_is_not_colocated(model, tmp_path):
    config = config_with_backend(EXAMPLE, model, tmp_path)
    stderr = commands.longrein_here("train", config, "engine.colocate=true", "rollout.max_staleness=0", code=1).stderr
    assert "needs a trainer that can leave its GPUs" in stderr


def test_only_megatron_emulates_cuda_and_it_says_so(trial):
    assert ["CUDA emulated" in warning for warning in trial["warnings"]] == [True] * (trial["kind"] == "megatron")


def test_the_interface_and_the_built_in_configs_import_no_torch(numpy_kind):
    code = "import sys, longrein\nfor kind in sys.argv[1:]: longrein.BackendConfig(backend=kind)\n"
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "fsdp", "megatron", numpy_kind], check=True)


def test_a_backend_has_its_own_options_and_a_setting_that_it_lacks_is_refused(numpy_kind):
    config = load_config({"backend": {"kind": numpy_kind}}, ["backend.eps=0.5"], longrein.BackendConfig)
    assert config.backend.eps == 0.5
    with pytest.raises(ValidationError, match=r'lora needs trainer\.backend = "fsdp" or "megatron"'):
        longrein.BackendConfig(backend=numpy_kind, lora={})
    with pytest.raises(LongreinError, match="runs only Llama"):
        config.check_layout({"model_type": "qwen3"})


def config_with_backend(source, model, folder):
    (folder / "numpy_backend.py").write_text(source)
    config = write_config(folder, model)
    table = tomllib.loads(config.read_text())
    table["trainer"] |= TABLE
    config.write_text(tomli_w.dumps(table))
    return config


@pytest.mark.slow
def test_a_save_that_returns_no_future_is_named(model, tmp_path):
    config = config_with_backend(EXAMPLE.replace("return written", "return"), model, tmp_path)
    stderr = commands.longrein("train", config, "steps=1", code=1).stderr
    assert "must return a `concurrent.futures.Future`" in stderr


@pytest.mark.slow
def test_a_run_trains_and_resumes_with_the_pages_backend(model, tmp_path):
    config = config_with_backend(EXAMPLE, model, tmp_path)
    commands.longrein("train", config, "steps=1")
    commands.longrein("train", config, "steps=2")
    steps = [line for line in commands.read_lines(tmp_path / "run/metrics.jsonl") if "train/updates" in line]
    assert [step["step"] for step in steps] == [1, 2]
    assert steps[0]["train/logprob_gap_max"] < 1e-3 < steps[0]["train/grad_norm"]
    commands.longrein("audit", tmp_path / "run")
