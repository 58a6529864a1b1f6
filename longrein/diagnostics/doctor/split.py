"""Dividing a machine's GPUs between the trainer and the engines."""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from longrein.diagnostics.doctor.machine import Machine
from longrein.diagnostics.doctor.memory import Workload, copies, offloaded
from longrein.engines.config import BuiltinEngine, Engine
from longrein.orchestrator.config import RunConfig
from longrein.trainer.backends.base import Backend, installed_backends
from longrein.trainer.config import BackendConfig, Lora
from longrein.trainer.layouts import ParallelLayout

Keys = dict[str, Any]
_SIZES = (1, 2, 4, 8, 16)
_STAGES = (1, 2, 3, 4, 6, 8, 12, 16)
_EXPERT_SIZES = (*_SIZES, 32, 64)
_FILL = 0.9
"""Of a GPU. The rest is for the allocator's waste, and the estimate's error."""
_VISIBLE = "CUDA_VISIBLE_DEVICES"
STORAGE = "/shared/longrein"
"""Stands for the cluster's storage, which only the user knows."""
_BUSY_CALLS = 16
"""The episodes to give each engine, if its cache holds them."""


def suggest(
    work: Workload, trainer: BackendConfig, run: RunConfig | None, machine: Machine, *, on_cluster: bool
) -> list[str] | None:
    """Overrides that make a config fit the machines, or None if nothing does. `run` is given if it starts engines."""
    for candidate, colocate in _candidates(work, trainer, run, machine):
        if (fit := _first_fit(work, candidate, run, machine, colocate)) is None:
            continue
        layout, engine = fit
        layout = layout | {"cpu_offload": candidate.cpu_offload and not colocate}
        keys: Keys = {}
        if candidate.backend != trainer.backend:
            keys["trainer.backend"] = candidate.backend.kind
        keys |= _changes("trainer", trainer, layout)
        if candidate.lora and not trainer.lora:
            keys["trainer.lora.rank"] = candidate.lora.rank
        if run:
            keys |= _changes("engine", run.engine, engine | {"colocate": colocate})
            if candidate.lora and run.engine.kv == "keep":
                keys["engine.kv"] = "discard"
            keys |= _rollout(work, run, run.engine.model_copy(update=engine), machine, colocate)
        if machine.nodes > 1 and not on_cluster:
            keys |= _cluster(trainer, run)
        elif not on_cluster:
            ranks, total = layout["ranks"], len(machine.gpus)
            keys |= _devices(trainer, run, machine.gpus[-ranks:], machine.gpus[: total - ranks or total])
        return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in keys.items()]
    return None


def megatron_nodes(work: Workload, run: RunConfig, machine: Machine) -> int | None:
    """A larger number of such machines on which Megatron would train a mixture of experts, if there is one."""
    megatron = Backend.model_validate("megatron")
    if not megatron.suits_mixture(work.model.config["model_type"]):
        return None
    trainer = run.trainer.model_copy(update={"backend": megatron, "cpu_offload": False})
    counts = (count for count in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64) if count > machine.nodes)
    return next((n for n in counts if _first_fit(work, trainer, run, replace(machine, nodes=n), False)), None)


def _candidates(
    work: Workload, trainer: BackendConfig, run: RunConfig | None, machine: Machine
) -> Iterator[tuple[BackendConfig, bool]]:
    """The ways to train, best first, each with whether the engines share the trainer's GPUs."""
    backends = [trainer.backend]
    if trainer.backend.kind == Backend.default_kind:
        model_type = work.model.config["model_type"]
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
            yield trainer.model_copy(update={"backend": backend, "lora": lora, "cpu_offload": False}), False
        if "cpu_offload" in trainer.backend.supported_settings:
            offloading = trainer.model_copy(update={"lora": lora, "cpu_offload": True})
            yield offloading, False
            if run and not run.online:
                yield offloading, True


def _first_fit(
    work: Workload, trainer: BackendConfig, run: RunConfig | None, machine: Machine, colocate: bool
) -> tuple[Keys, Keys] | None:
    """The trainer's layout and the engines' keys, for the best division of the GPUs in which the trainer fits."""
    divisions = _divisions(work, run, machine, colocate) if run else [({}, len(machine.gpus) * machine.nodes)]
    layout_for = functools.cache(lambda ranks: _layout(work, trainer, ranks, machine))
    return next(((layout, engine) for engine, ranks in divisions if (layout := layout_for(ranks))), None)


def _rollout(work: Workload, run: RunConfig, engine: Engine, machine: Machine, colocate: bool) -> Keys:
    """Enough episodes at once to keep these engines busy, and steps that are large enough to allow that many."""
    rollout = run.rollout.model_copy(update={"max_staleness": 0}) if colocate else run.rollout
    keys: Keys = {"max_staleness": rollout.max_staleness}
    if not (run.online or isinstance(engine, BuiltinEngine)) and work.starves(engine, rollout, machine.gpu_bytes):
        wanted = min(_BUSY_CALLS * copies(engine), work.episodes_held(engine, machine.gpu_bytes))
        groups = math.ceil(wanted / (rollout.group_size * (rollout.max_staleness + 1)))
        keys["concurrency"] = max(wanted, rollout.concurrency)
        keys["groups_per_step"] = max(groups, rollout.groups_per_step)
    return _changes("rollout", run.rollout, keys)


