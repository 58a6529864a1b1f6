"""A config's layout and its estimate, held against a machine."""

from dataclasses import dataclass

from longrein.diagnostics.doctor.machine import Machine
from longrein.diagnostics.doctor.memory import Parts, Workload, copies, episodes_allowed, flag, offloaded
from longrein.diagnostics.doctor.needs import AnyConfig, trains
from longrein.diagnostics.doctor.results import CheckResults, Status, gb
from longrein.engines.config import BuiltinEngine, SGLangEngine, VllmEngine
from longrein.orchestrator.config import RunConfig
from longrein.trainer.config import BackendConfig, Lora

_RANK, _HOST, _ENGINE = "each trainer rank", "and on its host", "each engine device"


@dataclass(frozen=True)
class Estimate:
    name: str
    bytes: int
    parts: dict[str, int]


def estimate(work: Workload, config: AnyConfig) -> list[Estimate]:
    return [
        Estimate(name, round(sum(parts.values())), {part: round(size) for part, size in parts.items() if size})
        for name, parts in _sizes(work, config).items()
    ]


def _sizes(work: Workload, config: AnyConfig) -> dict[str, Parts]:
    sizes, run = dict[str, Parts](), config if isinstance(config, RunConfig) else None
    if trains(config):
        sizes[_RANK] = work.trainer(config.trainer)
        if work.on_gpus and (config.trainer.cpu_offload or (run and run.engine.colocate)):
            sizes[_RANK], on_host = offloaded(sizes[_RANK])
            sizes[_HOST] = {"weights, gradients and optimizer": on_host}
        else:
            name, other = ("or in full", None) if config.trainer.lora else ("or with LoRA", Lora())
            sizes[name] = work.trainer(config.trainer.model_copy(update={"lora": other}))
    if run and not run.engine.urls:
        sizes[_ENGINE] = work.engine(run.engine, run.rollout.concurrency)
    return sizes


def check_fit(found: CheckResults, work: Workload, config: AnyConfig, machine: Machine) -> None:
    sizes = _sizes(work, config)
    run = config if isinstance(config, RunConfig) and _ENGINE in sizes else None
    rank, engine, ranks = sizes.get(_RANK, {}), sizes.get(_ENGINE, {}), config.trainer.ranks * trains(config)
    if not work.on_gpus:
        if config.trainer.cpu_offload:
            found.add("devices", "trainer.cpu_offload needs a GPU to offload from. Remove it.", "problem")
        if run and isinstance(run.engine, SGLangEngine | VllmEngine) and not machine.gpus:
            found.add(
                "devices", f'As it comes, {run.engine.api} needs a GPU. Or use engine.kind = "builtin".', "warning"
            )
        together = {name: size * ranks for name, size in rank.items()}
        together["engines"] = sum(engine.values()) * (run.engine.replicas if run else 0)
        _fits(found, "The run", together, machine.host_bytes, _remedies(config.trainer))
        return
    _check_devices(found, config, run, machine)
    if rank:
        _fits(found, "A trainer rank", rank, machine.gpu_bytes, _remedies(config.trainer))
    if _HOST in sizes:
        on_host = {"state": sum(sizes[_HOST].values()) * min(ranks, len(machine.gpus))}
        _fits(found, "The trainer's host", on_host, machine.host_bytes, "Use more nodes, or LoRA.")
    if run and isinstance(run.engine, BuiltinEngine):
        _fits(found, "An engine", engine, machine.gpu_bytes, 'Use engine.kind = "sglang", with tensor_parallel.')
    elif run:
        held, wanted = work.episodes_held(run.engine, machine.gpu_bytes), run.rollout.concurrency
        text = f"The engines' caches hold {held:,} episodes at full length, and rollout.concurrency is {wanted:,}."
        if held >= wanted:
            found.add("memory", text)
        elif held:
            found.add("memory", f"{text} Lower it or add engines, or histories will be computed again.", "warning")
        else:
            fix = "Raise engine.tensor_parallel."
            status: Status = "problem" if engine["weights"] > machine.gpu_bytes else "warning"
            found.add("memory", f"An engine has no room for its weights and one episode. {fix}", status)
        if trains(run) and not run.online and work.starves(run.engine, run.rollout, machine.gpu_bytes):
            found.add("engines", _why_idle(run), "warning")


