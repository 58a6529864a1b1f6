"""What a training command gives at its end: the trained models, and their held-out scores."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from longrein.orchestrator.checkpoints import Checkpoints
from longrein.orchestrator.recovery import write_weights
from longrein.orchestrator.run import Run
from longrein.orchestrator.state import Phase
from longrein.telemetry.metrics import comparable, metric_key
from longrein.types.turns import DEFAULT_POLICY, PolicyId
from longrein.weights.store import WeightStore

_SCORE_NAMES = {"sft": "loss", "reward": "accuracy"}


@dataclass(frozen=True)
class Trained:
    """The result of `longrein.train`."""

    run_dir: Path
    """The run's folder."""
    model: Path
    """The folder of the trained model, or with LoRA of the adapter."""
    steps: int
    """The number of steps that were taken."""
    before: float | None
    """The held-out score at step 0, if that evaluation had the same tasks, code and settings as the last."""
    after: float | None
    """The held-out score after the last step."""
    score: str = "reward"
    """The name of that score: "reward", or "loss" for SFT, or "accuracy" for a reward model."""
    policies: dict[str, "Trained"] = field(default_factory=dict)
    """The result for each of the `[policies]` that was trained. `model` is then the folder that holds them."""


async def write_result(run: Run, policy_ids: tuple[PolicyId, ...] = (DEFAULT_POLICY,)) -> Trained:
    """Write each trained policy's model as it is in the last checkpoint, and return the scores."""
    run.state.phase = Phase.WRITING_MODEL
    checkpoint = Checkpoints(run.folder).latest()
    score = _SCORE_NAMES.get(run.folder.record().command, "reward")
    run_key = f"eval/{score}"
    evaluations = comparable(run.metrics.history())

    def result(model: Path, key: str) -> Trained:
        # A policy without rewards of its own has the episodes'.
        scores = {line["step"]: line.get(key, line.get(run_key)) for line in evaluations}
        return Trained(
            run_dir=run.folder.path,
            model=model,
            steps=checkpoint.step,
            before=scores.get(0),
            after=scores.get(checkpoint.step),
            score=score,
        )

    results = {}
    for policy_id in policy_ids:
        policy = run.folder.policy(policy_id)
        model = policy.adapter if WeightStore.of(policy).adapter() else policy.model
        await write_weights(policy, checkpoint.version_of(policy_id), model)
        results[policy_id] = result(model, metric_key(policy, run_key))
    if run.folder.names_policies:
        return replace(result(run.folder.named_policies, run_key), policies=results)
    return results[DEFAULT_POLICY]
