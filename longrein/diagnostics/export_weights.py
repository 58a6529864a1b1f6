"""`longrein export --format model|adapter`: the weights of one step."""

from collections.abc import Callable, Mapping
from pathlib import Path

from longrein.models.files import ModelFiles
from longrein.runtime.extras import require_torch
from longrein.runtime.files import atomically
from longrein.runtime.run_folder import PolicyFolder
from longrein.runtime.temporary import temporary_folder
from longrein.telemetry.metrics import MetricsFile, best_step, metric_key
from longrein.types.errors import LongreinError
from longrein.weights.folders import base_of
from longrein.weights.store import WeightStore


def chosen_step(policy: PolicyFolder, wanted: str, saved: Mapping[int, int]) -> tuple[int, int]:
    """A step and its version, given its number, "last" or "best". `saved` has the version of each checkpoint's step."""
    lines, key = MetricsFile(policy.run.metrics).read(), metric_key(policy, "weights/version")
    if not (versions := {**{int(line["step"]): int(line[key]) for line in lines if key in line}, **saved}):
        whose = f"for {policy.id}: it is frozen, or has taken no step yet" if policy.named else "yet"
        raise LongreinError(f"{policy.run.path} has no trained weights {whose}.")
    versions[0] = 0
    if wanted == "best" and (lost := set(range(1, max(versions))) - {line["step"] for line in lines}):
        raise LongreinError(
            f"{policy.run.metrics} has no line for step {min(lost)}, so the best step is not known. Restore it from "
            "a copy, or give a number, or last."
        )
    step = {"last": max(versions), "best": best_step(lines, versions)}.get(wanted)
    if wanted == "best" and step is None:
        raise LongreinError("No step of this run was evaluated, so none is the best. Give a number, or last.")
    if (step := int(wanted) if wanted.isdecimal() else step) is None or step not in versions:
        kept = ", ".join(map(str, sorted(versions)[-20:]))
        raise LongreinError(f"--step {wanted} names no weights of this run. Give last, best, or one such as {kept}.")
    return step, versions[step]


def export_weights(policy: PolicyFolder, write: Callable[[Path], None], folder: Path, *, adapter: bool) -> None:
    """`write` puts the weights, as they were trained, in a folder. Without `adapter`, a LoRA run's are then merged."""
    trained_adapter = WeightStore.of(policy).adapter()
    if adapter and not trained_adapter:
        subject = policy.id if policy.named else "This run"
        raise LongreinError(f"{subject} trained the whole model and has no adapter. Use --format model.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise LongreinError(f"{folder} exists already. Delete it, or name another --output.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    if adapter or not trained_adapter:
        return write(folder)
    require_torch("Merging an adapter")
    import peft
    import torch

    from longrein.models.tree_attention import load_model

    base = base_of(policy, trained_adapter)
    with temporary_folder(folder.parent) as scratch, atomically(folder) as draft:
        write(scratch / "adapter")
        model = load_model(base, torch.bfloat16, scalar=policy.record().command == "reward")
        merged = peft.PeftModel.from_pretrained(model, f"{scratch}/adapter").merge_and_unload()
        ModelFiles(policy.tokenizer).copy_without_weights(draft)
        merged.save_pretrained(draft)
    return None