def _why_idle(run: RunConfig) -> str:
    episodes, fix = run.rollout.concurrency, "Raise rollout.concurrency"
    if episodes_allowed(run.rollout) < episodes:
        episodes, fix = episodes_allowed(run.rollout), "Raise rollout.groups_per_step or rollout.max_staleness"
    each = episodes / copies(run.engine)
    return (
        f"At most {episodes:,} episodes run at once, or {each:.2g} for each engine, so the engines' GPUs will be "
        f"mostly idle. {fix}, or give those GPUs to the trainer."
    )


def _remedies(trainer: BackendConfig) -> str:
    untried = ["trainer.activation_checkpointing"] * (not trainer.activation_checkpointing)
    untried += ["trainer.lora"] * (not trainer.lora)
    return f"Try {', '.join([*untried, 'a lower trainer.micro_batch_tokens'])}, or more GPUs."


def _fits(found: CheckResults, what: str, parts: Parts, room: float, fix: str) -> None:
    """Activations and caches follow the episodes' length, which is a guess, so they only bring a warning."""
    text = f"{what} takes about {gb(total := sum(parts.values()))}, of {gb(room)}."
    if total <= room:
        found.add("memory", text)
    elif total - parts.get("activations", 0) - parts.get("cache", 0) <= room:
        found.add("memory", f"{text} {fix}", "warning")
    else:
        found.add("memory", f"{text} {fix}", "problem")


def _check_devices(found: CheckResults, config: AnyConfig, run: RunConfig | None, machine: Machine) -> None:
    wanted = {"trainer": (config.trainer.env, config.trainer.ranks)} if trains(config) else {}
    if run:
        wanted["engine"] = run.engine.env, run.engine.replicas * run.engine.shape[0] * run.engine.shape[1]
    if getattr(config, "cluster", None):
        counts, total = [count for _, count in wanted.values()], len(machine.gpus) * machine.nodes
        if (asked := max(counts) if run and run.engine.colocate else sum(counts)) > total:
            found.add(
                "devices",
                f"The config takes {asked} GPUs, of {total}. Lower trainer.ranks or engine.replicas.",
                "problem",
            )
        return
    if machine.nodes > 1:
        if isinstance(config, RunConfig) and not config.online:
            found.add("devices", "Several nodes need a [cluster] table, with its storage.", "problem")
        else:
            found.add("devices", "This kind of run takes no [cluster], so it can use only one node.", "problem")
        return
    taken = []
    for name, (env, count) in wanted.items():
        listed = env.get("CUDA_VISIBLE_DEVICES")
        gpus = list(machine.gpus) if listed is None else listed.replace(" ", "").split(",")
        there = [gpu for gpu in gpus if gpu in machine.gpus or gpu.startswith(("GPU-", "MIG-"))]
        key = f"{name}.env.CUDA_VISIBLE_DEVICES"
        if listed != "" and len(there) < count:
            found.add("devices", f"The {name} needs {count} GPUs, and would see {len(there)}. See {key}.", "problem")
        elif name == "engine" and run and run.engine.replicas > 1 and listed is None:
            found.add("devices", f"The replicas would all take the first GPU. List theirs in {key}.", "problem")
        taken.append(set(there[:count]))
    if run and len(taken) == 2 and (both := taken[0] & taken[1]) and not run.engine.colocate:
        left_room = flag(run.engine, "--mem-fraction-static", "--gpu-memory-utilization")
        if not (left_room or isinstance(run.engine, BuiltinEngine)):
            text = f"The trainer and an engine both take GPU {min(both)}, which the engine will fill."
            found.add("devices", f"{text} Give each its own, or set engine.colocate.", "problem")
