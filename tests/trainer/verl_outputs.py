"""Prints a small step and what verl makes of it, which verl_outputs.json records. It needs verl, and not Longrein."""

import json

import numpy as np
import torch
from omegaconf import OmegaConf
from verl.trainer.ppo import core_algos as verl
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

torch.manual_seed(0)
GROUPS = np.array([0, 0, 0, 1, 1, 2, 2, 2, 2])
# Rows have uneven lengths, and tool output in the middle.
mask = ((torch.rand(9, 12) < 0.7) & (torch.arange(12) < torch.randint(4, 13, [9, 1]))).double()
mask[:, 0] = 1


def random(scale):
    return torch.randn(9, 12, dtype=torch.float64).mul(scale).round(decimals=3)


anchors = -random(1.5).abs() - 0.05
inputs = {"anchors": anchors, "rewards": random(1) * mask, "values": random(0.5), "advantages": random(1.5)}
inputs |= {name: (anchors + random(0.7)).clamp(max=-0.01) for name in ("logprobs", "references", "sampler")}
inputs |= {"new_values": random(1), "returns": random(1)}
rewards = inputs["rewards"]
advantages = inputs["advantages"]


def flat(values):
    return [float(f"{value:.9g}") for value in values[mask > 0].tolist()]


def gradient(function, of="logprobs"):
    leaf = inputs[of].clone().requires_grad_()
    function(leaf).backward()
    return flat(leaf.grad)


def loss(name, mode="token-mean", low=0.2, high=0.2, dual=1e9, **more):
    clips = {"clip_ratio": low, "clip_ratio_low": low, "clip_ratio_high": high, "clip_ratio_c": dual}
    config = OmegaConf.create(clips | {"global_batch_info": {}, "tau_pos": 1.0, "tau_neg": 1.05, "policy_loss": more})
    verl.ActorConfig = type(config)  # Its losses assert on the class of their config.
    return gradient(lambda now: verl.get_policy_loss_fn(name)(anchors, now, advantages, mask, mode, config)[0])


def reduction(mode, **more):
    return gradient(lambda losses: verl.agg_loss(losses, mask, mode, **more))


def correction(**settings):
    weights, kept, _ = compute_rollout_correction_and_rejection_mask(anchors, inputs["sampler"], mask, **settings)
    return flat(kept if weights is None else weights.batch["rollout_is_weights"])


gae, returns = verl.compute_gae_advantage_return(rewards, inputs["values"], mask, 0.9, 0.8)
controller = verl.AdaptiveKLController(0.05, 0.1, 100)
cov = {"clip_cov_ratio": 1.0, "clip_cov_lb": 1.0, "clip_cov_ub": 5.0}
outputs = {
    "version": __import__("verl").__version__,
    "inputs": {name: flat(values) for name, values in inputs.items()},
    "lengths": mask.sum(1).long().tolist(),
    "groups": GROUPS.tolist(),
    "advantages": {
        "grpo": flat(verl.compute_grpo_outcome_advantage(rewards, mask, GROUPS)[0]),
        "group-mean": flat(verl.compute_grpo_outcome_advantage(rewards, mask, GROUPS, 1e-6, False)[0]),
        "rloo": flat(verl.compute_rloo_outcome_advantage(rewards, mask, GROUPS)[0]),
        "reinforce++": flat(
            verl.compute_reinforce_plus_plus_outcome_advantage(rewards, mask, OmegaConf.create({"gamma": 0.9}))[0]
        ),
        "reinforce++-baseline": flat(
            verl.compute_reinforce_plus_plus_baseline_outcome_advantage(rewards, mask, GROUPS)[0]
        ),
        "gae": flat(gae),
    },
    "returns": flat(returns),
    "losses": {
        "ppo": loss("vanilla"),
        "clip-higher and dual clip": loss("vanilla", high=0.28, dual=1.5),
        "gspo": loss("gspo", "seq-mean-token-mean", 0.1, 0.15),
        "cispo": loss("cispo", low=0.5, high=1.0),
        "sapo": loss("sapo", "seq-mean-token-mean"),
        "dppo": loss("dppo_tv"),
        "dppo by kl": loss("dppo_kl", low=0.05, high=0.05),
        "clip-cov": loss("clip_cov", **cov),  # It takes every eligible token, so that no random draw matters.
        "kl-cov": loss("kl_cov", kl_cov_ratio=0.1, ppo_kl_coef=1.0),
    },
    "value": gradient(
        lambda now: verl.compute_value_loss(now, inputs["returns"], inputs["values"], mask, 0.5)[0], "new_values"
    ),
    "reductions": {
        "token-mean": reduction("token-mean"),
        "sequence-mean": reduction("seq-mean-token-mean"),
        "constant-length": reduction("seq-mean-token-sum-norm", loss_scale_factor=20),
    },
    "kl": {
        name: [
            flat(verl.kl_penalty(inputs["logprobs"], inputs["references"], name)),
            gradient(lambda now, name=name: verl.kl_penalty(now, inputs["references"], name).sum()),
        ]
        for name in ("k1", "k2", "k3")
    },
    "adaptive": [controller.update(kl, 9) or controller.value for kl in (0.11, 3.0, 0.0)],
    "corrections": {
        "token": correction(rollout_is="token", rollout_is_threshold=2.0),
        "sequence": correction(rollout_is="sequence", rollout_is_threshold=5.0),
        "icepop": correction(rollout_is="token", rollout_is_threshold="0.5_5.0"),
        "sequence-mask": correction(rollout_rs="seq_sum_k1", rollout_rs_threshold="0.5_2.0"),
        "geometric-mask": correction(rollout_rs="seq_mean_k1", rollout_rs_threshold="0.8_1.25"),
    },
}
print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in outputs.items()) + "\n}")
