"""Longrein trains the model behind an agent without touching the agent.

The names here are the public Python API. Everything in the subpackages is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longrein.core.errors import Fault, LongreinError
    from longrein.engines.kinds import Engine
    from longrein.gateway.episode_handle import Episode
    from longrein.harnesses.harness import Assignment, Harness, Launch
    from longrein.sandboxes.base import Sandboxes
    from longrein.sandboxes.bundles import Bundle
    from longrein.tasks.task import Attempt, Score, Task, TaskSuite
    from longrein.trainer.algorithms.advantages import Advantage
    from longrein.trainer.algorithms.losses import Loss

__all__ = [
    "Advantage",
    "Assignment",
    "Attempt",
    "Bundle",
    "Engine",
    "Episode",
    "Fault",
    "Harness",
    "Launch",
    "LongreinError",
    "Loss",
    "Sandboxes",
    "Score",
    "Task",
    "TaskSuite",
]

_MODULES = {
    "core.errors": ("Fault", "LongreinError"),
    "engines.kinds": ("Engine",),
    "gateway.episode_handle": ("Episode",),
    "harnesses.harness": ("Assignment", "Harness", "Launch"),
    "sandboxes.base": ("Sandboxes",),
    "sandboxes.bundles": ("Bundle",),
    "tasks.task": ("Attempt", "Score", "Task", "TaskSuite"),
    "trainer.algorithms.advantages": ("Advantage",),
    "trainer.algorithms.losses": ("Loss",),
}


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that no process pays for the parts that it leaves alone."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"longrein.{module}"), name)
    raise AttributeError(f"module 'longrein' has no attribute {name!r}")
