"""Every preset learns, through the whole loop."""

import json
import os
from importlib.metadata import entry_points

import pytest

from longrein.config.plugins import find
from tests.support import toy
from tests.support.commands import REPOSITORY, longrein, read_lines

GAIN = 0.15
QUICKSTART = {
    "grpo": "trainer.preset=grpo",
    "dapo": "trainer.preset=dapo trainer.max_length=64 trainer.overlong.buffer=16 steps=6",
    "ppo": "trainer.preset=ppo trainer.advantage.lam=0.95 trainer.critic.learning_rate=1e-4",
    "lora": "trainer.lora.rank=16 trainer.learning_rate=4e-4",
}


def learn(config, run, *settings):
    """Held-out success before and after, and the training reward of each step."""
    longrein("train", config, f"run_dir={run}", *settings)
    first, *steps = read_lines(run / "metrics.jsonl")
    return first["eval/reward"], steps[-1]["eval/reward"], [line["train/reward"] for line in steps]


@pytest.mark.real(area="algorithms")
@pytest.mark.parametrize("name", QUICKSTART)
def test_the_quickstart_learns_with(name, smol, tmp_path):
    before, after, _ = learn(REPOSITORY / "examples/quickstart.toml", tmp_path, *QUICKSTART[name].split())
    assert after - before >= GAIN
    longrein("audit", tmp_path, "--sample", 16)


def teacher_kl_ratio(run):
    """The KL from the teacher in the last four steps, over that in the first four."""
    kls = [line["train/teacher_kl"] for line in read_lines(run / "metrics.jsonl")[1:]]
    return sum(kls[-4:]) / sum(kls[:4])


@pytest.fixture(scope="module")
def teacher(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    learn(toy.write_config(folder, tiny_model), folder / "run")
    return folder / "run/model"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(entry_points(group="longrein.presets").names - QUICKSTART.keys()))
def test_a_toy_task_is_learned_and_is_not_with_the_advantages_negated(name, tiny_model, tmp_path, request):
    config = toy.write_config(tmp_path, tiny_model)
    settings = [f"trainer.preset={name}"]
    if name == "distill":
        settings.append(f"trainer.teacher.model={request.getfixturevalue('teacher')}")
    loss = find("longrein.presets", name).get("loss", {"kind": "dppo"})
    negated = [f"trainer.loss.{key}={value}" for key, value in loss.items()]
    negated.append(f"trainer.loss.kind={toy.__file__}:negated_{loss['kind']}")
    right = learn(config, tmp_path / "right", *settings)
    wrong = learn(config, tmp_path / "wrong", *settings, *negated)
    assert right[1] - right[0] >= GAIN
    assert sum(wrong[2][-4:]) < sum(right[2][-4:]) / 2
    if name == "distill":
        # Negated, it moves to any token that the teacher shuns, and the likeliest of those may earn the reward.
        assert teacher_kl_ratio(tmp_path / "right") < 0.5
        learn(config, tmp_path / "wrong", *settings, *negated, "steps=35")  # It leaves more slowly than it comes.
        assert teacher_kl_ratio(tmp_path / "wrong") > 1.5
    else:
        assert wrong[1] - wrong[0] < GAIN


@pytest.mark.real(area="algorithms")
def test_lora_learns_on_sglang(tiny_model, sglang_env, offline, tmp_path):
    offline()
    engine = 'engine={kind="sglang", args=["--lora-backend", "torch_native"], env={CPU_NO_PINNING="1"}}'
    settings = [engine, "trainer.lora.rank=16", "steps=40"]  # As on vLLM. A higher rate learns only by luck.
    longrein("train", toy.write_config(tmp_path, tiny_model), *settings, env=os.environ | sglang_env)
    first, *steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert steps[-1]["eval/reward"] - first["eval/reward"] >= GAIN and not any(s["train/faults"] for s in steps)
    audit = json.loads(longrein("audit", tmp_path / "run", "--json").stdout)
    assert audit["max_logprob_difference"] < 1e-3 and len(audit["rescored_versions"]) > 10


@pytest.mark.real(area="algorithms")
@pytest.mark.parametrize("command", ["sft", "reward"])
def test_the_offline_examples_learn(command, smol, tmp_path):
    config = REPOSITORY / f"examples/offline/{command}.toml"
    print(result := json.loads(longrein(command, config, f"run_dir={tmp_path}", "--json").stdout))
    assert result["after"] < result["before"] / 2 if command == "sft" else result["after"] >= 0.8
