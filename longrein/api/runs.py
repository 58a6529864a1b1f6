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

Source = str | os.PathLike[str] | Mapping[str, Any]


def train(config: Source, *overrides: str) -> Trained:
    """As `longrein train`, with a TOML file or a dict. Interrupt it to stop, and call it again to resume."""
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


def evaluate(config: Source, *overrides: str) -> evaluating.Evaluated:
    """As `longrein eval`. The scores are in the result's `metrics`."""
    result = Background(evaluating.evaluate(_load(config, overrides), RunHandle())).result()
    if faults := result.metrics["eval/faults"]:
        say(f"Faults took {faults} of the episodes, which count as the lowest score. The same call tries them again.")
    return result


def _load(config: Source, overrides: Sequence[str]) -> RunConfig:
    for remembered in (plugins.load_file, name_of, warn_once):  # Files may have been edited since the last call.
        remembered.cache_clear()
    if unfit := [each for each in overrides if not isinstance(each, str)]:
        raise LongreinError(f'{unfit[0]!r} is not an override. Give each as text, such as "steps=10".')
    return load_config(_as_toml(config) if isinstance(config, Mapping) else Path(config), overrides, RunConfig)


def _as_toml(value: Any) -> Any:
    """A copy, in which paths, functions and classes are named as a file would name them."""
    if isinstance(value, Mapping):
        return {key: _as_toml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_toml, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not callable(value):
        return value
    if not (name := getattr(value, "__qualname__", "")).isidentifier():
        raise LongreinError(f"A config names its code, so {value!r} must be a function or a class at the top level.")
    return f"{value.__module__}:{name}"
