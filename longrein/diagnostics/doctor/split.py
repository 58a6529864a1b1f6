"""Dividing a machine's GPUs between the trainer and the engines.

The search has three levels, and takes the first thing that fits: a way to train (backend, LoRA, offloading), a division
of the GPUs between the two sides, and a parallel layout for the trainer's share.
"""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from longrein.diagnostics.doctor.machine import Machine
from longrein.diagnostics.doctor.memory import Workload, model_copies, offloaded
from longrein.engines.config import BuiltinEngine, Engine
from longrein.orchestrator.config import RunConfig
from longrein.runtime.accelerator import VISIBILITY_VARIABLES, listed_devices, visibility_variable
from longrein.trainer.backends.base import Backend, installed_backends
from longrein.trainer.config import BackendConfig, Lora
from longrein.trainer.layouts import ParallelLayout

STORAGE = "/shared/longrein"
"""A placeholder for the cluster's storage, which only the user knows."""

_SettingValues = dict[str, Any]
_PARALLEL_SIZES = (1, 2, 4, 8, 16)
_PIPELINE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
_EXPERT_SIZES = (*_PARALLEL_SIZES, 32, 64)
_NODE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MAX_FILL = 0.9
"""The share of a device that may be planned. The rest is for the allocator's waste, and the estimate's error."""
_BUSY_CALLS = 16
"""The number of episodes to give each engine, if its cache holds them."""


@dataclass(frozen=True, kw_only=True)
class _WayToTrain:
    trainer: BackendConfig
    colocate: bool = False
    """Whether the engines share the trainer's GPUs."""


@dataclass(frozen=True, kw_only=True)
class _Division:
    ranks: int
    engine: _SettingValues
    """The keys of `[engine]` that fill the engines' share of the GPUs."""


@dataclass(frozen=True, kw_only=True)
class _FittingSplit:
    trainer: _SettingValues
    engine: _SettingValues


def suggest_split(
    workload: Workload, trainer: BackendConfig, run: RunConfig | None, machine: Machine, *, on_cluster: bool
) -> list[str] | None:
    """Return overrides that make a config fit the machines, or None if nothing does.

    `run` is the whole config if it starts engines, and None if the trainer gets every GPU.
    """
    for way in _ways_to_train(workload, trainer, run, machine):
        split = _first_fit(workload, way, run, machine)
        if split is None:
            continue
        changes = _trainer_changes(trainer, way, split)
        if run is not None:
            changes |= _engine_changes(run, way, split)
            changes |= _rollout_changes(workload, run, way, run.engine.model_copy(update=split.engine), machine)
        if not on_cluster and machine.nodes > 1:
            changes |= _cluster_changes(trainer, run)
        elif not on_cluster:
            changes |= _device_changes(trainer, run, machine, ranks=split.trainer["ranks"])
        return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items()]
    return None


def megatron_nodes(workload: Workload, run: RunConfig, machine: Machine) -> int | None:
    """Return a larger number of such machines on which Megatron would train a mixture of experts, if there is one."""
    megatron = Backend.model_validate("megatron")
    if not megatron.suits_mixture(workload.model.config["model_type"]):
        return None
    way = _WayToTrain(trainer=run.trainer.model_copy(update={"backend": megatron, "cpu_offload": False}))
    for nodes in _NODE_COUNTS:
        if nodes > machine.nodes and _first_fit(workload, way, run, replace(machine, nodes=nodes)):
            return nodes
    return None


def _ways_to_train(
    workload: Workload, trainer: BackendConfig, run: RunConfig | None, machine: Machine
) -> Iterator[_WayToTrain]:
    """Yield the ways to train, best first: as configured, then with offloading, then colocated, and last with LoRA."""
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
            yield _WayToTrain(
                trainer=trainer.model_copy(update={"backend": backend, "lora": lora, "cpu_offload": False})
            )
        if "cpu_offload" in trainer.backend.supported_settings:
            offloading = trainer.model_copy(update={"lora": lora, "cpu_offload": True})
            yield _WayToTrain(trainer=offloading)
            if run is not None and not run.online:
                yield _WayToTrain(trainer=offloading, colocate=True)


def _first_fit(workload: Workload, way: _WayToTrain, run: RunConfig | None, machine: Machine) -> _FittingSplit | None:
    """Return the best division of the GPUs in which the trainer has a layout that fits."""
    if run is None:
        divisions = [_Division(ranks=machine.total_gpus, engine={})]
    else:
        divisions = _divisions(workload, run, machine, colocate=way.colocate)
    too_small = set()
    for division in divisions:
        if division.ranks in too_small:
            continue
        layout = _fitting_layout(workload, way.trainer, division.ranks, machine)
        if layout is not None:
            return _FittingSplit(trainer=layout, engine=division.engine)
        too_small.add(division.ranks)
    return None


