"""Advantages and gradients, against the recorded outputs of verl's `core_algos`."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from longrein.trainer.algorithms.advantages import GAE, Rewards, TokenAdvantage
from longrein.trainer.algorithms.corrections import Correction
from longrein.trainer.algorithms.losses import Loss, value_loss
from longrein.trainer.algorithms.penalties import KL
from longrein.trainer.algorithms.reductions import loss_weights
from longrein.trainer.targets import LossInputs, sums_by
from tests.support.materials import cached

RECORD = Path(__file__).with_name("verl_outputs.json")
VERL = json.loads(RECORD.read_text())
GIVEN = {name: torch.tensor(values, dtype=torch.float64) for name, values in VERL["inputs"].items()}
EPISODES = torch.arange(len(VERL["lengths"])).repeat_interleave(torch.tensor(VERL["lengths"]))
GROUPS = VERL["groups"]
REWARDS = Rewards(
    GIVEN["rewards"], sums_by(EPISODES, GIVEN["rewards"]), torch.tensor(GROUPS), EPISODES, EPISODES * 0, GIVEN["values"]
)
TARGETS = LossInputs(
    EPISODES, EPISODES, EPISODES, **{k: GIVEN[k] for k in ("anchors", "advantages", "values", "returns")}
)
LOSSES = {
    "clip-higher and dual clip": {"kind": "ppo", "clip_high": 0.28, "dual_clip": 1.5},
    "gspo": {"clip_low": 0.1, "clip_high": 0.15},
    "cispo": {"low": 0.5, "high": 2},
    "dppo by kl": {"kind": "dppo", "divergence": "kl"},
    "clip-cov": {"share": 1},
    "kl-cov": {"share": 0.1},
}


def assert_agrees(ours, theirs):
    assert len(set(theirs)) > 1 or theirs[0] != 0
    assert ours.double().tolist() == pytest.approx(theirs, rel=1e-5, abs=1e-7)


def weights(reduction):
    return loss_weights(reduction, EPISODES, REWARDS.groups[EPISODES], 20)


def gradient(function, at):
    return torch.func.grad(lambda leaf: function(leaf).sum())(at)


@pytest.mark.parametrize("kind", VERL["advantages"])
def test_an_advantage_is_verls(kind):
    table = {"kind": kind} | {"gae": {"gamma": 0.9, "lam": 0.8}, "reinforce++": {"gamma": 0.9}}.get(kind, {})
    assert_agrees(TokenAdvantage.model_validate(table).per_token(REWARDS), VERL["advantages"][kind])


def test_the_critics_returns_and_gradient_are_verls():
    assert_agrees(GAE(gamma=0.9, lam=0.8).returns(REWARDS), VERL["returns"])
    ours = gradient(lambda values: value_loss(values, TARGETS, 0.5) * weights("token-mean"), GIVEN["new_values"])
    assert_agrees(ours, VERL["value"])


@pytest.mark.parametrize("name", VERL["losses"])
def test_a_losss_gradient_is_verls(name):
    loss = Loss.model_validate({"kind": name} | LOSSES.get(name, {}))
    now = GIVEN["logprobs"]
    targets = replace(TARGETS, marks=loss.survey(now, TARGETS)) if loss.surveys else TARGETS
    shares = weights("sequence-mean" if name in ("gspo", "sapo") else "token-mean")
    assert_agrees(gradient(lambda logprobs: loss(logprobs, targets) * shares, now), VERL["losses"][name])
    assert name == "ppo" or VERL["losses"][name] != VERL["losses"]["ppo"]


@pytest.mark.parametrize("reduction", VERL["reductions"])
def test_a_reduction_is_verls(reduction):
    assert_agrees(weights(reduction), VERL["reductions"][reduction])


@pytest.mark.parametrize("estimator", VERL["kl"])
def test_a_kl_estimate_and_its_gradient_are_verls(estimator):
    kl = KL(estimator=estimator, place="reward")
    (values, slopes) = VERL["kl"][estimator]
    assert_agrees(kl(GIVEN["logprobs"], GIVEN["references"]), values)
    assert_agrees(gradient(lambda logprobs: kl(logprobs, GIVEN["references"]), GIVEN["logprobs"]), slopes)


def test_the_adaptive_coefficient_is_verls():
    kl = KL(target=0.1, horizon=100)
    coefficient = 0.05
    assert [coefficient := kl.adapted(coefficient, each, 9) for each in (0.11, 3, 0)] == pytest.approx(VERL["adaptive"])


@pytest.mark.parametrize("kind", VERL["corrections"])
def test_a_correction_is_verls(kind):
    correction = Correction.model_validate({"kind": kind} | ({"low": 0.8, "high": 1.25} if "geo" in kind else {}))
    assert len(set(VERL["corrections"][kind])) > 1
    assert_agrees(correction(GIVEN["anchors"] - GIVEN["sampler"], TARGETS), VERL["corrections"][kind])


@pytest.mark.real(area="algorithms")
def test_the_record_is_what_verl_gives(offline):
    # What importing those two modules needs, beyond what is installed here.
    packages = [f"verl=={VERL['version']}", "ray", "msgpack", "tensordict==0.10.0", "cloudpickle", "pyvers"]
    packages += ["omegaconf", "antlr4-python3-runtime==4.9.3", "codetiming"]

    def build(folder):
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, *packages], check=True)

    env = os.environ | {"PYTHONPATH": str(cached("verl", packages, build))}
    offline()
    printed = subprocess.run(
        [sys.executable, "-P", RECORD.with_suffix(".py")], env=env, stdout=subprocess.PIPE, text=True
    )
    assert printed.stdout == RECORD.read_text()
