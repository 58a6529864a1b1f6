"""Finding and checking the checkpoint from which a training command goes on."""

from dataclasses import dataclass, field
from pathlib import Path

from longrein.orchestrator.checkpoints import Checkpoint, Checkpoints
from longrein.orchestrator.state import Phase, RunState
from longrein.runtime.run_folder import PolicyFolder, RunFolder
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import MetricsFile
from longrein.types.errors import LongreinError
from longrein.weights.store import WeightStore


@dataclass(frozen=True, kw_only=True)
class ResumePoint:
    """The place from which a run goes on. The defaults are the start of a new run."""

    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    trainer_folder: Path | None = None
    """The folder in the checkpoint that has the trainers' state."""
    has_work: bool = True
    """False if the run has taken all its steps and written the last one's line."""

    def trainer_state(self, policy: PolicyFolder) -> str | None:
        """Return the folder from which a policy's trainer loads, or None if it starts from the model."""
        return None if self.trainer_folder is None else str(policy.subfolder(self.trainer_folder))


async def find_resume_point(run: RunFolder, steps: int, state: RunState) -> ResumePoint:
    """Find the newest checkpoint and check that it can be used, and set `state` to it. This changes no file."""
    checkpoints = Checkpoints(run)
    checkpoint = checkpoints.latest()
    if checkpoint.step > steps:
        raise LongreinError(f"{run.path} has taken {checkpoint.step} steps already. Set steps to that or more.")
    latest_metrics = MetricsFile(run.metrics).latest(up_to_step=checkpoint.step)
    has_work = checkpoint.step < steps or latest_metrics.get("step") != steps

    trainer_folder = None
    if has_work and checkpoints.steps():
        state.phase = Phase.CHECKING_CHECKPOINT
        trainer_folder = await checkpoints.verify(checkpoint)
    if not has_work:
        log.info(f"This run has taken its {steps} steps. Raise `steps` to go on.")
    elif any(WeightStore.of(policy).numbers() for policy in run.policies().values()):
        log.info(f"Resuming from step {checkpoint.step}.")

    state.resume_from(checkpoint.step, steps=steps, latest=latest_metrics)
    return ResumePoint(checkpoint=checkpoint, trainer_folder=trainer_folder, has_work=has_work)
