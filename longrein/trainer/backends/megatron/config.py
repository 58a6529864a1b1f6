"""The Megatron backend, as far as it is known without torch: its settings, layouts and memory."""

import itertools
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.version import Version
from typing_extensions import override

from longrein.runtime.extras import is_installed, require
from longrein.trainer.backends.base import (
    OPTIONAL_SETTINGS,
    Backend,
    BackendRuntime,
    Head,
    ModelSize,
    RankContext,
    RankMemory,
)
from longrein.trainer.config import BackendConfig
from longrein.trainer.layouts import ParallelLayout, experts_of, uneven_split
from longrein.types.errors import LongreinError

_DENSE_MODELS = {"llama", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text"}
_MIXTURES = {
    "deepseek_v3",
    "deepseek_v32",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "gpt_oss",
    "kimi_k2",
    "kimi_k25",
    "mixtral",
    "qwen2_moe",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
}
"""With `_DENSE_MODELS`, each `model_type` that a test compares with FSDP. Any other is refused."""
_ADVICE = 'Set trainer.backend = "fsdp"'


class MegatronBackend(Backend):
    """megatron-core, for a model that needs pipeline stages or its experts spread over GPUs. It has no CPU offload."""

    transformer_engine: bool = False
    """Whether Transformer Engine's fused kernels sort the tokens by expert, in place of torch's operations. It needs
    NVIDIA GPUs, a mixture of experts, and that package, which the `megatron` extra does not install."""

    supported_settings = frozenset(OPTIONAL_SETTINGS) - {"cpu_offload"}
    supports_colocation = True

    @override
    def build(self, config: BackendConfig, context: RankContext) -> BackendRuntime:
        from longrein.trainer.backends.megatron.runtime import MegatronRuntime

        return MegatronRuntime(config, context)

    @override
    def check_installed(self) -> None:
        require("megatron.core", "megatron", "The Megatron backend")
        megatron = Version(version("megatron-core"))
        if megatron.release >= (0, 21) and not is_installed("triton"):  # torch's builds for GPUs bring it along.
            raise LongreinError(f"megatron-core {megatron} imports Triton, even on a CPU. Run `pip install triton`.")
        if self.transformer_engine and not is_installed("transformer_engine"):
            raise LongreinError(
                "trainer.backend.transformer_engine is set, but Transformer Engine is not installed. Run "
                "`pip install --no-build-isolation 'transformer-engine[pytorch]'`, or remove the key."
            )

    @override
    def layout_unsupported_reason(self, layout: ParallelLayout, model_config: dict[str, Any]) -> str | None:
        reason = _model_unsupported_reason(model_config)
        if reason is not None:
            return reason
        if self.transformer_engine and not experts_of(model_config):
            return "The model has no experts for Transformer Engine to sort. Remove trainer.backend.transformer_engine"
        reason = uneven_split(layout, model_config, expert_parts=layout.expert_parallel)
        return reason or _uneven_family_split(layout, model_config)

    @override
    def check_model(self, config: BackendConfig, folder: Path, *, head: Head) -> None:
        if is_installed("torch"):  # A cluster's controller may lack it. The ranks make the same checks.
            from longrein.models.tree_attention import empty_model

            # transformers fills in what the file leaves out, such as which of GLM-5's layers share an indexer.
            config.check_layout(empty_model(folder, scalar=head == "scalar").config.get_text_config().to_dict())

    @override
    def suits_mixture(self, model_type: str) -> bool:
        return model_type in _MIXTURES

    @override
    def estimate_memory(self, layout: ParallelLayout, model: ModelSize, *, value_bytes: int) -> RankMemory:
        dense = model.total - model.embeddings - model.routed_experts
        in_layers = dense / layout.tensor_parallel + model.routed_experts / layout.expert_parallel
        # In a pipeline, the first stage has the embedding and the last has the head.
        at_ends = model.embeddings if layout.pipeline_parallel == 1 else model.head
        held = in_layers / layout.pipeline_parallel + at_ends / layout.tensor_parallel
        trained = held * model.trained / model.total
        weights = trained * value_bytes
        if model.is_frozen:
            weights += held * value_bytes

        # Each rank has its own gradient. Only the masters and AdamW's moments are divided among all ranks.
        return RankMemory(
            weights=weights, optimizer=trained * 4 + model.trained * 12 / layout.ranks, gradients=trained * 4
        )


def stage_layers(model_config: dict[str, Any], stages: int) -> list[range]:
    """Return the numbers of each pipeline stage's layers. The stages are of equal length, but for the last.

    A layer that attends to the keys which the one before it has selected, as some of GLM-5's do, stays with that one.
    """
    layers = model_config["num_hidden_layers"]
    indexer_types = model_config.get("indexer_types") or ["full"] * layers
    possible_starts = [number for number in range(layers) if indexer_types[number] != "shared"]
    starts = []
    for stage in range(stages):
        distances = [abs(start - stage * math.ceil(layers / stages)) for start in possible_starts]
        starts.append(possible_starts[distances.index(min(distances))])
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, layers])]


def _model_unsupported_reason(model_config: dict[str, Any]) -> str | None:
    model_type = model_config.get("model_type")
    if model_type not in _DENSE_MODELS | _MIXTURES:
        known = ", ".join(sorted(name for name in _DENSE_MODELS | _MIXTURES if not name.endswith("_text")))
        return f"Megatron cannot train a model of type {model_type}. It trains {known}. {_ADVICE}"
    return None


def _uneven_family_split(layout: ParallelLayout, model_config: dict[str, Any]) -> str | None:
    """Explain why a layout cannot divide a model's linear attention, or its layers that share an indexer."""
    parts = layout.tensor_parallel * layout.context_parallel
    key_heads = model_config.get("linear_num_key_heads", parts)
    if key_heads % parts:
        return f"The model's linear_num_key_heads is {key_heads}, which cannot be split {parts} ways"
    if model_config.get("indexer_types") and not all(stage_layers(model_config, layout.pipeline_parallel)):
        return f"Too many of the model's layers share an indexer to fill {layout.pipeline_parallel} stages"
    return None
