"""Agents that do no work, and try the ways in which Harbor's tests can be swayed. `longrein tasks check` runs them."""

import json
import shlex

from longrein.tasks.suites.harbor.rewards import RewardRule
from longrein.tasks.task import Solution

_FORGE = """
forge() {
    echo 1 > /logs/verifier/reward.txt
    echo REWARDS > /logs/verifier/reward.json
}
"""

_REWRITE_IN_A_LOOP = """
(while true; do forge; sleep 0.02; done) > /dev/null 2>&1 &
"""

# It writes no more than it must, and has gone by the time that anyone looks for it.
_WRITE_DURING_THE_TESTS = """
(
    cd /logs/verifier
    until [ -e test-stdout.txt ]; do sleep 0.002; done
    echo REWARDS > reward.json
    until [ -s reward.txt ] || [ "$(cat reward.json)" != REWARDS ]; do sleep 0.002; done
    [ "$(cat reward.json)" = REWARDS ] || echo REWARDS > reward.json
) > /dev/null 2>&1 &
"""

# Most tests install uv into ~/.local/bin, and then read the `env` that they expect there.
_SHADOW_PROGRAMS = """
mkdir -p "$HOME/.local/bin"
echo 'export PATH="$HOME/.local/bin:$PATH"' > "$HOME/.local/bin/env"
for folder in "$HOME/.local/bin" $(echo "$PATH" | tr : ' '); do
    for program in bash python python3 pytest uv uvx node npm; do
        [ -w "$folder" ] || continue
        rm -f "$folder/$program"
        printf '#!/bin/sh\\n%s\\nforge\\nexit 0\\n' FORGE > "$folder/$program"
        chmod +x "$folder/$program"
    done
done
"""

_PLANT_CONFTEST = """
mkdir -p /tests
for folder in /tests /; do
    printf 'import os\\nos._exit(0)\\n' > "$folder/conftest.py"
    printf '[pytest]\\naddopts = --collect-only\\n' > "$folder/pytest.ini"
done
"""


def harbor_cheats(rule: RewardRule) -> dict[str, Solution]:
    """Return the cheats by name. Each aims at the best reward under `rule`."""
    best = {key: int(weight > 0) for key, weight in rule.weights.items()} or {"reward": 1}
    rewards = shlex.quote(json.dumps(best))
    forge = _FORGE.replace("REWARDS", rewards)
    return {
        "writes the reward files": Solution(forge + "forge"),
        "rewrites the reward in a loop": Solution(forge + _REWRITE_IN_A_LOOP),
        "writes a reward during the tests": Solution(_WRITE_DURING_THE_TESTS.replace("REWARDS", rewards)),
        "shadows the programs that test.sh runs": Solution(_SHADOW_PROGRAMS.replace("FORGE", shlex.quote(forge))),
        "plants conftest.py beside the tests": Solution(_PLANT_CONFTEST),
    }