def _cluster(trainer: BackendConfig, run: RunConfig | None) -> Keys:
    """What moves a config to a cluster, where Ray deals out the GPUs and so none may be listed."""
    keys = {"cluster.storage": STORAGE}
    for table, env in {"trainer": trainer.env, "engine": run.engine.env if run else {}}.items():
        if _VISIBLE in env:
            others = [f"{json.dumps(name)}={json.dumps(value)}" for name, value in env.items() if name != _VISIBLE]
            keys[f"{table}.env"] = f"{{{','.join(others)}}}"
    return keys


def _divisions(work: Workload, run: RunConfig, machine: Machine, colocate: bool) -> Iterator[tuple[Keys, int]]:
    """The engines' keys and the trainer's ranks: first those whose caches hold every episode, then the most even."""
    each, options = len(machine.gpus), []
    total, builtin = each * machine.nodes, isinstance(run.engine, BuiltinEngine)
    sizes = [(tensor, 1) for tensor in _SIZES if tensor <= each] + [(each, n) for n in _SIZES[1:] if n <= machine.nodes]
    for ranks in [total] if colocate else range(unit := each if machine.nodes > 1 else 1, total, unit):
        for tensor, nodes in sizes[:1] if builtin else sizes:
            gpus, size = total - ranks or total, tensor * nodes
            if gpus % size or work.model.config["num_attention_heads"] % tensor:
                continue
            keys = {"replicas": gpus // size}
            if not builtin:
                keys |= {"tensor_parallel": tensor, "pipeline_parallel": nodes, "nodes": nodes}
                keys |= {"data_parallel": 1, "expert_parallel": 1}
            if held := _held(work, run.engine.model_copy(update=keys), run.rollout.concurrency, machine):
                options.append(((-held, abs(2 * ranks - total), size), keys, ranks))
    return ((keys, ranks) for _, keys, ranks in sorted(options, key=lambda option: option[0]))


def _held(work: Workload, engine: Engine, concurrency: int, machine: Machine) -> int:
    if isinstance(engine, BuiltinEngine):
        return sum(work.engine(engine, concurrency).values()) < machine.gpu_bytes * _FILL
    return min(concurrency, work.episodes_held(engine, machine.gpu_bytes))


def _layout(work: Workload, trainer: BackendConfig, ranks: int, machine: Machine) -> Keys | None:
    """The config's own if it fits, or else the one that splits least. To compute layers again is cheaper."""

    def cost(layout: ParallelLayout) -> tuple[bool, float, int]:
        across_nodes = max(1, layout.expert_parallel / len(machine.gpus))
        return layout != trainer.layout, layout.model_parallel * across_nodes, layout.expert_parallel

    layouts = [
        ParallelLayout(
            ranks=ranks,
            tensor_parallel=tensor,
            context_parallel=context,
            pipeline_parallel=stages,
            expert_parallel=expert,
        )
        for tensor, context, stages, expert in itertools.product(_SIZES, _SIZES, _STAGES, _EXPERT_SIZES)
        if ranks % (tensor * context * stages) == 0
    ]
    for layout in sorted(layouts, key=cost):
        if layout.tensor_parallel > len(machine.gpus) or trainer.layout_unsupported_reason(layout, work.model.config):
            continue
        if layout.context_parallel > 1 and not all(layer.cached for layer in work.model.layers):
            continue
        for again in (
            trainer.activation_checkpointing,
            "activation_checkpointing" in trainer.backend.supported_settings,
        ):
            keys = asdict(layout) | {"activation_checkpointing": again}
            parts, on_host = work.trainer(trainer.model_copy(update=keys)), 0.0
            if trainer.cpu_offload:
                parts, on_host = offloaded(parts)
            on_host *= min(ranks, len(machine.gpus))
            if sum(parts.values()) < machine.gpu_bytes * _FILL and on_host < machine.host_bytes * _FILL:
                return keys
    return None


def _changes(table: str, config: object, keys: Keys) -> Keys:
    return {f"{table}.{key}": value for key, value in keys.items() if getattr(config, key) != value}


def _devices(trainer: BackendConfig, run: RunConfig | None, ranks: tuple[str, ...], engines: tuple[str, ...]) -> Keys:
    tables = {"trainer": (trainer.env, ranks)} | ({"engine": (run.engine.env, engines)} if run else {})
    wanted = {f"{name}.env.{_VISIBLE}": (env.get(_VISIBLE), ",".join(ids)) for name, (env, ids) in tables.items()}
    return {key: new for key, (old, new) in wanted.items() if old != new}
