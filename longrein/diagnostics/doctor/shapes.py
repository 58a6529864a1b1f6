"""A model's sizes, from its config.json alone. Norms and biases are too small to count.

The headers of the safetensors files would give a count of parameters too. But the doctor runs with no weights and no
network, those files also hold what is not trained (vision towers, MTP layers) or is packed by quantization, and the
estimates of activations, caches and adapters need each layer's widths anyway.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from longrein.models.files import ModelFiles
from longrein.trainer.config import Lora
from longrein.trainer.layouts import experts_of
from longrein.types.errors import LongreinError

TESTED_ARCHITECTURES = {
    *("llama", "mistral", "mixtral", "phi3", "smollm3", "olmo3", "gemma2", "gemma3_text", "gpt_oss", "deepseek_v3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "glm4_moe"),
    *("glm4_moe_lite", "glm_moe_dsa", "deepseek_v32"),
}
"""The values of `model_type` whose counts are tested against transformers. Any other is taken to be built alike."""
_MLP_LINEARS = {"gate_proj", "up_proj", "down_proj"}
_LinearSizes = dict[str, tuple[int, int]]
"""The numbers of inputs and outputs of some linear layers, by name."""


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    """The sizes of one decoder layer."""

    linears: _LinearSizes
    """Its linear layers, apart from those of a mixture of experts."""
    routed_parameters: int = 0
    """The parameters in its routed experts."""
    shared_parameters: int = 0
    """The parameters in its router, and in the experts that take every token."""
    indexer_parameters: int = 0
    """The parameters that choose the keys for sparse attention."""
    activations: int
    """How many numbers attention and the MLP keep of each token for the backward pass."""
    kv_size: int
    """How many numbers the KV cache keeps of each token. It is 0 for linear attention."""
    sliding_window: int | None

    @property
    def parameters(self) -> int:
        """The number of all its parameters."""
        in_linears = sum(inputs * outputs for inputs, outputs in self.linears.values())
        return in_linears + self.routed_parameters + self.shared_parameters + self.indexer_parameters


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The sizes of a language model."""

    config: dict[str, Any]
    """Its text config, with transformers' defaults filled in."""
    layers: list[LayerShape]
    embeddings: int
    """The parameters of the embeddings, and of the head unless the two are tied."""

    @classmethod
    def of(cls, files: ModelFiles) -> Self:
        """Read a model's config.json."""
        from longrein.models.architectures import read_config  # It takes seconds, and a machine is checked without it.

        try:
            whole = read_config(files.folder)
            config = {key: value for key, value in whole.get_text_config().to_dict().items() if value is not None}
            layers = [_layer_shape(config, index) for index in range(config["num_hidden_layers"])]
            if not layers:
                raise KeyError("layers")
            tied = getattr(whole, "tie_word_embeddings", config.get("tie_word_embeddings"))
            matrices = 1 if tied else 2
            return cls(config=config, layers=layers, embeddings=matrices * config["vocab_size"] * config["hidden_size"])
        except Exception as error:  # The errors of transformers' validators share no base class.
            why = f"it has no {error}" if isinstance(error, KeyError) else str(error).strip().partition("\n")[0]
            raise LongreinError(f"There is no estimate from {files.folder / 'config.json'}: {why}") from error

    @property
    def parameters(self) -> int:
        """The number of all its parameters."""
        return self.embeddings + sum(layer.parameters for layer in self.layers)

    @property
    def positions(self) -> int | None:
        """The longest context that the model is made for, with any scaling of its rotary embeddings."""
        positions = self.config.get("max_position_embeddings")
        scaling = self.config.get("rope_parameters") or {}
        if positions is None or scaling.get("rope_type") == "llama3":  # Its factor is in the positions already.
            return positions
        unscaled = scaling.get("original_max_position_embeddings") or positions
        return max(int(positions), int(unscaled * (scaling.get("factor") or 1)))

    def trained_parameters(self, lora: Lora | None) -> int:
        """Return how many parameters are trained: those of the adapter, or without one all of the model's."""
        if lora is None:
            return self.parameters
        modules = set(lora.modules or ())
        if not modules:
            modules = {name for layer in self.layers for name in layer.linears}
            if experts_of(self.config):  # By default a mixture of experts is adapted only in its attention.
                modules -= _MLP_LINEARS
        total = 0
        for layer in self.layers:
            for name, (inputs, outputs) in layer.linears.items():
                if name in modules:
                    total += lora.rank * (inputs + outputs)
        return total


