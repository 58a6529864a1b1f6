"""The model adapter for gpt-oss."""

from longrein.models.adapters.base import ModelAdapter

_ATTENTION_PLAN = {
    "layers.*.self_attn.q_proj": "colwise",
    "layers.*.self_attn.k_proj": "colwise",
    "layers.*.self_attn.v_proj": "colwise",
    "layers.*.self_attn.sinks": "colwise",
    "layers.*.self_attn.o_proj": "rowwise",
}


class GptOssAdapter(ModelAdapter):
    """gpt-oss, whose attention has a sink for each head."""

    def tensor_parallel_plan(self) -> dict[str, str]:
        """Add the attention, which transformers' plan for this family leaves out."""
        return super().tensor_parallel_plan() | _ATTENTION_PLAN
