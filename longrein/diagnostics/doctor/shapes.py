"""A model's sizes, from its config.json alone. Norms and biases are too small to count."""

from dataclasses import dataclass
from typing import Any

from longrein.models.files import ModelFiles
from longrein.trainer.config import Lora
from longrein.trainer.layouts import experts_of
from longrein.types.errors import LongreinError

COUNTED = {
    *("llama", "mistral", "mixtral", "phi3", "smollm3", "olmo3", "gemma2", "gemma3_text", "gpt_oss", "deepseek_v3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "glm4_moe"),
}
"""The architectures whose counts are tested. Any other is taken to be built as they are."""
_Linears = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Layer:
    linears: _Linears
    """Inputs and outputs by name, apart from a mixture's."""
    routed: int
    """Parameters in experts."""
    shared: int
    """Parameters in the router and in the experts that take every token."""
    kept: int
    """Numbers of one token that attention and the MLP keep for the backward pass."""
    cached: int
    """Numbers of one token in the KV cache."""
    window: int | None

    @property
    def parameters(self) -> int:
        return sum(a * b for a, b in self.linears.values()) + self.routed + self.shared


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]
    """With transformers' defaults filled in."""
    layers: list[Layer]
    embeddings: int
    """With the head, unless the two are tied."""

    @classmethod
    def of(cls, files: ModelFiles) -> "Shape":
        from transformers import AutoConfig  # It takes seconds, and a machine is checked without it.

        try:
            whole = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
            model = {key: value for key, value in whole.get_text_config().to_dict().items() if value is not None}
            if not (layers := [_layer(model, number) for number in range(model["num_hidden_layers"])]):
                raise KeyError("layers")
            tied = getattr(whole, "tie_word_embeddings", model.get("tie_word_embeddings"))
            return cls(model, layers, model["vocab_size"] * model["hidden_size"] * (1 if tied else 2))
        except Exception as error:  # The errors of transformers' validators share no base class.
            why = f"it has no {error}" if isinstance(error, KeyError) else str(error).strip().partition("\n")[0]
            raise LongreinError(f"There is no estimate from {files.folder / 'config.json'}: {why}") from error

    @property
    def parameters(self) -> int:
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

    def trained(self, lora: Lora | None) -> int:
        if lora is None:
            return self.parameters
        linears = (item for layer in self.layers for item in layer.linears.items())
        mixture = {"gate_proj", "up_proj", "down_proj"} if experts_of(self.config) else set()
        return sum(lora.rank * sum(ends) for name, ends in linears if name in (lora.modules or {name} - mixture))


def _layer(model: dict[str, Any], number: int) -> Layer:
    hidden, kinds = model["hidden_size"], model.get("layer_types")
    kind = kinds[number] if kinds else "sliding_attention" if model.get("sliding_window") else "full_attention"
    linears, cached = _linear_attention(model) if kind == "linear_attention" else _attention(model)
    kept, experts = sum(outputs for _, outputs in linears.values()), experts_of(model)
    window = model["sliding_window"] if kind == "sliding_attention" else None
    dense = number < model.get("first_k_dense_replace", 0) or number in model.get("mlp_only_layers", ())
    if dense or not experts or (number + 1) % model.get("decoder_sparse_step", 1):
        inner = model["intermediate_size"]
        linears |= {"gate_proj": (hidden, inner), "up_proj": (hidden, inner), "down_proj": (inner, hidden)}
        return Layer(linears, 0, 0, kept + 4 * inner, cached, window)
    inner = model.get("moe_intermediate_size") or model["intermediate_size"]
    shared = model.get("shared_expert_intermediate_size", model.get("n_shared_experts", 0) * inner)
    kept += 4 * shared + model["num_experts_per_tok"] * (4 * inner + 2 * hidden)
    return Layer(linears, 3 * hidden * inner * experts, hidden * (3 * shared + experts), kept, cached, window)


def _attention(model: dict[str, Any]) -> tuple[_Linears, int]:
    hidden, heads = model["hidden_size"], model["num_attention_heads"]
    if latent := model.get("kv_lora_rank"):
        plain, rotary, values = model["qk_nope_head_dim"], model["qk_rope_head_dim"], model["v_head_dim"]
        queries, rank = heads * (plain + rotary), model.get("q_lora_rank")
        linears = {"q_a_proj": (hidden, rank), "q_b_proj": (rank, queries)} if rank else {"q_proj": (hidden, queries)}
        linears |= {"kv_a_proj_with_mqa": (hidden, latent + rotary), "kv_b_proj": (latent, heads * (plain + values))}
        return linears | {"o_proj": (heads * values, hidden)}, latent + rotary
    width = model.get("head_dim", hidden // heads)
    queries, keys = heads * width, model.get("num_key_value_heads", heads) * width
    gated = 1 + ("linear_num_key_heads" in model)  # Qwen's hybrids give each query a gate.
    linears = {"q_proj": (hidden, queries * gated), "k_proj": (hidden, keys), "v_proj": (hidden, keys)}
    return linears | {"o_proj": (queries, hidden)}, 2 * keys


def _linear_attention(model: dict[str, Any]) -> tuple[_Linears, int]:
    keys, values = (model[f"linear_num_{each}_heads"] * model[f"linear_{each}_head_dim"] for each in ("key", "value"))
    return {"in_proj": (model["hidden_size"], 2 * (keys + values)), "out_proj": (values, model["hidden_size"])}, 0
