"""Published recipes, each as the keys of `[trainer]` that it sets."""

from typing import Any

Preset = dict[str, Any]

_GRPO: Preset = {"advantage": {"kind": "grpo"}, "loss": {"kind": "ppo"}}
_KL_IN_REWARD: Preset = {"loss": {"kind": "ppo"}, "kl": {"estimator": "k1", "place": "reward"}}

GRPO: Preset = _GRPO | {"reduction": "sequence-mean", "kl": {}}
DR_GRPO: Preset = {"loss": {"kind": "ppo"}, "reduction": "constant-length"}
DAPO: Preset = _GRPO | {
    "loss": {"kind": "ppo", "clip_high": 0.28, "dual_clip": 10.0},
    "dynamic_sampling": 30,
    "overlong": {"buffer": 4096},
}
RLOO: Preset = _KL_IN_REWARD | {"advantage": {"kind": "rloo"}}
REINFORCE: Preset = _KL_IN_REWARD | {"advantage": {"kind": "reinforce++"}}
REINFORCE_BASELINE: Preset = {
    "advantage": {"kind": "reinforce++-baseline"},
    "loss": {"kind": "ppo"},
    "kl": {"estimator": "k2"},
}
PPO: Preset = _KL_IN_REWARD | {"advantage": {"kind": "gae"}}
DECOUPLED_PPO: Preset = _GRPO | {
    "loss": {"kind": "ppo", "clip_low": 0.4, "clip_high": 0.4},
    "anchor": "trainer",
    "corrections": [{"kind": "icepop", "low": 0.0, "high": 5.0}],
    "minibatches": 4,
}
GSPO: Preset = _GRPO | {"loss": {"kind": "gspo"}, "reduction": "sequence-mean", "anchor": "trainer", "minibatches": 4}
CISPO: Preset = _GRPO | {"loss": {"kind": "cispo"}}
SAPO: Preset = _GRPO | {"loss": {"kind": "sapo"}, "reduction": "sequence-mean"}
DPPO: Preset = {}
CLIP_COV: Preset = _GRPO | {"loss": {"kind": "clip-cov"}}
KL_COV: Preset = _GRPO | {"loss": {"kind": "kl-cov"}}
ICEPOP: Preset = _GRPO | {"anchor": "trainer", "corrections": [{"kind": "icepop"}]}
DISTILL: Preset = {"advantage": {"kind": "zero"}, "loss": {"kind": "ppo"}, "teacher": {}}
