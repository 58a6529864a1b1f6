"""What the commands that train have in common: a live display, and the result at the end."""

import dataclasses
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from longrein.cli.display import showing
from longrein.cli.output import print_json, short
from longrein.cli.signals import Interrupted, run_interruptibly
from longrein.orchestrator.handle import RunHandle
from longrein.orchestrator.result import Trained
from longrein.telemetry.console import say


def follow_training(train: Callable[[RunHandle], Coroutine[Any, Any, Trained]], *, as_json: bool) -> None:
    """Run a training command while its steps are shown, and print its scores and where its models are."""
    try:
        with showing(sys.stderr if as_json else sys.stdout) as handle:
            result = run_interruptibly(train(handle), handle.control.stop_at_once)
    except Interrupted:
        if handle.state.saved_step is not None:
            say(f"Stopped. The same command resumes from step {handle.state.saved_step}.")
        raise

    if as_json:
        print_json(dataclasses.asdict(result, dict_factory=_without_empty_tables))
        return
    _print_scores(result, f"Held-out {result.score}")
    for name, policy_result in result.policies.items():
        _print_scores(policy_result, f"Held-out {result.score} of {name}")
    if not result.policies:
        _print_model(result, "--format model")
    for name, policy_result in result.policies.items():
        _print_model(policy_result, f"--format model --policy {name}")


def _without_empty_tables(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value != {}}


def _print_scores(result: Trained, title: str) -> None:
    if result.after is None:
        return
    after = f"{result.after:.3f} after {result.steps} steps"
    if result.before is None:
        print(f"{title}: {after}. Step 0 has no score that can be compared with it.")
    else:
        print(f"{title}: {result.before:.3f} before, {after}.")


def _print_model(result: Trained, export_options: str) -> None:
    print(f"The trained {result.model.name} is in {short(result.model)}")
    if result.model.name == "adapter":
        print(f"To merge it into the model: longrein export {short(result.run_dir)} {export_options}")
