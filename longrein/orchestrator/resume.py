"""Where a training command goes on from: finding and checking that point, and then going back to it."""

from dataclasses import dataclass

from longrein.orchestrator.checkpoints import Checkpoint, Checkpoints
from longrein.orchestrator.manifest import Claim
from longrein.orchestrator.state import Progress
from longrein.runtime.run_folder import RunFolder
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import MetricsFile
from longrein.types.errors import LongreinError
from longrein.weights.store import WeightStore


@dataclass(frozen=True)
class ResumePoint:
    run: RunFolder
    state: Checkpoint
    saved: str | None
    """The trainer's folder in the checkpoint."""
    has_work: bool

    async def commit(self, claim: Claim) -> None:
        """Once the command can no longer be refused, store its settings and roll back what came after this point."""
        claim.confirm()
        MetricsFile(self.run.metrics).roll_back(self.state.step)
        await Checkpoints(self.run.checkpoints).discard_drafts()


async def resume_point(run: RunFolder, steps: int, progress: Progress) -> ResumePoint:
    """Find the newest checkpoint, or the start of a new run, and check that it can be used. It changes no file."""
    checkpoints, metrics = Checkpoints(run.checkpoints), MetricsFile(run.metrics)
    state, saved = checkpoints.latest()
    if state.step > steps:
        raise LongreinError(f"{run.path} has taken {state.step} steps already. Set steps to that or more.")
    latest = metrics.latest(up_to_step=state.step)
    has_work = state.step < steps or latest.get("step") != steps
    if has_work and saved:
        progress.activity = "checking the checkpoint"
        await checkpoints.verified(state)
    if not has_work:
        log.info(f"This run has taken its {steps} steps. Raise `steps` to go on.")
    elif any(WeightStore.of(own).numbers() for own in run.policies().values()):
        log.info(f"Resuming from step {state.step}.")
    progress.step, progress.steps, progress.saved_step = state.step, steps, state.step
    progress.latest, progress.saving = latest, 0
    return ResumePoint(run, state, str(saved) if saved else None, has_work)
