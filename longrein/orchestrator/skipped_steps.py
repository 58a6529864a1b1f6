"""Reporting batches that move no weight, and ending a run that gets only such batches."""

from collections import Counter
from dataclasses import dataclass

from longrein.orchestrator.policy_runtime import PolicyRuntimes, StepResult
from longrein.telemetry.logs import log, warn_once
from longrein.trainer.protocol import SkipReason
from longrein.types.errors import LongreinError
from longrein.types.turns import PolicyId

MAX_SKIPPED = 5
"""The number of batches in a row with no update, after which a run stops."""
_RESUME = "and run the same command to go on from the last checkpoint"


@dataclass(frozen=True, kw_only=True)
class _SkipExplanation:
    cause: str
    fix: str


class SkippedSteps:
    """Counts the batches in a row that left the weights as they were, for the run and for each policy."""

    def __init__(self, policies: PolicyRuntimes) -> None:
        self._has_several_policies = len(list(policies)) > 1
        self._skipped_batches = 0
        self._missed_steps = Counter[PolicyId]()

    def check(self, step: int, result: StepResult) -> None:
        """Warn of any update that the batch did not make, and raise once too many have been missed."""
        if result.skipped_updates or not result.updated:
            explanation = self._explain(_main_reason(result), "a policy that is trained")
            log.warning(f"An update of step {step} is skipped, as {explanation.cause}.")
        if result.updated:
            self._skipped_batches = 0
            self._check_each_policy(result)
            return
        self._skipped_batches += 1
        if self._skipped_batches == MAX_SKIPPED:
            raise LongreinError(
                f"Step {step} was tried on {MAX_SKIPPED} batches, and {explanation.cause}. {explanation.fix}, "
                f"{_RESUME}."
            )

    def _check_each_policy(self, result: StepResult) -> None:
        """Look at each policy of a step that counts because some were updated, so that none stands still unseen."""
        for policy_id, report in result.reports.items():
            if report.updates:
                self._missed_steps[policy_id] = 0
                continue
            explanation = self._explain(report.skip_reason, "it")
            warn_once(f"The policy {policy_id} is not updated in some steps, as {explanation.cause}.")
            if report.skip_reason is SkipReason.NON_FINITE_GRADIENT:  # A policy that is seldom asked does no harm.
                self._missed_steps[policy_id] += 1
            if self._missed_steps[policy_id] == MAX_SKIPPED:
                raise LongreinError(
                    f"The policy {policy_id} has missed {MAX_SKIPPED} steps, as {explanation.cause}. "
                    f"{explanation.fix}, {_RESUME}."
                )

    def _explain(self, reason: SkipReason | None, policy: str) -> _SkipExplanation:
        """Explain why no update was made. `policy` is what the sentence calls the policy in question."""
        if reason is SkipReason.NON_FINITE_GRADIENT:
            return _SkipExplanation(cause="its gradient is not finite", fix="Lower trainer.learning_rate")
        if reason is SkipReason.ALL_TRUNCATED:
            return _SkipExplanation(cause="each episode was cut short", fix="Raise rollout.max_tokens")
        if self._has_several_policies:
            return _SkipExplanation(
                cause=f"no group had two episodes in which {policy} had a turn",
                fix="Check which models the harness asks for",
            )
        return _SkipExplanation(
            cause="no group had two episodes with a turn that can be trained",
            fix="A reply that the harness hung up on, or that a response_format constrained, is context only. Check "
            "the harness's time-outs and settings",
        )


def _main_reason(result: StepResult) -> SkipReason:
    """Pick, of the policies' reasons for making no update, the one that most needs the user's attention."""
    reasons = {report.skip_reason for report in result.reports.values()}
    for reason in (SkipReason.NON_FINITE_GRADIENT, SkipReason.ALL_TRUNCATED):
        if reason in reasons:
            return reason
    return SkipReason.NO_GROUP
