"""Where a run's time goes, and which stage limits it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Bottleneck = Literal[
    "sandboxes", "engine", "tools", "verifier", "trainer", "publishing", "checkpoints", "evaluation", "weights",
    "agents", "episodes",
]  # fmt: skip
"""A stage that can limit a run. "agents" run elsewhere, in online training. "episodes" means rollout as a whole, for
a run that has no finer record."""

STEP_PARTS = {
    "time/wait": "waiting for episodes",
    "time/train": "training",
    "time/publish": "publishing weights",
    "time/handover": "handing over shared GPUs",
    "time/checkpoint": "checkpoints",
    "time/eval": "evaluation",
}
"""The metrics into which a step's time is divided, with their labels."""
EPISODE_PARTS = {
    "time/sandbox_late": "waiting for its sandbox",
    "time/generation": "generation",
    "time/tools": "tools and the harness",
    "time/grading": "grading",
    "time/cleanup": "removing its sandbox",
}
"""The metrics into which an episode's time is divided, with their labels."""


@dataclass(frozen=True, kw_only=True)
class RunProfile:
    """The mean metrics of some steps, with the config that gave them. Indexing gives a mean, or 0 if there is none."""

    means: Mapping[str, float]
    """The mean of each metric. Seconds that only some steps take are spread over all."""
    config: Mapping[str, Any]
    """The run's stored config. With several policies, `trainer` and `engine` are those of one policy."""
    policy_prefix: str = ""
    """What an override of that policy's `trainer` or `engine` starts with, such as "policies.lead."."""

    def __getitem__(self, key: str) -> float:
        return self.means.get(key, 0.0)

    @property
    def trains(self) -> bool:
        """Whether the metrics are of training steps, and not of an evaluation alone."""
        return "time/step" in self.means

    @property
    def eval_every(self) -> int:
        """The number of steps between evaluations, or 0 if the run evaluates only at its ends."""
        return int(self.config.get("eval", {}).get("every", 0))

    @property
    def bottleneck(self) -> Bottleneck:
        """The stage that takes most of a step. If that is the wait for episodes, it is the slowest of rollout."""
        seconds: dict[Bottleneck, float] = {
            "trainer": self["time/train"],
            "publishing": self["time/publish"],
            "checkpoints": self["time/checkpoint"],
            # A run evaluates at its end whatever is set, and that does not hold its steps up.
            "evaluation": self["time/eval"] if self.eval_every else 0,
        }
        slowest = max(seconds, key=lambda stage: seconds[stage])
        if self.trains and self["time/wait"] <= seconds[slowest]:
            return slowest
        return self.rollout_bottleneck

    @property
    def rollout_bottleneck(self) -> Bottleneck:
        """The slowest stage of rollout."""
        if "online" in self.config and self.trains:
            return "agents"
        seconds: dict[Bottleneck, float] = {
            "episodes": 0,
            "sandboxes": self["time/sandbox_late"] + self["time/cleanup"],
            "engine": self["time/generation"],
            "tools": self["time/tools"],
            "verifier": self["time/grading"],
            "weights": self["time/update"],
        }
        return max(seconds, key=lambda stage: seconds[stage])
