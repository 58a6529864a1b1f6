"""The whole examination: the machine, the config, and whether the one fits the other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from longrein.config.loading import load_config, read_table
from longrein.diagnostics.doctor import needs
from longrein.diagnostics.doctor.fit import Estimate, check_fit, estimate
from longrein.diagnostics.doctor.machine import Machine, check_disk, check_limits, check_programs, this_machine
from longrein.diagnostics.doctor.memory import Workload, flag
from longrein.diagnostics.doctor.needs import AnyConfig
from longrein.diagnostics.doctor.results import CheckResults
from longrein.diagnostics.doctor.shapes import COUNTED, Shape
from longrein.diagnostics.doctor.split import STORAGE, megatron_nodes, suggest
from longrein.engines.config import BuiltinEngine, Engine
from longrein.models.files import ModelFiles
from longrein.orchestrator.commands.replay import ReplayConfig
from longrein.orchestrator.commands.supervised import SupervisedConfig
from longrein.orchestrator.config import RunConfig
from longrein.orchestrator.task_sets import for_evaluation
from longrein.redaction.masking import masked
from longrein.rollout.config import RolloutConfig
from longrein.types.errors import LongreinError
from longrein.weights.adapters import read_adapter

_LONG_EPISODE = 32768
_CONTEXT_FLAGS = ("--context-length", "--max-model-len")


@dataclass
class Report:
    checks: CheckResults = field(default_factory=CheckResults)
    parameters: int | None = None
    context: int | None = None
    memory: list[Estimate] = field(default_factory=list)
    split: list[str] | None = None
    """Overrides. There are none if the config has that split already."""
    memory_with_split: list[Estimate] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not any(each.status == "problem" for each in self.checks)


async def run_checks(
    path: Path | None, overrides: Sequence[str], other: Machine | None, context: int | None, *, evaluating: bool = False
) -> Report:
    """`other` is a machine to plan for, in place of this one. With no file, the overrides name a model to size."""
    found, here = (report := Report()).checks, other is None
    machine, config = other or await this_machine(found), None
    assumed = ["engine.kind=sglang"] * bool(machine.gpus and not path and "engine.kind" not in "".join(overrides))
    load = partial(_load, path, *assumed, *overrides)
    with found.trying("config"):
        if path or overrides:
            config = load()
            if isinstance(config, RunConfig) and (evaluating or (config.eval and not config.eval.sets_by_name)):
                config = for_evaluation(config)
    on_cluster = isinstance(config, RunConfig) and bool(config.cluster) and needs.trains(config)
    if here:
        if path is None:
            await check_programs(found)
        check_limits(found, config.rollout if isinstance(config, RunConfig) and not on_cluster else RolloutConfig())
    if config is None:
        return report
    if path:
        found.add("config", f"{path}, for `longrein {_command(config)}`")
    if isinstance(config, RunConfig) and config.policies:
        await _examine_policies(found, config, machine, context, here=here)
        return report
    models, disk = needs.check_model(found, config, here=here and path is not None), 0.0
    if path:
        await needs.check_parts(found, config, models, here=here and not on_cluster)
    with found.trying("memory", "warning"):
        if models:
            work = _workload(found, config, models, None if here and on_cluster else machine, context)
            report.parameters, report.context = work.model.parameters, work.context
            report.memory = estimate(work, config)
            disk = work.run_folder(config.trainer) * (needs.trains(config) and not on_cluster)
            if here and on_cluster:
                raise LongreinError("The cluster was not looked at. Describe it with --nodes, --gpus and --gpu-gb.")
            if path:
                check_fit(found, work, config, machine)
            if machine.gpus and needs.trains(config):
                _add_split(report, replace(work, on_gpus=True), config, machine, load, assumed)
    if not path and report.split:
        report.memory = []  # Of the default layout, which nobody chose.
    if here and path:
        check_disk(found, "run_dir", config.run_dir, disk, "Choose another run_dir.")
    return report


async def _examine_policies(
    found: CheckResults, config: RunConfig, machine: Machine, context: int | None, *, here: bool
) -> None:
    await needs.check_parts(found, config, [], here=here)
    disk = 0.0
    for name, policy in config.policies_by_id.items():
        settings = {key: getattr(policy, key) for key in ("model", "chat_template", "chat_template_kwargs", "engine")}
        alone = config.model_copy(update=settings | {"trainer": policy.trainer or config.trainer, "policies": None})
        own, alone = CheckResults(), for_evaluation(alone) if policy.frozen else alone
        models = needs.check_model(own, alone, here=here)
        with own.trying("adapter"):
            if policy.adapter:
                read_adapter(policy.adapter)
        if here:
            await needs.check_engine(own, alone)
        with own.trying("memory", "warning"):
            if models:
                check_fit(own, work := _workload(own, alone, models, machine, context), alone, machine)
                disk += work.run_folder(alone.trainer) * needs.trains(alone)
        found += [replace(each, name=f"{name}: {each.name}") for each in own]
    found.add("memory", "Each policy was sized as if it were alone. Add up those that share a device.", "warning")
    if here:
        check_disk(found, "run_dir", config.run_dir, disk, "Choose another run_dir.")


def _load(path: Path | None, *overrides: str) -> AnyConfig:
    if path is None:
        return load_config({"run_dir": "runs"}, overrides, RunConfig)
    table = read_table(path)
    shape: Any = SupervisedConfig if "data" in table else ReplayConfig if "source" in table else RunConfig
    config: AnyConfig = load_config(path, overrides, shape)
    return config


def _command(config: AnyConfig) -> str:
    if isinstance(config, RunConfig):
        return "train" if needs.trains(config) else "eval"
    return "replay" if isinstance(config, ReplayConfig) else "sft` or `reward"


def _workload(
    found: CheckResults, config: AnyConfig, models: list[ModelFiles], machine: Machine | None, context: int | None
) -> Workload:
    model, *teacher = map(Shape.of, models)
    if (kind := model.config["model_type"]) not in COUNTED:
        found.add("memory", f"The estimate takes a {kind} to be built as a Llama is, and may be far out.", "warning")
    on_gpus = machine is None or bool(machine.gpus and config.trainer.env.get("CUDA_VISIBLE_DEVICES") != "")
    engine_limit = _engine_context(config.engine) if isinstance(config, RunConfig) else None
    _check_context(found, config, model.positions, context)
    limits = [model.positions, engine_limit, _LONG_EPISODE if on_gpus else config.trainer.micro_batch_tokens]
    return Workload(model, teacher[0] if teacher else None, context or min(filter(None, limits)), on_gpus)


def _engine_context(engine: Engine) -> int | None:
    """The bound that the engine's own settings put on a context."""
    if isinstance(engine, BuiltinEngine):
        return engine.cache_tokens
    return int(flag(engine, *_CONTEXT_FLAGS) or 0) or None


