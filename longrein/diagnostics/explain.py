"""`longrein explain`: what a run's last steps say about its speed and its learning."""

import dataclasses
from dataclasses import dataclass
from statistics import fmean

from longrein.diagnostics.bottleneck import EPISODE, STEP, Advice, Pace, Stage
from longrein.diagnostics.training_warnings import TrainingWarning, training_warnings
from longrein.runtime.run_folder import SERVERS, PolicyFolder, RunFolder
from longrein.telemetry.metrics import Metrics, MetricsFile, metric_key
from longrein.types.errors import LongreinError


@dataclass(frozen=True)
class Explanation:
    first_step: int
    last_step: int
    step_seconds: dict[str, float]
    """Like `episode_seconds`, means by what they were spent on."""
    episode_seconds: dict[str, float]
    stage: Stage
    advice: list[Advice]
    trouble: list[TrainingWarning]


def explain(run: RunFolder, last: int) -> Explanation:
    command, lines = run.record().command, MetricsFile(run.metrics).read()
    if command in SERVERS:
        raise LongreinError(f"{run.path} is the folder of a `longrein {command}`, which has no steps to explain.")
    if not (steps := [line for line in lines if "time/step" in line or command == "eval"]):
        raise LongreinError(f"{run.path} has not finished a step. `longrein status` says what it is doing.")
    warm = [line for line in steps[1:] if "time/start" not in line]  # A first step waits for rollout to get going.
    recent, config = (warm or steps)[-last:], run.settings()
    paces, found = [Pace(_means(recent), config)], []
    for name, policy in run.policies().items() if command != "eval" else ():
        if own := _of_policy(policy, steps):
            settings, label = policy.settings(), f"{name}: " if policy.named else ""
            signs = training_warnings(own, own[-len(recent) :], settings)
            found += [dataclasses.replace(sign, finding=label + sign.finding) for sign in signs]
            if policy.named and (lately := _of_policy(policy, recent)):
                paces.append(Pace(_means(lately), settings, f"policies.{name}."))
    pace = max(paces[1:] or paces, key=lambda each: each["time/train"])  # The others wait for the slowest trainer.
    return Explanation(
        int(recent[0]["step"]),
        int(recent[-1]["step"]),
        {label: pace[key] for key, label in STEP.items() if pace[key]},
        {label: pace[key] for key, label in EPISODE.items() if pace[key]},
        pace.stage,
        list(pace.advice()),
        found,
    )


def _means(lines: list[Metrics]) -> dict[str, float]:
    return {key: fmean(line.get(key, 0) for line in lines) for key in set().union(*lines)}


def _of_policy(policy: PolicyFolder, steps: list[Metrics]) -> list[Metrics]:
    """The steps that trained it, with its own figures under the ordinary keys."""
    prefix = metric_key(policy, "")
    return [
        line | {key.removeprefix(prefix): value for key, value in line.items() if key.startswith(prefix)}
        for line in steps
        if f"{prefix}train/updates" in line
    ]
