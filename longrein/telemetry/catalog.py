"""Every key of `metrics.jsonl`, declared once. The manual's reference and Prometheus's help texts come from here."""

import re
from dataclasses import dataclass

from longrein.telemetry.metrics import split_key

_EPISODE_METRICS = {
    "reward": "Mean reward",
    "episodes": "How many were scored",
    "turns": "Mean model calls",
    "hit_limit": "The share that a limit on time, memory, disk, turns or context ended",
    "broke_verifier": "The share that got the lowest score because the agent kept the verifier from a verdict",
    "draft_acceptance": "With `engine.draft_tokens`, the mean share of an episode's guessed tokens that were right",
}

SECTIONS: dict[str, dict[str, str]] = {
    "The step's episodes": {
        **{f"train/{key}": meaning for key, meaning in _EPISODE_METRICS.items()},
        "train/episode_tokens": "Mean sampled tokens",
        "train/truncated": "The share with a reply that a limit on tokens cut short",
        "train/branches": "Mean token sequences. 1 if the harness only ever appends",
        "train/groups": "How many groups they form",
        "train/groups_with_signal": "Groups whose rewards were not all equal",
        "train/staleness_max": "The most steps between sampling a token and training on it",
        "train/staleness_mean": "The mean of that, over the tokens",
        "train/dropped_equal": "Groups that dynamic sampling discarded",
        "train/dropped_stale": 'Groups that `on_stale = "drop"` gave up. In online training, rewards that were too old',
        "train/dropped_untrainable": "In online training, rewards with no turn that can be trained",
    },
    "Faults since the last step": {
        "train/faults": "Attempts at an episode that failed, and were not scored",
        "faults/sandbox": "Those whose sandbox did not start, or was lost",
        "faults/harness": "Those whose harness ended before any reply, or whose environment failed",
        "faults/model": "Those in which an engine or a hosted model failed",
        "faults/verifier": "Those whose verifier or judge failed",
        "faults/other": "The rest, such as a lost gateway or worker",
        "engine/restarts": "Engines that were lost",
        "engine/serving": "Engines in service now",
    },
    "Evaluation": {
        **{f"eval/{key}": meaning for key, meaning in _EPISODE_METRICS.items()},
        "eval/reward": "Mean reward over every task. An episode that a fault took counts as the lowest score",
        "eval/reward_scored": "The mean reward without the episodes that faults took",
        "eval/tasks": "How many tasks there are",
        "eval/faults": "Episodes left without a score",
        "eval/fingerprint": "The same for evaluations of the same tasks, verifier code, harness and settings",
        "eval/pass@N": "The chance that N episodes of a task hold one that passes. A fault is no pass",
        "eval/pass@N_low": "The lower end of its 95% interval",
        "eval/pass@N_high": "The upper end of its 95% interval, in which faults count as passes",
        "eval/loss": "Held-out loss, in fine-tuning and reward modelling",
        "eval/accuracy": "In reward modelling, the share of held-out pairs in the right order",
    },
    "The trainer": {
        "train/loss": "Mean over the step's updates",
        "train/accuracy": "In reward modelling, the share of pairs in the right order",
        "train/grad_norm": "Before clipping. Mean over the step's updates",
        "train/learning_rate": "After warm-up and decay",
        "train/updates": "Optimizer updates",
        "train/skipped_updates": "Updates left out for a gradient that was not finite",
        "train/logprob_gap": (
            "Mean difference between the sampler's and the trainer's logprob. At staleness 0 that is numerical noise. "
            "Above it, it includes how far the policy has moved"
        ),
        "train/logprob_gap_max": "The largest such difference",
        "train/entropy": "Like the gap, over the tokens with an advantage, or over all if the loss needs all",
        "train/kl": "To the reference, summed over an episode",
        "train/kl_coefficient": "The weight of that in this step",
        "train/teacher_kl": "To the teacher, for each token",
        "train/masked_share": "Of the tokens, those that a correction dropped",
        "train/sampled_tokens": "The step's targets, in reinforcement learning",
        "train/target_tokens": "The step's targets, in fine-tuning",
        "train/computed_tokens": "The nodes of the gradient's passes",
        "train/tree_tokens": "The nodes of the same tokens, as one tree for each rank's share",
        "train/computed_ratio": "The first of those two over the second",
        "critic/loss": "The value loss",
        "critic/grad_norm": "The critic's, before clipping",
        "critic/skipped_updates": "The critic's updates left out for a gradient that was not finite",
        "experts/load_max": "The busiest expert's load over the mean, averaged over layers",
        "experts/idle_share": "Of the experts, those that no trained token went to",
        "experts/rerouted_share": "Of the routers' choices, those that replay changed",
        "aux_loss/router_balance": "The load-balancing loss, which `train/loss` leaves out",
        "aux_loss/draft": "The draft head's cross-entropy against the policy's distribution, for each token",
        "train/draft_agreement": "The mean chance that the policy samples the draft head's likeliest token",
        "weights/version": "The version that the step published",
        "weights/delta_bytes": "The size of its delta",
        "weights/resyncs": "Deltas that did not reach a host and were sent another way, since the line before",
        "weights/pause_seconds": "An engine's longest pause for an update, since the line before",
    },
    "Seconds of a step": {
        "time/step": "The whole step, without the checkpoint and evaluation after it",
        "time/wait": "The trainer waited for episodes",
        "time/train": "The trainer computed",
        "time/publish": "The trainer was held up by publishing the version before, which is mostly done meanwhile",
        "time/handover": "Colocated engines and the trainer handed their GPUs to each other, in both directions",
        "time/update": "The latest version that reached the engines took so long to, from the end of its step",
        "time/start": "On the first step after each start or resume: the loading, and any evaluation, before it",
        "time/checkpoint": "The loop stood still for a checkpoint, which is then written in the background",
        "time/eval": "The evaluation",
        "throughput/episodes": "Episodes trained, for each second of the step",
        "throughput/sampled_tokens": "Sampled tokens trained, for each second of the step",
        "throughput/trained_tokens": "Tokens computed, for each second of `time/train`",
    },
    "Seconds of an episode, as means over the step's": {
        "time/sandbox": "Starting and setting up its sandbox, which happens ahead of time if it can",
        "time/sandbox_late": "The same, counting only sandboxes that were ready later than a slot was",
        "time/queue": "Waiting for a slot, and for room within the staleness bound",
        "time/generation": "With a model call under way",
        "time/tools": "The rest of the agent's time",
        "time/grading": "Waiting for the verifier",
        "time/cleanup": "Removing its sandbox",
        "time/group_mean": "From a group's start to its last reward",
        "time/group_max": "The longest of those",
        "time/dropped_mean": "How long the groups that were dropped as stale had run",
        "time/dropped_max": "The longest of those",
    },
    "The machine that runs the command, since the line before": {
        "system/cpu_share": "Of all its cores",
        "system/memory_bytes": "In use now, by any process",
        "system/memory_share": "That, as a share of its memory",
        "system/gpuN/busy_share": "Of the time, for GPU N as `nvidia-smi`, `rocm-smi` or `npu-smi` counts them",
        "system/gpuN/memory_share": "The most of that GPU's memory in use",
    },
}
"""The meaning of each key, under the headings of docs/reference/metrics.md."""
METRICS = {key: meaning for section in SECTIONS.values() for key, meaning in section.items()}


@dataclass(frozen=True, kw_only=True)
class DeclaredMetric:
    """The declaration that a key of `metrics.jsonl` matches."""

    pattern: str
    """The key as it is declared, such as `eval/pass@N`."""
    number: str | None
    """The digits that stand for the pattern's N, if it has one."""
    meaning: str


def declared(key: str) -> DeclaredMetric | None:
    """Look a key up in the catalog. A verifier's or a callback's own metric is not there."""
    digits = re.search(r"\d+", key)
    number = digits[0] if digits else None
    pattern = key.replace(number, "N", 1) if number else key
    if pattern not in METRICS:
        return None
    return DeclaredMetric(pattern=pattern, number=number, meaning=METRICS[pattern])


def describe(key: str) -> str | None:
    """Return what a key means, also if it is one policy's or one source's, or None if it is not declared."""
    _, plain_key = split_key(key)
    metric = declared(plain_key)
    return metric.meaning if metric else None
