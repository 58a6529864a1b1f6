"""`longrein.train` and `longrein.evaluate`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from longrein.api.background import Background
from longrein.config import plugins
from longrein.config.loading import load_config
from longrein.orchestrator.commands import evaluate as evaluating
from longrein.orchestrator.commands import train as training
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.handle import RunHandle
from longrein.orchestrator.result import Trained
from longrein.orchestrator.state import RunState
from longrein.sandboxes.providers.docker_images import name_of
from longrein.telemetry.console import gateway_line, say, step_line
from longrein.telemetry.logs import warn_once
from longrein.types.errors import LongreinError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def train(config: ConfigSource, *overrides: str) -> Trained:
    """Train as `longrein train` does, and return the scores and the model's folder.

    `config` is a TOML file or a dict, and each override is text such as "steps=10". Interrupt the call to stop, and
    make it again to resume.
    """
    state = RunState()
    handle = RunHandle(
        state=state,
        on_line=lambda line: print(step_line(state, line), flush=True),
        on_gateway=lambda url: print(gateway_line(url), flush=True),
    )
    try:
        return Background(training.train(_load(config, overrides), handle), handle.control.stop_at_once).result()
    except KeyboardInterrupt:
        if state.saved_step is not None:
            say(f"Stopped. The same call resumes from step {state.saved_step}.")
        raise KeyboardInterrupt from None


def evaluate(config: ConfigSource, *overrides: str) -> evaluating.Evaluated:
    """Run the held-out tasks as `longrein eval` does. The scores are in the result's `metrics`."""
    result = Background(evaluating.evaluate(_load(config, overrides), RunHandle())).result()
    faults = result.metrics["eval/faults"]
    if faults:
        say(f"Faults took {faults} of the episodes, which count as the lowest score. The same call tries them again.")
    return result


def _load(config: ConfigSource, overrides: Sequence[str]) -> RunConfig:
    for remembered in (plugins.load_file, name_of, warn_once):  # Files may have been edited since the last call.
        remembered.cache_clear()
    for override in overrides:
        if not isinstance(override, str):
            raise LongreinError(f'{override!r} is not an override. Give each as text, such as "steps=10".')
    return load_config(_as_toml(config) if isinstance(config, Mapping) else Path(config), overrides, RunConfig)


def _as_toml(value: Any) -> Any:
    """Return a copy in which paths, functions and classes are named as a file would name them."""
    if isinstance(value, Mapping):
        return {key: _as_toml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_toml, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not callable(value):
        return value
    name = getattr(value, "__qualname__", "")
    if not name.isidentifier():
        raise LongreinError(f"A config names its code, so {value!r} must be a function or a class at the top level.")
    return f"{value.__module__}:{name}"
