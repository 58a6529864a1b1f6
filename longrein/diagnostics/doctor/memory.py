"""The memory that a config's trainer and engines will take, in bytes."""

import itertools
from dataclasses import dataclass

from longrein.diagnostics.doctor.shapes import Shape
from longrein.engines.config import BuiltinEngine, Engine
from longrein.rollout.config import RolloutConfig
from longrein.trainer.backends.base import ModelSize, RankMemory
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
        """Estimate each rank's memory. With `cpu_offload`, the first two parts are in the host's memory."""
        precision = config.precision or ("bf16" if self.on_gpus else "fp32")
        width = 2 if precision == "bf16" else 4

        def estimate(model: Shape, trained: int) -> RankMemory:
            return config.backend.estimate_memory(config.layout, _size_of(model, trained), value_bytes=width)

        policy = estimate(self.model, self.model.trained(config.lora))
        models = [policy]
        if isinstance(config, TrainerConfig) and config.has_critic:
            models.append(policy)
        if isinstance(config, TrainerConfig) and config.active_kl and not config.lora:
            models.append(estimate(self.model, 0))
        if self.teacher:
            models.append(estimate(self.teacher, 0))
        parts = {
            "weights": sum(model.weights for model in models),
            "gradients and optimizer": sum(model.optimizer for model in models),
            "gathered layers": policy.gathered,
        }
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


def _size_of(model: Shape, trained: int) -> ModelSize:
    return ModelSize(
        total=model.parameters,
        trained=trained,
        embeddings=model.embeddings,
        head=model.config["vocab_size"] * model.config["hidden_size"],
        routed_experts=sum(layer.routed for layer in model.layers),
        largest_layer=max(layer.parameters for layer in model.layers),
    )
