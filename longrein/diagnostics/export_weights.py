"""`longrein export --format model|adapter`: the weights of one step."""

from collections.abc import Callable, Mapping
from pathlib import Path

from longrein.models.draft_layouts import has_draft_tensors, may_have_draft_head
from longrein.models.files import ModelFiles
from longrein.runtime.extras import require_torch
from longrein.runtime.files import atomically
from longrein.runtime.run_folder import PolicyFolder
from longrein.runtime.temporary import temporary_folder
from longrein.telemetry.logs import log
from longrein.telemetry.metrics import Metrics, MetricsFile, best_step, metric_key
from longrein.types.errors import LongreinError
from longrein.types.versions import LoRAMetadata
from longrein.weights.draft_export import add_draft_head
from longrein.weights.folders import base_of
from longrein.weights.store import WeightStore


def chosen_step(policy: PolicyFolder, wanted: str, saved: Mapping[int, int]) -> tuple[int, int]:
    """Return the step that `wanted` names, and its weight version.

    `wanted` is a number, "last" or "best". `saved` maps the step of each checkpoint to its version.
    """
    lines = MetricsFile(policy.run.metrics).read()
    version_key = metric_key(policy, "weights/version")
    versions = {int(line["step"]): int(line[version_key]) for line in lines if version_key in line}
    versions.update(saved)
    if not versions:
        detail = f"for {policy.id}: it is frozen, or has taken no step yet" if policy.named else "yet"
        raise LongreinError(f"{policy.run.path} has no trained weights {detail}.")
    versions[0] = 0

    if wanted == "last":
        step = max(versions)
    elif wanted == "best":
        step = _best_step(policy, lines, versions)
    elif wanted.isdecimal() and int(wanted) in versions:
        step = int(wanted)
    else:
        examples = ", ".join(map(str, sorted(versions)[-20:]))
        raise LongreinError(
            f"--step {wanted} names no weights of this run. Give last, best, or one such as {examples}."
        )
    return step, versions[step]


def _best_step(policy: PolicyFolder, lines: list[Metrics], versions: dict[int, int]) -> int:
    missing_steps = set(range(1, max(versions))) - {line["step"] for line in lines}
    if missing_steps:
        raise LongreinError(
            f"{policy.run.metrics} has no line for step {min(missing_steps)}, so the best step is not known. Restore "
            "it from a copy, or give a number, or last."
        )
    step = best_step(lines, versions)
    if step is None:
        raise LongreinError("No step of this run was evaluated, so none is the best. Give a number, or last.")
    return step


def export_weights(policy: PolicyFolder, write: Callable[[Path], None], folder: Path, *, adapter: bool) -> None:
    """Export weights to an empty folder, as a whole model or as an `adapter`.

    `write` puts the weights in a folder as they were trained. If that is an adapter and a model is wanted, the adapter
    is merged into its base model.
    """
    lora = WeightStore.of(policy).adapter()
    if adapter and lora is None:
        subject = policy.id if policy.named else "This run"
        raise LongreinError(f"{subject} trained the whole model and has no adapter. Use --format model.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise LongreinError(f"{folder} exists already. Delete it, or name another --output.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomically(folder) as draft:
        if adapter or lora is None:
            write(draft)
        else:
            _write_merged(policy, lora, write, draft)
        if not adapter and policy.record().command != "reward":
            _keep_draft_head(ModelFiles(draft), policy.record().model)


def _keep_draft_head(exported: ModelFiles, base_name: str) -> None:
    if not may_have_draft_head(exported) or has_draft_tensors(exported):
        return
    try:
        base = ModelFiles.find(base_name, weights=True)
    except LongreinError as error:
        log.warning(f"The export has no draft head, as the model that it would come from is not at hand. {error}")
        return
    if has_draft_tensors(base):
        add_draft_head(exported, base)


def _write_merged(policy: PolicyFolder, lora: LoRAMetadata, write: Callable[[Path], None], folder: Path) -> None:
    require_torch("Merging an adapter")
    import peft
    import torch

    from longrein.models.architectures import forget_prefix
    from longrein.models.tree_attention import load_model

    base = base_of(policy, lora)
    with temporary_folder(folder.parent) as scratch:
        write(scratch / "adapter")
        model = load_model(base, torch.bfloat16, scalar=policy.record().command == "reward")
        merged = peft.PeftModel.from_pretrained(model, f"{scratch}/adapter").merge_and_unload()
        ModelFiles(policy.tokenizer).copy_without_weights(folder)
        forget_prefix(merged)
        merged.save_pretrained(folder)
