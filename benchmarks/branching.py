"""How much training on the tree saves when a harness compacts its context, against one sequence for each branch."""

import tempfile

from benchmarks.support.models import apart
from benchmarks.support.report import Report
from benchmarks.support.rollouts import (
    ROLLOUTS,
    batch_of,
    median_seconds,
    model_to_time,
    rollouts,
    tree_and_plain_models,
)

BRANCHES = 2
TURNS_IN_A_BRANCH = 5


def time_tree_and_baseline(folder):
    """Time the whole group as a tree, and the branches of one of its rollouts as a sequence each.

    Half way through, the harness drops the turns so far and goes on from the prompt.
    """
    tree, plain = tree_and_plain_models(folder)
    branches = rollouts(ROLLOUTS * BRANCHES, TURNS_IN_A_BRANCH)
    turns = range(TURNS_IN_A_BRANCH)
    one_rollout = [batch_of([branch], turns) for branch in branches[:BRANCHES]]
    return median_seconds({"tree": (tree, [batch_of(branches, turns)]), "branches": (plain, one_rollout)})


def main():
    report = Report(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        seconds = apart(time_tree_and_baseline, model_to_time(scratch))
    by_branch = ROLLOUTS * seconds["branches"]
    report.note(f"Seconds: {seconds['tree']:.3g} as a tree and {by_branch:.3g} by branch.")
    # The token counts alone give 3.6. The training benchmark asks for three quarters of what its counts give.
    report.at_least("speed of the tree over one sequence for each branch", by_branch / seconds["tree"], 2.7)
    report.finish()


if __name__ == "__main__":
    main()
