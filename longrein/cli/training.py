"""The commands that train."""

import dataclasses
import sys
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import typer

from longrein.cli.running import AsJson, ConfigFile, Interrupted, Overrides, print_json, run, short
from longrein.telemetry.console import say

if TYPE_CHECKING:
    from longrein.orchestrator.handle import RunHandle
    from longrein.orchestrator.result import Trained

app = typer.Typer()


@app.command()
def train(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train a model on an agent's episodes. Resumes if run_dir already holds this run."""
    from longrein.config.loading import load_config
    from longrein.orchestrator.commands.train import train
    from longrein.orchestrator.config import RunConfig

    settings = load_config(config, overrides or (), RunConfig)
    _follow(lambda handle: train(settings, handle), as_json)


@app.command()
def sft(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Fine-tune a model on chats, or on exported episodes."""
    from longrein.config.loading import load_config
    from longrein.orchestrator.commands.supervised import SupervisedConfig, train_supervised

    settings = load_config(config, overrides or (), SupervisedConfig)
    _follow(lambda handle: train_supervised("sft", settings, handle), as_json)


@app.command()
def reward(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train a reward model on pairs of a chosen and a rejected reply."""
    from longrein.config.loading import load_config
    from longrein.orchestrator.commands.supervised import SupervisedConfig, train_supervised

    settings = load_config(config, overrides or (), SupervisedConfig)
    _follow(lambda handle: train_supervised("reward", settings, handle), as_json)


@app.command()
def replay(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train on the episodes that another run stored, with no engine or sandbox."""
    from longrein.config.loading import load_config
    from longrein.orchestrator.commands.replay import ReplayConfig, replay

    settings = load_config(config, overrides or (), ReplayConfig)
    _follow(lambda handle: replay(settings, handle), as_json)


def _follow(work: Callable[["RunHandle"], Coroutine[Any, Any, "Trained"]], as_json: bool) -> None:
    from longrein.cli.display import showing

    try:
        with showing(sys.stderr if as_json else sys.stdout) as handle:
            result = run(work(handle), handle.control.stop_at_once)
    except Interrupted:
        if handle.state.saved_step is not None:
            say(f"Stopped. The same command resumes from step {handle.state.saved_step}.")
        raise
    if as_json:
        return print_json(dataclasses.asdict(result, dict_factory=lambda items: {k: v for k, v in items if v != {}}))
    _print_scores(result, "")
    for name, own in result.policies.items():
        _print_scores(own, f" of {name}")
    for name, own in (result.policies or {"": result}).items():
        print(f"The trained {own.model.name} is in {short(own.model)}")
        if own.model.name == "adapter":
            which = name and f" --policy {name}"
            print(f"To merge it into the model: longrein export {short(own.run_dir)} --format model{which}")
    return None


def _print_scores(result: "Trained", whose: str) -> None:
    if result.before is not None and result.after is not None:
        scores = f"{result.before:.3f} before, {result.after:.3f} after {result.steps} steps"
        print(f"Held-out {result.score}{whose}: {scores}.")
    elif result.after is not None:
        scores = f"{result.after:.3f} after {result.steps} steps"
        print(f"Held-out {result.score}{whose}: {scores}. Step 0 has no score that can be compared with it.")
