"""How much training on the tree saves when a harness rewrites its history, against one sequence for each branch."""

import tempfile

import numpy as np

from benchmarks.support.models import apart
from benchmarks.support.report import Report
from benchmarks.support.rollouts import (
    OBSERVED_TOKENS,
    PROMPT_TOKENS,
    ROLLOUTS,
    SAMPLED_TOKENS,
    TURN_TOKENS,
    TURNS,
    batch_of,
    median_seconds,
    model_to_time,
    rollouts,
    tree_and_plain_models,
)
from longrein.trainer.batch import Batch, Sample

BRANCHES = 2
TURNS_IN_A_BRANCH = 5
REASONING_TOKENS = 20
"""How many of a reply's tokens are reasoning. The rest are its command."""


def time_compacted_history(folder):
    """Time the whole group as a tree, and the branches of one of its rollouts as a sequence each.

    Half way through, the harness drops the turns so far and goes on from the prompt.
    """
    tree, plain = tree_and_plain_models(folder)
    branches = rollouts(ROLLOUTS * BRANCHES, TURNS_IN_A_BRANCH)
    turns = range(TURNS_IN_A_BRANCH)
    one_rollout = [batch_of([branch], turns) for branch in branches[:BRANCHES]]
    return median_seconds({"tree": (tree, [batch_of(branches, turns)]), "branches": (plain, one_rollout)})


def calls_without_earlier_reasoning(ids):
    """Return each of a rollout's calls as a sequence, in which earlier replies have lost their reasoning."""
    history = ids[:PROMPT_TOKENS]
    calls = []
    for turn in ids[PROMPT_TOKENS:].reshape(TURNS, TURN_TOKENS):
        calls.append(np.concatenate([history, turn]))
        history = np.concatenate([history, turn[:OBSERVED_TOKENS], turn[OBSERVED_TOKENS + REASONING_TOKENS :]])
    return calls


def batch_of_last_replies(calls):
    """Return a batch that trains on the reply with which each call ends."""
    indices = np.arange(len(calls) * SAMPLED_TOKENS).reshape(len(calls), -1)
    samples = [
        Sample(ids=ids[:-1], positions=np.arange(len(ids))[-SAMPLED_TOKENS:] - 1, target_index=index)
        for ids, index in zip(calls, indices, strict=True)
    ]
    tokens = np.concatenate([ids[-SAMPLED_TOKENS:] for ids in calls]).astype(np.int64)
    return Batch(samples=samples, tokens=tokens, temperatures=np.ones(len(tokens), np.float32))


def time_dropped_reasoning(folder):
    """Time the same where every turn is a branch, as under a chat template that drops earlier reasoning."""
    tree, plain = tree_and_plain_models(folder)
    episodes = [calls_without_earlier_reasoning(ids) for ids in rollouts(ROLLOUTS)]
    group = batch_of_last_replies([call for calls in episodes for call in calls])
    one_rollout = [batch_of_last_replies([call]) for call in episodes[0]]
    return median_seconds({"tree": (tree, [group]), "branches": (plain, one_rollout)})


def report_speed(report, case, seconds, target):
    by_branch = ROLLOUTS * seconds["branches"]
    report.note(f"Seconds {case}: {seconds['tree']:.3g} as a tree and {by_branch:.3g} by branch.")
    report.at_least(f"{case}: speed over one sequence for each branch", by_branch / seconds["tree"], target)


def main():
    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        folder = model_to_time(scratch)
        # The token counts alone give 3.6. The training benchmark asks for three quarters of what its counts give.
        report_speed(report, "with two branches", apart(time_compacted_history, folder), 2.7)
        # Here they give 15.4.
        report_speed(report, "with a branch for each turn", apart(time_dropped_reasoning, folder), 10)
    report.finish()


if __name__ == "__main__":
    main()
