"""Dividing a machine's GPUs between the trainer and the engines.

The search takes the first way to train (backend, LoRA, offloading) that fits. Within it, for each of the three ways to
share GPUs, it finds a division of the GPUs and a parallel layout for the trainer's part, and then weighs those three.
"""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from longrein.diagnostics.doctor.host import models_on_host
from longrein.diagnostics.doctor.machine import Machine
from longrein.diagnostics.doctor.memory import Workload, model_copies
from longrein.engines.config import BuiltinEngine, Engine
from longrein.orchestrator.config import RunConfig
from longrein.runtime.accelerator import VISIBILITY_VARIABLES, listed_devices, visibility_variable
from longrein.trainer.backends.base import Backend, installed_backends
from longrein.trainer.config import BackendConfig, Lora
from longrein.trainer.layouts import ParallelLayout

STORAGE = "/shared/longrein"
"""A placeholder for the cluster's storage, which only the user knows."""

_SettingValues = dict[str, Any]
_Sharing = Literal["none", "some", "all"]
"""How many of the engines' GPUs are the trainer's too."""
_SHARINGS: tuple[_Sharing, ...] = ("none", "some", "all")
_PARALLEL_SIZES = (1, 2, 4, 8, 16)
_PIPELINE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
_EXPERT_SIZES = (*_PARALLEL_SIZES, 32, 64)
_NODE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MAX_FILL = 0.9
"""The share of a device that may be planned. The rest is for the allocator's waste, and the estimate's error."""
_BUSY_CALLS = 16
"""The number of episodes to give each engine, if its cache holds them."""


@dataclass(frozen=True, kw_only=True)
class SuggestedSplit:
    """The doctor's advice on dividing the GPUs."""

    overrides: list[str]
    weighing: str | None
    """What each way of sharing GPUs would give, and which was chosen. None for a run with no engines."""


@dataclass(frozen=True, kw_only=True)
class _Division:
    ranks: int
    engine: _SettingValues
    """The keys of `[engine]` that fill the engines' share of the GPUs."""
    episodes: int = 0
    """How many of the run's episodes those engines hold."""


@dataclass(frozen=True, kw_only=True)
class _FittingSplit:
    division: _Division
    layout: _SettingValues
    """The keys of `[trainer]` with which it fits on its ranks."""


def suggest_split(
    workload: Workload, trainer: BackendConfig, run: RunConfig | None, machine: Machine, *, on_cluster: bool
) -> SuggestedSplit | None:
    """Return overrides that make a config fit the machines, or None if nothing does.

    `run` is the whole config if it starts engines, and None if the trainer gets every GPU.
    """
    for way in _ways_to_train(workload, trainer, machine):
        splits = _fitting_splits(workload, way, run, machine)
        if not splits:
            continue
        sharing = _choose_sharing(splits, run)
        division = splits[sharing].division
        changes = _trainer_changes(trainer, way, splits[sharing].layout)
        weighing = None
        if run is not None:
            changes |= _engine_changes(run, way, division)
            changes |= _rollout_changes(workload, run, sharing, run.engine.model_copy(update=division.engine), machine)
            weighing = _describe_weighing(workload, splits, sharing, run, machine)
        if not on_cluster and machine.nodes > 1:
            changes |= _cluster_changes(trainer, run)
        elif not on_cluster:
            changes |= _device_changes(trainer, run, machine, sharing, ranks=division.ranks)
        overrides = [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items()
        ]
        return SuggestedSplit(overrides=overrides, weighing=weighing)
    return None


def megatron_nodes(workload: Workload, run: RunConfig, machine: Machine) -> int | None:
    """Return a larger number of such machines on which Megatron would train a mixture of experts, if there is one."""
    megatron = Backend.model_validate("megatron")
    if not megatron.suits_mixture(workload.model.config["model_type"]):
        return None
    trainer = run.trainer.model_copy(update={"backend": megatron, "cpu_offload": False})
    for nodes in _NODE_COUNTS:
        if nodes > machine.nodes and _fitting_splits(workload, trainer, run, replace(machine, nodes=nodes)):
            return nodes
    return None


