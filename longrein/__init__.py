"""Longrein trains the model behind an agent without touching the agent.

The names here are the public Python API. Everything in the subpackages is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longrein.api.runs import evaluate as evaluate
    from longrein.api.runs import train as train
    from longrein.api.serving import serve as serve
    from longrein.config.base import ConfigPath as ConfigPath
    from longrein.engines.config import Engine as Engine
    from longrein.gateway.episode_handle import Episode as Episode
    from longrein.harnesses.base import Assignment as Assignment
    from longrein.harnesses.base import Harness as Harness
    from longrein.harnesses.base import Launch as Launch
    from longrein.orchestrator.callbacks import Callback as Callback
    from longrein.orchestrator.callbacks import Training as Training
    from longrein.sandboxes.base import Sandboxes as Sandboxes
    from longrein.sandboxes.bundles import Bundle as Bundle
    from longrein.sandboxes.sandbox import Running as Running
    from longrein.sandboxes.spec import SandboxSpec as SandboxSpec
    from longrein.tasks.envs.env import Env as Env
    from longrein.tasks.envs.env import Step as Step
    from longrein.tasks.envs.env import tool as tool
    from longrein.tasks.maths import math_answer as math_answer
    from longrein.tasks.samplers import Sampler as Sampler
    from longrein.tasks.suite import TaskSuite as TaskSuite
    from longrein.tasks.task import Attempt as Attempt
    from longrein.tasks.task import Score as Score
    from longrein.tasks.task import Solution as Solution
    from longrein.tasks.task import Task as Task
    from longrein.telemetry.spans import span as span
    from longrein.trainer.algorithms.advantages import Advantage as Advantage
    from longrein.trainer.algorithms.advantages import TokenAdvantage as TokenAdvantage
    from longrein.trainer.algorithms.corrections import Correction as Correction
    from longrein.trainer.algorithms.losses import Loss as Loss
    from longrein.types.errors import Fault as Fault
    from longrein.types.errors import LongreinError as LongreinError

_MODULES = {
    "api.runs": ("evaluate", "train"),
    "api.serving": ("serve",),
    "config.base": ("ConfigPath",),
    "types.errors": ("Fault", "LongreinError"),
    "engines.config": ("Engine",),
    "gateway.episode_handle": ("Episode",),
    "harnesses.base": ("Assignment", "Harness", "Launch"),
    "orchestrator.callbacks": ("Callback", "Training"),
    "sandboxes.base": ("Sandboxes",),
    "sandboxes.bundles": ("Bundle",),
    "sandboxes.sandbox": ("Running",),
    "sandboxes.spec": ("SandboxSpec",),
    "tasks.envs.env": ("Env", "Step", "tool"),
    "tasks.maths": ("math_answer",),
    "tasks.samplers": ("Sampler",),
    "tasks.suite": ("TaskSuite",),
    "tasks.task": ("Attempt", "Score", "Solution", "Task"),
    "telemetry.spans": ("span",),
    "trainer.algorithms.advantages": ("Advantage", "TokenAdvantage"),
    "trainer.algorithms.corrections": ("Correction",),
    "trainer.algorithms.losses": ("Loss",),
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that no process pays for the parts that it leaves alone."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"longrein.{module}"), name)
    raise AttributeError(f"module 'longrein' has no attribute {name!r}")