def _divisions(workload: Workload, run: RunConfig, machine: Machine, *, colocate: bool) -> list[_Division]:
    """Return the divisions whose engines fit: first those that hold the most episodes, and then the most even."""
    total = machine.total_gpus
    unit = len(machine.gpus) if machine.nodes > 1 else 1  # Several nodes are divided whole.
    rank_counts = [total] if colocate else list(range(unit, total, unit))
    scored = []
    for ranks in rank_counts:
        engine_gpus = total if colocate else total - ranks
        for settings in _engine_layouts(workload, run.engine, engine_gpus, machine):
            held = _episodes_served(workload, run.engine.model_copy(update=settings), run.rollout.concurrency, machine)
            if held > 0:
                imbalance = abs(2 * ranks - total)
                gpus_per_replica = engine_gpus // settings["replicas"]
                scored.append(((-held, imbalance, gpus_per_replica), _Division(ranks=ranks, engine=settings)))
    scored.sort(key=lambda pair: pair[0])
    return [division for _, division in scored]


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


def _fitting_layout(workload: Workload, trainer: BackendConfig, ranks: int, machine: Machine) -> _SettingValues | None:
    """Return the config's own layout if it fits, or else the one that splits the model least.

    Activation checkpointing is tried before any further split, as it costs less.
    """
    checkpointing_choices = [trainer.activation_checkpointing]
    if not trainer.activation_checkpointing and "activation_checkpointing" in trainer.backend.supported_settings:
        checkpointing_choices.append(True)
    has_linear_attention = any(layer.kv_size == 0 for layer in workload.model.layers)
    for layout in _layouts_by_cost(trainer, ranks, machine):
        if layout.context_parallel > 1 and has_linear_attention:
            continue
        if trainer.layout_unsupported_reason(layout, workload.model.config):
            continue
        for checkpointing in checkpointing_choices:
            settings = asdict(layout) | {"activation_checkpointing": checkpointing}
            if _trainer_fits(workload, trainer.model_copy(update=settings), machine):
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


def _trainer_fits(workload: Workload, trainer: BackendConfig, machine: Machine) -> bool:
    on_gpu = workload.trainer_memory(trainer)
    if trainer.cpu_offload:
        on_gpu, host_bytes = offloaded(on_gpu)
        ranks_per_node = min(trainer.ranks, len(machine.gpus))
        if host_bytes * ranks_per_node >= machine.host_bytes * _MAX_FILL:
            return False
    return sum(on_gpu.values()) < machine.gpu_bytes * _MAX_FILL


def _trainer_changes(trainer: BackendConfig, way: _WayToTrain, split: _FittingSplit) -> _SettingValues:
    changes: _SettingValues = {}
    if way.trainer.backend != trainer.backend:
        changes["trainer.backend"] = way.trainer.backend.kind
    cpu_offload = way.trainer.cpu_offload and not way.colocate  # Colocation offloads without being told to.
    changes |= _changed("trainer", trainer, split.trainer | {"cpu_offload": cpu_offload})
    if way.trainer.lora and not trainer.lora:
        changes["trainer.lora.rank"] = way.trainer.lora.rank
    return changes


def _engine_changes(run: RunConfig, way: _WayToTrain, split: _FittingSplit) -> _SettingValues:
    changes = _changed("engine", run.engine, split.engine | {"colocate": way.colocate})
    if way.trainer.lora and run.engine.kv == "keep":
        changes["engine.kv"] = "discard"
    return changes


def _rollout_changes(
    workload: Workload, run: RunConfig, way: _WayToTrain, engine: Engine, machine: Machine
) -> _SettingValues:
    """Ask for enough episodes at once to keep the engines busy, and for steps large enough to allow that many."""
    rollout = run.rollout
    if way.colocate:
        rollout = rollout.model_copy(update={"max_staleness": 0})
    settings = {"max_staleness": rollout.max_staleness}
    may_raise = not run.online and not isinstance(engine, BuiltinEngine)
    if may_raise and workload.engines_starve(engine, rollout, machine.gpu_bytes):
        episodes = min(_BUSY_CALLS * model_copies(engine), workload.episodes_held(engine, machine.gpu_bytes))
        groups = math.ceil(episodes / (rollout.group_size * (rollout.max_staleness + 1)))
        settings["concurrency"] = max(episodes, rollout.concurrency)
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


def _device_changes(trainer: BackendConfig, run: RunConfig | None, machine: Machine, *, ranks: int) -> _SettingValues:
    """Give the trainer the last GPUs, and the engines the others. If there are no others, the engines share them."""
    changes = {}
    trainer_gpus = ",".join(machine.gpus[-ranks:])
    if listed_devices(trainer.env) != trainer_gpus:
        changes[f"trainer.env.{visibility_variable(trainer.env)}"] = trainer_gpus
    engine_gpus = ",".join(machine.gpus[:-ranks] or machine.gpus)
    if run is not None and listed_devices(run.engine.env) != engine_gpus:
        changes[f"engine.env.{visibility_variable(run.engine.env)}"] = engine_gpus
    return changes


def _changed(table: str, config: object, settings: _SettingValues) -> _SettingValues:
    """Return the settings that differ from a table's, under their dotted keys."""
    return {f"{table}.{key}": value for key, value in settings.items() if getattr(config, key) != value}