def _ways_to_train(workload: Workload, trainer: BackendConfig, machine: Machine) -> Iterator[BackendConfig]:
    """Yield the ways to train, best first: as configured, then with offloading, and last with LoRA."""
    backends = [trainer.backend]
    if trainer.backend.kind == Backend.default_kind:
        model_type = workload.model.config["model_type"]
        expert_parallel = [backend for backend in installed_backends() if backend.suits_mixture(model_type)]
        # FSDP gathers every expert of a layer on every rank in each pass, which is slow between machines.
        if machine.nodes > 1 and "backend" not in trainer.model_fields_set:
            backends = expert_parallel + backends
        else:
            backends += expert_parallel
    loras = [trainer.lora]
    if trainer.lora is None and "lora" in trainer.backend.supported_settings:
        loras.append(Lora())
    for lora in loras:
        for backend in backends:
            yield trainer.model_copy(update={"backend": backend, "lora": lora, "cpu_offload": False})
        if "cpu_offload" in trainer.backend.supported_settings:
            yield trainer.model_copy(update={"lora": lora, "cpu_offload": True})


def _fitting_splits(
    workload: Workload, trainer: BackendConfig, run: RunConfig | None, machine: Machine
) -> dict[_Sharing, _FittingSplit]:
    """Return, for each way of sharing that can, the best division of the GPUs in which the trainer fits."""
    sharings = _SHARINGS if trainer.backend.supports_colocation else _SHARINGS[:1]
    splits: dict[_Sharing, _FittingSplit] = {}
    for sharing in sharings:
        split = _first_fit(workload, trainer, run, machine, sharing)
        if split is not None:
            splits[sharing] = split
    return splits


def _first_fit(
    workload: Workload, trainer: BackendConfig, run: RunConfig | None, machine: Machine, sharing: _Sharing
) -> _FittingSplit | None:
    layouts: dict[int, _SettingValues | None] = {}
    for division in _divisions(workload, run, machine, sharing):
        ranks = division.ranks
        if ranks not in layouts:
            layouts[ranks] = _fitting_layout(workload, trainer, ranks, machine, colocated=sharing != "none")
        layout = layouts[ranks]
        if layout is None:
            continue
        engine = None if run is None else run.engine.model_copy(update=division.engine)
        on_host = models_on_host(workload, trainer.model_copy(update=layout), engine, machine)
        if sum(on_host.values()) < machine.host_bytes * _MAX_FILL:
            return _FittingSplit(division=division, layout=layout)
    return None


def _choose_sharing(splits: dict[_Sharing, _FittingSplit], run: RunConfig | None) -> _Sharing:
    """Keep the sharing that a config asks for, if it fits. Otherwise share no more than the caches need."""
    if run is None:
        return "none"
    if run.engine.dedicated_replicas and "some" in splits:
        return "some"
    if run.rollout.max_staleness == 0 and "all" in splits:  # The two sides take turns anyway.
        return "all"
    return max(splits, key=lambda sharing: splits[sharing].division.episodes)


def _describe_weighing(
    workload: Workload, splits: dict[_Sharing, _FittingSplit], chosen: _Sharing, run: RunConfig, machine: Machine
) -> str:
    sentences = [f"The split shares {chosen} of the GPUs."]
    for sharing in _SHARINGS:
        if sharing not in splits:
            sentences.append(f"Sharing {sharing} does not fit.")
            continue
        division = splits[sharing].division
        engine = run.engine.model_copy(update=division.engine)
        held = workload.episodes_held(engine, machine.gpu_bytes)
        sentence = f"Sharing {sharing}, the trainer has {division.ranks:,} and the caches hold {held:,} episodes"
        if sharing == "some":
            sentence += f", or {held * engine.dedicated_replicas // engine.replicas:,} during a step"
        sentences.append(f"{sentence}.")
    return " ".join(sentences)


