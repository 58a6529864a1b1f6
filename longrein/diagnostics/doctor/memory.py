"""The memory that a config's trainer and engines will take, in bytes."""

import itertools
import math
from dataclasses import dataclass

from longrein.diagnostics.doctor.shapes import ModelShape
from longrein.engines.config import BuiltinEngine, Engine
from longrein.models.quantization.formats import QuantizationFormat
from longrein.rollout.config import RolloutConfig
from longrein.runtime.accelerator import Precision
from longrein.trainer.backends.base import ModelSize, RankMemory
from longrein.trainer.config import BackendConfig, TrainerConfig

MemoryParts = dict[str, float]
"""The bytes that a process takes, by what they hold. The names are shown in the report."""
MEMORY_SHARE_FLAGS = ("--mem-fraction-static", "--gpu-memory-utilization")
"""SGLang's and vLLM's flags for the share of a GPU that holds weights and cache."""

_GPU_RUNTIME_BYTES = 5e9
"""What CUDA, NCCL and the chunks of logits take."""
_CPU_RUNTIME_BYTES = 1e9
"""What Python, torch, the chunks of logits and malloc's waste take."""
_SLEEPING_ENGINE_BYTES = 2e9
"""What a colocated engine keeps on each GPU while it sleeps: its context, and its buffers for communication."""
_DEFAULT_MEMORY_SHARE = 0.83
"""The share of a GPU for weights and cache. SGLang takes about this of 80 GB, and vLLM a little more."""
_QUANTIZED_BYTES = {"fp8": 1, "int4": 1 / 2 + 2 / 32}
"""The bytes of a weight, with its share of a scale."""
_FEW_CALLS = 8
"""With fewer episodes than this, an engine's GPUs mostly wait for their memory."""


