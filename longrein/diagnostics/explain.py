"""`longrein explain`: what a run's last steps say about its speed and its learning."""

from dataclasses import replace
from statistics import fmean

import msgspec

from longrein.diagnostics.advice import Advice, advice_for
from longrein.diagnostics.bottleneck import EPISODE_PARTS, STEP_PARTS, Bottleneck, RunProfile
from longrein.diagnostics.training_warnings import TrainingWarning, training_warnings
from longrein.runtime.run_folder import SERVERS, PolicyFolder, RunFolder
from longrein.telemetry.metrics import Metrics, MetricsFile, metric_key
from longrein.types.errors import LongreinError


class Explanation(msgspec.Struct, frozen=True, kw_only=True):
    """What some steps of a run show. It is encoded as the output of `longrein explain --json`."""

    first_step: int
    last_step: int
    step_seconds: dict[str, float]
    """The mean seconds of a step, by what they were spent on."""
    episode_seconds: dict[str, float]
    """The mean seconds of an episode, by what they were spent on."""
    stage: Bottleneck
    advice: list[Advice]
    warnings: list[TrainingWarning] = msgspec.field(name="trouble")


def explain(run: RunFolder, last: int) -> Explanation:
    """Explain the `last` steps of a run, or a finished evaluation."""
    command = run.record().command
    if command in SERVERS:
        raise LongreinError(f"{run.path} is the folder of a `longrein {command}`, which has no steps to explain.")
    steps = [line for line in MetricsFile(run.metrics).read() if "time/step" in line or command == "eval"]
    if not steps:
        raise LongreinError(f"{run.path} has not finished a step. `longrein status` says what it is doing.")
    # The first step after a start waits for rollout to get going, and so is not typical.
    warm_steps = [line for line in steps[1:] if "time/start" not in line]
    recent = (warm_steps or steps)[-last:]

    policies = [] if command == "eval" else list(run.policies().values())
    warnings = []
    for policy in policies:
        warnings += _warnings_for(policy, steps, len(recent))
    profile = _slowest_profile(run, policies, recent)
    return Explanation(
        first_step=int(recent[0]["step"]),
        last_step=int(recent[-1]["step"]),
        step_seconds={label: profile[key] for key, label in STEP_PARTS.items() if profile[key]},
        episode_seconds={label: profile[key] for key, label in EPISODE_PARTS.items() if profile[key]},
        stage=profile.bottleneck,
        advice=list(advice_for(profile)),
        warnings=warnings,
    )


def _warnings_for(policy: PolicyFolder, steps: list[Metrics], recent_count: int) -> list[TrainingWarning]:
    trained = _steps_that_trained(policy, steps)
    if not trained:
        return []
    label = f"{policy.id}: " if policy.named else ""
    warnings = training_warnings(trained, trained[-recent_count:], policy.settings())
    return [replace(warning, finding=label + warning.finding) for warning in warnings]


def _slowest_profile(run: RunFolder, policies: list[PolicyFolder], recent: list[Metrics]) -> RunProfile:
    """Return the profile of the named policy whose trainer the others wait for, or else that of the whole run."""
    profiles = []
    for policy in policies:
        trained = _steps_that_trained(policy, recent)
        if policy.named and trained:
            means = _means(trained)
            profiles.append(RunProfile(means=means, config=policy.settings(), policy_prefix=policy.config_prefix))
    if not profiles:
        return RunProfile(means=_means(recent), config=run.settings())
    return max(profiles, key=lambda profile: profile["time/train"])


def _means(lines: list[Metrics]) -> dict[str, float]:
    keys = {key for line in lines for key in line}
    return {key: fmean(line.get(key, 0) for line in lines) for key in keys}


def _steps_that_trained(policy: PolicyFolder, steps: list[Metrics]) -> list[Metrics]:
    """Return the steps that trained a policy, with its figures also under their keys without its prefix."""
    prefix = metric_key(policy, "")
    return [
        line | {key.removeprefix(prefix): value for key, value in line.items() if key.startswith(prefix)}
        for line in steps
        if f"{prefix}train/updates" in line
    ]