def _layer_shape(config: dict[str, Any], index: int) -> LayerShape:
    hidden = config["hidden_size"]
    attention_type = _attention_type(config, index)
    if attention_type == "linear_attention":
        linears, kv_size = _linear_attention(config)
    elif config.get("kv_lora_rank"):
        linears, kv_size = _latent_attention(config)
    else:
        linears, kv_size = _grouped_attention(config)
    attention_activations = sum(outputs for _, outputs in linears.values())
    window = config["sliding_window"] if attention_type == "sliding_attention" else None
    indexer = _indexer_parameters(config, index)
    layer_shape = partial(LayerShape, kv_size=kv_size, sliding_window=window, indexer_parameters=indexer)

    # A gated MLP has three matrices, and keeps four vectors of its inner width.
    if not _has_experts(config, index):
        inner = config["intermediate_size"]
        linears |= {"gate_proj": (hidden, inner), "up_proj": (hidden, inner), "down_proj": (inner, hidden)}
        activations = attention_activations + 4 * inner
        return layer_shape(linears=linears, activations=activations)
    experts = experts_of(config)
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    shared_inner = config.get("shared_expert_intermediate_size", config.get("n_shared_experts", 0) * inner)
    routed_activations = config["num_experts_per_tok"] * (4 * inner + 2 * hidden)
    return layer_shape(
        linears=linears,
        routed_parameters=3 * hidden * inner * experts,
        shared_parameters=3 * hidden * shared_inner + hidden * experts,
        activations=attention_activations + 4 * shared_inner + routed_activations,
    )


def _indexer_parameters(config: dict[str, Any], index: int) -> int:
    if "index_n_heads" not in config or (config.get("indexer_types") and config["indexer_types"][index] == "shared"):
        return 0
    heads: int = config["index_n_heads"]
    width: int = config["index_head_dim"]
    return int(config["q_lora_rank"] * heads * width + config["hidden_size"] * (width + heads))


def _attention_type(config: dict[str, Any], index: int) -> str:
    if config.get("layer_types"):
        return str(config["layer_types"][index])
    return "sliding_attention" if config.get("sliding_window") else "full_attention"


def _has_experts(config: dict[str, Any], index: int) -> bool:
    if config.get("mlp_layer_types"):
        return bool(config["mlp_layer_types"][index] == "sparse")
    if index < config.get("first_k_dense_replace", 0) or index in config.get("mlp_only_layers", ()):
        return False
    return bool(experts_of(config) and (index + 1) % config.get("decoder_sparse_step", 1) == 0)


def _grouped_attention(config: dict[str, Any]) -> tuple[_LinearSizes, int]:
    """Return the linear layers and the KV size of multi-head or grouped-query attention."""
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim", hidden // heads)
    queries = heads * head_size
    keys = config.get("num_key_value_heads", heads) * head_size
    has_gate = "linear_num_key_heads" in config  # Qwen's hybrids give each query a gate.
    linears = {
        "q_proj": (hidden, 2 * queries if has_gate else queries),
        "k_proj": (hidden, keys),
        "v_proj": (hidden, keys),
        "o_proj": (queries, hidden),
    }
    return linears, 2 * keys


def _latent_attention(config: dict[str, Any]) -> tuple[_LinearSizes, int]:
    """Return the linear layers and the KV size of DeepSeek's multi-head latent attention."""
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    latent = config["kv_lora_rank"]
    plain = config["qk_nope_head_dim"]
    rotary = config["qk_rope_head_dim"]
    values = config["v_head_dim"]
    linears = {
        "kv_a_proj_with_mqa": (hidden, latent + rotary),
        "kv_b_proj": (latent, heads * (plain + values)),
        "o_proj": (heads * values, hidden),
    }
    queries = heads * (plain + rotary)
    query_rank = config.get("q_lora_rank")
    if query_rank:
        linears |= {"q_a_proj": (hidden, query_rank), "q_b_proj": (query_rank, queries)}
    else:
        linears["q_proj"] = (hidden, queries)
    return linears, latent + rotary + config.get("index_head_dim", 0)  # Sparse attention's indexer has a key too.


def _linear_attention(config: dict[str, Any]) -> tuple[_LinearSizes, int]:
    """Return the linear layers of a gated delta net, and its KV size, which is 0."""
    hidden = config["hidden_size"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    return {"in_proj": (hidden, 2 * (keys + values)), "out_proj": (values, hidden)}, 0