@dataclass(frozen=True, kw_only=True)
class RankFootprint:
    """The memory that one trainer rank takes."""

    on_device: MemoryParts
    """What is on its device during a step."""
    host_bytes: float
    """What it keeps on its host: with `cpu_offload` always, and if it is colocated between steps."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What is to be trained and sampled, from which the memory of any layout can be estimated."""

    model: ModelShape
    teacher: ModelShape | None = None
    context: int
    """The number of tokens in a long episode."""
    on_gpus: bool
    quantization: QuantizationFormat | None = None
    """The format in which the engines hold the model, if that is not bf16."""

    def rank_footprint(self, config: BackendConfig, *, colocated: bool) -> RankFootprint:
        """Estimate each trainer rank's memory. `colocated` says that an engine sleeps on its GPU."""
        value_bytes = self._value_bytes(config.precision)

        def estimate(model: ModelShape, trained: int) -> RankMemory:
            return config.backend.estimate_memory(config.layout, _size_of(model, trained), value_bytes=value_bytes)

        policy = estimate(self.model, self.model.trained_parameters(config.lora))
        models = [policy]
        if isinstance(config, TrainerConfig) and config.has_critic:
            models.append(policy)
        if isinstance(config, TrainerConfig) and config.active_kl and not config.lora:
            models.append(estimate(self.model, 0))
        if self.teacher:
            models.append(estimate(self.teacher, 0))
        state = {
            "weights": sum(model.weights for model in models),
            "gradients and optimizer": sum(model.optimizer for model in models),
        }
        if config.quantization and not config.lora and value_bytes == 2 and config.backend.name == "fsdp":
            state["quantized copy"] = policy.weights  # In fp32 the estimate has it, and Megatron always keeps two.
        working = {
            "gathered layers": policy.gathered,
            "activations": self._activation_bytes(config, value_bytes),
            "runtime": self._runtime_bytes,
        }
        host_bytes = 0.0
        if self.on_gpus and colocated:
            working["sleeping engine"] = _SLEEPING_ENGINE_BYTES
            host_bytes = sum(state.values()) - sum(model.gradients for model in models)
        if self.on_gpus and config.cpu_offload:
            return RankFootprint(on_device=working, host_bytes=sum(state.values()))
        return RankFootprint(on_device=state | working, host_bytes=host_bytes)

    def engine_memory(self, config: Engine, concurrency: int) -> MemoryParts:
        """Estimate the memory on each of an engine's devices, with `concurrency` episodes at full length."""
        weights = self.engine_weight_bytes(config)
        if isinstance(config, BuiltinEngine):
            cache = self._cache_bytes(config, config.cache_tokens)
            return {"weights": weights, "cache": cache, "runtime": self._runtime_bytes}
        episodes_per_copy = math.ceil(concurrency / model_copies(config))
        return {"weights": weights, "cache": self._cache_bytes(config, self.context) * episodes_per_copy}

    def engine_weight_bytes(self, config: Engine) -> float:
        """Return the size of the weights on each of an engine's devices."""
        devices: int = getattr(config, "tensor_parallel", 1) * getattr(config, "pipeline_parallel", 1)
        if self.quantization is None or isinstance(config, BuiltinEngine):  # That one unpacks them.
            return self.model.parameters * self._engine_value_bytes(config) / devices
        quantized = self.model.parameters - self.model.embeddings
        if self.quantization == "int4":
            quantized = sum(layer.routed_parameters for layer in self.model.layers) or quantized
        in_bf16 = self.model.parameters - quantized
        return (quantized * _QUANTIZED_BYTES[self.quantization] + in_bf16 * 2) / devices

    def episodes_held(self, config: Engine, gpu_bytes: float) -> int:
        """Return how many episodes at full length fit in the caches of all the replicas."""
        if isinstance(config, BuiltinEngine):
            return config.replicas * (config.cache_tokens // self.context)
        share = numeric_flag(config, *MEMORY_SHARE_FLAGS) or _DEFAULT_MEMORY_SHARE
        cache_room = max(0, gpu_bytes * share - self.engine_weight_bytes(config))
        episode_bytes = max(1, self._cache_bytes(config, self.context))
        return model_copies(config) * int(cache_room // episode_bytes)

    def engines_starve(self, config: Engine, rollout: RolloutConfig, gpu_bytes: float) -> bool:
        """Say whether each engine would have few episodes at a time, though its cache has room for more."""
        enough = min(_FEW_CALLS * model_copies(config), self.episodes_held(config, gpu_bytes))
        return min(rollout.concurrency, episodes_allowed(rollout)) < enough

    def run_folder_bytes(self, config: BackendConfig) -> float:
        """Estimate the disk that checkpoints and weights take. Episodes come on top of that."""
        trained_models = 2 if isinstance(config, TrainerConfig) and config.has_critic else 1
        # Besides those that are kept, there are the best checkpoint and the one that is being written.
        checkpoints = trained_models * (config.keep_checkpoints + 2)
        # Besides the snapshots, there are the working copies and the final weights.
        weight_copies = config.keep_snapshots + 4
        # A checkpoint has a parameter and Adam's two moments in fp32, and a copy of the weights is in bf16.
        return self.model.trained_parameters(config.lora) * (12 * checkpoints + 2 * weight_copies)

    @property
    def _runtime_bytes(self) -> float:
        return _GPU_RUNTIME_BYTES if self.on_gpus else _CPU_RUNTIME_BYTES

    def _value_bytes(self, precision: Precision | None) -> int:
        """Return the size of a value. With "auto" on a CPU it is the larger of the two, as the CPU may be another."""
        return 2 if precision == "bf16" or (self.on_gpus and precision != "fp32") else 4

    def _engine_value_bytes(self, config: Engine) -> int:
        return self._value_bytes(config.precision if isinstance(config, BuiltinEngine) else None)

    def _activation_bytes(self, config: BackendConfig, value_bytes: int) -> float:
        hidden: int = self.model.config["hidden_size"]
        # Each of a layer's two norms keeps its input in fp32, and two more copies.
        norm_bytes = 2 * hidden * (4 + 2 * value_bytes)
        layers = [layer.activations * value_bytes / config.tensor_parallel + norm_bytes for layer in self.model.layers]
        kept = sum(layers)
        if config.activation_checkpointing:  # Only each layer's input is kept, and one layer at a time is redone.
            kept = len(layers) * hidden * value_bytes + max(layers)
        gradients = max(layers)
        tokens = max(self.context, config.tokens_per_pass(on_gpu=self.on_gpus))
        return (kept + gradients) * tokens / config.context_parallel

    def _cache_bytes(self, config: Engine, tokens: int) -> float:
        """Return the KV cache of one sequence, on each of the engine's devices."""
        values = 0
        for layer in self.model.layers:
            cached_tokens = tokens
            if layer.sliding_window and not isinstance(config, BuiltinEngine):
                cached_tokens = min(tokens, layer.sliding_window)
            values += layer.kv_size * cached_tokens
        # A head is never split, so devices beyond the number of heads hold copies. Latent attention has one.
        model = self.model.config
        heads = 1 if "kv_lora_rank" in model else model.get("num_key_value_heads", model["num_attention_heads"])
        shards: int = min(getattr(config, "tensor_parallel", 1), heads) * getattr(config, "pipeline_parallel", 1)
        return values * self._engine_value_bytes(config) / shards


def episodes_allowed(rollout: RolloutConfig) -> int:
    """Return how many episodes the bound on staleness lets a training run have under way."""
    return (rollout.max_staleness + 1) * rollout.groups_per_step * rollout.group_size


def numeric_flag(engine: Engine, *names: str) -> float | None:
    """Return the number that the last of these flags has in `engine.args`, if it has one."""
    words = [word for argument in getattr(engine, "args", ()) for word in argument.split("=")]
    values = [value for name, value in itertools.pairwise(words) if name in names]
    if values and values[-1].replace(".", "", 1).isdecimal():
        return float(values[-1])
    return None


def model_copies(engine: Engine) -> int:
    """Return how many copies of the model sample side by side."""
    return engine.replicas * int(getattr(engine, "data_parallel", 1))


def _size_of(model: ModelShape, trained: int) -> ModelSize:
    return ModelSize(
        total=model.parameters,
        trained=trained,
        embeddings=model.embeddings,
        head=model.config["vocab_size"] * model.config["hidden_size"],
        routed_experts=sum(layer.routed_parameters for layer in model.layers),
        largest_layer=max(layer.parameters for layer in model.layers),
    )
