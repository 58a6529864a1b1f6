"""The memory that a config's trainer and engines will take, in bytes."""

import itertools
from dataclasses import dataclass

from longrein.diagnostics.doctor.shapes import Shape
from longrein.engines.config import BuiltinEngine, Engine
from longrein.rollout.config import RolloutConfig
from longrein.trainer.config import BackendConfig, TrainerConfig

Parts = dict[str, float]
_RUNTIME = {True: 3e9, False: 1e9}
"""On a GPU: CUDA, NCCL and chunks of logits. On a CPU: Python, torch, those chunks and malloc's waste."""
_ENGINE_SHARE = 0.83
"""Of a GPU, for weights and cache. SGLang takes about this of 80 GB, and vLLM a little more."""
_FEW_CALLS = 8
"""With fewer episodes than this, an engine's GPUs mostly wait for their memory."""


@dataclass(frozen=True)
class Workload:
    model: Shape
    teacher: Shape | None
    context: int
    """Tokens in a long episode."""
    on_gpus: bool

    def trainer(self, config: BackendConfig) -> Parts:
        """For each rank. With `cpu_offload`, the first two are in the host's memory."""
        model, width = self.model, 2 if (config.precision or ("bf16" if self.on_gpus else "fp32")) == "bf16" else 4
        recipe = config if isinstance(config, TrainerConfig) else None
        learners, trained = 1 + bool(recipe and recipe.has_critic), model.trained(config.lora)
        frozen = [model] * (learners if config.lora else bool(recipe and recipe.active_kl))
        weights = sum(_share(each, config) for each in [*frozen, *filter(None, [self.teacher])]) * width
        own = _share(model, config) * trained / model.parameters
        gathered = 0.0
        if config.backend == "megatron":  # Only the masters and Adam's moments are divided among all ranks.
            weights, state = weights + learners * own * width, learners * (own * 4 + trained * 12 / config.ranks)
        else:  # In fp32 the rounded weights are a copy of the masters.
            weights, state = weights + learners * own * 4, learners * own * (12 + 4 * (width == 4))
            whole = model.embeddings + 2 * max(layer.parameters for layer in model.layers) / config.tensor_parallel
            gathered = whole * (width if config.lora else 2 * width + 4)
        parts = {"weights": weights, "gradients and optimizer": state, "gathered layers": gathered}
        return parts | {"activations": self._activations(config, width), "runtime": _RUNTIME[self.on_gpus]}

    def _activations(self, config: BackendConfig, width: int) -> float:
        hidden: int = self.model.config["hidden_size"]
        # Each of a layer's two norms keeps its input in fp32, and two more copies.
        layers = [each.kept * width / config.tensor_parallel + hidden * (8 + 4 * width) for each in self.model.layers]
        kept: float = len(layers) * hidden * width + max(layers) if config.activation_checkpointing else sum(layers)
        return (kept + max(layers)) * max(self.context, config.micro_batch_tokens) / config.context_parallel

    def engine(self, config: Engine, concurrency: int) -> Parts:
        """For each of its GPUs, with every episode at full length."""
        ways = getattr(config, "tensor_parallel", 1) * getattr(config, "pipeline_parallel", 1)
        parts = {"weights": self.model.parameters * self._engine_width / ways}
        if isinstance(config, BuiltinEngine):
            return parts | {"cache": self._cache(config, config.cache_tokens), "runtime": _RUNTIME[self.on_gpus]}
        return parts | {"cache": self._cache(config, self.context) * -(-concurrency // copies(config))}

    def episodes_held(self, config: Engine, gpu_bytes: float) -> int:
        """At full length, in the caches of all replicas."""
        if isinstance(config, BuiltinEngine):
            return config.replicas * (config.cache_tokens // self.context)
        share = flag(config, "--mem-fraction-static", "--gpu-memory-utilization") or _ENGINE_SHARE
        room = gpu_bytes * share - self.engine(config, 0)["weights"]
        return copies(config) * max(0, int(room // max(1, self._cache(config, self.context))))

    def starves(self, config: Engine, rollout: RolloutConfig, gpu_bytes: float) -> bool:
        """Whether each engine would have few episodes at a time, though its cache has room for more."""
        enough = min(_FEW_CALLS * copies(config), self.episodes_held(config, gpu_bytes))
        return min(rollout.concurrency, episodes_allowed(rollout)) < enough

    def _cache(self, config: Engine, tokens: int) -> float:
        model, windows = self.model.config, not isinstance(config, BuiltinEngine)
        numbers = sum(each.cached * min(tokens, (windows and each.window) or tokens) for each in self.model.layers)
        heads = 1 if "kv_lora_rank" in model else model.get("num_key_value_heads", model["num_attention_heads"])
        ways: int = min(getattr(config, "tensor_parallel", 1), heads) * getattr(config, "pipeline_parallel", 1)
        return numbers * self._engine_width / ways

    @property
    def _engine_width(self) -> int:
        return 2 if self.on_gpus else 4

    def run_folder(self, config: BackendConfig) -> float:
        """With the best checkpoint, the one that is being written, and the final weights. Episodes come on top."""
        trained = self.model.trained(config.lora)
        learners = 1 + (isinstance(config, TrainerConfig) and config.has_critic)
        return trained * (12 * learners * (config.keep_checkpoints + 2) + 2 * (config.keep_snapshots + 4))


def episodes_allowed(rollout: RolloutConfig) -> int:
    """How many episodes the bound on staleness lets a training run have under way."""
    return (rollout.max_staleness + 1) * rollout.groups_per_step * rollout.group_size


def offloaded(parts: Parts) -> tuple[Parts, float]:
    """What stays on a rank's GPU, and how much goes to the host."""
    moved = ("weights", "gradients and optimizer")
    return {name: size for name, size in parts.items() if name not in moved}, sum(parts[name] for name in moved)


def flag(engine: Engine, *names: str) -> float | None:
    """The number that the last of these flags has in `engine.args`."""
    words = [word for each in getattr(engine, "args", ()) for word in each.split("=")]
    values = [value for name, value in itertools.pairwise(words) if name in names]
    return float(values[-1]) if values and values[-1].replace(".", "", 1).isdecimal() else None


def copies(engine: Engine) -> int:
    """How many copies of the model sample side by side."""
    return engine.replicas * int(getattr(engine, "data_parallel", 1))


def _share(model: Shape, config: BackendConfig) -> float:
    """The parameters that one rank holds."""
    if config.backend == "fsdp":  # Tensor parallelism leaves the embeddings whole.
        return (model.parameters + model.embeddings * (config.tensor_parallel - 1)) / config.ranks
    routed = sum(layer.routed for layer in model.layers)
    in_layers = (
        model.parameters - model.embeddings - routed
    ) / config.tensor_parallel + routed / config.expert_parallel
    ends = (
        model.embeddings if config.pipeline_parallel == 1 else model.config["vocab_size"] * model.config["hidden_size"]
    )
    return float(in_layers / config.pipeline_parallel + ends / config.tensor_parallel)