def _check_context(found: CheckResults, config: AnyConfig, positions: int | None, context: int | None) -> None:
    """Check that the model has the positions that are asked of it, and that the engine allows `--context`."""
    engine = config.engine if isinstance(config, RunConfig) and not config.engine.urls else None
    asked = {"--context": context, "engine.args": flag(engine, *_CONTEXT_FLAGS) if engine else None}
    for setting, tokens in asked.items():
        if positions and tokens and tokens > positions:
            found.add(
                "context",
                f"{setting} asks for {tokens:,.0f} tokens, and the model has {positions:,} positions. Lower it, or "
                "use a copy of the model with rope_scaling in its config.json, which the trainer then reads too.",
                "problem",
            )
            return
    if engine and context and context > (limit := _engine_context(engine) or context):
        setting = "engine.cache_tokens" if isinstance(engine, BuiltinEngine) else "its context in engine.args"
        text = f"The engine ends an episode at {limit:,} tokens, short of --context. Raise {setting}."
        found.add("context", text, "warning")


def _add_split(
    report: Report,
    work: Workload,
    config: AnyConfig,
    machine: Machine,
    load: Callable[..., AnyConfig],
    given: list[str],
) -> None:
    run = config if isinstance(config, RunConfig) and not config.engine.urls else None
    if machine.nodes > 1 and not (isinstance(config, RunConfig) and not config.online):
        machine = replace(machine, nodes=1)  # It takes no [cluster].
    on_cluster = isinstance(config, RunConfig) and bool(config.cluster)
    split = suggest(work, config.trainer, run, machine, on_cluster=on_cluster)
    if split is None:
        raise LongreinError("No split of these GPUs fits, even with LoRA. It takes more of them, or less --context.")
    chosen = load(*split)
    with_keys = [override for override in split if masked(override) != override]  # They would be printed without.
    report.split = given + [override for override in split if override not in with_keys]
    report.memory_with_split = estimate(work, chosen)
    for table in (override.partition("=")[0] for override in with_keys):
        report.checks.add("cluster", f"For the split, also remove CUDA_VISIBLE_DEVICES from {table}.", "warning")

    if f"cluster.storage={STORAGE}" in split:
        text = f"In the split, replace {STORAGE} with a folder that every node mounts, or an fsspec URL."
        report.checks.add("cluster", text, "warning")
    offloads = chosen.trainer.cpu_offload or (isinstance(chosen, RunConfig) and chosen.engine.colocate)
    if run and not run.online and offloads and (nodes := megatron_nodes(work, run, machine)):
        text = (
            "The split offloads, so each pass fetches every expert from the host's memory, which is slow. Megatron "
            f"keeps experts on their GPUs, and fits on {nodes} such machines: see --nodes {nodes}."
        )
        report.checks.add("trainer", text, "warning")
