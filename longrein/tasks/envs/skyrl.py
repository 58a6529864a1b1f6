"""A skyrl-gym environment, unchanged, as an `Env`."""

import copy
from numbers import Real
from typing import Any

from longrein.tasks.envs.env import Observation, Step
from longrein.telemetry.logs import warn_once
from longrein.types.errors import LongreinError, suggest


def check_registered(name: str) -> None:
    """Raise `LongreinError` unless skyrl-gym has an environment of this name."""
    from skyrl_gym.envs.registration import registry

    if name not in registry:
        hint = "One of your own is registered by a module in `imports`."
        raise LongreinError(f"skyrl-gym has no environment {name!r}. {suggest(name, list(registry))} {hint}")


class SkyrlEnv:
    """A skyrl-gym environment for one row. It gets copies of the row, which it may change."""

    def __init__(self, name: str, config: dict[str, Any], prompt: list[dict[str, Any]], extras: dict[str, Any]) -> None:
        import skyrl_gym
        from omegaconf import DictConfig

        self._env = skyrl_gym.make(name, env_config=DictConfig(config), extras=copy.deepcopy(extras))
        self._prompt = copy.deepcopy(prompt)

    def reset(self) -> Observation:
        """Return the opening messages."""
        return list(self._env.init(self._prompt)[0])

    def step(self, text: str) -> Step:
        """Pass the model's text on, and keep the metrics that are numbers."""
        result = self._env.step(text)
        if result.get("postprocessed_action") not in (None, text):
            warn_once("An environment rewrites the model's text. The model goes on from what it really said.")
        metrics = {name: float(value) for name, value in self._env.get_metrics().items() if isinstance(value, Real)}
        return Step(list(result["observations"]), reward=result["reward"], done=result["done"], metrics=metrics)

    def close(self) -> None:
        """Close the environment."""
        self._env.close()