def _divisions(workload: Workload, run: RunConfig | None, machine: Machine, sharing: _Sharing) -> list[_Division]:
    """Return the divisions whose engines fit: first those that hold the most episodes, and then the most even."""
    total = machine.total_gpus
    if run is None:
        return [_Division(ranks=total, engine={})] if sharing == "none" else []
    if run.online and sharing == "all":  # Its agents call at any time.
        return []
    unit = len(machine.gpus) if machine.nodes > 1 else 1  # Several nodes are divided whole.
    rank_counts = [total] if sharing == "all" else list(range(unit, total, unit))
    divisions = []
    for ranks in rank_counts:
        engine_gpus = total - ranks if sharing == "none" else total
        for layout in _engine_layouts(workload, run.engine, engine_gpus, machine):
            outside_trainer, straddling = divmod(total - ranks, engine_gpus // layout["replicas"])
            dedicated = outside_trainer if sharing == "some" else 0
            settings = layout | {"colocate": sharing != "none", "dedicated_replicas": dedicated}
            held = _episodes_served(workload, run.engine.model_copy(update=settings), run.rollout.concurrency, machine)
            if held > 0 and not straddling:
                divisions.append(_Division(ranks=ranks, engine=settings, episodes=held))

    def cost(division: _Division) -> tuple[int, int, int, int]:
        return -division.episodes, abs(2 * division.ranks - total), division.ranks, -division.engine["replicas"]

    return sorted(divisions, key=cost)


def _engine_layouts(workload: Workload, engine: Engine, gpus: int, machine: Machine) -> Iterator[_SettingValues]:
    """Yield each way to fill so many GPUs with replicas, which take part of a node or several whole nodes."""
    if isinstance(engine, BuiltinEngine):
        yield {"replicas": gpus}
        return
    per_node = len(machine.gpus)
    shapes = [(size, 1) for size in _PARALLEL_SIZES if size <= per_node]
    shapes += [(per_node, nodes) for nodes in _PARALLEL_SIZES if 1 < nodes <= machine.nodes]
    for tensor_parallel, nodes in shapes:
        replicas, left_over = divmod(gpus, tensor_parallel * nodes)
        if left_over == 0 and workload.model.config["num_attention_heads"] % tensor_parallel == 0:
            yield {
                "replicas": replicas,
                "tensor_parallel": tensor_parallel,
                "pipeline_parallel": nodes,
                "nodes": nodes,
                "data_parallel": 1,
                "expert_parallel": 1,
            }


def _episodes_served(workload: Workload, engine: Engine, concurrency: int, machine: Machine) -> int:
    """Return how many of the run's episodes the engines hold. For the built-in one, only say 1 if it fits at all."""
    if isinstance(engine, BuiltinEngine):
        fits = sum(workload.engine_memory(engine, concurrency).values()) < machine.gpu_bytes * _MAX_FILL
        return 1 if fits else 0
    return min(concurrency, workload.episodes_held(engine, machine.gpu_bytes))


def _fitting_layout(
    workload: Workload, trainer: BackendConfig, ranks: int, machine: Machine, *, colocated: bool
) -> _SettingValues | None:
    """Return the config's own layout if it fits, or else the one that splits the model least.

    Activation checkpointing is tried before any further split, as it costs less.
    """
    checkpointing_choices = [trainer.activation_checkpointing]
    if not trainer.activation_checkpointing and "activation_checkpointing" in trainer.backend.supported_settings:
        checkpointing_choices.append(True)
    for layout in _layouts_by_cost(trainer, ranks, machine):
        if trainer.layout_unsupported_reason(layout, workload.model.config):
            continue
        for checkpointing in checkpointing_choices:
            settings = asdict(layout) | {"activation_checkpointing": checkpointing}
            footprint = workload.rank_footprint(trainer.model_copy(update=settings), colocated=colocated)
            if sum(footprint.on_device.values()) < machine.gpu_bytes * _MAX_FILL:
                return settings
    return None


def _layouts_by_cost(trainer: BackendConfig, ranks: int, machine: Machine) -> list[ParallelLayout]:
    def cost(layout: ParallelLayout) -> tuple[bool, float, int]:
        nodes_spanned = max(1, layout.expert_parallel / len(machine.gpus))
        return layout != trainer.layout, layout.model_parallel * nodes_spanned, layout.expert_parallel

    layouts = []
    sizes = itertools.product(_PARALLEL_SIZES, _PARALLEL_SIZES, _PIPELINE_SIZES, _EXPERT_SIZES)
    for tensor, context, pipeline, expert in sizes:
        if tensor <= len(machine.gpus) and ranks % (tensor * context * pipeline) == 0:
            layout = ParallelLayout(
                ranks=ranks,
                tensor_parallel=tensor,
                context_parallel=context,
                pipeline_parallel=pipeline,
                expert_parallel=expert,
            )
            layouts.append(layout)
    return sorted(layouts, key=cost)


def _trainer_changes(trainer: BackendConfig, way: BackendConfig, layout: _SettingValues) -> _SettingValues:
    changes: _SettingValues = {}
    if way.backend != trainer.backend:
        changes["trainer.backend"] = way.backend.kind
    changes |= _changed("trainer", trainer, layout | {"cpu_offload": way.cpu_offload})
    if way.lora and not trainer.lora:
        changes["trainer.lora.rank"] = way.lora.rank
    return changes


def _engine_changes(run: RunConfig, way: BackendConfig, division: _Division) -> _SettingValues:
    changes = _changed("engine", run.engine, division.engine)
    if way.lora and run.engine.kv == "keep":
        changes["engine.kv"] = "discard"
    return changes


def _rollout_changes(
    workload: Workload, run: RunConfig, sharing: _Sharing, engine: Engine, machine: Machine
) -> _SettingValues:
    """Ask for enough episodes at once to keep the engines busy, but for no more than their caches hold."""
    rollout = run.rollout
    if sharing == "all":
        rollout = rollout.model_copy(update={"max_staleness": 0})
    settings = {"max_staleness": rollout.max_staleness}
    if not run.online and not isinstance(engine, BuiltinEngine):
        held = workload.episodes_held(engine, machine.gpu_bytes)
        settings["concurrency"] = min(rollout.concurrency, held)
        if workload.engines_starve(engine, rollout, machine.gpu_bytes):
            episodes = min(_BUSY_CALLS * model_copies(engine), held)
            groups = math.ceil(episodes / (rollout.group_size * (rollout.max_staleness + 1)))
            settings["concurrency"] = max(episodes, settings["concurrency"])
            settings["groups_per_step"] = max(groups, rollout.groups_per_step)
    return _changed("rollout", run.rollout, settings)


def _cluster_changes(trainer: BackendConfig, run: RunConfig | None) -> _SettingValues:
    """Move a config to a cluster, where Ray deals out the GPUs and so none may be listed."""
    envs = {"trainer": trainer.env}
    if run is not None:
        envs["engine"] = run.engine.env
    changes = {"cluster.storage": STORAGE}
    for table, env in envs.items():
        if listed_devices(env) is not None:  # An override cannot remove a key, so it gives the whole table again.
            others = [f"{json.dumps(name)}={json.dumps(env[name])}" for name in env if name not in VISIBILITY_VARIABLES]
            changes[f"{table}.env"] = "{" + ",".join(others) + "}"
    return changes


def _device_changes(
    trainer: BackendConfig, run: RunConfig | None, machine: Machine, sharing: _Sharing, *, ranks: int
) -> _SettingValues:
    """Give the trainer the last GPUs, and the engines the others or, if they share any, all."""
    changes = {}
    trainer_gpus = ",".join(machine.gpus[-ranks:])
    if listed_devices(trainer.env) != trainer_gpus:
        changes[f"trainer.env.{visibility_variable(trainer.env)}"] = trainer_gpus
    engine_gpus = ",".join(machine.gpus[:-ranks] if sharing == "none" else machine.gpus)
    if run is not None and listed_devices(run.engine.env) != engine_gpus:
        changes[f"engine.env.{visibility_variable(run.engine.env)}"] = engine_gpus
    return changes


def _changed(table: str, config: object, settings: _SettingValues) -> _SettingValues:
    """Return the settings that differ from a table's, under their dotted keys."""
    return {f"{table}.{key}": value for key, value in settings.items() if getattr(config, key) != value}
