"""`longrein export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from longrein.cli.options import AsJson, PolicyName, RunDir
from longrein.cli.output import print_json
from longrein.cli.signals import run_interruptibly
from longrein.types.errors import LongreinError


def export(
    run_dir: RunDir,
    kind: Annotated[
        Literal["jsonl", "parquet", "sft", "model", "adapter"], Option("--format", help="See docs/how-to/runs.md.")
    ] = "jsonl",
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PATH", help="Where to write.", show_default="in RUN_DIR/exports")
    ] = None,
    min_reward: Annotated[float | None, Option(help="Only episodes that scored at least this.")] = None,
    step: Annotated[str | None, Option(metavar="N|best|last", help="Of the weights.", show_default="last")] = None,
    policy: PolicyName = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's episodes (JSON lines, token sequences or chats), or its weights (a model or an adapter)."""
    if kind in ("model", "adapter"):
        if min_reward is not None:
            raise LongreinError(f"--min-reward has no effect with --format {kind}.")
        _export_weights(run_dir, kind, output, step or "last", policy, as_json=as_json)
    else:
        if step is not None:
            raise LongreinError(f"--step has no effect with --format {kind}.")
        _export_episodes(run_dir, kind, output, min_reward, policy, as_json=as_json)


def _export_weights(
    run_dir: Path, kind: str, output: Path | None, wanted_step: str, policy_id: str | None, *, as_json: bool
) -> None:
    from longrein.diagnostics.export_weights import chosen_step, export_weights
    from longrein.orchestrator.checkpoints import Checkpoints
    from longrein.orchestrator.recovery import write_weights
    from longrein.runtime.run_folder import RunFolder

    policy = RunFolder.existing(run_dir).choose_policy(policy_id, "--policy")
    step, version = chosen_step(policy, wanted_step, Checkpoints(policy.run).versions(policy.id))
    path = output or policy.subfolder(run_dir / "exports") / f"{kind}-{step}"

    def write(folder: Path) -> None:
        run_interruptibly(write_weights(policy, version, folder))

    export_weights(policy, write, path, adapter=kind == "adapter")
    if as_json:
        print_json({"path": path, "step": step})
    else:
        print(f"Wrote step {step} to {path}")


def _export_episodes(
    run_dir: Path, kind: str, output: Path | None, min_reward: float | None, policy_id: str | None, *, as_json: bool
) -> None:
    from longrein.diagnostics.export import ExportFormat, export
    from longrein.runtime.run_folder import RunFolder

    run = RunFolder.existing(run_dir)
    exports = run_dir / "exports"
    turn_filter = None
    if policy_id is not None:
        policy = run.choose_policy(policy_id, "--policy")
        exports = policy.subfolder(exports)
        turn_filter = policy.turn_filter
    path = output or exports / ExportFormat(kind).file_name
    rows = export(run, ExportFormat(kind), path, min_reward, turn_filter)
    if as_json:
        print_json({"path": path, "rows": rows})
    else:
        print(f"Wrote {rows} rows to {path}")
